"""What a cluster has, read once: its version, its settings and the nodes that a run may use."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from atf.cluster.node import Node
from atf.cluster.site import Site
from atf.conf.gresconf import GresConf
from atf.errors import BadInput, CouldNotCheck
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.version import Version

_CONFIGLESS_CACHE = Path("/run/slurm/conf/slurm.conf")


@dataclass(frozen=True)
class Inventory:
    version: Version
    config: Mapping[str, str]
    """`scontrol show config`, with keys in lower case."""
    partitions: Mapping[str, Mapping[str, str]]
    """The partitions that the run submits to."""
    nodes: Mapping[str, Node]
    """The nodes that the run may use."""
    excluded: tuple[str, ...] = ()
    """The other nodes of those partitions."""
    elsewhere: tuple[str, ...] = ()
    """Other partitions that have GPUs."""
    remarks: tuple[str, ...] = ()
    """What the verdict must say about the run as a whole."""

    @property
    def max_minutes(self) -> int | None:
        limits = (_minutes(fields.get("MaxTime", "")) for fields in self.partitions.values())
        return min(filter(None, limits), default=None)


def survey(slurm: Slurm, site: Site) -> Inventory:
    config = queries.config(slurm)
    everywhere = queries.partitions(slurm)
    records = queries.nodes(slurm)
    with_gpus = {
        partition: None
        for record in records.values()
        if any(item.name == "gpu" for item in record.gres)
        for partition in record.members("Partitions")
    }
    partitions = _partitions(site, everywhere, list(with_gpus))
    gres_conf = _gres_conf(slurm, config)
    settings = {name: _settings(config, fields) for name, fields in partitions.items()}
    nodes = {}
    for name, record in records.items():
        if ours := [each for each in record.members("Partitions") if each in partitions]:
            nodes[name] = Node(record, settings[ours[0]], gres_conf)
    chosen = _chosen(slurm, site, nodes, ",".join(partitions))
    return Inventory(
        Version.parse(config["slurm_version"]),
        config,
        partitions,
        {name: node for name, node in nodes.items() if name in chosen},
        excluded=tuple(name for name in nodes if name not in chosen),
        elsewhere=tuple(name for name in with_gpus if name not in partitions),
    )


def _partitions(
    site: Site, known: Mapping[str, Mapping[str, str]], with_gpus: list[str]
) -> dict[str, Mapping[str, str]]:
    default = [name for name, fields in known.items() if fields.get("Default") == "YES"]
    names = site.partition.split(",") if site.partition else default
    choice = f"Choose one with --atf-partition; those with GPUs: {', '.join(with_gpus) or 'none'}."
    if not names:
        raise CouldNotCheck(f"the cluster has no default partition. {choice}")
    for name in names:
        if name not in known:
            raise CouldNotCheck(f"the cluster has no partition {name!r}. {choice}")
        if (state := known[name].get("State", "UP")) != "UP":
            raise CouldNotCheck(f"partition {name} is {state}. {choice}")
    return {name: known[name] for name in names}


def _settings(config: Mapping[str, str], partition: Mapping[str, str]) -> dict[str, str]:
    own = ("OverSubscribe", "Exclusive", "SelectTypeParameters", "JobDefaults", "MaxNodes")
    overrides = {key.lower(): partition.get(key, "NONE") for key in own}
    return {**config, **{k: v for k, v in overrides.items() if v not in ("NONE", "(null)")}}


def _chosen(slurm: Slurm, site: Site, nodes: Mapping[str, Node], partitions: str) -> set[str]:
    chosen = set(nodes)
    if site.nodes:
        chosen = set(hostlist.expand(site.nodes))
        if strangers := sorted(chosen - set(nodes)):
            raise CouldNotCheck(
                f"--atf-nodes names {hostlist.compress(strangers)}, not in partition {partitions}. "
                "Correct the list, or choose their partition with --atf-partition."
            )
    if site.reservation:
        reserved = queries.reservation(slurm, site.reservation)
        if not reserved:
            raise CouldNotCheck(f"--atf-reservation: there is no reservation {site.reservation!r}")
        if reserved.get("Nodes", "(null)") != "(null)":
            chosen &= set(hostlist.expand(reserved["Nodes"]))
    return chosen


def _gres_conf(slurm: Slurm, config: Mapping[str, str]) -> GresConf | None:
    """The file beside slurm.conf. Without it, the tests that depend on it are skipped."""
    named = slurm.environment.get("SLURM_CONF") or config.get("slurm_conf", "")
    for slurm_conf in (Path(named), _CONFIGLESS_CACHE):
        try:
            if slurm_conf.is_file():
                return GresConf.read(slurm_conf.with_name("gres.conf"))
        except (OSError, BadInput):
            break
    return None


def _minutes(limit: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    return (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3]) if match else None
