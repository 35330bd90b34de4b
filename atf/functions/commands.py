"""Running commands and jobs from strings, as bash reads them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from atf.cluster import sweep
from atf.errors import BadInput, Wrong
from atf.functions import context
from atf.functions.waiting import repeat_until
from atf.sandbox.provider import Sandbox
from atf.slurm import queries, releases
from atf.slurm.commands import CommandTimeout

_TIMED_OUT = 110


class Outcome(TypedDict):
    command: str
    exit_code: int
    stdout: str
    stderr: str
    duration: float


def run_command(
    command: str,
    fatal: bool = False,
    timeout: float = 60,
    xfail: bool = False,
    input: str | None = None,
    quiet: bool = False,
) -> Outcome:
    """`fatal` fails the test on a non-zero exit, or with `xfail` on zero.

    A command that outruns `timeout` is stopped and has the exit code 110. That is never the
    failure that `xfail` expects.
    """
    module = context.current()
    if not quiet:
        print(f"$ {command}")
        module.commands.append(command)
    try:
        result = module.provider.slurm.run(
            ["bash", "-c", command], timeout=timeout, input=input, environment=module.environment()
        )
        exit_code = result.exit_code
    except CommandTimeout as error:
        if fatal:
            raise
        result, exit_code = error.result, _TIMED_OUT
    if fatal and result.ok == xfail:
        expected = "fail" if xfail else "succeed"
        raise Wrong(f"`{command}` should {expected}, but exited with {exit_code}: {result.stderr}")
    return Outcome(
        command=command,
        exit_code=exit_code,
        stdout=result.stdout,
        stderr=result.stderr,
        duration=result.duration,
    )


def run_command_output(command: str, *args: Any, **options: Any) -> str:
    return run_command(command, *args, **options)["stdout"]


def run_command_error(command: str, *args: Any, **options: Any) -> str:
    return run_command(command, *args, **options)["stderr"]


def run_command_exit(command: str, *args: Any, **options: Any) -> int:
    return run_command(command, *args, **options)["exit_code"]


def run_job(srun_args: str, *args: Any, **options: Any) -> Outcome:
    return run_command(f"srun {srun_args}", *args, **options)


def run_job_output(srun_args: str, *args: Any, **options: Any) -> str:
    return run_job(srun_args, *args, **options)["stdout"]


def run_job_nodes(srun_args: str, *args: Any, **options: Any) -> list[str]:
    """The names of the nodes that the job ran on."""
    return releases.launch_nodes(run_job(f"-v {srun_args}", *args, **options)["stderr"])


def submit_job_sbatch(sbatch_args: str, *args: Any, **options: Any) -> int:
    """The job's id; 0 if it was refused and that is not `fatal`."""
    stdout = run_command(f"sbatch {sbatch_args}", *args, **options)["stdout"]
    match = re.search(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", stdout, re.M)
    return int(match[1]) if match else 0


def cancel_jobs(ids: Iterable[int | str], fatal: bool = False, timeout: float = 45) -> bool:
    """Cancels jobs of this run, and tells whether they have ended in time."""
    provider = context.current().provider
    wanted = ",".join(str(job_id) for job_id in ids if job_id)  # 0 is a job that was refused

    def unended() -> list[queries.QueueRow]:
        return queries.queue(provider.slurm, f"--jobs={wanted}") if wanted else []

    jobs = unended()
    strangers = [job.id for job in jobs if sweep.run_of(job) != provider.workspace.name]
    if strangers and not isinstance(provider, Sandbox):
        raise BadInput(f"job {strangers[0]} is not this run's, so nothing was cancelled")
    if jobs:
        provider.slurm.run(["scancel", "--quiet", *(job.id for job in jobs)])
    return repeat_until(unended, lambda left: all(job.has_ended for job in left), timeout, fatal)


def make_bash_script(path: str | os.PathLike[str], body: str) -> None:
    Path(path).write_text(f"#!/bin/bash\n{body}\n")
    Path(path).chmod(0o755)


def check_steps_delayed(job_id: int | str, output: str, expected: int) -> bool:
    """Whether exactly `expected` steps of that job had to wait, by the text of `srun -vv`."""
    return releases.delayed_steps(output, int(job_id)) == expected
