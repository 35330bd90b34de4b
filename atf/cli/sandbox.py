"""`atf sandbox`: a shell or a command against a fresh, private Slurm."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from atf.cluster.shape import MAX_NODES, NodeShape, Shape
from atf.errors import AtfError
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox
from atf.sandbox.twin import require_accepted, twin_of
from atf.slurm import queries


@click.command("sandbox", context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option(
    "--nodes", type=click.IntRange(1, MAX_NODES), default=NodeShape.count, help="How many."
)
@click.option("--gres", default=NodeShape.gres, help="Each node's GRES, with stand-in GPUs.")
@click.option("--cpus", type=click.IntRange(1, 4096), default=NodeShape.cpus, help="Per node.")
@click.option("--sockets", type=click.IntRange(1), default=NodeShape.sockets, help="Per node.")
@click.option("--threads", type=click.IntRange(1), default=NodeShape.threads, help="Per core.")
@click.option(
    "--gres-conf",
    metavar="LINE",
    multiple=True,
    help="A line of gres.conf (repeatable). Files under {dev}/ are stand-in devices.",
)
@click.option(
    "--set", "settings", metavar="KEY=VALUE", multiple=True, help="For slurm.conf (repeatable)."
)
@click.option(
    "--like",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Build a twin of the site whose slurm.conf and gres.conf are in this folder.",
)
@click.option(
    "--slurm",
    "release",
    metavar="RELEASE",
    help="A release such as 26.05, fetched if need be, or the folder of a build.",
)
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
def command(like: Path | None, release: str | None, argv: tuple[str, ...], **options: Any) -> None:
    """Run a command, or a shell, against a fresh private Slurm.

    The sandbox and all of its jobs end when the command does. The exit status is the command's.
    """
    if release:
        programs.choose(release)
    shape = _twin(like, options) if like else _shape(**options)
    with Sandbox(shape) as sandbox:
        if like:
            require_accepted(sandbox.slurm)
        for node in sandbox.inventory.nodes.values():
            if node.record.trouble:
                click.echo(f"atf: {node.record.trouble}", err=True)
        if not argv:
            click.echo(
                f"Slurm {sandbox.inventory.version} with {len(sandbox.inventory.nodes)} nodes, "
                f"in {sandbox.path}. Try `sinfo`; `exit` ends it.",
                err=True,
            )
        status = _run(argv or (os.environ.get("SHELL") or "/bin/sh",), sandbox.environment)
        # An srun that the command left in the background ends only if it hears of its job's end.
        with contextlib.suppress(AtfError):
            if left := [job.id for job in queries.queue(sandbox.slurm)]:
                sandbox.slurm.run(["scancel", "--quiet", *left], timeout=2)
    sys.exit(status)


def _shape(nodes: int, gres_conf: tuple[str, ...], settings: tuple[str, ...], **node: Any) -> Shape:
    for setting in settings:
        if "=" not in setting:
            raise click.UsageError(f"--set takes KEY=VALUE, not {setting!r}")
    pairs = dict(setting.split("=", 1) for setting in settings)
    return Shape((NodeShape(count=nodes, gres_conf=gres_conf or None, **node),), pairs)


def _twin(folder: Path, others: Collection[str]) -> Shape:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in others and (
            context.get_parameter_source(option.name or "") is not ParameterSource.DEFAULT
        ):
            raise click.UsageError(f"--like takes all from the site's files: drop {option.opts[0]}")
    shape, left_out = twin_of(folder)
    for line in left_out:
        click.echo(f"atf: left out of the twin: {line}", err=True)
    return shape


def _run(argv: tuple[str, ...], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(argv, env=environment)
    except OSError as error:
        click.echo(f"atf: cannot run {argv[0]}: {error.strerror}", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def pass_on(number: int, _: object) -> None:
        # A terminal sends Ctrl-C to the command as well, and srun takes a second one as "abort".
        if number != signal.SIGINT or not _is_in_the_foreground():
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, pass_on)
    status = process.wait()
    return status if status >= 0 else 128 - status


def _is_in_the_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
