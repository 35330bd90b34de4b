"""Turns requests into sbatch, srun and salloc commands whose body is a gate."""

from __future__ import annotations

import re
import shlex
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from atf.cluster.polling import Backoff, ticks
from atf.cluster.provider import Provider
from atf.cluster.request import MEMORY_OPTIONS, SITES_CHOICE, Request
from atf.errors import BadInput, CouldNotCheck, NotApplicable
from atf.jobs.gate import Gate
from atf.jobs.group import JobGroup
from atf.jobs.job import Job
from atf.jobs.job_or_step import SHOW_AND_HOLD
from atf.jobs.state import Phase
from atf.slurm import queries
from atf.slurm.answers import Answer, AnswerKind, read
from atf.slurm.commands import COMMAND_TIMEOUT, CommandTimeout
from atf.slurm.records import job_id_in

if TYPE_CHECKING:
    from atf.jobs.stream import StreamGate

_OURS = ("job-name", "comment", "chdir", "output", "wrap", "array")
# Steps must not inherit these from the options that only the site's form has added to their job.
_INHERITED = {
    "gpus": ("SLURM_GPUS",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE",),
    "cpus-per-task": ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"),
}
_OFF_THE_FOLDER = {"chdir": "/tmp", "output": "/dev/null"}
# How long a busy controller may take over a request, after it has answered a later one.
_LATE_SECONDS = 2
_BOOKS = threading.Lock()  # several threads may submit batch jobs at once


def batch(group: JobGroup, request: Request, inside: Job | None, *, as_typed: bool) -> Job:
    with _BOOKS:
        job = _new_job(group, "sbatch", request, as_typed=as_typed)
    body, stream = _body(job, request), _stream(job.gate)
    script = stream.batch_script(body) if stream else f"exec {shlex.join(body)}"
    job.identify(_sbatch(group, [job], lambda: _arguments(group, job), script, inside=inside))
    if stream:
        stream.await_job(job.id)
    return job


def interactive(group: JobGroup, command: str, request: Request, *, as_typed: bool) -> Job:
    job = _new_job(group, command, request, as_typed=as_typed)
    gate = job.gate
    repeat = [command, *_public(group, job), "sh", "-c", SHOW_AND_HOLD]
    job.noted = group.history.note(repeat, background=True)

    def launch() -> None:
        argv = [command, *_arguments(group, job), *_body(job, request)]
        if stream := _stream(gate):
            job.launcher = stream.launch(argv)
        else:
            job.launcher = group.slurm.spawn(argv, log=gate.log, cwd=gate.folder)
        if group.provider.guard and (job_id := _wait_until_queued(job)):
            _admit(group, [job], job_id)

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
    _require_folder(group, "a job array")
    jobs = [_new_job(group, "sbatch", request) for _ in range(count)]
    cases = (f"{at}) exec {shlex.join(_body(job, request))} ;;" for at, job in enumerate(jobs))
    script = "\n".join(["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"])
    indices = [f"--array=0-{count - 1}"]
    whole = _sbatch(group, jobs, lambda: indices + _arguments(group, jobs[0]), script, indices)
    for index, job in enumerate(jobs):
        job.identify(f"{whole}_{index}")
    return jobs


def heterogeneous(group: JobGroup, requests: Sequence[Request]) -> list[Job]:
    _require_folder(group, "a heterogeneous job")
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


def _stream(gate: Gate) -> StreamGate | None:
    return None if type(gate) is Gate else cast("StreamGate", gate)


def _require_folder(group: JobGroup, what: str) -> None:
    if not group.provider.workspace.is_shared:
        raise NotApplicable(f"{what} needs a work folder that the nodes share")


def _new_job(
    group: JobGroup,
    command: str,
    request: Request,
    gate: Gate | None = None,
    as_typed: bool = False,
) -> Job:
    if taken := [name for name in _OURS if request.has(name)]:
        raise BadInput(f"atf sets --{taken[0]} itself")
    gate, provider = gate or group.new_gate(is_script=command != "srun"), group.provider
    sent = _with_site_options(provider, command, request)
    sent = sent if as_typed else provider.completed(sent)
    if provider.guard and request.has("immediate"):
        raise NotApplicable("where jobs can preempt, each is held at first, so none is --immediate")
    job = Job(group, command, sent, gate, as_typed=as_typed)
    if not sent.has("partition", "qos"):
        job.outside_route = provider.route_to(provider.nodes_of(sent)).rules_out(sent)
    group.jobs.append(job)
    return job


def _with_site_options(provider: Provider, command: str, request: Request) -> Request:
    site = provider.site
    left_out = {
        *(MEMORY_OPTIONS if request.has(*MEMORY_OPTIONS) else ())
    }  # they exclude each other
    left_out.update(() if command == "srun" else site.container)
    return request.with_defaults({k: v for k, v in site.job_options.items() if k not in left_out})


def _body(job: Job, asked: Request) -> list[str]:
    added = job.request.options.keys() - asked.options.keys() if job.gate.is_script else set()
    unset = [
        word for option in added for name in _INHERITED.get(option, ()) for word in ("-u", name)
    ]
    return ["env", *unset, *job.gate.argv] if unset else job.gate.argv


def _public(group: JobGroup, job: Job) -> list[str]:
    """The options that someone needs to submit the job again."""
    return _with(group, job, group.provider.placement(job.request))


def _arguments(group: JobGroup, job: Job) -> list[str]:
    gate, provider = job.gate, group.provider
    options = {
        **provider.job_options(job.request),
        "job-name": gate.name,
        "chdir": str(gate.folder),
    }
    if job.as_typed:
        del options["time"]
    if job.command == "sbatch":
        options["output"] = gate.log.name
        if not (job.as_typed or job.request.has("requeue")):
            options["no-requeue"] = ""
    if _stream(gate):
        options.update({name: at for name, at in _OFF_THE_FOLDER.items() if name in options})
    held = [f"--begin={provider.guard.later}"] if provider.guard else []  # the last one counts
    return [*_with(group, job, options), *held]


def _with(group: JobGroup, job: Job, options: dict[str, str]) -> list[str]:
    request, has_already = job.request, group.provider.site.job_options
    if request.options.get("partition") == SITES_CHOICE:
        request = request.without("partition")
    return request.with_defaults({k: v for k, v in options.items() if k not in has_already}).argv


def _admit(group: JobGroup, jobs: Sequence[Job], job_id: str) -> None:
    """Lets a job go that was submitted held for the guard's sake. Raises if it could do harm."""
    guard, when = group.provider.guard, jobs[0].request.options.get("begin", "now")
    if guard and when != guard.later:  # whoever asks for that admits several jobs together
        for harm in guard.admit([job_id], when).values():
            group.cancel(jobs)
            raise harm


def _wait_until_queued(job: Job) -> str | None:
    """The id of a job of srun or salloc; None if the command has ended without one."""
    look = Backoff(first=1, longest=2)
    for _ in ticks(COMMAND_TIMEOUT):
        if said := re.search(r"job ([0-9]+) queued and waiting", job.gate.read("log")):
            job.identify(said[1])
        if job.known_id or job.has_settled or (look.is_due() and job.find_record()):
            return job.known_id
    raise CouldNotCheck(f"the controller does not know {job}")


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
    _admit(group, jobs, str(job_id))
    return str(job_id)


def _submit(
    group: JobGroup, gate: Gate, arguments: list[str], body: str, inside: Job | None
) -> tuple[str | None, Answer]:
    script = gate.folder / "script"
    # A submission that was given up for lost may yet arrive, and must then keep out of the gate.
    script.write_text(f"#!/bin/sh\n[ -e {shlex.quote(str(gate.void))} ] && exit\n{body}\n")
    argv = ["sbatch", "--parsable", *arguments, f"--wrap={body}" if _stream(gate) else str(script)]
    try:
        if inside:
            result = inside.tasks[0].spawn(argv, scrub=True).wait()
        else:
            result = group.slurm.run(argv, cwd=script.parent)
    except CommandTimeout as error:
        return None, Answer(AnswerKind.NOT_ANSWERED, "", str(error))
    if not result.ok:
        return None, read(result.stderr)
    return job_id_in(result.stdout), result.answer


def _find_unanswered(group: JobGroup, gate: Gate) -> str | None:
    """The job that a submission made although it got no answer."""
    for _ in ticks(_LATE_SECONDS, first=0.5, longest=1):
        for row in queries.queue(group.slurm, "--states=all", f"--name={gate.name}"):
            return row.id.replace("+", "_").partition("_")[0]
    return None
