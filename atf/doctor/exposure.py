"""The known defects of Slurm that a site's version and shape expose it to."""

from __future__ import annotations

from collections.abc import Iterator

from atf.conf.siteconf import NodeGroup, SiteConf
from atf.defects import DEFECTS, Trait
from atf.doctor.finding import Finding
from atf.slurm.gres import SHARED
from atf.slurm.releases import allocates_sockets
from atf.slurm.version import Version

PREFIX = "defect:"


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    # Most of those without traits have findings of their own, which name the very line.
    splits = "multiple_sharing_gres_pj" in site.slurm.value("SelectTypeParameters").lower()
    by_setting = {"split-share-over-100-percent": (Trait.MPS, Trait.SEVERAL_GPUS)} if splits else {}
    defects = [
        (defect, needed)
        for defect in DEFECTS.values()
        if defect.affects(version) and (needed := defect.traits or by_setting.get(defect.id))
    ]
    # A partition may choose its own.
    records = (site.slurm, *site.slurm.partitions)
    by_socket = any(allocates_sockets(each.value("SelectTypeParameters")) for each in records)
    for group in site.groups:
        if not group.promised("gpu"):
            continue
        has = traits(group, by_socket=by_socket)
        for defect, needed in defects:
            # Better a warning too many, where the files cannot tell.
            if all(has.get(trait, True) for trait in needed):
                cause = f"Slurm {version} has a known defect. {defect.description}"
                yield Finding(
                    PREFIX + defect.id, "warning", cause, defect.way_out, None, group.names
                )


def traits(group: NodeGroup, *, by_socket: bool) -> dict[Trait, bool]:
    """Whether nodes with GPUs have each trait."""
    types = {item.type for item in group.declared("gpu") if item.type}
    shared = [name for name in SHARED if group.promised(name)]
    # AutoDetect finds cores and links by itself. The controller shows cores as sockets.
    has_cores = any(line.cores for line in group.lines_of("gpu")) or bool(group.autodetect)
    has_links = any(line.links for line in group.lines_of("gpu"))
    has_cores |= "(S:" in group.node.value("Gres")
    has_links = any(line.links for line in group.lines_of("gpu")) or bool(group.autodetect)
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
        Trait.LINKS: has_links,
        Trait.LINKS_WITHOUT_CORES: has_links and not has_cores,
        Trait.LINKS: has_links or bool(group.autodetect),
        Trait.LINKS_WITHOUT_CORES: has_links and not has_cores,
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
