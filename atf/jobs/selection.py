"""Chooses the nodes that a test runs on, and makes sure once that the site lets jobs run there."""

from __future__ import annotations

from typing import NamedTuple

from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.cluster.polling import ticks
from atf.cluster.provider import FIRST_LOOK, Provider
from atf.errors import CannotRun, CouldNotCheck, Forbidden, Refused, WorkFolderUnseen
from atf.jobs import neighbours
from atf.jobs.cluster import Cluster
from atf.slurm import hostlist, queries
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord
from atf.waits import pending


class _Sorted(NamedTuple):
    idle: list[Node]
    busy: list[Node]
    """From least to most."""
    troubles: list[str]


def choose_nodes(provider: Provider, needs: Needs) -> list[Node]:
    """The least busy nodes that meet the needs. Waits for idle ones if the test wants those."""
    inventory, patience = provider.inventory, provider.idle_patience
    # From the end, since Slurm left to itself takes the first: a job there was placed as asked.
    candidates = needs.candidates(inventory)[::-1]
    if len(candidates) > FIRST_LOOK:
        idle = _sort_out(provider, candidates[:FIRST_LOOK]).idle
        if chosen := inventory.together(idle, needs.nodes):
            return chosen[::-1]
    for waited in ticks(patience.seconds, first=0.2, longest=5):
        idle, busy, troubles = _sort_out(provider, candidates, anew=waited > 0.1)
        if chosen := inventory.together(idle, needs.nodes):
            patience.regain()
            return chosen[::-1]
        if not (chosen := inventory.together(idle + busy, needs.nodes)):
            said = "; ".join(troubles[:8])
            cure = ". To test a drained node, put it in a reservation and resume it" * (
                "DRAIN" in said
            )
            raise CouldNotCheck(f"the nodes that suit take no jobs: {said}{cure}")
        if not needs.wants_idle_nodes:
            return chosen[::-1]
        names = hostlist.compress([node.name for node in reversed(busy)])
        provider.progress(
            f"waiting for idle nodes among {names} ({waited:.0f} of {patience.seconds:.0f} s)"
        )
    patience.lose()
    cure = "" if provider.site.reservation else ", or reserve nodes and give --atf-reservation"
    raise CouldNotCheck(
        f"this test needs nodes to itself, and {names} stayed busy. "
        f"Wait longer with --atf-queue-wait{cure}."
    )


def try_a_job(provider: Provider, node: Node | None) -> None:
    """Finds a missing account or a work folder that the nodes cannot see, before any check."""
    if provider.has_run_a_job or provider.site.free_gpus:  # which must not wait in the queue
        return
    try:
        try:
            _run_job(provider, node, gres=None)
        except (Forbidden, Refused):  # some sites insist that jobs use a GPU
            _run_job(provider, node, gres="gpu:1")
    except (Forbidden, Refused, WorkFolderUnseen) as error:
        raise CannotRun(f"a first small job did not run: {error}") from None


def _run_job(provider: Provider, node: Node | None, gres: str | None) -> None:
    with Cluster(provider) as cluster:
        job = cluster.srun(node=node, gres=gres)
        job.dismiss()
        job.started()


def _sort_out(provider: Provider, nodes: list[Node], *, anew: bool = False) -> _Sorted:
    records = provider.look_at((node.name for node in nodes), anew=anew)
    troubles = {name: record.trouble for name, record in records.items() if record.trouble}
    reserved = [name for name, record in records.items() if record.is_reserved]
    if reserved and not provider.site.reservation:
        reservations = queries.reservations(provider.slurm)
        for name in reserved:
            if found := pending.reservation_of(name, reservations):
                cure = f"to run inside it, give --atf-reservation={found}"
                troubles.setdefault(name, f"a reservation has them; {cure}")
    up = [node for node in nodes if node.name in records and node.name not in troubles]
    up.sort(key=lambda node: "POWERED_DOWN" in records[node.name].states)
    taken = set(neighbours.taken(provider, (), records.values()))
    busy = sorted((node for node in up if node.name in taken), key=lambda n: _load(records[n.name]))
    idle = [node for node in up if node.name not in taken]
    return _Sorted(idle, busy, list(dict.fromkeys(troubles.values())))


def _load(record: NodeRecord) -> tuple[bool, int, int]:
    """Least for a node that has a free CPU and the most free GPUs."""
    free_cpus = record.number("CPUTot") - record.number("CPUAlloc")
    return not free_cpus, total(record.gres_used, "gpu") - total(record.gres, "gpu"), -free_cpus
