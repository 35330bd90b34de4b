"""`atf compare`."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from atf.report import stored, words
from atf.report.compare import Change, Group, compare
from atf.report.model import COULD_NOT_CHECK_STATUS, Report
from atf.slurm import hostlist

_REPORT = click.Path(readable=False, path_type=Path)
_HEADINGS = {
    Group.CLUSTER: ("Changes to the cluster", None),
    Group.FIXED: ("Fixed", "green"),
    Group.OTHER: ("Other changes", None),
    Group.STILL_WRONG: ("Still wrong", "yellow"),
    Group.LOST: ("No longer checked", "red"),
    Group.REGRESSION: ("Regressions", "red"),
    Group.PROBLEM: ("The new run is not complete", "red"),
}


@click.command()
@click.argument("old", type=_REPORT)
@click.argument("new", type=_REPORT)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-q", "--quiet", is_flag=True, help="Print nothing if nothing has changed.")
@click.option("--allow-missing", is_flag=True, help="If there is no OLD yet, all faults are new.")
@click.option("--detailed-status", is_flag=True, help="Exit with 3 if there is no regression.")
def command(
    old: Path, new: Path, as_json: bool, quiet: bool, allow_missing: bool, detailed_status: bool
) -> None:
    """Show what changed between two reports.

    Each is a folder that --atf-report wrote, or its report.json. Exits with 1 on a regression, on
    what is no longer checked or if the new run is not complete, and with 2 if a report cannot
    be read.
    """
    is_first = allow_missing and not (old.is_file() or (old / stored.FILE_NAME).exists())
    before, after = None if is_first else stored.load(old), stored.load(new)
    changes = compare(before, after)
    groups = {change.group for change in changes}
    status = int(bool(groups & {Group.REGRESSION, Group.LOST, Group.PROBLEM}))
    if status and detailed_status and Group.REGRESSION not in groups:
        status = COULD_NOT_CHECK_STATUS
    if groups - {Group.STILL_WRONG} or not quiet:
        (_print_json if as_json else _print_text)(before, after, changes, bool(status))
    raise SystemExit(status)


def _print_json(old: Report | None, new: Report, changes: list[Change], alarm: bool) -> None:
    data = {
        "format": "slurm-atf comparison",
        "format_version": 1,
        "alarm": alarm,
        "old": old and {"started": old.started, "verdict": old.verdict.value},
        "new": {"started": new.started, "verdict": new.verdict.value},
        "changes": stored.to_data(changes),
    }
    click.echo(json.dumps(data, indent=1))


def _print_text(old: Report | None, new: Report, changes: list[Change], alarm: bool) -> None:
    for age, report in (("old", old), ("new", new)):
        if report:
            click.echo(f"{age}: {words.cluster(report)}, {report.started}")
            click.echo(f"     {report.verdict.value}: {words.totals(report.checks) or 'no checks'}")
    for group, (title, colour) in _HEADINGS.items():
        if entries := list(_entries([change for change in changes if change.group is group])):
            click.secho(f"\n{title}:", fg=colour, bold=True)
            click.echo(textwrap.indent("\n".join(entries), "  "))
    counts = Counter(change.group for change in changes)
    bad = (change for change in changes if change.group is Group.REGRESSION)
    gpus = len({(change.node, gpu) for change in bad for gpu in change.gpus})
    summary = [
        words.count(counts[Group.REGRESSION], "regression")
        + f" ({words.count(gpus, 'GPU')} lost)" * bool(gpus),
        *(f"{counts[each]} {each.value}" for each in (Group.LOST, Group.FIXED, Group.STILL_WRONG)),
        *["the new run is not complete"] * bool(counts[Group.PROBLEM]),
    ]
    click.secho(f"\n{', '.join(summary)}", fg="red" if alarm else None, bold=True)


def _entries(changes: Sequence[Change]) -> Iterator[str]:
    """Nodes to which the same has happened share an entry."""
    alike: dict[tuple[object, ...], list[Change]] = {}
    for each in changes:
        key = (each.check, each.setting, each.old, each.new, each.why, *each.gpus)
        alike.setdefault(key, []).append(each)
    for first, *rest in alike.values():
        nodes = {each.node: each.gpus for each in (first, *rest) if each.node}
        subject = first.check or first.setting or words.gpus(nodes) or hostlist.compress([*nodes])
        line = f"{subject}: {first.old} -> {first.new}" if subject else ""
        yield "\n  ".join(filter(None, (line, first.why)))
