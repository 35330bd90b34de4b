"""Gathers the checks of a run, from this process or from xdist's workers, and what befell it."""

from __future__ import annotations

import msgspec
import pytest
from msgspec import Struct, field

from atf.plugin.run import Run
from atf.report.model import Card, Check, Gpu, Health, Mark, Node, Outcome, Shape

# Of a test's set-up, body and clean-up, the one that is last here decides.
_GRAVITY = (
    Outcome.NOT_RUN,
    Outcome.NOT_APPLICABLE,
    Outcome.RIGHT,
    Outcome.KNOWN_DEFECT,
    Outcome.COULD_NOT_CHECK,
    Outcome.WRONG,
)
_RANK = {mark: rank for rank, mark in enumerate(Mark)}


class Seen(Struct):
    """What one test found out, on its way from a worker. The dictionaries are by node."""

    check: Check
    unaccepted_defects: list[str]
    stops_run: bool = False
    lost_controller: bool = False
    shape: Shape | None = None
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    gpus: dict[str, list[Gpu]] = field(default_factory=dict)
    cards: dict[str, list[Card]] = field(default_factory=dict)
    health: dict[str, Health] = field(default_factory=dict)
    out: dict[str, tuple[str, bool]] = field(default_factory=dict)
    node_faults: dict[str, str] = field(default_factory=dict)


class Results:
    def __init__(self, run: Run, plan: str) -> None:
        self.checks: dict[str, Check] = {}
        self.unaccepted_defects: set[str] = set()
        self.warnings: dict[str, None] = {}
        self.remarks: dict[str, None] = {}
        self.out: dict[str, tuple[str, bool]] = {}
        self.node_faults: dict[str, str] = {}
        self.stopped_by: Check | None = None
        self.lost_controller = False
        self.other_failures: dict[str, None] = {}
        self.doctor_says: list[tuple[str, str]] = []
        """Lines and their colours, once `findings` has asked."""
        self._was_interrupted = run.interruption == ""
        self._ids: dict[str, str] = {}
        self._shapes: dict[str, Shape] = {}
        self._nodes: dict[tuple[str | None, str], Node] = {}
        self._expect(plan)
        for report in run.reports:
            self._take(report)

    @property
    def may_ask_controller(self) -> bool:
        """Whoever pressed Ctrl-C wants no more questions put, and one that is away answers none."""
        return not (self._was_interrupted or (self.lost_controller and self.stopped_by))

    def shapes(self) -> list[Shape]:
        """In the order of the checks, whichever worker was first."""
        order = {check.shape: None for check in self.checks.values()} | dict.fromkeys(self._shapes)
        return [self._shapes[each] for each in order if each and each in self._shapes]

    def _take(self, report: pytest.TestReport) -> None:
        self._expect(getattr(report, "atf_plan", "[]"))
        if text := vars(report).pop("atf_seen", None):
            self._add_seen(msgspec.json.decode(text, type=Seen))
        elif report.failed and report.nodeid in self._ids:  # xdist's word of a crash
            planned = self.checks[self._ids[report.nodeid]]
            lost = Outcome.COULD_NOT_CHECK
            self._add(Check(planned.id, planned.promise, lost, message=report.longreprtext))
        elif report.failed:
            self.other_failures[report.nodeid] = None

    def _expect(self, plan: str) -> None:
        for nodeid, check in msgspec.json.decode(plan, type=list[tuple[str, Check]]):
            self._ids[nodeid] = check.id
            self._add(check)

    def _add(self, check: Check) -> None:
        known = self.checks.get(check.id)
        if known is None or _GRAVITY.index(check.outcome) > _GRAVITY.index(known.outcome):
            self.checks[check.id] = check

    def _add_seen(self, seen: Seen) -> None:
        self._add(seen.check)
        self.unaccepted_defects.update(seen.unaccepted_defects)
        self.warnings |= dict.fromkeys(seen.warnings)
        self.remarks |= dict.fromkeys(seen.remarks)
        self.out |= seen.out
        self.node_faults |= seen.node_faults
        self.stopped_by = self.stopped_by or (seen.check if seen.stops_run else None)
        self.lost_controller |= seen.lost_controller
        if (shape := seen.shape) and self._shapes.setdefault(shape.id, shape) is shape:
            self._nodes |= {(shape.id, node.name): node for node in shape.nodes}
        for name in {*seen.gpus, *seen.cards, *seen.health}:
            if node := self._nodes.get((seen.check.shape, name)):
                _mark(node.gpus, seen.gpus.get(name, []))
                node.cards = _merged([*node.cards, *seen.cards.get(name, [])])
                node.health = seen.health.get(name, node.health)


def _mark(gpus: list[Gpu], news: list[Gpu]) -> None:
    for new in news:
        for gpu in gpus[new.index : new.index + 1]:
            if _RANK[new.mark] > _RANK[gpu.mark]:
                gpu.mark, gpu.jobs, gpu.why = new.mark, [], new.why
            if new.mark is gpu.mark:
                gpu.jobs += new.jobs


def _merged(cards: list[Card]) -> list[Card]:
    """Each card once, in Slurm's order."""
    by_uuid = {card.uuid: card for card in sorted(cards, key=lambda card: card.gpu is not None)}
    return sorted(by_uuid.values(), key=lambda card: (card.gpu is None, card.gpu or 0, card.uuid))
