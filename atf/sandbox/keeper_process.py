"""The process that starts a sandbox's daemons, and outlives its owner just to end them.

It reads orders until its input closes, as it does however the owner ends. It adopts orphans, so
every slurmstepd and task stays its descendant although they detach. It runs as a plain script on a
few modules, without json, pathlib and typing: those would cost as much as starting Slurm does.
"""
# ruff: noqa: PTH123, PTH208

from __future__ import annotations

import contextlib
import ctypes
import marshal
import os
import shutil
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


class _Keeper:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.daemons: dict[int, str] = {}
        self.sessions: set[int] = set()

    def obey(self, order: dict[str, Any]) -> None:
        if "watch" in order:
            self.sessions.add(order["watch"])
            return
        # No daemon is reaped, and its id freed for another process, while the table is in use.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if "start" in order:
            self.daemons[self._spawn(order["start"], order["argv"], order["env"])] = order["start"]
        for pid, name in self.daemons.items():
            if name == order.get("stop"):
                os.kill(pid, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def reap(self, *_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if name := self.daemons.pop(ended[0], None):
                    path = f"{self.folder}/log/{name}.ended"
                    with contextlib.suppress(OSError):
                        with open(f"{path}.new", "w") as file:
                            file.write(str(os.waitstatus_to_exitcode(ended[1])))
                        os.rename(f"{path}.new", path)  # noqa: PTH104

    def end_all(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        deadline = time.monotonic() + 10
        while (pids := list(self._ours())) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            self.reap()
        self.reap()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _spawn(self, name: str, argv: list[str], environment: dict[str, str]) -> int:
        output = f"{self.folder}/log/{name}.out"
        files = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        return os.posix_spawn(
            argv[0],
            argv,
            environment,
            file_actions=files,
            setpgroup=0,  # not setsid, which some builds of Python lack
            setsigmask=[],
            setsigdef=[signal.SIGPIPE, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT],
        )

    def _ours(self) -> Iterator[int]:
        """Our descendants, and the commands that the owner started for this sandbox."""
        children: dict[int, list[int]] = {}
        found = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
            with contextlib.suppress(OSError, ValueError):
                stat = _read(f"/proc/{pid}/stat").rpartition(b")")[2]
                _, parent, _, session, _ = stat.split(maxsplit=4)
                children.setdefault(int(parent), []).append(pid)
                # A session's id may have been reused since, so its members must prove themselves.
                if int(session) in self.sessions and self._carries_our_configuration(pid):
                    found.append(pid)
        found += children.pop(os.getpid(), [])
        while found:
            yield (pid := found.pop())
            found += children.pop(pid, [])

    def _carries_our_configuration(self, pid: int) -> bool:
        mark = os.fsencode(f"SLURM_CONF={self.folder}/")
        return any(each.startswith(mark) for each in _read(f"/proc/{pid}/environ").split(b"\0"))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def main() -> None:
    keeper = _Keeper(sys.argv[1])
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("this kernel does not let a process adopt its orphaned descendants")
    signal.signal(signal.SIGCHLD, keeper.reap)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with contextlib.suppress(EOFError):
            while True:
                keeper.obey(marshal.load(sys.stdin.buffer))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        keeper.end_all()


if __name__ == "__main__":
    main()
