"""`atf why`: why a job waits."""

from __future__ import annotations

import re
from collections.abc import Iterator

import click

from atf.cluster import attached
from atf.cluster.inventory import nodes_in
from atf.conf.conffile import printable
from atf.errors import BadInput
from atf.slurm import queries
from atf.slurm.commands import Slurm
from atf.slurm.records import JobRecord
from atf.waits import pending

_MOST_CAUSES = 8
_MOST_HOLDERS = 5


@click.command("why")
@click.argument("job")
def command(job: str) -> None:
    """Say why a job waits, and who holds what it needs.

    Only reads. Exits with 0 if it can tell or the job does not wait, with 1 if it cannot tell,
    and with 2 if it cannot ask.
    """
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise BadInput(f"{job!r} is not a job's id, such as 1234 or 1234_5")
    slurm = attached.connect()
    if not (records := queries.jobs(slurm, job)):
        raise BadInput(f"the controller knows no job {job}, or PrivateData hides it from you")
    record = next((each for each in records if each.state == "PENDING"), records[0])
    if record.state != "PENDING":
        click.echo(f"Job {job} does not wait: it is {record.state}.")
        return
    config = queries.config(slurm)
    causes = _causes(slurm, record, config)
    click.echo(printable(f"Job {record.label} waits. Slurm's reason is {record.reason}."))
    for line in _lines(causes):
        click.echo(printable(line))
    if "jobs" in config.get("privatedata", ""):
        click.echo("PrivateData may hide other users' jobs from you.")
    raise SystemExit(any(cause.kind is pending.CauseKind.UNKNOWN for cause in causes))


def _causes(slurm: Slurm, job: JobRecord, config: dict[str, str]) -> list[pending.Cause]:
    known = queries.partitions(slurm)
    partitions = {name: known[name] for name in job.fields["Partition"].split(",") if name in known}
    nodes = nodes_in(partitions, queries.nodes(slurm), slurm, config)
    states = ("RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")
    running = [each for each in queries.jobs(slurm) if each.state in states]
    return pending.explain(job, list(nodes.values()), queries.reservations(slurm), running)


def _lines(causes: list[pending.Cause]) -> Iterator[str]:
    for cause in causes[:_MOST_CAUSES]:
        yield f"  {cause}"
        yield from (f"    {holder}" for holder in cause.holders[:_MOST_HOLDERS])
        if more := cause.holders[_MOST_HOLDERS:]:
            yield f"    and {len(more)} more"
    if rest := causes[_MOST_CAUSES:]:
        yield f"  and {sum(len(cause.nodes) for cause in rest)} more nodes that lack something"
