"""What one job or step held on one node, and when."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.view import View
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord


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
    record: JobRecord | None = None
    """A job's, where all that it asked for and its partition's defaults are known."""

    def overlaps(self, moment: float) -> bool:
        return self.start <= moment and (self.end is None or moment < self.end)

    def __str__(self) -> str:
        return f"{'step' if self.job else 'job'} {self.holder} on {self.node}"


def by_holder(holds: Sequence[Hold]) -> list[list[Hold]]:
    """Each job and step, on all of its nodes."""
    parts: dict[tuple[str, bool], list[Hold]] = {}
    for hold in holds:
        parts.setdefault((hold.holder, hold.job is None), []).append(hold)
    return list(parts.values())


def end(holds: Sequence[Hold]) -> None:
    now = time.monotonic()
    for hold in holds:
        if hold.end is None:
            hold.end = now
