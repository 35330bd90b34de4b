"""Where a twin is not like its site, in words."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from atf.cluster.shape import NodeShape
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.sandbox import twin_guesses, twin_nodes
from atf.sandbox.twin_settings import GPU_GRES
from atf.slurm import hostlist

MEMORY = 256_000
"""The megabytes of a node whose line gives none."""

_ABOUT_DEVICES = r"Cores=|Links=|near all CPUs|to sockets|gres\.conf|share counts|count is 0"


class Gap(NamedTuple):
    what: str
    needs: str = ""
    """A pattern for the words of a skip that this gap may be the cause of."""

    def may_cause(self, skip: str) -> bool:
        return bool(self.needs and re.search(self.needs, skip, re.IGNORECASE))


class NodeKind(NamedTuple):
    """The site's nodes of one GPU shape, and the twin's nodes that stand for them."""

    groups: list[NodeGroup]
    shape: NodeShape
    stand_ins: list[str]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]


def of_nodes(site: SiteConf, kinds: list[NodeKind], dynamic: list[str]) -> Iterator[Gap]:
    for kind in kinds:
        nodes, stand_ins = hostlist.compress(kind.names), hostlist.compress(kind.stand_ins)
        yield Gap(
            f"the nodes {nodes} and their devices: {stand_ins} stand in, with {kind.shape.gres}",
            r"(than|needs) ([3-9]|\d\d+) nodes" if len(kind.names) > len(kind.stand_ins) else "",
        )
    groups = [group for kind in kinds for group in kind.groups]
    twinned = {name for kind in kinds for name in kind.names}
    if others := [name for node in site.slurm.nodes for name in node.names if name not in twinned]:
        yield Gap(f"nodes without GPUs: {hostlist.compress(others)}")
    if dynamic:
        what = "what dynamic nodes register with: their GPUs follow gres.conf, the rest is made up"
        yield Gap(what, r"^(no node|fewer than \d+ nodes) with (?!a partition|SelectType)")
    if names := _names(group for group in groups if twin_nodes.is_guessed(group)):
        what = f"the Cores=, Links= and order that AutoDetect finds on {names}"
        yield Gap(f"{what}: their GPUs follow Gres= alone", _ABOUT_DEVICES)
    elif any(group.autodetect for group in groups):
        yield Gap("AutoDetect: the lines of gres.conf are taken on trust", _ABOUT_DEVICES)
    if names := _names(it for it in groups if twin_guesses.has_file_elsewhere(site, it)):
        what = f"the gres.conf of {names}, which is not in the folder"
        yield Gap(f"{what}: their GPUs follow Gres= alone", _ABOUT_DEVICES)
    static = (group for group in groups if group.names[0] not in dynamic)
    if names := _names(group for group in static if not group.node.value("RealMemory")):
        yield Gap(f"the 1 MB that {names} have without RealMemory=: the twin has {MEMORY}")
    yield from _of_lines(groups)
    lost = (
        feature
        for kind in kinds
        for group in kind.groups
        for feature in group.node.features
        if feature not in kind.shape.features.split(",")
    )
    yield from (Gap(what, "feature") for what in listed("features", lost))


def of_settings(site: SiteConf, dropped: list[str], *, has_database: bool) -> Iterator[Gap]:
    records = [next(iter(record.settings.values())).key for record in site.slurm.others]
    names = "|".join(re.escape(name.rpartition("=")[2]) for name in dropped)
    yield from (Gap(what, rf"\b({names})\b") for what in listed("settings", dropped + records))
    if has_database:
        yield Gap("the accounts, QOS and limits in the site's database", "QOS|limit|associat")
    elif site.slurm.has_database:
        what = "accounting: only the suite's twin has it, where its programs are at hand"
        yield Gap(what, "account|sacct|TRES|QOS")
    needs = "cgroup|bound to CPUs|confine" if site.slurm.value("TaskPlugin") else ""
    yield Gap("every other file, such as cgroup.conf, topology.yaml and plugstack.conf", needs)


def listed(what: str, names: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(names))
    return [f"{what}: {', '.join(distinct)}"] if distinct else []


def _of_lines(groups: list[NodeGroup]) -> Iterator[Gap]:
    lines, carried = [group.node for group in groups], twin_nodes.CARRIED_KEYS
    keys = (item.key for node in lines for key, item in node.settings.items() if key not in carried)
    yield from map(Gap, listed("node settings", keys))
    names = (item.name for node in lines for item in node.gres if item.name.lower() not in GPU_GRES)
    yield from (Gap(what, r"\bGRES ") for what in listed("other GRES", names))


def _names(groups: Iterable[NodeGroup]) -> str:
    return hostlist.compress([name for group in groups for name in group.names])
