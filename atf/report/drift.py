"""A site's hardware, defaults and limits, and how they differ from an earlier day's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from atf.errors import AtfError
from atf.report.model import Fault, Node, Shape
from atf.slurm import accounts, queries
from atf.slurm.commands import Slurm

Table = dict[str, dict[str, str]]

_DEFAULTS = ("DefMemPerCPU", "DefMemPerNode", "MaxMemPerCPU", "MaxMemPerNode", "JobDefaults")
_OF_CLUSTER = (
    *_DEFAULTS, "DefCpuPerGPU", "DefMemPerGPU", "AccountingStorageEnforce", "AccountingStorageTRES",
    "EnforcePartLimits", "JobSubmitPlugins", "CliFilterPlugins", "PreemptType", "PreemptMode",
)  # fmt: skip
_OF_PARTITION = (
    *_DEFAULTS, "Default", "State", "DefaultTime", "MaxTime", "MinNodes", "MaxNodes",
    "MaxCPUsPerNode", "MaxCPUsPerSocket", "QoS", "AllowAccounts", "AllowGroups", "AllowQos",
    "DenyAccounts", "DenyQos", "OverSubscribe", "Exclusive", "ExclusiveUser", "PriorityTier",
    "PreemptMode", "SelectTypeParameters",
)  # fmt: skip
# Releases differ in which settings they show, and in how they show one that is not set.
_UNSET = frozenset(
    {"", "0", "(null)", "n/a", "none", "no", "off", "all", "unlimited", "preempt/none"}
)


class Drift(NamedTuple):
    setting: str
    old: str
    new: str
    node: str | None = None


def record_limits(site: Shape, slurm: Slurm, user: str) -> None:
    """Of the partitions, those with GPUs and the default one. Of users, only this one."""
    config = queries.config(slurm)
    with_gpus = {name for node in site.nodes for name in node.partitions or ()}
    site.limits = {"slurm.conf": _set({key: config.get(key.lower(), "") for key in _OF_CLUSTER})}
    for name, fields in queries.partitions(slurm).items():
        if name in with_gpus or fields.get("Default") == "YES":
            site.limits[f"partition {name}"] = _set({k: fields.get(k, "") for k in _OF_PARTITION})
    if "slurmdbd" not in config.get("accountingstoragetype", ""):
        site.accounting = {}
        return
    with contextlib.suppress(AtfError):
        found = {f"QOS {name}": _gpu_limits(row) for name, row in accounts.qos(slurm).items()}
        for row in accounts.associations(slurm, site.cluster_name):
            if row["User"] in ("", user):
                names = (f"{key.lower()} {row[key]}" for key in ("Account", "User", "Partition"))
                found[", ".join(name for name in names if name[-1] != " ")] = _gpu_limits(row)
        site.accounting = found


def differences(old: Shape, new: Shape) -> Iterator[Drift]:
    """What one of the two does not know is not compared, nor is a node that is known to be out."""
    for name in sorted(old.settings.keys() & new.settings.keys() - {"Partitions"}):
        if old.settings[name].lower() != new.settings[name].lower():
            yield Drift(name, old.settings[name], new.settings[name])
    if old.limits is not None and new.limits is not None:
        yield from _of_tables(old.limits, new.limits)
    if old.accounting is not None and new.accounting is not None:
        # Accounts and QOS are added every day, and one that has no limit takes none away.
        kept = {k: v for k, v in old.accounting.items() if v or k in new.accounting}
        yield from _of_tables(kept, {k: v for k, v in new.accounting.items() if k in kept})
    before = {node.name: node for node in old.nodes}
    for node in new.nodes:
        if (was := before.get(node.name)) and not node.acknowledged:
            then, now = _facts(was), _facts(node)
            changed = (name for name in then if then[name] != now.get(name, then[name]))
            yield from (Drift(name, then[name], now[name], node.name) for name in changed)


def faults(accepted: Shape, site: Shape) -> list[Fault]:
    alike: dict[Drift, list[str]] = {}
    for each in sorted(differences(accepted, site), key=lambda each: each.setting):
        alike.setdefault(each._replace(node=None), []).extend(filter(None, [each.node]))
    cure = "Change it back. If the change is meant, run `atf nightly` with --accept."
    return [
        Fault(
            f"drift: {setting}: {new}",
            nodes,
            f"{'has drifted' if nodes else 'drift'}: {setting} was {old}, and is now {new}",
            cure,
        )
        for (setting, old, new, _), nodes in alike.items()
    ]


def _facts(node: Node) -> dict[str, str]:
    facts = {"the number of CPUs": str(node.cpus), "the memory": f"{node.megabytes} MB"}
    if node.partitions is not None:
        facts["the list of partitions"] = ",".join(node.partitions) or "empty"
    return facts


def _of_tables(old: Table, new: Table) -> Iterator[Drift]:
    for place in {**old, **new}:
        if place not in old or place not in new:
            yield Drift(place, *("present" if place in each else "absent" for each in (old, new)))
            continue
        for key in {**old[place], **new[place]}:
            was, now = (table[place].get(key, "not set") for table in (old, new))
            if set(was.lower().split(",")) != set(now.lower().split(",")):
                yield Drift(f"{key} of {place}", was, now)


def _set(values: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if value.lower() not in _UNSET}


def _gpu_limits(row: Mapping[str, str]) -> dict[str, str]:
    limits = {
        key: ",".join(item for item in value.split(",") if item.startswith("gres/"))
        for key, value in row.items()
        if "TRES" in key
    }
    return _set({**limits, **{key: row.get(key, "") for key in ("QOS", "DefaultQOS", "MaxWall")}})
