"""A site's defaults and limits, and what they make of a job that names only its GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from atf.cluster.node import Node

_OWN = ("OverSubscribe", "Exclusive", "SelectTypeParameters", "JobDefaults", "MaxNodes")
# Of each pair, a partition that sets either one replaces both of the cluster's.
_AMOUNTS = (
    ("defmempercpu", "defmempernode"),
    ("maxmempercpu", "maxmempernode"),
    ("maxcpuspernode",),
)


def settings_in(partition: Mapping[str, str], config: Mapping[str, str]) -> dict[str, str]:
    """slurm.conf as it holds in a partition, with keys in lower case."""
    own = {key.lower(): value for key, value in partition.items()}
    settings = dict(config)
    for keys in _AMOUNTS:
        if any(own.get(key, "").isdecimal() for key in keys):
            settings.update({key: own.get(key, "") for key in keys})
    for source in (config, own):
        settings.update(re.findall(r"(\w+)=(\d+)", source.get("jobdefaults", "").lower()))
    named = {key.lower(): partition.get(key, "NONE") for key in _OWN}
    return {**settings, **{k: v for k, v in named.items() if v not in ("NONE", "(null)")}}


def amount(node: Node, setting: str) -> int:
    """The number that a setting has for this node; 0 if it is unset or unlimited."""
    value = node.config.get(setting.lower(), "")
    return int(value) if value.isdecimal() else 0


def minutes(limit: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    return (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3]) if match else None


@dataclass(frozen=True)
class Default:
    """How much of a node a job gets."""

    amount: int
    setting: str = ""
    """The one that says so, as in `DefMemPerCPU=500`. Empty where none does."""


def default_cpus(node: Node, gpus: int = 1) -> Default:
    """Rounded up to what Slurm hands out here: CPUs, cores, sockets or nodes."""
    if node.is_given_whole or node.has_setting("SelectType", "select/linear"):
        return Default(node.cpus, "a partition of whole nodes")
    each = amount(node, "DefCpuPerGPU")
    unit = node.cpus // node.sockets if node.is_given_by_socket else node.threads
    setting = f"DefCpuPerGPU={each}" if each else "CR_Socket" * node.is_given_by_socket
    cpus = max(1, each * gpus)
    if each and node.has_setting("SelectTypeParameters", "CR_ONE_TASK_PER_CORE"):
        cpus *= node.threads
    return Default(-(-cpus // unit) * unit, setting)


def default_memory(node: Node, cpus: int, gpus: int = 1) -> list[Default]:
    """In megabytes. Several where the site sets defaults that exclude each other."""
    counts = {"DefMemPerGPU": gpus, "DefMemPerCPU": cpus, "DefMemPerNode": 1}
    return [
        Default(amount(node, name) * count, f"{name}={amount(node, name)}")
        for name, count in counts.items()
        if amount(node, name) * count
    ]


def plain_memory(node: Node, cpus: int) -> Default:
    """Of a job of one GPU. Where there is no default, it takes all of the node's."""
    return (*default_memory(node, cpus), Default(node.memory))[0]


def plain_jobs_that_fit(node: Node) -> Default:
    """How many jobs of `--gres=gpu:1` an idle node takes, and what keeps it from one a GPU."""
    cpus = default_cpus(node)
    bounds = [Default(len(node.gpus)), Default(node.cpus // cpus.amount, cpus.setting)]
    if most := amount(node, "MaxCPUsPerNode"):
        bounds.append(Default(most // cpus.amount, f"MaxCPUsPerNode={most}"))
    if node.tracks_memory:
        memory = plain_memory(node, cpus.amount)
        bounds.append(Default(node.memory // max(1, memory.amount), memory.setting))
    return min(bounds, key=lambda bound: bound.amount)
