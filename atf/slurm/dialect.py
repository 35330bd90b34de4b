"""Where versions of Slurm differ on purpose, in configuration, options and wording."""

from __future__ import annotations

import re

from atf.slurm.version import Version

_SINCE = {
    "--tres-per-task": (23, 2),
    "--tres-bind": (23, 11),
    "an --exact implied by --cpus-per-gpu": (23, 11),
    "binding in a step of one task": (23, 11),
    "no_consume in node records": (23, 2),
    "waking a step on a host that is no node": (23, 2),
    "Flags=explicit": (23, 2),
    "LL_SHARED_GRES": (23, 11),
    "MULTIPLE_SHARING_GRES_PJ": (23, 11),
    "CgroupPlugin=disabled": (24, 5),
    "the rule that Cores= is whole sockets": (24, 11),
}


def supports(version: Version, feature: str) -> bool:
    """Whether this version has a feature that not all supported versions have."""
    return version >= _SINCE[feature]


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
