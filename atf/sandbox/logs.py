"""What a sandbox's Slurm daemons say of themselves: their errors, and how they ended."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from pathlib import Path

from atf.sandbox.keeper import Keeper

_ERROR = re.compile(r"\b(?:error|fatal): (.*)")
# Any other signal came from outside, such as the kernel's when memory runs out.
_OWN_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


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
        ends = ((name, self._folder / f"{name}.ended") for name in self._read)
        codes = {name: int(path.read_text()) for name, path in ends if path.exists()}
        crashed = (name for name, code in codes.items() if code > 0 or -code in _OWN_FAULTS)
        return {name: self._keeper.last_words(name) for name in crashed}
