"""`atf why`: why a job waits, or ended badly."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import click

from atf.cluster import attached
from atf.cluster.survey import nodes_in
from atf.conf.conffile import printable
from atf.errors import BadInput, CouldNotCheck
from atf.slurm import past, queries, usage
from atf.slurm.commands import Slurm
from atf.slurm.records import FINAL_STATES, JobRecord
from atf.waits import ended, limits, pending
from atf.waits.cause import Cause, CauseKind

_MOST_CAUSES = 8
_MOST_HOLDERS = 5

Config = Mapping[str, str]


@click.command("why")
@click.argument("job")
def command(job: str) -> None:
    """Say why a job waits and who holds what it needs, or why it ended badly.

    Only reads. Exits with 0 if it can tell or nothing is amiss, with 1 if it cannot tell, and
    with 2 if it cannot ask.
    """
    if not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", job):
        raise BadInput(f"{job!r} is not a job's id, such as 1234 or 1234_5")
    slurm = attached.connect()
    config = queries.config(slurm)
    # Of an array, an element that waits says most, and then one that failed.
    records = sorted(queries.jobs(slurm, job), key=lambda each: _interest(each.state))
    record = records[0] if records else None
    if record and record.state == "PENDING":
        heading = f"Job {record.label} waits. Slurm's reason is {record.reason}."
        causes = _of_wait(slurm, record, config)
        if record.fields.get("Restarts", "0") != "0":
            causes += _of_last_run(slurm, record, config)
    elif record and record.state not in (*FINAL_STATES, "COMPLETING"):
        heading, causes = f"Job {job} does not wait: it is {record.state}.", []
    else:
        run = _run_of(slurm, job, record, config)
        heading = f"Job {run.id} {'ended as' if run.state in FINAL_STATES else 'is'} {run.state}."
        causes = _of_end(slurm, run, config) if run.state in FINAL_STATES else []
    for line in (heading, *_lines(causes)):
        click.echo(printable(line))
    if causes and (
        hidden := {"jobs", "usage", "users"} & {*config.get("privatedata", "").split(",")}
    ):
        click.echo(f"PrivateData={','.join(sorted(hidden))} may hide some of this from you.")
    raise SystemExit(any(cause.kind is CauseKind.UNKNOWN for cause in causes))


def _interest(state: str) -> tuple[bool, ...]:
    return state != "PENDING", state not in FINAL_STATES - {"COMPLETED"}, state == "COMPLETED"


def _of_wait(slurm: Slurm, job: JobRecord, config: Config) -> list[Cause]:
    known = queries.partitions(slurm)
    partitions = {name: known[name] for name in job.fields["Partition"].split(",") if name in known}
    nodes = nodes_in(partitions, queries.nodes(slurm), slurm, config)
    has_topology = config.get("topologyplugin", "").endswith(("tree", "block"))
    scene = pending.Scene(
        queries.jobs(slurm),
        next(iter(partitions.values()), {}),
        queries.topology(slurm) if has_topology else (),
    )
    causes = pending.explain(job, list(nodes.values()), queries.reservations(slurm), scene)
    running = [each for each in scene.jobs if each.state in pending.RUNNING_STATES]
    exact = list(_of_limits(slurm, job, running, known, config))
    if job.fields.get("Licenses", "(null)") != "(null)":
        exact += limits.of_licences(job, usage.licences(slurm), running)
    if not exact or causes[0].kind is CauseKind.HELD:
        return causes + exact
    # What is left of these is vaguer than the limit, or wrongly blames the queue.
    is_named = limits.REASON.match(job.reason) or job.reason == "Licenses"
    return exact + [it for it in causes if not (is_named or it.has_room)]


def _of_limits(
    slurm: Slurm,
    job: JobRecord,
    running: list[JobRecord],
    partitions: Mapping[str, Config],
    config: Config,
) -> Iterator[Cause]:
    enforced = config.get("accountingstorageenforce", "").split(",")
    if "limits" not in enforced:
        return
    qos = {name: fields.get("QoS", "N/A") for name, fields in partitions.items()}
    partition = job.fields["Partition"].partition(",")[0]
    names = dict.fromkeys([qos.get(partition, "N/A"), job.fields["QOS"]])
    names.pop("N/A", None)
    found = usage.of_job(slurm, job.fields["UserId"], job.fields["Account"], list(names), partition)
    for limit in limits.reached(job, found, is_safe="safe" in enforced):
        is_of_account = not (limit.owner.qos or limit.owner.user)
        below = usage.accounts_below(slurm, limit.owner.account) if is_of_account else ()
        yield limits.cause(job, limit, running, below, qos)


def _recorded(slurm: Slurm, job: str, config: Config) -> list[past.Run]:
    return past.runs(slurm, job) if _has_database(config) else []


def _has_database(config: Config) -> bool:
    return "slurmdbd" in config.get("accountingstoragetype", "")


def _run_of(slurm: Slurm, job: str, record: JobRecord | None, config: Config) -> past.Run:
    if record:
        run = past.Run.of(record)
        with contextlib.suppress(CouldNotCheck):  # the controller's record says nearly as much
            for same in _recorded(slurm, record.id, config):
                if (same.id, same.start) == (run.id, run.start) or not run.nodes:
                    state = same.state if run.state == "COMPLETING" else run.state
                    run = replace(
                        run, state=state, cancelled_by=same.cancelled_by, steps=same.steps
                    )
        return run
    latest = {run.id: run for run in _recorded(slurm, job, config)}
    if not latest:
        raise BadInput(f"Slurm knows no job {job}, or no longer, or PrivateData hides it from you")
    return min(latest.values(), key=lambda run: _interest(run.state))


def _of_end(slurm: Slurm, run: past.Run, config: Config) -> list[Cause]:
    events = list(ended.events_of(queries.nodes(slurm, run.nodes).values()))
    if run.nodes and run.state != "COMPLETED" and _has_database(config):
        with contextlib.suppress(CouldNotCheck):  # PrivateData=events
            events += past.node_events(slurm, run)
    return ended.explain(run, events, queries.jobs(slurm) if run.state == "PREEMPTED" else ())


def _of_last_run(slurm: Slurm, job: JobRecord, config: Config) -> list[Cause]:
    """Of a job that was requeued."""
    runs = []
    with contextlib.suppress(CouldNotCheck):
        runs = [run for run in _recorded(slurm, job.id, config) if run.nodes]
    if not runs:  # the requeue is the job's last submission, and only the nodes tell of its cause
        names = job.requested_nodes or list(queries.nodes(slurm))
        start, end = job.fields.get("LastSchedEval", ""), job.fields["SubmitTime"]
        state = "PREEMPTED" if job.fields.get("PreemptTime", "None") != "None" else "REQUEUED"
        runs = [replace(past.Run.of(job), state=state, nodes=names, start=min(start, end), end=end)]
    return [
        replace(cause, text=f"in its last run, {cause.text}")
        for cause in _of_end(slurm, runs[-1], config)
        if cause.kind is not CauseKind.UNKNOWN
    ]


def _lines(causes: list[Cause]) -> Iterator[str]:
    for cause in causes[:_MOST_CAUSES]:
        yield f"  {cause}"
        yield from (f"    {holder}" for holder in cause.holders[:_MOST_HOLDERS])
        if more := cause.holders[_MOST_HOLDERS:]:
            yield f"    and {len(more)} more"
    if rest := causes[_MOST_CAUSES:]:
        yield f"  and {sum(len(cause.nodes) for cause in rest)} more nodes that lack something"
