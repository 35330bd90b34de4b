"""Chooses the nodes that a test runs on, and makes sure that the site lets jobs run there."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from atf.cluster import fit
from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.cluster.polling import ticks
from atf.cluster.provider import FIRST_LOOK, Provider
from atf.cluster.request import Request
from atf.errors import (
    CannotRun,
    CouldNotCheck,
    Forbidden,
    LaunchBroke,
    NotApplicable,
    Refused,
    WorkFolderUnseen,
)
from atf.jobs import neighbours
from atf.jobs.cluster import Cluster
from atf.slurm import hostlist, queries
from atf.slurm.commands import user_name
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord

_WITNESSES = 2
"""If so many more nodes cannot use the work folder either, the fault is not the first one's."""


class _Sorted(NamedTuple):
    idle: list[Node]
    busy: list[Node]
    """From least to most."""
    troubles: list[str]


def choose_nodes(provider: Provider, needs: Needs) -> list[Node]:
    """The least busy nodes that meet the needs. Waits for idle ones if the test wants those."""
    while True:
        nodes = _choose(provider, needs)[::-1]
        provider.home = provider.route_to(nodes)
        if provider.workspace.is_local or all(try_a_job(provider, node) for node in nodes):
            return nodes


def try_a_job(provider: Provider, node: Node | None) -> bool:
    """Finds a missing account, or that the work folder is not shared, before a check does.

    False if this one node cannot use the folder, which the run then does without.
    """
    if node.name in provider.tried_nodes if node else provider.has_run_a_job:
        return True
    if provider.site.free_gpus and not node:  # which must not wait in the queue
        return True
    try:
        try:
            _run_job(provider, node)
        except WorkFolderUnseen:
            if node and (provider.has_run_a_job or _another_node_runs_a_job(provider, node)):
                provider.blame_for_work_folder(node)
                return False
            provider.do_without_folder()
            _run_job(provider, node)
    except LaunchBroke:
        if node:  # otherwise the check may not use the node that Slurm chose
            raise
    except (Forbidden, Refused, WorkFolderUnseen) as error:
        if not provider.has_run_a_job:
            raise CannotRun(f"a first small job did not run: {error}") from None
    return True


def _choose(provider: Provider, needs: Needs) -> list[Node]:
    inventory, patience = provider.inventory, provider.idle_patience
    # From the end, since Slurm left to itself takes the first: a job there was placed as asked.
    candidates = needs.candidates(inventory)[::-1]
    if len(candidates) > FIRST_LOOK:
        idle = _sort_out(provider, candidates[:FIRST_LOOK]).idle
        awake = [node for node in idle if not provider.last_seen[node.name].is_asleep]
        if chosen := inventory.together(awake, needs.nodes):
            return chosen
    for waited in ticks(patience.seconds, first=0.2, longest=5):
        idle, busy, troubles = _sort_out(provider, candidates, anew=waited > 0.1)
        if chosen := inventory.together(idle, needs.nodes):
            patience.regain()
            return chosen
        if not (chosen := inventory.together(idle + busy, needs.nodes)):
            said = "; ".join(troubles[:8])
            cure = ". To test a drained node, put it in a reservation and resume it"
            raise CouldNotCheck(
                f"the nodes that suit take no jobs: {said}{cure * ('DRAIN' in said)}"
            )
        is_content = provider.site.takes_what_is_free
        if not (needs.alone if is_content else needs.wants_idle_nodes):
            roomy = [node for node in busy if _has_room(provider, node, needs)]
            if free := inventory.together(idle + roomy, needs.nodes):
                return free
        names = hostlist.compress([node.name for node in reversed(busy)])
        if is_content and neighbours.leave_a_gpu_free(provider):
            raise NotApplicable(f"other people's jobs leave too little of {names} free now")
        if not needs.wants_idle_nodes:
            return chosen
        provider.progress(
            f"waiting for idle nodes among {names} ({waited:.0f} of {patience.seconds:.0f} s)"
        )
    patience.lose()
    cure = "" if provider.site.reservation else ", or reserve nodes and give --atf-reservation"
    raise CouldNotCheck(
        f"this test needs nodes to itself, and {names} stayed busy. "
        f"Wait longer with --atf-queue-wait{cure}."
    )


def _has_room(provider: Provider, node: Node, needs: Needs) -> bool:
    record = provider.last_seen[node.name]
    gres = f"gpu:{needs.gpus}"
    if (needs.mps or needs.shard) and node.sharing:
        gres += f",{node.sharing}:{node.shares_per_gpu(node.sharing)}"
    cpus = max(needs.cpus, needs.cores * node.threads, needs.jobs * node.threads)
    request = provider.completed(Request.of(gres=gres, cpus=cpus, node=node))
    lacks = fit.Room.free(replace(node, record=record)).lacks(fit.least(request, node))
    return not lacks and "PLANNED" not in record.states


def _another_node_runs_a_job(provider: Provider, node: Node) -> bool:
    others = [each for each in provider.inventory.nodes.values() if each is not node]
    idle, busy, _ = _sort_out(provider, others)
    awake = [each for each in idle + busy if not provider.last_seen[each.name].is_asleep]
    for other in awake[:_WITNESSES]:
        try:
            _run_job(provider, other)
        except (WorkFolderUnseen, Forbidden, Refused, NotApplicable):
            continue
        return True
    return False


def _run_job(provider: Provider, node: Node | None) -> None:
    least = provider.route_to([node] if node else []).limits.least_gpus
    try:
        _run(provider, node, least)
    except (Forbidden, Refused):  # some filters insist that jobs use a GPU
        if least:
            raise
        _run(provider, node, 1)


def _run(provider: Provider, node: Node | None, gpus: int) -> None:
    with Cluster(provider) as cluster:
        job = cluster.srun(node=node, gres=f"gpu:{gpus}" if gpus else None)
        job.dismiss()
        provider.tried_nodes.add(job.started().task.env.get("SLURMD_NODENAME", ""))


def _sort_out(provider: Provider, nodes: list[Node], *, anew: bool = False) -> _Sorted:
    records = provider.look_at((node.name for node in nodes), anew=anew)
    troubles = {name: record.trouble for name, record in records.items() if record.trouble}
    troubles.update({name: f"{name} {why}" for name, why in provider.node_faults.items()})
    reserved = [name for name, record in records.items() if record.is_reserved]
    if reserved and not provider.site.reservation:
        from atf.waits.reservations import keeping

        reservations = queries.reservations(provider.slurm)
        for name in reserved:
            for found, fields in keeping(name, reservations, user_name()):
                if fields.get("State") == "ACTIVE":
                    cure = f"to run inside it, give --atf-reservation={found}"
                    troubles.setdefault(name, f"a reservation has them; {cure}")
    up = [node for node in nodes if node.name in records and node.name not in troubles]
    # Nodes that were tried come first, and one that sleeps is woken only if it must be.
    up.sort(key=lambda n: (records[n.name].is_asleep, n.name not in provider.tried_nodes))
    taken = set(neighbours.taken(provider, (), records.values()))
    busy = sorted((node for node in up if node.name in taken), key=lambda n: _load(records[n.name]))
    idle = [node for node in up if node.name not in taken]
    return _Sorted(idle, busy, list(dict.fromkeys(troubles.values())))


def _load(record: NodeRecord) -> tuple[bool, int, int]:
    """Least for a node that has a free CPU and the most free GPUs."""
    free_cpus = record.number("CPUTot") - record.number("CPUAlloc")
    return not free_cpus, total(record.gres_used, "gpu") - total(record.gres, "gpu"), -free_cpus
