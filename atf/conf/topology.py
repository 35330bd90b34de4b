"""topology.conf: the switches, blocks or rings that join a cluster's nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from atf.conf.conffile import Line, Malformed, names
from atf.slurm import hostlist

FILE = "topology.conf"
_KEYS = {"tree": "SwitchName", "block": "BlockName", "ring": "RingName"}


@dataclass(frozen=True)
class Fabric:
    plugin: str = "flat"
    """`flat`, `tree`, `block` or `ring`."""
    units: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """The nodes of each leaf switch, base block or ring, in the file's order."""
    spines: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """The switches right below each higher one."""
    sizes: tuple[int, ...] = ()
    """`BlockSizes`."""

    @classmethod
    def of(cls, plugin: str, lines: Iterable[Line]) -> Fabric:
        """`plugin` is `TopologyPlugin`. One that has no such file counts as flat."""
        plugin = plugin.lower().removeprefix("topology/")
        if plugin not in _KEYS:
            return cls()
        units, spines, sizes = {}, {}, []
        for line in lines:
            pairs, name = {key.lower(): value for key, value in line.pairs}, line.pairs[0][1]
            if line.kind == "blocksizes":
                if not all(map(str.isdecimal, sizes := name.split(","))) or "0" in sizes:
                    raise Malformed(line.place, f"BlockSizes={name} is no list of sizes")
            elif "switches" in pairs:
                spines[name] = tuple(names(pairs["switches"], line.place))
            elif "nodes" in pairs:
                units[name] = tuple(names(pairs["nodes"], line.place))
        return cls(plugin, units, spines, tuple(map(int, sizes)))

    @property
    def settings(self) -> dict[str, str]:
        """For slurm.conf."""
        return {"TopologyPlugin": f"topology/{self.plugin}"} if self.units else {}

    @property
    def files(self) -> dict[str, str]:
        lines = [
            f"{_KEYS[self.plugin]}={name} {key}={','.join(members)}\n"
            for key, table in (("Nodes", self.units), ("Switches", self.spines))
            for name, members in table.items()
        ]
        lines += [f"BlockSizes={','.join(map(str, self.sizes))}\n"] * bool(self.sizes)
        return {FILE: "".join(lines)} if self.units else {}

    def switches_below(self, switch: str) -> set[str]:
        """At any depth, and itself."""
        reached = [switch]
        for each in reached:
            reached += [child for child in self.spines.get(each, ()) if child not in reached]
        return set(reached)

    def nodes_below(self, switch: str) -> set[str]:
        return {node for each in self.switches_below(switch) for node in self.units.get(each, ())}

    def __str__(self) -> str:
        units = " ".join(hostlist.compress(list(nodes)) for nodes in self.units.values())
        return f"topology/{self.plugin} {units}".strip()
