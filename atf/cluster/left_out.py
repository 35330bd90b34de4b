"""Why a run does not look at a node, or at some of its GPUs."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Obstacle(str, enum.Enum):
    BUSY = "busy"
    OUT = "out"
    ASLEEP = "asleep"
    OUT_OF_REACH = "out of reach"


class LeftOut(NamedTuple):
    obstacle: Obstacle
    why: str
    """Reads on from the node's name, as in "is in no partition"."""
