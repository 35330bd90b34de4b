"""The search: rounds are dealt to workers, each of which drives a sandbox of its own.

Workers are threads, since they mostly wait for Slurm's programs.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from atf.errors import CouldNotCheck
from atf.explore.contrast import driving_layout
from atf.explore.driver import Driver
from atf.explore.events import Event
from atf.explore.findings import Finding, is_clean, work_out
from atf.explore.generate import Round
from atf.explore.moves import Move, Player
from atf.explore.operations import Operation, Verb
from atf.explore.symptoms import Symptom

_WORKERS_PER_CORE = 8
_MOST_WORKERS = 16
_ATTEMPTS_TO_CONFIRM = 3
_SHRINKING_GRACE = 20
_HOPELESS_AFTER = 10


@dataclass
class Tally:
    seconds: float = 0.0
    layouts: int = 0
    scenarios: int = 0
    operations: Counter[Verb] = field(default_factory=Counter)
    """Those of the search itself. What shrinking and confirming take is not counted."""
    sightings: Counter[Symptom] = field(default_factory=Counter)
    findings: dict[Symptom, Finding] = field(default_factory=dict)
    troubles: list[str] = field(default_factory=list)
    """Why scenarios could not be run to their end. They prove nothing either way."""


class Search:
    """`on_finding` and `on_progress` are called by one thread at a time."""

    def __init__(
        self,
        on_finding: Callable[[Finding], None] = lambda finding: None,
        on_progress: Callable[[Tally], None] = lambda tally: None,
    ) -> None:
        self.tally = Tally()
        self._on_finding, self._on_progress = on_finding, on_progress
        self._lock = threading.Lock()
        self._attempts: Counter[Symptom] = Counter()
        self._in_work: set[Symptom] = set()
        self._search_until = self._shrink_until = 0.0

    def run(self, rounds: Iterable[Round], seconds: float, workers: int | None = None) -> Tally:
        """Until the rounds or the seconds are used up. What is being shrunk gets a little more."""
        workers = workers or min(_WORKERS_PER_CORE * len(os.sched_getaffinity(0)), _MOST_WORKERS)
        begun, remaining = time.monotonic(), iter(rounds)
        self._search_until = begun + seconds
        self._shrink_until = self._search_until + _SHRINKING_GRACE
        running: set[Future[None]] = set()
        with ThreadPoolExecutor(workers) as pool:
            try:
                while True:
                    while len(running) < workers and self._goes_on():
                        if not (round_ := next(remaining, None)):
                            break
                        running.add(pool.submit(self._play_round, round_))
                    if not running:
                        return self.tally
                    done, running = wait(running, 0.25, FIRST_COMPLETED)
                    for future in done:
                        future.result()
                    with self._lock:
                        self.tally.seconds = time.monotonic() - begun
                        self._on_progress(self.tally)
            finally:
                self.stop()

    def stop(self) -> None:
        """Ends the search soon. A violation that was seen is still confirmed and reported."""
        self._search_until = self._shrink_until = 0.0

    def _goes_on(self) -> bool:
        is_hopeless = len(self.tally.troubles) >= _HOPELESS_AFTER and not self.tally.scenarios
        return time.monotonic() < self._search_until and not is_hopeless

    def _play_round(self, round_: Round) -> None:
        sequences = list(round_.sequences)
        with self._lock:
            self.tally.layouts += 1
        while sequences and self._goes_on():
            try:
                with driving_layout(round_.layout) as driver:
                    self._play_on(driver, round_, sequences)
            except CouldNotCheck as error:
                with self._lock:
                    self.tally.troubles.append(f"on {round_.layout}: {error}")
                return

    def _play_on(
        self, driver: Driver, round_: Round, sequences: list[Sequence[Move | Operation]]
    ) -> None:
        """Takes from `sequences` for as long as this sandbox can be trusted."""
        player = Player(driver)
        before: list[Operation] = []
        while sequences and self._goes_on():
            events = list(self._events(driver, player, sequences.pop(0)))
            with self._lock:
                self.tally.scenarios += bool(events)
            if not (events and events[-1].violations):
                before += [event.operation for event in events]
                continue
            sighting = Finding.of(driver, round_.layout, events, is_confirmed=False)
            self._follow_up(sighting, before)
            if not (sighting.symptom.defect and is_clean(driver)):
                return

    def _events(
        self, driver: Driver, player: Player, moves: Sequence[Move | Operation]
    ) -> Iterator[Event]:
        for move in (*moves, None):
            if not self._goes_on():
                return
            event = driver.perform(player.operation(move) if move else Operation(Verb.CANCEL_ALL))
            if event:
                with self._lock:
                    self.tally.operations[event.operation.verb] += event.count
                yield event
                if event.violations:
                    return

    def _follow_up(self, sighting: Finding, before: Sequence[Operation]) -> None:
        symptom = sighting.symptom
        with self._lock:
            self.tally.sightings[symptom] += 1
            known = self.tally.findings.get(symptom)
            is_settled = known and known.is_confirmed
            if (
                is_settled
                or symptom in self._in_work
                or self._attempts[symptom] >= _ATTEMPTS_TO_CONFIRM
            ):
                return
            self._in_work.add(symptom)
            self._attempts[symptom] += 1
        finding = work_out(sighting, before, lambda: time.monotonic() < self._shrink_until)
        with self._lock:
            self._in_work.remove(symptom)
            if finding.is_confirmed or not known:
                self.tally.findings[symptom] = finding
                self._on_finding(finding)
