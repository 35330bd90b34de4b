"""How many GPUs a visit asks of each node, and why not all."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from atf.cluster import fit
from atf.cluster.left_out import LeftOut, Obstacle
from atf.cluster.node import Node
from atf.cluster.plan.making import ASLEEP
from atf.cluster.provider import Provider
from atf.cluster.request import Request
from atf.slurm import hostlist, queries
from atf.slurm.gres import parse_gres
from atf.slurm.records import NodeRecord

BUSY = LeftOut(Obstacle.BUSY, "has other people's jobs")
# Any other reason may be about nodes.
_NOT_IN_LINE = re.compile(
    r"JobHeld|.*held|Dependency|BeginTime|Assoc|QOS|Max\w+Per|JobArrayTaskLimit|Licenses|Partition"
    r"|Invalid|BadConstraints|\w+NotAllowed|.*not.permitted|Reservation"
)


class Portion(NamedTuple):
    gpus: int
    left_out: Mapping[int, LeftOut]
    """By GPU: what to say of one that ends up without a judgement."""


def portions(
    provider: Provider, records: Mapping[Node, NodeRecord], *, only_free: bool
) -> dict[Node, Portion]:
    """`records` are fresh, and of nodes that take jobs."""
    claims = claimants(provider, records) if only_free else {}
    found = {}
    for node, record in records.items():
        limits, indices = provider.route_to([node]).limits, range(len(node.gpus))
        most, obstacle = limits.gpus_of(node), None
        if record.is_asleep and not (node.record.is_asleep or provider.site.nodes):
            obstacle = ASLEEP
        elif only_free and record.is_reserved and not provider.site.reservation:
            obstacle = LeftOut(Obstacle.BUSY, "is reserved")
        elif only_free and (node in claims or "PLANNED" in record.states):
            obstacle = LeftOut(Obstacle.BUSY, "is awaited by a job in the queue")
        if obstacle:
            found[node] = Portion(0, dict.fromkeys(indices, obstacle))
            continue
        free = free_gpus(provider, node, record) if only_free else len(node.gpus)
        left_out = dict.fromkeys(indices if only_free else (), BUSY)
        if (beyond := free - most.number) > 0:
            held = {gpu for item in record.gres_used if item.name == "gpu" for gpu in item.indices}
            why = f"has more GPUs than {most.setting} allows, and Slurm gives the lowest free ones"
            highest = [gpu for gpu in indices if not (only_free and gpu in held)][-beyond:]
            left_out.update(dict.fromkeys(highest, LeftOut(Obstacle.OUT_OF_REACH, why)))
        count = min(free, most.number)
        found[node] = Portion(count if count >= limits.least_gpus else 0, left_out)
    return found


def samples(
    provider: Provider, kinds: Iterable[Sequence[Node]], records: Mapping[Node, NodeRecord]
) -> list[Node]:
    """Of each kind, the node of which most can be had now."""
    free = portions(provider, records, only_free=True)
    return [
        max(reversed(kind), key=lambda node: (not records[node].is_asleep, free[node].gpus))
        for kind in kinds
    ]


def free_gpus(provider: Provider, node: Node, record: NodeRecord) -> int:
    """How many a small job could have now."""
    room = fit.Room.free(replace(node, record=record))
    request = provider.completed(Request.of(gres="gpu:1", node=node, cpus=1))
    return 0 if room.lacks(fit.least(request, node)) else room.has("gpu").number


def claimants(provider: Provider, nodes: Iterable[Node]) -> dict[Node, str]:
    """The nodes that somebody's job is waiting for, each with such a job."""
    unclaimed, found = {node.name: node for node in nodes}, {}
    reservation = provider.site.reservation or ""
    seen = set()
    for job in queries.waiting(provider.slurm):
        is_ours = job.name.startswith(provider.workspace.name)
        wish = replace(job, id="", name="", reason="")
        if (
            is_ours
            or job.reservation != reservation
            or _NOT_IN_LINE.match(job.reason)
            or wish in seen
        ):
            continue
        seen.add(wish)
        named = job.planned or (job.required if job.is_pinned else "")
        names = (
            hostlist.expand(named) if named else unclaimed.keys() - hostlist.expand(job.excluded)
        )
        for name in [name for name in names if name in unclaimed]:
            if named or _could_run(job, unclaimed[name]):
                found[unclaimed.pop(name)] = job.id
    return found


def _could_run(job: queries.WaitingRow, node: Node) -> bool:
    room = fit.Room.idle(node)
    gres = (item for item in parse_gres(job.gres) if item.name == "gpu")
    return (
        bool({*job.partition.split(",")} & {*node.record.members("Partitions")})
        and node.meets(job.features)
        and all(room.has("gpu", item.type).number >= item.count for item in gres)
    )
