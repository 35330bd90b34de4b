"""Which steps of a job had to wait."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Any

from atf.cluster.polling import ticks
from atf.cluster.provider import Provider
from atf.errors import CouldNotCheck
from atf.functions import context
from atf.functions.requirements import require_accounting
from atf.sandbox.provider import Sandbox
from atf.slurm import queries, releases
from atf.slurm.records import FINAL_STATES

_DATABASE_LAG = 60


def check_steps_delayed(job_id: int | str, *args: Any, **options: Any) -> bool:
    """Whether exactly so many steps of that job had to wait. Slurm's library has had both forms."""
    has_text = "output" in options or (args and isinstance(args[0], str))
    return _by_text(job_id, *args, **options) if has_text else _by_starts(job_id, *args, **options)


def _by_text(job_id: int | str, output: str, expected: int) -> bool:
    """`output` is that of `srun -vv`."""
    return releases.delayed_steps(output, int(job_id)) == expected


def _by_starts(
    job_id: int | str,
    expected_delayed: int,
    first_parallel_step: int = 0,
    min_delay_seconds: float = 2,
) -> bool:
    provider = context.current().provider
    if isinstance(provider, Sandbox):
        starts = _logged_starts(provider, int(job_id))
    else:
        starts = _recorded_starts(provider, int(job_id))
    times = [time for step, time in starts.items() if step >= first_parallel_step]
    delays = [(time - min(times)).total_seconds() for time in times]
    print(f"the steps of job {job_id} began after {sorted(delays)} s")
    return bool(delays) and sum(each >= min_delay_seconds for each in delays) == expected_delayed


def _logged_starts(sandbox: Sandbox, job_id: int) -> dict[int, datetime]:
    """The nodes' logs need no database, and are exact to the millisecond."""
    launch = re.compile(rf"^\[(\S+)\] launch task .*?StepId={job_id}\.(\d+)\b", re.MULTILINE)
    logs = (sandbox.path / "log" / f"{node}.log" for node in sandbox.shape.named_nodes())
    found = (each for log in logs for each in launch.findall(log.read_text(errors="replace")))
    return {int(step): datetime.fromisoformat(time) for time, step in sorted(found, reverse=True)}


def _recorded_starts(provider: Provider, job_id: int) -> dict[int, datetime]:
    require_accounting()
    slurm, job = provider.slurm, str(job_id)
    if not (records := queries.jobs(slurm, job)):
        return {}
    has_ended = records[0].state in FINAL_STATES
    live = {step.fields["StepId"] for step in queries.steps(slurm, job) if not step.is_pending}
    # The controller hands its records to the database in its own time, but in order.
    for _ in ticks(_DATABASE_LAG, first=0.1, longest=2):
        text = slurm.query("sacct", "-nP", f"--jobs={job}", "--format=JobIDRaw,State,Start")
        rows = {row[0]: row[1:] for row in (line.split("|") for line in text.splitlines())}
        is_final = job in rows and rows[job][0].split()[0] in FINAL_STATES
        if is_final or (job in rows and not has_ended and live <= set(rows)):
            steps = {
                name.removeprefix(f"{job}."): row[1] for name, row in rows.items() if name != job
            }
            return {int(n): datetime.fromisoformat(at) for n, at in steps.items() if n.isdecimal()}
    raise CouldNotCheck(f"after {_DATABASE_LAG} s sacct has not caught up with job {job}")
