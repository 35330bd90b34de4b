"""The progress of `atf test`, in words, in place of pytest's letters."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

_SECONDS_BETWEEN_LINES = 30
"""In a log. A terminal has one line that changes."""
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._session: pytest.Session | None = None
        self._ended = 0
        self._last_line = time.monotonic()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        category, _, _ = yield
        return category, "", ""

    def pytest_runtest_logfinish(self) -> None:
        self._ended += 1
        line = (
            f"{self._ended} of {self._session.testscollected if self._session else 0} checks done"
        )
        if sys.stdout.isatty():
            print(f"{_CLEAR_LINE}{line}", end="", flush=True)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(line, flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if sys.stdout.isatty():
            print(_CLEAR_LINE, end="", flush=True)
