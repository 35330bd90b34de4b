"""What is certainly left of a node beside its jobs, and of a job beside its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from atf.cluster import fit
from atf.cluster.fit import Amount, Part, Room
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.books import is_given_by_thread
from atf.rules.held import shares, takes_all, whole_gpus
from atf.rules.hold import Hold


def of_node(node: Node, request: Request, beside: Sequence[Hold]) -> list[Room]:
    """Any one of these is open to the request. There are several if it must keep to a socket."""
    jobs = [hold for hold in beside if hold.node is node and not hold.job]
    if jobs and (fit.takes_whole_node(request, node) or any(map(takes_all, jobs))):
        return []
    room = _less(Room.idle(node), range(len(node.gpus)), dict(enumerate(node.shares)), jobs)
    cpus = room.cpus.number - sum(len(job.allocation.cpus) for job in jobs)
    memory = room.memory.number - sum(job.allocation.memory for job in jobs) * node.tracks_memory
    room = replace(room, cpus=Amount(cpus), memory=Amount(memory))
    if not jobs:
        return [room]
    if request.has("sockets-per-node") or node.other_gres:
        return []
    if not (fit.enforces_binding(request, node) and any(gpu.cores for gpu in node.gpus)):
        return [room]
    homes = dict.fromkeys(gpu.cores for gpu in node.gpus)
    return [_near(room, cores, jobs) for cores in homes]


def of_job(job: Hold, request: Request, beside: Sequence[Hold]) -> list[Room]:
    room, given = Room.of_job(job.node, job.allocation), job.allocation
    if is_given_by_thread(job.node):
        own = fit.least_cpus(job.request, job.node, Part(len(given.gpus), 1))
        room = replace(room, cpus=min(room.cpus, Amount(own)))
    steps = [hold for hold in beside if hold.job is job and not hold.request.has("overlap")]
    if not steps or request.has("overlap"):
        return [room]
    requests = (request, *(step.request for step in steps))
    # Any other step has all of its job's CPUs or memory, or GPUs that its tasks do not show.
    if not all(each.has("exact") and (each.has("mem") or not given.memory) for each in requests):
        return []
    if job.request.binds_gpus or not request.names_gres or len(given.shares) > 1:
        return []
    taken = (int(step.views[0].env["SLURM_CPUS_ON_NODE"]) for step in steps)
    cpus = room.cpus.number - sum(fit.rounded_up(each, job.node.threads) for each in taken)
    memory = given.memory - sum(fit.megabytes(step.request, "mem") for step in steps)
    room = _less(room, given.gpus, given.shares, steps)
    return [replace(room, cpus=Amount(cpus), memory=Amount(memory if given.memory else 0))]


def _less(
    room: Room, gpus: Collection[int], capacity: Mapping[int, int], holds: Sequence[Hold]
) -> Room:
    """With those of these GPUs and shares that the holds leave."""
    node, whole = room.node, {gpu for hold in holds for gpu in whole_gpus(hold)}
    used = sum((Counter(shares(hold)) for hold in holds), Counter[int]())
    types = [node.gpus[gpu].type for gpu in gpus if gpu not in whole and not used[gpu]]
    flags = node.gres_flags(node.sharing or "") or ()
    serves_one = "one_sharing" in flags or (node.sharing == "mps" and "all_sharing" not in flags)
    open_ = (gpu for gpu in (used if used and serves_one else capacity) if gpu not in whole)
    # No release is sure to gather the shares of several GPUs.
    left = max((capacity.get(gpu, 0) - used[gpu] for gpu in open_), default=0)
    return replace(room, gpus={**Counter(types), None: len(types)}, shares=Amount(left))


def _near(room: Room, cores: Sequence[int], jobs: Sequence[Hold]) -> Room:
    """The part of a room that has these `Cores=`."""
    node = room.node
    gpus = [gpu.index for gpu in node.gpus if gpu.cores == cores]
    busy = {cpu // node.threads for job in jobs for cpu in job.allocation.cpus}
    cpus = min(room.cpus.number, len(set(cores) - busy) * node.threads)
    return replace(_less(room, gpus, {n: node.shares[n] for n in gpus}, jobs), cpus=Amount(cpus))
