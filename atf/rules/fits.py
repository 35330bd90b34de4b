"""What plainly fits is granted: a job on an idle cluster, and a step in an idle job.

A request plainly fits if some way to lay it out has room for the most that it may take.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from atf.cluster import fit
from atf.cluster.fit import Amount, Part, Room
from atf.cluster.limits import amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.held import takes_all
from atf.rules.history import Hold, Refusal
from atf.rules.violation import Rule, Violation
from atf.slurm.answers import NO_SUCH_NODE
from atf.slurm.gres import Allocation, total

# Enough for every request that is generated, and it bounds the search on a twin of many nodes.
_MOST_NODES = 2
# srun(1) lets a request have only one option of each of these groups.
_RIVALS = (
    ("cpus-per-gpu", "cpus-per-task"),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("ntasks-per-gpu", "gpus-per-task", "tres-per-task"),
    ("ntasks-per-gpu", "gpus-per-socket"),
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("ntasks-per-gpu", "ntasks-per-socket"),
    ("gres", "gpus-per-node"),
    ("hint", "threads-per-core"),
)


def violations(refusal: Refusal) -> Iterator[Violation]:
    if holds := _in_its_job(refusal) if refusal.job else _on_idle_nodes(refusal):
        kind, where = ("step", "in its idle job") if refusal.job else ("job", "on the idle cluster")
        text = f"{kind} {refusal.holder} fits {where}, but is not granted: {refusal.words}"
        yield Violation(Rule.REFUSED, text, tuple(holds), answer=refusal.words)


def is_legal(request: Request) -> bool:
    """Whether no option excludes another, or lacks one that it needs."""
    counts_gpus = request.has("gres", "gpus", "gpus-per-node")
    counts_tasks = request.has("ntasks") or all(map(request.has, ("nodes", "ntasks-per-node")))
    is_total_alone = request.has("gpus") and not request.has("nodes")
    has_no_gpu = request.shares or request.options.get("gres") == "none"
    nodes = fit.fewest_nodes(request)
    gpus = fit.gpus_in_all(request, nodes) or 0
    return not (
        any(sum(map(request.has, group)) > 1 for group in _RIVALS)
        or (request.per_task and not (counts_tasks or is_total_alone))
        or (request.per_socket and not request.has("sockets-per-node"))
        or (request.has("ntasks-per-gpu") and counts_gpus == request.has("ntasks"))
        or request.number("ntasks") % (request.number("ntasks-per-gpu") or 1)
        or 0 < gpus * request.number("cpus-per-gpu") < (fit.tasks_in_all(request, nodes, gpus) or 0)
        or (has_no_gpu and request.has("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"))
    )


def _on_idle_nodes(refusal: Refusal) -> list[Hold]:
    """What the job could have had."""
    request = refusal.request
    rooms = [
        # No release is sure to gather the shares of several GPUs.
        replace(Room.idle(node), shares=Amount(max(node.shares, default=0)))
        for node in refusal.nodes
        if _is_promised(refusal, node)
    ]
    chosen = _place(request, rooms, is_step=False)
    return [Hold(refusal.holder, room.node, request, (), Allocation(), start=0) for room in chosen]


def _is_promised(refusal: Refusal, node: Node) -> bool:
    request = refusal.request
    # slurm.conf(5) calls it a best effort to meet such memory with more CPUs.
    if 0 < amount(node, "MaxMemPerCPU") < request.number("mem") and refusal.words == NO_SUCH_NODE:
        return False
    # Slurm does not say what shares a job gets that is also given every GPU of its node.
    has_shares = request.shares or any(item.name != "gpu" for item in request.per_task)
    if has_shares and fit.takes_whole_node(request, node):
        return len(node.gpus) == 1
    return not 0 < amount(node, "MaxNodes") < (request.number("nodes") or _MOST_NODES)


def _in_its_job(refusal: Refusal) -> list[Hold]:
    """What the step could have had."""
    request, job, asked = refusal.request, refusal.job, refusal.job[0].request
    # What a step inherits is its job's request, and a total may need all of the job's nodes.
    inherits_a_total = not request.names_gres and (asked.per_job or asked.per_task)
    is_partial = inherits_a_total and request.number("nodes") not in (0, len(job))
    if is_partial or not _named_types(request) <= _named_types(asked):
        return []
    if takes_all(job[0]) and request.names_gres:
        return []
    nodes = min(len(job), request.number("ntasks") or len(job))
    whole = request.with_defaults({"nodes": str(nodes)})
    rooms = [Room.of_job(hold.node, hold.allocation) for hold in job]
    if request.options and not _place(whole, rooms, is_step=True):
        return []
    parents = [hold for hold in job if request.options.get("nodelist") in (None, hold.node.name)]
    return [Hold(refusal.holder, each.node, request, (), each.allocation, each) for each in parents]


def _place(request: Request, rooms: Sequence[Room], *, is_step: bool) -> Sequence[Room]:
    """The fewest rooms that hold the request between them. Empty if none plainly do."""
    if not is_legal(request):
        return ()
    named = request.options.get("nodelist")
    each_room = (room for room in rooms if named in (None, room.node.name))
    able = [(room, parts) for room in each_room if (parts := _parts(request, room, is_step))]
    for count in [request.number("nodes")] if request.has("nodes") else range(1, _MOST_NODES + 1):
        for chosen in itertools.combinations(able, count):
            layouts = itertools.product(*(parts for _, parts in chosen))
            used = [room for room, _ in chosen]
            if _has_the_types(request, used) and any(_adds_up(request, each) for each in layouts):
                return used
    return ()


def _adds_up(request: Request, parts: Sequence[Part]) -> bool:
    gpus, tasks = map(sum, zip(*parts, strict=True))
    wanted_tasks = fit.tasks_in_all(request, len(parts), gpus) or len(parts)
    return tasks == wanted_tasks and gpus == (fit.gpus_in_all(request, len(parts)) or 0)


def _has_the_types(request: Request, rooms: Sequence[Room]) -> bool:
    """srun(1) wants one of each type of --gpus on every node."""
    return all(
        len(rooms) <= item.count <= sum(room.has("gpu", item.type).number for room in rooms)
        for item in request.per_job
    )


def _parts(request: Request, room: Room, is_step: bool) -> list[Part]:
    """Each part of the request that one node could take."""
    gpus = room.has("gpu").number
    tasks = min(room.cpus.number, fit.tasks_in_all(request, _MOST_NODES, _MOST_NODES * gpus) or 1)
    takes = fit.most_of_step if is_step else fit.most
    return [
        part
        for part in itertools.starmap(Part, itertools.product(range(gpus + 1), range(1, tasks + 1)))
        if _is_as_asked(request, room.node, part)
        and _has_the_sockets(request, room, part)
        and not replace(room, near_cpus=()).lacks(takes(request, room.node, part))
    ]


def _is_as_asked(request: Request, node: Node, part: Part) -> bool:
    sockets, each = request.number("sockets-per-node"), request.number("ntasks-per-gpu")
    counts = (
        total(request.per_node, "gpu"),
        total(request.per_task, "gpu") * part.tasks,
        total(request.per_socket, "gpu") * sockets,
    )
    return (
        all(count in (0, part.gpus) for count in counts)
        and part.gpus >= len(request.per_job)
        and request.number("ntasks-per-node") in (0, part.tasks)
        and request.number("ntasks-per-socket") in (0, *range(part.tasks, node.cpus))
        and (not each or part.tasks == each * part.gpus)
        and part.tasks <= (part.gpus * fit.cpus_per_gpu(request, node) or part.tasks)
    )


def _has_the_sockets(request: Request, room: Room, part: Part) -> bool:
    """Whether it fits on whichever sockets Slurm takes its GPUs from."""
    node, sockets = room.node, request.number("sockets-per-node")
    if sockets > node.sockets or (request.per_socket and not all(gpu.cores for gpu in node.gpus)):
        return False
    if any(it.count * node.sockets > room.has("gpu", it.type).number for it in request.per_socket):
        return False
    if not (fit.enforces_binding(request, node) and any(gpu.cores for gpu in node.gpus)):
        return True
    # Only with all GPUs of the node is a job sure of more than one socket.
    is_even = part.gpus == len(node.gpus) and (part.tasks == 1 or not part.tasks % node.sockets)
    socket = Room.idle(node).cpus.number // node.sockets
    return (is_even or fit.most_cpus(request, node, part) <= socket) and sockets <= max(
        1, part.gpus
    )


def _named_types(request: Request) -> set[str | None]:
    items = request.per_node + request.per_job + request.per_task + request.per_socket
    return {item.type for item in items if total([item], "gpu")}
