"""A sandbox in the likeness of a site, from its slurm.conf and gres.conf."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from atf.cluster.shape import NodeShape, Shape
from atf.conf.conffile import printable
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.errors import BadInput, Wrong
from atf.sandbox import twin_nodes, twin_settings
from atf.sandbox.twin_settings import GPU_GRES, fits
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm

_NODES_PER_SHAPE = 2
_NAME = r"[\w.+-]+"


class Twin(NamedTuple):
    shape: Shape
    left_out: list[str]
    """A line for each kind of thing in which the twin differs from the site."""


@dataclass(frozen=True)
class _Kind:
    """The site's nodes of one GPU shape, and the twin's nodes that stand for them."""

    groups: list[NodeGroup]
    shape: NodeShape
    stand_ins: list[str]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]


def twin_of(directory: Path) -> Twin:
    """The twin of the site whose files are in `directory`. Nothing is run, written or contacted."""
    site = SiteConf.read(directory)
    kinds = list(_kinds(site))
    if not kinds:
        raise BadInput(
            f"no node in {site.slurm.place.path} has gpu in its Gres=, so there is nothing to "
            "rehearse; `atf doctor --conf` may tell why"
        )
    settings = twin_settings.of_cluster(site.slurm)
    partitions, about_partitions = _partitions(site, kinds)
    shape = Shape(tuple(kind.shape for kind in kinds), settings.kept, partitions=partitions)
    left_out = [
        *_about_nodes(site, kinds),
        *about_partitions,
        *_listed("settings", [*settings.dropped, *_kinds_of_records(site)]),
        "every other file, such as cgroup.conf, topology.conf and plugstack.conf",
    ]
    return Twin(shape, [printable(line) for line in left_out])


def require_accepted(slurm: Slurm) -> None:
    """Raises Wrong, in Slurm's words, if a running twin has a node that Slurm turned down."""
    if troubles := [node.trouble for node in queries.nodes(slurm).values() if node.trouble]:
        raise Wrong("this Slurm rejects the site's configuration:\n  " + "\n  ".join(troubles))


def _kinds(site: SiteConf) -> Iterator[_Kind]:
    alike: dict[NodeShape, list[NodeGroup]] = {}
    for group in site.groups:
        if any(item.name.lower() == "gpu" and item.count != 0 for item in group.node.gres):
            alike.setdefault(twin_nodes.gpu_shape(group), []).append(group)
    for index, (shape, groups) in enumerate(alike.items()):
        common = set.intersection(*(set(group.node.features) for group in groups))
        shape = dataclasses.replace(
            shape,
            count=_NODES_PER_SHAPE,
            memory=min(map(_memory, groups)),
            features=",".join(sorted(name for name in common if fits(_NAME, name))),
        )
        numbers = range(index * _NODES_PER_SHAPE + 1, (index + 1) * _NODES_PER_SHAPE + 1)
        yield _Kind(groups, shape, [f"{shape.prefix}{number}" for number in numbers])


def _memory(group: NodeGroup) -> int:
    megabytes = group.node.value("RealMemory") or "1"
    if not fits(r"0*[1-9][0-9]{0,11}", megabytes):
        place = group.node.place_of("RealMemory")
        raise BadInput(f"{place}: RealMemory={megabytes} is not a number of megabytes")
    return int(megabytes)


def _partitions(site: SiteConf, kinds: list[_Kind]) -> tuple[tuple[str, ...], list[str]]:
    """The partition lines, and what they leave out. The default one has all the twin's nodes."""
    nodes: dict[str, list[str]] = {}
    settings: dict[str, dict[str, str]] = {}
    absent, dropped = [], []
    # The site's own default comes first, and so stays the default if it can.
    for record in sorted(site.slurm.partitions, key=lambda p: p.value("Default").lower() != "yes"):
        name, members = record.value("PartitionName"), site.slurm.nodes_of(record)
        ours = [node for kind in kinds if members & set(kind.names) for node in kind.stand_ins]
        if ours and fits(_NAME, name):
            sorted_ = twin_settings.of_partition(record)
            nodes[name], settings[name] = ours, sorted_.kept
            dropped += sorted_.dropped
        else:
            absent.append(name)
    left_out = [*_listed("partitions", absent), *_listed("partition settings", dropped)]
    everything = [node for kind in kinds for node in kind.stand_ins]
    default = next((name for name in nodes if nodes[name] == everything), None)
    if default is None:
        default = "_".join(["twin", *(name for name in nodes if name.startswith("twin"))])
        nodes[default], settings[default] = everything, _in_common(list(settings.values()))
        left_out.append(
            f"the default partition: it is {default}, with every node and only those settings "
            "that all GPU partitions share"
        )
    settings[default]["Default"] = "YES"
    lines = (
        f"PartitionName={name} Nodes={hostlist.compress(nodes[name])}"
        + "".join(f" {key}={value}" for key, value in settings[name].items())
        for name in nodes
    )
    return tuple(lines), left_out


def _in_common(each: list[Mapping[str, str]]) -> dict[str, str]:
    first, *rest = each or [{}]
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in rest)}


def _about_nodes(site: SiteConf, kinds: list[_Kind]) -> Iterator[str]:
    for kind in kinds:
        yield (
            f"the nodes {hostlist.compress(kind.names)} and their devices: "
            f"{hostlist.compress(kind.stand_ins)} stand in, with {kind.shape.gres}"
        )
    groups = [group for kind in kinds for group in kind.groups]
    twinned = {name for kind in kinds for name in kind.names}
    others = [name for node in site.slurm.nodes for name in node.names if name not in twinned]
    if others:
        yield f"nodes without GPUs: {hostlist.compress(others)}"
    if guessed := [
        name for group in groups if twin_nodes.is_guessed(group) for name in group.names
    ]:
        yield (
            f"the Cores=, Links= and order that AutoDetect finds on {hostlist.compress(guessed)}: "
            "their GPUs follow Gres= alone"
        )
    elif any(group.autodetect for group in groups):
        yield "AutoDetect: the lines of gres.conf are taken on trust"
    lines = [group.node for group in groups]
    carried = twin_nodes.CARRIED_KEYS
    keys = (item.key for node in lines for key, item in node.settings.items() if key not in carried)
    yield from _listed("node settings", keys)
    names = (item.name for node in lines for item in node.gres)
    yield from _listed("other GRES", (name for name in names if name.lower() not in GPU_GRES))
    lost = (
        feature
        for kind in kinds
        for group in kind.groups
        for feature in group.node.features
        if feature not in kind.shape.features.split(",")
    )
    yield from _listed("features", lost)


def _kinds_of_records(site: SiteConf) -> list[str]:
    return [next(iter(record.settings.values())).key for record in site.slurm.others]


def _listed(what: str, names: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(names))
    return [f"{what}: {', '.join(distinct)}"] if distinct else []
