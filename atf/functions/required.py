"""What a module's `require_*` calls ask for: a sandbox's shape, or a test for a node."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.cluster.shape import SLURMDBD, NodeShape, Shape
from atf.errors import BadInput
from atf.functions.gres_conf import RequiredGres, with_stand_ins
from atf.slurm.gres import parse_gres, total

_NUMBERS = ("cpus", "cores", "sockets", "corespersocket", "threadspercore", "realmemory")
_OTHER_SPELLINGS = {"socketsperboard": "sockets", "procs": "cpus", "feature": "features"}
# The controller does not start with one of these and no database.
_NEED_A_DATABASE = ("accountingstoragetres", "accountingstorageenforce")


@dataclass
class Requirements:
    settings: dict[str, str] = field(default_factory=dict)
    """slurm.conf, with keys in lower case."""
    files: dict[str, str] = field(default_factory=dict)
    gres: RequiredGres = field(default_factory=RequiredGres)
    count: int = 0
    numbers: dict[str, int] = field(default_factory=dict)
    """The least that a node must have."""
    lists: dict[str, str] = field(default_factory=dict)
    node_settings: dict[str, str] = field(default_factory=dict)
    have_changed: bool = False
    """Whether they may have, since the sandbox was built."""

    def add_node_key(self, key: str, value: object) -> None:
        name = _OTHER_SPELLINGS.get(key.lower(), key.lower())
        if name == "gres":
            self.lists[name], *words = str(value).split() or [""]
            for word in words:
                self.add_node_key(*word.partition("=")[::2])
        elif name == "features":
            self.lists[name] = str(value)
        elif name not in _NUMBERS:
            self.node_settings[key] = str(value)
        elif str(value).isdecimal():
            self.numbers[name] = max(int(str(value)), self.numbers.get(name, 1))
        else:
            raise BadInput(f"require_nodes: {key} must be a number, not {value!r}")

    def shape(self, more_files: Mapping[str, str]) -> Shape:
        files = {**self.files, **more_files}
        gres_conf = self.gres
        if "gres.conf" in files:
            gres_conf = RequiredGres({"": files["gres.conf"]}, is_whole=True)
        node = self._node(gres_conf)
        files["gres.conf"] = gres_conf.text(node.gres)
        settings = dict(self.settings)
        if "grestypes" in settings:  # the nodes' own GRES stay listed
            names = [*settings["grestypes"].split(","), *(g.name for g in parse_gres(node.gres))]
            settings["grestypes"] = ",".join(dict.fromkeys(names))
        if any(map(settings.get, _NEED_A_DATABASE)):
            settings.setdefault("accountingstoragetype", SLURMDBD)
        return Shape((node,), settings, files={k: with_stand_ins(v) for k, v in files.items()})

    def suits(self, node: Node) -> bool:
        shown = {key.lower(): value for key, value in node.record.fields.items()}
        counts = node.cpus, node.cores, node.sockets, node.cores // node.sockets, node.threads
        has = dict(zip(_NUMBERS, (*counts, node.memory), strict=True))
        features = set(filter(None, self.lists.get("features", "").split(",")))
        return (
            all(has[name] >= number for name, number in self.numbers.items())
            and features <= set(node.record.members("ActiveFeatures"))
            and all(
                total((g for g in node.record.gres if item.type in (None, g.type)), item.name)
                >= item.count
                for item in parse_gres(self.lists.get("gres", ""))
            )
            # scontrol may add to a value, as in `RestrictedCoresPerGPU=2(0-3)`.
            and all(
                shown.get(key.lower(), "").partition("(")[0] == value
                for key, value in self.node_settings.items()
            )
            and self.gres.holds_on(node)
        )

    def unsuitable(self, inventory: Inventory) -> list[str]:
        return [name for name, node in inventory.nodes.items() if not self.suits(node)]

    def _node(self, gres_conf: RequiredGres) -> NodeShape:
        usual, given = NodeShape(), self.numbers.get
        sockets, threads = given("sockets", 1), given("threadspercore", 1)
        cores = max(given("cores", 0), sockets * given("corespersocket", 0))
        cpus = max(given("cpus", 0), cores * threads) or usual.cpus
        return NodeShape(
            count=self.count or usual.count,
            gres=self.lists.get("gres") or gres_conf.of_each_node(),
            cpus=math.ceil(cpus / (sockets * threads)) * sockets * threads,
            sockets=sockets,
            threads=threads,
            memory=given("realmemory", usual.memory),
            features=self.lists.get("features", ""),
            gres_conf=(),
            prefix="node",
            settings=dict(self.node_settings),
        )
