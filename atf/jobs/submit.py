"""Turns requests into sbatch, srun and salloc commands whose body is a gate."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from atf.errors import BadInput, CouldNotCheck
from atf.jobs.gate import Gate
from atf.jobs.holder import SHOW_AND_HOLD, explain
from atf.jobs.job import Job
from atf.rules.request import Request

if TYPE_CHECKING:
    from atf.jobs.roster import Roster

_OURS = ("job-name", "comment", "chdir", "output", "wrap", "array")
_MEGABYTES_PER_CPU = 256


def batch(roster: Roster, request: Request, inside: Job | None) -> Job:
    job = _new_job(roster, "sbatch", request)
    script = f"exec {shlex.join(job._gate.argv)}"
    job._identify(_sbatch([job], _arguments(roster, job), script, inside))
    return job


def interactive(roster: Roster, command: str, request: Request) -> Job:
    job = _new_job(roster, command, request)
    gate = job._gate
    repeat = [command, *_public(roster, job), "sh", "-c", SHOW_AND_HOLD]
    job._noted = roster.history.note(repeat, background=True)
    argv = [command, *_arguments(roster, job), *gate.argv]
    job._launcher = roster.slurm.spawn(argv, log=gate.log, cwd=gate.folder)
    return job


def array(roster: Roster, count: int, request: Request) -> list[Job]:
    if count < 1:
        raise BadInput(f"an array has 1 job or more, not {count}")
    jobs = [_new_job(roster, "sbatch", request) for _ in range(count)]
    cases = (f"{index}) exec {shlex.join(job._gate.argv)} ;;" for index, job in enumerate(jobs))
    script = "\n".join(["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"])
    indices = [f"--array=0-{count - 1}"]
    array_id = _sbatch(jobs, indices + _arguments(roster, jobs[0]), script, extra=indices)
    for index, job in enumerate(jobs):
        job._identify(f"{array_id}_{index}")
    return jobs


def heterogeneous(roster: Roster, requests: Sequence[Request]) -> list[Job]:
    jobs = [_new_job(roster, "sbatch", requests[0])]
    jobs += [_new_job(roster, "sbatch", request, jobs[0]._gate) for request in requests[1:]]
    arguments = [word for job in jobs for word in (":", *_arguments(roster, job))][1:]
    others = [word for job in jobs[1:] for word in (":", *_public(roster, job))]
    leader = _sbatch(jobs, arguments, f"exec {shlex.join(jobs[0]._gate.argv)}", extra=others)
    for index, job in enumerate(jobs):
        job._component = index
        job._identify(f"{leader}+{index}")
    return jobs


def _new_job(roster: Roster, command: str, request: Request, gate: Gate | None = None) -> Job:
    if taken := [name for name in _OURS if request.has(name)]:
        raise BadInput(f"atf sets --{taken[0]} itself")
    gate = gate or Gate(roster.provider.workspace, is_script=command != "srun")
    job = Job(roster, command, request.with_defaults(_memory(roster, request)), gate)
    roster.jobs.append(job)
    return job


def _memory(roster: Roster, request: Request) -> dict[str, str]:
    """A small amount, since many sites give a job that names none the whole node's."""
    named = request.options.get("nodelist", "").split(",")
    nodes = [roster.nodes[name] for name in named if name in roster.nodes]
    amounts = [n.memory // n.cpus for n in nodes or roster.nodes.values() if n.tracks_memory]
    if not amounts or request.has("mem", "mem-per-cpu", "mem-per-gpu"):
        return {}
    return {"mem-per-cpu": str(max(1, min(_MEGABYTES_PER_CPU, *amounts)))}


def _public(roster: Roster, job: Job) -> list[str]:
    """The options that someone needs to submit the job again."""
    return job._request.with_defaults(roster.provider.site.options()).argv


def _arguments(roster: Roster, job: Job) -> list[str]:
    gate = job._gate
    options = {**roster.provider.job_options(), "job-name": gate.name, "chdir": str(gate.folder)}
    if job.command == "sbatch":
        options["output"] = gate.log.name
        if not job._request.has("requeue"):
            options["no-requeue"] = ""
    return job._request.with_defaults(options).argv


def _sbatch(
    jobs: list[Job],
    arguments: list[str],
    body: str,
    inside: Job | None = None,
    extra: Sequence[str] = (),
) -> str:
    first = jobs[0]
    roster, script = first._roster, first._gate.folder / "script"
    script.write_text(f"#!/bin/sh\n{body}\n")
    repeat = ["sbatch", *_public(roster, first), *extra, "--wrap", SHOW_AND_HOLD]
    first._noted = roster.history.note(
        repeat, comment=f"in job {inside.started().id}" if inside else ""
    )
    argv = ["sbatch", "--parsable", *arguments, str(script)]
    if inside:
        result = inside.tasks[0].spawn(argv, scrub=True).wait()
    else:
        result = roster.slurm.run(argv, cwd=script.parent)
    if not result.ok:
        for job in jobs:
            job._is_over = True
        raise explain(str(first), result.stderr)
    # A site's submit filter may print lines of its own. After the id may come `;cluster`.
    ids = (line.partition(";")[0] for line in reversed(result.stdout.split("\n")))
    job_id = next(filter(str.isdecimal, ids), None)
    if job_id is None:
        raise CouldNotCheck(f"sbatch printed no job id: {result.stdout!r}")
    return job_id
