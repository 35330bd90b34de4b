"""Asks an upgrade's four questions, the most serious first."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from atf.doctor import diagnose
from atf.doctor.finding import Diagnosis, Finding
from atf.doctor.loading.complaints import DEFUNCT
from atf.doctor.loading.plugins import root_of
from atf.errors import AtfError, CouldNotCheck
from atf.explore import contrast
from atf.sandbox.programs import Programs
from atf.sandbox.twin import twin_of
from atf.slurm import releases
from atf.slurm.releases import series
from atf.slurm.version import Version
from atf.upgrade import changes, survival
from atf.upgrade.verdict import Answer


@dataclass(frozen=True)
class Side:
    """The Slurm before or after."""

    version: Version
    programs: Programs | None = None
    lack: str = ""
    """Why there are no programs."""


def rehearse(conf: Path, old: Side, new: Side, accepted: Container[str]) -> Iterator[Answer]:
    yield (hop := of_hop(old.version, new.version))
    before, after = (diagnose.of_files(conf, it.version, it.programs) for it in (old, new))
    yield of_files(before, after)
    jobs = Answer("Do running and waiting GPU jobs survive?")
    users = Answer("What will users see differently?")
    try:
        if not (old.programs and new.programs):
            raise CouldNotCheck(new.lack or old.lack)
        twin, jobs.left_out = twin_of(conf)
    except AtfError as error:
        yield from (it.left_open(error) for it in (jobs, users))
        return
    prefixes = root_of(old.programs), root_of(new.programs)
    try:
        if hop.is_against:
            jobs.left_open("the new controller does not start on the old one's state.")
        else:
            usual = _defects(before) & _defects(after)
            survival.rehearse(jobs, twin, *prefixes, {it for it in usual if it in accepted})
    except AtfError as error:
        jobs.left_open(error)
    yield jobs
    try:
        # The new one first, which is the likelier to turn the twin down.
        tomorrow, today = (contrast.answers(twin, prefix) for prefix in reversed(prefixes))
        changes.describe(users, today, tomorrow)
    except AtfError as error:
        users.left_open(error)
    yield users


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
    elif unknown := releases.caveat(old) or releases.caveat(new):
        answer.summary = f"Unknown. {unknown}. The third answer shows whether it reads the state."
    else:
        answer.summary = f"Yes. {series(new)} reads the state of {series(old)}."
    return answer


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
