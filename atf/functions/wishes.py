"""What a module's `require_*` calls ask for: a sandbox's shape, or a test for a node."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.cluster.shape import NodeShape, Shape
from atf.errors import BadInput
from atf.slurm import hostlist
from atf.slurm.gres import parse_gres, parse_ranges, total

_NUMBERS = ("cpus", "cores", "sockets", "realmemory")


@dataclass
class Wishes:
    settings: dict[str, str] = field(default_factory=dict)
    """slurm.conf, with keys in lower case."""
    gres: dict[str, dict[str, str]] = field(default_factory=dict)
    """The keys of gres.conf, in lower case, by the name of the GRES."""
    count: int = 0
    numbers: dict[str, int] = field(default_factory=dict)
    lists: dict[str, str] = field(default_factory=dict)

    def add_node_key(self, key: str, value: object) -> None:
        name = key.lower()
        if name in ("gres", "features"):
            self.lists[name] = str(value)
        elif name not in _NUMBERS:
            known = "CPUs, Cores, Sockets, RealMemory, Features and Gres"
            raise BadInput(f"require_nodes knows {known}, but not {key}")
        elif str(value).isdecimal():
            self.numbers[name] = max(int(str(value)), self.numbers.get(name, 1))
        else:
            raise BadInput(f"require_nodes: {key} must be a number, not {value!r}")

    def shape(self) -> Shape:
        usual, sockets = NodeShape(), self.numbers.get("sockets", 1)
        cpus = max(self.numbers.get("cpus", 0), self.numbers.get("cores", 0)) or usual.cpus
        node = NodeShape(
            count=self.count or usual.count,
            gres=self.lists.get("gres") or self._gres_of_lines() or usual.gres,
            cpus=math.ceil(cpus / sockets) * sockets,
            sockets=sockets,
            memory=self.numbers.get("realmemory", usual.memory),
            features=self.lists.get("features", ""),
        )
        derived = [line for line in node.gres_lines() if line.split()[0][5:] not in self.gres]
        lines = sorted([*self._lines(), *derived], key=lambda line: "Name=gpu" not in line)
        settings = dict(self.settings)
        if "grestypes" in settings:  # the nodes' own GRES stay listed
            names = [*settings["grestypes"].split(","), *(g.name for g in parse_gres(node.gres))]
            settings["grestypes"] = ",".join(dict.fromkeys(names))
        return Shape((replace(node, gres_conf=lines),), settings)

    def suits(self, node: Node) -> bool:
        has = dict(zip(_NUMBERS, (node.cpus, node.cores, node.sockets, node.memory), strict=True))
        features = set(filter(None, self.lists.get("features", "").split(",")))
        return (
            all(has[name] >= number for name, number in self.numbers.items())
            and features <= set(node.record.members("ActiveFeatures"))
            and all(
                total((g for g in node.record.gres if item.type in (None, g.type)), item.name)
                >= item.count
                for item in parse_gres(self.lists.get("gres", ""))
            )
            and all(
                _holds(node, name, *pair) for name in self.gres for pair in self.gres[name].items()
            )
        )

    def unsuitable(self, inventory: Inventory) -> list[str]:
        return [name for name, node in inventory.nodes.items() if not self.suits(node)]

    def _lines(self) -> Iterator[str]:
        for name, keys in self.gres.items():
            line = " ".join([f"Name={name}", *(f"{key}={value}" for key, value in keys.items())])
            yield re.sub(r"/dev/(?=tty[\d\[])", "{dev}/", line)

    def _gres_of_lines(self) -> str:
        def item(name: str, keys: dict[str, str]) -> str:
            count = keys.get("count") or str(len(hostlist.expand(keys.get("file", ""))) or 1)
            return ":".join(filter(None, [name, keys.get("type"), count]))

        return ",".join(item(name, keys) for name, keys in self.gres.items())


def _holds(node: Node, name: str, key: str, value: str) -> bool:
    """Whether one key of gres.conf holds on a node. Real devices stand for the files named."""
    items = [item for item in node.record.gres if item.name == name]
    lines = node.gres_lines(name) or ()
    if key == "file":
        return (len(node.gpus) if name in ("mps", "shard") else total(items, name)) == len(
            hostlist.expand(value)
        )
    if key == "count":
        return total(items, name) == parse_gres(f"{name}:{value}")[0].count
    if key == "type":
        return any((item.type or "").lower() == value.lower() for item in items)
    if key == "flags":
        return set(value.lower().split(",")) <= (node.gres_flags(name) or frozenset())
    if key == "cores":
        return any(list(line.core_ids) == parse_ranges(value) for line in lines)
    return key == "links" and any(line.links == value for line in lines)
