"""Why a job waits: records in, causes out. It asks nothing and changes nothing."""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from atf.cluster import limits
from atf.cluster.node import Node
from atf.slurm import hostlist
from atf.slurm.gres import SHARED, Allocation, total
from atf.slurm.records import JobRecord
from atf.waits.demand import Demand

# Reasons that only an administrator can lift.
HOPELESS = re.compile(
    r"Partition(Config|Down|Inactive|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|JobHeld\w+|\w*(launch_failed|held)\w*"
    r"|(Assoc|QOS)Max\w*Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit|ReservationDeleted"
)
PER_USER = re.compile(r"QOSMax\w+PerUser|AssocMaxJobsLimit")
BEHIND = re.compile(r"Priority|ReqNodeNotAvail|Nodes.required.for.job")
"""What Slurm says of a job whose nodes are kept for one ahead of it."""

Reservations = Mapping[str, Mapping[str, str]]


class CauseKind(enum.Enum):
    HELD = enum.auto()
    LIMIT = enum.auto()
    UNFIT = enum.auto()
    OUT = enum.auto()
    RESERVED = enum.auto()
    """By a reservation that runs now, and that the job did not name."""
    LATER = enum.auto()
    BUSY = enum.auto()
    UNKNOWN = enum.auto()


_BY_REASON = {
    r"JobHeld|.*held|Dependency|BeginTime": (CauseKind.HELD, "it is not to start yet"),
    r"Assoc|QOS|Max\w+PerAccount|JobArrayTaskLimit|Licenses": (
        CauseKind.LIMIT,
        "a limit holds it back",
    ),
    r"Partition(Down|Inactive)": (CauseKind.OUT, "its partition starts no jobs"),
    r"Partition\w+Limit|MaxMemPerLimit": (
        CauseKind.LIMIT,
        "it asks for more than its partition allows",
    ),
    r"Reservation": (CauseKind.LATER, "its reservation has not begun, or is gone"),
}


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    text: str
    nodes: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()
    """Who has what is lacking, as far as that can be seen."""
    reservation: str | None = None

    def __str__(self) -> str:
        return f"{hostlist.compress(list(self.nodes))}: {self.text}" if self.nodes else self.text


def explain(
    job: JobRecord,
    nodes: Sequence[Node],
    reservations: Reservations,
    running: Sequence[JobRecord] = (),
) -> list[Cause]:
    """`nodes` are those of the job's partitions, as they are now. Idle GPUs are told first."""
    for pattern, (kind, text) in _BY_REASON.items():
        if re.match(pattern, job.reason):
            who = f"account {job.fields.get('Account')}, QOS {job.fields.get('QOS')}"
            return [Cause(kind, f"{text} ({job.reason}{f'; {who}' * (kind is CauseKind.LIMIT)})")]
    nodes = sorted(Demand.among(job, nodes), key=lambda node: -idle_gpus(node))
    count = Demand.nodes_of(job, nodes)
    held: dict[str, list[tuple[JobRecord, Allocation]]] = {}
    for other in running:
        for name, allocation in other.allocations.items():
            held.setdefault(name, []).append((other, allocation))
    alike: dict[tuple[CauseKind, str], Cause] = {}
    able = []
    for node in nodes:
        here, demand = held.get(node.name, []), Demand.of(job, node, count)
        if not (found := _obstacle(job, demand, node, reservations, [has for _, has in here])):
            able.append(node.name)
            continue
        kept_by = (
            reservation_of(node.name, reservations) if found[0] is CauseKind.RESERVED else None
        )
        cause = alike.setdefault(found, Cause(*found, reservation=kept_by))
        holders = [_holding(node, *each) for each in here if found[0] is CauseKind.BUSY]
        alike[found] = replace(
            cause, nodes=(*cause.nodes, node.name), holders=(*cause.holders, *holders)
        )
    if len(able) >= count:
        return [_despite_room(job, tuple(able), reservations)]
    short = [Cause(CauseKind.BUSY, "has room, but the job needs more nodes", tuple(able))] * bool(
        able
    )
    return [*alike.values(), *short] or [Cause(CauseKind.UNFIT, "its partition has no such node")]


def idle_gpus(node: Node, here: Sequence[Allocation] = ()) -> int:
    used = node.record.gres_used
    shared = {gpu for gpu, count in _shares_used(node, here).items() if count}
    shared |= {gpu for item in used if item.name in SHARED and item.count for gpu in item.indices}
    # Where a record does not tell which GPUs are shared, each shard may be on another.
    in_part = len(shared) or total(used, "shard") or bool(total(used, "mps"))
    return max(0, len(node.gpus) - max(total(used, "gpu"), len(_whole(node, here))) - in_part)


def stranded(node: Node) -> str | None:
    """Why no job of one GPU and the site's defaults can have this node's idle GPUs, if none can."""
    if node.record.trouble or node.is_given_whole or not idle_gpus(node):
        return None
    cpus = limits.default_cpus(node).amount
    memory = limits.plain_memory(node, cpus).amount
    return _lack_beside_gpus(Demand({}, None, 0, cpus, memory), node)


def reservation_of(node: str, reservations: Reservations, state: str = "ACTIVE") -> str | None:
    """One that keeps other jobs off this node."""
    for name, fields in reservations.items():
        is_closed = fields.get("State") == state and "MAGNETIC" not in fields.get("Flags", "")
        if is_closed and node in hostlist.expand(fields.get("Nodes", "").replace("(null)", "")):
            return name
    return None


