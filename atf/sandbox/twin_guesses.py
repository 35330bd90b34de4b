"""The nodes and GPUs that a site's files leave unsaid, as a twin takes them to be."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from atf.conf.gresconf import GresLine
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.conf.slurmconf import NodeLine, Setting
from atf.sandbox import twin_nodes
from atf.slurm.gres import SHARED

DYNAMIC = "dynamic"
_CPUS_PER_GPU = 4


def with_dynamic_nodes(site: SiteConf) -> tuple[SiteConf, list[str]]:
    """With a node for each kind that only gres.conf describes, and the names of those."""
    if not site.slurm.takes_dynamic_nodes:
        return site, []
    static = {name for line in site.slurm.nodes for name in line.names}
    named = (line.nodes for line in site.gres.lines if line.nodes and line.name == "gpu")
    names = list(dict.fromkeys(nodes[0] for nodes in named if static.isdisjoint(nodes)))
    if not (names or site.gpu_groups) and "gpu" in site.slurm.members("GresTypes"):
        names = [DYNAMIC]
    nodes = (*site.slurm.nodes, *(_dynamic_node(site, name) for name in names))
    slurm = dataclasses.replace(site.slurm, nodes=nodes)
    return dataclasses.replace(site, slurm=slurm), names


def has_file_elsewhere(site: SiteConf, group: NodeGroup) -> bool:
    """Whether the group's gres.conf is evidently not the one in the folder."""
    if group.autodetect or group.names[0] in site.own_gres:
        return False
    if group.lines_of("gpu"):
        return site.may_have_own_gres(group)
    is_one_nodes = len({name for line in site.gres.lines for name in line.nodes or ()}) == 1
    return not site.is_configless and (not site.has_gres_file or is_one_nodes)


def as_declared(group: NodeGroup) -> NodeGroup:
    """With the lines of gres.conf that would fit its `Gres=`. Shares need none."""
    bare = dataclasses.replace(group, lines=())
    return dataclasses.replace(bare, lines=tuple(twin_nodes.as_declared(bare)))


def _dynamic_node(site: SiteConf, name: str) -> NodeLine:
    lines = site.gres.for_node(name)
    gpus = sum(line.devices for line in lines if line.name == "gpu")
    cores = sorted({line.core_ids for line in lines if line.core_ids})
    size = len(cores[0]) if cores else _CPUS_PER_GPU * max(gpus, 2)
    features = (other.value("Feature") for other in site.slurm.others)
    values = {
        "NodeName": name,
        "Gres": ",".join(_gres(lines)) if gpus else ",".join(["gpu:2", *_gres(lines)]),
        "Sockets": str(max(max(it) for it in cores) // size + 1 if cores else 1),
        "CoresPerSocket": str(size),
        "Features": ",".join(filter(None, features)),
    }
    place = site.slurm.place_of("MaxNodeCount")
    settings = {key.lower(): Setting(key, value, place) for key, value in values.items()}
    return NodeLine(settings, place, (name,))


def _gres(lines: Iterable[GresLine]) -> Iterator[str]:
    amounts: Counter[str] = Counter()
    for line in lines:
        if line.name in SHARED:
            amounts[line.name] += line.amount
        elif line.name == "gpu" and line.devices:
            amounts[":".join(filter(None, ("gpu", line.type)))] += line.devices
    return (f"{kind}:{amount}" for kind, amount in amounts.items())
