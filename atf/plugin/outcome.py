"""Runs each test, and tells pytest what its error means: a skip, an xfail, or the run's end."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from atf import defects
from atf.errors import AtUserLimit, CannotRun, CouldNotCheck, NotApplicable, Outcome
from atf.judge import outcome_of
from atf.plugin.clusters import clusters_of
from atf.plugin.collect import is_check
from atf.plugin.run import is_worker
from atf.plugin.trial import trial_of
from atf.suite import is_in_suite


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Parallel workers take turns on an attached cluster and on real GPUs, which they share."""
    config = item.config
    on_site = is_check(item) and clusters_of(config).is_attached
    with contextlib.ExitStack() as stack:
        if is_worker(config) and (on_site or item.get_closest_marker("atf_real_gpus")):
            shared_folder = os.open(Path(config.option.basetemp).parent, os.O_RDONLY)
            stack.callback(os.close, shared_folder)
            fcntl.flock(shared_folder, fcntl.LOCK_EX)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if sys.flags.optimize and is_check(item):
        raise CannotRun("Python skips assertions under -O or PYTHONOPTIMIZE; run without it")
    with trial_of(item).blaming_slurm():
        try:
            return (yield)
        except (NotApplicable, AtUserLimit, pytest.skip.Exception):
            trial_of(item).conclude_skip()
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    trial, error = trial_of(item), None
    with trial.blaming_slurm():
        try:
            yield
        except (NotApplicable, AtUserLimit, pytest.skip.Exception):
            trial.conclude_skip()
            raise
        except (AssertionError, pytest.fail.Exception) as raised:
            if not (trial.provider or trial.doubt) or _is_pytests_own(raised):
                raise
            error = raised
        if trial.provider or error:
            trial.conclude(error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    error = call.excinfo.value if call.excinfo else None
    trial_of(item).outcome = outcome = _outcome(item, report, error)
    if isinstance(error, NotApplicable | CouldNotCheck):
        vars(report).pop("wasxfail", None)  # a check that was not made has not failed as expected
        report.outcome = "failed"
        if outcome is Outcome.NOT_APPLICABLE:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}")
    elif isinstance(error, defects.KnownDefect) and outcome is Outcome.KNOWN_DEFECT:
        report.outcome = "skipped"
        met = (f"known Slurm defect {each.id}: {each.description}" for each in error.defects)
        report.wasxfail = "; ".join(met)
    if isinstance(error, CannotRun):
        item.session.shouldfail = "atf cannot go on"
    return report


def _outcome(item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> Outcome:
    """The judge's, with what only pytest and the run's options know."""
    # A site's own test may be about that very limit, and must not pass by being skipped.
    if isinstance(error, AtUserLimit) and is_in_suite(item.path):
        return Outcome.NOT_APPLICABLE
    if isinstance(error, NotApplicable | CouldNotCheck):
        return outcome_of(error)
    if report.skipped:  # by pytest's own skip or xfail
        return Outcome.KNOWN_DEFECT if hasattr(report, "wasxfail") else Outcome.NOT_APPLICABLE
    if isinstance(error, defects.KnownDefect) and trial_of(item).failing(error):
        return Outcome.WRONG
    if isinstance(error, pytest.fail.Exception) and not _is_pytests_own(error):
        return Outcome.WRONG
    return Outcome.WRONG if report.failed and error is None else outcome_of(error)


def _is_pytests_own(error: BaseException) -> bool:
    """Whether it is `pytest.xfail()` or pytest-timeout's, which look like `pytest.fail()`."""
    timed_out = isinstance(error, pytest.fail.Exception) and str(error).startswith("Timeout")
    return timed_out or isinstance(error, pytest.xfail.Exception)
