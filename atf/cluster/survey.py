"""Reads a cluster's inventory: the nodes that the options leave, and a route to each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache

from atf.cluster import limits
from atf.cluster.inventory import Inventory, Partitions, kinds
from atf.cluster.left_out import LeftOut, Obstacle
from atf.cluster.node import Node
from atf.cluster.route import Limits, Route
from atf.cluster.site import Site
from atf.conf.siteconf import gres_conf_of
from atf.errors import CouldNotCheck
from atf.slurm import hostlist, queries, releases
from atf.slurm.commands import Slurm
from atf.slurm.records import NodeRecord
from atf.slurm.version import Version

Router = Callable[[Sequence[Node], Sequence[str]], Route | LeftOut]
"""Finds the route to like nodes through one of these partitions, which come best first."""


def first_route(partitions: Partitions) -> Router:
    """For a cluster of our own, where any partition will do."""

    def route(nodes: Sequence[Node], names: Sequence[str]) -> Route:
        is_implied = partitions[names[0]].get("Default") == "YES"
        allowed = Limits(minutes=limits.minutes(partitions[names[0]].get("MaxTime", "")))
        return Route(names[0], () if is_implied else (("partition", names[0]),), limits=allowed)

    return route


def survey(
    slurm: Slurm,
    site: Site,
    router_for: Callable[[Mapping[str, str], Partitions, Mapping[str, NodeRecord]], Router]
    | None = None,
) -> Inventory:
    config, partitions, records = (
        queries.config(slurm),
        queries.partitions(slurm),
        queries.nodes(slurm),
    )
    if not records and "nodes" in config.get("privatedata", ""):
        raise CouldNotCheck("PrivateData hides the nodes from this user: run as a Slurm operator")
    wanted, home = _wanted(slurm, site, records)
    named = site.partition or home
    allowed = _best_first(partitions, named, lowest_tier=site.free_gpus)
    inside = {n for n, r in records.items() if not named or {*r.members("Partitions")} & {*allowed}}
    if strangers := sorted({*hostlist.expand(site.nodes or "")} - inside):
        where = f"partition {named}" if named else "the cluster"
        raise CouldNotCheck(f"--atf-nodes names {hostlist.compress(strangers)}, not in {where}")
    wanted &= inside
    gres_conf = gres_conf_of(slurm.environment, config)
    everything = (
        Node(record, config, gres_conf) for name, record in records.items() if name in wanted
    )
    chosen = [node for node in everything if node.meets(site.job_options.get("constraint", ""))]
    router = router_for(config, partitions, records) if router_for else first_route(partitions)
    found = _routes(chosen, allowed, partitions, router)

    routes = {name: route for name, route in found.items() if isinstance(route, Route)}
    used = {route.partition for route in routes.values()}
    settings = {name: limits.settings_in(partitions[name], config) for name in used}
    version = Version.parse(config["slurm_version"])
    has_topology = config.get("topologyplugin", "").endswith(("tree", "block")) or any(
        partitions[name].get("Topology", "(null)") != "(null)" for name in used
    )
    outside = {n.name: n for n in chosen if n.name not in routes and n.is_gpu_node}
    return Inventory(
        version,
        config,
        {name: partitions[name] for name in (*allowed, *partitions) if name in used},
        {
            name: Node(record, settings[routes[name].partition], gres_conf)
            for name, record in records.items()
            if name in routes
        },
        routes,
        partitions,
        excluded=tuple(name for name in records if name not in routes),
        outside=outside,
        left_out={n: why for n, why in found.items() if n in outside and isinstance(why, LeftOut)},
        remarks=tuple(filter(None, [releases.caveat(version)])),
        islands=cache(lambda: queries.topology(slurm)) if has_topology else tuple,
    )


def _best_first(partitions: Partitions, named: str | None, *, lowest_tier: bool) -> list[str]:
    """Users' usual partition comes first. A job in the lowest tier keeps nobody else's waiting."""
    names = named.split(",") if named else list(partitions)
    for name in names if named else ():
        if name not in partitions:
            known = ", ".join(partitions)
            raise CouldNotCheck(f"the cluster has no partition {name!r}. It has {known}.")
        if (state := partitions[name].get("State", "UP")) != "UP":
            raise CouldNotCheck(f"partition {name} is {state}. Choose another --atf-partition.")

    def rank(name: str) -> tuple[int, ...]:
        fields = partitions[name]
        tier, is_hidden = int(fields.get("PriorityTier", 1)), fields.get("Hidden") == "YES"
        is_whole = fields.get("OverSubscribe") == "EXCLUSIVE"
        return tier * lowest_tier, fields.get("Default") != "YES", is_hidden, is_whole, tier

    return sorted(names, key=rank)


def _routes(
    nodes: Sequence[Node], allowed: Sequence[str], partitions: Partitions, router: Router
) -> dict[str, Route | LeftOut]:
    """GPU nodes decide the partitions. Other nodes join the run only through one of those."""
    found: dict[str, Route | LeftOut] = {}
    taken: dict[str, Route] = {}
    has_gpus = any(node.is_gpu_node for node in nodes)
    for kind in sorted(kinds(nodes), key=lambda kind: not kind[0].is_gpu_node):
        own = [name for name in allowed if name in kind[0].record.members("Partitions")]
        up = [name for name in own if partitions[name].get("State", "UP") == "UP"]
        route: Route | LeftOut
        if has_gpus and not kind[0].is_gpu_node:
            route = next((taken[n] for n in up if n in taken), LeftOut(Obstacle.OUT_OF_REACH, ""))
        elif not up:
            shut = " and ".join(f"{name}, which is {partitions[name]['State']}" for name in own)
            where = f"only in partition {shut}" if own else "in no partition"
            route = LeftOut(Obstacle.OUT_OF_REACH, f"is {where}")
        elif isinstance(route := router(kind, up), Route):
            taken.setdefault(route.partition, route)
        found.update(dict.fromkeys((node.name for node in kind), route))
    return found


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
