"""Turns requests into sbatch, srun and salloc commands whose body is a gate."""

from __future__ import annotations

import re
import shlex
import threading
from collections.abc import Callable, Sequence

from atf.cluster.polling import ticks
from atf.cluster.request import Request
from atf.errors import BadInput, CouldNotCheck
from atf.jobs.gate import Gate
from atf.jobs.group import JobGroup
from atf.jobs.job import Job
from atf.jobs.job_or_step import SHOW_AND_HOLD
from atf.jobs.state import Phase
from atf.slurm import queries
from atf.slurm.answers import Answer, AnswerKind, read
from atf.slurm.commands import CommandTimeout

_OURS = ("job-name", "comment", "chdir", "output", "wrap", "array")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
MEGABYTES_PER_CPU = 256
# How long a busy controller may take over a request, after it has answered a later one.
_LATE_SECONDS = 2
_BOOKS = threading.Lock()  # several threads may submit batch jobs at once


def batch(group: JobGroup, request: Request, inside: Job | None, *, as_typed: bool) -> Job:
    with _BOOKS:
        job = _new_job(group, "sbatch", request, as_typed=as_typed)
    script = f"exec {shlex.join(job.gate.argv)}"
    job.identify(_sbatch(group, [job], lambda: _arguments(group, job), script, inside=inside))
    return job


def interactive(group: JobGroup, command: str, request: Request, *, as_typed: bool) -> Job:
    job = _new_job(group, command, request, as_typed=as_typed)
    gate = job.gate
    repeat = [command, *_public(group, job), "sh", "-c", SHOW_AND_HOLD]
    job.noted = group.history.note(repeat, background=True)

    def launch() -> None:
        argv = [command, *_arguments(group, job), *gate.argv]
        job.launcher = group.slurm.spawn(argv, log=gate.log, cwd=gate.folder)

    def relaunch() -> None:
        # An allocation that was made all the same has nobody to launch its tasks.
        group.slurm.cancel([lost] if (lost := _find_unanswered(group, gate)) else [])
        gate.rename()
        launch()

    job.relaunch = relaunch
    launch()
    return job


def array(group: JobGroup, count: int, request: Request) -> list[Job]:
    if count < 1:
        raise BadInput(f"an array has 1 job or more, not {count}")
    jobs = [_new_job(group, "sbatch", request) for _ in range(count)]
    cases = (f"{index}) exec {shlex.join(job.gate.argv)} ;;" for index, job in enumerate(jobs))
    script = "\n".join(["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"])
    indices = [f"--array=0-{count - 1}"]
    whole = _sbatch(group, jobs, lambda: indices + _arguments(group, jobs[0]), script, indices)
    for index, job in enumerate(jobs):
        job.identify(f"{whole}_{index}")
    return jobs


def heterogeneous(group: JobGroup, requests: Sequence[Request]) -> list[Job]:
    jobs = [_new_job(group, "sbatch", requests[0])]
    jobs += [_new_job(group, "sbatch", request, jobs[0].gate) for request in requests[1:]]

    def arguments() -> list[str]:
        return [word for job in jobs for word in (":", *_arguments(group, job))][1:]

    others = [word for job in jobs[1:] for word in (":", *_public(group, job))]
    leader = _sbatch(group, jobs, arguments, f"exec {shlex.join(jobs[0].gate.argv)}", others)
    for index, job in enumerate(jobs):
        job.component = index
        job.identify(f"{leader}+{index}")
    return jobs


def _new_job(
    group: JobGroup,
    command: str,
    request: Request,
    gate: Gate | None = None,
    as_typed: bool = False,
) -> Job:
    if taken := [name for name in _OURS if request.has(name)]:
        raise BadInput(f"atf sets --{taken[0]} itself")
    gate = gate or group.new_gate(is_script=command != "srun")
    request = request if as_typed else request.with_defaults(_memory(group, request))
    group.jobs.append(Job(group, command, request, gate, as_typed=as_typed))
    return group.jobs[-1]


