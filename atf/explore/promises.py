"""What can be judged only with the whole cluster in hand, on top of `atf.rules.holds`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.errors import Wrong
from atf.explore.operations import Operation
from atf.rules.history import Hold
from atf.rules.holds import Violation
from atf.rules.request import Request
from atf.slurm.gres import SHARED, Allocation, Gres, total
from atf.slurm.records import NodeRecord

_LIMITS = (
    "defcpupergpu", "jobdefaults", "maxcpuspernode", "maxcpuspersocket", "maxmempercpu",
    "maxmempernode",
)  # fmt: skip


def job_fits(operation: Operation, nodes: Mapping[str, Node], refusal: str) -> Iterator[Violation]:
    """A request that plainly fits is granted on an idle cluster, where this one was not."""
    request = operation.request
    named, count = request.options.get("nodelist"), int(request.options.get("nodes", 1))
    able = [
        node
        for node in nodes.values()
        if named in (None, node.name)
        and _site_allows(request, node)
        and _fits(request, count, [gpu.type for gpu in node.gpus], node.sharing, node.shares)
    ]
    if len(able) >= count:
        text = f"job {operation.name} fits on the idle cluster, but is not granted: {refusal}"
        yield Violation(
            "refused", text, (Hold(operation.name, able[0], request, (), Allocation()),)
        )


def unlimited_nodes(inventory: Inventory) -> Mapping[str, Node]:
    """No nodes, where a default or a limit of a twin's site may be the reason for any refusal."""
    settings = [inventory.config, *inventory.partitions.values()]
    values = (value for each in settings for key, value in each.items() if key.lower() in _LIMITS)
    return inventory.nodes if set(values) <= {"UNLIMITED", "0", "(null)"} else {}


def step_fits(
    operation: Operation, job: Sequence[Hold], rivals: Sequence[Hold], refusal: str
) -> Iterator[Violation]:
    """So is a step in a job that runs no other, which shows that those before it gave all back."""
    request = operation.request
    named, count = request.options.get("nodelist"), int(request.options["nodes"])
    holds = [hold for hold in job if named in (None, hold.node.name)]
    # What a step inherits is its job's request, and `--gpus` may need all of the job's nodes.
    inherits_a_total = not request.names_gres and job[0].request.per_job and len(job) > 1
    if rivals or _is_exclusive(job[0]) or inherits_a_total:
        return
    if not _named_types(request) <= _named_types(job[0].request):
        return
    for hold in holds:
        given = hold.allocation
        types = [given.gpu_types.get(gpu) for gpu in given.gpus]
        if not _fits(request, count, types, given.kind, list(given.shares.values())):
            return
    step = Hold(operation.name, holds[0].node, request, (), holds[0].allocation, holds[0])
    text = f"step {operation.name} fits in its idle job, but is not granted: {refusal}"
    yield Violation("refused", text, (step,))


def step_as_asked(
    step: Sequence[Hold], ran_on: Sequence[str], job: Sequence[Hold]
) -> Iterator[Violation]:
    """A step runs on its job's nodes, and has all of its GPUs or none if that is what it asks."""
    if len(step) < len(ran_on):
        text = f"a step of job {job[0].holder} runs on {', '.join(ran_on)}, not all the job's"
        yield Violation("step within job", text, tuple(job))
    for hold in step:
        try:
            seen = list(hold.views[0].devices)
        except Wrong:  # the rules report it
            continue
        inherits = not hold.request.names_gres and job[0].request.per_node
        if hold.request.options.get("gres") == "none" and seen:
            yield Violation("grant", f"{hold} asked for no GRES and sees GPUs {seen}", (hold,))
        elif inherits and not _is_exclusive(job[0]) and seen != list(hold.allocation.devices):
            text = f"{hold} inherits GPUs {list(hold.allocation.devices)}, but sees {seen}"
            yield Violation("grant", text, (hold,))


