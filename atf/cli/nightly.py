"""`atf nightly`."""

from __future__ import annotations

import contextlib
import datetime
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from atf.cli.test import TAKES_A_VALUE, pytest_command, value_of
from atf.errors import AtfError, BadInput, CouldNotCheck
from atf.plugin.options import OPTIONS, flag
from atf.report import listing, metrics, past, scope, stored, words
from atf.report.compare import Change, Group, compare
from atf.report.model import Outcome, Report
from atf.report.nights import Nights, Overlap
from atf.report.site_file import write_down
from atf.report.text import plain

_MAX_AGE = "7d"
_OWN = {"report": "reports", "earlier": "earlier reports"}
_LAST_WORDS = 4000


@click.command(
    "nightly", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@click.option("--accept", is_flag=True, help="Take the site as it now is.")
@click.argument("arguments", metavar="FOLDER", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, accept: bool, arguments: tuple[str, ...]) -> None:
    """Check the free GPUs from cron, and speak only of what is new.

    FOLDER gets the site's description, the reports and the metrics. Takes the options of
    `atf test`. Exits with 1 for a new fault, with 3 if something could not be checked, and with 2
    if the check could not run.
    """
    if "-h" in arguments:
        click.echo(context.get_help())
        return
    folder, options = _split(arguments)
    nights = Nights(folder)
    options = ["--atf-cluster=attach", "--atf-free-gpus", *options]
    if value_of("dry_run", options) is not None:
        has_site = value_of("expect", options) is None and nights.site_file.exists()
        options += [f"--atf-expect={nights.site_file}"] * has_site
        os.execv(sys.executable, pytest_command(options))
    given = value_of("metrics", options)
    prom = Path(given).expanduser() if given else nights.metrics_file
    try:
        with nights.locked() as lock:
            status = _night(nights, options, prom, lock, accept=accept)
    except Overlap:
        raise
    except (AtfError, OSError) as error:
        why = f"cannot write in {folder}: {error.strerror}" if isinstance(error, OSError) else error
        _leave_no_old_metrics(prom, options, str(why))
        raise CouldNotCheck(plain(str(why))) from None
    raise SystemExit(status)


def _split(arguments: Sequence[str]) -> tuple[Path, list[str]]:
    for at, (before, word) in enumerate(zip(("", *arguments), arguments, strict=False)):
        if not (word.startswith("-") or before in TAKES_A_VALUE):
            if word.strip():
                return Path(word).absolute(), [*arguments[:at], *arguments[at + 1 :]]
            break
    raise click.UsageError("Name a FOLDER for the reports, as in `atf nightly ~/atf`.")


def _night(nights: Nights, options: list[str], prom: Path, lock: int, *, accept: bool) -> int:
    _refuse_bad(options)
    options = [*options, f"--atf-metrics={prom}", f"--atf-accepted={nights.accepted_file}"]
    if value_of("max_age", options) is None:
        options.append(f"--atf-max-age={_MAX_AGE}")
    nights.prune()  # first, since that may be what makes room
    news = []
    if value_of("expect", options) is None:
        options.append(f"--atf-expect={nights.site_file}")
        if nights.accepted_file.exists() and not (accept or nights.site_file.exists()):
            raise BadInput(f"{nights.site_file} is gone. Put it back, or give --accept.")
        if accept or not nights.site_file.exists():
            news = write_down(nights.site_file, accept=accept)
    if accept:
        nights.accepted_file.unlink(missing_ok=True)
    for line in news:
        click.echo(plain(line))

    earlier, troubles = nights.readable()
    tonight = nights.new_folder()
    options += [f"--atf-earlier={each}" for each in earlier or [nights.last]]
    output = _run(pytest_command([*options, f"--atf-report={tonight}"]), lock)
    nights.keep_log(tonight, output)
    new = stored.load(tonight) if (tonight / stored.FILE_NAME).exists() else None
    if not (new and new.kind):
        said = output.strip()[-_LAST_WORDS:] or "it was killed"
        raise CouldNotCheck(f"the check came to no verdict:\n{said}")

    old = stored.load(earlier[0]) if earlier else None
    changes = compare(old, new, accept=accept)
    changes += [Change(Group.PROBLEM, why=trouble) for trouble in troubles]
    if listing.has_news(changes):
        listing.show(old, new, changes)
        click.echo(f"Report: {tonight}/report.html")
    is_whole = bool(new.site and new.site.limits is not None and not new.having(Outcome.NOT_RUN))
    if is_whole and new.site and not nights.accepted_file.exists():
        nights.accept(tonight)
        if not listing.has_news(changes):
            click.echo(f"GPUs: {words.coverage(new.site)}")
        click.echo("From now on, a change of CPUs, memory, partitions or limits is a fault.")
    nights.advance(tonight, is_whole=is_whole)
    return listing.status(changes)


def _refuse_bad(options: Sequence[str]) -> None:
    """Before the first night writes anything down."""
    for name, (takes, _) in OPTIONS.items():
        value = value_of(name, options) if takes and name != "note" else None
        if value is not None and not value.strip():
            raise BadInput(f"{flag(name)} needs a value. Is a shell variable unset?")
        if value and name in _OWN:
            raise BadInput(f"leave out {flag(name)}: the {_OWN[name]} are kept in FOLDER")
    if value_of("like", options) or value_of("cluster", options) == "sandbox":
        raise BadInput("atf nightly checks a cluster in service, not a sandbox or a twin")
    past.parse_age(value_of("max_age", options) or _MAX_AGE)


def _run(argv: Sequence[str], lock: int) -> str:
    """The output is kept in memory, so that a full disk cannot swallow the complaint about it."""
    # The check holds the lock too, in case this process is killed first.
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        encoding="utf-8",
        errors="replace",
    ) as check:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: check.terminate())
        return check.communicate()[0]


def _leave_no_old_metrics(file: Path, options: Sequence[str], why: str) -> None:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    labels = scope.of(lambda name: value_of(name, options))
    with contextlib.suppress(AtfError):
        metrics.write(Report("", now, problems=[why], scope=labels), file)
