"""Whether a user's job can run on the cluster now, for seconds, without touching anybody else's."""

from __future__ import annotations

from atf.cluster import fit
from atf.cluster.provider import Provider
from atf.errors import CouldNotCheck
from atf.jobs.portions import claimants
from atf.slurm.records import JobRecord
from atf.waits import asked


def nodes_for(job: JobRecord, provider: Provider) -> set[str]:
    """Those on which it preempts, wakes and overtakes nothing. Raises if they are too few."""
    nodes = asked.allowed_nodes(job, list(provider.inventory.nodes.values()))
    count, request = asked.fewest_nodes(job, nodes), asked.request_of(job)
    part, fields = fit.even_part(request, count), job.fields
    reservation = fields.get("Reservation", "")
    nodes = [node for node in nodes if not node.record.trouble]

    def require_enough(lack: str) -> None:
        names = {node.name for node in nodes}
        if len(names) < count or not names.issuperset(job.requested_nodes):
            raise CouldNotCheck(lack)

    nodes = [node for node in nodes if not node.record.is_asleep]
    require_enough("too few of its nodes are up, awake and open to a harmless job")
    names = [node.name for node in nodes]
    if provider.guard and (
        harm := provider.guard.harm(fields["Partition"], fields.get("QOS", ""), reservation, names)
    ):
        raise CouldNotCheck(harm)
    nodes = [
        node
        for node in nodes
        if (reservation or not node.record.is_reserved)
        and not fit.Room.free(node).lacks(fit.most(request, node, part))
    ]
    require_enough("its nodes have no room for it now")
    awaited = claimants(provider, nodes)
    nodes = [node for node in nodes if node not in awaited and "PLANNED" not in node.record.states]
    require_enough("other jobs are waiting for its nodes")
    return {node.name for node in nodes}