def kept(job: Sequence[Hold], now: Mapping[str, Allocation]) -> Iterator[Violation]:
    """A job keeps its devices through a suspension and a restart of the controller."""
    for hold in job:
        before, after = hold.allocation, now.get(hold.node.name, Allocation())
        if (before.gpus, before.shares) != (after.gpus, after.shares):
            text = f"{hold} had {_devices(before)}, and now has {_devices(after)}"
            yield Violation("not kept", text, (hold,))


def remembered(
    before: Sequence[NodeRecord], after: Sequence[NodeRecord], holds: Sequence[Hold]
) -> Iterator[Violation]:
    """What nodes had in use before a restart of the controller, they have in use after it."""
    for old, new in zip(before, after, strict=True):
        jobs = tuple(hold for hold in holds if hold.node.name == old.name and not hold.job)
        for name in ("gpu", *SHARED):
            if jobs and total(new.gres_used, name) < total(old.gres_used, name):
                was, now = (node.fields["GresUsed"] for node in (old, new))
                text = f"{old.name} has lost {name} that is in use: GresUsed={was} is now {now}"
                yield Violation("forgotten", text, jobs)


def returned(
    records: Sequence[NodeRecord], nodes: Mapping[str, Node], holds: Sequence[Hold]
) -> Iterator[Violation]:
    """No node counts more as in use than its jobs hold."""
    for record in records:
        jobs = [hold for hold in holds if hold.node.name == record.name and not hold.job]
        held = [hold.allocation for hold in jobs]
        if record.name in nodes and any(_exceeds(item, held) for item in record.gres_used):
            has = " and ".join(map(_devices, held)) or "nothing"
            text = f"{record.name} has GresUsed={record.fields['GresUsed']}; its jobs hold {has}"
            idle = Hold("", nodes[record.name], Request({}), (), Allocation())
            yield Violation("not returned", text, tuple(jobs) or (idle,))


def _exceeds(used: Gres, held: Sequence[Allocation]) -> bool:
    if used.name not in ("gpu", *SHARED):
        return False
    # Some versions count a shared GPU among the GPUs in use, and one held whole among the shares.
    devices = {gpu for allocation in held for gpu in allocation.devices}
    if used.name == "gpu":
        return used.count > len(devices) or not set(used.indices) <= devices
    shares = sum(count for allocation in held for count in allocation.shares.values())
    return used.count > shares or not set(used.indices) <= devices


def _fits(
    request: Request,
    nodes: int,
    types: Sequence[str | None],
    kind: str | None,
    shares: Sequence[int],
) -> bool:
    """Whether one of `nodes` nodes, with these GPUs and shares, can give its part."""
    if asked := request.shares:
        return asked.name == kind and asked.count <= max(shares, default=0)
    if any(item.count < nodes for item in request.per_job):
        return False
    parts = [(item.type, item.count) for item in request.per_node]
    parts += [(item.type, -(-item.count // nodes)) for item in request.per_job]
    return all(count <= (types.count(type_) if type_ else len(types)) for type_, count in parts)


def _site_allows(request: Request, node: Node) -> bool:
    """Whether a twin's site has what this request takes, beside GPUs."""
    most = node.config.get("maxnodes", "")
    if most.isdecimal() and int(most) < int(request.options.get("nodes", 1)):
        return False
    return int(request.options.get("cpus-per-task", 1)) <= node.cpus


def _named_types(request: Request) -> set[str | None]:
    return {item.type for item in request.per_node + request.per_job if total([item], "gpu")}


def _is_exclusive(job: Hold) -> bool:
    return job.request.has("exclusive") or job.node.is_given_whole


def _devices(allocation: Allocation) -> str:
    shares = [f"{count} shares of GPU {gpu}" for gpu, count in allocation.shares.items()]
    return ", ".join([f"GPU {gpu}" for gpu in allocation.gpus] + shares) or "no GPU"
