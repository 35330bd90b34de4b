"""The entries of a scenario's timeline."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from atf.explore.commands import RACERS
from atf.explore.operations import Operation, Verb
from atf.rules.history import History, Hold
from atf.rules.violation import Violation
from atf.slurm.gres import Allocation


@dataclass
class Event:
    """An operation and Slurm's answers, in Slurm's own words."""

    operation: Operation
    time: float
    jobs: list[str] = field(default_factory=list)
    """The jobs that it ended, or that lived through it."""
    refusal: str = ""
    given: dict[str, str] = field(default_factory=dict)
    """The `GRES=` of jobs, by their names."""
    told: list[str] = field(default_factory=list)
    """The variables of each task."""
    used: str = ""
    """The `GresUsed=` of the nodes, after something ended."""
    allocations: list[Allocation] = field(default_factory=list)
    """What a new job was given on each of its nodes."""
    reserved: list[str] = field(default_factory=list)
    """The nodes that it set aside."""
    kept: list[str] = field(default_factory=list)
    """The nodes that a job was shrunk to."""
    history: History = field(default_factory=History)
    """What the operation began, beside all that was held meanwhile."""
    violations: Sequence[Violation] = ()
    ended: Sequence[Hold] = ()
    """What jobs have held and given back since the cluster was last idle."""

    @property
    def count(self) -> int:
        """How many operations it stands for. A run is a job's start, its step and its end."""
        if self.operation.verb is Verb.RACE:
            return RACERS + len(self.jobs)
        if self.operation.verb is Verb.RUN and self.allocations:
            return 3
        return len(self.jobs) if self.operation.verb is Verb.CANCEL_ALL else 1

    def told_without(self, names: Sequence[str]) -> list[str]:
        return [re.sub(rf" ({'|'.join(names)})=\S*", "", line) for line in self.told]
