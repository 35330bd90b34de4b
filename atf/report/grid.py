"""Describes the cluster that a test ran on, and what its jobs held of each GPU."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Mapping

from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.errors import Wrong
from atf.report import model
from atf.rules.held import shares, whole_gpus
from atf.rules.history import Hold
from atf.rules.view import View
from atf.sandbox.provider import Sandbox
from atf.slurm.records import NodeRecord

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
    config, out = inventory.config, provider.site.expect.out if provider.site.expect else {}
    settings = {name: config[name.lower()] for name in _SETTINGS if name.lower() in config}
    return model.Shape(
        shape_id(provider),
        config.get("clustername", ""),
        str(inventory.version),
        {"Partitions": ",".join(inventory.partitions), **settings},
        [
            _describe_node(node, newer.get(name, node.record), out.get(name))
            for name, node in inventory.gpu_nodes.items()
        ],
    )


def _describe_node(node: Node, record: NodeRecord, acknowledged: str | None) -> model.Node:
    return model.Node(
        node.name,
        node.record.fields.get("Gres", "").replace("(null)", ""),
        node.cpus,
        node.sockets,
        node.memory,
        [model.Gpu(gpu.index, gpu.type, node.shares[gpu.index]) for gpu in node.gpus],
        record.trouble and record.trouble.removeprefix(f"{node.name} is "),
        acknowledged,
        record.fields.get("Version"),
    )


def gpus_of(hold: Hold) -> set[int]:
    """Those that it held. For a step whose variables cannot tell, those of its job."""
    held = set(hold.allocation.devices)
    return held if hold.job is None else (seen_by(hold.views) & held) or held


def parts_of(hold: Hold) -> dict[int, tuple[str, float | None]]:
    """By GPU, how much of it was held: in words, and as a fraction."""
    kind, capacities = hold.allocation.kind, dict(enumerate(hold.node.shares))
    try:
        whole, shared, seen = whole_gpus(hold), shares(hold), seen_by(hold.views)
    except Wrong:
        return dict.fromkeys(hold.allocation.devices, ("unknown", None))
    parts: dict[int, tuple[str, float | None]] = dict.fromkeys(whole, ("whole", 1.0))
    for gpu, count in shared.items():
        capacity = capacities.get(gpu, 0)
        parts[gpu] = (f"{count} of {capacity} {kind}", count / capacity if capacity else None)
    return parts or dict.fromkeys(seen, ("unknown", None))


def seen_by(views: Iterable[View]) -> set[int]:
    gpus: set[int] = set()
    for view in views:
        with contextlib.suppress(Wrong):  # the rules tell of variables that make no sense
            gpus.update(view.devices)
    return gpus
