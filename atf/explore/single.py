"""A job that is submitted as a user would, runs its tasks and ends, and is judged afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.errors import Wrong
from atf.explore.operations import Operation
from atf.explore.tasks import views_by_node
from atf.rules import binding, fits, grants, records, resources
from atf.rules.history import Hold
from atf.rules.holds import judge
from atf.rules.violation import Violation
from atf.slurm.records import JobRecord


@dataclass(frozen=True)
class Run:
    """Slurm's answers to an operation that runs a job to its end."""

    operation: Operation
    record: JobRecord | None
    """None if the job was not granted."""
    told: Sequence[str]
    refusal: str
    """Of the job, or else of its step."""

    def violations(
        self, nodes: Mapping[str, Node], idle: Mapping[str, Node], others: Sequence[Hold] = ()
    ) -> list[Violation]:
        """`idle` are the nodes on which what fits is due, and `others` what is held beside it."""
        name, request = self.operation.name, self.operation.request
        if self.record is None:
            return list(fits.job_fits(name, request, idle, self.refusal))
        views = views_by_node(self.told, nodes, in_step=True)
        own = views if self.operation.step is None else {}
        job = [
            Hold(name, nodes[node], request, own.get(node, []), allocation)
            for node, allocation in self.record.allocations.items()
        ]
        if self.refusal and self.operation.step is None:  # the record came too late to show GPUs
            return list(self._of_tasks(job, ()))
        step = [
            Hold(f"{name}.0", each.node, asked, views[each.node.name], each.allocation, each)
            for each in job
            if (asked := self.operation.step) and each.node.name in views
        ]
        found = [
            *judge([*others, *job, *step]),
            *resources.of_job(job),
            *records.as_requested(job[0], self.record),
            *grants.within_nodes(job, sorted(views)),
        ]
        try:
            return [*found, *self._of_tasks(job, step)]
        except Wrong:  # variables that make no sense, which `judge` has reported
            return found

    def _of_tasks(self, job: Sequence[Hold], step: Sequence[Hold]) -> Iterator[Violation]:
        request, own = self.operation.request, self.operation.step
        if self.refusal:
            plain = own or request.parse("")
            yield from fits.step_fits(f"{job[0].holder}.0", plain, job, (), self.refusal)
        elif ran := step or [hold for hold in job if hold.views]:
            asked = own if own and own.options else request
            yield from resources.of_tasks(ran, asked)
            yield from binding.of_tasks(ran, asked)
