"""What a job or step holds on a node, by the controller's record and by what its tasks see."""

from __future__ import annotations

from atf.cluster.fit import takes_whole_node
from atf.rules.hold import Hold


def seen(hold: Hold) -> tuple[int, ...]:
    """The GPUs that its tasks see between them. Raises Wrong if their variables make no sense."""
    return tuple(sorted({device for view in hold.views for device in view.devices}))


def whole_gpus(hold: Hold) -> tuple[int, ...]:
    """The GPUs held whole: a job's by the controller's record, a step's by what its tasks see."""
    if hold.job is None:
        return hold.allocation.gpus
    return () if hold.allocation.kind else seen(hold)


def shares(hold: Hold) -> dict[int, int]:
    """The shares held, by GPU. Left empty for a step whose split over several GPUs is unknown."""
    if hold.job is None or not hold.allocation.kind:
        return dict(hold.allocation.shares)
    # A step inherits what its job asked for, and an exclusive job may have been given more.
    if not hold.request.names_gres and not takes_all(hold.job):
        return {gpu: count for gpu, count in hold.allocation.shares.items() if gpu in seen(hold)}
    asked = (hold if hold.request.names_gres else hold.job).request.shares
    return {seen(hold)[0]: asked.count} if asked and len(seen(hold)) == 1 else {}


def takes_all(hold: Hold) -> bool:
    """Whether it is a job that is given its whole node, whatever it asks for."""
    return hold.job is None and takes_whole_node(hold.request, hold.node)


def is_bound(hold: Hold) -> bool:
    """Whether its tasks may each see only some of its GPUs. A step inherits its job's binding."""
    return hold.request.binds_gpus or bool(hold.job and hold.job.request.binds_gpus)
