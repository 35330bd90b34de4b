"""What a test needs of a cluster. A sandbox is built for it; any cluster is searched for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.cluster.shape import NodeShape, Shape
from atf.errors import NotApplicable
from atf.slurm import releases
from atf.slurm.version import Version

Condition = Callable[[Node], object]


@dataclass(frozen=True)
class Needs:
    """The arguments of `needs`. All counts but `nodes` are per node, and all are minimums."""

    nodes: int = 1
    gpus: int = 1
    types: int = 0
    """Different GPU types."""
    mps: bool = False
    shard: bool = False
    cpus: int = 1
    cores: int = 1
    jobs: int = 1
    """Jobs that fit side by side."""
    alone: bool = False
    """No one else's job on the nodes. Any test of more than one job at a time gets that too."""
    whole_nodes_too: bool = False
    """The test also holds where a partition gives every job whole nodes."""
    features: tuple[str, ...] = ()
    """What the Slurm version must support, by the names in `atf.slurm.releases`."""
    having: Mapping[str, Condition] = field(default_factory=dict)
    """Further conditions on a node, each under the words that say what a cluster lacks."""
    shape: Shape | None = None
    """The sandbox to build, where the counts above do not say enough."""
    sandbox: str = ""
    """Why the test can only run in a sandbox of its own shape, if so."""

    @classmethod
    def combine(cls, layers: Iterable[Mapping[str, Any]]) -> Needs:
        """The needs of several markers together. The first to give a shape decides it."""
        merged: dict[str, Any] = {}
        for layer in layers:
            cls(**layer)  # names an argument that is misspelt
            for name, value in layer.items():
                if name not in merged:
                    merged[name] = value
                elif isinstance(value, int):
                    merged[name] = max(merged[name], value)
                elif name == "having":
                    merged[name] = {**merged[name], **value}
                elif name == "features":
                    merged[name] += value
        return cls(**merged)

    @property
    def wants_idle_nodes(self) -> bool:
        return self.alone or self.jobs > 1

    def sandbox_shape(self) -> Shape:
        """The default sandbox, grown as far as these needs ask."""
        if self.shape:
            return self.shape
        usual = NodeShape()
        gpus = max(2, self.gpus, self.types)
        per_type = -(-gpus // self.types) if self.types else 0
        gres = [f"gpu:{chr(ord('a') + n)}100:{per_type}" for n in range(self.types)]
        gpus = per_type * self.types or gpus
        shares = f"shard:{8 * gpus}" if self.shard else f"mps:{100 * gpus}"
        node = NodeShape(
            count=max(usual.count, self.nodes),
            gres=",".join([*(gres or [f"gpu:{gpus}"]), shares]),
            cpus=max(usual.cpus, self.cpus, self.cores, self.jobs),
        )
        return Shape((node,))

    def require_version(self, version: Version) -> None:
        for feature in (*self.features, *["shards"] * self.shard):
            if not releases.supports(version, feature):
                raise NotApplicable(f"Slurm {version} does not have {feature}")

    def candidates(self, inventory: Inventory) -> list[Node]:
        """The nodes that suit, be they up or down. Raises NotApplicable, naming what is missing."""
        self.require_version(inventory.version)
        nodes = list(inventory.nodes.values())
        for lack, condition in self._conditions().items():
            nodes = [node for node in nodes if condition(node)]
            if len(nodes) < self.nodes:
                how_many = "no node" if self.nodes == 1 else f"fewer than {self.nodes} nodes"
                raise NotApplicable(f"{how_many} with {lack}{_where(inventory)}")
        if not inventory.together(nodes, self.nodes):
            raise NotApplicable(f"no {self.nodes} nodes that suit share a switch or a block")
        return nodes

    def _conditions(self) -> dict[str, Condition]:
        return {
            "GPUs": lambda node: node.gpus or not self.gpus,
            "MPS": lambda node: node.sharing == "mps" or not self.mps,
            "shards": lambda node: node.sharing == "shard" or not self.shard,
            f"{self.gpus} GPUs": lambda node: len(node.gpus) >= self.gpus,
            f"{self.types} GPU types" if self.types > 1 else "typed GPUs": (
                lambda node: len(node.gpu_types) >= self.types
            ),
            "SelectType=select/cons_tres": (
                lambda node: (
                    self.whole_nodes_too or node.has_setting("SelectType", "select/cons_tres")
                )
            ),
            "a partition that gives out parts of nodes": (
                lambda node: self.whole_nodes_too or not node.is_given_whole
            ),
            f"a partition that allows jobs of {self.nodes} nodes": (
                lambda node: (
                    not (most := node.config.get("maxnodes", "")).isdecimal()
                    or int(most) >= self.nodes
                )
            ),
            f"{self.cpus} CPUs": lambda node: node.cpus >= self.cpus,
            f"{self.cores} cores": lambda node: node.cores >= self.cores,
            f"room for {self.jobs} jobs": lambda node: node.max_jobs >= self.jobs,
            **self.having,
        }


def _where(inventory: Inventory) -> str:
    text = f" in partition {','.join(inventory.partitions)}"
    if inventory.outside:
        return f"{text} ({len(inventory.outside)} more are asleep or out of reach)"
    return f"{text} among those selected" if inventory.excluded else text
