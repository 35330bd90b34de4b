"""What it is to break a rule. The fields say all that the text does, so nothing need read it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from atf.rules.hold import Hold
from atf.rules.view import View


class Rule(str, enum.Enum):
    """Reports store these values."""

    GRANT = "grant"
    STEP_WITHIN_JOB = "step within job"
    VARIABLES = "variables"
    PERCENTAGE_OVER_100 = "percentage over 100"
    HELD_WHOLE_TWICE = "held whole twice"
    WHOLE_AND_SHARED = "whole and shared"
    OVER_CAPACITY = "over capacity"
    NOT_RETURNED = "not returned"
    NOT_KEPT = "not kept"
    FORGOTTEN = "forgotten"
    REFUSED = "refused"
    BINDING = "binding"
    RECORD = "record"
    ORDER = "queue order"
    PLAN = "plan"
    RESERVATION = "reservation"
    PLACEMENT = "placement"
    CHOICE = "choice"
    MISCOUNTED = "miscounted"
    UNLIKE = "unlike"
    LESS_REFUSED = "less refused"
    CRASH = "crash"
    COMPLAINT = "complaint"
    DIFFERS = "differs"
    CARD = "card"
    GRANTED_CARD = "granted card"
    EMPTY_CARD = "empty card"
    MPS = "mps"
    CONFINEMENT = "confinement"

    def __str__(self) -> str:
        return self.value


class About(enum.Enum):
    """What there is too much or too little of, where a rule covers several things."""

    GPUS = "gpus"
    TYPES = "types"
    SHARES = "shares"
    PERCENTAGE = "percentage"
    NODES = "nodes"
    TASKS = "tasks"
    CPUS = "cpus"
    SOCKETS = "sockets"
    MEMORY = "memory"


@dataclass(frozen=True)
class Violation:
    rule: Rule
    text: str
    holds: tuple[Hold, ...]
    about: About = About.GPUS
    view: View | None = None
    """The task that was told something wrong."""
    is_excess: bool = False
    """Whether there is more of it than is due."""
    answer: str = ""
    """Slurm's own words for a refusal, or the amount or field that is wrong."""
    gpus: tuple[int, ...] = ()
    """The GPUs that it is evidence against, where that is not all of its holds'."""

    def __str__(self) -> str:
        return f"{self.rule}: {self.text}"


def broken(
    rule: Rule,
    hold: Hold,
    text: str,
    about: About = About.GPUS,
    view: View | None = None,
    *,
    is_excess: bool = False,
) -> Violation:
    """A violation by one job or step on one node. `text` goes on from its name."""
    return Violation(rule, f"{hold} {text}", (hold,), about, view, is_excess)
