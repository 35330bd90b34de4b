"""`--atf-report=DIR`, and the making of a run's report."""

from __future__ import annotations

import contextlib
import datetime
import os
import shlex
from pathlib import Path

import pytest

from atf import defects
from atf.cluster import attached
from atf.errors import AtfError
from atf.plugin.checks import typed_options
from atf.plugin.findings import findings_of
from atf.plugin.like import TWIN
from atf.plugin.results import Results
from atf.plugin.session import clusters_of
from atf.report import stored
from atf.report.model import Defect, Finding, Kind, Outcome, Report
from atf.report.text import Censor
from atf.sandbox import programs

_RUNS_NO_TEST = (
    "help", "markers", "collectonly", "setuponly", "setupplan", "showfixtures",
    "show_fixtures_per_test", "cacheshow",
)  # fmt: skip
_SELECTORS = {"-m": "markexpr", "-k": "keyword"}


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "write report.html, report.json and junit.xml in this folder"
    parser.getgroup("atf").addoption("--atf-report", metavar="DIR", help=text)


def gives_a_verdict(config: pytest.Config) -> bool:
    """False in a parallel worker, and where pytest only lists things."""
    is_worker = hasattr(config, "workerinput")
    return not is_worker and not any(config.getoption(name, None) for name in _RUNS_NO_TEST)


def folder_of(config: pytest.Config) -> Path | None:
    typed = config.getoption("atf_report")
    if typed == "":
        raise pytest.UsageError("--atf-report needs a folder")
    return config.invocation_params.dir / Path(typed).expanduser() if typed else None


def unfinished(config: pytest.Config, started: datetime.datetime) -> Report:
    """The report of a run that has only begun."""
    from importlib import metadata

    try:
        version = metadata.version("slurm-atf")
    except metadata.PackageNotFoundError:
        version = "not installed"
    selectors = ((flag, config.getoption(name)) for flag, name in _SELECTORS.items())
    options = [*(shlex.join(pair) for pair in selectors if pair[1]), *typed_options(config)]
    problems = ["it has not finished: it is still going, could not start, or was killed"]
    began = started.isoformat(timespec="seconds")
    return _censored(Report(version, began, options=options, problems=problems))


def finished(session: pytest.Session, results: Results, started: datetime.datetime) -> Report:
    config = session.config
    report = unfinished(config, started)
    report.seconds = round((datetime.datetime.now(started.tzinfo) - started).total_seconds(), 3)
    report.checks, report.shapes = list(results.checks.values()), results.shapes()
    report.problems = results.problems(session)
    report.kind = Kind.ATTACHED if clusters_of(config).is_attached else Kind.SANDBOX
    if twin := config.stash.get(TWIN, None):
        report.kind, report.left_out = Kind.TWIN, list(twin.left_out)
    report.slurm_version = _slurm_version(report)
    met = map(defects.find, sorted({check.defect for check in report.checks if check.defect}))
    report.defects = [Defect(each.id, each.description, each.way_out) for each in met]
    # Whoever pressed Ctrl-C wants no further questions put to the controller.
    has_failures = report.having(Outcome.WRONG) or report.having(Outcome.COULD_NOT_CHECK)
    if has_failures or not results.was_interrupted:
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
    return _censored(report)


def _slurm_version(report: Report) -> str | None:
    if report.shapes:
        return report.shapes[0].slurm_version
    with contextlib.suppress(AtfError):
        if report.kind is Kind.ATTACHED:
            return str(attached.client_version())
        if found := programs.find():
            return str(found.version)
    return None


def _censored(report: Report) -> Report:
    return stored.from_data(Report, stored.to_data(report, Censor(os.environ)))
