"""A task that waits at its gate, and runs commands for a test."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from atf.errors import BadInput
from atf.jobs.gate import Command, Gate
from atf.rules.view import View
from atf.slurm.commands import COMMAND_TIMEOUT, Result
from atf.slurm.environment import CONNECTION, SCRUBBED_NAMES, SCRUBBED_PREFIXES

# `scrubbed` in sh. The words of `export -p` include every variable's name.
_SCRUB = f"""set -f
for word in $(export -p); do
    case ${{word%%=*}} in
    *[!A-Za-z0-9_]* | {" | ".join(CONNECTION)}) ;;
    {"* | ".join(SCRUBBED_PREFIXES)}* | {" | ".join(SCRUBBED_NAMES)}) unset "${{word%%=*}}" ;;
    esac
done
"""


@dataclass(frozen=True)
class Task(View):
    """One task of a step, or a job's script."""

    _gate: Gate = field(repr=False, compare=False)

    def run(self, argv: Sequence[str], timeout: float = COMMAND_TIMEOUT) -> Result:
        """Runs a command where the task runs, with its environment, to its end."""
        return self.spawn(argv).wait(timeout)

    def spawn(self, argv: Sequence[str], *, scrub: bool = False) -> Command:
        """Starts such a command. With `scrub` it does not know that it is inside a job."""
        if isinstance(argv, str):
            raise BadInput(f"give a list of arguments, not the string {argv!r}")
        script = f"{_SCRUB if scrub else ''}exec {shlex.join(argv)}"
        return self._gate.spawn(self.rank, script, argv)
