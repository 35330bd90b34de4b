"""A site's defaults and limits, as they hold in one partition."""

from __future__ import annotations

import re
from collections.abc import Mapping

from atf.cluster.node import Node

_OWN = ("OverSubscribe", "Exclusive", "JobDefaults", "MaxNodes", "LLN")
_UNIT = re.compile(r"CR_(CORE|SOCKET)(_MEMORY)?", re.IGNORECASE)
# Of each pair, a partition that sets either one replaces both of the cluster's.
_AMOUNTS = (
    ("defmempercpu", "defmempernode"),
    ("maxmempercpu", "maxmempernode"),
    ("maxcpuspernode",),
    ("maxcpuspersocket",),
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
    # The partition's replaces only the unit of allocation, and that not under CR_CPU.
    members = config.get("selecttypeparameters", "").split(",")
    others = [each for each in members if not _UNIT.fullmatch(each)]
    if others != members and _UNIT.fullmatch(unit := own.get("selecttypeparameters", "")):
        settings["selecttypeparameters"] = ",".join([unit, *others])
    named = {key.lower(): partition.get(key, "NONE") for key in _OWN}
    return {**settings, **{k: v for k, v in named.items() if v not in ("NONE", "(null)")}}


def amount(node: Node, setting: str) -> int:
    """The number that a setting has for this node; 0 if it is unset or unlimited."""
    value = node.config.get(setting.lower(), "")
    return int(value) if value.isdecimal() else 0


def minutes(limit: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    return (int(match[1] or 0) * 24 + int(match[2])) * 60 + int(match[3]) if match else None
