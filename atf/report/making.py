"""The making of a run's report."""

from __future__ import annotations

import contextlib
import datetime
import os
import pwd
import shlex
import socket

import pytest

from atf import defects
from atf.cluster import attached
from atf.cluster.kind import ClusterKind
from atf.doctor.plugin import findings_of, hidden_by_twin
from atf.errors import AtfError
from atf.plugin.clusters import clusters_of
from atf.plugin.options import setting
from atf.plugin.run import run_of
from atf.report import blame, stored, words
from atf.report.model import NO_CARD, Defect, Finding, Mark, Outcome, Report, Verdict
from atf.report.naming import typed_options
from atf.report.results import Results
from atf.report.text import Censor
from atf.sandbox import programs

_SELECTORS = {"-m": "markexpr", "-k": "keyword"}


def unfinished(config: pytest.Config, started: datetime.datetime) -> Report:
    """The report of a run that has only begun."""
    from importlib import metadata

    try:
        version = metadata.version("slurm-atf")
    except metadata.PackageNotFoundError:
        version = "not installed"
    selectors = ((flag, config.getoption(name)) for flag, name in _SELECTORS.items())
    options = [*(shlex.join(pair) for pair in selectors if pair[1]), *typed_options(config)]
    problems = ["it has not finished: it is still going, ran no test, or was killed"]
    began = started.isoformat(timespec="seconds")
    report = Report(version, began, options=options, problems=problems)
    report.user, report.host = str(os.getuid()), socket.gethostname()
    with contextlib.suppress(KeyError):  # a container may not know its user
        report.user = pwd.getpwuid(os.getuid()).pw_name
    report.note = setting(config, "note") or None
    return _censored(report)


def finished(session: pytest.Session, results: Results, started: datetime.datetime) -> Report:
    config = session.config
    report = unfinished(config, started)
    report.seconds = round((datetime.datetime.now(started.tzinfo) - started).total_seconds(), 3)
    report.checks, report.shapes = list(results.checks.values()), results.shapes()
    report.problems = results.problems(session)
    report.kind, report.left_out = clusters_of(config).kind, clusters_of(config).left_out
    report.slurm_version = _slurm_version(report)
    if report.site:
        blame.settle(report.checks, words.marked(report.site, Mark.WRONG))
    report.warnings, report.remarks = results.warnings, results.remarks
    report.remarks += _why_no_card(report)
    ids = {each for check in report.checks for each in (check.defect, *check.other_defects) if each}
    report.defects = [
        Defect(each.id, each.description, each.way_out, each.id not in results.unaccepted_defects)
        for each in map(defects.find, sorted(ids))
    ]
    # Whoever pressed Ctrl-C wants no further questions put to the controller.
    has_failures = report.having(Outcome.WRONG) or report.having(Outcome.COULD_NOT_CHECK)
    if has_failures or run_of(config).interruption is None:
        report.findings = [
            Finding(
                each.id,
                each.severity,
                each.cause,
                each.fix,
                str(each.place) if each.place else None,
                list(each.nodes),
                each.slurm_says,
            )
            for each in findings_of(config)
        ]
    if report.verdict is Verdict.PASSED:
        report.problems += hidden_by_twin(config)
    return _censored(report)


def _why_no_card(report: Report) -> list[str]:
    """The remark for a run in which no check has spoken of the cards."""
    has_cards = any(node.cards for shape in report.shapes for node in shape.nodes)
    if has_cards or not report.shapes or any(NO_CARD in each for each in report.remarks):
        return []
    if report.verdict is Verdict.FAILED:  # a card may have been asked, and not have answered
        return []
    return [f"{NO_CARD}: none of the checks that were made asks one"]


def _slurm_version(report: Report) -> str | None:
    if report.shapes:
        return report.shapes[0].slurm_version
    with contextlib.suppress(AtfError):
        if report.kind is ClusterKind.ATTACHED:
            return str(attached.client_version())
        if found := programs.find():
            return str(found.version)
    return None


def _censored(report: Report) -> Report:
    return stored.from_data(Report, stored.to_data(report, Censor(os.environ)))
