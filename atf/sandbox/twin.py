"""A sandbox in the likeness of a site, from its slurm.conf and gres.conf."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from atf.cluster.shape import NodeShape, Shape
from atf.conf.conffile import printable
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.errors import BadInput, Wrong
from atf.sandbox import twin_gaps, twin_guesses, twin_nodes, twin_settings
from atf.sandbox.twin_gaps import Gap, NodeKind, listed
from atf.sandbox.twin_settings import fits
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm

_NODES_PER_SHAPE = 2
_NAME = r"[\w.+-]+"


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
    shape = Shape(tuple(kind.shape for kind in kinds), settings.kept, partitions=partitions)
    gaps = [
        *twin_gaps.of_nodes(site, kinds, dynamic),
        *map(Gap, about_partitions),
        *twin_gaps.of_settings(site, settings.dropped, has_database=shape.has_database),
    ]
    return Likeness(shape, [Gap(printable(gap.what), gap.needs) for gap in gaps])


def require_accepted(slurm: Slurm) -> None:
    """Raises Wrong, in Slurm's words, if a running twin has a node that Slurm turned down."""
    if troubles := [node.trouble for node in queries.nodes(slurm).values() if node.trouble]:
        raise Wrong("this Slurm rejects the site's configuration:\n  " + "\n  ".join(troubles))


def _kinds(site: SiteConf) -> Iterator[NodeKind]:
    alike: dict[NodeShape, list[NodeGroup]] = {}
    for group in site.groups:
        if any(item.name.lower() == "gpu" and item.count != 0 for item in group.node.gres):
            is_guessed = twin_guesses.has_file_elsewhere(site, group)
            shape = twin_nodes.gpu_shape(twin_guesses.as_declared(group) if is_guessed else group)
            alike.setdefault(shape, []).append(group)
    for index, (shape, groups) in enumerate(alike.items()):
        common = set.intersection(*(set(group.node.features) for group in groups))
        shape = dataclasses.replace(
            shape,
            count=_NODES_PER_SHAPE,
            memory=min(map(_memory, groups)),
            features=",".join(sorted(name for name in common if fits(_NAME, name))),
        )
        numbers = range(index * _NODES_PER_SHAPE + 1, (index + 1) * _NODES_PER_SHAPE + 1)
        yield NodeKind(groups, shape, [f"{shape.prefix}{number}" for number in numbers])


def _memory(group: NodeGroup) -> int:
    if not group.node.value("RealMemory"):
        return twin_gaps.MEMORY
    if not (megabytes := group.node.number("RealMemory")):
        place, value = group.node.place_of("RealMemory"), group.node.value("RealMemory")
        raise BadInput(f"{place}: RealMemory={value} is not a number of megabytes")
    return megabytes


def _partitions(site: SiteConf, kinds: list[NodeKind]) -> tuple[tuple[str, ...], list[str]]:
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
    left_out = [*listed("partitions", absent), *listed("partition settings", dropped)]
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
