"""A run's files: the earlier reports that it goes by, and the report and metrics that it leaves."""

from __future__ import annotations

import contextlib
import datetime
import os
from pathlib import Path

import pytest

from atf.cluster import attached
from atf.cluster.kind import ClusterKind
from atf.errors import AtfError, BadInput
from atf.plugin.clusters import clusters_of
from atf.plugin.options import path, paths, setting
from atf.report import drift, folder, invocation, past, stored
from atf.report.model import Shape
from atf.report.results import Results
from atf.report.text import Censor, cleaned

_UNFINISHED = "it has not finished: it is still going, ran no test, or was killed"


class Outputs:
    """Raises BadInput. However the run ends, no earlier verdict is left to pass for its own."""

    def __init__(self, config: pytest.Config, started: str, *, runs_tests: bool) -> None:
        self.report = cleaned(invocation.describe(config, started), Censor(os.environ))
        self.report.problems = [_UNFINISHED]
        self.page: Path | None = None
        self._config = config
        self._folder, self._metrics = path(config, "report"), path(config, "metrics")
        if not runs_tests:
            is_there = self._folder and (self._folder / stored.FILE_NAME).exists()
            self._folder, self._metrics = self._folder if is_there else None, None
        config.add_cleanup(self._leave_no_old_metrics)
        self._earlier = past.Earlier(started)
        try:
            self._earlier.read(paths(config, "earlier"))
        finally:
            self._earlier.carry_on(self.report)
            self._write_report()
            self.report.past = []
        self._max_age = past.parse_age(text) if (text := setting(config, "max_age")) else None
        if self._max_age is not None and not setting(config, "earlier"):
            raise BadInput("--atf-max-age needs --atf-earlier, the reports that it is to go by")
        if self._metrics:
            from atf.report import metrics

            metrics.require_writable(self._metrics)
        # `atf nightly` names the file, which is missing on the night that writes down the site.
        file = config.getoption("atf_accepted", None)
        self._is_first_night = bool(file) and not Path(file).exists()
        self._accepted = self._read_accepted(Path(file)) if file and Path(file).exists() else None

    def finish(self, results: Results) -> None:
        report = self.report
        began = datetime.datetime.fromisoformat(report.started)
        report.seconds = round((datetime.datetime.now(began.tzinfo) - began).total_seconds(), 3)
        if report.site and report.kind is ClusterKind.ATTACHED and results.may_ask_controller:
            self._look_for_drift(report.site)
        self._go_by_the_past()
        for write in (self._write_metrics, self._write_report):
            try:
                write()
            except BadInput as error:
                report.problems.append(str(error))
        if self._folder and not self.page:
            self._leave_no_old_metrics()  # they must tell that the report is lost
        self._metrics = None

    def _read_accepted(self, file: Path) -> Shape:
        report = stored.load(file)
        if not (site := report.site):
            raise BadInput(f"{file} describes no cluster. Run `atf nightly` with --accept.")
        for node in site.nodes:
            node.gpus, node.cards = [], []
        self.report.accepted = report.started
        return site

    def _look_for_drift(self, site: Shape) -> None:
        report, accepted = self.report, self._accepted
        try:
            slurm = attached.connect(clusters_of(self._config).site.query_rate)
            drift.record_limits(site, slurm, report.user or "")
        except AtfError as error:
            report.problems.append(f"the defaults and limits could not be read: {error}")
            return
        censor = Censor(os.environ)
        site.limits, site.accounting = (
            cleaned(site.limits, censor),
            cleaned(site.accounting, censor),
        )
        if site.accounting is None:
            text = "sacctmgr gave no answer, so the limits of QOS and associations are not known"
            (report.problems if accepted and accepted.accounting else report.remarks).append(text)
        report.faults += drift.faults(accepted, site) if accepted else []

    def _go_by_the_past(self) -> None:
        report, earlier = self.report, self._earlier
        earlier.carry_on(report)
        report.faults += past.unresolved(report)
        if not self._is_first_night:
            report.remarks += [f"there is no earlier report in {each}" for each in earlier.missing]
        if self._max_age is None:
            report.remarks += earlier.ahead
            return
        cure = "A clock was wrong, so --atf-max-age counts from now."
        report.problems += [f"{each}. {cure}" for each in earlier.ahead]
        report.problems += past.overdue(report, self._max_age)
        if not (self._is_first_night or earlier.has_read_any) and (gpus := past.not_right(report)):
            report.problems.append(
                f"{gpus}: not checked now, and --atf-max-age has no earlier report to go by"
            )

    def _leave_no_old_metrics(self) -> None:
        with contextlib.suppress(BadInput):
            self._write_metrics()

    def _write_metrics(self) -> None:
        if self._metrics:
            from atf.report import metrics

            metrics.write(self.report, self._metrics)

    def _write_report(self) -> None:
        self.page = None
        if self._folder:
            junit = self._config.getoption("xmlpath", None)
            may_replace = self._config.invocation_params.dir / junit if junit else None
            folder.write(self.report, self._folder, may_replace=may_replace)
            self.page = self._folder / folder.PAGE_NAME
