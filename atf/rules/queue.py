"""Who gets a GPU next: the queue keeps its order, plans soundly and respects reservations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime

from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation, broken
from atf.slurm.records import JobRecord

SLACK = 120
"""In seconds. Backfill plans to the minute, and rounds down."""


def in_order(job: Hold, first: JobRecord, second: JobRecord) -> Iterator[Violation]:
    """Of two like jobs, the later does not start alone. `second` is to be read before `first`."""
    if first.state == "PENDING" and second.state != "PENDING":
        text = f"job {job.holder} waits, while a like job that came after it has started"
        yield Violation(Rule.ORDER, text, (job,))


def planned(
    job: Hold, record: JobRecord, running: Sequence[JobRecord], holds: Sequence[Hold]
) -> Iterator[Violation]:
    """A job that waits for room is not expected to start before any that runs is to end."""
    start, ends = _time(record, "StartTime"), [_time(each, "EndTime") for each in running]
    if record.state == "PENDING" and start and start + SLACK < min(ends, default=0):
        text = f"job {job.holder} waits, yet is expected to start before any running job ends"
        yield Violation(Rule.PLAN, text, (*holds, job))


def reserved(job: Sequence[Hold], nodes: Collection[str]) -> Iterator[Violation]:
    """These nodes go to the jobs of their reservation, which get no others."""
    for hold in job:
        is_inside = hold.request.has("reservation")
        if is_inside != (hold.node.name in nodes):
            text = "has left its reservation" if is_inside else "has a reserved node"
            yield broken(Rule.RESERVATION, hold, text, About.NODES)


def _time(record: JobRecord, field: str) -> float:
    """0 if Slurm names none."""
    text = record.fields[field]
    return datetime.fromisoformat(text).timestamp() if text[:1].isdigit() else 0
