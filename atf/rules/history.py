"""The record of who held what and when, which the judge reads and the report draws."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.hold import Hold, by_holder, end
from atf.rules.observations import Observations
from atf.rules.violation import Violation
from atf.slurm.releases import NEWEST
from atf.slurm.version import Version

if TYPE_CHECKING:
    from atf.conf.topology import Fabric

__all__ = ["WAITS", "History", "Hold", "Refusal", "by_holder", "end"]

WAITS = "it waits"


@dataclass(frozen=True)
class Refusal:
    """A job or step that Slurm turned down, or let wait."""

    holder: str
    request: Request
    words: str
    """Slurm's own, or WAITS."""
    was_alone: bool = False
    """Whether it is certain that only `beside` stood in its way, so that what fits was due."""
    nodes: Sequence[Node] = ()
    """Those that a job could have had."""
    job: Sequence[Hold] = ()
    """For a step, its job on each node."""
    beside: Sequence[Hold] = ()
    fabric: Fabric | None = None


@dataclass
class History:
    version: Version = NEWEST
    holds: list[Hold] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)
    """What only a look at the time could show, such as a node's counts or the queue's order."""
    cards: list[Any] = field(default_factory=list)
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
