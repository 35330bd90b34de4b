"""The making of a run's report."""

from __future__ import annotations

import contextlib
import os

import pytest

from atf import defects
from atf.cluster import attached
from atf.cluster.kind import ClusterKind
from atf.errors import AtfError
from atf.plugin.clusters import clusters_of
from atf.plugin.run import run_of
from atf.report import nodes, words
from atf.report.model import NO_CARD, Defect, Outcome, Report, Verdict
from atf.report.results import Results
from atf.report.text import Censor, cleaned


def finish(report: Report, session: pytest.Session, results: Results) -> None:
    """Fills in the report of a run whose last job has ended."""
    config = session.config
    clusters = clusters_of(config)
    report.checks, report.shapes = list(results.checks.values()), results.shapes()
    report.kind, report.left_out = clusters.kind, clusters.left_out
    report.slurm_version = _slurm_version(report)
    report.warnings, report.remarks = [*results.warnings], [*results.remarks]
    report.problems = _problems(session, results)
    if report.site and clusters.is_attached and results.may_ask_controller:
        try:
            slurm = attached.connect(clusters.site.query_rate)
            results.out |= nodes.last_look(slurm, report.site, clusters.site.queue_wait)
        except AtfError as error:
            report.problems.append(f"the nodes' state after the last job is unknown: {error}")
    nodes.account_for(report, results)
    ids = {each for check in report.checks for each in (check.defect, *check.other_defects) if each}
    report.defects = [
        Defect(each.id, each.description, each.way_out, each.id not in results.unaccepted_defects)
        for each in map(defects.find, sorted(ids))
    ]
    if report.checks and (report.verdict is not Verdict.PASSED or clusters.twin):
        from atf.report import findings

        findings.add(report, config, results)
    report.remarks += _why_no_card(report)


def censor(report: Report) -> None:
    """The shapes and the checks were censored where they were recorded."""
    shapes, report.shapes = report.shapes, []
    cleaned(report, Censor(os.environ)).shapes = shapes


def _problems(session: pytest.Session, results: Results) -> list[str]:
    run = run_of(session.config)
    problems = list(dict.fromkeys(map(_not_collected, run.collection_errors)))
    problems += ["a parallel worker ended before its time"] * run.lost_a_worker
    outcomes = {check.outcome for check in results.checks.values()}
    stop = session.shouldfail or session.shouldstop or run.interruption
    if run.interruption == "":
        problems.append("it was interrupted")
    elif Outcome.NOT_RUN in outcomes and results.stopped_by:
        problems.append("it stopped early, since no later check could have been made either")
    elif Outcome.NOT_RUN in outcomes or (stop and not outcomes):
        problems.append(f"it stopped early{f': {stop}' if stop else ''}")
    if others := [*results.other_failures]:
        problems.append(f"{words.count(len(others), 'other test')} failed: {', '.join(others[:3])}")
    explained = problems or outcomes & {Outcome.WRONG, Outcome.COULD_NOT_CHECK}
    status = int(session.exitstatus)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not explained:
        problems.append(f"pytest ended with status {status}; its output says why")
    return problems


def _not_collected(report: pytest.CollectReport) -> str:
    last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
    return f"{report.nodeid or 'tests'} could not be collected: {last_line}"


def _why_no_card(report: Report) -> list[str]:
    """The remark for a run in which no check has spoken of the cards."""
    has_cards = any(node.cards for shape in report.shapes for node in shape.nodes)
    if has_cards or not report.shapes or any(NO_CARD in each for each in report.remarks):
        return []
    if report.verdict is not Verdict.PASSED:  # a card may have been asked, and not have answered
        return []
    return [f"{NO_CARD}: none of the checks that were made asks one"]


def _slurm_version(report: Report) -> str | None:
    if report.shapes:
        return report.shapes[0].slurm_version
    with contextlib.suppress(AtfError):
        if report.kind is ClusterKind.ATTACHED:
            return str(attached.client_version())
        from atf.sandbox import programs

        if found := programs.find():
            return str(found.version)
    return None
