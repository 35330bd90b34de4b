"""Waiting for a condition, a file, or the state of a job or a node."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from atf.cluster.polling import ticks
from atf.cluster.sweep import own_jobs
from atf.errors import Wrong
from atf.functions import context
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.records import FINAL_STATES
from atf.waits.reasons import HOPELESS

_T = TypeVar("_T")


def repeat_until(
    call: Callable[[], _T],
    condition: Callable[[_T], object],
    timeout: float = 45,
    fatal: bool = False,
) -> bool:
    for _ in ticks(timeout, first=0.05, longest=1):
        if condition(value := call()):
            return True
    return give_up(f"the condition did not hold within {timeout} s; last seen: {value!r}", fatal)


def wait_for_file(path: str | os.PathLike[str], timeout: float = 45, fatal: bool = False) -> bool:
    file = Path(path)
    for _ in ticks(timeout, longest=0.2):
        if _exists(file):
            return True
    return give_up(f"{file} did not appear within {timeout} s", fatal)


def wait_for_job_state(
    job_id: int | str,
    state: str,
    desired_reason: str | None = None,
    timeout: float = 45,
    fatal: bool = False,
    quiet: bool = False,
) -> bool:
    """`DONE` is any final state. Gives up at once when the job can no longer get there."""
    module = context.current()
    slurm = module.provider.slurm
    wanted = FINAL_STATES if state == "DONE" else {state}
    was_seen = False
    for _ in ticks(timeout, first=0.05, longest=1):
        records = queries.jobs(slurm, str(job_id)) if job_id else []
        module.link_files()
        if not was_seen and (was_seen := any(each.state == "RUNNING" for each in records)):
            module.look()
        if not records:
            return give_up(f"the controller knows no job {job_id}", fatal)
        # An array or a heterogeneous job is in a state once all of its parts are.
        behind = [
            record
            for record in records
            if record.state not in wanted or desired_reason not in (None, record.reason)
        ]
        if not behind:
            return True
        job = behind[0]
        is_stuck = state != "PENDING" and job.state == "PENDING" and HOPELESS.fullmatch(job.reason)
        if job.state in FINAL_STATES or is_stuck:
            break
    else:
        if job.state in ("PENDING", "CONFIGURING") and module.session.is_attached:
            module.trial.doubt = f"job {job_id} was still in the site's queue after {timeout} s"
    expected = state + (f" with reason {desired_reason}" if desired_reason else "")
    return give_up(f"job {job_id} is {job.state} with reason {job.reason}, not {expected}", fatal)


def wait_for_node_state(
    nodename: str | Iterable[str],
    desired_node_state: str | Iterable[str],
    timeout: float = 45,
    poll_interval: float = 1,
    fatal: bool = False,
    reverse: bool = False,
) -> bool:
    """Until every node has any of the states, or with `reverse` none."""
    slurm = context.current().provider.slurm
    names = [name for each in _listed(nodename) for name in hostlist.expand(each)]
    wanted = {state.upper() for state in _listed(desired_node_state)}
    for _ in ticks(timeout, first=min(0.05, poll_interval), longest=poll_interval):
        records = queries.nodes(slurm, names)
        if unknown := [name for name in names if name not in records]:
            return give_up(f"the controller knows no node {unknown[0]}", fatal)
        behind = [node for node in records.values() if bool(node.states & wanted) == reverse]
        if not behind:
            _let_the_scheduler_finish(slurm, 2 * poll_interval)
            return True
    seen = f"{behind[0].name} is still {behind[0].fields['State']}"
    return give_up(f"{seen} after {timeout} s", fatal)


def assert_file_contents(
    file_name: str | os.PathLike[str],
    expected: str,
    contains: bool = False,
    strip: bool = True,
    message: str | None = None,
    timeout: float = 45,
) -> None:
    """Waits until the file's text equals `expected`, or `contains` it."""
    file, text = Path(file_name), None
    for _ in ticks(timeout, longest=0.2):
        if _exists(file):
            text = file.read_text(errors="replace")
            seen, wanted = (text.strip(), expected.strip()) if strip else (text, expected)
            if (expected in text) if contains else (seen == wanted):
                return
    found = f"{file} does not exist" if text is None else f"{file} holds {text!r}"
    raise Wrong(f"{message or f'expected {expected!r}'}: {found}")


def _exists(file: Path) -> bool:
    context.link_files()
    # Listing the folder makes NFS forget that the file was missing a moment ago.
    return file.parent.is_dir() and file in file.parent.iterdir() and file.exists()


def _listed(one_or_more: str | Iterable[str]) -> list[str]:
    return [one_or_more] if isinstance(one_or_more, str) else list(one_or_more)


def _let_the_scheduler_finish(slurm: Slurm, timeout: float) -> None:
    """A node changes with an array's first job, and tests count the others right afterwards."""
    for _ in ticks(timeout, first=0.05, longest=0.5):
        if not any(job.state == "PENDING" and job.reason == "None" for job in own_jobs(slurm)):
            return


def give_up(why: str, fatal: bool) -> bool:
    if fatal:
        raise Wrong(why)
    print(why)
    return False
