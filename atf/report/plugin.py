"""The end of a run: its last lines, its exit status and its report's files."""

from __future__ import annotations

import datetime
import re
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from atf.errors import BadInput
from atf.plugin.options import setting
from atf.plugin.run import is_worker, run_of
from atf.report import making, terminal, words
from atf.report.model import COULD_NOT_CHECK_STATUS, Outcome, Report, Verdict
from atf.report.recording import plan_of
from atf.report.results import Results
from atf.report.text import one_line, plain

if TYPE_CHECKING:
    from atf.report.outputs import Outputs

_LISTINGS = ("help", "markers", "showfixtures", "show_fixtures_per_test", "cacheshow")
_NO_TEST_RUNS = ("collectonly", "setuponly", "setupplan")
_OUTPUTS = ("report", "metrics", "earlier", "max_age")
# What pytest itself writes to a terminal: its colours, and a return to the start of the line.
_PYTESTS_OWN = re.compile(r"(\x1b\[(?:(?:0?[0-4]|[39][0-9]|49);?)+m|^\r|\r$)")


class _Verdict:
    def __init__(self, config: pytest.Config, started: str, outputs: Outputs | None) -> None:
        self._outputs = outputs
        self._is_command = config.getoption("atf_command")
        self._is_brief = self._is_command and config.getoption("tbstyle") == "no"
        self._report = outputs.report if outputs else Report("", started)
        self._results: Results | None = None

    # After the clusters are closed, and before the terminal's summary.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        results, report = Results(run_of(session.config), plan_of(session)), self._report
        if not (results.checks or self._outputs or self._is_command):
            return
        self._results = results
        making.finish(report, session, results)
        making.censor(report)
        if self._outputs:
            self._outputs.finish(results)
        if report.verdict is Verdict.PASSED:
            return
        if setting(session.config, "detailed_status"):
            session.exitstatus = 1 if report.verdict is Verdict.FAILED else COULD_NOT_CHECK_STATUS
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        yield
        if not self._results:
            return
        report, out = self._report, terminalreporter
        if self._results.doctor_says:
            out.section("atf doctor: findings that bear on this run", "-")
        for line, colour in self._results.doctor_says:
            out.write_line(line, **({colour: True} if colour else {}))
        out.section(one_line(f"atf verdict: {words.cluster(report)}", 200))
        for line, colour in terminal.details(report, is_brief=self._is_brief):
            out.write_line(line, **({colour: True} if colour else {}))
        if self._outputs and self._outputs.page:
            out.write_line(f"Report: {self._outputs.page}")
        line, colour = terminal.conclusion(report)
        out.write_line(line, bold=True, **{colour: True})
        if not self._results.other_failures and (self._is_command or not _pytest_agrees(report)):
            _silence(out.config)


def _pytest_agrees(report: Report) -> bool:
    """pytest knows only passed and failed tests, and nothing of the cluster as a whole."""
    is_whole = not (report.problems or report.having(Outcome.COULD_NOT_CHECK))
    return is_whole and (report.verdict is Verdict.PASSED or bool(report.having(Outcome.WRONG)))


def _silence(config: pytest.Config) -> None:
    """The verdict has the last word: no tally of pytest's, and no banner of exclamation marks."""
    vars(config.get_terminal_writer())["write"] = lambda *_, **__: None


def _spell_out_control_characters(config: pytest.Config) -> None:
    """A failure quotes what jobs and nodes said, which must not act on the reader's terminal."""
    writer = config.get_terminal_writer()
    write = writer.write

    def write_plainly(text: str, **options: Any) -> None:
        parts = _PYTESTS_OWN.split(text) if writer.hasmarkup or text[:1] == "\r" else [text]
        write("".join(part if at % 2 else plain(part) for at, part in enumerate(parts)), **options)

    vars(writer)["write"] = write_plainly


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    is_listing = any(config.getoption(name, None) for name in _LISTINGS)
    if is_worker(config) or is_listing or setting(config, "dry_run"):
        return
    started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    runs_tests, outputs = not any(config.getoption(name, None) for name in _NO_TEST_RUNS), None
    if any(setting(config, name) for name in _OUTPUTS):
        from atf.report.outputs import Outputs

        try:
            outputs = Outputs(config, started, runs_tests=runs_tests)
        except BadInput as error:
            raise pytest.UsageError(str(error)) from None
    if runs_tests:
        config.pluginmanager.register(_Verdict(config, started, outputs))
    if runs_tests and config.getoption("atf_command") and config.getoption("tbstyle") == "no":
        from atf.report.progress import Progress

        config.pluginmanager.register(Progress())


def pytest_terminal_summary(config: pytest.Config) -> None:
    if setting(config, "dry_run") and not run_of(config).collection_errors:
        _silence(config)


def pytest_plugin_registered(plugin: object) -> None:
    if isinstance(plugin, pytest.TerminalReporter):
        _spell_out_control_characters(plugin.config)
