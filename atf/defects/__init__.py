"""Defects of released Slurm: one record each, in a module per subject.

`python -m atf.defects > docs/known-defects.md` writes the page from them.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence

from atf.cluster.node import Node
from atf.defects.case import Case
from atf.defects.record import Defect, Trait
from atf.errors import BadInput, Wrong
from atf.rules.history import Hold
from atf.rules.violation import Violation
from atf.slurm.version import Version

__all__ = ["Defect", "Trait"]

# Each module with its heading. They are loaded in this order, and only as far as a search goes.
SUBJECTS = {
    "shares": "Shares",
    "sharing": "Whole and shared use",
    "jobs": "Jobs",
    "tasks": "Tasks",
    "amounts": "CPUs and memory",
    "steps": "Steps",
    "variables": "Variables",
    "binding": "Binding",
    "links": "Links",
    "controller": "The queue, records and reservations",
    "restarts": "Restarts and faulty nodes",
}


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


def every(*subjects: str) -> Iterator[Defect]:
    """Of these subjects, or of all."""
    for subject in subjects or SUBJECTS:
        yield from importlib.import_module(f"{__name__}.{subject}").DEFECTS


def find(defect_id: str) -> Defect:
    if found := next((each for each in every() if each.id == defect_id), None):
        return found
    known = ", ".join(each.id for each in every())
    raise BadInput(f"no known defect has the id {defect_id!r}; they are {known}")


def __getattr__(name: str) -> dict[str, Defect]:
    if name != "DEFECTS":
        raise AttributeError(name)
    return {each.id: each for each in every()}


def unexcused(
    defects: Iterable[Defect], violations: Iterable[Violation], history: Sequence[Hold]
) -> list[Violation]:
    """Those of the violations that are the symptom of none of these defects."""
    met = list(defects)
    return [each for each in violations if not any(_shows(d, each, history) for d in met)]


def explaining(violation: Violation, history: Sequence[Hold], version: Version) -> Defect | None:
    """The defect of this release whose symptom a violation is."""
    present = (defect for defect in every() if defect.affects(version))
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
