"""Gives each check its outcome, and a failure the evidence that goes with it.

All of it is put on pytest's reports as plain data, since it must travel from xdist's workers.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator

import pytest

from atf.cluster.provider import Provider
from atf.defects import KnownDefect
from atf.errors import AtfError, CannotRun, CouldNotCheck, NotApplicable
from atf.plugin.collect import is_check
from atf.plugin.options import setting
from atf.plugin.run import is_worker
from atf.plugin.trial import trial_of
from atf.report import blame, evidence, grid, stored
from atf.report.model import Card, Check, Evidence, Gpu, Outcome
from atf.report.naming import check_of
from atf.report.results import Seen
from atf.report.text import Censor, plain
from atf.rules.history import History
from atf.slurm import queries

_LONGEST_MESSAGE = 50_000
_UNSENT_PLAN = pytest.StashKey[list[list[object]]]()
_DESCRIBED = pytest.StashKey[set[str]]()


def outcome_of(report: pytest.TestReport) -> Outcome | None:
    """None for a test that uses no cluster, and for a set-up or clean-up that went well."""
    check = getattr(report, "atf_check", None)
    return Outcome(check["outcome"]) if check else None


def plan_of(session: pytest.Session) -> list[list[object]]:
    """The checks that are to run, each after pytest's id for it."""
    censor, checks = Censor(os.environ), filter(is_check, session.items)
    return [[item.nodeid, stored.to_data(check_of(item), censor)] for item in checks]


def pytest_collection_finish(session: pytest.Session) -> None:
    if is_worker(session.config):
        session.config.stash[_UNSENT_PLAN] = plan_of(session)


# The outermost, so that it sees what the core has made of the report.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    now = time.monotonic()
    report = yield
    error = call.excinfo.value if call.excinfo else None
    # Only workers collect, and reports are all that arrives from one that later dies.
    if plan := item.config.stash.get(_UNSENT_PLAN, None):
        vars(report)["atf_plan"], item.config.stash[_UNSENT_PLAN] = plan, []
    trial = trial_of(item)
    is_ours = is_check(item) or trial.provider or isinstance(error, NotApplicable)
    if not is_ours or (report.passed and call.when != "call"):
        return report

    check = check_of(item)
    if isinstance(error, KnownDefect):
        failing = vars(report)["atf_unaccepted"] = [each.id for each in trial.failing(error)]
        met = dict.fromkeys([*failing, *(each.id for each in error.defects)])
        check.defect, *check.other_defects = met
    check.outcome, check.message = _outcome(report, error), _message(report, error)
    check.seconds = round(report.duration, 3)
    if check.outcome is Outcome.COULD_NOT_CHECK and isinstance(error, AtfError):
        report.longrepr = f"Could not check: {plain(str(error))}"

    history = trial.cluster.history if trial.cluster and call.when != "teardown" else History()
    check.jobs = list(dict.fromkeys((hold.job or hold).holder for hold in history.holds))
    every_node = item.get_closest_marker("atf_every_node") is not None
    marks, whose = blame.marks_of(check, history, trial.violations, every_node=every_node)
    if report.failed:
        violations = trial.violations if history.holds else []
        check.evidence = evidence.gather(item, error, violations, marks, now)
        check.evidence.blame = whose
        _add_sections(report, check, check.evidence)
    censor = Censor(os.environ)
    if call.when != "teardown" and (provider := trial.provider):
        check.shape = grid.shape_id(provider)
        vars(report)["atf_seen"] = stored.to_data(_seen(history, marks, provider), censor)
        if not isinstance(error, CannotRun):
            with contextlib.suppress(AtfError):
                _describe_cluster(item, provider, report, censor)
    vars(report)["atf_check"] = stored.to_data(check, censor)
    return report


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    if outcome_of(report) is Outcome.COULD_NOT_CHECK:
        return ("failed" if report.when == "call" else "error"), "?", "COULD NOT CHECK"
    return None


def _seen(history: History, marks: blame.Marks, provider: Provider) -> Seen:
    observed = history.observed
    seen = Seen(observed.warnings, [*provider.inventory.remarks, *observed.remarks])
    jobs: dict[tuple[str, int], dict[str, None]] = {}
    for hold in history.holds:
        for gpu in hold.allocation.devices:
            jobs.setdefault((hold.node.name, gpu), {})[(hold.job or hold).holder] = None
    for (node, index), mark in marks.items():
        behind = list(jobs.get((node, index), ()))
        seen.gpus.setdefault(node, []).append(Gpu(index, None, 0, mark, behind))
    for each in observed.cards:
        card = Card(each.gpu, each.uuid, each.model, each.megabytes, each.driver)
        seen.cards.setdefault(each.node, []).append(card)
    return seen


def _outcome(report: pytest.TestReport, error: BaseException | None) -> Outcome:
    if report.passed:
        return Outcome.RIGHT
    if report.skipped:
        return Outcome.KNOWN_DEFECT if hasattr(report, "wasxfail") else Outcome.NOT_APPLICABLE
    timed_out = isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout")
    is_verdict = error is None or isinstance(error, AssertionError | pytest.fail.Exception)
    return (
        Outcome.WRONG
        if is_verdict and not (timed_out or isinstance(error, CouldNotCheck))
        else Outcome.COULD_NOT_CHECK
    )


def _message(report: pytest.TestReport, error: BaseException | None) -> str:
    if report.passed:
        return ""
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if report.skipped or error is None:
        return str(getattr(report, "wasxfail", report.longrepr))
    speaks_for_itself = isinstance(error, AtfError | AssertionError | pytest.fail.Exception)
    text = str(error) if speaks_for_itself and str(error) else f"{type(error).__name__}: {error}"
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."


def _describe_cluster(
    item: pytest.Item, provider: Provider, report: pytest.TestReport, censor: Censor
) -> None:
    """Once for each shape. For a written report also after a failure, which may drain a node."""
    described, shape_id = item.config.stash.setdefault(_DESCRIBED, set()), grid.shape_id(provider)
    newer = {}
    if report.failed and setting(item.config, "report"):
        with contextlib.suppress(AtfError):
            newer = queries.nodes(provider.slurm)
    if newer or shape_id not in described:
        vars(report)["atf_shape"] = stored.to_data(grid.describe(provider, newer), censor)
        described.add(shape_id)


def _add_sections(report: pytest.TestReport, check: Check, found: Evidence) -> None:
    sections = {
        "the promise": [check.promise],
        "rules broken": found.rules_broken,
        "commands": found.commands,
        "what the tasks saw": found.variables,
        "the jobs' records": found.job_records,
    }
    report.sections += [
        (f"atf: {title}", plain("\n".join(lines)))
        for title, lines in sections.items()
        if any(lines)
    ]
