"""Cuts a scenario down, for as long as it shows the same symptom."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from atf.explore.layout import Generated, Layout
from atf.explore.operations import BEGINNINGS, CONTESTS, RESTARTS, Operation, Verb, Way, renamed
from atf.rules import fits

_SLOW = (*RESTARTS, Verb.SUSPEND, Verb.RESUME, Verb.REQUEUE, Verb.MEND, *CONTESTS)
_DISPENSABLE = (
    "exclusive", "nodelist", "overlap", "mem", "cpus-per-task", "cpus-per-gpu", "mem-per-cpu",
    "mem-per-gpu", "exclude", "distribution", "gres-flags", "ntasks-per-node", "use-min-nodes",
    "switches", "spread-segments", "consolidate-segments", "segment", "spread-job", "time",
)  # fmt: skip


class Scenario(NamedTuple):
    layout: Layout
    operations: Sequence[Operation]


Trial = Callable[[Scenario], Scenario | None]
"""Runs a scenario. If it shows the symptom, returns as much of it as was performed."""


def shrink(scenario: Scenario, trial: Trial, suspects: Sequence[str] = ()) -> Scenario:
    """`suspects` are the names of the jobs in the violation, which alone are tried first."""
    tried: set[str] = set()

    def attempt(candidate: Scenario) -> Scenario | None:
        key = repr((candidate.layout, renamed(candidate.operations)))
        jobs = (each.request for each in candidate.operations if each.verb in BEGINNINGS)
        if key in tried or not (candidate.operations and all(map(fits.is_legal, jobs))):
            return None
        tried.add(key)
        return trial(candidate)

    def improve(candidates: Callable[[Scenario], Iterator[Scenario]]) -> None:
        nonlocal scenario
        while smaller := next(filter(None, map(attempt, candidates(scenario))), None):
            scenario = smaller

    improve(lambda current: _guesses(current, suspects))
    before = None
    while before != scenario:
        before = scenario
        for candidates in _PASSES:
            improve(candidates)
    return Scenario(scenario.layout, renamed(scenario.operations))


def _guesses(scenario: Scenario, suspects: Sequence[str]) -> Iterator[Scenario]:
    *earlier, last = scenario.operations
    quick = [operation for operation in earlier if operation.verb not in _SLOW]
    involved = [operation for operation in quick if operation.job in (*suspects, last.job)]
    jobs_only = [operation for operation in involved if operation.name == operation.job]
    for kept in (jobs_only, involved, quick):
        if len(kept) < len(earlier):
            yield Scenario(scenario.layout, [*kept, last])


def _with_fewer_operations(scenario: Scenario) -> Iterator[Scenario]:
    operations = list(scenario.operations)
    size = len(operations) // 2
    while size:
        for first in range(0, len(operations) - 1, size):
            end = min(first + size, len(operations) - 1)
            yield Scenario(scenario.layout, _without(operations, first, end))
        size //= 2


def _without(operations: list[Operation], first: int, end: int) -> list[Operation]:
    """Less a stretch, and whatever acts on the jobs and steps that begin in it."""
    begins = (*BEGINNINGS, Verb.START_STEP)
    gone = {operation.name for operation in operations[first:end] if operation.verb in begins}
    rest = (each for each in operations[end:] if not {each.name, each.job} & gone)
    return [*operations[:first], *rest]


def _with_plainer_requests(scenario: Scenario) -> Iterator[Scenario]:
    """Each change is tried on all operations at once, and then on each alone."""
    operations = list(scenario.operations)
    changes = [_not_batch, _on_one_node, *map(_less, _DISPENSABLE), _by_gres, _untyped]
    for change in changes:
        changed = list(map(change, operations))
        places = [place for place, each in enumerate(changed) if each != operations[place]]
        if places:
            yield Scenario(scenario.layout, changed)
        for at in places:
            yield Scenario(scenario.layout, [*operations[:at], changed[at], *operations[at + 1 :]])


def _with_fewer_options(scenario: Scenario) -> Iterator[Scenario]:
    """A run can do without any of its options, and without a step of its own."""
    *earlier, last = scenario.operations
    if last.verb is not Verb.RUN:
        return
    candidates = [_less(name)(last) for name in last.request.options]
    for name in last.step.options if last.step else ():
        candidates.append(dataclasses.replace(last, step=last.step and last.step.without(name)))
    for candidate in (*candidates, dataclasses.replace(last, step=None)):
        request = candidate.request
        if candidate != last and request.names_gres and fits.is_legal(request):
            yield Scenario(scenario.layout, [*earlier, candidate])


def _with_shares_merged(scenario: Scenario) -> Iterator[Scenario]:
    """The last job alone asks for what it and an earlier one asked for together."""
    *earlier, last = scenario.operations
    for place, other in enumerate(earlier):
        first, second = other.request.shares, last.request.shares
        if first and second and other.verb is last.verb is Verb.ALLOCATE:
            gres = f"{second.name}:{first.count + second.count}"
            merged = last.asking({**last.request.options, "gres": gres})
            yield Scenario(scenario.layout, _without([*earlier, merged], place, place + 1))


def _with_mps_for_shards(scenario: Scenario) -> Iterator[Scenario]:
    """Where both have the fault, MPS shows it better: its tasks are told a percentage."""
    layout = scenario.layout
    if isinstance(layout, Generated) and layout.kind == "shard" and not layout.keeps_gres:
        operations = [
            each.asking({k: v.replace("shard:", "mps:") for k, v in each.request.options.items()})
            for each in scenario.operations
        ]
        gres = layout.gres.replace("shard:", "mps:")
        yield Scenario(dataclasses.replace(layout, gres=gres), operations)


def _on_simpler_layouts(scenario: Scenario) -> Iterator[Scenario]:
    for layout in scenario.layout.simpler():
        yield Scenario(layout, scenario.operations)


def _not_batch(operation: Operation) -> Operation:
    is_plain = operation.verb in (Verb.RUN, Verb.FORECAST) or operation.verb not in BEGINNINGS
    if is_plain:
        return operation
    return dataclasses.replace(operation, verb=Verb.ALLOCATE, way=Way.OPTION)


def _on_one_node(operation: Operation) -> Operation:
    options = operation.request.options
    return operation.asking({k: "1" if k in ("nodes", "ntasks") else v for k, v in options.items()})


def _less(option: str) -> Callable[[Operation], Operation]:
    return lambda operation: dataclasses.replace(
        operation, request=operation.request.without(option)
    )


def _by_gres(operation: Operation) -> Operation:
    return operation.asking(
        dict(
            ("gres", f"gpu:{value}") if name in ("gpus", "gpus-per-node") else (name, value)
            for name, value in operation.request.options.items()
        )
    )


def _untyped(operation: Operation) -> Operation:
    asked = operation.request.per_node
    if len(asked) != 1 or not asked[0].type or not operation.request.has("gres"):
        return operation
    return operation.asking({**operation.request.options, "gres": f"gpu:{asked[0].count}"})


_PASSES = (
    _with_fewer_operations,
    _with_fewer_options,
    _with_shares_merged,
    _with_plainer_requests,
    _on_simpler_layouts,
    _with_mps_for_shards,
)
