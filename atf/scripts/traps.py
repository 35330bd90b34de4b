"""The ways in which a job runs, and yet its ranks do not get the GPUs that they were meant to."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from atf.cluster.request import Request
from atf.scripts.script import MAX_BYTES, Trap
from atf.scripts.trial import Grant, Rank, Step, Trial
from atf.scripts.words import UNKNOWN

_UTILITIES = re.compile(
    r"hostname|nvidia-smi|rocm-smi|amd-smi|echo|printenv|env|true|date|sleep|nproc|free|df|ls|cat"
    r"|mkdir|cp|mv|rm|tar|unzip|rsync|sbcast|dcgmi"
)
_OWN_LAUNCHERS = re.compile(r"mpirun|mpiexec|deepspeed|horovodrun|ssh|pdsh|parallel|charmrun")
_BY_LOCAL_RANK = re.compile(r"SLURM_LOCALID|local[_-]?rank|jax\.distributed", re.IGNORECASE)
_TOGETHER = re.compile(
    r"distributed|\bddp|fsdp|nccl|rccl|MASTER_ADDR|WORLD_SIZE|lightning|\btrainer\.|deepspeed"
    r"|horovod|megatron|\bjax\b|nvshmem|GPU_SUPPORT_ENABLED|GPU_AWARE",
    re.IGNORECASE,
)
_APART = re.compile(r"cuda:0|set_device\(0\)|independent", re.IGNORECASE)
_AFTER_ROCR = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def find(trial: Trial) -> list[Trap]:
    """Adds to the trial's notes what is a trap only for some programs."""
    working = [step for step in trial.steps if not _is_a_utility(step)]
    steps = working if working or trial.programs else trial.steps
    found = [*_unseen(trial, steps), *_far_cpus(trial)]
    for step in steps:
        by_node: dict[str, list[Rank]] = {}
        for rank in step.ranks:
            by_node.setdefault(rank.node, []).append(rank)
        for name, ranks in by_node.items():
            grant = trial.grants[name]
            found += _on_one_card(trial, step, ranks, grant)
            found += _one_card_each(trial, step, ranks)
            found += _stacked(step, ranks, grant)
            found += _not_its_own(step, ranks, grant)
    return list({(trap.id, trap.line): trap for trap in reversed(found)}.values())[::-1]


def _is_a_utility(step: Step) -> bool:
    return bool(step.program and _UTILITIES.fullmatch(step.program[0].rpartition("/")[2])) and (
        step.program[0] != "env" or len(step.program) == 1
    )


def _on_one_card(trial: Trial, step: Step, ranks: Sequence[Rank], grant: Grant) -> Iterator[Trap]:
    seen = {tuple(rank.gpus) for rank in ranks}
    asked = Request({**trial.script.request, **step.options})
    binding = asked.options.get("gpu-bind", "") + asked.options.get("tres-bind", "")
    is_meant = asked.has("ntasks-per-gpu") or grant.allocation.shares or "single" in binding
    (first, *others) = seen
    if len(ranks) < 2 or others or len(first) != 1 or first == (None,) or is_meant:
        return
    if (cards := len(grant.node.gpus)) > 1:
        has = len(grant.allocation.gpus)
        fix = f"Ask for a card for each rank, as with --gres=gpu:{min(cards, len(ranks))}."
        if asked.has("gres", "gpus-per-node"):
            fix += " That option counts for each node, not for each task."
        yield Trap(
            "same-card",
            f"All {len(ranks)} ranks on {ranks[0].node} see only GPU {first[0]}, so they compute "
            f"on one card. The node has {cards}, and the job {has} of them.",
            fix
            if has == 1
            else "Let the step have all of the job's GPUs, or bind one to each rank.",
            step.line,
        )


def _one_card_each(trial: Trial, step: Step, ranks: Sequence[Rank]) -> Iterator[Trap]:
    seen = {tuple(rank.gpus) for rank in ranks}
    is_bound = len(seen) > 1 or (seen == {(None,)} and len(ranks) > 1)
    # A script that narrows each rank's view by itself knows of it.
    is_by_slurm = Request({**trial.script.request, **step.options}).binds_gpus
    if not (is_bound and is_by_slurm and all(len(gpus) == 1 for gpus in seen)):
        return
    text = _evidence(trial, step)
    sign = _BY_LOCAL_RANK.search(text) or (None if _APART.search(text) else _TOGETHER.search(text))
    what = (
        "Each rank sees one card, which it must call device 0. A program that picks its device by "
        "local rank fails on all but a node's first rank, and no rank can reach a peer's card"
    )
    if sign:
        yield Trap(
            "one-card-each",
            f"{what}. `{sign[0]}` suggests such a program.",
            f"Ask with --gpus-per-node={len(seen) if len(seen) > 1 else len(ranks)}, or add "
            "--gpu-bind=none to srun.",
            step.line,
        )
    elif not _APART.search(text):
        trial.notes.append(
            "each rank sees one card, so the program must use device 0 in every rank"
        )


