"""Where jobs can preempt, each is submitted held, and starts only if it is seen to be harmless."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from atf.cluster import sweep
from atf.cluster.plan import held
from atf.cluster.plan.preemption import Preemption
from atf.errors import CouldNotCheck, Forbidden
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.records import NodeRecord

CURES = (
    "Reserve nodes for yourself and give --atf-reservation=NAME, or accept the risk to other "
    "people's jobs with --atf-may-preempt."
)


class WouldPreempt(Forbidden):
    def __init__(self, job: str, harm: str) -> None:
        super().__init__(f"job {job} was cancelled before it could start, since {harm}. {CURES}")
        self.harm = harm


@dataclass(frozen=True)
class Guard:
    slurm: Slurm
    run: str
    preemption: Preemption
    nodes: Mapping[str, NodeRecord]
    reservation: str | None
    """The one that the run was given."""
    later: str = held.LATER
    """The --begin that holds a job."""

    def harm(self, partition: str, qos: str, reservation: str, nodes: Sequence[str]) -> str | None:
        """How a job that Slurm has recorded so could hurt others, if it ran on any of the nodes."""
        records = [self.nodes[name] for name in nodes if name in self.nodes]
        is_reserved = reservation == self.reservation
        by_priority = None if is_reserved else self.preemption.by_priority(partition, qos, records)
        return by_priority or self.preemption.by_reservation(reservation, records)

    def admit(self, ids: Sequence[str], when: str = "now") -> dict[str, WouldPreempt]:
        """Lets these held jobs start, but for those that it returns, which it cancels."""
        harms: dict[str, WouldPreempt] = {}
        rows = queries.waiting(self.slurm, f"--jobs={','.join(ids)}") if ids else []
        for row in rows:
            nodes = self._nodes_of(row)
            harm = self.harm(row.partition, row.qos, row.reservation, nodes)
            if harm := harm or self._harm_inside_reservation(row, nodes):
                harms[row.whole_id] = WouldPreempt(row.whole_id, harm)
        self.slurm.cancel(list(harms))
        # One that is not listed has been cancelled meanwhile.
        if harmless := [*dict.fromkeys(row.whole_id for row in rows if row.whole_id not in harms)]:
            try:
                self.slurm.query(
                    *held.starting(harmless, when), absent="finished|no longer pending"
                )
            except CouldNotCheck:
                self.slurm.cancel(harmless)
                raise
        return harms

    def _nodes_of(self, row: queries.WaitingRow) -> list[str]:
        if row.is_pinned:
            return hostlist.expand(row.required)
        partitions, excluded = {*row.partition.split(",")}, {*hostlist.expand(row.excluded)}
        inside = (
            n for n, record in self.nodes.items() if partitions & {*record.members("Partitions")}
        )
        return [name for name in inside if name not in excluded]

    def _harm_inside_reservation(self, row: queries.WaitingRow, nodes: list[str]) -> str | None:
        """Others may have been there before the reservation began, or may share it."""
        harm = self.preemption.by_priority(row.partition, row.qos, [self.nodes[n] for n in nodes])
        if not harm:
            return None
        jobs = queries.queue(
            self.slurm, "--states=running", f"--nodelist={hostlist.compress(nodes)}"
        )
        others = [f"job {job.id}" for job in jobs if sweep.run_of(job) != self.run]
        if not jobs and "jobs" in self.preemption.config.get("privatedata", ""):
            records = queries.nodes(self.slurm, nodes).values()
            others = ["a hidden job" for record in records if record.number("CPUAlloc")]
        return f"{harm}, and {others[0]} runs on its reserved nodes" if others else None
