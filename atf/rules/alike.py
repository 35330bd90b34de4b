"""Like requests fare alike. These rules compare Slurm with itself, and need no model of it.

Two requests are compared if the same jobs and steps stood in their way. So it may not matter how
a request is spelt or handed in, nor what happened before: a restart, a suspension, a job that came
and went. And what is granted beside some jobs is granted beside fewer, and if it asks for less.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from atf.cluster import fit
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.rules.held import seen, takes_all
from atf.rules.hold import Hold
from atf.rules.violation import Rule, Violation
from atf.slurm.gres import Allocation, Gres
from atf.slurm.options import GRES_COUNTS

_RECORDED = (
    "TresPerNode", "TresPerJob", "TresPerSocket", "TresPerTask", "CpusPerTres", "MemPerTres",
    "TresBind", "TresFreq", "GresEnforceBind",
)  # fmt: skip
# With these, fewer GPUs mean fewer tasks or CPUs, or GPUs that a task cannot be bound to.
_TIED_TO_GPUS = ("cpus-per-gpu", "ntasks-per-gpu", "sockets-per-node", "gpu-bind", "tres-bind")


@dataclass(frozen=True)
class Attempt:
    """A job or step that was asked for, and what came of it."""

    holder: str
    request: Request
    nodes: Sequence[Node]
    """The cluster's, or for a step its job's."""
    beside: Sequence[Hold]
    holds: Sequence[Hold]
    """Empty if it was not granted."""
    job: Sequence[Hold] = ()

    @cached_property
    def plain(self) -> Request:
        return plain(self.request, self.nodes, is_step=bool(self.job))

    @cached_property
    def obstacles(self) -> frozenset[str]:
        return frozenset(map(_footprint, self.beside))

    @cached_property
    def scope(self) -> list[str]:
        """Steps are alike only in jobs that are."""
        return [f"{hold.request} {_footprint(hold)}" for hold in self.job]

    def __str__(self) -> str:
        return f"{'step' if self.job else 'job'} {self.holder} ({self.request})"


def violations(new: Attempt, earlier: Sequence[Attempt]) -> Iterator[Violation]:
    """At most one: against the latest attempt that it contradicts."""
    for old in reversed(earlier):
        if old.scope == new.scope and (found := _unlike(old, new) or _less_is_refused(old, new)):
            rule, text, answer = found
            stand_in = Hold(new.holder, new.nodes[0], new.request, (), Allocation())
            holds = new.holds or [replace(stand_in, job=next(iter(new.job), None))]
            yield Violation(rule, text, tuple(holds), answer=answer)
            return


def plain(request: Request, nodes: Sequence[Node], *, is_step: bool = False) -> Request:
    """The same request by `--gres` alone, where srun(1) makes the two equal. Else as it is."""
    count, items = request.number("nodes"), request.per_node + request.per_job + request.per_task
    if len(items) != 1 or request.per_socket or request.has("ntasks-per-gpu") or not count:
        return request
    (item,) = items
    tasks = request.number("ntasks-per-node") or (request.number("ntasks") if count == 1 else 0)
    # Only on one node is a total a number for each node. Shares of tasks may lie on several GPUs.
    if (request.per_job and count > 1) or (request.per_task and not (tasks and item.name == "gpu")):
        return request
    types = {gpu.type for node in nodes for gpu in node.gpus}
    # A step must name a type if its job does.
    type_ = None if types == {item.type} and not is_step else item.type
    gres = Gres(item.name, type_, item.count * (tasks if request.per_task else 1))
    rest = {name: value for name, value in request.options.items() if name not in GRES_COUNTS}
    return Request({"gres": str(gres), **rest})


def _unlike(old: Attempt, new: Attempt) -> tuple[Rule, str, str] | None:
    if old.plain != new.plain or len(old.beside) != len(new.beside):
        return None
    if old.obstacles != new.obstacles:
        return None
    is_same = old.request == new.request
    before, now = (_outcome(each, in_full=is_same) for each in (old, new))
    for what in (each for each in before if each in now):
        if before[what] != now[what]:
            text = f"{new} has {what} {now[what]}, where {old} had {before[what]} in the same place"
            return Rule.UNLIKE, text, what
    return None


def _outcome(attempt: Attempt, *, in_full: bool) -> dict[str, object]:
    """Amounts, since which nodes and devices it gets is Slurm's business."""
    holds, given = attempt.holds, [hold.allocation for hold in attempt.holds]
    outcome: dict[str, object] = {"been": "granted" if holds else "refused"}
    if not holds:
        return outcome
    if attempt.job:
        return {**outcome, "GPUs": sorted(len(seen(hold)) for hold in holds)}
    outcome["GPUs"] = sorted(len(each.gpus) for each in given)
    outcome["shares"] = sorted(sum(each.shares.values()) for each in given)
    node = holds[0].node
    # A way to count GPUs may lead to other sockets, and each of those may add CPUs.
    if in_full or not (node.is_given_by_socket or fit.enforces_binding(attempt.request, node)):
        outcome["CPUs"] = sum(len(each.cpus) for each in given)
        outcome["MB"] = sum(each.memory for each in given)
    if in_full and (record := holds[0].record):
        outcome["the record"] = [f"{k}={record.fields[k]}" for k in _RECORDED if k in record.fields]
    views = [view for hold in holds for view in hold.views if view.in_step]
    if in_full and views:
        outcome["tasks that see"] = sorted(len(view.devices) for view in views)
    return outcome


def _less_is_refused(old: Attempt, new: Attempt) -> tuple[Rule, str, str] | None:
    if bool(old.holds) == bool(new.holds):
        return None
    granted, refused = (old, new) if old.holds else (new, old)
    is_freer = refused.obstacles <= granted.obstacles and len(refused.obstacles) == len(
        refused.beside
    )
    if is_freer and _asks_no_more(refused.plain, granted.plain, refused.nodes):
        text = f"{refused} was refused, and {granted} granted, which had no less to ask or to avoid"
        return Rule.LESS_REFUSED, text, ""
    return None


def _asks_no_more(less: Request, more: Request, nodes: Collection[Node]) -> bool:
    for name in {*less.options, *more.options}:
        if less.options.get(name) == more.options.get(name):
            continue
        if name == "gres":
            is_tied = less.has(*_TIED_TO_GPUS) or any(
                fit.enforces_binding(less, node) or fit.cpus_per_gpu(less, node) for node in nodes
            )
            is_less = not is_tied and _has_fewer(less.per_node, more.per_node)
        elif name in ("cpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu"):
            is_less = 0 < less.number(name) < more.number(name)
        else:  # to leave out an exclusion is to add a node
            is_less = name == "exclude" and not less.has(name)
        if not is_less:
            return False
    return True


def _has_fewer(less: Sequence[Gres], more: Sequence[Gres]) -> bool:
    if len(less) != 1 or len(more) != 1:
        return False
    return (
        less[0].count > 0
        and replace(less[0], count=more[0].count) == more[0]
        and less[0].count < more[0].count
    )


def _footprint(hold: Hold) -> str:
    """All that another request can notice of it."""
    if not hold.job:
        return f"{hold.node} {hold.allocation} {takes_all(hold)}"
    return f"{_footprint(hold.job)} {hold.request} {seen(hold)}"
