"""`atf doctor`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from atf.cluster import attached
from atf.defects.acceptance import Acceptance
from atf.doctor import diagnose, text
from atf.doctor.finding import Diagnosis
from atf.errors import AtfError, BadInput
from atf.sandbox import programs
from atf.slurm import releases
from atf.slurm.version import Version


def _version(context: click.Context, option: click.Parameter, value: str | None) -> Version | None:
    try:
        return None if value is None else releases.named(value)
    except BadInput as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.option(
    "--conf",
    type=click.Path(readable=False, path_type=Path),
    metavar="DIR",
    help="Read slurm.conf and the files beside it in DIR, and ask no cluster.",
)
@click.option(
    "--slurm-version",
    callback=_version,
    metavar="VERSION",
    help="Check for this Slurm, as before an upgrade. The default is the present one.",
)
@click.option(
    "--slurm-prefix",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Have the daemons of the Slurm in DIR read the files. The default is the present one.",
)
@click.option("--defects", is_flag=True, help="Describe each known defect that users can meet.")
@click.option(
    "--accept-defect",
    "accepted",
    multiple=True,
    metavar="ID",
    help="Known defects that are no finding: ids, all or none.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(
    conf: Path | None,
    slurm_version: Version | None,
    slurm_prefix: Path | None,
    defects: bool,
    accepted: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find what is wrong with a cluster's GPU configuration.

    Submits no job and changes nothing. Exits with 0 if the configuration is healthy, 1 if errors
    were found, and 2 if it could not be checked.
    """
    acceptance = Acceptance(accepted)
    used = programs.at(slurm_prefix) if slurm_prefix else diagnose.at_hand()
    if slurm_prefix and used:
        slurm_version = slurm_version or used.version
        if slurm_version[:2] != used.version[:2]:
            raise click.UsageError(
                f"{slurm_prefix} holds Slurm {used.version}, not {slurm_version}"
            )
    if conf:
        diagnosis = diagnose.of_files(conf, slurm_version, used)
    else:
        diagnosis = _of_cluster(slurm_version, used)
    diagnosis = diagnosis.accepting(acceptance)
    if as_json:
        click.echo(json.dumps(diagnosis.as_json(), indent=2))
    else:
        for line, colour in text.report(diagnosis, with_defects=defects):
            click.secho(line, fg=colour or None)
    raise SystemExit(diagnosis.exit_code)


def _of_cluster(version: Version | None, used: programs.Programs | None) -> Diagnosis:
    try:
        slurm = attached.connect()
    except AtfError as error:
        advice = f"{error}. To check files without a cluster, use --conf DIR"
        return Diagnosis("the cluster", version, unchecked=(advice,))
    return diagnose.of_cluster(slurm, version, used)
