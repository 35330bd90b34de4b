"""What the controller shows, and how that bears on the findings from files."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from atf.conf.conffile import Place
from atf.conf.siteconf import SiteConf
from atf.conf.slurmconf import NodeLine, Setting, SlurmConf
from atf.doctor import detection, machine
from atf.doctor.cores import CORES_PART_SOCKET
from atf.doctor.counts import NO_GPU_LINE
from atf.doctor.finding import Finding, FindingKind
from atf.slurm import queries
from atf.slurm.commands import Slurm
from atf.slurm.gres import SHARED, Gres
from atf.slurm.records import NodeRecord
from atf.slurm.version import Version

NOT_APPLIED = FindingKind(
    "not-applied", "GPUs, types or shares in the files that the running controller does not have"
)
GRES_REJECTED = FindingKind("gres-rejected", "a GPU node is invalid, and the files do not show why")
NODE_SILENT = FindingKind("node-silent", "a GPU node does not answer")
NODE_OUT = FindingKind("node-out", "a GPU node is drained or down")

NOWHERE = Place(Path("the controller"), 0)
"""The place of what is known from the controller and not from a file."""

_ASLEEP = frozenset({"FUTURE", "POWERED_DOWN", "POWERING_DOWN", "POWERING_UP"})
_BROKEN = frozenset({"DOWN", "DRAIN", "FAIL", "INVAL", "INVALID_REG"})
_SETTINGS = (
    "AccountingStorageTRES", "AccountingStorageType", "GresTypes", "MaxMemPerCPU", "PreemptType",
    "ProctrackType", "SelectType", "SelectTypeParameters", "SlurmdParameters", "TaskPlugin",
)  # fmt: skip
_NODE_KEYS = {
    "Gres": "Gres",
    "Sockets": "Sockets",
    "CoresPerSocket": "CoresPerSocket",
    "ThreadsPerCore": "ThreadsPerCore",
    "CPUs": "CPUTot",
}


@dataclass(frozen=True)
class Live:
    """A cluster at one moment."""

    config: Mapping[str, str]
    nodes: Mapping[str, NodeRecord]
    partitions: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, slurm: Slurm) -> Live:
        config = queries.config(slurm)
        # Without --all, the nodes of hidden partitions would go unexamined.
        text = slurm.query("scontrol", "--all", "--details", "show", "node", absent="No nodes in")
        nodes = {record.name: record for record in NodeRecord.parse_all(text)}
        return cls(config, nodes, queries.partitions(slurm))

    @property
    def version(self) -> Version:
        return Version.parse(self.config["slurm_version"])

    def is_asleep(self, name: str) -> bool:
        """Whether a node is off on purpose, so that nothing is known of its devices."""
        states = self.nodes[name].states
        return bool(states & _ASLEEP) and not states & _BROKEN

    def is_up(self, name: str) -> bool:
        return name in self.nodes and not self.nodes[name].trouble and not self.is_asleep(name)

    def is_out(self, name: str) -> bool:
        return name in self.nodes and bool(self.nodes[name].trouble) and not self.is_asleep(name)

    def is_rejected(self, name: str) -> bool:
        """Whether a node is out as a fault in its configuration would leave it."""
        if not self.is_out(name):
            return False
        record = self.nodes[name]
        silent_or_invalid = {"INVAL", "INVALID_REG", "NOT_RESPONDING", "UNKNOWN"}
        return bool(record.states & silent_or_invalid) or "gres/" in record.fields.get("Reason", "")

    def as_conf(self, names: Iterable[str]) -> SlurmConf:
        """The controller's settings and these of its nodes, as if they stood in a file."""
        settings = _settings({key: self.config.get(key.lower(), "") for key in _SETTINGS})
        alike: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            fields = self.nodes[name].fields
            alike.setdefault(tuple(fields.get(it, "") for it in _NODE_KEYS.values()), []).append(
                name
            )
        nodes = (
            NodeLine(_settings(dict(zip(_NODE_KEYS, values, strict=True))), NOWHERE, tuple(like))
            for values, like in alike.items()
        )
        return SlurmConf(settings, NOWHERE, tuple(nodes), (), ())


