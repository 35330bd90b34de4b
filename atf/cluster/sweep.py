"""Finds and cancels the jobs of given runs, and tells which runs are dead."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from atf.cluster.polling import ticks
from atf.cluster.workspace import HEARTBEAT_SECONDS, RUN_NAME, RUNS, pid_namespace, process_identity
from atf.errors import CouldNotCheck
from atf.slurm import queries
from atf.slurm.commands import Slurm
from atf.slurm.queries import QueueRow

_TIMEOUT = 60


def own_jobs(slurm: Slurm) -> list[QueueRow]:
    """The current user's jobs that have not ended, of whichever run or none."""
    return queries.queue(slurm, f"--user={os.getuid()}")


def run_folder_of(job: QueueRow) -> Path | None:
    """The folder of the run inside which a job was submitted."""
    path = Path(job.workdir)
    folders = (at for at in (path, *path.parents) if at.parent.name == RUNS)
    return next((folder for folder in folders if RUN_NAME.fullmatch(folder.name)), None)


def run_of(job: QueueRow) -> str | None:
    """The run that submitted a job. A test may set its comment, name or folder, but hardly all."""
    for mark in (job.comment, job.name.rpartition("-")[0]):
        if RUN_NAME.fullmatch(mark):
            return mark
    folder = run_folder_of(job)
    return folder.name if folder else None


def cancel_runs(slurm: Slurm, runs: Collection[str]) -> list[str]:
    """Cancels the jobs of these runs, waits until they have stopped, and returns their ids."""
    cancelled: dict[str, None] = {}
    left: list[str] = []
    # It goes round again because a job may submit another before it is cancelled.
    for _ in ticks(_TIMEOUT, first=0.02, longest=1):
        jobs = [job for job in own_jobs(slurm) if run_of(job) in runs]
        left = [job.id for job in jobs if job.state != "COMPLETING"]
        if not left:
            return list(cancelled)
        slurm.cancel(left)
        cancelled.update(dict.fromkeys(left))
    raise CouldNotCheck(f"jobs {', '.join(left)} outlived scancel; run `atf clean` later")


def silent_runs(folders: Iterable[Path]) -> list[Path]:
    """Those of these runs that show no sign of life. One on another host may only be paused."""
    suspects = {folder: _heartbeat(folder) for folder in folders if not _owner_is_here(folder)}
    if any(folder.exists() for folder in suspects):
        time.sleep(4 * HEARTBEAT_SECONDS)
    return [folder for folder, beat in suspects.items() if _heartbeat(folder) == beat]


def other_host(folder: Path) -> str | None:
    """Where the run was started, if its process could not be seen from here."""
    _, host, _, _, namespace, *_ = *_owner(folder), *[""] * 5
    is_here = host == socket.gethostname() and namespace in ("", pid_namespace())
    return None if is_here else host or None


def _heartbeat(folder: Path) -> bytes | None:
    try:
        return (folder / "heartbeat").read_bytes()
    except FileNotFoundError:
        return None


def _owner(folder: Path) -> list[str]:
    try:
        return (folder / "owner").read_text().split()
    except FileNotFoundError:
        return []


def _owner_is_here(folder: Path) -> bool:
    """True also for a run that is stopped by Ctrl-Z, whose heart does not beat."""
    pid, *identity = _owner(folder)[:4] or [""]
    return pid.isdecimal() and process_identity(int(pid)) == " ".join(identity)
