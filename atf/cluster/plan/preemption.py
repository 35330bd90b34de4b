"""Whether a job could preempt or suspend somebody else's. Pure, and in doubt it says yes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from atf.cluster.inventory import Partitions
from atf.cluster.plan.accounting import Accounting
from atf.slurm import hostlist
from atf.slurm.commands import user_name
from atf.slurm.records import NodeRecord


@dataclass(frozen=True)
class Preemption:
    config: Mapping[str, str]
    partitions: Partitions
    accounting: Accounting
    reservations: Mapping[str, Mapping[str, str]]

    @property
    def is_possible(self) -> bool:
        evicts = any(map(self._evicting, self.reservations))
        return bool(self._plugin) or "GANG" in self._mode or evicts

    @property
    def is_by_qos(self) -> bool:
        return self._plugin == "preempt/qos"

    def by_partition(self, name: str, nodes: Iterable[NodeRecord]) -> str | None:
        fields = self.partitions.get(name, {})
        turns = re.fullmatch(r"FORCE:(\d+)", fields.get("OverSubscribe", ""))
        if "GANG" in self._mode and turns and int(turns[1]) > 1:
            return f"the jobs of partition {name} suspend each other in turns"
        if self._plugin in ("", "preempt/qos"):
            return None
        if self._plugin != "preempt/partition_prio" or not fields:
            return f"it is unknown what {self._plugin} lets partition {name} preempt"
        beside = dict.fromkeys(other for node in nodes for other in node.members("Partitions"))
        victims = [
            other
            for other in beside
            if _tier(self.partitions.get(other, {})) < _tier(fields)
            and self.partitions.get(other, {}).get("PreemptMode") != "OFF"
        ]
        return f"partition {name} preempts jobs of {', '.join(victims)}" if victims else None

    def by_qos(self, name: str) -> str | None:
        if not self.is_by_qos:
            return None
        if not (qos := self.accounting.qos.get(name)):
            why = self.accounting.unreadable or "sacctmgr does not list it"
            return f"it is unknown what QOS {name} preempts ({why})"
        if "WITHIN" in f"{self._mode},{qos['PreemptMode'].upper()}":
            return f"the jobs of QOS {name} preempt each other"
        return f"QOS {name} preempts jobs of {qos['Preempt']}" if qos["Preempt"] else None

    def by_priority(self, partitions: str, qos: str, nodes: Sequence[NodeRecord]) -> str | None:
        """A job may list several partitions and QOS, and then runs in any."""
        harms = [self.by_partition(name, nodes) for name in partitions.split(",")]
        return next(filter(None, [*harms, *map(self.by_qos, qos.split(","))]), None)

    def by_reservation(self, named: str, nodes: Sequence[NodeRecord]) -> str | None:
        for name in self._may_enter(named, {node.name for node in nodes}):
            if setting := self._evicting(name):
                return f"reservation {name} preempts jobs, since it has {setting}"
        return None

    @property
    def _mode(self) -> str:
        return self.config.get("preemptmode", "OFF").upper()

    @property
    def _plugin(self) -> str:
        plugin = self.config.get("preempttype", "").lower()
        return "" if self._mode == "OFF" or plugin.endswith("none") else plugin

    def _evicting(self, reservation: str) -> str:
        delay = self.reservations.get(reservation, {}).get("MaxStartDelay", "(null)")
        return f"MaxStartDelay={delay}" if re.search("[1-9]", delay) else ""

    def _may_enter(self, named: str, nodes: set[str]) -> Iterator[str]:
        """A magnetic reservation takes in the jobs of its users, though they do not name it."""
        yield from named.split(",")
        for name, fields in self.reservations.items():
            users = fields.get("Users", "(null)")
            admits = users == "(null)" or users.startswith("-") or user_name() in users.split(",")
            draws_in = admits and "MAGNETIC" in fields.get("Flags", "")
            if draws_in and nodes.intersection(hostlist.expand(fields.get("Nodes", ""))):
                yield name


def _tier(partition: Mapping[str, str]) -> int:
    return int(partition.get("PriorityTier", -1))
