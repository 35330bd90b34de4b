"""Which of a site's settings a twin may take over.

These are allow-lists of both keys and values: a setting that is not named here may hold a path,
a host, a script or a plugin, now or in a later Slurm.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from atf.conf.slurmconf import Record, Setting

GPU_GRES = ("gpu", "mps", "shard")

_NUMBER = r"[0-9]+|unlimited|infinite"
_WORDS = r"\w+(,\w+)*"
_TIME = r"[0-9:-]+|unlimited|infinite|none"
_SIZES = dict.fromkeys(
    ("DefCpuPerGPU", "DefMemPerCPU", "DefMemPerGPU", "DefMemPerNode", "MaxMemPerCPU",
     "MaxMemPerNode"),
    r"[0-9]+[kmgt]?|unlimited|infinite",
)  # fmt: skip

_CLUSTER = {
    **_SIZES,
    "EnforcePartLimits": r"all|any|no|yes",
    "MaxArraySize": _NUMBER,
    "MaxStepCount": _NUMBER,
    "MaxTasksPerNode": _NUMBER,
    "SchedulerType": r"sched/(backfill|builtin)",
    "SelectType": r"select/(cons_tres|cons_res|linear)",
    "SelectTypeParameters": _WORDS,
}
_PARTITION = {
    **_SIZES,
    "DefaultTime": _TIME,
    "Exclusive": r"no|node|user|topo",
    "ExclusiveTopo": r"yes|no",
    "ExclusiveUser": r"yes|no",
    "LLN": r"yes|no",
    "MaxCPUsPerNode": _NUMBER,
    "MaxCPUsPerSocket": _NUMBER,
    "MaxNodes": _NUMBER,
    "MaxTime": _TIME,
    "OverSubscribe": r"no|exclusive|(yes|force)(:[0-9]+)?",
    "PriorityJobFactor": _NUMBER,
    "PriorityTier": _NUMBER,
    "SelectTypeParameters": _WORDS,
    "Shared": r"no|exclusive|(yes|force)(:[0-9]+)?",
}
# Those that change what is decided. The ones that say how often are the sandbox's own.
_SCHEDULER_PARAMETERS = (
    "allow_zero_lic", "bf_busy_nodes", "bf_continue", "bf_hetjob_immediate", "bf_hetjob_prio",
    "bf_job_part_count_reserve", "bf_max_job_array_resv", "bf_max_job_part", "bf_max_job_start",
    "bf_max_job_test", "bf_max_job_user", "bf_max_job_user_part", "bf_min_age_reserve",
    "bf_min_prio_reserve", "bf_one_resv_per_job", "bf_resolution", "bf_running_job_reserve",
    "bf_window", "bf_window_linear", "default_queue_depth", "disable_hetjob_steps",
    "disable_job_shrink", "enable_hetjob_steps", "ignore_numa", "max_array_tasks",
    "pack_serial_at_end", "partition_job_depth", "sched_max_job_start", "spec_cores_first",
    "whole_hetjob",
)  # fmt: skip
_MEMBERS = {
    "GresTypes": "|".join(GPU_GRES),
    "SchedulerParameters": rf"({'|'.join(_SCHEDULER_PARAMETERS)})(=\w+)?",
}
# The database is the sandbox's own, with nobody in it, so nothing may be enforced.
_OF_A_DATABASE = {
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageTRES": rf"gres/({'|'.join(GPU_GRES)})(:[\w.+-]+)?",
}
# Left empty, these take the default of the Slurm under test and not the sandbox's.
_SLURMS_OWN_DEFAULTS = dict.fromkeys(("GresTypes", "SelectType", "SelectTypeParameters"), "")


@dataclass
class Sorted:
    """Settings, parted into those taken over and the names of the rest."""

    kept: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)


def of_cluster(conf: Record, *, with_database: bool = False) -> Sorted:
    members = _MEMBERS | (_OF_A_DATABASE if with_database else {})
    result = _sort(conf, _CLUSTER, handled={key.lower() for key in members})
    result.kept = _SLURMS_OWN_DEFAULTS | result.kept
    for key, pattern in members.items():
        if setting := conf.settings.get(key.lower()):
            _sort_members(key, setting, pattern, result)
    return result


def of_partition(partition: Record, more: Mapping[str, str] | None = None) -> Sorted:
    allowed = {**_PARTITION, **(more or {})}
    return _sort(partition, allowed, handled={"partitionname", "nodes", "default"})


def fits(pattern: str, value: str) -> bool:
    return bool(re.fullmatch(pattern, value, re.ASCII | re.IGNORECASE))


def _sort(record: Record, allowed: Mapping[str, str], handled: set[str]) -> Sorted:
    spelling = {key.lower(): key for key in allowed}
    result = Sorted()
    for lowered, setting in record.settings.items():
        key = spelling.get(lowered)
        if key and fits(allowed[key], setting.value):
            result.kept[key] = setting.value
        elif lowered not in handled:
            result.dropped.append(setting.key)  # never the value, which may be a password
    return result


def _sort_members(key: str, setting: Setting, pattern: str, result: Sorted) -> None:
    result.kept[key] = ",".join(member for member in setting.members if fits(pattern, member))
    others = (member for member in setting.members if not fits(pattern, member))
    result.dropped += [f"{key}={member.partition('=')[0]}" for member in others]
