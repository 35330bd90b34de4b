"""`atf compare`."""

from __future__ import annotations

import textwrap
from pathlib import Path

import click

from atf.report import stored, words
from atf.report.compare import compare

_REPORT = click.Path(readable=False, path_type=Path)


@click.command()
@click.argument("old", type=_REPORT)
@click.argument("new", type=_REPORT)
def command(old: Path, new: Path) -> None:
    """Show what changed between two reports.

    Each is a folder that --atf-report wrote, or its report.json. Exits with 1 on a regression, on
    a check that no longer runs or if the new run is not complete, and with 2 if a report cannot
    be read.
    """
    reports = {"old": stored.load(old), "new": stored.load(new)}
    for age, report in reports.items():
        click.echo(f"{age}: {words.cluster(report)}, {report.started}")
        click.echo(f"     {report.verdict.value}: {words.totals(report.checks) or 'no checks'}")
    changes = compare(*reports.values())
    for title, entries, colour in (
        ("Changes to the cluster", changes.cluster, None),
        ("Fixed", changes.fixed, "green"),
        ("Other changes", changes.others, None),
        ("Still wrong", changes.still_wrong, "yellow"),
        ("No longer checked", changes.lost, "red"),
        ("Regressions", changes.regressions, "red"),
        ("The new run is not complete", changes.problems, "red"),
    ):
        if entries:
            click.secho(f"\n{title}:", fg=colour, bold=True)
            click.echo(textwrap.indent("\n".join(entries), "  "))
    summary = [
        words.count(len(changes.regressions), "regression"),
        f"{len(changes.lost)} no longer checked",
        f"{len(changes.fixed)} fixed",
        f"{len(changes.still_wrong)} still wrong",
        *["the new run is not complete"] * bool(changes.problems),
    ]
    click.secho(f"\n{', '.join(summary)}", fg="red" if changes.are_bad else None, bold=True)
    raise SystemExit(int(changes.are_bad))
