"""Gives each check one of five outcomes, and a failure the evidence that goes with it."""

from __future__ import annotations

import enum
from collections.abc import Generator

import pytest

from atf.checks.defects import KnownDefect
from atf.errors import AtfError, CannotRun, NotApplicable
from atf.jobs.cluster import Cluster
from atf.jobs.gate import GPU_VARIABLES
from atf.plugin.fixtures import CLUSTER
from atf.plugin.judging import VIOLATIONS
from atf.plugin.options import options_of
from atf.plugin.session import clusters_of


class Outcome(str, enum.Enum):
    RIGHT = "right"
    WRONG = "wrong"
    KNOWN_DEFECT = "known defect"
    NOT_APPLICABLE = "not applicable"
    COULD_NOT_CHECK = "could not check"


def outcome_of(report: pytest.TestReport) -> Outcome | None:
    """None for a test that uses no cluster, and for a set-up or clean-up that went well."""
    name = getattr(report, "atf_outcome", None)
    return Outcome(name) if name else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    error = call.excinfo.value if call.excinfo else None
    is_ours = item.get_closest_marker("atf") or CLUSTER in item.stash
    if isinstance(error, NotApplicable):
        is_ours, report.outcome = True, "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}")
    if not is_ours or (report.passed and call.when != "call"):
        return report

    if isinstance(error, KnownDefect) and _is_expected(item, error):
        report.outcome = "skipped"
        report.wasxfail = f"known Slurm defect {error.defect.id}: {error.defect.description}"
    outcome = _outcome(report, error)
    # Plain attributes, since they must travel from xdist's workers.
    vars(report)["atf_outcome"] = outcome.value
    if outcome is Outcome.COULD_NOT_CHECK and isinstance(error, AtfError):
        report.longrepr = f"Could not check: {error}"
    if isinstance(error, CannotRun):
        item.session.shouldfail = f"atf cannot go on: {str(error).splitlines()[0]}"
    if report.failed and CLUSTER in item.stash:
        _add_evidence(item, item.stash[CLUSTER], report)
    return report


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    if outcome_of(report) is Outcome.COULD_NOT_CHECK:
        return ("failed" if report.when == "call" else "error"), "?", "COULD NOT CHECK"
    return None


def _is_expected(item: pytest.Item, error: KnownDefect) -> bool:
    accepted = error.defect.id in options_of(item.config).accepted_defects
    return accepted or not clusters_of(item.config).is_attached


def _outcome(report: pytest.TestReport, error: BaseException | None) -> Outcome:
    if report.passed:
        return Outcome.RIGHT
    if report.skipped:
        return Outcome.KNOWN_DEFECT if hasattr(report, "wasxfail") else Outcome.NOT_APPLICABLE
    timed_out = isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout")
    is_verdict = error is None or isinstance(error, AssertionError | pytest.fail.Exception)
    return Outcome.WRONG if is_verdict and not timed_out else Outcome.COULD_NOT_CHECK


def _add_evidence(item: pytest.Item, cluster: Cluster, report: pytest.TestReport) -> None:
    seen = [
        f"{hold}, {view}: "
        + " ".join(f"{name}={view.env[name]}" for name in GPU_VARIABLES if name in view.env)
        for hold in cluster.history.holds
        for view in hold.views
    ]
    sections = {
        "rules broken": list(dict.fromkeys(map(str, item.stash.get(VIOLATIONS, [])))),
        "commands": cluster.history.commands,
        "what the tasks saw": seen,
        "the jobs' records": [job._record.text for job in cluster._roster.jobs if job._record],
    }
    report.sections += [
        (f"atf: {title}", "\n".join(lines)) for title, lines in sections.items() if lines
    ]
