"""The known defects of Slurm that a site's version and shape expose it to."""

from __future__ import annotations

from collections.abc import Iterator

from atf.conf.siteconf import NodeGroup, SiteConf
from atf.defects import DEFECTS, Defect, Trait
from atf.doctor.finding import Finding
from atf.slurm.gres import SHARED
from atf.slurm.releases import allocates_sockets
from atf.slurm.version import Version

PREFIX = "defect:"


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    return (finding for _, finding in _exposed(site, version))


def harmful(site: SiteConf, version: Version) -> Iterator[Finding]:
    """Those of `check` by which this site's jobs can get at each other's GPUs."""
    for defect, finding in _exposed(site, version):
        if defect.is_harmful(is_confined=site.confines_devices):
            yield finding


def _exposed(site: SiteConf, version: Version) -> Iterator[tuple[Defect, Finding]]:
    defects = [defect for defect in DEFECTS.values() if defect.is_expected_on(version)]
    # A partition may choose its own.
    records = (site.slurm, *site.slurm.partitions)
    by_socket = any(allocates_sockets(each.value("SelectTypeParameters")) for each in records)
    for group in site.groups:
        has = traits(group, by_socket=by_socket) if group.promised("gpu") else {}
        for defect in defects:
            if defect.traits and all(map(has.get, defect.traits)):
                cause = f"Slurm {version} has a known defect. {defect.description}"
                name = PREFIX + defect.id
                yield defect, Finding(name, "warning", cause, defect.way_out, None, group.names)


def traits(group: NodeGroup, *, by_socket: bool) -> dict[Trait, bool]:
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
        Trait.CR_SOCKET: by_socket,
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
