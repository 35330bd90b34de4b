"""The QOS that a user may use, and the limits that come with each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from atf.cluster import limits
from atf.cluster.fit import Amount
from atf.cluster.route import Limits
from atf.errors import CouldNotCheck
from atf.slurm import accounts
from atf.slurm.accounts import Row, amounts
from atf.slurm.commands import Slurm, user_name

_IN_ALL = ("GrpTRES", "MaxTRESPerAccount", "MaxTRESPerUser", "MaxTRESPerJob")


@dataclass(frozen=True)
class Accounting:
    config: Mapping[str, str]
    qos: Mapping[str, Row] = field(default_factory=dict)
    associations: Sequence[Row] = ()
    unreadable: str | None = None
    """Why nothing is known, on a cluster that has accounting."""

    @classmethod
    def read(cls, slurm: Slurm, config: Mapping[str, str]) -> Accounting:
        if not has_accounting(config):
            return cls(config)
        try:
            rows = accounts.associations(slurm, config.get("clustername", ""))
            return cls(config, accounts.qos(slurm), rows)
        except CouldNotCheck as error:
            return cls(config, unreadable=str(error))

    @property
    def enforces_limits(self) -> bool:
        return "limits" in self.config.get("accountingstorageenforce", "").split(",")

    def tracks(self, tres: str) -> bool:
        return tres in self.config.get("accountingstoragetres", "").lower().split(",")

    def own_qos(self) -> list[str]:
        """Those of any association of the user's."""
        own = (row for row in self.associations if row["User"] == user_name())
        return list(dict.fromkeys(name for row in own for name in row["QOS"].split(",") if name))

    def lineage(self, account: str) -> list[Row]:
        """The associations of an account and of those above it."""
        by_name = {row["Account"]: row for row in self.associations if not row["User"]}
        rows = []
        while row := by_name.pop(account, None):
            rows.append(row)
            account = row["ParentName"]
        return rows

    def gpu_limits(self) -> Iterator[tuple[str, str]]:
        """Each limit on GPUs that is stored: the TRES, and the limit in words."""
        for row in (*self.qos.values(), *self.associations):
            for column in row.keys() & set(accounts.QOS_LIMITS):
                for tres, count in amounts(row[column]).items():
                    if tres.partition(":")[0] == "gres/gpu":
                        yield tres, _in_words(row, column, tres, count)

    def limits(
        self, partition: Mapping[str, str], qos: str, account: str, gpu_types: Sequence[str] = ()
    ) -> Limits:
        """Of each limit, Slurm takes the partition's QOS, then the job's, then the association."""
        times = [limits.minutes(partition.get("MaxTime", ""))]
        if not self.enforces_limits:
            return Limits(minutes=times[0])
        of_qos = [self.qos[name] for name in (partition.get("QoS", ""), qos) if name in self.qos]
        if "OverPartQOS" in self.qos.get(qos, {}).get("Flags", ""):
            of_qos.reverse()
        own = [r for r in self.associations if (r["User"], r["Account"]) == (user_name(), account)]
        here = [row for row in own if row["Partition"] == partition["PartitionName"]]
        chain = [*(here or [row for row in own if not row["Partition"]]), *self.lineage(account)]
        typed = [f"gres/gpu:{name.lower()}" for name in gpu_types if len(gpu_types) == 1]

        def found(column: str, tres: str) -> list[Amount]:
            for rows in (of_qos, chain) if tres in ("cpu", "mem") or self.tracks(tres) else ():
                set_ = [
                    Amount(count, _in_words(row, column, tres, count))
                    for row in rows
                    if (count := amounts(row.get(column, "")).get(tres)) is not None
                ]
                if set_:  # the limit of every group that the user is in holds
                    return set_ if rows is chain and column == "GrpTRES" else set_[:1]
            return []

        def most(*columns: str) -> Amount | None:
            each = (found(column, tres) for column in columns for tres in ("gres/gpu", *typed))
            return min((amount for some in each for amount in some), default=None)

        def least(*names: str) -> int:
            return max(
                (a.number for tres in names for a in found("MinTRESPerJob", tres)), default=0
            )

        times += [limits.minutes(row["MaxWall"]) for row in (*of_qos, *chain)]
        return Limits(
            most(*_IN_ALL),
            most("MaxTRESPerNode"),
            least("gres/gpu", *typed),
            least("cpu"),
            least("mem"),
            min(filter(None, times), default=None),
        )


def has_accounting(config: Mapping[str, str]) -> bool:
    return config.get("accountingstoragetype", "").endswith("slurmdbd")


def _in_words(row: Row, column: str, tres: str, count: int) -> str:
    if "Name" in row:
        return f"{column}={tres}={count} of QOS {row['Name']}"
    whose = f"user {row['User']}" if row["User"] else f"account {row['Account']}"
    return f"{column}={tres}={count} of {whose}"
