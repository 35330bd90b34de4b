"""Pure rules over a history. They say what is allowed, not which device Slurm ought to pick."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from atf.errors import Wrong
from atf.rules.history import Hold
from atf.rules.view import View
from atf.slurm.environment import DEVICE_VARIABLES
from atf.slurm.gres import percentage, total


@dataclass(frozen=True)
class Violation:
    rule: str
    text: str
    holds: tuple[Hold, ...]

    def __str__(self) -> str:
        return f"{self.rule}: {self.text}"


def judge(holds: Sequence[Hold]) -> list[Violation]:
    """Everything in a history that breaks a rule."""
    violations: list[Violation] = []
    readable = []
    for hold in holds:
        try:
            violations += [
                Violation(name, f"{hold} {text}", (hold,))
                for name, rule in _RULES_OF_ONE.items()
                for text in rule(hold)
            ]
            readable.append(hold)
        except Wrong as error:
            violations.append(Violation("variables", f"{hold}: {error}", (hold,)))
    return [*violations, *_job_totals(readable), *_capacity(readable)]


def whole_gpus(hold: Hold) -> tuple[int, ...]:
    """The GPUs held whole: a job's by the controller's record, a step's by what its tasks see."""
    if hold.job is None:
        return hold.allocation.gpus
    return () if hold.allocation.kind else _seen(hold)


def shares(hold: Hold) -> dict[int, int]:
    """The shares held, by GPU. Left empty for a step whose split over several GPUs is unknown."""
    if hold.job is None or not hold.allocation.kind:
        return dict(hold.allocation.shares)
    # A step inherits what its job asked for, and an exclusive job may have been given more.
    if not hold.request.names_gres and not _takes_all(hold.job):
        return {gpu: count for gpu, count in hold.allocation.shares.items() if gpu in _seen(hold)}
    asked = (hold if hold.request.names_gres else hold.job).request.shares
    return {_seen(hold)[0]: asked.count} if asked and len(_seen(hold)) == 1 else {}


def _seen(hold: Hold) -> tuple[int, ...]:
    return tuple(sorted({device for view in hold.views for device in view.devices}))


def _takes_all(hold: Hold) -> bool:
    return hold.job is None and (hold.request.has("exclusive") or hold.node.is_given_whole)


def _granted_as_asked(hold: Hold) -> Iterator[str]:
    request, gpus = hold.request, whole_gpus(hold)
    if _takes_all(hold) or (hold.job and request.binds_gpus):
        return
    asked = [item for item in request.per_node if item.name == "gpu"]
    if asked and len(gpus) != total(asked, "gpu"):
        yield f"asked for {total(asked, 'gpu')} GPUs and has {list(gpus)}"
    for item in asked:
        of_type = [gpu for gpu in gpus if hold.allocation.gpu_types.get(gpu) == item.type]
        if item.type and len(of_type) != item.count:
            yield f"asked for {item.count} GPUs of type {item.type} and has {len(of_type)}"
    if hold.job is None and gpus and not request.names_gres:
        yield f"asked for no GPU and has {list(gpus)}"
    if hold.job and request.shares and request.shares.count and not _seen(hold):
        yield f"asked for {request.shares.count} shares and sees no GPU"
    if hold.job is None and not request.has("tres-per-task"):
        wanted = (request.shares.name, request.shares.count) if request.shares else (None, 0)
        granted = (hold.allocation.kind, sum(hold.allocation.shares.values()))
        if granted != wanted and (granted[1] or wanted[1]):
            yield f"asked for the shares {wanted} and has {granted}"


def _within_job(hold: Hold) -> Iterator[str]:
    if hold.job and not set(_seen(hold)) <= set(hold.allocation.devices):
        yield f"sees GPUs {list(_seen(hold))}, but its job has {list(hold.allocation.devices)}"


def _variables(hold: Hold) -> Iterator[str]:
    for view in hold.views:
        # The tasks of an exclusive srun have only the GPUs that it also asked for.
        is_bound = view.in_step and (hold.request.binds_gpus or _takes_all(hold))
        expected = _seen(hold) if hold.job else hold.allocation.devices
        # A step also inherits its job's binding.
        if is_bound or (hold.job and hold.job.request.binds_gpus):
            agrees = set(view.devices) <= set(expected)
        else:
            agrees = view.devices == expected
        if not agrees:
            yield f"has GPUs {list(expected)}, but {view} sees {list(view.devices)}"
        elif view.devices:
            yield from _variables_agree(hold, view)
        yield from _share_variables(hold, view)


