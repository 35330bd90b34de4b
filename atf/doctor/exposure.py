"""The known defects of Slurm that a site's version and shape expose it to."""

from __future__ import annotations

from collections.abc import Iterator

from atf.conf.siteconf import NodeGroup, SiteConf
from atf.defects import Trait, every, find
from atf.doctor.finding import Finding
from atf.doctor.settings import select_type
from atf.slurm.gres import SHARED
from atf.slurm.releases import allocates_sockets
from atf.slurm.version import Version

PREFIX = "defect:"


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    alike: dict[frozenset[Trait], list[str]] = {}
    shared = traits_of_site(site, version)
    for group in site.gpu_groups:
        has = frozenset(trait for trait, is_so in (shared | traits(group)).items() if is_so)
        alike.setdefault(has, []).extend(group.names)
    for defect in (defect for defect in every() if defect.is_expected_on(version)):
        needed = defect.traits
        exposed = (nodes for has, nodes in alike.items() if needed and has.issuperset(needed))
        if names := tuple(name for nodes in exposed for name in nodes):
            cause = f"Slurm {version} has a known defect. {defect.description}"
            name = PREFIX + defect.id
            yield Finding(name, "warning", cause, defect.way_out, None, names, defect=defect.id)


def is_harmful(finding: Finding, site: SiteConf) -> bool:
    """Whether this site's jobs can get at each other's GPUs by a defect that `check` found."""
    return find(finding.defect or "").is_harmful(is_confined=site.confines_devices)


def traits_of_site(site: SiteConf, version: Version) -> dict[Trait, bool]:
    conf, groups = site.slurm, site.gpu_groups
    records = (conf, *conf.partitions)  # a partition may choose its own

    def is_set(key: str) -> bool:
        return any(each.number(key) for each in records)

    return {
        Trait.CR_SOCKET: any(allocates_sockets(it.value("SelectTypeParameters")) for it in records),
        Trait.MULTIPLE_SHARING: (
            Trait.MULTIPLE_SHARING.value in conf.value("SelectTypeParameters").upper()
        ),
        Trait.SEVERAL_NODES: sum(len(group.names) for group in groups) > 1,
        Trait.UNLIKE_NODES: len({group.promised("gpu") for group in groups}) > 1,
        Trait.MAX_MEM_PER_CPU: is_set("MaxMemPerCPU"),
        Trait.DEF_CPU_PER_GPU: is_set("DefCpuPerGPU"),
        Trait.DEF_MEM_PER_GPU: is_set("DefMemPerGPU"),
        Trait.PREEMPTION: conf.value("PreemptType").lower() not in ("", "preempt/none"),
        Trait.ACCOUNTING: conf.has_database,
        Trait.LINEAR: "linear" in select_type(conf, version),
    }


def traits(group: NodeGroup) -> dict[Trait, bool]:
    """Whether nodes with GPUs have each trait."""
    types = {item.type for item in group.declared("gpu") if item.type}
    shared = [name for name in SHARED if group.promised(name)]
    lines = group.lines_of("gpu")
    # AutoDetect finds cores and links by itself. The controller shows cores as sockets.
    is_placed = bool(group.autodetect) or "(S:" in group.node.value("Gres")
    has_cores = is_placed or any(line.cores for line in lines)
    return {
        Trait.GPUS: True,
        Trait.SEVERAL_GPUS: group.promised("gpu") > 1,
        Trait.UNTYPED: not types,
        Trait.TYPED: bool(types),
        Trait.SEVERAL_TYPES: len(types) > 1,
        Trait.SHARED: bool(shared),
        Trait.MPS: "mps" in shared,
        Trait.SHARD: "shard" in shared,
        Trait.UNEVEN_SHARES: any(_is_uneven(group, name) for name in shared),
        Trait.CORES: has_cores,
        Trait.NO_CORES: not has_cores,
        Trait.LINKS: bool(group.autodetect) or any(line.links for line in lines),
        Trait.THREADS: group.node.topology.cpus > group.node.topology.cores,
        Trait.RESTRICTED_CORES: bool(group.node.number("RestrictedCoresPerGPU")),
        Trait.OTHER_GRES: any(item.name not in ("gpu", *SHARED) for item in group.node.gres),
    }


def _is_uneven(group: NodeGroup, name: str) -> bool:
    lines = [line for line in group.lines_of(name) if line.devices]
    if not lines:
        return group.promised(name) % group.promised("gpu") != 0
    if sum(line.devices for line in lines) < group.promised("gpu"):
        return True  # the others have none
    return len({line.amount / line.devices for line in lines}) > 1 or any(
        line.amount % line.devices for line in lines
    )
