"""A job that is submitted as a user would, runs its tasks and ends, and is judged afterwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.explore.operations import Operation
from atf.explore.tasks import views_by_node
from atf.rules import grants
from atf.rules.history import History, Hold, Refusal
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

    def enter(
        self,
        history: History,
        nodes: Mapping[str, Node],
        open_: Sequence[Node],
        beside: Sequence[Hold] = (),
        fabric: Fabric | None = None,
    ) -> None:
        """On the nodes in `open_`, what fits beside the other jobs is due."""
        name, request, own = self.operation.name, self.operation.request, self.operation.step
        if self.record is None:
            refusal = Refusal(name, request, self.refusal, True, open_, (), beside, fabric)
            history.refusals.append(refusal)
            return
        views = views_by_node(self.told, nodes, in_step=True)
        job = [
            Hold(name, nodes[at], request, () if own else views.get(at, ()), it, record=self.record)
            for at, it in self.record.allocations.items()
        ]
        if self.refusal:
            step = Refusal(f"{name}.0", own or Request({}), self.refusal, True, job=job)
            history.refusals.append(step)
            if own is None:  # the record came too late to show the job's GPUs
                return
        history.holds += job
        history.holds += [
            Hold(f"{name}.0", each.node, own, views[each.node.name], each.allocation, each)
            for each in job
            if own and each.node.name in views
        ]
        history.violations += grants.within_nodes(job, sorted(views))
