"""Lets two releases judge each other: the same operations must come to the same on both."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from atf.explore.driver import Driver, driving, driving_on
from atf.explore.events import Event
from atf.explore.layout import Layout
from atf.explore.operations import Operation, Verb
from atf.explore.tasks import variables
from atf.rules.history import Hold
from atf.rules.violation import About, Rule, Violation
from atf.sandbox.provider import Sandbox
from atf.slurm.gres import Allocation


class Pair(Driver):
    """Performs each operation on a rival too. Its only violations are their differences."""

    rival: Driver

    def perform(self, operation: Operation) -> Event | None:
        event, other = super().perform(operation), self.rival.perform(operation)
        if event and other:
            event.violations = list(self._differences(event, other))
        return event

    def is_idle(self) -> bool:
        return all([super().is_idle(), self.rival.is_idle()])

    def _differences(self, event: Event, other: Event) -> Iterator[Violation]:
        ours, theirs = _outcome(event), _outcome(other)
        # A leak or a crash shows in no grant, so it is compared by itself.
        harms = [{each.rule for each in side.violations} & _UNSEEN for side in (event, other)]
        about = next((key for key in About if ours.get(key) != theirs.get(key)), None)
        if about or harms[0] != harms[1]:
            text = "; ".join(
                f"on Slurm {driver.sandbox.inventory.version} it {_words(outcome)}"
                + "".join(f" ({rule})" for rule in sorted(broken))
                for driver, outcome, broken in zip(
                    (self, self.rival), (ours, theirs), harms, strict=True
                )
            )
            name, request = event.operation.name, event.operation.request
            hold = Hold(name, next(iter(self.nodes.values())), request, (), Allocation())
            yield Violation(Rule.DIFFERS, text, (hold,), about or About.GPUS)


_UNSEEN = {Rule.CRASH, Rule.NOT_RETURNED, Rule.NOT_KEPT, Rule.FORGOTTEN, Rule.COMPLAINT}


@contextlib.contextmanager
def driving_layout(layout: Layout) -> Iterator[Driver]:
    """A driver of a fresh sandbox, or of two if the layout names another release."""
    if layout.against is None:
        with driving(layout.shape()) as driver:
            yield driver
        return
    with (
        Sandbox(layout.shape()) as sandbox,
        driving_on(sandbox, Pair) as pair,
        driving(layout.shape(), layout.against) as pair.rival,
    ):
        yield pair


def _outcome(event: Event) -> dict[About, str]:
    """How much of everything. Which nodes and devices Slurm picks is its own business."""
    if event.operation.verb is Verb.RACE:
        return {About.GPUS: f"{len(event.jobs)} jobs"}
    if event.refusal:
        return {About.GPUS: "has its step refused" if event.allocations else "is not granted"}
    given = event.allocations
    tasks = [variables(line).get("CUDA_VISIBLE_DEVICES", "") for line in event.told]
    amounts = {
        About.GPUS: ("GPUs", [len(each.gpus) for each in given]),
        About.SHARES: ("shares", [sum(each.shares.values()) for each in given]),
        About.CPUS: ("CPUs", [len(each.cpus) for each in given]),
        About.MEMORY: ("MB", [each.memory for each in given]),
    }
    outcome = {
        key: f"{_sum(counts)} {unit}" for key, (unit, counts) in amounts.items() if any(counts)
    }
    if tasks:
        counts = sorted(seen.count(",") + bool(seen) for seen in tasks)
        outcome[About.TASKS] = f"tasks that see {','.join(map(str, counts))} GPUs"
    return outcome


def _sum(counts: Sequence[int]) -> str:
    return "+".join(map(str, sorted(counts, reverse=True)))


def _words(outcome: dict[About, str]) -> str:
    text = ", ".join(outcome.values())
    return text if text.startswith(("is ", "has ")) else f"gets {text or 'nothing'}"
