"""The record of who held what and when, which the rules judge and the report draws."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.observations import Observations
from atf.rules.view import View
from atf.slurm.gres import Allocation


@dataclass(eq=False)
class Hold:
    """One job or step on one node, for as long as it certainly held its devices.

    That is from when it was seen to have begun until it was told to end, both by this process's
    clock. So two holds that overlap here did overlap, whatever the nodes' clocks say.
    """

    holder: str
    """`12` for a job, `12.0` for a step."""
    node: Node
    request: Request
    views: Sequence[View]
    """What its tasks on this node saw."""
    allocation: Allocation
    """The controller's record of the job. Slurm keeps none of a step's devices."""
    job: Hold | None = None
    """For a step, its job's hold on this node."""
    start: float = field(default_factory=time.monotonic)
    end: float | None = None

    def overlaps(self, moment: float) -> bool:
        return self.start <= moment and (self.end is None or moment < self.end)

    def __str__(self) -> str:
        return f"{'step' if self.job else 'job'} {self.holder} on {self.node}"


@dataclass
class History:
    holds: list[Hold] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """Shell lines that repeat what was done, given the job ids of the repetition."""
    observed: Observations = field(default_factory=Observations)

    def note(self, argv: Sequence[str], comment: str = "", background: bool = False) -> int:
        """Adds a command, and returns its place for `annotate`."""
        self.commands.append(shlex.join(argv) + " &" * background)
        if comment:
            self.annotate(len(self.commands) - 1, comment)
        return len(self.commands) - 1

    def annotate(self, place: int, comment: str) -> None:
        self.commands[place] += f"  # {comment}"


def end(holds: Sequence[Hold]) -> None:
    now = time.monotonic()
    for hold in holds:
        if hold.end is None:
            hold.end = now
