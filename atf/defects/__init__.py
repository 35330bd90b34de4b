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
from atf.rules.hold import Hold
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
    "placement": "Placement and shrinking",
    "topology": "Topology",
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


def resembling(violation: Violation, history: Sequence[Hold], version: Version) -> Defect | None:
    """The defect of this release that a violation looks like. That is a hint, and no excuse."""
    case = Case(violation, history)
    return next((each for each in every() if each.affects(version) and each.shows_in(case)), None)


def is_harmful(defect: Defect, nodes: Iterable[Node]) -> bool:
    """Whether a defect that was seen on these nodes lets jobs get at each other's GPUs."""
    is_confined = all(node.confines_devices or node.is_given_whole for node in nodes)
    return defect.is_harmful(is_confined=is_confined)
