"""The rules on GPUs and shares. They say what is allowed, not which device Slurm ought to pick."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from atf.errors import Wrong
from atf.rules import grants, variables
from atf.rules.held import shares, whole_gpus
from atf.rules.hold import Hold, by_holder
from atf.rules.violation import Rule, Violation


def violations(holds: Sequence[Hold]) -> list[Violation]:
    found: list[Violation] = []
    readable = []
    for hold in holds:
        try:
            found += [*grants.on_node(hold), *variables.on_node(hold)]
            readable.append(hold)
        except Wrong as error:
            found.append(Violation(Rule.VARIABLES, f"{hold}: {error}", (hold,)))
    for parts in by_holder(readable):
        found += grants.in_all(parts)
    return [*found, *_capacity(readable)]


def _capacity(holds: Sequence[Hold]) -> Iterator[Violation]:
    """Jobs compete for a node's devices, and steps that do not overlap for their job's."""
    rivals: dict[tuple[str, Hold | None, int], list[Hold]] = defaultdict(list)
    for hold in holds:
        if not (hold.job and hold.request.has("overlap")):
            for gpu in {*whole_gpus(hold), *shares(hold)}:
                rivals[hold.node.name, hold.job, gpu].append(hold)
    for (node, job, gpu), group in rivals.items():
        for newcomer in group:
            present = tuple(
                hold for hold in group if hold is newcomer or hold.overlaps(newcomer.start)
            )
            if overuse := _overuse(present, job, gpu):
                rule, text = overuse
                who = " and ".join(hold.holder for hold in present)
                yield Violation(rule, f"GPU {gpu} of {node} {text}, by {who}", present)


def _overuse(present: Sequence[Hold], job: Hold | None, gpu: int) -> tuple[Rule, str] | None:
    whole = sum(gpu in whole_gpus(hold) for hold in present)
    shared = sum(shares(hold).get(gpu, 0) for hold in present)
    node = present[0].node
    if gpu >= len(node.gpus):
        return Rule.OVER_CAPACITY, "does not exist, yet is held"
    capacity = job.allocation.shares.get(gpu, 0) if job else node.shares[gpu]
    if whole > 1:
        return Rule.HELD_WHOLE_TWICE, "is held whole more than once"
    if whole and shared:
        return Rule.WHOLE_AND_SHARED, "is held whole and shared at once"
    if shared > capacity:
        limit = f"the job's {capacity}" if job else capacity
        return Rule.OVER_CAPACITY, f"has {shared} shares taken of {limit}"
    return None
