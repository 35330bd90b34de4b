"""GPUs that Slurm accepts in silence, although any job can use them, or none can."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from atf.cluster.node import Node
from atf.conf.conffile import Place
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.doctor.finding import Finding, FindingKind
from atf.errors import BadInput
from atf.slurm.releases import supports
from atf.slurm.version import Version

UNCONFINED = FindingKind(
    "unconfined", "nothing keeps a job from opening GPUs that it was not given"
)
NO_CGROUPS = FindingKind(
    "cgroup-disabled", "a cgroup plugin with `CgroupPlugin=disabled`: slurmd stops"
)
NO_CONSUME = FindingKind(
    "no-consume", "GPUs marked `no_consume`: any number of jobs hold them at once"
)
NO_PARTITION = FindingKind(
    "no-partition", "a GPU node in no partition that is up: no job can run on it"
)


def check(site: SiteConf, version: Version, *, is_running: bool = False) -> Iterator[Finding]:
    yield from _confinement(site)
    yield from _cgroups_disabled(site, version)
    for group in site.gpu_groups:
        if any(item.no_consume for item in group.declared("gpu")):
            yield dataclasses.replace(_no_consume(group.node.place_of("Gres")), nodes=group.names)
    yield from _partitions(site, is_running=is_running)


def of_node(node: Node, *, has_partitions: bool) -> Iterator[Finding]:
    """The same, as the controller shows a node."""
    if not node.confines_devices:
        yield _unconfined(None, ["the controller shows no task/cgroup with ConstrainDevices=yes"])
    if any(item.name == "gpu" and item.no_consume for item in node.record.gres):
        yield _no_consume(None)
    if has_partitions and not node.record.members("Partitions"):
        yield _no_partition(None)


def _names(groups: Iterable[NodeGroup]) -> tuple[str, ...]:
    return tuple(name for group in groups for name in group.names)


def _confinement(site: SiteConf) -> Iterator[Finding]:
    if site.confines_devices or not site.gpu_groups:
        return
    try:
        site.lines_of("cgroup.conf")
    except BadInput:
        return  # a finding of its own, or listed as unread
    place, lacks = site.slurm.place_of("TaskPlugin"), []
    if "cgroup" not in site.slurm.value("TaskPlugin"):
        lacks.append("TaskPlugin lacks task/cgroup")
    if not site.has_file("cgroup.conf"):
        lacks.append("there is no cgroup.conf here to set ConstrainDevices")
    elif not site.cgroup.is_on("ConstrainDevices"):
        lacks.append("cgroup.conf does not turn ConstrainDevices on")
        place = site.cgroup.place_of("ConstrainDevices")
    yield dataclasses.replace(_unconfined(place, lacks), nodes=_names(site.gpu_groups))


def _cgroups_disabled(site: SiteConf, version: Version) -> Iterator[Finding]:
    if site.cgroup.value("CgroupPlugin").lower() != "disabled":
        return
    chosen = {key: site.slurm.value(key) for key in ("TaskPlugin", "JobAcctGatherType")}
    chosen["ProctrackType"] = site.slurm.value("ProctrackType") or "cgroup"
    if not supports(version, "CgroupPlugin=disabled"):
        cause = f"Slurm {version} has no CgroupPlugin=disabled, so slurmd stops."
    elif users := [key for key, plugin in chosen.items() if "cgroup" in plugin]:
        cause = f"CgroupPlugin=disabled, but {' and '.join(users)} use cgroups, so slurmd stops."
    else:
        return
    yield NO_CGROUPS.stopper(site.cgroup.place_of("CgroupPlugin"), cause, "Remove this line.")


def _partitions(site: SiteConf, *, is_running: bool) -> Iterator[Finding]:
    listed = {name for it in site.slurm.partitions for name in site.slurm.nodes_of(it)}
    # A running cluster may have partitions, and any cluster dynamic nodes, that are in no file.
    has_more = is_running or site.slurm.takes_dynamic_nodes
    is_sure = not has_more and listed.isdisjoint(_names(site.gpu_groups))
    usable = (it for it in site.slurm.partitions if it.value("State").upper() in ("", "UP"))
    served = {name for partition in usable for name in site.slurm.nodes_of(partition)}
    for group in site.gpu_groups:
        stray = tuple(name for name in group.names if name not in served)
        if stray and group.node.value("State").upper() != "FUTURE":
            yield dataclasses.replace(_no_partition(group.node.place, sure=is_sure), nodes=stray)


def _unconfined(place: Place | None, lacks: list[str]) -> Finding:
    return UNCONFINED.warning(
        place,
        "Any job can open every GPU of its node, also one that asked for none: "
        f"{' and '.join(lacks)}.",
        "Set ConstrainDevices=yes in cgroup.conf, add task/cgroup to TaskPlugin, and restart "
        "the daemons.",
    )


def _no_consume(place: Place | None) -> Finding:
    return NO_CONSUME.warning(
        place,
        "The GPUs are marked no_consume, so any number of jobs hold the same ones at once, and "
        "none gets CUDA_VISIBLE_DEVICES.",
        "Remove no_consume. To share GPUs, use mps or shard.",
    )


def _no_partition(place: Place | None, *, sure: bool = False) -> Finding:
    return NO_PARTITION.error(
        place,
        "The node is in no partition that is up. It looks idle, and runs no job.",
        "Add it to Nodes= of a PartitionName line that has State=UP.",
        sure=sure,
    )
