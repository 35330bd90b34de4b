"""From a violation to a finding: seen again, shrunk, and confirmed on a fresh sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from atf.cluster.request import Request
from atf.errors import AtfError
from atf.explore import standalone
from atf.explore.contrast import driving_layout
from atf.explore.driver import Driver
from atf.explore.events import Event
from atf.explore.layout import Layout
from atf.explore.operations import Operation, Verb
from atf.explore.shrink import Scenario, shrink
from atf.explore.symptoms import Symptom, symptom_of
from atf.rules.violation import Violation
from atf.slurm.version import Version


@dataclass(frozen=True)
class Finding:
    symptom: Symptom
    version: Version
    layout: Layout
    timeline: Sequence[Event]
    files: dict[str, str]
    """slurm.conf and gres.conf, with placeholders for what belongs to one machine."""
    is_confirmed: bool

    @classmethod
    def of(
        cls, driver: Driver, layout: Layout, timeline: Sequence[Event], *, is_confirmed: bool
    ) -> Finding:
        version = driver.sandbox.inventory.version
        broken = next(event for event in timeline if event.violations)
        files = standalone.configuration(driver.sandbox)
        return cls(symptom_of(broken, version), version, layout, timeline, files, is_confirmed)

    @property
    def violations(self) -> list[Violation]:
        each = (violation for event in self.timeline for violation in event.violations)
        return list({str(violation): violation for violation in each}.values())

    @property
    def label(self) -> str:
        kind = "like a known defect" if self.symptom.defect else "new"
        return kind if self.is_confirmed else f"unconfirmed, {kind}"


def play(driver: Driver, operations: Iterable[Operation]) -> list[Event]:
    """Performs operations up to the first that breaks a rule."""
    events = []
    for event in filter(None, map(driver.perform, operations)):
        events.append(event)
        if event.violations:
            break
    return events


def is_clean(driver: Driver) -> bool:
    """Ends all jobs, and tells whether the sandbox is fit for another scenario."""
    with contextlib.suppress(AtfError):
        driver.sandbox.keeper.check()
        return driver.is_idle()
    return False


def work_out(
    sighting: Finding, before: Sequence[Operation], has_time: Callable[[], bool]
) -> Finding:
    """The finding at its smallest; or the sighting itself, if it does not repeat.

    `before` is what its sandbox went through earlier, which may have left the cause behind.
    """
    operations = [event.operation for event in sighting.timeline]
    holds = (hold for violation in sighting.violations for hold in violation.holds)
    suspects = [hold.holder.partition(".")[0] for hold in holds]
    for history in [operations, *([[*before, *operations]] if before else [])]:
        whole = Scenario(sighting.layout, history)
        # A sandbox that is used again is quicker, but may flatter a scenario. Fresh ones cannot.
        for reuses in (True, False):
            with contextlib.closing(Trials(sighting.symptom, has_time, reuses=reuses)) as trials:
                smallest = shrink(whole, trials, suspects) if trials(whole) else None
            if finding := confirm(smallest or whole, sighting.symptom):
                return finding
            if not smallest:
                break
    return sighting


def confirm(scenario: Scenario, symptom: Symptom) -> Finding | None:
    """Runs a scenario on a fresh sandbox. None unless it shows that symptom."""
    with contextlib.suppress(AtfError), driving_layout(scenario.layout) as driver:
        events = play(driver, scenario.operations)
        if _shows(driver, events, symptom):
            events += _witnesses(driver, events[-1])
            return Finding.of(driver, scenario.layout, events, is_confirmed=True)
    return None


class Trials:
    """Runs the shrinker's candidates, on one sandbox for as long as the layout stays the same."""

    def __init__(self, symptom: Symptom, has_time: Callable[[], bool], *, reuses: bool) -> None:
        self._symptom, self._has_time, self._reuses = symptom, has_time, reuses
        self._cleanup = contextlib.ExitStack()
        self._current: tuple[Layout, Driver] | None = None

    def __call__(self, scenario: Scenario) -> Scenario | None:
        if not self._has_time():
            return None
        try:
            driver = self._idle_driver(scenario.layout)
            events = play(driver, scenario.operations)
        except AtfError:
            self.close()
            return None
        performed = Scenario(scenario.layout, [event.operation for event in events])
        return performed if _shows(driver, events, self._symptom) else None

    def close(self) -> None:
        self._current = None
        self._cleanup.close()

    def _idle_driver(self, layout: Layout) -> Driver:
        current = self._current
        if not (self._reuses and current and current[0] == layout and is_clean(current[1])):
            self.close()
            current = self._current = layout, self._cleanup.enter_context(driving_layout(layout))
        return current[1]


def _shows(driver: Driver, events: Sequence[Event], symptom: Symptom) -> bool:
    if not (events and events[-1].violations):
        return False
    return symptom_of(events[-1], driver.sandbox.inventory.version) == symptom


def _witnesses(driver: Driver, event: Event) -> list[Event]:
    """A task in each job that was given too much, since what users notice is what tasks see."""
    holds = (hold for violation in event.violations for hold in violation.holds)
    names = {hold.holder for hold in holds if hold.allocation.devices and not hold.views}
    events: list[Event | None] = []
    with contextlib.suppress(AtfError):
        for name in sorted(names & set(driver.jobs))[-2:]:
            nodes = str(len(driver.jobs[name].holds))
            request = Request({"nodes": nodes, "ntasks": nodes, "overlap": ""})
            events.append(driver.perform(Operation(Verb.START_STEP, f"{name}.0", request)))
    return [each for each in events if each and each.told]
