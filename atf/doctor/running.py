"""Findings from the controller alone: for nodes that are in no file, and GPUs that stand idle."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

from atf.cluster import fit, limits
from atf.cluster.node import Node
from atf.doctor import access, defaults
from atf.doctor.finding import Finding, FindingKind
from atf.doctor.live import Live
from atf.slurm.gres import total
from atf.waits import lacks

STRANDED = FindingKind(
    "stranded-gpus", "idle GPUs beside which no CPU or memory is free, at this moment"
)
# Nodes that agree in these have the same findings.
_TELLING = (
    "Gres", "GresUsed", "Partitions", "Sockets", "CoresPerSocket", "CPUTot", "CPUEfctv", "CPUAlloc",
    "RealMemory", "MemSpecLimit", "AllocMem",
)  # fmt: skip


def check(live: Live, on_file: Collection[str]) -> Iterator[Finding]:
    """The nodes `on_file` have been judged by their lines."""
    settings = {name: limits.settings_in(it, live.config) for name, it in live.partitions.items()}
    alike: dict[tuple[object, ...], list[str]] = {}
    for name, record in live.nodes.items():
        key = name in on_file, bool(record.trouble), *map(record.fields.get, _TELLING)
        alike.setdefault(key, []).append(name)
    stranded: dict[str, tuple[int, str]] = {}
    for names in alike.values():
        record = live.nodes[names[0]]
        if not total(record.gres, "gpu"):
            continue
        views = [
            Node(record, settings[it]) for it in record.members("Partitions") if it in settings
        ]
        if names[0] not in on_file:
            found = [finding for node in views for finding in defaults.of_node(node)]
            found += access.of_node(Node(record, live.config), has_partitions=bool(settings))
            yield from (dataclasses.replace(finding, nodes=tuple(names)) for finding in found)
        reasons = [_stranded(node) for node in views if record.number("CPUAlloc")]
        if reasons and all(reasons):
            idle = fit.Room.free(views[0]).has("gpu").number
            stranded.update(dict.fromkeys(names, (idle, str(reasons[0]))))
    if stranded:
        first, (_, reason) = next(iter(stranded.items()))
        finding = STRANDED.warning(
            None,
            f"Idle GPUs that no plain job of one GPU can have now: "
            f"{sum(count for count, _ in stranded.values())}. For one, {first} {reason}.",
            "`atf why JOB` names who holds what. To keep room beside the GPUs, give jobs without "
            "one a partition with MaxCPUsPerNode and MaxMemPerNode.",
        )
        yield dataclasses.replace(finding, nodes=tuple(stranded))


def _stranded(node: Node) -> str | None:
    """Why no job of one GPU and the site's defaults can have this node's idle GPUs, if none can."""
    room = fit.Room.free(node)
    if node.record.trouble or node.is_given_whole or not room.has("gpu").number:
        return None
    found = room.lacks(fit.least(defaults.PLAIN_JOB, node))
    return lacks.at_present(found[0], room) if found else None
