"""`atf upgrade`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click

from atf.conf.conffile import printable
from atf.defects.acceptance import Acceptance
from atf.doctor.diagnose import at_hand
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import programs
from atf.slurm import releases
from atf.upgrade import images, verdict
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
def command(conf: Path, old: Side, new: Side, accepted: tuple[str, ...]) -> None:
    """Rehearse an upgrade of Slurm on a twin of a site, without touching its cluster.

    A release that is not installed here is taken from atf's Docker image of it. Exits with 0 for a
    go, 1 for a no-go, and 2 if it could not be checked.
    """
    acceptance = Acceptance(accepted)
    with tempfile.TemporaryDirectory(prefix="atf-upgrade-") as scratch:
        (new, image), (old, old_image) = _image(new), _image(old, is_apart=not new.programs)
        unpacked = images.unpack(old_image, Path(scratch)) if old_image else None
        if image:
            prefix = unpacked or (old.programs.prefix if old.programs else None)
            arguments = [f"--from={prefix or old.version}", f"--to={releases.series(new.version)}"]
            arguments += [f"--accept-defect={each}" for each in accepted]
            conf = conf.resolve()
            shown = filter(None, (conf, prefix))
            raise SystemExit(images.run(image, shown, ["upgrade", f"--conf={conf}", *arguments]))
        raise SystemExit(_report(conf, _at(unpacked) if unpacked else old, new, acceptance))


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


def _report(conf: Path, old: Side, new: Side, accepted: Acceptance) -> int:
    click.echo(
        printable(f"Upgrade of the site in {conf} from Slurm {old.version} to {new.version}")
    )
    click.echo()
    answers = []
    for answer in rehearse(conf, old, new, accepted):
        answers.append(answer)
        for line, colour in answer.lines(len(answers)):
            click.secho(line, fg=colour or None)
    for line, colour in verdict.conclusion(answers):
        click.secho(line, fg=colour or None)
    return verdict.exit_code(answers)
