"""Why a job ended badly."""

from __future__ import annotations

import contextlib
import pwd
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

from atf.slurm.past import NodeEvent, Run
from atf.slurm.records import JobRecord, NodeRecord
from atf.waits.cause import Cause, CauseKind, named

# How far apart the controller may stamp a job's end and what caused it.
_SLACK = timedelta(seconds=10)
_LAUNCH_FAILED = 53
_SIMPLE = {
    "BOOT_FAIL": "one of its nodes did not boot",
    "DEADLINE": "it could not have finished by its --deadline",
    "REVOKED": "another cluster of the federation ran it",
}
_EXIT_CODES = {
    126: ", which a shell gives for a file that it cannot execute",
    127: ", which a shell gives for a command that it cannot find",
    137: ", which a shell gives for a command that was killed, often for its memory",
}


def events_of(nodes: Iterable[NodeRecord]) -> Iterator[NodeEvent]:
    """Why these nodes are out now, and since when."""
    for node in nodes:
        if match := re.fullmatch(r"(.*) \[.*@(.+)\]", node.fields.get("Reason", ""), re.DOTALL):
            yield NodeEvent(node.name, match[2], match[1].strip())


def explain(run: Run, events: Iterable[NodeEvent], jobs: Sequence[JobRecord] = ()) -> list[Cause]:
    """Empty for a run that ended well. `jobs` are those that the controller knows."""
    during = [it for it in events if it.node in run.nodes and _is_during(it.time, run)]
    # Of each node, the first thing that befell it when the run ended, or else the last before.
    after = sorted((it for it in during if it.time >= run.end), key=lambda it: it.time)
    timely = {it.node: it for it in [*during, *reversed(after)]}
    at_fault = [
        Cause(CauseKind.OUT, _of_node(it), (it.node,))
        for it in timely.values()
        if "prolog" in it.reason.lower() or run.state in ("NODE_FAIL", "REQUEUED", "BOOT_FAIL")
    ]
    if at_fault and run.state != "COMPLETED":
        return at_fault
    if run.state == "NODE_FAIL":
        which = "the node failed" if len(run.nodes) == 1 else "one of these nodes failed"
        return [Cause(CauseKind.OUT, which, tuple(run.nodes))]
    if run.state == "PREEMPTED":
        text = f"a job of a higher partition or QOS preempted it at {run.end}"
        return [Cause(CauseKind.ENDED, text, holders=tuple(_successors(run, jobs)))]
    if known := _of_memory(run) or _of_state(run):
        return [Cause(CauseKind.ENDED, known)]
    unknown = Cause(CauseKind.UNKNOWN, "cannot tell why: the records name no cause")
    return [] if run.state == "COMPLETED" else [unknown]


def _of_node(event: NodeEvent) -> str:
    if "prolog" in event.reason.lower():
        return (
            f"the Prolog failed, so the job did not start. Slurm drained the node at {event.time} "
            f"({event.reason}); slurmd's log there has the Prolog's exit status"
        )
    return f"the node failed at {event.time} ({event.reason})"


def _of_memory(run: Run) -> str | None:
    killed = [step for step in run.steps if step.state == "OUT_OF_MEMORY"]
    if not killed and run.state != "OUT_OF_MEMORY":
        return None
    who = f"step {killed[0].id}" if killed else "it"
    peak = next((step.peak_memory for step in killed if step.peak_memory.strip("0")), "")
    text = f"{who} ran out of memory, and the kernel killed it. The job had {run.memory}"
    return text + f", and a task was last seen to use {peak}" * bool(peak)


def _of_state(run: Run) -> str | None:
    if run.state == "TIMEOUT":
        return f"it reached its time limit of {run.time_limit} at {run.end}"
    if run.state == "CANCELLED":
        who = run.cancelled_by
        with contextlib.suppress(KeyError, ValueError):
            who = pwd.getpwuid(int(who)).pw_name
        unrecorded = "Only sacct records who did"
        return f"{who} cancelled it at {run.end}" if who else f"it was cancelled. {unrecorded}"
    if run.state != "FAILED":
        return _SIMPLE.get(run.state)
    if run.signal == _LAUNCH_FAILED:
        return "Slurm could not start its script. Most often the folder of --output is missing"
    if run.signal in list(signal.Signals):
        return f"its script was killed by {signal.Signals(run.signal).name}"
    return f"its script exited with {run.exit_code}{_EXIT_CODES.get(run.exit_code, '')}"


def _successors(run: Run, jobs: Sequence[JobRecord]) -> Iterator[str]:
    for job in jobs:
        start = job.fields.get("StartTime", "")
        is_next = _moved(run.end, -_SLACK) <= start <= _moved(run.end, 6 * _SLACK)
        if is_next and job.label != run.id and set(job.nodes) & set(run.nodes):
            where = f"partition {job.fields['Partition']}, QOS {job.fields.get('QOS')}"
            yield f"{named(job)} ({where.removesuffix(', QOS (null)')}) then began on its nodes"


def _is_during(time: str, run: Run) -> bool:
    return run.start <= time <= _moved(run.end, _SLACK)


def _moved(time: str, by: timedelta) -> str:
    """A time that Slurm does not know, such as `Unknown`, stays later than any other."""
    return (datetime.fromisoformat(time) + by).isoformat() if time[:1].isdecimal() else time
