"""Describes the cluster that a test ran on, and what the test showed about each GPU."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Mapping, Sequence

from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.errors import Wrong
from atf.report import model
from atf.report.model import Mark, Outcome
from atf.rules.held import shares, whole_gpus
from atf.rules.history import Hold
from atf.rules.view import View
from atf.rules.violation import Violation
from atf.sandbox.provider import Sandbox
from atf.slurm.records import NodeRecord

Marks = dict[tuple[str, int], Mark]
"""By the node's name and the GPU's index."""

# Only these are recorded: the rest of a site's configuration is its own affair.
_SETTINGS = (
    "SelectType", "SelectTypeParameters", "GresTypes", "SchedulerType", "TaskPlugin",
    "ProctrackType", "ConstrainDevices",
)  # fmt: skip


def shape_id(provider: Provider) -> str:
    """The same for sandboxes that are built alike, in whichever process."""
    if isinstance(provider, Sandbox):
        return hashlib.sha256(ascii(provider.shape).encode()).hexdigest()[:12]
    return "site"


def describe(provider: Provider, newer: Mapping[str, NodeRecord]) -> model.Shape:
    """`newer` has records that are more recent than the run's first look."""
    inventory = provider.inventory
    config = inventory.config
    settings = {name: config[name.lower()] for name in _SETTINGS if name.lower() in config}
    return model.Shape(
        shape_id(provider),
        config.get("clustername", ""),
        str(inventory.version),
        {"Partitions": ",".join(inventory.partitions), **settings},
        [
            _describe_node(node, newer.get(name, node.record))
            for name, node in inventory.nodes.items()
            if node.gpus or any(line.nodes for line in node.gres_lines("gpu") or ())
        ],
    )


def _describe_node(node: Node, record: NodeRecord) -> model.Node:
    return model.Node(
        node.name,
        node.record.fields.get("Gres", "").replace("(null)", ""),
        node.cpus,
        node.sockets,
        node.memory,
        [model.Gpu(gpu.index, gpu.type, node.shares[gpu.index]) for gpu in node.gpus],
        record.trouble and record.trouble.removeprefix(f"{node.name} is "),
    )


def marks_of(
    is_right: Mapping[tuple[str, int], bool],
    outcome: Outcome,
    holds: Sequence[Hold],
    violations: Sequence[Violation],
) -> Marks:
    """A GPU is right only if a task saw it. One that a failure may be about is never right."""
    if outcome is Outcome.RIGHT:
        seen = ((hold.node.name, gpu) for hold in holds for gpu in _seen(hold.views))
        return dict.fromkeys(seen, Mark.RIGHT)
    own = {place: Mark.RIGHT if right else Mark.WRONG for place, right in is_right.items()}
    named_nodes = {node for (node, _), mark in own.items() if mark is Mark.WRONG}
    blamed = {
        place for each in violations for place in _blamed(each) if place[0] not in named_nodes
    }
    if not (own or blamed):
        blamed = {(hold.node.name, gpu) for hold in holds for gpu in gpus_of(hold)}
    marks = {**own, **dict.fromkeys(sorted(blamed), Mark.WRONG)}
    if outcome is Outcome.WRONG:
        return marks
    return {place: mark for place, mark in marks.items() if mark is Mark.RIGHT}


def gpus_of(hold: Hold) -> set[int]:
    """Those that it held. For a step whose variables cannot tell, those of its job."""
    held = set(hold.allocation.devices)
    return held if hold.job is None else (_seen(hold.views) & held) or held


def parts_of(hold: Hold) -> dict[int, tuple[str, float | None]]:
    """By GPU, how much of it was held: in words, and as a fraction."""
    kind, capacities = hold.allocation.kind, dict(enumerate(hold.node.shares))
    try:
        whole, shared, seen = whole_gpus(hold), shares(hold), _seen(hold.views)
    except Wrong:
        return dict.fromkeys(hold.allocation.devices, ("unknown", None))
    parts: dict[int, tuple[str, float | None]] = dict.fromkeys(whole, ("whole", 1.0))
    for gpu, count in shared.items():
        capacity = capacities.get(gpu, 0)
        parts[gpu] = (f"{count} of {capacity} {kind}", count / capacity if capacity else None)
    return parts or dict.fromkeys(seen, ("unknown", None))


def _blamed(violation: Violation) -> set[tuple[str, int]]:
    places = []
    for hold in violation.holds:
        named = [view for view in hold.views if hold.job and view is violation.view]
        gpus = (_seen(named) & gpus_of(hold)) or gpus_of(hold)
        places.append({(hold.node.name, gpu) for gpu in gpus})
    # Rivals are at odds over what they have in common.
    return set.intersection(*places) or set.union(*places)


def _seen(views: Iterable[View]) -> set[int]:
    gpus: set[int] = set()
    for view in views:
        with contextlib.suppress(Wrong):  # the rules tell of variables that make no sense
            gpus.update(view.devices)
    return gpus
