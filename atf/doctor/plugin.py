"""A run that fails on a site's cluster, or on its twin, quotes the findings that bear on it.

A twin leaves out keys that may stop the site's daemons, so its run always quotes the errors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from atf.cluster import attached
from atf.errors import AtfError
from atf.plugin.clusters import clusters_of
from atf.plugin.options import path
from atf.plugin.run import run_of
from atf.plugin.trial import trial_of
from atf.slurm import hostlist
from atf.slurm.answers import is_unreachable

if TYPE_CHECKING:
    from atf.doctor.finding import Diagnosis, Finding


class _Findings:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @cached_property
    def _checks(self) -> list[pytest.TestReport]:
        return [report for report in run_of(self._config).reports if hasattr(report, "atf_check")]

    @property
    def _failures(self) -> list[pytest.TestReport]:
        return [report for report in self._checks if report.failed]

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
        has_failed = self._failures or (
            self._checks and not any(each.passed for each in self._checks)
        )
        is_twin = bool(self._checks and path(self._config, "like"))
        if not ((has_failed or is_twin) and (diagnosis := self._diagnose())):
            return []
        from atf.doctor import access, exposure

        # A test that runs into a known defect, or a GPU that is not confined, says so itself.
        known = exposure.PREFIX, access.UNCONFINED.id
        findings = [each for each in diagnosis.findings if not each.id.startswith(known)]
        if is_twin:
            return [each for each in findings if has_failed or each.severity == "error"]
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
            if folder := path(self._config, "like"):
                return diagnose.of_files(folder, clusters.version, diagnose.at_hand())
            if clusters.is_attached:
                slurm = attached.connect(clusters.site.query_rate)
                if any(is_unreachable(report.longreprtext) for report in self._failures[-1:]):
                    return diagnose.of_local_files(slurm.environment)
                return diagnose.of_cluster(slurm)
        return None

    def _suspects(self) -> set[str]:
        """The nodes that failed tests ran on, and every word of their messages that may be one."""
        names = {name for report in self._failures for name in _chosen(report)}
        return names.union(*(hostlist.named_in(each.longreprtext) for each in self._failures))


_FINDINGS = pytest.StashKey[_Findings]()


def findings_of(config: pytest.Config) -> list[Finding]:
    """The findings that bear on the run's failures. Ask once the last test has ended."""
    return config.stash[_FINDINGS].bearing


def hidden_by_twin(config: pytest.Config) -> list[str]:
    """Why a twin that works does not show that the site would. It makes up a missing gres.conf."""
    from atf.doctor.counts import NO_GPU_LINE

    return [
        f"the site's own files would not work: {each.place or each.id}: {each.cause}"
        for each in (findings_of(config) if path(config, "like") else ())
        if each.surely_stops_node and each.id != NO_GPU_LINE.id
    ]


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_FINDINGS] = plugin = _Findings(config)
    config.pluginmanager.register(plugin)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if nodes := trial_of(item).nodes:
        # A plain attribute, since it must travel from xdist's workers.
        vars(report)["atf_chosen_nodes"] = [node.name for node in nodes]
    return report


def _chosen(report: pytest.TestReport) -> list[str]:
    return getattr(report, "atf_chosen_nodes", [])
