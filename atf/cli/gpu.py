"""`atf gpu`: hold, watch and account for real devices."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from atf.errors import BadInput, CouldNotCheck
from atf.gpu import driver, nvml
from atf.gpu.borrow import borrow
from atf.gpu.errors import DeviceFailed
from atf.gpu.hold import Plan, hold
from atf.gpu.ledger import DEFAULT_FOLDER, Ledger
from atf.gpu.ledger.claims import LARGEST_PID, host_name, parse_gpus, same_host, this_host
from atf.gpu.ledger.controllers import SSH_SECONDS
from atf.gpu.sizes import GIB, MIB, parse_size
from atf.gpu.stop import Stop

_PULSE_MATRIX = 1024


class _Number(click.FloatRange):
    """click's range lets NaN and infinity through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a number", param, ctx)
        return number


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DeviceFailed as error:
            raise click.ClickException(str(error)) from error  # a verdict: exit 1, not 2


def _seconds(name: str, default: float | None, text: str, least: float = 0) -> Callable[[Any], Any]:
    return click.option(name, type=_Number(least), default=default, metavar="SECONDS", help=text)


_duration = _seconds("--duration", None, "Stop after this long.  [default: at Ctrl-C or SIGTERM]")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, an object a line.")
_folder = click.option(
    "--ledger",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help=f"The ledger's folder.  [default: $ATF_GPU_LEDGER, or {DEFAULT_FOLDER}]",
)
_ssh_timeout = _seconds("--ssh-timeout", SSH_SECONDS, "How long a controller has to answer.", 0.01)
_controller = click.option(
    "--controller", metavar="HOST", help="Where the owning process runs.  [default: this host]"
)
_pid = click.option(
    "--pid",
    type=click.IntRange(1, LARGEST_PID),
    metavar="PID",
    help="The owning process.  [default: the one that runs this command]",
)


@click.group(cls=_Group, context_settings={"show_default": True})
def command() -> None:
    """Hold, watch and account for real GPUs."""


@command.command("hold")
@click.option("--gpus", metavar="LIST", help="0,1 or cuda:0,cuda:1 or UUIDs.  [default: all free]")
@click.option("--fraction", type=_Number(0, 1), default=Plan.fraction, help="Of memory to hold.")
@click.option("--reserve", default="2GiB", metavar="SIZE", help="Hold this much less (bare: GiB).")
@click.option("--fill", is_flag=True, help="Instead hold all free memory, in chunks of 100 MiB.")
@click.option("--margin", default="110MiB", metavar="SIZE", help="What --fill leaves (bare: MiB).")
@click.option(
    "--matrix-size",
    type=click.IntRange(1, 2**16),
    default=Plan.matrix_size,
    help=f"Rounded up to a multiple of 128; {_PULSE_MATRIX} by default with --pulse.",
)
@_seconds("--compute", Plan.compute, "Compute for this long,", 0.01)
@_seconds("--sleep", Plan.sleep, "then sleep for this long, in turns.")
@click.option("--pulse", is_flag=True, help="Instead run one multiplication every 0.1 s.")
@_duration
@_seconds("--interval", Plan.interval, "Between status lines.", 0.01)
@_json
@_folder
def hold_command(
    gpus: str | None, duration: float | None, as_json: bool, folder: Path | None, **options: Any
) -> None:
    """Hold GPUs' memory and keep them computing, verifying every result.

    Exits with 1 on a wrong result or a failed device, and with 2 if it cannot start.
    """
    plan = _plan(options)
    with Stop(duration) as stop:
        devices = driver.visible_devices()
        if gpus is not None:
            devices = driver.select(devices, gpus)
        with borrow([device.uuid for device in devices], Ledger(folder)) as taken:
            free = [device for device in devices if device.uuid not in taken]
            if taken and (gpus is not None or not free):
                raise CouldNotCheck("; ".join(taken.values()))
            for reason in taken.values():
                _warn(f"{reason}; leaving it alone")
            with closing(hold(free, plan, stop)) as statuses:
                for status in statuses:
                    click.echo(json.dumps(asdict(status)) if as_json else status)


