"""The end of a run: its last lines, its exit status and its report's files."""

from __future__ import annotations

import datetime
from collections.abc import Generator

import pytest

from atf.errors import BadInput
from atf.plugin.options import path
from atf.plugin.run import is_worker, run_of
from atf.report import stored, terminal, words
from atf.report.making import finished, unfinished
from atf.report.model import Report, Verdict
from atf.report.recording import plan_of
from atf.report.results import Results
from atf.report.text import one_line

_LISTINGS = ("help", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
_DRY_RUNS = ("collectonly", "setuponly", "setupplan")


class _Verdict:
    def __init__(self, config: pytest.Config) -> None:
        self._started = datetime.datetime.now(datetime.timezone.utc)
        self._folder = path(config, "report")
        self._report: Report | None = None
        self._whereabouts: str | None = None
        if self._folder:
            # However this run ends, an earlier one's report must not be taken for its own.
            self._write(unfinished(config, self._started))

    # After the clusters are closed, and before the terminal's summary.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        results = Results(run_of(session.config), plan_of(session))
        if not (results.checks or self._folder):
            return
        self._report = report = finished(session, results, self._started)
        try:
            self._write(report)
        except BadInput as error:
            self._whereabouts = None
            report.problems.append(str(error))
        if report.verdict is not Verdict.PASSED:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        yield
        if not (report := self._report):
            return
        terminalreporter.section(one_line(f"atf verdict: {words.cluster(report)}", 200))
        for line, colour in terminal.details(report):
            terminalreporter.write_line(line, **({colour: True} if colour else {}))
        if self._whereabouts:
            terminalreporter.write_line(f"Report: {self._whereabouts}")
        line, colour = terminal.conclusion(report)
        terminalreporter.write_line(line, bold=True, **{colour: True})

    def _write(self, report: Report) -> None:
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
        raise pytest.UsageError(f"--atf-report: {error}") from None