def _variables_agree(hold: Hold, view: View) -> Iterator[str]:
    if view.indices(view.index_variable) != view.devices:
        value = view.env.get(view.index_variable)
        yield f"shows {view} GPUs {list(view.devices)}, but {view.index_variable}={value}"
    if hold.allocation.kind == "mps" or view.device_variable not in DEVICE_VARIABLES:
        return
    expected = view.listed(view.device_variable)
    for name in hold.node.device_variables:
        if view.listed(name) != expected:
            yield f"shows {view} {name}={view.env.get(name)}; expected {','.join(expected)}"


def _share_variables(hold: Hold, view: View) -> Iterator[str]:
    kind, held = hold.allocation.kind, shares(hold)
    if kind != "mps" or not view.devices:
        # A step that is given nothing keeps what its script had, which no program acts upon.
        if view.percentage is not None and not (hold.job and kind == "mps"):
            yield f"has no MPS share, but {view} has a percentage of {view.percentage}"
    elif len(held) == 1 and (gpu := next(iter(held))) < len(hold.node.shares):
        count, capacity = held[gpu], hold.node.shares[gpu]
        expected = percentage(count, capacity) if capacity else None
        if view.percentage != expected:
            yield (
                f"has {count} of {capacity} shares, a percentage of {expected}, "
                f"but {view} has {view.percentage}"
            )
    if kind == "shard" and held and view.devices and not hold.request.binds_gpus:
        count = sum(held.values())
        if view.shards != count:
            yield f"has {count} shards, but {view} has SLURM_SHARDS_ON_NODE={view.shards}"


def _percentage_at_most_100(hold: Hold) -> Iterator[str]:
    for view in hold.views:
        if (view.percentage or 0) > 100:
            yield f"shows {view} a percentage of {view.percentage}"


_RULES_OF_ONE: dict[str, Callable[[Hold], Iterator[str]]] = {
    "grant": _granted_as_asked,
    "step within job": _within_job,
    "variables": _variables,
    "percentage over 100": _percentage_at_most_100,
}


def _job_totals(holds: Sequence[Hold]) -> Iterator[Violation]:
    by_holder: dict[str, list[Hold]] = defaultdict(list)
    for hold in holds:
        by_holder[hold.holder].append(hold)
    for holder, parts in by_holder.items():
        request = parts[0].request
        asked, granted = total(request.per_job, "gpu"), sum(len(whole_gpus(p)) for p in parts)
        is_exact = not (_takes_all(parts[0]) or (parts[0].job and request.binds_gpus))
        if asked and granted != asked and is_exact:
            text = f"{holder} asked for {asked} GPUs in all and has {granted}"
            yield Violation("grant", text, tuple(parts))


def _capacity(holds: Sequence[Hold]) -> Iterator[Violation]:
    """Jobs compete for a node's devices, and steps that do not overlap for their job's."""
    rivals: dict[tuple[str, Hold | None, int], list[Hold]] = defaultdict(list)
    for hold in holds:
        if not (hold.job and hold.request.has("overlap")):
            for gpu in {*whole_gpus(hold), *shares(hold)}:
                rivals[hold.node.name, hold.job, gpu].append(hold)
    for (node, job, gpu), group in rivals.items():
        for newcomer in group:
            present = tuple(hold for hold in group if hold.overlaps(newcomer.start))
            if broken := _overuse(present, job, gpu):
                who = " and ".join(hold.holder for hold in present)
                yield Violation(broken[0], f"GPU {gpu} of {node} {broken[1]}, by {who}", present)


def _overuse(present: Sequence[Hold], job: Hold | None, gpu: int) -> tuple[str, str] | None:
    whole = sum(gpu in whole_gpus(hold) for hold in present)
    shared = sum(shares(hold).get(gpu, 0) for hold in present)
    node = present[0].node
    if gpu >= len(node.gpus):
        return "over capacity", "does not exist, yet is held"
    capacity = job.allocation.shares.get(gpu, 0) if job else node.shares[gpu]
    if whole > 1:
        return "held whole twice", "is held whole more than once"
    if whole and shared:
        return "whole and shared", "is held whole and shared at once"
    if shared > capacity:
        limit = f"the job's {capacity}" if job else capacity
        return "over capacity", f"has {shared} shares taken of {limit}"
    return None
