"""Asks an upgrade's four questions, the most serious first."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from atf.conf.siteconf import SiteConf
from atf.doctor import diagnose
from atf.doctor.finding import Diagnosis, Finding
from atf.doctor.loading.complaints import DEFUNCT
from atf.doctor.loading.plugins import root_of
from atf.errors import AtfError, CouldNotCheck
from atf.sandbox.programs import Programs
from atf.sandbox.twin import twin_of
from atf.slurm import releases
from atf.slurm.releases import series
from atf.slurm.version import Version
from atf.upgrade import survival, users
from atf.upgrade.jobs import Jobs
from atf.upgrade.verdict import Answer


@dataclass(frozen=True)
class Side:
    """The Slurm before or after."""

    version: Version
    programs: Programs | None = None
    lack: str = ""
    """Why there are no programs."""


def rehearse(
    conf: Path,
    old: Side,
    new: Side,
    accepted: Container[str],
    jobs: Jobs | None = None,
    *,
    runs_filter: bool = False,
) -> Iterator[Answer]:
    hop = of_hop(old.version, new.version)
    if not hop.is_against and old.version[:2] != new.version[:2]:
        with contextlib.suppress(AtfError):  # the second answer tells of it
            hop.conditions += duties(SiteConf.read(conf), new.version)
        hop.details.append("Back up StateSaveLocation first: the old release cannot read it after.")
    yield hop
    before, after = (diagnose.of_files(conf, it.version, it.programs) for it in (old, new))
    yield of_files(before, after)
    running = Answer("Do running and waiting GPU jobs survive?")
    seen, news = Answer("What will users see differently?"), users.of_defects(before, after)
    try:
        if not (old.programs and new.programs):
            raise CouldNotCheck(new.lack or old.lack)
        twin, running.left_out = twin_of(conf)
    except AtfError as error:
        seen.details += news
        yield from (it.left_open(error) for it in (running, seen))
        return
    prefixes = root_of(old.programs), root_of(new.programs)
    try:
        if hop.is_against:
            running.left_open("the new controller does not start on the old one's state.")
        else:
            usual = _defects(before) & _defects(after)
            survival.rehearse(running, twin, *prefixes, {it for it in usual if it in accepted})
    except AtfError as error:
        running.left_open(error)
    yield running
    site = SiteConf.read(conf)
    try:
        users.rehearse(seen, site, *prefixes, jobs, runs_filter=runs_filter)
    except AtfError as error:
        seen.left_open(error)
    seen.details += news
    if "lua" in site.slurm.value("JobSubmitPlugins"):
        how = "ran in the twin" if runs_filter else "was left out; --submit-filter runs it"
        seen.details.append(f"The site's job_submit.lua {how}.")
    yield seen


def of_hop(old: Version, new: Version) -> Answer:
    answer = Answer("Is the hop supported?")
    if new[:2] < old[:2]:
        answer.summary, answer.is_against = "No. Slurm reads no state of a later release.", True
    elif stops := releases.route(old, new):
        answer.summary = (
            f"No. {series(new)} cannot read the state of {series(old)}, so slurmctld does not "
            "start, or loses every job. Go through "
            f"{', then '.join(map(series, stops))}, with slurmdbd first each time."
        )
        answer.is_against = True
    elif strange := [it for it in (old, new) if series(it) not in releases.SERIES]:
        answer.summary = (
            f"Unknown. atf does not know {series(strange[0])}. The third answer shows whether "
            "the new controller reads the state."
        )
    else:
        answer.summary = f"Yes. {series(new)} reads the state of {series(old)}."
    return answer


def duties(site: SiteConf, new: Version) -> Iterator[str]:
    """What Slurm's guide to upgrades demands of this site, and no twin rehearses."""
    if site.slurm.has_database:
        yield "the database is backed up and slurmdbd is upgraded before slurmctld"
    stack = site.gres_path.with_name("plugstack.conf")
    with contextlib.suppress(OSError):
        listed = stack.read_text(errors="replace") if stack.is_file() else ""
        if re.search(r"(?m)^\s*[^#\s]", listed) or site.slurm.value("PlugStackConfig"):
            yield f"the SPANK plugins of plugstack.conf are rebuilt for {series(new)}"


def of_files(before: Diagnosis, after: Diagnosis) -> Answer:
    """What stops a daemon or a node counts always. Of other faults, only those that are new."""
    answer = Answer("Do the daemons start on these files, and which keys have become defunct?")
    known = {_identity(finding) for finding in before.findings}
    stoppers = [it for it in after.findings if it.surely_stops_node]
    new = [it for it in after.findings if _identity(it) not in known or it.id == DEFUNCT.id]
    answer.findings = list(dict.fromkeys([*stoppers, *new]))
    defunct = sum(it.id == DEFUNCT.id for it in new)
    answer.is_against = any(it.severity == "error" for it in answer.findings)
    answer.summary = f"Yes. Defunct keys: {defunct or 'none'}."
    if stoppers:
        answer.summary = "No. Daemons stop, or nodes are turned away."
    elif answer.is_against:
        answer.summary = "They start, but jobs will not get their GPUs as before."
    elif unread := after.unread or (() if after.notes else after.unchecked):
        answer.left_open("; ".join(unread))
    answer.details += after.unread if answer.is_against else ()
    if others := len(after.findings) - len(answer.findings):
        answer.details.append(f"`atf doctor` has {others} more that the upgrade does not change.")
    return answer


def _identity(finding: Finding) -> object:
    return finding.id, finding.severity, finding.place


def _defects(diagnosis: Diagnosis) -> set[str]:
    return {it.defect for it in (*diagnosis.findings, *diagnosis.defects) if it.defect}
