"""What a cluster has, read once: its settings, the nodes of a run, and the route to each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from atf.cluster.left_out import LeftOut
from atf.cluster.node import Node
from atf.cluster.route import Route
from atf.slurm.version import Version

Partitions = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Inventory:
    version: Version
    config: Mapping[str, str]
    """`scontrol show config`, with keys in lower case."""
    partitions: Partitions
    """Those that the run submits to. A job that names no node goes to the first."""
    nodes: Mapping[str, Node]
    """The nodes that the run may use, each with the settings of its route's partition."""
    routes: Mapping[str, Route] = field(default_factory=dict)
    all_partitions: Partitions = field(default_factory=dict)
    excluded: tuple[str, ...] = ()
    """The other nodes of the cluster."""
    outside: Mapping[str, Node] = field(default_factory=dict)
    """The GPU nodes that no option leaves out, but that the run cannot use."""
    left_out: Mapping[str, LeftOut] = field(default_factory=dict)
    """Why not, for each of them."""
    remarks: tuple[str, ...] = ()
    """What the verdict must say about the run as a whole."""
    islands: Callable[[], Sequence[frozenset[str]]] = tuple
    """Sets of nodes within which a job can span several. Empty where any can be combined."""

    @property
    def gpu_nodes(self) -> dict[str, Node]:
        """Those that the verdict accounts for. They have GPUs, or should have."""
        return {name: n for name, n in {**self.nodes, **self.outside}.items() if n.is_gpu_node}

    @cached_property
    def main_route(self) -> Route:
        routes = (
            self.routes[name] for name in (*self.gpu_nodes, *self.nodes) if name in self.routes
        )
        order = list(self.partitions)
        return min(routes, key=lambda route: order.index(route.partition), default=Route(""))

    @property
    def hides_jobs(self) -> bool:
        return "jobs" in self.config.get("privatedata", "").lower()

    def together(self, nodes: Sequence[Node], count: int) -> list[Node]:
        """The first so many of these nodes that one job can have; none if there are not as many."""
        if count == 1:
            return list(nodes[:1])
        groups: dict[Hashable, list[Node]] = {}
        islands = self.islands()
        for node in nodes:
            route = self.routes.get(node.name) or self.main_route
            way = route, tuple(node.gpu_types) * route.form.is_typed
            for island in [i for i in islands if node.name in i] if islands else [frozenset()]:
                if len(group := groups.setdefault((way, island), [])) == count - 1:
                    return [*group, node]
                group.append(node)
        return []


def kinds(nodes: Iterable[Node]) -> list[list[Node]]:
    """Nodes are of a kind if they have the same partitions, GRES, CPUs and memory."""
    alike: dict[Hashable, list[Node]] = {}
    for node in nodes:
        fields = map(node.record.fields.get, ("Partitions", "CPUTot", "RealMemory"))
        alike.setdefault((*fields, *map(str, node.record.gres), node.is_gpu_node), []).append(node)
    return list(alike.values())
