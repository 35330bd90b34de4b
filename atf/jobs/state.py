"""Where a job or a step stands in its test, and where it can go from there."""

from __future__ import annotations

import enum


class Phase(enum.Enum):
    WAITING = enum.auto()
    """Submitted, and not yet seen at its gate."""
    HOLDING = enum.auto()
    SUSPENDED = enum.auto()
    RELEASED = enum.auto()
    """Told to end. It must still answer, to prove that it was there all along."""
    PREEMPTED = enum.auto()
    """Stopped by Slurm for another job, as the test expected."""
    ABANDONED = enum.auto()
    """Cancelled or requeued. Nothing more is claimed about what it holds."""
    ENDED = enum.auto()

    def to(self, following: Phase) -> Phase:
        if following is not self and following not in _FOLLOWING[self]:
            raise RuntimeError(f"a job or step cannot go from {self.name} to {following.name}")
        return following


_LAST = {Phase.ABANDONED, Phase.ENDED}
_FOLLOWING = {
    Phase.WAITING: {Phase.HOLDING, *_LAST},
    Phase.HOLDING: {Phase.SUSPENDED, Phase.RELEASED, Phase.PREEMPTED, *_LAST},
    Phase.SUSPENDED: {Phase.HOLDING, Phase.PREEMPTED, *_LAST},
    Phase.RELEASED: _LAST,
    Phase.PREEMPTED: _LAST,
    Phase.ABANDONED: {Phase.ENDED},
    Phase.ENDED: set(),
}

HAS_DEVICES = frozenset({Phase.HOLDING, Phase.SUSPENDED})
ACTIVE = frozenset({Phase.WAITING, *HAS_DEVICES})
