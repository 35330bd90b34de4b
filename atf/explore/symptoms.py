"""Tells violations apart, and knows each known defect by its own symptom."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from atf.checks.defects import DEFECTS, Defect
from atf.checks.rules import Violation
from atf.slurm.version import Version


@dataclass(frozen=True)
class Symptom:
    """Violations with equal symptoms count as one finding."""

    name: str
    defect: Defect | None = field(default=None, compare=False)


def symptom_of(violations: Sequence[Violation], version: Version) -> Symptom:
    """Of all that one operation broke. It is a known defect only if that explains every part."""
    known = [_defect_of(violation, version) for violation in violations]
    if all(known) and known[0]:
        return Symptom(known[0].id, known[0])
    violation = violations[known.index(None)]
    words = violation.rule.split()
    if violation.holds:
        last = violation.holds[-1]
        shares = last.request.shares
        words = [
            last.allocation.kind or (shares.name if shares else "gpu"),
            "step" if last.job else "job",
            *words,
        ]
    return Symptom("-".join(words))


def _defect_of(violation: Violation, version: Version) -> Defect | None:
    possible = (
        DEFECTS[name] for name, shows in SIGNS.items() if violation.holds and shows(violation)
    )
    return next((defect for defect in possible if defect.affects(version)), None)


def _shared_gpu_granted_whole(violation: Violation) -> bool:
    newcomer = max(violation.holds, key=lambda hold: hold.start)
    return (
        violation.rule == "whole and shared"
        and not (newcomer.job or newcomer.node.gpu_types)
        and bool(newcomer.allocation.gpus)
        and not newcomer.allocation.shares
    )


def _share_exceeds_gpu(violation: Violation) -> bool:
    hold = violation.holds[-1]
    capacities = hold.node.shares
    return (
        violation.rule in ("over capacity", "percentage over 100")
        and not hold.node.gpu_types
        and len(set(capacities)) > 1
        and any(0 < capacities[gpu] < n for gpu, n in hold.allocation.shares.items())
    )


SIGNS: dict[str, Callable[[Violation], bool]] = {
    "shared-gpu-granted-whole": _shared_gpu_granted_whole,
    "share-exceeds-gpu": _share_exceeds_gpu,
}
