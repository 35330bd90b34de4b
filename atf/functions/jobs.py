"""Submitting and cancelling jobs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from atf.errors import BadInput, CouldNotCheck
from atf.functions import context, leftovers
from atf.functions.commands import Outcome, has_timed_out, run_command
from atf.functions.waiting import give_up, repeat_until
from atf.slurm import queries, releases


def run_job(srun_args: str, *args: Any, **options: Any) -> Outcome:
    return run_command(f"srun {srun_args}", *args, **options)


def run_job_output(srun_args: str, *args: Any, **options: Any) -> str:
    return str(run_job(srun_args, *args, **options)["stdout"])


def run_job_nodes(srun_args: str, *args: Any, **options: Any) -> list[str]:
    """The names of the nodes that the job ran on."""
    return releases.launch_nodes(run_job(f"-v {srun_args}", *args, **options)["stderr"])


def submit_job_sbatch(sbatch_args: str, *args: Any, **options: Any) -> int:
    """The job's id; 0 if it was refused and that is not `fatal`."""
    outcome = run_command(f"sbatch {sbatch_args}", *args, **options)
    accepted = r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$"
    if match := re.search(accepted, outcome["stdout"], re.MULTILINE):
        return int(match[1])
    if has_timed_out(outcome):
        raise CouldNotCheck(f"`{outcome['command']}` timed out, which is no refusal")
    return 0


def cancel_jobs(
    ids: Iterable[int | str], fatal: bool = False, timeout: float = 45, quiet: bool = False
) -> bool:
    """Cancels jobs of this run, and tells whether they have ended in time."""
    provider = context.current().provider
    wanted = ",".join(str(job_id) for job_id in ids if job_id)  # 0 is a job that was refused

    def unended() -> list[queries.QueueRow]:
        return queries.queue(provider.slurm, f"--jobs={wanted}") if wanted else []

    jobs = unended()
    if strangers := [job.id for job in jobs if not leftovers.is_ours(provider, job)]:
        raise BadInput(f"job {strangers[0]} is not this run's, so nothing was cancelled")
    provider.slurm.cancel([job.id for job in jobs])
    return repeat_until(unended, lambda left: all(job.has_ended for job in left), timeout, fatal)


def cancel_all_jobs(
    timeout: float = 45, poll_interval: float = 0.1, fatal: bool = False, quiet: bool = False
) -> bool:
    """The same for all jobs of this run."""
    module = context.current()
    left = leftovers.cancel(module.provider, timeout, poll_interval) if module.is_running else []
    return not left or give_up(f"jobs {', '.join(left)} did not end within {timeout} s", fatal)
