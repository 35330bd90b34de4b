"""What a report holds. These classes are also its JSON format: see `stored` before changing one."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable
from sys import intern

from msgspec import Struct, field

from atf.cluster.kind import ClusterKind
from atf.errors import Outcome as Outcome

COULD_NOT_CHECK_STATUS = 3
"""The exit status that tells it from wrong, on request. Nagios calls it unknown."""
NO_CARD = "no card was asked"


class Verdict(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    NOTHING_CHECKED = "nothing was checked"


class Mark(str, enum.Enum):
    """What the run found out about one GPU. Of several, the one that is last here decides."""

    NOT_SAMPLED = "not sampled"
    BUSY = "busy"
    ASLEEP = "asleep"
    OUT_OF_REACH = "out of reach"
    RIGHT = "right"
    IN_DOUBT = "in doubt"
    """A check that was wrong used it, and nothing shows that the fault is its own."""
    OUT = "out"
    WRONG = "wrong"

    @classmethod
    def _missing_(cls, value: object) -> Mark | None:
        return cls.NOT_SAMPLED if value == "not checked" else None  # formats 1 and 2


class Blame(str, enum.Enum):
    """Whose fault a wrong check is."""

    UNKNOWN = "unknown"
    NODE = "node"
    CLUSTER = "cluster"
    SLURM = "slurm"


class Card(Struct, gc=False):
    gpu: int | None
    """Slurm's index, where that can be told."""
    uuid: str
    model: str
    megabytes: int
    driver: str

    def __post_init__(self) -> None:  # a large site has the same words 80,000 times
        self.model, self.driver = intern(self.model), intern(self.driver)


class Gpu(Struct, gc=False):
    index: int
    type: str | None
    shares: int
    mark: Mark = Mark.NOT_SAMPLED
    jobs: list[str] = field(default_factory=list)
    """The ids of the jobs that the mark rests on."""
    why: str | None = None
    """Why it was passed over. It reads on from the node's name."""

    def __post_init__(self) -> None:
        self.type, self.why = self.type and intern(self.type), self.why and intern(self.why)
        self.jobs = list(map(intern, self.jobs))


class Health(Struct):
    """What the site's own health command said on a node."""

    command: str
    gpus: list[int]
    exit_code: int | None
    output: str
    seconds: float


class Node(Struct):
    name: str
    gres: str
    cpus: int
    sockets: int
    megabytes: int
    gpus: list[Gpu]
    unusable: str | None = None
    """Slurm's state and reason, if the node was seen to take no jobs."""
    acknowledged: str | None = None
    """The site's reason, if its site.toml says that the node is out, and it is."""
    slurm_version: str | None = None
    cards: list[Card] = field(default_factory=list)
    partitions: list[str] | None = None
    is_rejected: bool = False
    """Whether Slurm has turned down what the node reports of itself."""
    is_back: bool = False
    """Whether it takes jobs, though site.toml still says that it is out."""
    health: Health | None = None


class Shape(Struct):
    """One cluster. A sandbox run builds many, and a node's name counts only within its own."""

    id: str
    cluster_name: str
    slurm_version: str
    settings: dict[str, str]
    nodes: list[Node]
    """Those that have GPUs, or should have."""
    limits: dict[str, dict[str, str]] | None = None
    """The defaults and limits that are set, by where: in slurm.conf, or in a partition."""
    accounting: dict[str, dict[str, str]] | None = None
    """The same of GPUs, by QOS and association. None if sacctmgr could not be read."""


class Hold(Struct):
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


class Evidence(Struct):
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
    gpus_in_doubt: dict[str, list[int]] = field(default_factory=dict)
    blame: Blame = Blame.UNKNOWN
    blamed: list[str] = field(default_factory=list)
    """The nodes that the check complains about."""
    happened: list[str] = field(default_factory=list)
    """What went wrong, without Python's notation."""
    cure: str = ""
    was_refused: bool = False


class Check(Struct):
    id: str
    promise: str
    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    message: str = ""
    defect: str | None = None
    shape: str | None = None
    evidence: Evidence | None = None
    other_defects: list[str] = field(default_factory=list)
    jobs: list[str] = field(default_factory=list)
    passed_over_gpus: bool = False
    """Whether it wanted GPUs that were busy, asleep or out of reach."""

    @property
    def module(self) -> str:
        return self.id.partition("::")[0]

    @property
    def visits_every_node(self) -> bool:
        return self.module == "testsuite/test_every_node.py"

    @property
    def visits_nodes(self) -> bool:
        """Whether it does the same on several nodes, so that they can be compared."""
        return self.visits_every_node or self.module == "testsuite/test_each_kind.py"

    @property
    def is_of_site_toml(self) -> bool:
        return self.module == "testsuite/test_expected.py"

    @property
    def name(self) -> str:
        return self.id.partition("::")[2]


class Defect(Struct):
    id: str
    description: str
    way_out: str
    is_accepted: bool | None = None
    """Whether it failed no check."""


class Past(Struct, gc=False):
    """What this run and earlier ones know of one GPU. The next run carries it on."""

    node: str
    gpu: int
    first_listed: str
    last_right: str | None
    card: Card | None
    last_wrong: str | None = None
    """Unless it has been right since."""

    def __post_init__(self) -> None:
        self.node, self.first_listed = intern(self.node), intern(self.first_listed)
        self.last_right = self.last_right and intern(self.last_right)


class Fault(Struct):
    """Something that is wrong with the cluster, whichever checks were made."""

    key: str
    """The same in each run that finds this fault."""
    nodes: list[str]
    what: str
    """It reads on from the nodes' names, if there are any."""
    cure: str


class Finding(Struct):
    """One of the doctor's. Without nodes it concerns the whole cluster."""

    id: str
    severity: str
    cause: str
    fix: str
    place: str | None
    nodes: list[str]
    slurm_says: str | None


class Report(Struct):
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
    user: str | None = None
    host: str | None = None
    note: str | None = None
    warnings: list[str] = field(default_factory=list)
    """Risks that fail nothing."""
    remarks: list[str] = field(default_factory=list)
    """What the verdict must say of itself, such as what was not looked at."""
    past: list[Past] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    scope: dict[str, str] = field(default_factory=dict)
    """The `partition`, `nodelist` and `reservation` to which options kept the run."""
    is_nightly: bool = False
    """Whether it ran with --atf-free-gpus."""
    accepted: str | None = None
    """When the state was accepted against which `atf nightly` has looked for drift."""

    @property
    def verdict(self) -> Verdict:
        counts = tally(self.checks)
        if counts[Outcome.WRONG] or self.faults:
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
