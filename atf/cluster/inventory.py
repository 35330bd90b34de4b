"""What a cluster has, read once: its version, its settings and the nodes that a run may use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache

from atf.cluster import limits
from atf.cluster.left_out import LeftOut
from atf.cluster.node import Node
from atf.cluster.site import Site
from atf.conf.siteconf import gres_conf_of
from atf.errors import CouldNotCheck
from atf.slurm import hostlist, queries, releases
from atf.slurm.commands import Slurm
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord
from atf.slurm.version import Version

Partitions = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Inventory:
    version: Version
    config: Mapping[str, str]
    """`scontrol show config`, with keys in lower case."""
    partitions: Partitions
    """The partitions that the run submits to."""
    nodes: Mapping[str, Node]
    """The nodes that the run may use."""
    excluded: tuple[str, ...] = ()
    """The other nodes of those partitions."""
    elsewhere: tuple[str, ...] = ()
    """Other partitions that have GPUs."""
    remarks: tuple[str, ...] = ()
    """What the verdict must say about the run as a whole."""
    islands: Callable[[], Sequence[frozenset[str]]] = tuple
    """Sets of nodes within which a job can span several. Empty where any can be combined."""
    outside: Mapping[str, Node] = field(default_factory=dict)
    """The GPU nodes that no option leaves out, but that the run cannot use."""
    left_out: Mapping[str, LeftOut] = field(default_factory=dict)
    """Why not, for each of them. It also has the nodes of the run that are to stay asleep."""

    @property
    def gpu_nodes(self) -> dict[str, Node]:
        """Those that the verdict accounts for. They have GPUs, or should have."""
        return {name: n for name, n in {**self.nodes, **self.outside}.items() if n.is_gpu_node}

    @property
    def max_minutes(self) -> int | None:
        each = (limits.minutes(fields.get("MaxTime", "")) for fields in self.partitions.values())
        return min(filter(None, each), default=None)

    @property
    def hides_jobs(self) -> bool:
        return "jobs" in self.config.get("privatedata", "").lower()

    def together(self, nodes: Sequence[Node], count: int) -> list[Node]:
        """The first so many of these nodes that one job can have; none if there are not as many."""
        groups = [list(nodes)]
        if count > 1 and (islands := self.islands()):
            groups = [[node for node in nodes if node.name in island] for island in islands]
        able = (group[:count] for group in groups if len(group) >= count)
        return min(able, key=lambda group: nodes.index(group[-1]), default=[])


def survey(slurm: Slurm, site: Site) -> Inventory:
    config = queries.config(slurm)
    everywhere = queries.partitions(slurm)
    records = queries.nodes(slurm)
    if not records and "nodes" in config.get("privatedata", ""):
        raise CouldNotCheck("PrivateData hides the nodes from this user: run as a Slurm operator")
    wanted, home = _wanted(slurm, site, records)
    gpu_nodes = [records[name] for name in wanted & {*records} if total(records[name].gres, "gpu")]
    with_gpus = [p for p in everywhere if any(p in n.members("Partitions") for n in gpu_nodes)]
    names, remark = _choose(site.partition or home, everywhere, with_gpus)
    partitions = {name: everywhere[name] for name in names}
    nodes = nodes_in(partitions, records, slurm, config)
    if site.nodes and (strangers := sorted({*hostlist.expand(site.nodes)} - {*nodes})):
        raise CouldNotCheck(
            f"--atf-nodes names {hostlist.compress(strangers)}, not in partition {','.join(names)}."
            " Correct the list, or choose their partition with --atf-partition."
        )
    constraint = site.job_options.get("constraint", "")
    chosen = {name for name in wanted & nodes.keys() if nodes[name].meets(constraint)}
    version = Version.parse(config["slurm_version"])
    has_topology = config.get("topologyplugin", "").endswith(("tree", "block")) or any(
        fields.get("Topology", "(null)") != "(null)" for fields in partitions.values()
    )
    return Inventory(
        version,
        config,
        partitions,
        {name: node for name, node in nodes.items() if name in chosen},
        excluded=tuple(name for name in nodes if name not in chosen),
        elsewhere=tuple(name for name in with_gpus if name not in partitions),
        remarks=tuple(filter(None, [remark, releases.caveat(version)])),
        islands=cache(lambda: queries.topology(slurm)) if has_topology else tuple,
    )


def nodes_in(
    partitions: Partitions,
    records: Mapping[str, NodeRecord],
    slurm: Slurm,
    config: Mapping[str, str],
) -> dict[str, Node]:
    """Each with the settings of the first of these partitions that has it."""
    gres_conf = gres_conf_of(slurm.environment, config)
    settings = {name: limits.settings_in(fields, config) for name, fields in partitions.items()}
    nodes = {}
    for name, record in records.items():
        if ours := [each for each in partitions if each in record.members("Partitions")]:
            nodes[name] = Node(record, settings[ours[0]], gres_conf)
    return nodes


def _wanted(
    slurm: Slurm, site: Site, records: Mapping[str, NodeRecord]
) -> tuple[set[str], str | None]:
    """The nodes that the options leave, and the reservation's partition if it has one."""
    wanted = set(hostlist.expand(site.nodes) if site.nodes else records)
    if not site.reservation:
        return wanted, None
    if not (fields := queries.reservations(slurm).get(site.reservation)):
        raise CouldNotCheck(f"--atf-reservation: there is no reservation {site.reservation!r}")
    if fields.get("State") == "INACTIVE" and not _begins_soon(fields, site):
        start = fields.get("StartTime")
        raise CouldNotCheck(f"--atf-reservation: {site.reservation} begins only at {start}")
    if fields.get("Nodes", "(null)") != "(null)":
        wanted &= set(hostlist.expand(fields["Nodes"]))
    return wanted, fields.get("PartitionName", "").replace("(null)", "") or None


def _begins_soon(reservation: Mapping[str, str], site: Site) -> bool:
    latest = datetime.now() + timedelta(seconds=site.queue_wait)
    return reservation.get("StartTime", "") <= latest.isoformat()


def _choose(
    named: str | None, known: Partitions, with_gpus: list[str]
) -> tuple[list[str], str | None]:
    """The partitions to submit to, and what to say of the choice."""
    choice = f"Choose one with --atf-partition; those with GPUs: {', '.join(with_gpus) or 'none'}."
    default = [name for name, fields in known.items() if fields.get("Default") == "YES"]
    names, remark = named.split(",") if named else default, None
    lack = "the cluster has no default partition"
    if not named and with_gpus and not {*default} & {*with_gpus}:
        lack = f"the default partition {default[0]} has no GPUs to test" if default else lack
        names = [name for name in with_gpus if known[name].get("State", "UP") == "UP"] or with_gpus
        remark = f"{lack}, so the jobs went to partition {names[0]}"
    if not names or (remark and len(names) > 1):
        raise CouldNotCheck(f"{lack}. {choice}")
    for name in names:
        if name not in known:
            raise CouldNotCheck(f"the cluster has no partition {name!r}. {choice}")
        if (state := known[name].get("State", "UP")) != "UP":
            raise CouldNotCheck(f"partition {name} is {state}. {choice}")
    return names, remark
