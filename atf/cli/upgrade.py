"""`atf upgrade`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

import click

from atf.conf.conffile import printable
from atf.conf.siteconf import SiteConf
from atf.defects.acceptance import Acceptance
from atf.doctor.diagnose import at_hand
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import programs
from atf.sandbox.keeper import Keeper
from atf.scripts import submit_filter
from atf.slurm import releases
from atf.upgrade import images, jobs, verdict
from atf.upgrade.rehearsal import Side, rehearse

_RELEASE = "a release such as 24.11, or the folder that it is installed in"


def _side(context: click.Context, option: click.Parameter, value: str) -> Side:
    try:
        version = releases.named(value)
    except BadInput:
        if not (value and Path(value).is_dir()):
            raise click.BadParameter(f"{value!r} is not {_RELEASE}") from None
        return _at(Path(value))
    found = at_hand()
    return (
        Side(found.version, found) if found and found.version[:2] == version[:2] else Side(version)
    )


@click.command()
@click.option(
    "--conf",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder with slurm.conf and the files beside it.",
)
@click.option("--from", "old", required=True, callback=_side, metavar="A", help=f"Now: {_RELEASE}.")
@click.option("--to", "new", required=True, callback=_side, metavar="B", help="Next: likewise.")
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
    old: Side,
    new: Side,
    accepted: tuple[str, ...],
    paths: tuple[Path, ...],
    runs_filter: bool,
) -> None:
    """Rehearse an upgrade of Slurm on a twin of a site, without touching its cluster.

    A release that is not installed here is taken from atf's Docker image of it. Exits with 0 for a
    go, 1 for a no-go, and 2 if it could not be checked.
    """
    acceptance = Acceptance(accepted)
    own = jobs.read(paths) if paths else None
    if runs_filter:
        submit_filter.text_of(SiteConf.read(conf))  # a missing one is told before an image is built
    (new, image), (old, old_image) = _image(new), _image(old, is_apart=not new.programs)
    with contextlib.ExitStack() as cleanup:
        unpacked = images.unpack(old_image, _scratch(cleanup)) if old_image else None
        if image:
            prefix = unpacked or (old.programs.prefix if old.programs else None)
            arguments = [f"--from={prefix or old.version}", f"--to={releases.series(new.version)}"]
            arguments += [f"--accept-defect={each}" for each in accepted]
            arguments += [f"--jobs={each.resolve()}" for each in paths]
            arguments += ["--submit-filter"] * runs_filter
            read = (conf, prefix, *paths, *(own.files if own else ()))
            shown = dict.fromkeys(path.resolve() for path in read if path)
            arguments.insert(0, f"--conf={conf.resolve()}")
            raise SystemExit(images.run(image, shown, ["upgrade", *arguments]))
        old = _at(unpacked) if unpacked else old
        heading = f"Upgrade of the site in {conf} from Slurm {old.version} to {new.version}"
        click.echo(f"{printable(heading)}\n")
        raise SystemExit(
            _report(rehearse(conf, old, new, acceptance, own, runs_filter=runs_filter))
        )


def _scratch(cleanup: contextlib.ExitStack) -> Path:
    """A folder that goes when this process does, even if that is killed."""
    folder = Path(tempfile.mkdtemp(prefix="atf-upgrade-"))
    cleanup.callback(Keeper(folder).close)
    return folder


def _at(prefix: Path) -> Side:
    found = programs.at(prefix)
    return Side(found.version, found)


def _image(side: Side, *, is_apart: bool = False) -> tuple[Side, str | None]:
    """`is_apart` where it must run in a container, to which installed programs cannot be taken."""
    if side.programs and (side.programs.prefix or not is_apart):
        return side, None
    try:
        return side, images.provide(releases.series(side.version))
    except CouldNotCheck as error:
        return Side(side.version, side.programs, str(error)), None


def _report(coming: Iterable[verdict.Answer]) -> int:
    answers = []
    for answer in coming:
        answers.append(answer)
        for line, colour in answer.lines(len(answers)):
            click.secho(line, fg=colour or None)
    for line, colour in verdict.conclusion(answers):
        click.secho(line, fg=colour or None)
    return verdict.exit_code(answers)
