"""Waiting for a condition, a file or a job's state."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from atf.cluster.polling import ticks
from atf.errors import Wrong
from atf.functions import context
from atf.jobs.pending import HOPELESS
from atf.slurm import queries
from atf.slurm.records import FINAL_STATES

_T = TypeVar("_T")


def repeat_until(
    call: Callable[[], _T],
    condition: Callable[[_T], object],
    timeout: float = 45,
    fatal: bool = False,
) -> bool:
    for _ in ticks(timeout, first=0.05, longest=1):
        if condition(value := call()):
            return True
    return _give_up(f"the condition did not hold within {timeout} s; last seen: {value!r}", fatal)


def wait_for_file(path: str | os.PathLike[str], timeout: float = 45, fatal: bool = False) -> bool:
    file = Path(path)
    for _ in ticks(timeout, longest=0.2):
        # Listing the folder makes NFS forget that the file was missing a moment ago.
        if file.parent.is_dir() and file in file.parent.iterdir():
            return True
    return _give_up(f"{file} did not appear within {timeout} s", fatal)


def wait_for_job_state(
    job_id: int | str,
    state: str,
    desired_reason: str | None = None,
    timeout: float = 45,
    fatal: bool = False,
) -> bool:
    """`DONE` is any final state. Gives up at once when the job can no longer get there."""
    slurm = context.current().provider.slurm
    wanted = FINAL_STATES if state == "DONE" else {state}
    for _ in ticks(timeout, first=0.05, longest=1):
        records = queries.jobs(slurm, str(job_id)) if job_id else []
        if not records:
            return _give_up(f"the controller knows no job {job_id}", fatal)
        # An array or a heterogeneous job is in a state once all of its parts are.
        behind = [
            record
            for record in records
            if record.state not in wanted or desired_reason not in (None, record.reason)
        ]
        if not behind:
            return True
        job = behind[0]
        is_stuck = state != "PENDING" and job.state == "PENDING" and HOPELESS.fullmatch(job.reason)
        if job.state in FINAL_STATES or is_stuck:
            break
    expected = state + (f" with reason {desired_reason}" if desired_reason else "")
    return _give_up(f"job {job_id} is {job.state} with reason {job.reason}, not {expected}", fatal)


def _give_up(why: str, fatal: bool) -> bool:
    if fatal:
        raise Wrong(why)
    print(why)
    return False
