"""The controller's counts stay true over time: nothing leaks, moves or is forgotten."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation, broken
from atf.slurm.gres import SHARED, Allocation, Gres, total
from atf.slurm.records import NodeRecord


def leaked(node: Node, record: NodeRecord) -> Violation | None:
    """A node that runs no job has no GRES in use. Only the caller can know that it runs none."""
    if not record.gres_in_use or record.number("CPUAlloc"):
        return None
    used = record.fields["GresUsed"]
    text = f"devices did not come back: {node} runs no job, yet has GresUsed={used}"
    return Violation(Rule.NOT_RETURNED, text, (_nobody(node),))


def returned(
    records: Sequence[NodeRecord], nodes: Mapping[str, Node], holds: Sequence[Hold]
) -> Iterator[Violation]:
    """No node counts more as in use than its jobs hold. `holds` are all that there are."""
    for record in records:
        jobs = _jobs_on(record, holds)
        held = [hold.allocation for hold in jobs]
        if record.name in nodes and any(_exceeds(item, held) for item in record.gres_used):
            has = " and ".join(map(_devices, held)) or "nothing"
            text = f"{record.name} has GresUsed={record.fields['GresUsed']}; its jobs hold {has}"
            yield Violation(Rule.NOT_RETURNED, text, jobs or (_nobody(nodes[record.name]),))


def kept(job: Sequence[Hold], now: Mapping[str, Allocation]) -> Iterator[Violation]:
    """A job keeps its devices through a suspension, a restart and a reconfiguration."""
    for hold in job:
        before, after = hold.allocation, now.get(hold.node.name, Allocation())
        if (before.gpus, before.shares) != (after.gpus, after.shares):
            text = f"had {_devices(before)}, and now has {_devices(after)}"
            yield broken(Rule.NOT_KEPT, hold, text)


def remembered(
    before: Sequence[NodeRecord], after: Sequence[NodeRecord], holds: Sequence[Hold]
) -> Iterator[Violation]:
    """What nodes had in use before a restart of the controller, they have in use after it."""
    for old, new in zip(before, after, strict=True):
        jobs = _jobs_on(old, holds)
        for name in ("gpu", *SHARED):
            if jobs and total(new.gres_used, name) < total(old.gres_used, name):
                was, now = (node.fields["GresUsed"] for node in (old, new))
                text = f"{old.name} has lost {name} that is in use: GresUsed={was} is now {now}"
                about = About.GPUS if name == "gpu" else About.SHARES
                yield Violation(Rule.FORGOTTEN, text, jobs, about)


def in_service(records: Sequence[NodeRecord], nodes: Mapping[str, Node]) -> Iterator[Violation]:
    """Nodes that took jobs before a restart of the controller take jobs after it."""
    for record in records:
        if record.name in nodes and record.trouble:
            idle = _nobody(nodes[record.name])
            text, reason = f"node {record.trouble}", record.fields.get("Reason", "")
            yield Violation(Rule.NOT_KEPT, text, (idle,), About.NODES, answer=reason)


def _jobs_on(record: NodeRecord, holds: Sequence[Hold]) -> tuple[Hold, ...]:
    return tuple(hold for hold in holds if hold.node.name == record.name and not hold.job)


def _nobody(node: Node) -> Hold:
    """Stands for a node in a violation that no job has a part in."""
    return Hold("", node, Request({}), (), Allocation())


def _exceeds(used: Gres, held: Sequence[Allocation]) -> bool:
    if used.name not in ("gpu", *SHARED):
        return False
    # Some versions count a shared GPU among the GPUs in use, and one held whole among the shares.
    devices = {gpu for allocation in held for gpu in allocation.devices}
    if used.name == "gpu":
        return used.count > len(devices) or not set(used.indices) <= devices
    shares = sum(count for allocation in held for count in allocation.shares.values())
    return used.count > shares or not set(used.indices) <= devices


def _devices(allocation: Allocation) -> str:
    shares = [f"{count} shares of GPU {gpu}" for gpu, count in allocation.shares.items()]
    return ", ".join([f"GPU {gpu}" for gpu in allocation.gpus] + shares) or "no GPU"
