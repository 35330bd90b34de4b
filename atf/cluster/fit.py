"""Whether a request fits on a node. Pure: it asks Slurm nothing.

`least` and `most` say what a request takes, since the manuals let Slurm round up. A `Room` is what
there is. A wait is explained if the least does not fit, and a refusal is wrong if the most does.
"""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from atf.cluster.limits import amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.slurm.gres import SHARED, Allocation, total

GresKey = tuple[str, str | None]
"""A GRES's name, and its type or None for any."""


class Part(NamedTuple):
    """What a job or step has on one node."""

    gpus: int
    tasks: int


class Amount(NamedTuple):
    number: int
    setting: str = ""
    """The site's setting that makes it so, as in `DefMemPerCPU=500`. Empty where none does."""


class Resource(enum.Enum):
    GPUS = "GPUs"
    SHARES = "shares"
    OTHER_GRES = "GRES"
    CPUS = "CPUs"
    MEMORY = "MB of memory"
    NEAR_CPUS = "CPUs beside its free GPUs"


@dataclass(frozen=True)
class Lack:
    resource: Resource
    needs: Amount
    has: Amount
    gres: GresKey | None = None


@dataclass(frozen=True)
class Demand:
    """What a request takes of one node. Memory is in megabytes."""

    gres: Mapping[GresKey, int]
    cpus: Amount
    memory: Amount
    near_cpus: Amount
    """Those of its CPUs that must lie beside its GPUs."""