def _plan(options: dict[str, Any]) -> Plan:
    source = click.get_current_context().get_parameter_source
    given = {name for name in options if source(name) is not ParameterSource.DEFAULT}
    for flag, replaced in (("fill", {"fraction", "reserve"}), ("pulse", {"compute", "sleep"})):
        if options[flag] and given & replaced:
            raise BadInput(f"--{flag} cannot be combined with --{min(given & replaced)}")
    if "margin" in given and not options["fill"]:
        raise BadInput("--margin goes with --fill; without it, use --reserve")
    if options["pulse"] and "matrix_size" not in given:
        options["matrix_size"] = _PULSE_MATRIX
    options["reserve"] = parse_size(options["reserve"], GIB)
    options["margin"] = parse_size(options["margin"], MIB)
    return Plan(**options)


@command.command("watch")
@_seconds("--interval", 1.0, "Between samples.", 0.01)
@click.option("--window", type=click.IntRange(1, 10**6), default=30, help="Samples in the mean.")
@click.option(
    "--keep-above",
    type=_Number(0, 100),
    metavar="PERCENT",
    help="Load an unused GPU whose mean falls below this, until other work appears.",
)
@_duration
@_json
@_folder
def watch_command(
    duration: float | None, as_json: bool, folder: Path | None, **options: Any
) -> None:
    """Show each GPU's utilisation, memory and processes, with their user and Slurm job."""
    # Imported here to keep psutil and rich out of the time that `hold` takes to start.
    from atf.gpu.table import show
    from atf.gpu.watch import watch

    with (
        Stop(duration) as stop,
        closing(watch(nvml.cards(), Ledger(folder), stop, **options)) as rounds,
    ):
        if not as_json:
            show(rounds)
            return
        for samples in rounds:
            click.echo("\n".join(json.dumps(sample.to_json()) for sample in samples))


@command.group("ledger")
def ledger_command() -> None:
    """Record who has claimed which GPU, where Slurm does not arbitrate.

    CLAIMS are written host:1:2,other; no number means GPU 0.
    """


@ledger_command.command()
@click.argument("claims", nargs=-1, required=True)
@_controller
@_pid
@_ssh_timeout
@_folder
def add(
    claims: Sequence[str],
    controller: str | None,
    pid: int | None,
    ssh_timeout: float,
    folder: Path | None,
) -> None:
    """Claim GPUs (host:1:2,other) for as long as a process lives."""
    gpus, owner = parse_gpus(",".join(claims)), _owner(controller, pid)
    ledger = Ledger(folder, timeout=ssh_timeout)
    ledger.add(gpus, *owner)
    rivals = [
        claim
        for claim in ledger.recorded()
        if any(map(claim.gpu.is_same, gpus)) and not claim.belongs_to(*owner)
    ]
    dead = ledger.prune(rivals)
    for claim in rivals:
        if claim not in dead:
            _warn(f"{claim.gpu} is also claimed by {claim.holder}")


@ledger_command.command()
@click.argument("claims", nargs=-1)
@_controller
@_pid
@_folder
def remove(
    claims: Sequence[str], controller: str | None, pid: int | None, folder: Path | None
) -> None:
    """Give up a process's claims: those named, or else all."""
    gpus = parse_gpus(",".join(claims)) if claims else None
    controller, pid = _owner(controller, pid)
    removed = Ledger(folder).remove(gpus, controller, pid)
    for gpu in gpus or ():
        if not any(gpu.is_same(claim.gpu) for claim in removed):
            _warn(f"you have no claim on {gpu} for process {pid} on {controller}")


@ledger_command.command()
@_seconds("--max-age", 0, "Reuse your last report if it is no older than this.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@_ssh_timeout
@_folder
def query(max_age: float, as_json: bool, ssh_timeout: float, folder: Path | None) -> None:
    """Print `host gpu` for every GPU that any user has claimed."""
    report = Ledger(folder, timeout=ssh_timeout).query(max_age)
    if as_json:
        click.echo(json.dumps(report))
        return
    for host, gpu in dict.fromkeys((claim["host"], claim["gpu"]) for claim in report["claims"]):
        click.echo(f"{host} {gpu}")


def _owner(controller: str | None, pid: int | None) -> tuple[str, int]:
    host = this_host() if controller is None else host_name(controller)
    if pid is None and not (same_host(host, this_host()) and os.getppid()):
        raise BadInput(f"give the --pid of the process on {host} that the claims belong to")
    return host, pid or os.getppid()


def _warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
