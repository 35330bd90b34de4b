"""What a job got, without what differs from run to run: which nodes, CPUs and cards they were."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from atf.scripts.trial import Fate, Trial

_BY_PLACEMENT = ("far-cpus",)


@dataclass(frozen=True)
class Footprint:
    fate: Fate
    gpus: tuple[int, ...] = ()
    """On each node, most first. So are the next three."""
    shares: tuple[int, ...] = ()
    cpus: tuple[int, ...] = ()
    memory: tuple[int, ...] = ()
    gpu_types: tuple[str, ...] = ()
    gpus_per_rank: tuple[tuple[int, ...], ...] = ()
    """For each step and each of its ranks, most first. So is the next."""
    cpus_per_rank: tuple[tuple[int, ...], ...] = ()
    warnings: tuple[str, ...] = ()
    why: str = field(default="", compare=False)
    """For a job that does not work."""

    @classmethod
    def of(cls, trial: Trial) -> Footprint:
        if trial.fate is not Fate.WORKS:
            said = trial.said.rpartition("\n")[2]
            return cls(trial.fate, why=said or " ".join(trial.causes[:1]))
        parts = [grant.allocation for grant in trial.grants.values()]
        return cls(
            trial.fate,
            _falling(len(part.gpus) for part in parts),
            _falling(sum(part.shares.values()) for part in parts),
            _falling(len(part.cpus) for part in parts),
            _falling(part.memory for part in parts),
            tuple(sorted({type_ for part in parts for type_ in part.gpu_types.values()})),
            tuple(_falling(len(rank.gpus) for rank in step.ranks) for step in trial.steps),
            tuple(_falling(rank.cpus for rank in step.ranks) for step in trial.steps),
            tuple(sorted({trap.id for trap in trial.traps} - {*_BY_PLACEMENT})),
        )


def _falling(numbers: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(numbers, reverse=True))
