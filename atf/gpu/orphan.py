"""A process that a job leaves behind, as `nohup setsid train.py &` does. It holds no card."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from atf.cluster.polling import happens
from atf.errors import CouldNotCheck
from atf.jobs.devices import Waiting, output_of
from atf.slurm.commands import COMMAND_TIMEOUT

if TYPE_CHECKING:
    from atf.jobs.job import Job

# It counts into a file, the only sign of life that reaches us once its job has ended. It ends by
# itself when the other file goes, which the run's clean-up sees to, or after 15 minutes.
_COUNT = """
count=0
while [ -e "$0/orphan.stay" ]; do
    count=$((count + 1))
    [ $count -lt 9000 ] || { echo expired >>"$0/orphan"; exit; }
    echo >>"$0/orphan"
    sleep 0.1
done
"""
_LEAVE = '(cd / && exec $(command -v setsid) sh -c "$1" "$2" </dev/null >/dev/null 2>&1 &)'
_SILENCE_SECONDS = 0.4


class Orphan:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._stay = job.gate.folder / "orphan.stay"

    def leave(self) -> Waiting[None]:
        self._stay.touch()
        argv = ["sh", "-c", _LEAVE, "sh", _COUNT, str(self.job.gate.folder)]
        yield from output_of(self.job.task, argv)
        deadline = time.monotonic() + COMMAND_TIMEOUT
        while not self.signs():
            if time.monotonic() > deadline:
                raise CouldNotCheck(f"{self.job} could not start a process in the background")
            yield

    def signs(self) -> str:
        return self.job.gate.read("orphan")

    def end(self) -> None:
        self._stay.unlink(missing_ok=True)


def survivors(orphans: Sequence[Orphan]) -> list[Orphan]:
    """Those that still run. Their jobs must have ended."""
    before = [orphan.signs() for orphan in orphans]
    if any("expired" in signs for signs in before):
        raise CouldNotCheck("the processes that jobs left behind ended by themselves meanwhile")

    def alive() -> list[Orphan]:
        return [each for each, signs in zip(orphans, before, strict=True) if each.signs() != signs]

    happens(lambda: len(alive()) == len(orphans), _SILENCE_SECONDS)
    return alive()
