"""One cause of a wait, or of a bad end."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from atf.slurm import hostlist
from atf.slurm.records import JobRecord


class CauseKind(enum.Enum):
    HELD = enum.auto()
    LIMIT = enum.auto()
    UNFIT = enum.auto()
    OUT = enum.auto()
    RESERVED = enum.auto()
    """By a reservation that runs now, and that the job did not name."""
    LATER = enum.auto()
    BUSY = enum.auto()
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    text: str
    nodes: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()
    """Who has what is lacking, as far as that can be seen."""
    reservation: str | None = None
    has_room: bool = False
    """Whether it is about nodes on which the job would fit now."""

    def __str__(self) -> str:
        return f"{hostlist.compress(list(self.nodes))}: {self.text}" if self.nodes else self.text


def user_of(job: JobRecord) -> str:
    return job.fields.get("UserId", "").partition("(")[0]


def named(job: JobRecord) -> str:
    return f"job {job.label} of {user_of(job)}"
