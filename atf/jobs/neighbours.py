"""Tells a test's jobs from everybody else's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from atf.cluster import fit, sweep
from atf.cluster.provider import Provider
from atf.jobs.job_or_step import JobOrStep
from atf.jobs.state import HAS_DEVICES, Phase
from atf.slurm import hostlist, queries
from atf.slurm.records import NodeRecord

_NOT_QUIET = frozenset({"COMPLETING", "POWERING_DOWN", "REBOOT_ISSUED", "REBOOT_REQUESTED"})


def taken(
    provider: Provider, ours: Sequence[JobOrStep], records: Iterable[NodeRecord]
) -> list[str]:
    """Those of these nodes that are taken by anything but the test's running jobs."""
    cpus: Counter[str] = Counter()
    for job in ours:
        for hold in job.holds if job.has_started() and job.phase in HAS_DEVICES else ():
            cpus[hold.node.name] += len(hold.allocation.cpus) * (job.phase is Phase.HOLDING)
    # Backfill may have planned the node for one of ours.
    states = _NOT_QUIET if ours else _NOT_QUIET | {"PLANNED"}
    return [
        record.name
        for record in records
        if record.number("CPUAlloc") > cpus[record.name]
        or record.states & states
        or (record.is_reserved and not provider.site.reservation)
        or (record.gres_in_use and record.name not in cpus)
    ]


def visitors(
    provider: Provider, ours: Sequence[JobOrStep], nodes: Sequence[str], *, lately: bool = False
) -> list[str]:
    """The ids of other jobs on these nodes; `lately`, also of those that came and went.

    Node records alone would miss suspended jobs, which hold GPUs but no CPUs.
    """
    filters = ["--states=all", f"--nodelist={hostlist.compress(list(nodes))}"]
    rows = [row for row in queries.queue(provider.slurm, *filters) if row.state != "PENDING"]
    ids = {job.known_id for job in ours}
    # The controller's clock alone decides what counts as during this test.
    began = min((row.submitted for row in rows if row.id in ids), default="never")
    seen = [
        row.id
        for row in rows
        if row.id not in ids
        and (
            not row.has_ended
            or (lately and row.ended >= began and sweep.run_of(row) != provider.workspace.name)
        )
    ]
    if seen or not provider.inventory.hides_jobs:
        return seen
    records = provider.look_at(nodes, anew=True).values()
    busy = taken(provider, ours, (each for each in records if each.number("CPUAlloc")))
    return ["(hidden by PrivateData)"] * bool(busy)


def leave_a_gpu_free(provider: Provider) -> bool:
    """Whether any node of the run has a GPU and a CPU that nobody uses."""
    nodes = [node for node in provider.inventory.nodes.values() if node.gpus]
    records = provider.look_at(node.name for node in nodes)
    rooms = (
        fit.Room.free(replace(node, record=record))
        for node in nodes
        if (record := records.get(node.name)) and not record.trouble
        if provider.site.reservation or not record.is_reserved
    )
    return any(room.has("gpu").number and room.cpus.number > 0 for room in rooms)


def fill_the_users_limit(provider: Provider, ours: Sequence[JobOrStep]) -> bool:
    """Whether the test's jobs are all that count against a limit of its user's."""
    names = {job.gate.name for job in ours}
    rows = sweep.own_jobs(provider.slurm)
    return any(row.state != "PENDING" for row in rows) and all(row.name in names for row in rows)
