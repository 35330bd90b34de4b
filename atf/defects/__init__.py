"""Defects of released Slurm: one record each, in a module per subject.

`python -m atf.defects > docs/known-defects.md` writes the page from them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from atf.cluster.node import Node
from atf.defects import (
    amounts,
    binding,
    controller,
    jobs,
    links,
    restarts,
    shares,
    sharing,
    steps,
    tasks,
    variables,
    withdrawn,
)
from atf.defects.case import Case
from atf.defects.record import Defect, Trait
from atf.errors import BadInput, Wrong
from atf.rules.history import Hold
from atf.rules.violation import Violation
from atf.slurm.version import Version

__all__ = [
    "DEFECTS",
    "SUBJECTS",
    "Defect",
    "KnownDefect",
    "Trait",
    "explaining",
    "find",
    "is_harmful",
    "unexcused",
]

SUBJECTS = {
    "Whole and shared use": sharing.DEFECTS,
    "Shares": shares.DEFECTS,
    "Jobs": jobs.DEFECTS,
    "Tasks": tasks.DEFECTS,
    "CPUs and memory": amounts.DEFECTS,
    "Steps": steps.DEFECTS,
    "Variables": variables.DEFECTS,
    "Binding": binding.DEFECTS,
    "Links": links.DEFECTS,
    "The queue, records and reservations": controller.DEFECTS,
    "Restarts and faulty nodes": restarts.DEFECTS,
}
DEFECTS = {defect.id: defect for subject in SUBJECTS.values() for defect in subject}
_BY_ID = {**DEFECTS, **{defect.id: defect for defect in withdrawn.DEFECTS}}


class KnownDefect(Wrong):
    """A test saw the very symptom of a known defect, or of several, on a version that has it."""

    def __init__(self, defect: Defect, *others: Defect) -> None:
        self.defect = defect
        self.defects = (defect, *others)
        super().__init__(
            "\n".join(
                f"known Slurm defect {each.id}: {each.description} {each.way_out} "
                f"To live with it, give --atf-accept-defect={each.id}."
                for each in self.defects
            )
        )


def find(defect_id: str) -> Defect:
    if defect_id not in _BY_ID:
        raise BadInput(f"no known defect has the id {defect_id!r}; they are {', '.join(DEFECTS)}")
    return _BY_ID[defect_id]


def unexcused(
    defects: Iterable[Defect], violations: Iterable[Violation], history: Sequence[Hold]
) -> list[Violation]:
    """Those of the violations that are the symptom of none of these defects."""
    met = list(defects)
    return [each for each in violations if not any(_shows(d, each, history) for d in met)]


def explaining(violation: Violation, history: Sequence[Hold], version: Version) -> Defect | None:
    """The defect of this release whose symptom a violation is."""
    present = (defect for defect in DEFECTS.values() if defect.affects(version))
    return next((defect for defect in present if _shows(defect, violation, history)), None)


def is_harmful(defect: Defect, nodes: Iterable[Node]) -> bool:
    """Whether a defect that was seen on these nodes lets jobs get at each other's GPUs."""
    is_confined = all(node.confines_devices or node.is_given_whole for node in nodes)
    return defect.is_harmful(is_confined=is_confined)


def _shows(defect: Defect, violation: Violation, history: Sequence[Hold]) -> bool:
    try:
        return bool(violation.holds and defect.symptom and defect.symptom(Case(violation, history)))
    except Wrong:  # variables that make no sense are the symptom of none
        return False
