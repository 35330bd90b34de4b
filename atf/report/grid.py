"""Describes the cluster that a test ran on, and what the test found of each GPU."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterable

from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.errors import Wrong
from atf.report import model
from atf.report.model import Check, Mark, Outcome
from atf.rules.history import History
from atf.rules.observations import Place
from atf.rules.view import View
from atf.slurm.records import NodeRecord

Marks = dict[Place, Mark]

# Only these are recorded, and the limits: the rest of a site's configuration is its own affair.
_SETTINGS = (
    "SelectType", "SelectTypeParameters", "GresTypes", "SchedulerType", "TaskPlugin",
    "ProctrackType", "ConstrainDevices",
)  # fmt: skip
# The controller drains a node for these reasons when it registers with less than it should have.
_REJECTION = re.compile(r"gres/\S+ .*(count|config|socket|file)|Low (RealMemory|socket|CPUs|Tmp)")


def shape_id(provider: Provider) -> str:
    """The same for sandboxes that are built alike, in whichever process."""
    shape = getattr(provider, "shape", None)
    return hashlib.sha256(ascii(shape).encode()).hexdigest()[:12] if shape else "site"


def describe(provider: Provider) -> model.Shape:
    """As it was when the run first looked."""
    inventory = provider.inventory
    config, out = inventory.config, provider.site.expect.out if provider.site.expect else {}
    settings = {name: config[name.lower()] for name in _SETTINGS if name.lower() in config}
    nodes = [_describe_node(node, out.get(name)) for name, node in inventory.gpu_nodes.items()]
    for node in nodes:
        if left_out := inventory.left_out.get(node.name):
            for gpu in node.gpus:
                gpu.mark, gpu.why = Mark(left_out.obstacle.value), left_out.why
    return model.Shape(
        shape_id(provider),
        config.get("clustername", ""),
        str(inventory.version),
        {"Partitions": ",".join(inventory.partitions), **settings},
        nodes,
    )


def _describe_node(node: Node, acknowledged: str | None) -> model.Node:
    partitions = sorted(node.record.members("Partitions"))
    state, is_rejected = outage(node.record) or (None if partitions else "in no partition", False)
    return model.Node(
        node.name,
        node.record.fields.get("Gres", "").replace("(null)", ""),
        node.cpus,
        node.sockets,
        node.memory,
        [model.Gpu(gpu.index, gpu.type, node.shares[gpu.index]) for gpu in node.gpus],
        state,
        acknowledged,
        node.record.fields.get("Version"),
        partitions=partitions,
        is_rejected=is_rejected,
    )


def outage(record: NodeRecord) -> tuple[str, bool] | None:
    """Of a node that takes no jobs: its state and reason, and whether Slurm has rejected it."""
    if not record.trouble:
        return None
    reason = " ".join(record.fields.get("Reason", "").split())
    is_rejected = bool(record.states & {"INVAL", "INVALID_REG"} or _REJECTION.match(reason))
    return record.fields["State"] + f" ({reason})" * bool(reason), is_rejected


def marks_found(check: Check, history: History) -> Marks:
    """Of the GPUs that were right, or were passed over. `blame` adds those that were not right."""
    observed = history.observed
    right = [place for place, is_right in observed.is_right.items() if is_right]
    if check.outcome is Outcome.RIGHT and not observed.is_right:
        right = [(hold.node.name, gpu) for hold in history.holds for gpu in seen_by(hold.views)]
    marks = {place: Mark(each.obstacle.value) for place, each in observed.passed_over.items()}
    return marks | dict.fromkeys(right, Mark.RIGHT)


def seen_by(views: Iterable[View]) -> set[int]:
    gpus: set[int] = set()
    for view in views:
        with contextlib.suppress(Wrong):  # the rules tell of variables that make no sense
            gpus.update(view.devices)
    return gpus
