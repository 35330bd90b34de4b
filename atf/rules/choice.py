"""A job has nodes that it may have, and those that the manuals say are taken first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.rules import fits, topology
from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation
from atf.slurm import hostlist

Nodes = Sequence[Node]


def violations(
    job: Sequence[Hold], nodes: Nodes, beside: Sequence[Hold], fabric: Fabric
) -> Iterator[Violation]:
    """`job` is one job on each of its nodes. It began on `nodes` with only `beside` in its way."""
    request, given = job[0].request, [hold.node for hold in job]
    has = f"job {job[0].holder} has {_names(given)}"
    if why := _objection(request, given, fabric):
        yield Violation(Rule.PLACEMENT, f"{has}, but {why}", tuple(job), About.NODES, answer=why)
    elif preference := _preference(request, nodes, given, beside, fabric):
        why, rank = preference
        places = fits.places(request, nodes, beside, fabric)
        if better := next((each for each in places if rank(each) < rank(given)), None):
            text = f"{has}, though it fits on {_names(better)}, {why}"
            yield Violation(Rule.CHOICE, text, tuple(job), About.NODES, answer=why)


def _objection(request: Request, given: Nodes, fabric: Fabric) -> str | None:
    if not all(fits.may_use(request, node) for node in given):
        return "it ruled one of them out"
    if not fits.named(request) <= {node.name for node in given}:
        return "it named another"
    if request.has("nodes") and len(given) not in fits.node_counts(request):
        return "it asked for another number of them"
    return topology.objection(fabric, request, [node.name for node in given])


def _preference(
    request: Request, nodes: Nodes, given: Nodes, beside: Sequence[Hold], fabric: Fabric
) -> tuple[str, Callable[[Nodes], int]] | None:
    """What decides among the places that fit, in words and as a rank. The lowest is due."""
    is_weighed = len({_weight(node) for node in nodes}) > 1
    # Slurm also prefers nodes with free cores beside their GPUs, and no manual says how much.
    is_bound = any(gpu.cores for node in nodes for gpu in node.gpus)
    if is_bound or request.has("nodelist") or not request.has("nodes"):
        return None
    if len(fits.node_counts(request)) > 1:
        if fabric.units or is_weighed or request.has("ntasks", "gpus"):
            return None
        if request.has("use-min-nodes"):
            return "which are fewer", len
        return "which are more", lambda place: -len(place)
    if is_weighed:
        # With several GPUs or tasks to share out, Slurm fills the lightest nodes and goes on.
        if fabric.units or (len(given) > 1 and request.has("ntasks", "gpus")):
            return None
        return "of a lower Weight", lambda place: max(map(_weight, place))
    # The Topology Guide promises no best fit, and Slurm misses it where it has totals to share out.
    has_totals = request.per_job or request.per_task or request.number("ntasks") > len(given)
    is_simple = not (has_totals or _takes_least_loaded(given[0]))
    if fabric.plugin == "tree" and is_simple:
        return "under a lower switch", lambda place: _level(fabric, place)
    if len(given) == 1 and not fabric.units and _takes_least_loaded(given[0]):
        return "which has more idle CPUs", lambda place: -_idle_cpus(place[0], beside)
    return None


def _weight(node: Node) -> int:
    return node.record.number("Weight", 1)


def _level(fabric: Fabric, place: Nodes) -> int:
    return topology.level(fabric, [node.name for node in place]) or 0


def _takes_least_loaded(node: Node) -> bool:
    return node.has_setting("SelectTypeParameters", "CR_LLN") or node.has_setting("LLN", "YES")


def _idle_cpus(node: Node, beside: Sequence[Hold]) -> int:
    jobs = (hold for hold in beside if hold.node is node and not hold.job)
    return node.cpus - sum(len(job.allocation.cpus) for job in jobs)


def _names(nodes: Nodes) -> str:
    return hostlist.compress([node.name for node in nodes])
