"""What plainly fits is granted: a job on an idle cluster, and a step in an idle job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.rules.held import takes_all
from atf.rules.history import Hold
from atf.rules.request import Request
from atf.rules.violation import Rule, Violation
from atf.slurm.gres import Allocation, total

_LIMITS = (
    "defcpupergpu", "jobdefaults", "maxcpuspernode", "maxcpuspersocket", "maxmempercpu",
    "maxmempernode",
)  # fmt: skip


def job_fits(
    name: str, request: Request, nodes: Mapping[str, Node], refusal: str
) -> Iterator[Violation]:
    """A request that plainly fits is granted on an idle cluster, where this one was not."""
    named, count = request.options.get("nodelist"), int(request.options.get("nodes", 1))
    if request.has("exclusive") and request.shares:
        return
    able = [
        node
        for node in nodes.values()
        if named in (None, node.name)
        and not (node.is_given_whole and request.shares)
        and _site_allows(request, node)
        and _fits(request, count, [gpu.type for gpu in node.gpus], node.sharing, node.shares)
    ]
    if len(able) >= count:
        text = f"job {name} fits on the idle cluster, but is not granted: {refusal}"
        yield Violation(Rule.REFUSED, text, (Hold(name, able[0], request, (), Allocation()),))


def unlimited_nodes(inventory: Inventory) -> Mapping[str, Node]:
    """No nodes, where a default or a limit of a twin's site may be the reason for any refusal."""
    settings = [inventory.config, *inventory.partitions.values()]
    values = (value for each in settings for key, value in each.items() if key.lower() in _LIMITS)
    return inventory.nodes if set(values) <= {"UNLIMITED", "0", "(null)"} else {}


def step_fits(
    name: str, request: Request, job: Sequence[Hold], rivals: Sequence[Hold], refusal: str
) -> Iterator[Violation]:
    """So is a step in a job that runs no other, which shows that those before it gave all back."""
    named, count = request.options.get("nodelist"), int(request.options["nodes"])
    holds = [hold for hold in job if named in (None, hold.node.name)]
    # What a step inherits is its job's request, and `--gpus` may need all of the job's nodes.
    inherits_a_total = not request.names_gres and job[0].request.per_job and len(job) > 1
    if rivals or takes_all(job[0]) or inherits_a_total:
        return
    if not _named_types(request) <= _named_types(job[0].request):
        return
    for hold in holds:
        given = hold.allocation
        types = [given.gpu_types.get(gpu) for gpu in given.gpus]
        if not _fits(request, count, types, given.kind, list(given.shares.values())):
            return
    step = Hold(name, holds[0].node, request, (), holds[0].allocation, holds[0])
    text = f"step {name} fits in its idle job, but is not granted: {refusal}"
    yield Violation(Rule.REFUSED, text, (step,))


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
