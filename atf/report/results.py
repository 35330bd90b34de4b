"""Gathers the checks of a run, from this process or from xdist's workers, and what befell it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pytest

from atf.plugin.run import Run
from atf.report import stored, words
from atf.report.model import Card, Check, Gpu, Mark, Outcome, Shape

# Of a test's set-up, body and clean-up, the one that is last here decides.
_GRAVITY = (
    Outcome.NOT_RUN,
    Outcome.NOT_APPLICABLE,
    Outcome.RIGHT,
    Outcome.KNOWN_DEFECT,
    Outcome.COULD_NOT_CHECK,
    Outcome.WRONG,
)


@dataclass
class Seen:
    """What one test found out beside its outcome, on its way from a worker."""

    warnings: list[str]
    remarks: list[str]
    gpus: dict[str, list[Gpu]] = field(default_factory=dict)
    cards: dict[str, list[Card]] = field(default_factory=dict)


def _not_collected(report: pytest.CollectReport) -> str:
    last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
    return f"{report.nodeid or 'tests'} could not be collected: {last_line}"


def _mark(gpus: list[Gpu], news: list[Gpu]) -> None:
    gravity = list(Mark).index
    for new in news:
        for gpu in gpus[new.index : new.index + 1]:
            if gravity(new.mark) > gravity(gpu.mark):
                gpu.mark, gpu.jobs = new.mark, []
            if new.mark is gpu.mark:
                gpu.jobs += new.jobs


def _merged(cards: list[Card]) -> list[Card]:
    """Each card once, in Slurm's order."""
    by_uuid = {card.uuid: card for card in sorted(cards, key=lambda card: card.gpu is not None)}
    return sorted(by_uuid.values(), key=lambda card: (card.gpu is None, card.gpu or 0, card.uuid))


class Results:
    def __init__(self, run: Run, plan: list[Any]) -> None:
        self.checks: dict[str, Check] = {}
        self.unaccepted_defects: set[str] = set()
        self._run = run
        self._ids: dict[str, str] = {}
        self._shapes: dict[str, Shape] = {}
        self._seen: list[tuple[str | None, Seen]] = []
        self._other_failures: dict[str, None] = {}
        self._expect(plan)
        for report in run.reports:
            self._take(report)

    def _take(self, report: pytest.TestReport) -> None:
        self._expect(getattr(report, "atf_plan", []))
        if data := getattr(report, "atf_shape", None):
            self._add_shape(stored.from_data(Shape, data))
        if data := getattr(report, "atf_check", None):
            self._add(check := stored.from_data(Check, data))
            self.unaccepted_defects.update(getattr(report, "atf_unaccepted", ()))
            if seen := getattr(report, "atf_seen", None):
                self._seen.append((check.shape, stored.from_data(Seen, seen)))
        elif report.failed and report.nodeid in self._ids:  # xdist's word of a crash
            planned = self.checks[self._ids[report.nodeid]]
            lost = Outcome.COULD_NOT_CHECK
            self._add(Check(planned.id, planned.promise, lost, message=report.longreprtext))
        elif report.failed:
            self._other_failures[report.nodeid] = None

    def shapes(self) -> list[Shape]:
        """In the order of the checks, whichever worker was first."""
        order = {check.shape: None for check in self.checks.values()} | dict.fromkeys(self._shapes)
        shapes = [self._shapes[each] for each in order if each and each in self._shapes]
        nodes = {(shape.id, node.name): node for shape in shapes for node in shape.nodes}
        for shape_id, seen in self._seen:
            for name in {*seen.gpus, *seen.cards}:
                if node := nodes.get((shape_id or "", name)):
                    _mark(node.gpus, seen.gpus.get(name, []))
                    node.cards = _merged([*node.cards, *seen.cards.get(name, [])])
        return shapes

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for _, seen in self._seen for text in seen.warnings))

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys(text for _, seen in self._seen for text in seen.remarks))

    def problems(self, session: pytest.Session) -> list[str]:
        problems = list(dict.fromkeys(map(_not_collected, self._run.collection_errors)))
        problems += ["a parallel worker ended before its time"] * self._run.lost_a_worker
        outcomes = {check.outcome for check in self.checks.values()}
        stop = session.shouldfail or session.shouldstop or self._run.interruption
        if self._run.interruption == "":
            problems.append("it was interrupted")
        elif Outcome.NOT_RUN in outcomes or (stop and not outcomes):
            problems.append(f"it stopped early{f': {stop}' if stop else ''}")
        if self._other_failures:
            others, names = len(self._other_failures), ", ".join([*self._other_failures][:3])
            problems.append(f"{words.count(others, 'other test')} failed: {names}")
        explained = problems or outcomes & {Outcome.WRONG, Outcome.COULD_NOT_CHECK}
        status = int(session.exitstatus)
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not explained:
            problems.append(f"pytest ended with status {status}; its output says why")
        return problems

    def _expect(self, plan: list[Any]) -> None:
        for nodeid, data in plan:
            self._ids[nodeid] = data["id"]
            self._add(stored.from_data(Check, data))

    def _add(self, check: Check) -> None:
        known = self.checks.get(check.id)
        if known is None or _GRAVITY.index(check.outcome) > _GRAVITY.index(known.outcome):
            self.checks[check.id] = check

    def _add_shape(self, shape: Shape) -> None:
        unusable = {node.name: node.unusable for node in shape.nodes}
        for node in self._shapes.setdefault(shape.id, shape).nodes:
            node.unusable = node.unusable or unusable.get(node.name)
