"""A run that fails on a site's cluster, or on its twin, quotes the findings that bear on it.

A twin leaves out much that may stop the site, so any error in the site's files fails its run.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import pytest

from atf.cluster import attached
from atf.conf.siteconf import SiteConf
from atf.doctor import access, diagnose, exposure, text, upkeep
from atf.doctor.finding import Finding
from atf.errors import AtfError
from atf.plugin.clusters import clusters_of
from atf.plugin.options import path
from atf.plugin.run import run_of
from atf.report import blame, model, nodes, words
from atf.report.model import Fault, Mark, Outcome, Report, Verdict
from atf.report.results import Results
from atf.slurm import hostlist


def add(report: Report, config: pytest.Config, results: Results) -> None:
    """Also settles whose fault each failure is."""
    if report.site:
        blame.settle(report.checks, words.marked(report.site, Mark.WRONG))
    found: list[Finding] = []
    with contextlib.suppress(AtfError):
        if folder := path(config, "like"):
            found = _of_twin(report, config, folder)
        elif clusters_of(config).is_attached and run_of(config).interruption != "":
            found = _of_cluster(report, config, results)
    report.findings = [
        model.Finding(
            each.id,
            each.severity,
            each.cause,
            each.fix,
            str(each.place) if each.place else None,
            list(each.nodes),
            each.slurm_says,
        )
        for each in found
    ]
    for fault in (fault for fault in report.faults if fault.key == nodes.REJECTED):
        rejected = set(fault.nodes)
        if cause := next((e for e in found if e.stops_node and rejected <= {*e.nodes}), None):
            fault.cure = f"{cause.fix} {nodes.THEN_RESUME}"
    results.doctor_says = list(text.findings(found))


def _is_beside_the_point(finding: Finding) -> bool:
    """A test that runs into a known defect, or a GPU that is not confined, says so itself."""
    return finding.id.startswith(
        (exposure.PREFIX, access.UNCONFINED.id, upkeep.ORPHANS.id, upkeep.UNACCOUNTED.id)
    )


def _of_twin(report: Report, config: pytest.Config, folder: Path) -> list[Finding]:
    clusters, has_passed = clusters_of(config), report.verdict is Verdict.PASSED
    diagnosis = diagnose.of_files(folder, clusters.version, diagnose.at_hand())
    found = diagnosis.accepting(clusters.acceptance).findings
    errors = [each for each in found if each.severity == "error"]
    for each in errors:
        names = f" ({hostlist.compress(list(each.nodes))})" if each.nodes else ""
        what = f"the site's own files have an error: {each.place or each.id}: {each.cause}{names}"
        what += f" Slurm says: {each.slurm_says}" * bool(each.slurm_says)
        report.faults.append(Fault(f"{each.id}: {each.cause}", [], what, each.fix))
    strays = [each for each in found if each.id == access.NO_PARTITION.id and each not in errors]
    if strays and not (conf := SiteConf.read(folder).slurm).takes_dynamic_nodes:
        known = {name for partition in conf.partitions for name in conf.nodes_of(partition)}
        known.update(clusters.site.expect.out if clusters.site.expect else ())
        if lost := [name for each in strays for name in each.nodes if name not in known]:
            what = "is in no partition, so no job can have its GPUs"
            report.faults.append(Fault("no partition", lost, what, strays[0].fix))
    return errors if has_passed else [each for each in found if not _is_beside_the_point(each)]


def _of_cluster(report: Report, config: pytest.Config, results: Results) -> list[Finding]:
    failures = [*report.having(Outcome.WRONG), *report.having(Outcome.COULD_NOT_CHECK)]
    if not (failures or report.faults) and report.having(Outcome.RIGHT):
        return []
    slurm = attached.connect(clusters_of(config).site.query_rate)
    if results.lost_controller:
        diagnosis = diagnose.of_local_files(slurm.environment)
    else:
        diagnosis = diagnose.of_cluster(slurm)
    used = [check.evidence.nodes if check.evidence else [] for check in failures]
    used += [fault.nodes for fault in report.faults]
    suspects = {name for names in used for name in names}
    # A run that found no node to test on may have been robbed of it by any error.
    found_nodes = bool(used) and all(used)
    return [
        each
        for each in diagnosis.findings
        if not _is_beside_the_point(each)
        and (
            not each.nodes
            or suspects.intersection(each.nodes)
            or (each.severity == "error" and not found_nodes)
        )
    ]
