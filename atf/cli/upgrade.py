"""`atf upgrade`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import click

from atf.conf.conffile import printable
from atf.conf.siteconf import SiteConf
from atf.defects.acceptance import Acceptance
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import programs
from atf.scripts import submit_filter
from atf.slurm import releases
from atf.upgrade import jobs, verdict
from atf.upgrade.rehearsal import Side, rehearse

_RELEASE = "a release such as 24.11, or the folder that it is installed in"


def _release(context: click.Context, option: click.Parameter, value: str) -> str:
    try:
        releases.named(value)
    except BadInput:
        if not (value and Path(value).is_dir()):
            raise click.BadParameter(f"{value!r} is not {_RELEASE}") from None
    return value


@click.command()
@click.option(
    "--conf",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder with slurm.conf and the files beside it.",
)
@click.option(
    "--from", "old", required=True, callback=_release, metavar="A", help=f"Now: {_RELEASE}."
)
@click.option("--to", "new", required=True, callback=_release, metavar="B", help="Next: likewise.")
@click.option(
    "--accept-defect",
    "accepted",
    multiple=True,
    metavar="ID",
    help="Known defects to live with, if both releases have them: ids or all.",
)
@click.option(
    "--jobs",
    "paths",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="Try these in place of common launchers' jobs: a script, a folder of scripts, or the "
    "output of `sacct -P -o JobID,SubmitLine`. Repeatable.",
)
@click.option(
    "--submit-filter",
    "runs_filter",
    is_flag=True,
    help="Run DIR/job_submit.lua in the twin, cut off from files and the network.",
)
def command(
    conf: Path,
    old: str,
    new: str,
    accepted: tuple[str, ...],
    paths: tuple[Path, ...],
    runs_filter: bool,
) -> None:
    """Rehearse an upgrade of Slurm on a twin of a site, without touching its cluster.

    A release that is not installed here is fetched from Debian, if that has it. Exits with 0 for a
    go, 1 for a no-go, and 2 if it could not be checked.
    """
    acceptance = Acceptance(accepted)
    own = jobs.read(paths) if paths else None
    if runs_filter:
        submit_filter.text_of(SiteConf.read(conf))  # a missing one is told before Slurm is fetched
    before, after = _side(old), _side(new)
    heading = f"Upgrade of the site in {conf} from Slurm {before.version} to {after.version}"
    click.echo(f"{printable(heading)}\n")
    raise SystemExit(
        _report(rehearse(conf, before, after, acceptance, own, runs_filter=runs_filter))
    )


def _side(release: str) -> Side:
    if not re.fullmatch(r"[0-9.]+", release):
        found = programs.at(release)
        return Side(found.version, found)
    version = releases.named(release)
    try:
        found = programs.of_release(releases.series(version))
    except CouldNotCheck as error:
        return Side(version, lack=str(error))
    return Side(found.version, found)


def _report(coming: Iterable[verdict.Answer]) -> int:
    answers = []
    for answer in coming:
        answers.append(answer)
        for line, colour in answer.lines(len(answers)):
            click.secho(line, fg=colour or None)
    for line, colour in verdict.conclusion(answers):
        click.secho(line, fg=colour or None)
    return verdict.exit_code(answers)
