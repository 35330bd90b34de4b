"""Tells violations apart, so that each kind is reported once."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from atf.defects import Defect, resembling
from atf.defects.case import Case
from atf.explore.events import Event
from atf.explore.operations import Verb
from atf.rules.violation import Rule
from atf.slurm.version import Version

_WAYS_TO_COUNT = ("ntasks-per-gpu", "gpus-per-task", "gpus-per-socket", "cpus-per-gpu")
_WAYS_TO_PLACE = ("gres-flags", "segment", "switches")


@dataclass(frozen=True)
class Symptom:
    """Violations with equal symptoms count as one finding."""

    name: str
    defect: Defect | None = field(default=None, compare=False)


def symptom_of(event: Event, version: Version) -> Symptom:
    """It is like a known defect only if each of its violations is like one."""
    known = [resembling(violation, event.ended, version) for violation in event.violations]
    if all(known) and known[0]:
        return Symptom(known[0].id, known[0])
    violation = event.violations[known.index(None)]
    words = violation.rule.value.split()
    if violation.holds:
        case = Case(violation, event.ended)
        asked = case.request.shares
        kind = case.given.kind or (asked.name if asked else "gpu")
        words = [kind, "job" if case.is_job else "step", *words]
        # Many things can be wrong with a run, and most come from how it counts GPUs.
        if event.operation.verb is Verb.RUN:
            words += [violation.about.value, *filter(case.request.has, _WAYS_TO_COUNT)]
        else:
            words += filter(case.request.has, (*_WAYS_TO_COUNT, *_WAYS_TO_PLACE))
    if violation.rule in (Rule.COMPLAINT, Rule.CHOICE):
        words += re.findall(r"[a-z]{3,}", violation.answer.lower())[-3:]
    return Symptom("-".join(words))
