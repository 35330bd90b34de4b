"""What plainly fits is granted: a job beside the other jobs, and a step beside the other steps.

A request plainly fits if some way to lay it out has room for the most that it may take.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from atf.cluster import fit
from atf.cluster.fit import Part, Room
from atf.cluster.limits import amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.rules import left, topology
from atf.rules.held import takes_all
from atf.rules.history import Hold, Refusal
from atf.rules.violation import Rule, Violation
from atf.slurm import hostlist
from atf.slurm.answers import NO_SUCH_NODE
from atf.slurm.gres import Allocation, total

# Enough for every request that is generated, and it bounds the search on a twin of many nodes.
_MOST_NODES = 4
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
    if holds := _in_its_job(refusal) if refusal.job else _on_the_nodes(refusal):
        kind, where = ("step", "in its idle job") if refusal.job else ("job", "on the idle cluster")
        if refusal.beside:
            names = hostlist.compress([hold.node.name for hold in holds])
            others = ", ".join(dict.fromkeys(hold.holder for hold in refusal.beside))
            where = f"on {names} beside {others}"
        text = f"{kind} {refusal.holder} fits {where}, but is not granted: {refusal.words}"
        yield Violation(Rule.REFUSED, text, tuple(holds), answer=refusal.words)


def places(
    request: Request, nodes: Sequence[Node], beside: Sequence[Hold], fabric: Fabric
) -> Iterator[list[Node]]:
    """Each set of nodes on which a job is due, the smallest first."""
    usable = (node for node in nodes if may_use(request, node) and _is_promised(request, node))
    rooms = [each for node in usable for each in left.of_node(node, request, beside)]
    for place in _places(request, rooms, is_step=False):
        is_within = not any(0 < amount(node, "MaxNodes") < len(place) for node in place)
        if is_within and topology.is_promised(fabric, request, [node.name for node in place]):
            yield place


def node_counts(request: Request) -> range:
    least, _, most = request.options.get("nodes", f"1-{_MOST_NODES}").partition("-")
    return range(int(least), int(most or least) + 1)


def named(request: Request) -> set[str]:
    """The nodes that it must have."""
    return set(hostlist.expand(request.options.get("nodelist", "")))


def may_use(request: Request, node: Node) -> bool:
    is_excluded = node.name in hostlist.expand(request.options.get("exclude", ""))
    return node.meets(request.options.get("constraint", "")) and not is_excluded


def is_legal(request: Request) -> bool:
    """Whether no option excludes another, or lacks one that it needs."""
    counts_gpus = request.has("gres", "gpus", "gpus-per-node")
    counts_tasks = request.has("ntasks") or all(map(request.has, ("nodes", "ntasks-per-node")))
    is_total_alone = request.has("gpus") and not request.has("nodes")
    has_no_gpu = request.shares or request.options.get("gres") == "none" or not request.names_gres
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


def _on_the_nodes(refusal: Refusal) -> list[Hold]:
    """What the job could have had."""
    request, nodes = refusal.request, refusal.nodes
    if refusal.words == NO_SUCH_NODE:
        # slurm.conf(5) calls it a best effort to meet such memory with more CPUs.
        nodes = [n for n in nodes if not 0 < amount(n, "MaxMemPerCPU") < request.number("mem")]
    place = next(places(request, nodes, refusal.beside, refusal.fabric or Fabric()), [])
    return [Hold(refusal.holder, node, request, (), Allocation(), start=0) for node in place]


def _is_promised(request: Request, node: Node) -> bool:
    # Slurm does not say what shares a job gets that is also given every GPU of its node.
    has_shares = request.shares or any(item.name != "gpu" for item in request.per_task)
    return not (has_shares and fit.takes_whole_node(request, node)) or len(node.gpus) == 1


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
    rooms = [each for hold in job for each in left.of_job(hold, request, refusal.beside)]
    if request.options and not any(_places(whole, rooms, is_step=True)):
        return []
    parents = [hold for hold in job if request.options.get("nodelist") in (None, hold.node.name)]
    return [Hold(refusal.holder, each.node, request, (), each.allocation, each) for each in parents]


def _places(request: Request, rooms: Sequence[Room], *, is_step: bool) -> Iterator[list[Node]]:
    """The nodes of each choice of rooms that plainly hold the request between them."""
    if not is_legal(request):
        return
    able = [(each, parts) for each in rooms if (parts := _parts(request, each, is_step))]
    required = named(request)
    for count in node_counts(request):
        for chosen in itertools.combinations(able, count):
            used = [each for each, _ in chosen]
            names = {each.node.name for each in used}
            if len(names) == count and required <= names and _has_the_types(request, used):
                sums = functools.reduce(_sums, (parts for _, parts in chosen))
                if any(_adds_up(request, count, *each) for each in sums):
                    yield [each.node for each in used]


def _sums(some: Collection[Part], others: Collection[Part]) -> Collection[Part]:
    return {Part(a.gpus + b.gpus, a.tasks + b.tasks) for a in some for b in others}


def _adds_up(request: Request, nodes: int, gpus: int, tasks: int) -> bool:
    wanted_tasks = fit.tasks_in_all(request, nodes, gpus) or nodes
    return tasks == wanted_tasks and gpus == (fit.gpus_in_all(request, nodes) or 0)


def _has_the_types(request: Request, rooms: Sequence[Room]) -> bool:
    """srun(1) wants one of each type of --gpus on every node."""
    return all(
        len(rooms) <= item.count <= sum(room.has("gpu", item.type).number for room in rooms)
        for item in request.per_job
    )


def _parts(request: Request, room: Room, is_step: bool) -> Collection[Part]:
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
