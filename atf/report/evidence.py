"""Gathers what goes with a failure, from the test and from its cluster's history."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import Path

import pytest

from atf.jobs.gate import GPU_VARIABLES
from atf.plugin.trial import trial_of
from atf.report import blame, grid, model
from atf.report.comparisons import comparison_of
from atf.report.naming import rerun_command
from atf.rules.history import Hold
from atf.rules.violation import Violation


def gather(
    item: pytest.Item,
    error: BaseException | None,
    violations: Sequence[Violation],
    marks: blame.Marks,
    now: float,
) -> model.Evidence:
    evidence = model.Evidence(where=_where(item, error), rerun=rerun_command(item))
    if comparison := comparison_of(item, error):
        evidence.expected, evidence.seen = comparison.expected, comparison.seen
        evidence.differences = comparison.differences
    evidence.rules_broken = list(dict.fromkeys(map(str, violations)))
    for (node, gpu), mark in sorted(marks.items()):
        if mark in (model.Mark.WRONG, model.Mark.IN_DOUBT):
            gpus = evidence.wrong_gpus if mark is model.Mark.WRONG else evidence.gpus_in_doubt
            gpus.setdefault(node, []).append(gpu)
    trial = trial_of(item)
    evidence.commands += trial.commands
    if cluster := trial.cluster:
        holds = cluster.history.holds
        nodes = [*trial.nodes, *(hold.node for hold in holds)]
        evidence.nodes = list(dict.fromkeys([*map(str, nodes), *evidence.wrong_gpus]))
        evidence.commands += cluster.history.commands
        evidence.holds = _timeline(holds, violations, now)
        evidence.job_records = [
            job.last_record.text for job in cluster.group.jobs if job.last_record
        ]
        evidence.variables = [
            f"{hold}, {view}: "
            + " ".join(f"{name}={view.env[name]}" for name in GPU_VARIABLES if name in view.env)
            for hold in holds
            for view in hold.views
        ]
    return evidence


def _where(item: pytest.Item, error: BaseException | None) -> str:
    """The test's own line that failed. Never a traceback, whose values may hold anything."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    frames = traceback.extract_tb(error.__traceback__) if error and code else []
    own = [frame for frame in frames if code and frame.filename == code.co_filename]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}: {own[-1].line}" if own else ""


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
        for gpu, (share, fraction) in grid.parts_of(hold).items()
    ]
