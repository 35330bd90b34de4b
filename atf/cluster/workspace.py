"""A run's folder, which its jobs can read and write, and the signs that the run is alive."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path

from atf.errors import CouldNotCheck

RUNS = ".atf-work"
RUN_NAME = re.compile(r"atf-[0-9a-f]{10}")
HEARTBEAT_SECONDS = 1.0


class Workspace:
    """`name` is unique to the run. Its jobs bear it, and its folder is `parent/.atf-work/name`."""

    def __init__(self, parent: Path, *, is_local: bool = False) -> None:
        self.is_local = is_local
        """Whether all jobs run on this machine, and are ended with the run by other means."""
        self.is_shared = True
        """Whether the nodes see it. If not, Slurm carries what the gates say."""
        self.name = f"atf-{secrets.token_hex(5)}"
        self.path = parent.resolve() / RUNS / self.name
        self._numbers = itertools.count(1)
        self._closing = threading.Event()
        try:
            self.path.mkdir(mode=0o700, parents=True)
            owner = f"{os.getpid()} {process_identity(os.getpid())} {pid_namespace()}\n"
            (self.path / "owner").write_text(owner)
            self.heartbeat.write_text("0\n")
        except OSError as error:
            remove(self.path)
            raise CouldNotCheck(
                f"cannot write in {parent}: {error.strerror}. "
                "Name a folder that you and the nodes can write with --atf-workdir."
            ) from error
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    @property
    def heartbeat(self) -> Path:
        """A file that changes every second. Gated jobs end when it no longer does."""
        return self.path / "heartbeat"

    def new_folder(self) -> Path:
        folder = self.path / str(next(self._numbers))
        folder.mkdir()
        return folder

    def close(self) -> None:
        self._closing.set()
        self._heart.join(10)
        remove(self.path)

    def _beat(self) -> None:
        while not self._closing.wait(HEARTBEAT_SECONDS):
            # In place and never shorter, so that a reader on a node never finds it empty.
            with contextlib.suppress(OSError), self.heartbeat.open("r+") as file:
                file.write(f"{time.monotonic_ns():020}\n")


def remove(run_folder: Path) -> None:
    shutil.rmtree(run_folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # other runs may be using it
        run_folder.parent.rmdir()


def pid_namespace() -> str:
    """Containers of one name each have their own, and cannot see each other's processes."""
    return str(Path("/proc/self/ns/pid").stat().st_ino)


def process_identity(pid: int) -> str | None:
    """What tells a live process from any other that has or had its id, on any host."""
    try:
        state, *stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if state == "Z" else f"{socket.gethostname()} {boot} {stat[18]}"