def weigh(findings: Iterable[Finding], site: SiteConf, live: Live) -> Iterator[Finding]:
    """Hold what the files predict for the running version against the nodes' real states."""
    local = {name for group in site.groups for name in machine.local_nodes(group, is_running=True)}
    is_everyones = _is_for_all_nodes(site, live)
    for finding in findings:
        if not (finding.stops_node and finding.nodes):
            yield finding
            continue
        nodes = finding.nodes
        if finding.id == NO_GPU_LINE.id and not site.has_gres_file:
            nodes = tuple(name for name in nodes if name in local)  # others may well have one
        if rejected := tuple(filter(live.is_rejected, nodes)):
            # The first speaks for all: Slurm's reasons often differ by the node's name alone.
            says = _state(live.nodes[rejected[0]])
            yield dataclasses.replace(finding, severity="error", nodes=rejected, slurm_says=says)
        for name in (name for name in nodes if not live.is_rejected(name)):
            about_one = dataclasses.replace(finding, nodes=(name,))
            if finding.severity == "warning":
                if not live.is_up(name):
                    yield about_one
            elif is_everyones or name in local:
                says = "The node has not run into this yet; it will when its slurmd next starts."
                yield dataclasses.replace(about_one, slurm_says=says)
            else:
                says = "The node shows no such fault, so it may have a gres.conf of its own."
                yield dataclasses.replace(about_one, severity="warning", slurm_says=says)


def unexplained(
    gpu_nodes: Iterable[str], explained: set[str], site: SiteConf, live: Live
) -> Iterator[Finding]:
    """A finding for each GPU node that is out of service for no fault seen in the files."""
    for name in gpu_nodes:
        if live.is_out(name) and name not in explained:
            record = live.nodes[name]
            detects = site.gres.autodetect_for(name)
            kind, cause, fix = _reading(record, detects.method if detects else None)
            finding = kind.stopper(None, cause, fix)
            yield dataclasses.replace(finding, nodes=(name,), slurm_says=_state(record))


def drift(site: SiteConf, live: Live) -> Iterator[Finding]:
    """Where slurm.conf promises other GPUs, types or shares than the controller hands out."""
    names = set(site.slurm.members("GresTypes")) & {"gpu", *SHARED}
    for group in site.groups:
        alike: dict[str, list[str]] = {}
        for node in filter(live.is_up, group.names):
            alike.setdefault(live.nodes[node].fields.get("Gres", ""), []).append(node)
        for nodes, name in itertools.product(alike.values(), sorted(names)):
            promised = group.declared(name)
            shown = [it for it in live.nodes[nodes[0]].gres if it.name == name and it.count]
            # The controller adds the types that gres.conf or AutoDetect gives.
            by_type = any(item.type for item in promised)
            if _amounts(promised, by_type) != _amounts(shown, by_type):
                on_file, running = (
                    ",".join(map(str, it)) or f"no {name}" for it in (promised, shown)
                )
                finding = NOT_APPLIED.warning(
                    group.node.place_of("Gres"),
                    f"This file gives the node {on_file}, and the controller {running}.",
                    "Bring the copies of slurm.conf in line, and restart the daemons.",
                )
                yield dataclasses.replace(finding, nodes=tuple(nodes))


def _amounts(items: list[Gres], by_type: bool) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for item in items:
        amounts[(item.type or "").lower() if by_type else ""] += item.count
    return amounts


def _is_for_all_nodes(site: SiteConf, live: Live) -> bool:
    """Whether the gres.conf on this machine is evidently the one that the nodes read."""
    if "enable_configless" in live.config.get("slurmctldparameters", "").lower():
        return True
    return any(line.nodes for line in site.gres.lines)


def _state(record: NodeRecord) -> str:
    reason = record.fields.get("Reason", "").rpartition(" [")[0] or record.fields.get("Reason")
    return record.fields["State"] + (f": {reason.strip()}" if reason else "")


def _reading(record: NodeRecord, method: str | None) -> tuple[FindingKind, str, str]:
    reason = record.fields.get("Reason", "")
    resume = "`scontrol update NodeName=... State=RESUME`"
    if "socket boundaries" in reason:
        return (
            CORES_PART_SOCKET,
            "The node's Cores=, written in its gres.conf or detected, is not one whole socket.",
            "Write whole sockets. Where AutoDetect finds NUMA nodes, set "
            f"SlurmdParameters=numa_node_as_socket. Then restart slurmd and run {resume}.",
        )
    if "gres/" in reason and record.states & {"INVAL", "INVALID_REG"}:
        if said := detection.shortfall(record, method):
            return GRES_REJECTED, *said
        return (
            GRES_REJECTED,
            "The node reports other GRES than slurm.conf promises. The files here do not show why: "
            "its own gres.conf may lack the line, its File= or the right Type=, or a GPU is gone.",
            "Run `slurmd -G` on the node, which lists the GPUs that it finds.",
        )
    if record.states & {"NOT_RESPONDING", "UNKNOWN"} and "INVALID_REG" not in record.states:
        return (
            NODE_SILENT,
            "The node's slurmd does not answer. A File= that does not exist there stops it.",
            "Read slurmd's log on the node, or run `atf doctor` there.",
        )
    return (
        NODE_OUT,
        "The node is out of service, so its GPUs take no jobs.",
        f"Once the reason is dealt with, run {resume}.",
    )


def _settings(values: Mapping[str, str]) -> dict[str, Setting]:
    return {key.lower(): Setting(key, value, NOWHERE) for key, value in values.items() if value}
