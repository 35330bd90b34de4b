"""Each task sees the GPUs that its binding promises."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from atf.cluster.request import Request
from atf.rules.held import seen
from atf.rules.hold import Hold
from atf.rules.violation import Rule, Violation, broken
from atf.slurm.gres import SHARED, total


def of_tasks(step: Sequence[Hold], request: Request) -> Iterator[Violation]:
    """`step` is one step on each of its nodes, and `request` is its own or what it inherits."""
    items = request.per_node + request.per_job + request.per_socket + request.per_task
    if not (request.has("ntasks-per-gpu") or any(total(items, name) for name in ("gpu", *SHARED))):
        return
    for hold in step:
        # Releases differ on purpose in whether they bind a task that is alone on its node.
        kind, count = _binding(request) if len(hold.views) > 1 else ("none", 0)
        sees = [list(view.devices) for view in hold.views]
        if not all(sees):
            if kind != "per_task" or count * len(sees) <= len(hold.allocation.devices):
                yield broken(Rule.BINDING, hold, f"has tasks that see no GPU: {sees}")
        elif promise := _broken_promise(hold, request, kind, count):
            yield broken(Rule.BINDING, hold, f"has tasks that see {sees}, though {promise}")


def _binding(request: Request) -> tuple[str, int]:
    """As --gpu-bind names it, be it given or implied."""
    if request.has("gpu-bind"):
        kind, _, count = request.options["gpu-bind"].partition(":")
        return kind, int(count) if count.isdecimal() else 0
    if each := total(request.per_task, "gpu"):
        return "per_task", each
    if each := request.number("ntasks-per-gpu"):
        return "single", each
    return "other" if request.binds_gpus else "none", 0


def _broken_promise(hold: Hold, request: Request, kind: str, count: int) -> str | None:
    sizes = {len(view.devices) for view in hold.views}
    viewers = Counter(gpu for view in hold.views for gpu in view.devices)
    has_own = hold.job and hold.request.names_gres
    gpus, tasks = len(seen(hold) if has_own else hold.allocation.gpus), len(hold.views)
    if kind == "none" and sizes != {len(viewers)}:
        return "none of them is bound"
    is_enough = count * tasks <= gpus or not request.has("gpu-bind")
    if kind == "per_task" and is_enough and (sizes != {count} or max(viewers.values()) > 1):
        return f"each is due {count} GPUs of its own"
    if kind == "single" and sizes != {1}:
        return "each is due a single GPU"
    # With Cores=, a task goes to a GPU beside the CPUs that it really runs on.
    is_by_rank = tasks <= count * gpus and not any(gpu.cores for gpu in hold.node.gpus)
    if kind == "single" and is_by_rank and max(viewers.values()) > count:
        return f"each GPU is due {count} of them"
    return None
