"""What a sandbox's Slurm daemons say of themselves: their errors, and how they ended."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from pathlib import Path

from atf.errors import CouldNotCheck
from atf.sandbox.keeper import Keeper

_ERROR = re.compile(r"\b(?:error|fatal): (.*)")
# Any other signal came from outside, such as the kernel's when memory runs out.
_OWN_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class CrashedAtStart(CouldNotCheck):
    """No file or setting excuses that, as one may a daemon that says why it will not start."""


class Logs:
    def __init__(self, folder: Path, nodes: Sequence[str], keeper: Keeper) -> None:
        self._folder, self._keeper = folder, keeper
        self._read = dict.fromkeys(("slurmctld", *nodes), 0)

    def new_errors(self) -> list[tuple[str, str]]:
        """Each daemon's name and its words, since the last call."""
        errors = []
        for name, done in self._read.items():
            path = self._folder / f"{name}.log"
            if path.exists() and path.stat().st_size > done:
                with path.open("rb") as log:
                    log.seek(done)
                    lines, end, _ = log.read().rpartition(b"\n")
                self._read[name] += len(lines + end)
                errors += [(name, said) for said in _ERROR.findall(lines.decode(errors="replace"))]
        return errors

    def crashes(self) -> dict[str, str]:
        """The last words of each daemon that ended by a fault of its own."""
        codes = self._exit_codes().items()
        crashed = (name for name, code in codes if code > 0 or -code in _OWN_FAULTS)
        return {name: self._keeper.last_words(name) for name in crashed}

    def has_a_fatal_signal(self) -> bool:
        return any(-code in _OWN_FAULTS for code in self._exit_codes().values())

    def _exit_codes(self) -> dict[str, int]:
        ends = ((name, self._folder / f"{name}.ended") for name in self._read)
        return {name: int(path.read_text()) for name, path in ends if path.exists()}
