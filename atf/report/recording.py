"""Gives each check its outcome, and a failure the evidence that goes with it.

All of it is put on pytest's reports as JSON, since it must travel from xdist's workers.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator

import msgspec
import pytest

from atf.cluster.provider import Provider
from atf.defects import KnownDefect
from atf.errors import (
    AtfError,
    CannotRun,
    ControllerDown,
    CouldNotCheck,
    NotAnswered,
    NotApplicable,
)
from atf.plugin.clusters import clusters_of
from atf.plugin.collect import is_check
from atf.plugin.run import is_worker, run_of
from atf.plugin.trial import trial_of
from atf.report import grid
from atf.report.model import Card, Check, Gpu, Health, Mark, Outcome
from atf.report.naming import check_of
from atf.report.results import Seen
from atf.report.text import Censor, cleaned, plain
from atf.rules.history import History
from atf.suite import is_in_suite

_LONGEST_MESSAGE = 50_000
_UNSENT_PLAN = pytest.StashKey[str]()
_DESCRIBED = pytest.StashKey[set[str]]()


def plan_of(session: pytest.Session) -> str:
    """The checks that are to run, by pytest's ids for them."""
    return _json([(item.nodeid, check_of(item)) for item in filter(is_check, session.items)])


def pytest_collection_finish(session: pytest.Session) -> None:
    if is_worker(session.config):
        session.config.stash[_UNSENT_PLAN] = plan_of(session)


def pytest_assertrepr_compare(
    config: pytest.Config, op: str, left: object, right: object
) -> list[str] | None:
    item = run_of(config).item
    if op != "==" or item is None or not is_in_suite(item.path) or left == right:
        return None
    from atf.report.comparisons import explain

    return explain(item, left, right)


# The outermost, so that it sees what the core has made of the report.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    now = time.monotonic()
    report = yield
    error = call.excinfo.value if call.excinfo else None
    # Only workers collect, and reports are all that arrives from one that later dies.
    if (plan := item.config.stash.get(_UNSENT_PLAN, "[]")) != "[]":
        vars(report)["atf_plan"], item.config.stash[_UNSENT_PLAN] = plan, "[]"
    trial = trial_of(item)
    is_ours = is_check(item) or trial.provider or isinstance(error, NotApplicable)
    if not is_ours or (report.passed and call.when != "call"):
        return report

    check, unaccepted = check_of(item), []
    if isinstance(error, KnownDefect):
        unaccepted = [each.id for each in trial.failing(error)]
        met = dict.fromkeys([*unaccepted, *(each.id for each in error.defects)])
        check.defect, *check.other_defects = met
    check.outcome, check.message = _outcome(report, error), _message(report, error)
    check.seconds = round(report.duration, 3)
    if check.outcome is Outcome.COULD_NOT_CHECK and isinstance(error, AtfError):
        report.longrepr = f"Could not check: {plain(str(error))}"

    history = History()
    if trial.cluster and call.when != "teardown":
        history = trial.cluster.history
        jobs = [(hold.job or hold).holder for hold in history.holds]
        jobs += (job.known_id for job in trial.cluster.group.jobs if job.known_id)
        check.jobs, check.passed_over_gpus = (
            [*dict.fromkeys(jobs)],
            any(history.observed.passed_over),
        )
    marks = grid.marks_found(check, history)
    if report.failed:
        marks = _explain(item, report, check, error, history, now) or marks
    seen = Seen(check, unaccepted, stops_run=isinstance(error, CannotRun))
    seen.lost_controller = isinstance(error, ControllerDown | NotAnswered)
    if call.when != "teardown" and (provider := trial.provider):
        check.shape = grid.shape_id(provider)
        _add_findings(seen, history, marks)
        with contextlib.suppress(AtfError):
            _add_cluster(seen, item, provider, history)
    vars(report).update(atf_outcome=check.outcome.value, atf_seen=_json(seen))
    return report


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    if getattr(report, "atf_outcome", None) == Outcome.COULD_NOT_CHECK.value:
        return ("failed" if report.when == "call" else "error"), "?", "COULD NOT CHECK"
    return None


def _json(part: object) -> str:
    return msgspec.json.encode(cleaned(part, Censor(os.environ))).decode()


def _explain(
    item: pytest.Item,
    report: pytest.TestReport,
    check: Check,
    error: BaseException | None,
    history: History,
    now: float,
) -> grid.Marks:
    """Gives a failure its evidence. Returns the marks of a check that was wrong."""
    from atf.report import blame, evidence
    from atf.report.model import Blame

    violations = trial_of(item).violations if history.holds else []
    marks: grid.Marks = {}
    whose = Blame.UNKNOWN
    if check.outcome is Outcome.WRONG:
        marks, whose = blame.marks_of(check, history, violations, every_node=check.visits_nodes)
    check.evidence = evidence.gather(item, error, violations, marks, now)
    check.evidence.blame = whose
    report.sections += evidence.sections(check, check.evidence)
    return marks


def _add_findings(seen: Seen, history: History, marks: grid.Marks) -> None:
    observed = history.observed
    seen.warnings, seen.remarks = observed.warnings, [*observed.remarks]
    jobs: dict[tuple[str, int], dict[str, None]] = {}
    for hold in history.holds:
        for gpu in hold.allocation.devices:
            jobs.setdefault((hold.node.name, gpu), {})[(hold.job or hold).holder] = None
    for (node, index), mark in marks.items():
        left_out = observed.passed_over.get((node, index))
        why = left_out.why if left_out and mark is Mark(left_out.obstacle.value) else None
        behind = list(jobs.get((node, index), ()))
        seen.gpus.setdefault(node, []).append(Gpu(index, None, 0, mark, behind, why))
    for each in observed.cards:
        card = Card(each.gpu, each.uuid, each.model, each.megabytes, each.driver)
        seen.cards.setdefault(each.node, []).append(card)
    for node, said in observed.health.items():
        gpus = list(said.gpus)
        seen.health[node] = Health(said.command, gpus, said.exit_code, said.output, said.seconds)


def _add_cluster(seen: Seen, item: pytest.Item, provider: Provider, history: History) -> None:
    described, clusters = item.config.stash.setdefault(_DESCRIBED, set()), clusters_of(item.config)
    if seen.stops_run and not clusters.is_attached:
        return
    seen.remarks[:0] = provider.inventory.remarks
    seen.node_faults = dict(provider.node_faults)
    if (shape_id := grid.shape_id(provider)) not in described:
        seen.shape = grid.describe(provider)
        described.add(shape_id)
    names = {hold.node.name for hold in history.holds}
    if clusters.twin:  # which is gone when the run takes its last look
        names = set(provider.look_at(provider.inventory.gpu_nodes, anew=True))
    for name in names & provider.last_seen.keys():
        if outage := grid.outage(provider.last_seen[name]):
            seen.out[name] = outage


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
