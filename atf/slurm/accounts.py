"""The accounting database's QOS and associations, as sacctmgr lists them."""

from __future__ import annotations

from collections.abc import Sequence

from atf.errors import CouldNotCheck
from atf.slurm.commands import Slurm

Row = dict[str, str]
"""By sacctmgr's names for its columns. What is not set is empty."""

QOS_LIMITS = (
    "GrpTRES", "MaxTRESPerAccount", "MaxTRESPerUser", "MaxTRESPerJob", "MaxTRESPerNode",
    "MinTRESPerJob",
)  # fmt: skip
ASSOCIATION_LIMITS = ("GrpTRES", "MaxTRESPerJob", "MaxTRESPerNode")
_TIMEOUT = 20


def qos(slurm: Slurm) -> dict[str, Row]:
    """By name. Raises CouldNotCheck where this host may not ask slurmdbd."""
    columns = ("Name", "Preempt", "PreemptMode", "Flags", "MaxWall", *QOS_LIMITS)
    return {row["Name"]: row for row in _show(slurm, ["qos"], columns)}


def associations(slurm: Slurm, cluster: str, *conditions: str) -> list[Row]:
    """Those of a cluster that the user may see. An account's own has no `User`."""
    columns = ("Account", "User", "Partition", "ParentName", "QOS", "DefaultQOS", "MaxWall")
    words = ["association", f"cluster={cluster}", *conditions]
    return _show(slurm, words, (*columns, *ASSOCIATION_LIMITS))


def amounts(tres: str) -> dict[str, int]:
    """`cpu=4,mem=2G,gres/gpu=1` by name, with memory in megabytes."""
    found = {}
    for name, _, value in (item.partition("=") for item in filter(None, tres.split(","))):
        power = "KMGTP".find(value[-1:]) + 1 if value[-1:].isalpha() else 0
        power -= 2 * (name == "mem" and power > 0)
        found[name.lower()] = int(float(value.rstrip("KMGTP")) * 1024**power)
    return found


def _show(slurm: Slurm, words: Sequence[str], columns: Sequence[str]) -> list[Row]:
    argv = ["sacctmgr", "--noheader", "--parsable2", "show", *words, f"format={','.join(columns)}"]
    result = slurm.run(argv, timeout=_TIMEOUT)
    if not result.ok:
        raise CouldNotCheck(str(result))
    rows = (line.split("|") for line in result.stdout.splitlines())
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]
