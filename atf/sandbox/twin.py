"""A sandbox in the likeness of a site, from its slurm.conf and gres.conf."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from atf.cluster.shape import NodeShape, Shape
from atf.conf.conffile import printable
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.conf.slurmconf import Record
from atf.errors import BadInput, Wrong
from atf.sandbox import twin_gaps, twin_guesses, twin_nodes, twin_settings, twin_topology
from atf.sandbox.twin_gaps import Gap, NodeKind, listed
from atf.sandbox.twin_settings import fits
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm

_NODES_PER_SHAPE = 2
NAME = r"[\w.+-]+"


class Twin(NamedTuple):
    shape: Shape
    left_out: list[str]
    """A line for each kind of thing in which the twin differs from the site."""


class Likeness(NamedTuple):
    shape: Shape
    gaps: list[Gap]

    @property
    def twin(self) -> Twin:
        return Twin(self.shape, [gap.what for gap in self.gaps])


def twin_of(directory: Path) -> Twin:
    """The twin of the site whose files are in `directory`. Nothing is run, written or contacted."""
    return likeness(SiteConf.read(directory)).twin


def likeness(site: SiteConf, *, with_database: bool = False) -> Likeness:
    """`with_database` gives the twin of a site that has accounting an empty one of its own."""
    site, dynamic = twin_guesses.with_dynamic_nodes(site)
    kinds = list(_kinds(site))
    if not kinds:
        raise BadInput(
            f"no node in {site.slurm.place.path} has gpu in its Gres=, so there is nothing to "
            "rehearse; `atf doctor --conf` may tell why"
        )
    settings = twin_settings.of_cluster(site.slurm, with_database=with_database)
    partitions, about_partitions = _partitions(site, kinds)
    fabric = twin_topology.fabric_of(site, kinds)
    nodes, kept = tuple(kind.shape for kind in kinds), {**settings.kept, **fabric.settings}
    shape = Shape(nodes, kept, partitions=partitions, files=fabric.files)
    carried = {key.lower() for key in fabric.settings}
    dropped = [key for key in settings.dropped if key.lower() not in carried]
    gaps = [
        *twin_gaps.of_nodes(site, kinds, dynamic),
        *map(Gap, about_partitions),
        *twin_gaps.of_settings(site, dropped, has_database=shape.has_database),
    ]
    return Likeness(shape, [Gap(printable(gap.what), gap.needs) for gap in gaps])


def require_accepted(slurm: Slurm) -> None:
    """Raises Wrong, in Slurm's words, if a running twin has a node that Slurm turned down."""
    if troubles := [node.trouble for node in queries.nodes(slurm).values() if node.trouble]:
        raise Wrong("this Slurm rejects the site's configuration:\n  " + "\n  ".join(troubles))


def shape_of(site: SiteConf, group: NodeGroup) -> NodeShape:
    is_guessed = not _has_gpus(group) or twin_guesses.has_file_elsewhere(site, group)
    return twin_nodes.gpu_shape(twin_guesses.as_declared(group) if is_guessed else group)


def _has_gpus(group: NodeGroup) -> bool:
    return any(item.name.lower() == "gpu" and item.count != 0 for item in group.node.gres)


def _kinds(site: SiteConf) -> Iterator[NodeKind]:
    alike: dict[NodeShape, list[NodeGroup]] = {}
    for group in site.groups:
        if _has_gpus(group):
            alike.setdefault(shape_of(site, group), []).append(group)
    for index, (shape, groups) in enumerate(alike.items()):
        common = set.intersection(*(set(group.node.features) for group in groups))
        shape = dataclasses.replace(
            shape,
            count=_NODES_PER_SHAPE,
            memory=min(map(memory_of, groups)),
            features=",".join(sorted(name for name in common if fits(NAME, name))),
        )
        numbers = range(index * _NODES_PER_SHAPE + 1, (index + 1) * _NODES_PER_SHAPE + 1)
        yield NodeKind(groups, shape, [f"{shape.prefix}{number}" for number in numbers])


def memory_of(group: NodeGroup) -> int:
    if not group.node.value("RealMemory"):
        return twin_gaps.MEMORY
    if not (megabytes := group.node.number("RealMemory")):
        place, value = group.node.place_of("RealMemory"), group.node.value("RealMemory")
        raise BadInput(f"{place}: RealMemory={value} is not a number of megabytes")
    return megabytes


def users_partitions(site: SiteConf) -> list[str]:
    """Those with GPUs that any user can submit to, the default first; or else the next best."""
    site, _ = twin_guesses.with_dynamic_nodes(site)
    gpu_nodes = {name for group in site.groups if _has_gpus(group) for name in group.names}
    ranks = {
        record.value("PartitionName"): _rank(record)
        for record in site.slurm.partitions
        if fits(NAME, record.value("PartitionName")) and gpu_nodes & site.slurm.nodes_of(record)
    }
    best = min((rank[:2] for rank in ranks.values()), default=None)
    return [name for name in sorted(ranks, key=ranks.__getitem__) if ranks[name][:2] == best]


def _rank(partition: Record) -> tuple[bool, bool, bool]:
    """Whether it is shut, whether it is for few, and whether it is not the default."""
    is_shut = partition.value("State").upper() not in ("", "UP")
    is_for_few = any(map(partition.is_on, ("Hidden", "RootOnly", "ReqResv"))) or (
        partition.value("AllowGroups").upper() not in ("", "ALL")
    )
    is_default = partition.is_on("Default")
    return is_shut, is_for_few and not is_default, not is_default


def _partitions(site: SiteConf, kinds: list[NodeKind]) -> tuple[tuple[str, ...], list[str]]:
    """The partition lines, and what they leave out. Those that users use come first."""
    lines, absent, dropped = [], [], []
    served: set[str] = set()
    for record in sorted(site.slurm.partitions, key=_rank):
        name, members = record.value("PartitionName"), site.slurm.nodes_of(record)
        ours = [node for kind in kinds if members & set(kind.names) for node in kind.stand_ins]
        # One that users cannot use is needed only for nodes that are in no other.
        is_needless = any(_rank(record)[:2]) and served.issuperset(ours)
        if is_needless or not (ours and fits(NAME, name)):
            absent.append(name)
            continue
        settings = twin_settings.of_partition(record)
        served.update(ours)
        dropped += settings.dropped
        pairs = (f" {key}={value}" for key, value in settings.kept.items())
        lines.append(f"PartitionName={name} Nodes={hostlist.compress(ours)}{''.join(pairs)}")
    left_out = [*listed("partitions", absent), *listed("partition settings", dropped)]
    if strays := [node for kind in kinds for node in kind.stand_ins if node not in served]:
        lines.append(f"PartitionName=atf_strays Nodes={hostlist.compress(strays)}")
        left_out.append(f"that {hostlist.compress(strays)} are in no partition: here they have one")
    lines[0] += " Default=YES"
    return tuple(lines), left_out
