"""When each GPU was last right. Every report carries that on, so the latest one is enough."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from atf.cluster.kind import ClusterKind
from atf.errors import BadInput
from atf.report import stored, words
from atf.report.model import Fault, Mark, Past, Report

UNRESOLVED = "not right since"
"""The key of the fault of a GPU that was wrong, and could not be checked again."""

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_CLOCKS_DIFFER = datetime.timedelta(minutes=10)

_Name = tuple[ClusterKind | None, str] | None
_Known = dict[tuple[str, int], Past]


def parse_age(text: str) -> datetime.timedelta:
    match = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([a-z]+)", text.lower())
    unit = _UNITS.get(match[2][0], "") if match else ""
    if not (match and unit.startswith(match[2])):
        raise BadInput(f"--atf-max-age takes a number and a unit, as in 7d or 36h, not {text!r}")
    return datetime.timedelta(**{unit: float(match[1])})


class Earlier:
    """What the reports that --atf-earlier names know, for a run that begins `now`."""

    def __init__(self, now: str) -> None:
        self.missing: list[Path] = []
        self.ahead: list[str] = []
        """A sentence for each report that is dated after now."""
        self.has_read_any = False
        """Whether any of them lists a GPU of the cluster that `carry_on` was last given."""
        self._now = now
        self._known: dict[_Name, _Known] = {}
        self._latest: dict[_Name, str] = {}

    def read(self, paths: Iterable[Path]) -> None:
        """Each is a report or a folder of reports. On the first night there is none."""
        for path in paths:
            own = [path, path / stored.FILE_NAME, path / stored.SET_ASIDE_NAME]
            files = [f for f in (*own, *path.glob(f"*/{stored.FILE_NAME}")) if f.is_file()]
            self.missing += [path] * (not files)
            for file in files:
                self._take(stored.load(file), file)

    def carry_on(self, report: Report) -> None:
        """Gives the report its `past`. Once it has its cluster, nothing is kept here."""
        known: _Known = {}
        for name in list(self._known):
            if not report.site or name in (None, _name(report)):
                pasts = self._known.pop(name) if report.site else self._known[name]
                _merge(known, pasts.values(), is_later=name is not None)
        self.has_read_any = bool(known)
        _merge(known, _own(report), is_later=True)
        # A node in service has the GPUs that it shows. One that is out may hide some.
        counts = (
            {n.name: len(n.gpus) for n in report.site.nodes if not n.unusable}
            if report.site
            else {}
        )
        report.past = [each for each in known.values() if each.gpu < counts.get(each.node, 1 << 30)]

    def _take(self, report: Report, file: Path) -> None:
        pasts = report.past or list(_own(report))
        times = ((each.first_listed, each.last_right, each.last_wrong) for each in pasts)
        moments = {report.started, *(moment for each in times for moment in each if moment)}
        latest = max(moments, key=lambda moment: _time(moment, file))
        if _time(latest) > _time(self._now) + _CLOCKS_DIFFER:
            self.ahead.append(f"{file} has the time {latest}, which is later than now")
        if _time(latest) > _time(self._now):  # or no GPU would grow old until then
            for each in pasts:
                each.first_listed = min(each.first_listed, self._now, key=_time)
                each.last_right = each.last_right and min(each.last_right, self._now, key=_time)
                each.last_wrong = each.last_wrong and min(each.last_wrong, self._now, key=_time)
        name = _name(report)
        self._latest[name] = max(self._latest.get(name, latest), latest, key=_time)
        _merge(self._known.setdefault(name, {}), pasts, is_later=self._latest[name] == latest)


def unresolved(report: Report) -> list[Fault]:
    """A GPU that was wrong is not mended by being busy."""
    unseen = (Mark.BUSY, Mark.ASLEEP, Mark.OUT_OF_REACH, Mark.NOT_SAMPLED)
    nodes = report.site.nodes if report.site and report.visited_every_node else []
    were_wrong = {(each.node, each.gpu) for each in report.past if each.last_wrong}
    places = {
        node.name: gpus
        for node in nodes
        if (
            gpus := [
                g.index
                for g in node.gpus
                if g.mark in unseen and (node.name, g.index) in were_wrong
            ]
        )
    }
    what = f"{words.gpus(places)} was wrong when it was last checked, and could not be had now"
    cure = "Once it is mended and free, the next run clears this."
    return [Fault(UNRESOLVED, [], what, cure)] * bool(places)


def overdue(report: Report, limit: datetime.timedelta) -> list[str]:
    """A GPU that was never right counts from the first report that lists it."""
    late = _places(report, lambda since: _time(report.started) - _time(since) > limit)
    return [
        f"{late}: not seen right within --atf-max-age. Check busy ones inside a reservation, wake "
        "sleeping ones with --atf-nodes, and list nodes that stay out under [out] in site.toml."
    ] * bool(late)


def not_right(report: Report) -> str:
    return _places(report, lambda _: True)


def last_right(report: Report) -> list[str]:
    """Of the GPUs that are not right in this run and that earlier runs knew, the oldest first."""
    nodes = {node.name for node in report.site.nodes} if report.site else set()
    by_age: dict[str, dict[str, list[int]]] = {}
    for past in sorted(report.past, key=lambda past: past.last_right or ""):
        if past.node in nodes and report.started not in (past.last_right, past.first_listed):
            when = _age(past.last_right, report.started)
            by_age.setdefault(when, {}).setdefault(past.node, []).append(past.gpu)
    return [f"{words.gpus(places)}: {when}" for when, places in by_age.items()]


def _places(report: Report, is_too_old: Callable[[str], bool]) -> str:
    nodes = [node for node in (report.site.nodes if report.site else ()) if not node.acknowledged]
    due = {(n.name, gpu.index) for n in nodes for gpu in n.gpus if gpu.mark is not Mark.RIGHT}
    late: dict[str, list[int]] = {}
    for past in report.past:
        if (past.node, past.gpu) in due and is_too_old(past.last_right or past.first_listed):
            late.setdefault(past.node, []).append(past.gpu)
    return words.gpus(late)


def _age(moment: str | None, now: str) -> str:
    if moment is None:
        return "never"
    minutes = max(0, int((_time(now) - _time(moment)).total_seconds() // 60))
    if minutes >= 48 * 60:
        return f"{minutes // (24 * 60)} days ago"
    return (
        f"{minutes // 60} hours ago" if minutes >= 120 else f"{words.count(minutes, 'minute')} ago"
    )


def _name(report: Report) -> _Name:
    return (report.kind, report.site.cluster_name) if report.site else None


def _own(report: Report) -> Iterator[Past]:
    bad = (Mark.WRONG, Mark.IN_DOUBT) if report.visited_every_node else (Mark.WRONG,)
    for node in report.site.nodes if report.site else ():
        cards = {card.gpu: card for card in node.cards}
        for gpu in node.gpus:
            right = report.started if gpu.mark is Mark.RIGHT else None
            wrong = report.started if gpu.mark in bad else None
            yield Past(node.name, gpu.index, report.started, right, cards.get(gpu.index), wrong)


def _merge(known: _Known, pasts: Iterable[Past], *, is_later: bool) -> None:
    for new in pasts:
        old = known.setdefault((new.node, new.gpu), new)
        if old is new:
            continue
        first, second = (old, new) if is_later else (new, old)
        is_mended = second.last_right and _time(second.last_right) >= _time(
            first.last_wrong or second.last_right
        )
        old.last_wrong = second.last_wrong or (None if is_mended else first.last_wrong)
        old.card = second.card or first.card
        old.first_listed = min(old.first_listed, new.first_listed, key=_time)
        times = filter(None, (old.last_right, new.last_right))
        old.last_right = max(times, key=_time, default=None)


@functools.cache
def _time(moment: str, file: Path | None = None) -> datetime.datetime:
    try:
        return datetime.datetime.strptime(moment, "%Y-%m-%dT%H:%M:%S%z")
    except ValueError:
        raise BadInput(f"{file} is damaged: {moment[:40]!r} is not a time") from None
