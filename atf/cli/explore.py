"""`atf explore`: search sandboxes for scheduling faults that no test was written for."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from atf.errors import AtfError, BadInput, CouldNotCheck

if TYPE_CHECKING:
    from atf.explore.findings import Finding
    from atf.explore.layout import Given
    from atf.explore.search import Search, Tally

_SECONDS_BETWEEN_LINES = 10


@click.command("explore")
@click.option("--seed", type=click.IntRange(0), help="The same seed gives the same scenarios.")
@click.option(
    "--seconds", type=click.IntRange(1), default=60, show_default=True, help="How long to search."
)
@click.option("--gres", metavar="SPEC", help="Fix the nodes' GRES, as in gpu:a:2,mps:200.")
@click.option(
    "--like",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Search a twin of the site whose slurm.conf and gres.conf are in this folder.",
)
@click.option(
    "--against",
    metavar="PREFIX",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Run each scenario on the Slurm installed here too, and report where the two differ.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="atf-findings",
    show_default=True,
    help="Where each finding gets a folder.",
)
def command(
    seed: int | None,
    seconds: int,
    gres: str | None,
    like: Path | None,
    against: Path | None,
    out: Path,
) -> None:
    """Search private Slurms for orders of events that break a rule.

    No attached cluster is ever touched. Exits with 0 if nothing is found, 1 if something is, and
    2 if the search could not run.
    """
    if gres is not None and like:
        raise click.UsageError("--like takes the nodes from the site's files: drop --gres")
    try:
        tally = _explore(
            secrets.randbelow(10**6) if seed is None else seed, seconds, gres, like, against, out
        )
    except AtfError:
        raise
    except Exception as error:  # Python's own status for it, 1, would read as a finding
        traceback.print_exc()
        raise CouldNotCheck(f"the search broke down: {error!r}") from error
    sys.exit(_conclude(tally))


def _explore(
    seed: int, seconds: int, gres: str | None, like: Path | None, against: Path | None, out: Path
) -> Tally:
    from atf.explore import bugreport, generate
    from atf.explore.driver import driving
    from atf.explore.layout import Generated
    from atf.explore.search import Search
    from atf.sandbox import programs

    gres = None if gres is None else generate.checked_gres(gres)
    twin = _twin(like) if like else None
    _require_writable(out)
    # What keeps any sandbox from running is best said once, and at once.
    with driving((twin or Generated(gres or "gpu:1")).shape()):
        version = programs.provide().version
    other = programs.at(against).version if against else version
    what = f"Comparing Slurm {version} with {other}" if against else f"Searching Slurm {version}"
    click.echo(f"{what} for {seconds} s, with --seed {seed}.")

    with _progress() as (say, show):

        def report(finding: Finding) -> None:
            say(f"\n{finding.symptom.name} ({finding.label}), on nodes {finding.layout}")
            say(bugreport.timeline(finding))
            if defect := finding.symptom.defect:
                say(f"    {defect.description} {defect.way_out}")
            say(f"    Repeat it with {bugreport.write(finding, out) / 'repeat.sh'}")

        search = Search(report, lambda tally: show(_status(tally)))
        with _stopping_on_signals(search):
            rounds = generate.rounds(seed, min(version, other), gres, twin, against)
            return search.run(rounds, seconds)


def _twin(folder: Path) -> Given:
    from atf.explore.layout import Given
    from atf.sandbox.twin import twin_of

    shape, left_out = twin_of(folder)
    for line in left_out:
        click.echo(f"atf: left out of the twin: {line}", err=True)
    return Given(shape)


def _require_writable(out: Path) -> None:
    nearest = next(
        path for path in (out.absolute(), *out.absolute().parents) if os.path.lexists(path)
    )
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise BadInput(f"cannot write findings in {nearest}: name another folder with --out")


@contextlib.contextmanager
def _progress() -> Iterator[tuple[Callable[[str], None], Callable[[str], None]]]:
    """How to print a line that stays, and how to show the state of the search."""
    if sys.stdout.isatty():
        from rich.live import Live
        from rich.text import Text

        with Live(transient=True) as live:
            yield (
                lambda text: live.console.print(Text(text), soft_wrap=True),
                lambda text: live.update(Text(text)),
            )
        return
    shown = time.monotonic()

    def show(text: str) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            click.echo(text, err=True)

    yield click.echo, show


@contextlib.contextmanager
def _stopping_on_signals(search: Search) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: search.stop()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _status(tally: Tally) -> str:
    operations = tally.operations.total()
    rate = operations / max(tally.seconds, 0.1)
    return (
        f"{tally.seconds:.0f} s: {_counted(tally.scenarios, 'scenario')}, "
        f"{_counted(operations, 'operation')} ({rate:.0f} a second), "
        f"{_counted(len(tally.findings), 'finding')}"
    )


def _conclude(tally: Tally) -> int:
    click.echo(f"\n{_status(tally)}")
    for symptom, finding in tally.findings.items():
        seen = _counted(tally.sightings[symptom], "time")
        click.echo(f"  {symptom.name} ({finding.label}), seen {seen}")
    if tally.troubles:
        lost = _counted(len(tally.troubles), "scenario")
        click.echo(f"{lost} could not be run to the end. The first, {tally.troubles[0]}")
    if tally.findings:
        return 1
    # Finding nothing means little if little could be looked at.
    if tally.scenarios <= 10 * len(tally.troubles):
        raise CouldNotCheck("too few scenarios ran to their end to say that nothing was found")
    return 0


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
