"""The releases of Slurm that atf knows, and where they differ on purpose."""

from __future__ import annotations

import re
from typing import NamedTuple

from atf.errors import BadInput
from atf.slurm.version import Version


class Release(NamedTuple):
    latest: Version
    """The latest of its series that atf was run on."""
    brings: tuple[str, ...] = ()
    """What this series is the first to have, by the names that `needs(features=...)` takes."""


RELEASES = (
    Release(Version(21, 8, 8)),
    Release(Version(22, 5, 8)),
    Release(
        Version(23, 2, 8),
        (
            "--tres-per-task",
            "Flags=explicit",
            "no_consume in node records",
            "waking a step on a host that is no node",
        ),
    ),
    Release(
        Version(23, 11, 11),
        (
            "--tres-bind",
            "an --exact implied by --cpus-per-gpu",
            "binding in a step of one task",
            "LL_SHARED_GRES",
            "MULTIPLE_SHARING_GRES_PJ",
        ),
    ),
    Release(Version(24, 5, 8), ("CgroupPlugin=disabled",)),
    Release(Version(24, 11, 5), ("the rule that Cores= is whole sockets",)),
    Release(Version(25, 5, 8)),
    Release(Version(25, 11, 7)),
    Release(Version(26, 5, 5)),
)
OLDEST, NEWEST = RELEASES[0].latest, RELEASES[-1].latest

_SINCE = {feature: each.latest[:2] for each in RELEASES for feature in each.brings}


def since(feature: str) -> Version:
    """The first release that has a feature."""
    if feature not in _SINCE:
        raise BadInput(f"no release is known to bring {feature!r}; known are: {', '.join(_SINCE)}")
    return Version(*_SINCE[feature])


def supports(version: Version, feature: str) -> bool:
    return version >= since(feature)


def caveat(version: Version) -> str | None:
    """What a verdict must add about a release that is not in the table."""
    if version[:2] > NEWEST[:2]:
        return f"Slurm {version} is newer than any that atf knows: the rules of {NEWEST} apply"
    if version[:2] not in (each.latest[:2] for each in RELEASES):
        return f"Slurm {version} is not a release that atf knows; it knows {OLDEST} to {NEWEST}"
    return None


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
