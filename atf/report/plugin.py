"""The end of a run: its last lines, its exit status and its report's files."""

from __future__ import annotations

import datetime
import os
from collections.abc import Generator
from typing import Any

import pytest

from atf.errors import BadInput
from atf.plugin.options import path, paths, setting
from atf.plugin.run import is_worker, run_of
from atf.report import past, stored, terminal, words
from atf.report.making import finished, unfinished
from atf.report.model import COULD_NOT_CHECK_STATUS, Report, Verdict
from atf.report.recording import plan_of
from atf.report.results import Results
from atf.report.text import one_line

_PROGRESS_MARKS = 60
_LISTINGS = ("help", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
_DRY_RUNS = ("collectonly", "setuponly", "setupplan")


class _Verdict:
    def __init__(self, config: pytest.Config) -> None:
        self._started = datetime.datetime.now(datetime.timezone.utc)
        self._folder = path(config, "report")
        self._is_brief = config.getoption("atf_command") and config.getoption("tbstyle") == "no"
        self._session: pytest.Session | None = None
        self._ended = 0
        self._metrics = path(config, "metrics")
        self._earlier = past.Earlier()
        self._report: Report | None = None
        self._whereabouts: str | None = None
        try:
            self._earlier.read(paths(config, "earlier"))
        finally:
            # However this run ends, an earlier one's report must not be taken for its own.
            report = unfinished(config, self._started)
            report.past = self._earlier.carried_on(report)
            self._write(report)
        self._max_age = past.parse_age(text) if (text := setting(config, "max_age")) else None
        if self._metrics and not os.access(self._metrics.parent, os.W_OK):
            raise BadInput(f"--atf-metrics: cannot write in {self._metrics.parent}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_runtest_logfinish(self) -> None:
        self._ended += 1

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """Thins out the progress of a long run to one line. Every failure shows."""
        category, letter, word = yield
        if self._is_brief and self._session and not report.failed:
            tests_per_mark = 1 + self._session.testscollected // _PROGRESS_MARKS
            letter = "" if self._ended % tests_per_mark else letter
        return category, letter, word

    # After the clusters are closed, and before the terminal's summary.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        config = session.config
        results = Results(run_of(config), plan_of(session))
        if not (results.checks or self._folder or self._metrics or config.getoption("atf_command")):
            return
        self._report = report = finished(session, results, self._started)
        report.past = self._earlier.carried_on(report)
        report.remarks += self._earlier.remarks
        report.problems += past.overdue(report, self._max_age) if self._max_age else []
        for write in (self._write_metrics, self._write):
            try:
                write(report)
            except BadInput as error:
                report.problems.append(str(error))
        if report.verdict is Verdict.PASSED:
            return
        if setting(config, "detailed_status"):
            session.exitstatus = 1 if report.verdict is Verdict.FAILED else COULD_NOT_CHECK_STATUS
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        yield
        if not (report := self._report):
            return
        terminalreporter.section(one_line(f"atf verdict: {words.cluster(report)}", 200))
        for line, colour in terminal.details(report, is_brief=self._is_brief):
            terminalreporter.write_line(line, **({colour: True} if colour else {}))
        if self._whereabouts:
            terminalreporter.write_line(f"Report: {self._whereabouts}")
        line, colour = terminal.conclusion(report)
        terminalreporter.write_line(line, bold=True, **{colour: True})

    def _write_metrics(self, report: Report) -> None:
        if self._metrics:
            from atf.report import metrics

            metrics.write(report, self._metrics)

    def _write(self, report: Report) -> None:
        self._whereabouts = None
        if self._folder:
            from atf.report import folder

            folder.write(report, self._folder)
            self._whereabouts = str(self._folder / folder.PAGE_NAME)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if is_worker(config) or any(config.getoption(name, None) for name in _LISTINGS):
        return
    folder = path(config, "report")
    try:
        if not any(config.getoption(name, None) for name in _DRY_RUNS):
            config.pluginmanager.register(_Verdict(config))
        elif folder and (folder / stored.FILE_NAME).exists():
            _Verdict(config)  # which marks the report there as not this run's
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
