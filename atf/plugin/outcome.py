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
from atf.errors import AtUserLimit, CannotRun, CouldNotCheck, NotApplicable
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
    try:
        return (yield)
    except (NotApplicable, AtUserLimit, pytest.skip.Exception):
        trial_of(item).judge_skip()
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    trial, error = trial_of(item), None
    try:
        yield
    except (NotApplicable, AtUserLimit, pytest.skip.Exception):
        trial_of(item).judge_skip()
        raise
    except AssertionError as raised:
        if not trial.cluster:
            raise
        error = raised
    if trial.cluster:
        trial.judge(trial.cluster, error)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, NotApplicable | CouldNotCheck):
        vars(report).pop("wasxfail", None)  # a check that was not made has not failed as expected
        report.outcome = "failed"
    # A site's own test may be about that very limit, and must not pass by being skipped.
    if isinstance(error, NotApplicable) or (
        isinstance(error, AtUserLimit) and is_in_suite(item.path)
    ):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}")
    elif isinstance(error, defects.KnownDefect) and not trial_of(item).failing(error):
        report.outcome = "skipped"
        met = (f"known Slurm defect {each.id}: {each.description}" for each in error.defects)
        report.wasxfail = "; ".join(met)
    elif isinstance(error, CannotRun):
        item.session.shouldfail = "atf cannot go on"
    return report
