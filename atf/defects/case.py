"""A violation as a defect's symptom looks at it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.history import Hold
from atf.rules.violation import About, Rule, Violation
from atf.slurm.gres import Allocation


@dataclass(frozen=True)
class Case:
    violation: Violation
    """It is about some job or step."""
    history: Sequence[Hold]
    """What else was held, and given back."""

    def breaks(self, rule: Rule, *about: About) -> bool:
        """Whether it is of this rule, and about one of these things if any are named."""
        return self.violation.rule is rule and (not about or self.violation.about in about)

    def lacks(self, *about: About) -> bool:
        """Whether it was granted too few of one of these things."""
        return self.breaks(Rule.GRANT, *about) and not self.violation.is_excess

    def has_too_many(self, *about: About) -> bool:
        return self.breaks(Rule.GRANT, *about) and self.violation.is_excess

    def asks(self, *options: str) -> bool:
        """Whether all of these were given, to it or to its job: `ntasks`, or `gpu-bind=none`."""
        given = {**self.job.request.options, **self.request.options}
        named = {*given, *(f"{name}={value}" for name, value in given.items())}
        return named >= set(options)

    @property
    def hold(self) -> Hold:
        """The one that came last."""
        return max(self.violation.holds, key=lambda hold: hold.start)

    @property
    def job(self) -> Hold:
        return self.hold.job or self.hold

    @property
    def is_job(self) -> bool:
        return self.hold.job is None

    @property
    def node(self) -> Node:
        return self.hold.node

    @property
    def request(self) -> Request:
        return self.hold.request

    @property
    def given(self) -> Allocation:
        """What the job has on this node."""
        return self.hold.allocation

    @property
    def is_job_refused(self) -> bool:
        return self.breaks(Rule.REFUSED) and self.is_job

    @property
    def is_step_refused(self) -> bool:
        return self.breaks(Rule.REFUSED) and not self.is_job

    def is_remote(self, gpu: int) -> bool:
        """Whether the job has none of the cores that gres.conf names for this GPU."""
        cores = {cpu // self.node.threads for cpu in self.given.cpus}
        near = self.node.gpus[gpu].cores if gpu < len(self.node.gpus) else ()
        if near or self.node.sockets == 1:
            return bool(near) and cores.isdisjoint(near)
        # Without gres.conf, the controller tells only that the GPUs belong to sockets.
        has_all_sockets = len({core * self.node.sockets // self.node.cores for core in cores})
        is_placed = any(item.sockets for item in self.node.record.gres)
        return is_placed and has_all_sockets < self.node.sockets
