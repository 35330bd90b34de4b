"""What a report holds. These classes are also its JSON format: see `stored` before changing one."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from atf.cluster.kind import ClusterKind

COULD_NOT_CHECK_STATUS = 3
"""The exit status that tells it from wrong, on request. Nagios calls it unknown."""
NO_CARD = "no card was asked"
SINCE_2: Any = {"since": 2}
"""On a field: the format that added it. An older file gets the default."""


class Outcome(str, enum.Enum):
    RIGHT = "right"
    WRONG = "wrong"
    KNOWN_DEFECT = "known defect"
    NOT_APPLICABLE = "not applicable"
    COULD_NOT_CHECK = "could not check"
    NOT_RUN = "not run"


class Verdict(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    NOTHING_CHECKED = "nothing was checked"


class Mark(str, enum.Enum):
    """What the run found out about one GPU. Of several, the one that is last here decides."""

    NOT_CHECKED = "not checked"
    BUSY = "busy"
    RIGHT = "right"
    IN_DOUBT = "in doubt"
    """A check that was wrong used it, and nothing shows that the fault is its own."""
    WRONG = "wrong"


class Blame(str, enum.Enum):
    """Whose fault a wrong check is."""

    UNKNOWN = "unknown"
    NODE = "node"
    CLUSTER = "cluster"
    SLURM = "slurm"


@dataclass
class Card:
    gpu: int | None
    """Slurm's index, where that can be told."""
    uuid: str
    model: str
    megabytes: int
    driver: str


@dataclass
class Gpu:
    index: int
    type: str | None
    shares: int
    mark: Mark = Mark.NOT_CHECKED
    jobs: list[str] = field(default_factory=list, metadata=SINCE_2)
    """The ids of the jobs that the mark rests on."""


@dataclass
class Node:
    name: str
    gres: str
    cpus: int
    sockets: int
    megabytes: int
    gpus: list[Gpu]
    unusable: str | None = None
    """Slurm's state and reason, if the node was seen to take no jobs."""
    acknowledged: str | None = field(default=None, metadata=SINCE_2)
    """The site's reason, if its site.toml says that the node is out."""
    slurm_version: str | None = field(default=None, metadata=SINCE_2)
    cards: list[Card] = field(default_factory=list, metadata=SINCE_2)


@dataclass
class Shape:
    """One cluster. A sandbox run builds many, and a node's name counts only within its own."""

    id: str
    cluster_name: str
    slurm_version: str
    settings: dict[str, str]
    nodes: list[Node]
    """Those that have GPUs, or should have."""


@dataclass
class Hold:
    """A job's or step's part of one GPU. Times are seconds since the check's first job began."""

    holder: str
    node: str
    gpu: int
    share: str
    fraction: float | None
    """Of the GPU; None where that is not known."""
    start: float
    end: float
    broke_a_rule: bool


@dataclass
class Evidence:
    """What goes with a check that was wrong, or could not be made."""

    where: str = ""
    expected: str | None = None
    seen: str | None = None
    differences: list[str] = field(default_factory=list)
    rules_broken: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    wrong_gpus: dict[str, list[int]] = field(default_factory=dict)
    rerun: str = ""
    commands: list[str] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    job_records: list[str] = field(default_factory=list)
    gpus_in_doubt: dict[str, list[int]] = field(default_factory=dict, metadata=SINCE_2)
    blame: Blame = field(default=Blame.UNKNOWN, metadata=SINCE_2)


@dataclass
class Check:
    id: str
    promise: str
    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    message: str = ""
    defect: str | None = None
    shape: str | None = None
    evidence: Evidence | None = None
    other_defects: list[str] = field(default_factory=list, metadata=SINCE_2)
    jobs: list[str] = field(default_factory=list, metadata=SINCE_2)

    @property
    def module(self) -> str:
        return self.id.partition("::")[0]

    @property
    def visits_every_node(self) -> bool:
        return self.module == "testsuite/test_every_node.py"

    @property
    def is_of_site_toml(self) -> bool:
        return self.module == "testsuite/test_expected.py"

    @property
    def name(self) -> str:
        return self.id.partition("::")[2]


@dataclass
class Defect:
    id: str
    description: str
    way_out: str
    is_accepted: bool | None = field(default=None, metadata=SINCE_2)
    """Whether it failed no check."""


@dataclass
class Past:
    """What this run and earlier ones know of one GPU. The next run carries it on."""

    node: str
    gpu: int
    first_listed: str
    last_right: str | None
    card: Card | None


@dataclass
class Finding:
    """One of the doctor's. Without nodes it concerns the whole cluster."""

    id: str
    severity: str
    cause: str
    fix: str
    place: str | None
    nodes: list[str]
    slurm_says: str | None


@dataclass
class Report:
    atf_version: str
    started: str
    kind: ClusterKind | None = None
    """None if the run ended before that was known."""
    slurm_version: str | None = None
    seconds: float = 0.0
    options: list[str] = field(default_factory=list)
    """Those that chose the cluster and the checks."""
    problems: list[str] = field(default_factory=list)
    """What befell the run as a whole. With any, it has not passed."""
    left_out: list[str] = field(default_factory=list)
    """What a twin lacks of its site."""
    defects: list[Defect] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    user: str | None = field(default=None, metadata=SINCE_2)
    host: str | None = field(default=None, metadata=SINCE_2)
    note: str | None = field(default=None, metadata=SINCE_2)
    warnings: list[str] = field(default_factory=list, metadata=SINCE_2)
    """Risks that fail nothing."""
    remarks: list[str] = field(default_factory=list, metadata=SINCE_2)
    """What the verdict must say of itself, such as what was not looked at."""
    past: list[Past] = field(default_factory=list, metadata=SINCE_2)

    @property
    def verdict(self) -> Verdict:
        counts = tally(self.checks)
        if counts[Outcome.WRONG]:
            return Verdict.FAILED
        if self.problems or counts[Outcome.COULD_NOT_CHECK] or counts[Outcome.NOT_RUN]:
            return Verdict.INCOMPLETE
        return Verdict.PASSED if counts[Outcome.RIGHT] else Verdict.NOTHING_CHECKED

    @property
    def site(self) -> Shape | None:
        """The one cluster that stands for somebody's, if the run had such."""
        return (
            self.shapes[0]
            if len(self.shapes) == 1 and self.kind is not ClusterKind.SANDBOX
            else None
        )

    @property
    def visited_every_node(self) -> bool:
        return any(check.visits_every_node for check in self.checks)

    def having(self, outcome: Outcome) -> list[Check]:
        return [check for check in self.checks if check.outcome is outcome]


def tally(checks: Iterable[Check]) -> Counter[Outcome]:
    return Counter(check.outcome for check in checks)
