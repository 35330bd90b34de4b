"""Wakes the plugin once a run uses atf, and keeps what it must know then. PYTEST_DONT_REWRITE

xdist's controller collects nothing, so it may learn of atf only from a worker's report.
"""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any

import pytest

from atf.plugin.options import OPTIONS, setting

# The report comes early, so that a bad option leaves no earlier run's verdict in its folder.
_PLUGINS = (
    "atf.plugin.workers",
    "atf.report.plugin",
    "atf.plugin.clusters",
    "atf.plugin.collect",
    "atf.plugin.outcome",
    "atf.report.recording",
)


@dataclass(eq=False)
class Run:
    config: pytest.Config
    is_awake: bool = False
    reports: list[pytest.TestReport] = field(default_factory=list)
    """Those that failed, and those on which a plugin has put an attribute `atf_...`."""
    collection_errors: list[pytest.CollectReport] = field(default_factory=list)
    interruption: str | None = None
    """Empty for Ctrl-C."""
    workers: list[Any] = field(default_factory=list)
    lost_a_worker: bool = False
    item: pytest.Item | None = None
    """The test that runs now."""

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = True
            self._load_plugins()

    def load(self, name: str) -> None:
        """Adds a tool's plugin, once the run is seen to use that tool."""
        self.wake()
        if not self.config.pluginmanager.has_plugin(name):
            self.config.pluginmanager.register(importlib.import_module(name), name)

    def _load_plugins(self) -> None:
        for name in _PLUGINS:
            self.load(name)
        if self.config.getoption("atf_like") is not None or setting(self.config, "like"):
            self.load("atf.doctor.twin_plugin")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        if obj is sys.modules["atf"] or "atf.functions" in sys.modules:
            self.load("atf.functions.plugin")
        elif "atf.errors" in sys.modules:
            self.wake()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        names = (*getattr(item, "fixturenames", ()), *(mark.name for mark in item.iter_markers()))
        if any(name in ("atf", "_atf_cluster") or name.startswith("atf_") for name in names):
            self.wake()
        if item.get_closest_marker("atf_real_gpus"):
            self.load("atf.gpu.plugin")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item = item

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_ours = any(name.startswith("atf_") for name in vars(report))
        if is_ours or report.failed:
            self.reports.append(report)
        if is_ours:
            self.wake()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collection_errors += [report] * report.failed

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interruption = str(excinfo.value)
        if self.is_awake:  # it may have come in the middle of that
            self._load_plugins()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self, node: object) -> None:
        self.workers.append(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self.lost_a_worker |= bool(error)


_RUN = pytest.StashKey[Run]()
RUNNING: list[Run] = []
"""For code that is given no pytest object. The last is the innermost."""


def run_of(config: pytest.Config) -> Run:
    if _RUN not in config.stash:
        config.stash[_RUN] = run = Run(config)
        config.pluginmanager.register(run)
        RUNNING.append(run)
        config.add_cleanup(lambda: RUNNING.remove(run))
    return config.stash[_RUN]


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def leads_workers(config: pytest.Config) -> bool:
    return config.getoption("dist", "no") != "no" and not is_worker(config)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    run = run_of(config)
    is_given = (setting(config, n) or config.getoption(f"atf_{n}") == "" for n in OPTIONS)
    if config.getoption("atf_command") or any(is_given):
        run.wake()
