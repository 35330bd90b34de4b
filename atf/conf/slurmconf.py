"""slurm.conf: a cluster's settings, nodes and partitions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from atf.conf import conffile
from atf.conf.conffile import Line, Malformed, Place
from atf.slurm.gres import Gres, parse_declared

_NODE_NUMBERS = {
    "boards", "corespersocket", "cpus", "procs", "sockets", "socketsperboard", "threadspercore",
}  # fmt: skip
_OTHER_RECORDS = {"downnodes", "frontendname", "nodeset", "poweraction"}


@dataclass(frozen=True)
class Setting:
    """One `Key=value`, the key as typed."""

    key: str
    value: str
    place: Place

    @property
    def members(self) -> list[str]:
        """The value as a comma list."""
        return [member for member in self.value.split(",") if member]


@dataclass(frozen=True)
class Topology:
    """A node's processors, with Slurm's defaults for what its line leaves out."""

    sockets: int
    cores_per_socket: int
    threads_per_core: int
    cpus: int

    @property
    def cores(self) -> int:
        return self.sockets * self.cores_per_socket


@dataclass(frozen=True)
class Record:
    """A line with several keys, over those of the `DEFAULT` lines before it."""

    settings: Mapping[str, Setting]
    """By key in lower case."""
    place: Place

    def value(self, key: str) -> str:
        """The value, or nothing. Case is ignored."""
        setting = self.settings.get(key.lower())
        return setting.value if setting else ""

    def number(self, key: str) -> int:
        """The value, or 0 if it is no number. Slurm takes a K at its end as 1,024."""
        match = re.fullmatch(r"([0-9]{1,18})([kK]?)", self.value(key))
        return int(match[1]) * (1024 if match[2] else 1) if match else 0

    def members(self, key: str) -> list[str]:
        """The value as a comma list."""
        setting = self.settings.get(key.lower())
        return setting.members if setting else []

    def is_on(self, key: str) -> bool:
        return self.value(key).lower() in ("yes", "true", "up", "1")

    def place_of(self, key: str) -> Place:
        """Where the key is set, or else where it could be."""
        setting = self.settings.get(key.lower())
        return setting.place if setting else self.place


@dataclass(frozen=True)
class NodeLine(Record):
    """A `NodeName=` line."""

    names: tuple[str, ...]

    @cached_property
    def gres(self) -> list[Gres]:
        return parse_declared(self.value("Gres"))[0]

    @property
    def unreadable_gres(self) -> list[str]:
        return parse_declared(self.value("Gres"))[1]

    @property
    def features(self) -> list[str]:
        return [
            name for name in (self.value("Features") or self.value("Feature")).split(",") if name
        ]

    @property
    def topology(self) -> Topology:
        number = {key: int(self.value(key) or 0) for key in _NODE_NUMBERS}
        boards = number["boards"] or 1
        cores, threads = number["corespersocket"] or 1, number["threadspercore"] or 1
        cpus = number["cpus"] or number["procs"]
        sockets = number["socketsperboard"] * boards or number["sockets"]
        implied, remainder = divmod(cpus, cores * threads)
        sockets = sockets or max(boards, 0 if remainder else implied)
        if cpus not in (sockets, sockets * cores):
            cpus = sockets * cores * threads
        return Topology(sockets, cores, threads, cpus)


@dataclass(frozen=True)
class SlurmConf(Record):
    """A slurm.conf with its includes. Of a repeated setting the last counts."""

    nodes: tuple[NodeLine, ...]
    partitions: tuple[Record, ...]
    others: tuple[Record, ...]
    """Node sets, down nodes and the like."""
    lines: tuple[Line, ...] = ()
    """As they were read."""

    @classmethod
    def read(cls, path: Path) -> SlurmConf:
        """Raises BadInput if the file cannot be read or is malformed."""
        lines = conffile.read(path)
        settings, others = {}, []
        for line in lines:
            if line.kind in _OTHER_RECORDS:
                others.append(Record(_settings(line), line.place))
            elif line.kind not in ("nodename", "partitionname"):
                line.require_single()
                settings.update(_settings(line))
        partitions = tuple(_records(lines, "partitionname"))
        nodes = tuple(_nodes(lines))
        return cls(settings, Place(path, 1), nodes, partitions, tuple(others), tuple(lines))

    @property
    def has_database(self) -> bool:
        return "slurmdbd" in self.value("AccountingStorageType").lower()

    @property
    def takes_dynamic_nodes(self) -> bool:
        """Whether nodes may join that are in no file."""
        return self.number("MaxNodeCount") > sum(len(line.names) for line in self.nodes)

    def nodes_of(self, partition: Record) -> set[str]:
        """The nodes of a partition, with `ALL` and node sets spelt out."""
        sets = {other.value("NodeSet"): other for other in self.others if other.value("NodeSet")}
        found: set[str] = set()
        for name in conffile.names(partition.value("Nodes"), partition.place):
            if name.upper() == "ALL":
                found.update(name for line in self.nodes for name in line.names)
            elif name in sets:
                found.update(self._nodes_of_set(sets[name]))
            else:
                found.add(name)
        return found

    def _nodes_of_set(self, node_set: Record) -> Iterator[str]:
        listed = node_set.value("Nodes")
        yield from conffile.names(listed, node_set.place)
        for line in self.nodes:
            if listed.upper() == "ALL" or node_set.value("Feature") in line.features:
                yield from line.names


def flat(lines: Iterable[Line], place: Place) -> Record:
    """The settings of a file such as cgroup.conf. Of a repeated one the last counts."""
    return Record({key: it for line in lines for key, it in _settings(line).items()}, place)


def _settings(line: Line) -> dict[str, Setting]:
    return {key.lower(): Setting(key, value, line.place) for key, value in line.pairs}


def _records(lines: list[Line], kind: str) -> Iterator[Record]:
    defaults: dict[str, Setting] = {}
    for line in lines:
        if line.kind == kind:
            settings = defaults | _settings(line)
            if settings[kind].value.upper() == "DEFAULT":
                defaults = settings
            else:
                yield Record(settings, line.place)


def _nodes(lines: list[Line]) -> Iterator[NodeLine]:
    for record in _records(lines, "nodename"):
        for key, setting in record.settings.items():
            if key in _NODE_NUMBERS and not _is_small_number(setting.value):
                problem = f"{setting.key}={setting.value} is not a number below 65,536"
                raise Malformed(setting.place, problem)
        names = tuple(conffile.names(record.value("NodeName"), record.place))
        yield NodeLine(record.settings, record.place, names)


def _is_small_number(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,5}", text)) and int(text) < 65_536
