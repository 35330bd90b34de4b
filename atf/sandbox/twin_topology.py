"""A site's switches, blocks or rings, cut down to the nodes that stand in for its own."""

from __future__ import annotations

from collections.abc import Sequence

from atf.conf import topology
from atf.conf.siteconf import SiteConf
from atf.conf.topology import Fabric
from atf.errors import BadInput
from atf.sandbox.twin_gaps import NodeKind


def fabric_of(site: SiteConf, kinds: Sequence[NodeKind]) -> Fabric:
    """Flat where the site's cannot be carried over. No name or other text of the site's is kept."""
    if site.has_file("topology.yaml") or site.slurm.value("TopologyParam"):
        return Fabric()
    try:
        real = Fabric.of(site.slurm.value("TopologyPlugin"), site.lines_of(topology.FILE))
    except BadInput:  # which is for the doctor to report
        return Fabric()
    units: dict[str, tuple[str, ...]] = {}
    for kind in kinds:
        # Together, in the unit that has most of their kind, so that one job can have them all.
        counts = {name: len({*nodes} & {*kind.names}) for name, nodes in real.units.items()}
        if not any(counts.values()):
            return Fabric()
        home = max(counts, key=counts.__getitem__)
        units[home] = (*units.get(home, ()), *kind.stand_ins)
    used = [name for name in real.units if name in units]
    spines = [name for name in real.spines if not real.switches_below(name).isdisjoint(used)]
    new = {name: f"u{number}" for number, name in enumerate([*used, *spines], 1)}
    return Fabric(
        real.plugin,
        {new[name]: units[name] for name in used},
        {new[name]: tuple(new[it] for it in real.spines[name] if it in new) for name in spines},
        (min(map(len, units.values())),) if real.plugin == "block" else (),
    )