def _obstacle(
    job: JobRecord, demand: Demand, node: Node, reservations: Reservations, here: list[Allocation]
) -> tuple[CauseKind, str] | None:
    if lack := demand.beyond(node):
        return CauseKind.UNFIT, lack
    if node.record.trouble:
        return CauseKind.OUT, f"takes no jobs: it {node.record.trouble.partition(' ')[2]}"
    own, kept_by = job.fields.get("Reservation"), reservation_of(node.name, reservations)
    if own and own != kept_by:
        return CauseKind.UNFIT, f"is not in the job's reservation {own}"
    # A reservation of some cores leaves the rest open, and a node's state shows a new one late.
    if kept_by and not own and (node.record.is_reserved or job.reason.startswith("ReqNodeNot")):
        return (
            CauseKind.RESERVED,
            f"is in reservation {kept_by} until {reservations[kept_by]['EndTime']}",
        )
    lack = (
        _lack_of_gpus(demand, node, here)
        or _lack_of_shares(demand, node, here)
        or _lack_beside_gpus(demand, node)
        or _lack_on_socket(job, demand, node, here)
    )
    return (CauseKind.BUSY, lack) if lack else None


def _lack_of_gpus(demand: Demand, node: Node, here: list[Allocation]) -> str | None:
    for type_, count in demand.gpus.items():
        of_type = [item for item in node.record.gres_used if item.type == type_]
        free = sum(gpu.type == type_ for gpu in node.gpus) - total(of_type, "gpu")
        if (free := min(free, idle_gpus(node, here)) if type_ else idle_gpus(node, here)) < count:
            return f"has {free} free {f'{type_} ' if type_ else ''}GPUs, and the job needs {count}"
    return None


def _lack_of_shares(demand: Demand, node: Node, here: list[Allocation]) -> str | None:
    if not demand.kind:
        return None
    used, whole = _shares_used(node, here), _whole(node, here)
    free = {gpu: count - used[gpu] for gpu, count in enumerate(node.shares) if gpu not in whole}
    if (most := max(free.values(), default=0)) < demand.shares:
        return f"has at most {most} free {demand.kind} on a GPU, and the job needs {demand.shares}"
    serving = [gpu for gpu in free if used[gpu]]
    is_one = demand.kind == "mps" and "all_sharing" not in (node.gres_flags("mps") or ())
    if is_one and len(serving) == 1 and free[serving[0]] < demand.shares:
        return (
            f"only one GPU of a node serves MPS at a time, and GPU {serving[0]} has "
            f"{free[serving[0]]} shares left of the {demand.shares} that the job needs"
        )
    return None


def _lack_beside_gpus(demand: Demand, node: Node) -> str | None:
    cpus = node.cpus - node.record.number("CPUAlloc")
    memory = node.memory - node.record.number("AllocMem")
    idle = f"has {idle_gpus(node)} idle GPUs, but"
    if cpus < demand.cpus:
        return f"{idle} {cpus} free CPUs, and the job needs {demand.cpus}"
    if node.tracks_memory and memory < demand.memory:
        return f"{idle} {memory} MB of free memory, and the job needs {demand.memory}"
    return None


def _lack_on_socket(
    job: JobRecord, demand: Demand, node: Node, here: list[Allocation]
) -> str | None:
    if not (here and all(gpu.cores for gpu in node.gpus)):
        return None
    taken = {gpu for allocation in here for gpu in allocation.devices}
    near = {core for gpu in node.gpus if gpu.index not in taken for core in gpu.cores}
    busy = {cpu // node.threads for allocation in here for cpu in allocation.cpus}
    is_bound = "Yes" in job.fields.get("GresEnforceBind", "")
    free = len(near - busy) * node.threads
    if demand.gpus and free < (demand.cpus if is_bound else 1):
        return f"its free cores are on the wrong socket: {free} free CPUs are near its idle GPUs"
    return None


def _despite_room(job: JobRecord, able: tuple[str, ...], reservations: Reservations) -> Cause:
    for name in filter(None, (reservation_of(node, reservations, "INACTIVE") for node in able)):
        if job.reason.startswith("ReqNodeNotAvail"):
            start = reservations[name].get("StartTime")
            return Cause(CauseKind.LATER, f"its time limit reaches into {name}, from {start}", able)
    if BEHIND.match(job.reason):
        return Cause(
            CauseKind.BUSY, "has room, but Slurm keeps it for jobs of higher priority", able
        )
    return Cause(
        CauseKind.UNKNOWN, f"seems to have room: cannot tell what {job.reason} is about", able
    )


def _whole(node: Node, here: Sequence[Allocation]) -> set[int]:
    shown = (gpu for item in node.record.gres_used if item.name == "gpu" for gpu in item.indices)
    return {*shown, *(gpu for allocation in here for gpu in allocation.gpus)}


def _shares_used(node: Node, here: Sequence[Allocation]) -> Counter[int]:
    shown = [used for item in node.record.gres_used for used, _ in item.shares]
    held = sum((Counter(allocation.shares) for allocation in here), Counter[int]())
    return held | Counter(dict(enumerate(shown)))


def _holding(node: Node, job: JobRecord, has: Allocation) -> str:
    parts = [f"GPU {','.join(map(str, has.gpus))}"] if has.gpus else []
    parts += [f"{count} {has.kind} of GPU {gpu}" for gpu, count in has.shares.items()]
    parts += [f"{len(has.cpus)} CPUs", *[f"{has.memory} MB"] * node.tracks_memory]
    user = job.fields.get("UserId", "").partition("(")[0]
    return f"job {job.label} of {user} holds {', '.join(parts)} on {node}"
