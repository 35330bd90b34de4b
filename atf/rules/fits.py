"""What plainly fits is granted: a job on an idle cluster, and a step in an idle job.

A request plainly fits if some way to lay it out has room to spare for all that Slurm may round up.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from atf.cluster.inventory import Inventory
from atf.cluster.limits import amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules import demand
from atf.rules.demand import Part
from atf.rules.held import takes_all
from atf.rules.history import Hold
from atf.rules.violation import Rule, Violation
from atf.slurm.gres import Allocation, Gres, total

_LIMITS = ("maxcpuspernode", "maxcpuspersocket", "maxmempernode")
# Enough for every request that is generated, and it bounds the search on a twin of many nodes.
_MOST_NODES = 2


class Room(NamedTuple):
    """What there is on a node, or in a job's part of one."""

    node: Node
    types: Counter[str | None]
    shares: Sequence[int]
    cpus: int
    memory: int

    @classmethod
    def of_node(cls, node: Node) -> Room:
        types = Counter(gpu.type for gpu in node.gpus)
        return cls(node, types, node.shares, node.cpus, node.memory)

    @classmethod
    def of_job(cls, job: Hold) -> Room:
        given = job.allocation
        types = Counter(map(given.gpu_types.get, given.gpus))
        return cls(job.node, types, list(given.shares.values()), len(given.cpus), given.memory)


def job_fits(
    name: str, request: Request, nodes: Mapping[str, Node], refusal: str
) -> Iterator[Violation]:
    """For a job that was not granted on an idle cluster."""
    rooms = [Room.of_node(node) for node in nodes.values() if _site_allows(request, node)]
    if chosen := _place(request, rooms):
        text = f"job {name} fits on the idle cluster, but is not granted: {refusal}"
        holds = (Hold(name, room.node, request, (), Allocation(), start=0) for room in chosen)
        yield Violation(Rule.REFUSED, text, tuple(holds), answer=refusal)


def step_fits(
    name: str, request: Request, job: Sequence[Hold], rivals: Sequence[Hold], refusal: str
) -> Iterator[Violation]:
    """For a step that was not granted, in a job that runs no other step but `rivals`."""
    asked = job[0].request
    # What a step inherits is its job's request, and a total may need all of the job's nodes.
    inherits_a_total = not request.names_gres and (asked.per_job or asked.per_task)
    is_partial = inherits_a_total and request.number("nodes") not in (0, len(job))
    if rivals or is_partial or not _named_types(request) <= _named_types(asked):
        return
    if takes_all(job[0]) and request.names_gres:
        return
    nodes = min(len(job), request.number("ntasks") or len(job))
    whole = request.with_defaults({"nodes": str(nodes)})
    if not request.options or _place(whole, [Room.of_job(hold) for hold in job]):
        named = request.options.get("nodelist")
        parents = [hold for hold in job if named in (None, hold.node.name)]
        holds = (Hold(name, each.node, request, (), each.allocation, each) for each in parents)
        text = f"step {name} fits in its idle job, but is not granted: {refusal}"
        yield Violation(Rule.REFUSED, text, tuple(holds), answer=refusal)


def unlimited_nodes(inventory: Inventory) -> Mapping[str, Node]:
    """No nodes, where a limit of a twin's site may be the reason for any refusal."""
    settings = [inventory.config, *inventory.partitions.values()]
    values = (value for each in settings for key, value in each.items() if key.lower() in _LIMITS)
    return inventory.nodes if set(values) <= {"UNLIMITED", "0", "(null)"} else {}


def _place(request: Request, rooms: Sequence[Room]) -> Sequence[Room]:
    """The fewest rooms that hold the request between them. Empty if none plainly do."""
    if not demand.is_legal(request):
        return ()
    named = request.options.get("nodelist")
    able = [
        (room, list(_parts(request, room))) for room in rooms if named in (None, room.node.name)
    ]
    for count in [request.number("nodes")] if request.has("nodes") else range(1, _MOST_NODES + 1):
        for chosen in itertools.combinations((each for each in able if each[1]), count):
            layouts = itertools.product(*(parts for _, parts in chosen))
            used = [room for room, _ in chosen]
            if _has_the_types(request, used) and any(_adds_up(request, each) for each in layouts):
                return used
    return ()


