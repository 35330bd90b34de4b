"""A run that fails on a site's cluster, or on its twin, quotes the findings that bear on it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from atf.cluster import attached
from atf.errors import AtfError
from atf.plugin.fixtures import NODES
from atf.plugin.like import site_folder
from atf.plugin.options import options_of
from atf.plugin.outcomes import outcome_of
from atf.plugin.session import clusters_of
from atf.slurm import hostlist
from atf.slurm.commands import is_unreachable

if TYPE_CHECKING:
    from atf.doctor.finding import Diagnosis, Finding

_NODE_LIST = re.compile(r"(?:[\w.-]|\[[0-9,-]{1,200}\])+")


class _Findings:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._failures: list[pytest.TestReport] = []
        self._used_a_cluster = self._passed_any = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if outcome_of(report):
            self._used_a_cluster = True
            self._passed_any |= report.passed
            self._failures += [report] * report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, exitstatus: int
    ) -> None:
        # Whoever pressed Ctrl-C wants no further questions put to the controller.
        if (exitstatus != pytest.ExitCode.INTERRUPTED or self._failures) and self.bearing:
            from atf.doctor import text

            terminalreporter.section("atf doctor: findings that bear on this run", "-")
            for line, colour in text.findings(self.bearing):
                terminalreporter.write_line(line, **({colour: True} if colour else {}))

    @cached_property
    def bearing(self) -> list[Finding]:
        has_failed = self._failures or (self._used_a_cluster and not self._passed_any)
        if not (has_failed and (diagnosis := self._diagnose())):
            return []
        from atf.doctor import exposure

        # A test that runs into a known defect says so itself.
        findings = [each for each in diagnosis.findings if not each.id.startswith(exposure.PREFIX)]
        if site_folder(self._config):
            return findings
        suspects = self._suspects()
        # A run that found no node to test on may have been robbed of it by any error.
        found_nodes = bool(self._failures) and all(map(_chosen, self._failures))
        return [
            finding
            for finding in findings
            if not finding.nodes
            or suspects.intersection(finding.nodes)
            or (finding.severity == "error" and not found_nodes)
        ]

    def _diagnose(self) -> Diagnosis | None:
        from atf.doctor import diagnose

        clusters = clusters_of(self._config)
        with contextlib.suppress(AtfError):
            if folder := site_folder(self._config):
                return diagnose.of_files(folder, clusters.version)
            if clusters.is_attached:
                slurm = attached.connect(options_of(self._config).site.query_rate)
                if any(is_unreachable(report.longreprtext) for report in self._failures[-1:]):
                    return diagnose.of_local_files(slurm.environment)
                return diagnose.of_cluster(slurm)
        return None

    def _suspects(self) -> set[str]:
        """The nodes that failed tests ran on, and every word of their messages that may be one."""
        names = {name for report in self._failures for name in _chosen(report)}
        for word in {w for each in self._failures for w in _NODE_LIST.findall(each.longreprtext)}:
            with contextlib.suppress(AtfError):
                names.update(hostlist.expand(word.rstrip(".")))
        return names


_FINDINGS = pytest.StashKey[_Findings]()


def findings_of(config: pytest.Config) -> list[Finding]:
    """The findings that bear on the run's failures. Ask once the last test has ended."""
    return config.stash[_FINDINGS].bearing


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_FINDINGS] = plugin = _Findings(config)
    config.pluginmanager.register(plugin)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if NODES in item.stash:
        # A plain attribute, since it must travel from xdist's workers.
        vars(report)["atf_chosen_nodes"] = [node.name for node in item.stash[NODES]]
    return report


def _chosen(report: pytest.TestReport) -> list[str]:
    return getattr(report, "atf_chosen_nodes", [])
