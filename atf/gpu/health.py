"""Runs the health command that site.toml names for a node, inside a job."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from atf.jobs.devices import Waiting
from atf.rules.observations import Health

if TYPE_CHECKING:
    from atf.jobs.job import Job

MEGABYTES = 2048
"""What a job asks for beside its probes' memory, where it has a health command to run."""

_LINES, _WIDTH = 12, 200
# The shell could not start it, or a signal from outside ended it, as a memory limit does.
_NO_RESULT = (None, 126, 127, 128 + 9, 128 + 15)
# `timeout` also ends what the command has started.
_RUN = 'exec timeout -k 2 "$1" sh -c "$2" </dev/null 2>&1'


def run(job: Job, command: str, seconds: float) -> Waiting[Health]:
    running = job.task.spawn(["sh", "-c", _RUN, "sh", str(seconds), command])
    begun = time.monotonic()
    while not running.has_ended and time.monotonic() - begun < seconds + 5:
        yield
    took = time.monotonic() - begun
    exit_code = running.wait().exit_code if running.has_ended else None
    if exit_code and took >= seconds:
        exit_code = None
    lines = [line[:_WIDTH] for line in running.stdout.strip().splitlines()[-_LINES:]]
    return Health(command, job.allocation.gpus, exit_code, "\n".join(lines), round(took, 1))


def has_result(health: Health) -> bool:
    return health.exit_code not in _NO_RESULT


def in_words(health: Health) -> str:
    end = f"exits with {health.exit_code}"
    if health.exit_code is None:
        end = f"did not end in {health.seconds:.0f} s (health_seconds in site.toml)"
    return f"the health command `{health.command}` {end}" + f":\n{health.output}" * bool(
        health.output
    )
