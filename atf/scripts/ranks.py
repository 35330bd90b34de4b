"""What each task of a step was given, as its program would find it."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from atf.errors import NotApplicable, Wrong
from atf.jobs.gate import Command
from atf.jobs.task import Task
from atf.scripts import shell
from atf.scripts.bench import Bench
from atf.scripts.script import CannotTell
from atf.scripts.trial import Grant, Rank
from atf.scripts.words import UNKNOWN, Variables
from atf.slurm.environment import DEVICE_VARIABLES, PERCENTAGE

DEVICES = (*DEVICE_VARIABLES, "HIP_VISIBLE_DEVICES")
_OF_THE_STEP = ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK")
_SHOWN = (
    *DEVICES, PERCENTAGE, "SLURM_PROCID", "SLURM_LOCALID", *_OF_THE_STEP, "SLURM_GPUS_ON_NODE",
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS",
)  # fmt: skip
_MOST_ASKED = 64
# A device that the job's cgroup bars is not readable, whatever its mode.
_LOOK_AROUND = """sed -n 's/^Cpus_allowed_list:.//p' /proc/self/status
for file in /dev/nvidia[0-9] /dev/nvidia[0-9][0-9]; do
    [ ! -e "$file" ] || if [ -r "$file" ]; then echo 1; else echo 0; fi
done"""


def variables_of(task: Task, names: Iterable[str]) -> dict[str, str]:
    """Only these are written down, since a job's environment may hold secrets."""
    lines = task.run(["sh", "-c", 'env | grep -E "^($0)="', "|".join(names)]).stdout.splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def of_tasks(
    tasks: Sequence[Task],
    grants: Mapping[str, Grant],
    bench: Bench,
    *,
    program: Sequence[str],
    changes: Mapping[str, str | None],
    memory: int = 0,
) -> list[Rank]:
    """`changes` are the script's to the environment, and `memory` the step's on all its nodes."""
    names = [bench.name_of(task.node) if task.node else next(iter(grants)) for task in tasks]
    here = Counter(names)
    of_the_job = sum(grants[name].allocation.memory for name in here)
    common = variables_of(tasks[0], _OF_THE_STEP)
    binds = bool(re.search("affinity|cgroup", bench.config.get("taskplugin", "")))
    looks = [task.spawn(["sh", "-c", _LOOK_AROUND]) for task in tasks[: _MOST_ASKED * binds]]
    ranks = []
    for at, (task, name) in enumerate(zip(tasks, names, strict=True)):
        grant = grants[name]
        bound_to, gpus = _found(task, grant, looks[at] if at < len(looks) else None)
        env = {**task.env, **common, **({"SLURM_PROCID": str(task.rank)} if task.in_step else {})}
        if grant.is_confined and not grant.node.confines_devices:  # as the site's cgroups would
            numbers = ",".join(map(str, range(len(gpus))))
            env.update({key: numbers for key in DEVICE_VARIABLES if key in env and gpus})
        # In a step, Slurm sets its own variables anew.
        own = {key: value for key, value in changes.items() if not (task.in_step and key in env)}
        final = _for_the_program(program, env, own)
        cpus = int(task.env.get("SLURM_CPUS_ON_NODE", len(grant.allocation.cpus)))
        share = grant.allocation.memory * (memory or of_the_job) // max(1, of_the_job)
        shown = {key: final[key].replace(UNKNOWN, "?") for key in _SHOWN if key in final}
        gpus = _narrowed(gpus, grant, env, final)
        ranks.append(
            Rank(task.rank, name, max(1, cpus // here[name]), share, gpus, shown, bound_to)
        )
    return ranks


def _found(task: Task, grant: Grant, look: Command | None) -> tuple[str | None, list[int | None]]:
    """The CPUs that it is bound to, and its GPUs."""
    bound_to, *files = (look.wait().stdout.split() if look else []) or [""]
    with contextlib.suppress(NotApplicable, Wrong):
        return bound_to or None, list(task.devices)
    count = len(task.listed(task.device_variable))
    readable: list[int | None] = [index for index, is_open in enumerate(files) if is_open == "1"]
    is_plain = len(files) == len(grant.node.gpus) and len(readable) == count
    return bound_to or None, readable if is_plain else [None] * count


def _for_the_program(
    program: Sequence[str], env: Mapping[str, str], changes: Mapping[str, str | None]
) -> dict[str, str]:
    variables = Variables(env, own=dict(changes), exported=set(changes))
    with contextlib.suppress(CannotTell):
        for call in shell.follow_program(program, variables).calls[-1:]:
            changes = call.changes
    return {key: value for key, value in {**env, **changes}.items() if value is not None}


def _narrowed(
    gpus: list[int | None], grant: Grant, given: Mapping[str, str], final: Mapping[str, str]
) -> list[int | None]:
    """The GPUs that are left once the script has set the variable that names them."""
    name = "ROCR_VISIBLE_DEVICES" if grant.is_amd else "CUDA_VISIBLE_DEVICES"
    if name not in final or final[name] == given.get(name):
        return gpus
    if UNKNOWN in final[name]:
        return [None]
    numbers = [int(each) for each in final[name].split(",") if each.isdecimal()]
    seen = gpus if grant.is_confined else list(range(len(grant.node.gpus)))
    return [seen[number] for number in numbers if number < len(seen)]
