"""What `--test-only` foretells can come true: it is the scheduler's view of its own future."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.cluster import fit
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.rules import fits, left, topology
from atf.rules.hold import Hold
from atf.rules.violation import Rule, Violation
from atf.slurm import hostlist

# In minutes. Slurm plans a job without a time limit for so long.
_YEAR = 365 * 24 * 60


def violations(
    job: Sequence[Hold], minutes: int, nodes: Sequence[Node], beside: Sequence[Hold], fabric: Fabric
) -> Iterator[Violation]:
    """`job` is to start on its nodes in so many minutes. Each job `beside` it has just begun."""
    request, names = job[0].request, [hold.node.name for hold in job]
    said = f"job {job[0].holder} is to start on {hostlist.compress(names)} in {minutes} minutes"
    still = [hold for hold in beside if (hold.request.number("time") or _YEAR) > minutes]
    if minutes and any(fits.places(request, nodes, beside, fabric)):
        why = "it fits now"
    elif any(_lacks_gpus(request, hold.node, still) for hold in job):
        why = "its GPUs are not free by then"
    # A job may give up on its --switches before it starts.
    elif not (why := topology.objection(fabric, request.without("switches"), names) or ""):
        return
    yield Violation(Rule.PLAN, f"{said}, but {why}", tuple(job), answer=why)


def _lacks_gpus(request: Request, node: Node, beside: Sequence[Hold]) -> bool:
    if fit.enforces_binding(request, node):  # then a room is only a socket
        return False
    rooms = left.of_node(node, request, beside)
    asked = (item for item in request.per_node if item.name == "gpu")
    return any(room.has("gpu", it.type).number < it.count for it in asked for room in rooms)
