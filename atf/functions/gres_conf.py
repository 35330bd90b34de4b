"""The gres.conf that a module asks for, and whether an attached node's is as good."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from atf.cluster.node import Node
from atf.cluster.shape import usual_gres_lines
from atf.slurm import hostlist
from atf.slurm.gres import parse_gres, parse_ranges, total


def with_stand_ins(text: str) -> str:
    return re.sub(r"/dev/(?=tty[\d\[])", "{dev}/", text)


@dataclass
class RequiredGres:
    texts: dict[object, str] = field(default_factory=dict)
    """What each call gave, under what a later call must repeat to replace it."""
    is_whole: bool = False
    """Whether the module wrote the file itself, so that nothing may be added."""

    def text(self, gres: str) -> str:
        """The file, with usual lines for what nodes of this `Gres=` have and it does not name."""
        own = "\n".join(self.texts.values())
        if self.is_whole:
            return own
        named = {keys.get("name") for keys in self._lines()}
        if re.search(r"(?i)\bAutoDetect=(?!off)", own):
            named.add("gpu")
        usual = usual_gres_lines(gres)
        added = [line for line in usual if line.split()[0].removeprefix("Name=") not in named]
        gpus_first = sorted([*self.texts.values(), *added], key=lambda text: "Name=gpu" not in text)
        return "".join(f"{text}\n" for text in gpus_first)

    def of_each_node(self) -> str:
        """The `Gres=` that follows from the lines for all nodes."""
        counts: Counter[str] = Counter()
        for keys in self._lines():
            if "name" in keys and "nodename" not in keys:
                name = ":".join(filter(None, [keys["name"], keys.get("type")]))
                count = keys.get("count") or len(hostlist.expand(keys.get("file", ""))) or 1
                counts[name] += parse_gres(f"{name}:{count}")[0].count
        return ",".join(f"{name}:{count}" for name, count in counts.items())

    def holds_on(self, node: Node) -> bool:
        return all(
            "name" in keys and (key == "name" or _holds(node, keys["name"], key, value))
            for keys in self._lines()
            for key, value in keys.items()
        )

    def _lines(self) -> list[dict[str, str]]:
        lines = "\n".join(self.texts.values()).splitlines()
        pairs = (re.findall(r"(\w+)=(\S*)", line.partition("#")[0]) for line in lines)
        return [{key.lower(): value for key, value in each} for each in pairs if each]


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
