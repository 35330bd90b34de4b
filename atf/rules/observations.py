"""What a test found out beside its outcome, for the verdict and the report."""

from __future__ import annotations

from dataclasses import dataclass, field

from atf.cluster.left_out import LeftOut

Place = tuple[str, int]
"""A node's name and a GPU's index."""


@dataclass(frozen=True)
class Card:
    """A real card, as a job saw it."""

    node: str
    gpu: int | None
    """Slurm's index, where that can be told."""
    uuid: str
    model: str
    megabytes: int
    driver: str


@dataclass(frozen=True)
class Health:
    """What the site's own health command said, inside a job of these GPUs."""

    command: str
    gpus: tuple[int, ...]
    exit_code: int | None
    """None if it did not end in time."""
    output: str
    """Its last lines."""
    seconds: float


@dataclass
class Observations:
    warnings: list[str] = field(default_factory=list)
    """Each a risk that fails nothing, with the setting that cures it."""
    remarks: list[str] = field(default_factory=list)
    """What the verdict must say of itself, such as what was not looked at."""
    cards: list[Card] = field(default_factory=list)
    health: dict[str, Health] = field(default_factory=dict)
    """By the node's name."""
    blamed: set[str] = field(default_factory=set)
    """The nodes that its complaints are about."""
    is_right: dict[Place, bool] = field(default_factory=dict)
    """Filled by a test that judges each GPU by itself."""
    passed_over: dict[Place, LeftOut] = field(default_factory=dict)
    """GPUs that it meant to check and could not have. What it found of one counts before this."""
