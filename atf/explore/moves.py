"""Turns generated moves into operations that make sense for the jobs that are there."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.explore.driver import Driver
from atf.explore.operations import BEGINNINGS, RESTARTS, Operation, Verb, job_name
from atf.explore.stage import Running
from atf.rules.history import Hold

_T = TypeVar("_T")

CHOICES = 60
_MOST_JOBS = 6
_CPUS_PER_JOB = 3


class Move(NamedTuple):
    """An operation in the abstract. Each number, below CHOICES, picks among what is possible."""

    verb: Verb
    target: int
    form: int
    size: int
    place: int


class Player:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._job_names = map(job_name, itertools.count())
        self._step_numbers = itertools.count(1)

    def operation(self, move: Move | Operation) -> Operation:
        """What `move` means now. One that has nothing to act upon makes something instead."""
        if isinstance(move, Operation):
            return move
        verb, jobs = move.verb, list(self._driver.jobs.values())
        active = [job for job in jobs if not job.is_suspended]
        steps = [step for step in self._driver.steps.values() if step.job in active]
        batch = [job for job in active if job.is_batch]
        if verb in RESTARTS and jobs:
            return Operation(verb)
        if verb is Verb.MEND and (idle := self._driver.mendable):
            return Operation(verb, request=Request({"nodelist": _pick(idle, move.target)}))
        if verb is Verb.SUSPEND and jobs:
            job = _pick(jobs, move.target)
            return Operation(Verb.RESUME if job.is_suspended else verb, job.name)
        if verb is Verb.REQUEUE and batch:
            return Operation(verb, _pick(batch, move.target).name)
        if verb is Verb.END_STEP and steps:
            return Operation(verb, _pick(steps, move.target).name)
        if verb in (Verb.START_STEP, Verb.END_STEP) and active:
            # Steps compete only within a job, so they flock.
            job = _pick(active + [step.job for step in steps if step.job] * 3, move.target)
            name = f"{job.name}.{next(self._step_numbers)}"
            return Operation(Verb.START_STEP, name, _step_request(job, move))
        if (verb is Verb.CANCEL and jobs) or len(jobs) >= _MOST_JOBS:
            return Operation(Verb.CANCEL, _pick(jobs, move.target).name)
        verb = (
            Verb.SUBMIT if verb is Verb.REQUEUE else verb if verb in BEGINNINGS else Verb.ALLOCATE
        )
        return Operation(verb, next(self._job_names), self._job_request(move))

    def _job_request(self, move: Move) -> Request:
        nodes = list(self._driver.nodes.values())
        node = _pick(nodes, move.target)
        place = _pick(["any", "any", "named", "two"], move.place) if len(nodes) > 1 else "any"
        count = 2 if place == "two" else 1
        options = {"nodes": str(count), "cpus-per-task": str(min(_CPUS_PER_JOB, node.cpus))}
        if move.verb in (Verb.PREEMPT, Verb.QUEUE) and move.place % 3 == 0:
            options["cpus-per-task"] = str(node.cpus)  # suspension frees nothing but CPUs
        if place == "named":
            options["nodelist"] = node.name
        if node.tracks_memory:
            options["mem"] = str(max(1, min(64, node.memory // _MOST_JOBS)))
        if move.place == CHOICES - 1:
            options["exclusive"] = ""
        if node.sharing and move.form % 5 < 3:
            held = [hold for hold in self._driver.holds if hold.node is node and not hold.job]
            return Request({"gres": _shares(node, held, move.size), **options})
        return Request({**_gpus(node, count, move), **options})


def _shares(node: Node, held: Sequence[Hold], size: int) -> str:
    """A count at or next to a limit: of a GPU, or of what is left of one."""
    capacities = sorted(set(filter(None, node.shares)))
    left = [
        capacity - sum(hold.allocation.shares.get(gpu, 0) for hold in held)
        for gpu, capacity in enumerate(node.shares)
    ]
    counts = [
        1,
        *(count for of in capacities for count in (of // 4, of // 2, of, of * 3 // 2)),
        *(count + over for count in left for over in (0, 1)),
    ]
    return f"{node.sharing}:{max(1, _pick(counts, size))}"


def _gpus(node: Node, nodes: int, move: Move) -> dict[str, str]:
    by_type = Counter(gpu.type for gpu in node.gpus)
    type_ = _pick([None, *node.gpu_types], move.form // 5)
    count = _pick([1, *range(1, (by_type[type_] if type_ else len(node.gpus)) + 1)], move.size)
    prefix = f"{type_}:" if type_ else ""
    forms = [
        *[{"gres": f"gpu:{prefix}{count}"}] * 3,
        {"gpus-per-node": f"{prefix}{count}"},
        {"gpus": f"{prefix}{max(nodes, count * nodes - move.size % 2)}"},
    ]
    if len(node.gpu_types) > 1:
        forms.append({"gres": ",".join(f"gpu:{each}:1" for each in node.gpu_types)})
    return {} if move.size == CHOICES - 1 else _pick(forms, move.form + move.size // 6)


def _step_request(job: Running, move: Move) -> Request:
    holds = job.holds if move.place % 2 else [_pick(job.holds, move.place // 2)]
    options = {"nodes": str(len(holds)), "ntasks": str(len(holds)), "cpus-per-task": "1"}
    if len(holds) < len(job.holds):
        options["nodelist"] = holds[0].node.name
    options["overlap" if move.place % 5 == 4 else "exact"] = ""
    if holds[0].node.tracks_memory:
        options["mem"] = "1"

    allocation, asked = holds[0].allocation, job.request.per_node + job.request.per_job
    forms = [{}, {"gres": "none"}]
    if allocation.kind:
        held = sum(allocation.shares.values())
        count = max(1, _pick([held // 2, held, held // 2 + 1, 1, held + 1], move.size))
        forms = [{"gres": f"{allocation.kind}:{count}"}] * 4 + forms
    elif asked:
        # Slurm wants a step to name a type if, and only if, its job does.
        type_ = _pick(asked, move.size // 6).type
        prefix = f"{type_}:" if type_ else ""
        count = _pick([1, 1, *range(1, len(allocation.gpus) + 2)], move.size)
        in_all = {"gpus": f"{prefix}{count * len(holds)}"}
        forms = [{"gres": f"gpu:{prefix}{count}"}] * 3 + [in_all] + forms
    return Request({**_pick(forms, move.form), **options})


def _pick(choices: Sequence[_T], number: int) -> _T:
    return choices[number % len(choices)]
