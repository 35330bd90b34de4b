"""Gathers what goes with a failure, from the test and from its cluster's history."""

from __future__ import annotations

import re
import shlex
import traceback
from collections.abc import Sequence
from pathlib import Path

import pytest

from atf.errors import AtfError, Refused, Wrong
from atf.jobs.gate import GPU_VARIABLES
from atf.plugin.trial import trial_of
from atf.report import grid, model
from atf.report.comparisons import comparison_of
from atf.report.invocation import typed_options
from atf.report.naming import check_of
from atf.report.text import plain
from atf.rules.held import shares, whole_gpus
from atf.rules.history import Hold
from atf.rules.violation import Violation
from atf.suite import is_in_suite

_MOST_KEPT = 200
"""Of commands, holds and records. A visit to 10,000 nodes has as many of each."""


def gather(
    item: pytest.Item,
    error: BaseException | None,
    violations: Sequence[Violation],
    marks: grid.Marks,
    now: float,
) -> model.Evidence:
    program = "atf test" if is_in_suite(item.path) else "pytest"
    words = [program, shlex.quote(check_of(item).id), *typed_options(item.config)]
    evidence = model.Evidence(rerun=" ".join(words))
    evidence.cure = error.cure if isinstance(error, AtfError) else ""
    evidence.was_refused = isinstance(error, Refused)
    if frame := _own_frame(item, error):
        evidence.where = f"{Path(frame.filename).name}:{frame.lineno}: {frame.line}"
    if comparison := comparison_of(item, error):
        evidence.expected, evidence.seen = comparison.expected, comparison.seen
        evidence.differences = comparison.differences
    evidence.rules_broken = list(dict.fromkeys(map(str, violations)))
    evidence.happened = _happened(error, evidence, frame and frame.line)[:_MOST_KEPT]
    for (node, gpu), mark in sorted(marks.items()):
        if mark in (model.Mark.WRONG, model.Mark.IN_DOUBT):
            gpus = evidence.wrong_gpus if mark is model.Mark.WRONG else evidence.gpus_in_doubt
            gpus.setdefault(node, []).append(gpu)
    trial = trial_of(item)
    evidence.commands += trial.history.commands[:_MOST_KEPT]
    if cluster := trial.cluster:
        holds = cluster.history.holds
        blamed = {*cluster.history.observed.blamed, *evidence.wrong_gpus, *evidence.gpus_in_doubt}
        evidence.blamed = sorted(blamed)
        # A visit gathers the errors of all nodes in one.
        has_no_job = blamed.difference(hold.node.name for hold in holds)
        evidence.was_refused |= bool(has_no_job and cluster.history.commands)
        nodes = [*trial.nodes, *(hold.node for hold in holds)]
        evidence.nodes = list(dict.fromkeys([*map(str, nodes), *evidence.blamed]))
        jobs = [job for job in cluster.group.jobs if job.last_record]
        if len(holds) > _MOST_KEPT:
            holds = sorted(holds, key=lambda hold: hold.node.name not in blamed)[:_MOST_KEPT]
            kept = {hold.holder for hold in holds}
            jobs = [job for job in jobs if job.known_id in kept]
        evidence.holds = _timeline(holds, violations, now)
        evidence.job_records = [j.last_record.text for j in jobs[:_MOST_KEPT] if j.last_record]
        evidence.variables = [
            f"{hold}, {view}: "
            + " ".join(f"{name}={view.env[name]}" for name in GPU_VARIABLES if name in view.env)
            for hold in holds
            for view in hold.views
        ][: 2 * _MOST_KEPT]
    return evidence


def sections(check: model.Check, found: model.Evidence) -> list[tuple[str, str]]:
    """For pytest to print below the failure."""
    parts = {
        "the promise": [check.promise],
        "rules broken": found.rules_broken,
        "commands": found.commands,
        "what the tasks saw": found.variables,
        "the jobs' records": found.job_records,
    }
    return [(f"atf: {name}", plain("\n".join(part))) for name, part in parts.items() if any(part)]


def _own_frame(item: pytest.Item, error: BaseException | None) -> traceback.FrameSummary | None:
    """The test's own line that failed. Never a traceback, whose values may hold anything."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    frames = traceback.extract_tb(error.__traceback__) if error and code else []
    return next((f for f in reversed(frames) if code and f.filename == code.co_filename), None)


def _happened(error: BaseException | None, found: model.Evidence, source: str | None) -> list[str]:
    # pytest puts its account of an assertion after the test's own message, if there is one.
    said, is_assertion, values = f"\n{error or ''}".partition("\nassert ")
    lines = [*said.strip().splitlines(), *found.differences, *found.rules_broken]
    if is_assertion and not lines:
        source, values = (source or "").partition("assert ")[2], values.partition("\n")[0]
        is_telling = not re.search(r"<\w|^(not )?(True|False|None)$", values) and values != source
        lines = [f"this did not hold: {source}" + f" ({values})" * is_telling if source else values]
    return list(dict.fromkeys(lines))


def _timeline(
    holds: Sequence[Hold], violations: Sequence[Violation], now: float
) -> list[model.Hold]:
    zero = min((hold.start for hold in holds), default=now)
    culprits = {hold for violation in violations for hold in violation.holds}
    return [
        model.Hold(
            f"{'step' if hold.job else 'job'} {hold.holder}",
            hold.node.name,
            gpu,
            share,
            fraction,
            round(hold.start - zero, 6),
            round((hold.end or now) - zero, 6),
            hold in culprits,
        )
        for hold in holds
        for gpu, (share, fraction) in _parts_of(hold).items()
    ]


def _parts_of(hold: Hold) -> dict[int, tuple[str, float | None]]:
    """By GPU, how much of it was held: in words, and as a fraction."""
    kind, capacities = hold.allocation.kind, dict(enumerate(hold.node.shares))
    try:
        whole, shared, seen = whole_gpus(hold), shares(hold), grid.seen_by(hold.views)
    except Wrong:
        return dict.fromkeys(hold.allocation.devices, ("unknown", None))
    parts: dict[int, tuple[str, float | None]] = dict.fromkeys(whole, ("whole", 1.0))
    for gpu, count in shared.items():
        capacity = capacities.get(gpu, 0)
        parts[gpu] = (f"{count} of {capacity} {kind}", count / capacity if capacity else None)
    return parts or dict.fromkeys(seen, ("unknown", None))
