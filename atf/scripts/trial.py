"""What came of trying a job. docs/try.md has the format of its JSON."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from atf.cluster.node import Node
from atf.defects import Defect
from atf.scripts.script import Script, Trap
from atf.scripts.shell import Call
from atf.slurm.gres import Allocation
from atf.slurm.version import Version

FORMAT_VERSION = 1


class Fate(str, enum.Enum):
    WORKS = "works"
    REFUSED = "refused"
    NEVER_STARTS = "never starts"
    STEP_DIES = "step dies"
    UNKNOWN = "cannot tell"


@dataclass(frozen=True)
class Rank:
    rank: int
    node: str
    cpus: int
    """Its even part of the CPUs that its step has on the node."""
    memory: int
    """The megabytes that its step has on the node, for all of its ranks there."""
    gpus: Sequence[int | None]
    """By their index on the node, which is None where it cannot be told."""
    variables: Mapping[str, str]
    bound_to: str | None = None
    """The CPUs that it may run on, as the node's kernel numbers them."""


@dataclass
class Step:
    line: int
    command: str
    options: Mapping[str, str] = field(default_factory=dict)
    program: Sequence[str] = ()
    ranks: Sequence[Rank] = ()
    said: str | None = None
    """Why it died, in Slurm's words."""
    is_srun: bool = True
    """Or else it is the batch script itself."""
    call: Call | None = None
    foreign: Sequence[str] = ()


@dataclass(frozen=True)
class Grant:
    """What the job has of one node."""

    node: Node
    allocation: Allocation
    is_amd: bool
    is_confined: bool


@dataclass
class Trial:
    script: Script
    fate: Fate = Fate.UNKNOWN
    place: str | None = None
    """`cluster` or `twin`: where the job ran, or was turned down."""
    why_there: str = ""
    version: Version | None = None
    grants: dict[str, Grant] = field(default_factory=dict)
    """By the site's name for the node."""
    steps: list[Step] = field(default_factory=list)
    programs: list[Call] = field(default_factory=list)
    """What the batch script runs outside its steps."""
    said: str = ""
    causes: list[str] = field(default_factory=list)
    defect: Defect | None = None
    nearest: list[str] = field(default_factory=list)
    """Changes, each of which was tried and makes the job work."""
    traps: list[Trap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return {Fate.WORKS: 0, Fate.UNKNOWN: 2}.get(self.fate, 1)

    @property
    def dead_step(self) -> Step | None:
        return next((step for step in self.steps if step.said is not None), None)

    def as_json(self) -> dict[str, Any]:
        defect = self.defect
        return {
            "format_version": FORMAT_VERSION,
            "script": self.script.name,
            "outcome": self.fate.value,
            "tried_on": self.place,
            "why_there": self.why_there or None,
            "slurm_version": str(self.version) if self.version else None,
            "request": self.script.request,
            "nodes": [
                {
                    "node": name,
                    "cpus": list(grant.allocation.cpus),
                    "memory": grant.allocation.memory,
                    "gpus": list(grant.allocation.devices),
                    "shares": sum(grant.allocation.shares.values()),
                }
                for name, grant in self.grants.items()
            ],
            "steps": [
                {
                    "line": step.line or None,
                    "command": step.command,
                    "ranks": [asdict(rank) for rank in step.ranks],
                    "slurm_says": step.said,
                }
                for step in self.steps
            ],
            "slurm_says": self.said or None,
            "causes": self.causes,
            "defect": defect and {"id": defect.id, "workaround": defect.way_out},
            "nearest": self.nearest,
            "warnings": [{**asdict(trap), "line": trap.line or None} for trap in self.traps],
            "notes": self.notes,
        }
