"""A comparison as people read it, and its exit status."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import click

from atf.report import causes, words
from atf.report.compare import Change, Group
from atf.report.model import COULD_NOT_CHECK_STATUS, Outcome, Report
from atf.report.text import plain
from atf.slurm import hostlist

_HEADINGS = {
    Group.REGRESSION: ("Regressions", "red"),
    Group.PROBLEM: ("The new run is not complete", "red"),
    Group.LOST: ("No longer checked", "red"),
    Group.STILL_WRONG: ("Still wrong", "yellow"),
    Group.FIXED: ("Fixed", "green"),
    Group.CLUSTER: ("Changes to the cluster", None),
    Group.OTHER: ("Other changes", None),
}


def status(changes: Sequence[Change]) -> int:
    groups = {change.group for change in changes}
    if Group.REGRESSION in groups:
        return 1
    return COULD_NOT_CHECK_STATUS if groups & {Group.LOST, Group.PROBLEM} else 0


def has_news(changes: Sequence[Change]) -> bool:
    return any(change.group is not Group.STILL_WRONG for change in changes)


def show(old: Report | None, new: Report, changes: Sequence[Change]) -> None:
    cures = {causes.told(fault): fault.cure for fault in new.faults}
    cures |= {check.id: causes.advice(check, new) for check in new.having(Outcome.WRONG)}
    for group, (title, colour) in _HEADINGS.items():
        these = [change for change in changes if change.group is group]
        if entries := list(
            _entries(these, cures if group is Group.REGRESSION else {}, old is None)
        ):
            click.secho(f"{title}:", fg=colour, bold=True)
            click.echo(textwrap.indent(plain("\n".join(entries)), "  ") + "\n")
    for age, report in (("old", old), ("new", new)):
        if report:
            click.echo(plain(f"{age}: {words.cluster(report)}, {report.started}"))
            click.echo(f"     {report.verdict.value}: {words.totals(report.checks) or 'no checks'}")
    if new.site:
        click.echo(f"     GPUs: {words.coverage(new.site)}")
    counts = Counter(change.group for change in changes)
    bad = (change for change in changes if change.group is Group.REGRESSION)
    gpus = len({(change.node, gpu) for change in bad for gpu in change.gpus})
    summary = [
        words.count(counts[Group.REGRESSION], "regression")
        + f" ({words.count(gpus, 'GPU')} lost)" * bool(gpus),
        *(f"{counts[each]} {each.value}" for each in (Group.LOST, Group.FIXED, Group.STILL_WRONG)),
        *["the new run is not complete"] * bool(counts[Group.PROBLEM]),
    ]
    click.secho(f"\n{', '.join(summary)}", fg="red" if status(changes) else None, bold=True)


def _entries(changes: Sequence[Change], cures: Mapping[str, str], is_first: bool) -> Iterator[str]:
    """Nodes to which the same has happened share an entry."""
    alike: dict[tuple[object, ...], list[Change]] = {}
    for each in changes:
        key = (each.check, each.setting, each.old, each.new, each.why, *each.gpus)
        alike.setdefault(key, []).append(each)
    for first, *rest in alike.values():
        nodes = {each.node: each.gpus for each in (first, *rest) if each.node}
        places = words.gpus(nodes) or hostlist.compress([*nodes])
        subject = first.check or ": ".join(filter(None, (places, first.setting)))
        states = first.new if is_first else f"{first.old} -> {first.new}"
        line = f"{subject}: {states}" if subject else ""
        cure = cures.get(first.check or first.why)
        why = "" if first.new == Outcome.COULD_NOT_CHECK.value else first.why  # it is told above
        yield "\n  ".join(filter(None, (line, why, cure and f"Next: {cure}")))
