"""When each GPU was last right. Every report carries that on, so the latest one is enough."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from atf.cluster.kind import ClusterKind
from atf.errors import BadInput
from atf.report import stored, words
from atf.report.model import Mark, Past, Report

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_age(text: str) -> datetime.timedelta:
    match = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([a-z]+)", text.lower())
    unit = _UNITS.get(match[2][0], "") if match else ""
    if not (match and unit.startswith(match[2])):
        raise BadInput(f"--atf-max-age takes a number and a unit, as in 7d or 36h, not {text!r}")
    return datetime.timedelta(**{unit: float(match[1])})


class Earlier:
    """The reports that --atf-earlier names."""

    def __init__(self) -> None:
        self.remarks: list[str] = []
        self._reports: list[Report] = []

    def read(self, paths: Iterable[Path]) -> None:
        """Each is a report or a folder of reports. On the first night there is none."""
        for path in paths:
            files = [path, path / stored.FILE_NAME, *path.glob(f"*/{stored.FILE_NAME}")]
            if not (files := [file for file in files if file.is_file()]):
                self.remarks.append(f"there is no earlier report in {path}")
            for file in files:
                report = stored.load(file)
                for moment in (report.started, *_moments(report.past)):
                    _time(moment, file)
                report.checks = []  # a year of them need not be held
                self._reports.append(report)

    def carried_on(self, report: Report) -> list[Past]:
        known: dict[tuple[str, int], Past] = {}
        for each in [*sorted(self._reports, key=lambda each: _time(each.started)), report]:
            if each.site and report.site and _name(each) != _name(report):
                continue
            for past in [*each.past, *_own(each)]:
                old = known.setdefault((past.node, past.gpu), replace(past))
                old.first_listed = min(old.first_listed, past.first_listed, key=_time)
                times = filter(None, (old.last_right, past.last_right))
                old.last_right, old.card = (
                    max(times, key=_time, default=None),
                    past.card or old.card,
                )
        return list(known.values())


def overdue(report: Report, limit: datetime.timedelta) -> list[str]:
    """A GPU that was never right counts from the first report that lists it."""
    nodes = report.site.nodes if report.site else []
    due = {(node.name, gpu.index) for node in nodes if not node.acknowledged for gpu in node.gpus}
    late: dict[str, list[int]] = {}
    for past in report.past:
        age = _time(report.started) - _time(past.last_right or past.first_listed)
        if (past.node, past.gpu) in due and age > limit:
            late.setdefault(past.node, []).append(past.gpu)
    return [
        f"{words.gpus(late)}: not seen right within --atf-max-age. If they are always busy, "
        "check them inside a reservation."
    ] * bool(late)


def _name(report: Report) -> tuple[ClusterKind | None, str]:
    return report.kind, report.shapes[0].cluster_name


def _own(report: Report) -> list[Past]:
    return [
        Past(
            node.name,
            gpu.index,
            report.started,
            report.started if gpu.mark is Mark.RIGHT else None,
            next((card for card in node.cards if card.gpu == gpu.index), None),
        )
        for node in (report.site.nodes if report.site else ())
        for gpu in node.gpus
    ]


def _moments(pasts: Iterable[Past]) -> set[str]:
    return {moment for each in pasts for moment in (each.first_listed, each.last_right) if moment}


@functools.cache
def _time(moment: str, file: Path | None = None) -> datetime.datetime:
    try:
        return datetime.datetime.strptime(moment, "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        raise BadInput(f"{file} is damaged: {moment[:40]!r} is not a time") from None