def _evidence(trial: Trial, step: Step) -> str:
    """The script's text, and that of a Python program beside it that the step names."""
    script = trial.script
    texts = [re.sub(r"(?m)^#SBATCH.*", "", script.body), " ".join(step.program)]
    for word in step.program:
        if script.folder and word.endswith(".py") and UNKNOWN not in word:
            with contextlib.suppress(OSError):
                if (path := script.folder / word).is_file() and path.stat().st_size < MAX_BYTES:
                    texts.append(path.read_text(errors="replace"))
    return "\n".join(texts)


def _unseen(trial: Trial, steps: Sequence[Step]) -> Iterator[Trap]:
    ranks = [rank for step in steps for rank in step.ranks]
    seen = {(rank.node, gpu) for rank in ranks for gpu in rank.gpus}
    if trial.programs and any(step.is_srun for step in trial.steps):
        name, first = next(iter(trial.grants.items()))
        seen |= {(name, gpu) for gpu in first.allocation.devices}
    idle = {
        name: gpus
        for name, grant in trial.grants.items()
        if (gpus := [gpu for gpu in grant.allocation.devices if (name, gpu) not in seen])
        and (name, None) not in seen
    }
    if not idle or any(step.call and not step.call.is_certain for step in steps):
        return
    if launcher := _OWN_LAUNCHERS.search(re.sub(r"(?m)#.*", "", trial.script.body)):
        trial.notes.append(f"the ranks that {launcher[0]} starts by itself were not tried")
        return
    where = " and ".join(
        f"GPU {','.join(map(str, gpus))} on {name}" for name, gpus in list(idle.items())[:3]
    )
    is_without_ranks = idle.keys().isdisjoint(rank.node for rank in ranks)
    held = sum(len(grant.allocation.devices) for grant in trial.grants.values())
    yield Trap(
        "unseen-gpus",
        f"The job holds {held} GPUs, and no rank sees {sum(map(len, idle.values()))} of them: "
        f"{where}{' and more' * (len(idle) > 3)}. They stand idle.",
        "Start a task on each node with srun, or ask for fewer nodes."
        if is_without_ranks
        else "Ask for fewer GPUs, or give the steps all of them.",
    )


def _far_cpus(trial: Trial) -> Iterator[Trap]:
    for name, grant in trial.grants.items():
        node, has = grant.node, grant.allocation
        per_socket = node.record.number("CoresPerSocket", 1)
        near = {
            core // per_socket
            for gpu in has.devices
            if gpu < len(node.gpus)
            for core in node.gpus[gpu].cores
        }
        # Without gres.conf, the controller tells only on which sockets the node has GPUs.
        near = near or {socket for item in node.record.gres for socket in item.sockets}
        far = [cpu for cpu in has.cpus if cpu // node.threads // per_socket not in near]
        is_whole = len(has.cpus) >= node.cpus and len(has.devices) == len(node.gpus)
        if near and far and has.devices and not (is_whole or node.is_given_whole):
            room = len(near) * per_socket * node.threads
            tasks = max([1, *(sum(it.node == name for it in step.ranks) for step in trial.steps)])
            yield Trap(
                "far-cpus",
                f"On {name}, {len(far)} of the job's {len(has.cpus)} CPUs are on another socket "
                f"than its GPUs, which have {room} CPUs beside them. Copies to the card are slower "
                "from there.",
                f"--cpus-per-task={max(1, room // tasks)} fits beside the GPUs."
                if len(has.cpus) > room
                else "Add --gres-flags=enforce-binding.",
            )


def _stacked(step: Step, ranks: Sequence[Rank], grant: Grant) -> Iterator[Trap]:
    """ROCm applies ROCR_VISIBLE_DEVICES first, and reads the others as places in what is left."""
    for rank in reversed(ranks) if grant.is_amd else ():
        variables = rank.variables
        first = variables.get("ROCR_VISIBLE_DEVICES", "")
        name = next((name for name in _AFTER_ROCR if name in variables), None)
        if not (first and name):
            continue
        numbers = [int(each) for each in variables[name].split(",") if each.isdecimal()]
        is_lost = any(number > first.count(",") for number in numbers)
        # Only on an idle node does a job get the first cards, for which both readings agree.
        is_by_luck = variables[name] == first and len(rank.gpus) < len(grant.node.gpus)
        if is_lost or (is_by_luck and not grant.is_confined):
            yield Trap(
                "stacked-variables",
                f"The cards are AMD's, and rank {rank.rank} has both ROCR_VISIBLE_DEVICES={first} "
                f"and {name}={variables[name]}. ROCm reads the second as places among the cards "
                "that the first leaves, so a rank finds its cards only if they are the node's "
                "first.",
                "The site should write Flags=amd_gpu_env in gres.conf. Until then, start the "
                "program with `env -u CUDA_VISIBLE_DEVICES -u GPU_DEVICE_ORDINAL` in each task.",
                step.line,
            )
            return


def _not_its_own(step: Step, ranks: Sequence[Rank], grant: Grant) -> Iterator[Trap]:
    for rank in ranks:
        if strange := set(rank.gpus) - {None, *grant.allocation.devices}:
            yield Trap(
                "others-gpus",
                f"The script points rank {rank.rank} at GPU {','.join(map(str, strange))}, which "
                "the job was not given.",
                "Leave the variable that names the GPUs as Slurm sets it.",
                step.line,
            )
