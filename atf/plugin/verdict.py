"""The last lines of a run, and its exit status."""

from __future__ import annotations

from collections import Counter

import pytest

from atf.plugin.outcomes import Outcome, outcome_of


class _Verdict:
    def __init__(self) -> None:
        self._outcomes: Counter[Outcome] = Counter()
        self._skips: Counter[str] = Counter()

    @property
    def _checked_nothing(self) -> bool:
        return bool(self._outcomes) and set(self._outcomes) <= {
            Outcome.NOT_APPLICABLE,
            Outcome.KNOWN_DEFECT,
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if outcome := outcome_of(report):
            self._outcomes[outcome] += 1
            if isinstance(report.longrepr, tuple | list):
                self._skips[report.longrepr[2].removeprefix("Skipped: ")] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._checked_nothing and not hasattr(session.config, "workerinput"):
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._checked_nothing:
            why = "; ".join(reason for reason, _ in self._skips.most_common(3))
            terminalreporter.write_line(f"atf: nothing was checked: {why}", red=True, bold=True)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Verdict())