def _adds_up(request: Request, parts: Sequence[Part]) -> bool:
    gpus, tasks = map(sum, zip(*parts, strict=True))
    wanted_tasks = demand.tasks_in_all(request, len(parts), gpus) or len(parts)
    return tasks == wanted_tasks and gpus == (demand.gpus_in_all(request, len(parts)) or 0)


def _has_the_types(request: Request, rooms: Sequence[Room]) -> bool:
    """srun(1) wants one of each type of --gpus on every node."""
    return all(
        len(rooms) <= item.count <= sum(_count(room, item) for room in rooms)
        and all(_count(room, item) for room in rooms)
        for item in request.per_job
    )


def _parts(request: Request, room: Room) -> Iterator[Part]:
    """Each part of the request that one node could take."""
    gpus = room.types.total()
    most_tasks = min(room.cpus, demand.tasks_in_all(request, _MOST_NODES, _MOST_NODES * gpus) or 1)
    for part in itertools.starmap(
        Part, itertools.product(range(gpus + 1), range(1, most_tasks + 1))
    ):
        if (
            _is_as_asked(request, part)
            and _has_devices(request, room, part)
            and _has_cpus_and_memory(request, room, part)
        ):
            yield part


def _is_as_asked(request: Request, part: Part) -> bool:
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
        and (not each or part.tasks == each * part.gpus)
    )


def _has_devices(request: Request, room: Room, part: Part) -> bool:
    asked = [(item, item.count) for item in request.per_node]
    asked += [(item, item.count * part.tasks) for item in request.per_task]
    asked += [(item, item.count * room.node.sockets) for item in request.per_socket]
    return all(count <= _count(room, item) for item, count in asked)


def _count(room: Room, item: Gres) -> int:
    """How many there are for one request. Shares come from one GPU."""
    if item.name == "gpu":
        return room.types[item.type] if item.type else room.types.total()
    return max(room.shares, default=0) if item.name == room.node.sharing else 0


def _has_cpus_and_memory(request: Request, room: Room, part: Part) -> bool:
    node = room.node
    cpus, socket = demand.most_cpus(request, node, part), node.cpus // node.sockets
    sockets = request.number("sockets-per-node")
    if part.tasks > (part.gpus * demand.cpus_per_gpu(request, node) or part.tasks):
        return False
    if sockets > node.sockets or (request.per_socket and not all(gpu.cores for gpu in node.gpus)):
        return False
    if request.number("ntasks-per-socket") not in (0, *range(part.tasks, node.cpus)):
        return False
    if request.has_flag("enforce-binding") and any(gpu.cores for gpu in node.gpus):
        # Only with all GPUs of the node is a job sure of more than one socket.
        is_even = part.gpus == len(node.gpus) and (part.tasks == 1 or not part.tasks % node.sockets)
        if (cpus > socket and not is_even) or sockets > max(1, part.gpus):
            return False
    if request.has("exclusive") or node.is_given_whole or node.is_given_by_socket:
        counted = node.cpus
    else:
        counted = cpus
    by_cpu = request.number("mem-per-cpu") or amount(node, "DefMemPerCPU")
    everything = Part(len(node.gpus), part.tasks) if request.has("exclusive") else part
    memory = demand.memory(request, node, everything)
    if not request.has("mem", "mem-per-gpu") and node.tracks_memory:
        memory = max(memory, by_cpu * counted)
    return cpus <= room.cpus and memory <= room.memory


def _site_allows(request: Request, node: Node) -> bool:
    # Slurm does not say what shares a job gets that is also given every GPU of its node.
    takes_all = request.has("exclusive") or node.is_given_whole
    if takes_all and (request.shares or any(item.name != "gpu" for item in request.per_task)):
        return len(node.gpus) == 1
    most = node.config.get("maxnodes", "")
    return not most.isdecimal() or int(most) >= (request.number("nodes") or _MOST_NODES)


def _named_types(request: Request) -> set[str | None]:
    items = request.per_node + request.per_job + request.per_task + request.per_socket
    return {item.type for item in items if total([item], "gpu")}