def _memory(group: JobGroup, request: Request) -> dict[str, str]:
    """A small amount, since many sites give a job that names none the whole node's."""
    known, named = group.provider.inventory.nodes, request.options.get("nodelist", "").split(",")
    nodes = [known[name] for name in named if name in known] or known.values()
    amounts = [node.memory // node.cpus for node in nodes if node.tracks_memory]
    if not amounts or request.with_defaults(group.provider.site.job_options).has(*_MEMORY_OPTIONS):
        return {}
    return {"mem-per-cpu": str(max(1, min(MEGABYTES_PER_CPU, *amounts)))}


def _public(group: JobGroup, job: Job) -> list[str]:
    """The options that someone needs to submit the job again."""
    return _with(group, job, group.provider.placement())


def _arguments(group: JobGroup, job: Job) -> list[str]:
    gate, provider = job.gate, group.provider
    options = {**provider.job_options(), "job-name": gate.name, "chdir": str(gate.folder)}
    if job.as_typed and "time" not in provider.site.job_options:
        del options["time"]
    if job.request.has(*_MEMORY_OPTIONS):  # they exclude each other
        options = {name: value for name, value in options.items() if name not in _MEMORY_OPTIONS}
    if job.command == "sbatch":
        options["output"] = gate.log.name
        if not (job.as_typed or job.request.has("requeue")):
            options["no-requeue"] = ""
    return _with(group, job, options)


def _with(group: JobGroup, job: Job, options: dict[str, str]) -> list[str]:
    left_out = () if job.command == "srun" else group.provider.site.container
    return job.request.with_defaults({k: v for k, v in options.items() if k not in left_out}).argv


def _sbatch(
    group: JobGroup,
    jobs: list[Job],
    arguments: Callable[[], list[str]],
    body: str,
    extra: Sequence[str] = (),
    inside: Job | None = None,
) -> str:
    first = jobs[0]
    repeat = ["sbatch", *_public(group, first), *extra, "--wrap", SHOW_AND_HOLD]
    with _BOOKS:
        first.noted = group.history.note(repeat, f"in job {inside.started().id}" if inside else "")
    for _ in range(2):
        job_id, answer = _submit(group, first.gate, arguments(), body, inside)
        if answer.kind is not AnswerKind.NOT_ANSWERED or (
            job_id := _find_unanswered(group, first.gate)
        ):
            break
        first.gate.rename()
    if job_id is None:
        for job in jobs:
            job.leave(Phase.ENDED)
        first.turned_away(answer)
    return str(job_id)


def _submit(
    group: JobGroup, gate: Gate, arguments: list[str], body: str, inside: Job | None
) -> tuple[str | None, Answer]:
    script = gate.folder / "script"
    # A submission that was given up for lost may yet arrive, and must then keep out of the gate.
    script.write_text(f"#!/bin/sh\n[ -e {shlex.quote(str(gate.void))} ] && exit\n{body}\n")
    argv = ["sbatch", "--parsable", *arguments, str(script)]
    try:
        if inside:
            result = inside.tasks[0].spawn(argv, scrub=True).wait()
        else:
            result = group.slurm.run(argv, cwd=script.parent)
    except CommandTimeout as error:
        return None, Answer(AnswerKind.NOT_ANSWERED, "", str(error))
    if not result.ok:
        return None, read(result.stderr)
    # A site's submit filter may print lines of its own. After the id may come `;cluster`.
    if not (ids := re.findall(r"^([0-9]+)(?:;.*)?$", result.stdout, re.MULTILINE)):
        raise CouldNotCheck(f"sbatch printed no job id: {result.stdout!r}")
    return ids[-1], result.answer


def _find_unanswered(group: JobGroup, gate: Gate) -> str | None:
    """The job that a submission made although it got no answer."""
    for _ in ticks(_LATE_SECONDS, first=0.5, longest=1):
        for row in queries.queue(group.slurm, "--states=all", f"--name={gate.name}"):
            return row.id.replace("+", "_").partition("_")[0]
    return None
