"""`atf compare`."""

from __future__ import annotations

import json
from pathlib import Path

import click
import msgspec

from atf.report import listing, stored
from atf.report.compare import Change, compare
from atf.report.model import Report

_REPORT = click.Path(readable=False, path_type=Path)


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
    is_first = allow_missing and not (old / stored.FILE_NAME if old.is_dir() else old).exists()
    before, after = None if is_first else stored.load(old), stored.load(new)
    changes = compare(before, after)
    status = listing.status(changes)
    if quiet and not listing.has_news(changes):
        return
    if as_json:
        _print_json(before, after, changes, bool(status))
    else:
        listing.show(before, after, changes)
    raise SystemExit(status if detailed_status else min(status, 1))


def _print_json(old: Report | None, new: Report, changes: list[Change], alarm: bool) -> None:
    data = {
        "format": "slurm-atf comparison",
        "format_version": 1,
        "alarm": alarm,
        "old": old and {"started": old.started, "verdict": old.verdict.value},
        "new": {"started": new.started, "verdict": new.verdict.value},
        "changes": msgspec.to_builtins(changes),
    }
    click.echo(json.dumps(data, indent=1))