@dataclass(frozen=True)
class Room:
    """What one job can have of a node, or one step of its job."""

    node: Node
    gpus: Mapping[str | None, int]
    """By type, and under None those of any type."""
    shares: Amount
    """Those of the GPU that has most, unless the site lets a job have shares of several."""
    cpus: Amount
    memory: Amount
    other: Counter[GresKey] = field(default_factory=Counter)
    near_cpus: Sequence[int] = ()
    """How many lie beside its GPUs, for each different `Cores=`. Empty where that is unknown."""

    @classmethod
    def idle(cls, node: Node) -> Room:
        """The whole node, within its partition's limits."""
        cpus = _within(node, node.cpus, MaxCPUsPerNode=1, MaxCPUsPerSocket=node.sockets)
        memory = _within(node, node.memory, MaxMemPerNode=1)
        other = Counter({(item.name, item.type): item.count for item in node.record.gres})
        gpus = _by_type([gpu.type for gpu in node.gpus])
        shares = _shares_for_one(node, node.shares)
        return cls(node, gpus, shares, cpus, memory, other, _near_cpus(node, ()))

    @classmethod
    def free(cls, node: Node, jobs: Sequence[Allocation] = (), partition_cpus: int = 0) -> Room:
        """What `node.record` shows as free. The allocations of its `jobs` make that more exact.

        `partition_cpus` are those that jobs of the same partition hold: MaxCPUsPerNode counts them.
        """
        idle, record = cls.idle(node), node.record
        cpus = Amount(node.cpus - record.number("CPUAlloc"))
        if idle.cpus.setting:
            cpus = min(cpus, Amount(idle.cpus.number - partition_cpus, idle.cpus.setting))
        memory = Amount(node.memory - record.number("AllocMem") * node.tracks_memory)
        other = idle.other - Counter({(it.name, it.type): it.count for it in record.gres_used})
        near = _near_cpus(node, jobs) if jobs else ()
        gpus, shares = _free_gpus(node, jobs), _free_shares(node, jobs)
        return cls(node, gpus, shares, cpus, min(memory, idle.memory), other, near)

    @classmethod
    def of_job(cls, node: Node, job: Allocation) -> Room:
        gpus = _by_type([job.gpu_types.get(gpu) for gpu in job.gpus])
        shares = Amount(max(job.shares.values(), default=0))
        other = Counter[GresKey]({(name, None): count for name, count in job.other.items()})
        return cls(node, gpus, shares, Amount(len(job.cpus)), Amount(job.memory), other)

    def has(self, name: str, type_: str | None = None) -> Amount:
        """How much of a GRES one request can have."""
        if name == "gpu":
            return Amount(self.gpus.get(type_, 0))
        if name in SHARED:
            return self.shares if name == self.node.sharing else Amount(0)
        return Amount(
            sum(n for k, n in self.other.items() if k[0] == name and type_ in (None, k[1]))
        )

    def lacks(self, demand: Demand) -> list[Lack]:
        """Empty if it fits. GRES come first, then CPUs, memory and binding."""
        return [each for each in self._compared(demand) if each.needs.number > each.has.number]

    def holds(self, demand: Demand) -> tuple[int, Lack]:
        """How many such jobs fit side by side, and what runs out first."""
        if lacks := self.lacks(demand):
            return 0, lacks[0]
        needed = (each for each in self._compared(demand) if each.needs.number)
        # MaxMemPerNode bounds each job, not their sum.
        memory = Amount(self.node.memory) if self.memory.setting else self.memory
        shared_out = [
            replace(each, has=memory) if each.resource is Resource.MEMORY else each
            for each in needed
            if each.resource is not Resource.NEAR_CPUS
            and (each.resource is not Resource.MEMORY or self.node.tracks_memory)
        ]
        counts = ((each.has.number // each.needs.number, each) for each in shared_out)
        return min(counts, key=lambda pair: pair[0])

    def _compared(self, demand: Demand) -> list[Lack]:
        kinds = {"gpu": Resource.GPUS, **dict.fromkeys(SHARED, Resource.SHARES)}
        pairs = [
            Lack(kinds.get(key[0], Resource.OTHER_GRES), Amount(count), self.has(*key), key)
            for key, count in demand.gres.items()
        ]
        pairs.append(Lack(Resource.CPUS, demand.cpus, self.cpus))
        pairs.append(Lack(Resource.MEMORY, demand.memory, self.memory))
        gpus = sum(count for (name, _), count in demand.gres.items() if name == "gpu")
        if self.near_cpus and gpus:
            near = Amount(sum(sorted(self.near_cpus)[-gpus:]))
            pairs.append(Lack(Resource.NEAR_CPUS, demand.near_cpus, near))
        return pairs


def least(request: Request, node: Node, part: Part | None = None) -> Demand:
    """What a job surely takes of this node. `part` is by default its even part."""
    part = part or even_part(request, fewest_nodes(request))
    each = cpus_per_gpu(request, node)
    count = least_cpus(request, node, part)
    is_default = count == part.gpus * each and not request.has("cpus-per-gpu")
    cpus = Amount(count, f"DefCpuPerGPU={each}" * is_default)
    if is_default and node.has_setting("SelectTypeParameters", "CR_ONE_TASK_PER_CORE"):
        cpus = cpus._replace(number=count * node.threads)
    limit = amount(node, "MaxMemPerCPU")
    if limit and request.has("mem", "mem-per-cpu"):
        raised = Amount(-(-asked_memory(request, node, part) // limit), f"MaxMemPerCPU={limit}")
        cpus = raised if raised.number > cpus.number else cpus
    return _demand(request, node, part, part.gpus, cpus)


def most(request: Request, node: Node, part: Part | None = None) -> Demand:
    """What a job may take of this node, with all that Slurm may round up."""
    part = part or even_part(request, fewest_nodes(request))
    cpus = least(request, node, part).cpus
    cpus = cpus._replace(number=max(cpus.number, most_cpus(request, node, part)))
    if node.is_given_by_socket:  # by default, tasks go round the sockets
        cpus = Amount(max(cpus.number, node.cpus), cpus.setting or "CR_Socket")
    gpus = len(node.gpus) if takes_whole_node(request, node) else part.gpus
    return _demand(request, node, part, gpus, cpus)


def most_of_step(request: Request, node: Node, part: Part) -> Demand:
    """A step is rounded up to whole cores only, and by default has its job's memory."""
    cpus, memory = most_cpus(request, node, part), asked_memory(request, node, part)
    return replace(most(request, node, part), cpus=Amount(cpus), memory=Amount(memory))


def fewest_nodes(request: Request) -> int:
    first = request.options.get("nodes", "").partition("-")[0]
    return max(1, int(first)) if first.isdecimal() else 1


def even_part(request: Request, nodes: int) -> Part:
    """What each of so many nodes has at least, if the job is spread evenly."""
    gpus = (
        gpus_in_all(request, nodes) or total(request.per_socket + request.per_task, "gpu") * nodes
    )
    return Part(gpus // nodes, max(1, (tasks_in_all(request, nodes, gpus) or 0) // nodes))


def tasks_in_all(request: Request, nodes: int, gpus: int) -> int | None:
    """The tasks of a request that has so many nodes and GPUs. None if it leaves that to Slurm."""
    each = total(request.per_task, "gpu")
    return (
        request.number("ntasks")
        or request.number("ntasks-per-node") * nodes
        or request.number("ntasks-per-gpu") * gpus
        or (each and total(request.per_job, "gpu") // each)
        or None
    )


def gpus_in_all(request: Request, nodes: int) -> int | None:
    """The GPUs of a request that has so many nodes. None if it does not say."""
    tasks, each = tasks_in_all(request, nodes, 0) or 0, request.number("ntasks-per-gpu")
    return (
        total(request.per_job, "gpu")
        or total(request.per_node, "gpu") * nodes
        or total(request.per_socket, "gpu") * request.number("sockets-per-node") * nodes
        or total(request.per_task, "gpu") * tasks
        or (each and -(-tasks // each))
        or None
    )


def takes_whole_node(request: Request, node: Node) -> bool:
    """`--exclusive=user` and `=mcs` only keep others off the node."""
    is_asked = request.options.get("exclusive") in ("", "topo", "allocation")
    is_implied = request.has("core-spec") and node.has_setting("AllowSpecResourcesUsage", "yes")
    return is_asked or is_implied or node.is_given_whole


def enforces_binding(request: Request, node: Node) -> bool:
    """Whether its CPUs must lie beside its GPUs: by its own flag, or by the site's default."""
    by_default = node.has_setting("SelectTypeParameters", "ENFORCE_BINDING_GRES")
    is_off = request.has_flag("disable-binding")
    return request.has_flag("enforce-binding") or (by_default and not is_off)


def cpus_per_gpu(request: Request, node: Node) -> int:
    default = 0 if request.has("cpus-per-task") else amount(node, "DefCpuPerGPU")
    return request.number("cpus-per-gpu") or default


def least_cpus(request: Request, node: Node, part: Part) -> int:
    """Before any rounding."""
    by_tasks = part.tasks * (request.number("cpus-per-task") or 1)
    return max(by_tasks, part.gpus * cpus_per_gpu(request, node), request.number("mincpus"))


def most_cpus(request: Request, node: Node, part: Part) -> int:
    """What Slurm may make of `least_cpus`, in whole cores."""
    cpus = least_cpus(request, node, part)
    if limit := amount(node, "MaxMemPerCPU"):
        cpus *= max(1, -(-megabytes(request, "mem-per-cpu") // limit))
        if not request.has("mem-per-cpu"):
            # It is the CPUs of each task that Slurm raises, until one task has enough.
            cpus = max(cpus, part.tasks * -(-asked_memory(request, node, part) // limit))
    each = -(-cpus // part.tasks) * (node.threads if _uses_one_thread(request, node) else 1)
    return part.tasks * rounded_up(each, node.threads)


def asked_memory(request: Request, node: Node, part: Part) -> int:
    """The least megabytes. 0 where neither the request nor a default for GPUs says."""
    if not node.tracks_memory:
        return 0
    if request.has("mem", "mem-per-cpu"):
        by_cpu = megabytes(request, "mem-per-cpu") * least_cpus(request, node, part)
        return megabytes(request, "mem") or by_cpu
    return part.gpus * (megabytes(request, "mem-per-gpu") or amount(node, "DefMemPerGPU"))


def megabytes(request: Request, option: str) -> int:
    """The value of an option such as `--mem=4G`; 0 if it is absent."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGT]?)B?", request.options.get(option, "").upper())
    return -int(-float(match[1]) * 1024 ** "KMGT".index(match[2] or "M") // 1024) if match else 0


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _uses_one_thread(request: Request, node: Node) -> bool:
    by_default = node.has_setting("SelectTypeParameters", "CR_ONE_TASK_PER_CORE")
    return by_default or request.number("threads-per-core") == 1 or request.has("hint")


def _demand(request: Request, node: Node, part: Part, gpus: int, cpus: Amount) -> Demand:
    """`gpus` are those that memory is counted for. `cpus` is rounded to what Slurm hands out."""
    if takes_whole_node(request, node) or node.has_setting("SelectType", "select/linear"):
        setting = "" if request.has("exclusive") else "a partition of whole nodes"
        given = cpus if cpus.number > node.cpus else Amount(node.cpus, setting)
    elif node.is_given_by_socket:
        socket = node.cpus // node.sockets
        given = Amount(rounded_up(cpus.number, socket), cpus.setting or "CR_Socket")
    else:
        given = cpus._replace(number=rounded_up(cpus.number, node.threads))
    gres: Counter[GresKey] = Counter()
    only_gpus = [item for item in request.per_job if item.count == total(request.per_job, "gpu")]
    for items, times in (
        (request.per_node, 1),
        (request.per_socket, request.number("sockets-per-node") or 1),
        (request.per_task, part.tasks),
        ([replace(item, count=part.gpus if only_gpus else 1) for item in request.per_job], 1),
    ):
        gres |= Counter({(item.name, item.type): item.count * times for item in items})
    if sum(count for (name, _), count in gres.items() if name == "gpu") < part.gpus:
        gres["gpu", None] = part.gpus
    counted = cpus if request.has("threads-per-core", "hint") else given
    memory = _memory(request, node, gpus, counted.number)
    is_bound = enforces_binding(request, node) and not takes_whole_node(request, node)
    return Demand(gres, given, memory, cpus if is_bound else Amount(1))


def _memory(request: Request, node: Node, gpus: int, cpus: int) -> Amount:
    """By the request, or else by the site's default. `--mem=0`, like no default, is all of it."""
    if not node.tracks_memory:  # then it only rules out nodes that are too small
        gpus, cpus = 0, 1
    counts = {"mem-per-gpu": gpus, "mem-per-cpu": cpus, "mem": 1}
    defaults = {"DefMemPerGPU": gpus, "DefMemPerCPU": cpus, "DefMemPerNode": 1}
    amounts = [Amount(megabytes(request, option) * count) for option, count in counts.items()]
    if not request.has("mem"):
        for name, count in defaults.items():
            amounts.append(Amount(amount(node, name) * count, f"{name}={amount(node, name)}"))
    everything = _within(node, node.memory, MaxMemPerNode=1)
    return next((each for each in amounts if each.number), everything)


def _within(node: Node, has: int, **limits: int) -> Amount:
    """`limits` name settings, each with the number of times that it counts on this node."""
    bounds = (
        Amount(amount(node, name) * times, f"{name}={amount(node, name)}")
        for name, times in limits.items()
        if amount(node, name)
    )
    return min([Amount(has), *bounds])


def _by_type(types: Sequence[str | None]) -> dict[str | None, int]:
    return {**Counter(types), None: len(types)}


def _shares_for_one(node: Node, free: Sequence[int]) -> Amount:
    spans = node.has_setting("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")
    return Amount(sum(free) if spans else max(free, default=0))


def _in_use(node: Node, jobs: Sequence[Allocation]) -> tuple[set[int], Counter[int]]:
    """The GPUs that are held whole, and the shares that are held of each other one."""
    used = node.record.gres_used
    whole = {gpu for item in used if item.name == "gpu" for gpu in item.indices}
    shown = Counter(dict(enumerate(count for item in used for count, _ in item.shares)))
    shares = sum((Counter(job.shares) for job in jobs), Counter[int]()) | shown
    return whole | {gpu for job in jobs for gpu in job.gpus}, shares


def _near_cpus(node: Node, jobs: Sequence[Allocation]) -> list[int]:
    taken = {gpu for job in jobs for gpu in job.devices}
    busy = {cpu // node.threads for job in jobs for cpu in job.cpus}
    homes = {gpu.cores for gpu in node.gpus if gpu.index not in taken}
    return [len(set(cores) - busy) * node.threads for cores in homes] if all(homes) else []


def _free_gpus(node: Node, jobs: Sequence[Allocation]) -> dict[str | None, int]:
    used, (whole, shares) = node.record.gres_used, _in_use(node, jobs)
    shared = {*shares, *(n for it in used if it.name in SHARED and it.count for n in it.indices)}
    # Where a record does not tell which GPUs are shared, each shard may be on another.
    in_part = len(shared) or total(used, "shard") or bool(total(used, "mps"))
    count = max(0, len(node.gpus) - max(total(used, "gpu"), len(whole)) - in_part)
    unused = [gpu.type for gpu in node.gpus if gpu.index not in whole | shared]
    return {type_: min(free, count) for type_, free in _by_type(unused).items()}


def _free_shares(node: Node, jobs: Sequence[Allocation]) -> Amount:
    whole, used = _in_use(node, jobs)
    free = {gpu: count - used[gpu] for gpu, count in enumerate(node.shares) if gpu not in whole}
    shares, serving = _shares_for_one(node, list(free.values())), [n for n in free if used[n]]
    serves_one = node.sharing == "mps" and "all_sharing" not in (node.gres_flags("mps") or ())
    if serves_one and len(serving) == 1 and free[serving[0]] < shares.number:
        return Amount(free[serving[0]], "Flags=one_sharing")
    return shares
