"""The releases of Slurm that atf knows, and where they differ on purpose."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from atf.errors import BadInput
from atf.slurm.version import Version

WAKING = "waking a step on a host that is no node"


class Release(NamedTuple):
    latest: Version
    """The latest of its series that atf was run on."""
    brings: tuple[str, ...] = ()
    """What this series is the first to have, by the names that `needs(features=...)` takes."""
    drops: tuple[str, ...] = ()
    """The plugins that this series is the first to lack."""


RELEASES = (
    Release(
        Version(21, 8, 8),
        ("AutoDetect=nvml", "AutoDetect=rsmi"),
        drops=("accounting_storage/filetxt", "select/serial"),
    ),
    Release(
        Version(22, 5, 8),
        (
            "AutoDetect=oneapi",
            "shards",
            "ZE_AFFINITY_MASK",
            "Flags=all_sharing",
            "GRES that --overlap shares",
            "an --exact implied by --cpus-per-task",
            "the index of an MPS job's GPU in CUDA_VISIBLE_DEVICES",
            "cleared variables in a step without GRES",
            "checks of GRES counts under config_overrides",
        ),
    ),
    Release(
        Version(23, 2, 8),
        (
            "--tres-per-task",
            "Flags=explicit",
            "no_consume in node records",
            "an update to no GRES",
            WAKING,
        ),
    ),
    Release(
        Version(23, 11, 11),
        (
            "--tres-bind",
            "GRES in reservations",
            "an --exact implied by --cpus-per-gpu",
            "a reconfiguration that restarts the controller",
            "LL_SHARED_GRES",
            "MULTIPLE_SHARING_GRES_PJ",
            "ENFORCE_BINDING_GRES",
            "ONE_TASK_PER_SHARING_GRES",
            "AutoDetect=nrt",
            "cons_tres by default",
            "--external-launcher",
            "TopologyParam=RouteTree",
        ),
        drops=("select/cons_res",),
    ),
    Release(
        Version(24, 5, 8),
        (
            "CgroupPlugin=disabled",
            "RestrictedCoresPerGPU",
            "--segment",
            "--stepmgr",
        ),
    ),
    Release(
        Version(24, 11, 5),
        (
            "the rule that Cores= is whole sockets",
            "AutoDetect=nvidia",
            "a step's --gpus before its job's --gpus-per-node",
            "upgrades over three releases",
            "twice the time for a launch",
            "MaxCPUsPerSocket that counts",
        ),
    ),
    Release(Version(25, 5, 8), ("a node's Topology=", "MAX_TRES_GRES")),
    Release(
        Version(25, 11, 7),
        (
            "binding in a step of one task",
            "restricted cores for shares",
            "--spread-segments",
            "waiting for an IMEX channel",
        ),
    ),
    Release(
        Version(26, 5, 5),
        (
            "the rule that Cores= is one socket or all",
            "AutoDetect=full",
            "Flags=env_uuid",
            "GPUs that a dynamic node detects",
            "limits for each component of a heterogeneous job",
            "GPUs in the metrics",
            "--exclusive=allocation",
            "--tres-bind for a GRES that is not accounted",
            "topology/ring",
            "topology/torus3d",
        ),
    ),
)
OLDEST, NEWEST = RELEASES[0].latest, RELEASES[-1].latest
SERIES = (
    "17.02", "17.11", "18.08", "19.05", "20.02", "20.11",
    *(str(each.latest)[:5] for each in RELEASES), "26.11",
)  # fmt: skip
"""With those that atf was not run on, but that an upgrade may begin or end at."""

_SINCE = {feature: each.latest[:2] for each in RELEASES for feature in each.brings}


def since(feature: str) -> Version:
    """The first release that has a feature."""
    if feature not in _SINCE:
        raise BadInput(f"no release is known to bring {feature!r}; known are: {', '.join(_SINCE)}")
    return Version(*_SINCE[feature])


def supports(version: Version, feature: str) -> bool:
    return version >= since(feature)


def has_plugin(version: Version, plugin: str) -> bool:
    """False for a plugin that Slurm has dropped. Of any other, only a build can tell."""
    return not any(plugin in each.drops for each in RELEASES if each.latest[:2] <= version[:2])


def series(version: Version) -> str:
    """`22.05` for 22.05.8."""
    return str(version).rpartition(".")[0]


def named(text: str) -> Version:
    """The release that a user names. A series, such as `24.11`, means its latest known one."""
    if not re.fullmatch(r"[0-9]{2}\.(0?[1-9]|1[0-2])(\.[0-9]{1,3})?", text):
        raise BadInput(f"{text!r} is not a Slurm version such as 24.11 or 24.11.5")
    version = Version.parse(text)
    known = (each.latest for each in RELEASES if each.latest[:2] == version[:2])
    return version if text.count(".") == 2 else next(known, version)


def route(old: Version, new: Version) -> list[Version]:
    """The fewest releases to go through on the way up: each reads the state of the one before."""
    between = (each for each in map(named, SERIES) if old[:2] < each[:2] < new[:2])
    path = [old, *between, new]
    reach = [3 if supports(each, "upgrades over three releases") else 2 for each in path]
    stops, at = [], 0
    while at < len(path) - 1:
        at = max(to for to in range(len(path)) if to - at <= reach[to])
        stops.append(path[at])
    return stops[:-1]


def caveat(version: Version) -> str | None:
    """What a verdict must add about a release that is not in the table."""
    if version[:2] > NEWEST[:2]:
        return f"Slurm {version} is newer than any that atf knows: the rules of {NEWEST} apply"
    if version[:2] not in (each.latest[:2] for each in RELEASES):
        return f"Slurm {version} is not a release that atf knows; it knows {OLDEST} to {NEWEST}"
    return None


def silent_wait(version: Version, config: Mapping[str, str]) -> float:
    """The seconds after which a job that waits for no given reason has been found no room.

    Without accounting, 23.11 and 24.05 leave their queue to backfill, and give no reasons.
    """
    if series(version) not in ("23.11", "24.05") or "slurmdbd" in config.get(
        "accountingstoragetype", ""
    ):
        return math.inf
    return 2 * backfill_interval(config) + 3


def backfill_interval(config: Mapping[str, str]) -> int:
    interval = re.search(r"bf_interval=(\d+)", config.get("schedulerparameters", ""))
    return int(interval[1] if interval else 30)


def launch_timeout(version: Version, config: Mapping[str, str]) -> tuple[int, str]:
    """For how many seconds srun waits for a node to start its tasks, and by which settings."""
    names = ("BatchStartTimeout", "MessageTimeout")
    seconds = {name: int(config.get(name.lower(), "10").split()[0]) for name in names}
    words = " plus ".join(f"{name}={value}" for name, value in seconds.items())
    if supports(version, "twice the time for a launch"):
        return 2 * sum(seconds.values()), f"{words}, twice"
    return sum(seconds.values()), words


def allocates_sockets(select_type_parameters: str) -> bool:
    return "cr_socket" in select_type_parameters.lower()


def idle_cgroup_conf(version: Version) -> str:
    """A cgroup.conf with which slurmd leaves the machine's cgroups alone."""
    # Older versions insist on a plugin. The one for v1 does nothing until another plugin asks.
    plugin = "disabled" if supports(version, "CgroupPlugin=disabled") else "cgroup/v1"
    return f"CgroupPlugin={plugin}\n"


def delayed_steps(srun_output: str, job_id: int) -> int | None:
    """How many steps of a job had to wait, by `srun -vv`. None if it is about another job."""
    job = rf"\b(?:job |jobid |JobId=|StepId=){job_id}\b"
    if not re.search(job, srun_output):
        return None
    # The one line that every version prints for a step that waited, and only for such a step.
    return len(re.findall(rf"Step created for {job}", srun_output))


def launch_nodes(srun_output: str) -> list[str]:
    """The nodes that tasks were launched on, by `srun -v`."""
    return list(dict.fromkeys(re.findall(r"launching \S+ on host ([^\s,]+),", srun_output)))
