"""Defects by which tasks are not told which GPUs are theirs."""

from __future__ import annotations

from dataclasses import replace

from atf.defects.case import Case
from atf.defects.record import Defect, Example, Harm, Trait, site
from atf.rules.violation import About, Rule
from atf.slurm.gres import SHARED

_IS_SET = "gres.html: CUDA_VISIBLE_DEVICES names the GPUs of each step."
_SHOW = "sh -c 'echo \"${CUDA_VISIBLE_DEVICES-unset}\"'"
_TELL = 'echo "$CUDA_VISIBLE_DEVICES" >"$0.told"'


def _is_told_nothing(case: Case) -> bool:
    view = case.violation.view
    views = [view] if view else case.hold.views
    is_missing = case.breaks(Rule.VARIABLES) or case.lacks(About.GPUS, About.SHARES)
    is_unbound = case.breaks(Rule.BINDING, About.GPUS)
    return (is_missing or is_unbound) and bool(views) and not any(each.devices for each in views)


def _has_a_type_per_task(case: Case) -> bool:
    return any(item.type for item in case.request.per_task + case.job.request.per_task)


def _has_flags_of_no_vendor(case: Case) -> bool:
    flags = case.node.gres_flags("gpu") or ()
    return bool(flags) and not any(flag.endswith("_env") for flag in flags)


def _is_hidden_by_the_other_kind(case: Case) -> bool:
    listed = [name for name in case.node.config.get("grestypes", "").split(",") if name in SHARED]
    if len(listed) < 2 or not case.given.kind:
        return False
    view = case.violation.view
    if case.given.kind == listed[0]:
        return _is_told_nothing(case)
    return case.breaks(Rule.VARIABLES, About.PERCENTAGE) and bool(view and view.percentage == 0)


DEFECTS = (
    Defect(
        id="mps-and-shard-hide-devices",
        description="With both mps and shard in GresTypes, jobs of the first get no "
        "CUDA_VISIBLE_DEVICES, and MPS jobs get a percentage of 0 if mps is second.",
        proof=_IS_SET,
        first="22.05",
        traits=None,
        harm=Harm.SHOWN_ALL,
        workaround="Listing only one of them avoids it.",
        symptom=_is_hidden_by_the_other_kind,
        example=Example(
            site("gpu:2,mps:200", GresTypes="gpu,mps,shard"),
            f"srun --gres=mps:50 {_SHOW}",
            right="0",
            wrong="unset",
            needs="shards",
        ),
    ),
    Defect(
        id="prolog-sees-one-type",
        description="Of a job with GPUs of two types on a node, the Prolog and the Epilog are told "
        "those of one type only. What they check or clean up leaves the others out.",
        proof="The Prolog and Epilog Guide: CUDA_VISIBLE_DEVICES names the job's GPUs.",
        first="21.08",
        traits=(Trait.SEVERAL_TYPES,),
        workaround="The scripts can read the job's GPUs from `scontrol --details show job`.",
        example=Example(
            replace(site("gpu:a:1,gpu:b:1"), scripts={"Prolog": _TELL}),
            "srun -I --gres=gpu:2 cat prolog.told",
            right="0,1",
            wrong="1",
        ),
    ),
    Defect(
        id="flags-hide-device-variables",
        description="A gpu line whose Flags= names no *_env flag gives jobs no "
        "CUDA_VISIBLE_DEVICES.",
        proof="gres.conf(5): without a flag for variables, those of all vendors are set.",
        first="23.02",
        last="25.11",
        traits=None,
        harm=Harm.SHOWN_ALL,
        workaround="Adding nvidia_gpu_env to the flags avoids it.",
        symptom=lambda case: _has_flags_of_no_vendor(case) and _is_told_nothing(case),
        example=Example(
            site("gpu:1", "Name=gpu File={dev}/gpu0 Flags=explicit"),
            f"srun --gres=gpu:1 {_SHOW}",
            right="0",
            wrong="unset",
            needs="Flags=explicit",
        ),
    ),
    Defect(
        id="gpu-bind-none-hides-devices",
        description="With --gpu-bind=none, the tasks of a step of several see no GPU at all.",
        proof="srun(1): with --gpu-bind=none, tasks are not bound to GPUs.",
        first="22.05",
        last="23.02",
        traits=(Trait.GPUS,),
        harm=Harm.SHOWN_ALL,
        workaround="Jobs can leave --gpu-bind out, and ask with --gres or --gpus-per-node.",
        symptom=lambda case: case.asks("gpu-bind=none") and _is_told_nothing(case),
        example=Example(
            site("gpu:2"),
            f"srun -n2 --gres=gpu:2 --gpu-bind=none {_SHOW}",
            right="0,1",
            wrong="unset",
        ),
    ),
    Defect(
        id="typed-gpus-per-task-hides-devices",
        description="With a type in --gpus-per-task, the tasks of a step of several see no GPU "
        "at all.",
        proof="srun(1): --gpus-per-task takes a type, and binds that many GPUs to each task.",
        first="22.05",
        last="23.02",
        traits=(Trait.TYPED, Trait.SEVERAL_GPUS),
        harm=Harm.SHOWN_ALL,
        workaround="Jobs can add --gpu-bind=per_task:N.",
        symptom=lambda case: _has_a_type_per_task(case) and _is_told_nothing(case),
        example=Example(
            site("gpu:a100:2"),
            "srun -n2 --gpus-per-task=a100:1 printenv CUDA_VISIBLE_DEVICES | wc -l",
            right="2",
            wrong="0",
        ),
    ),
    Defect(
        id="typed-gpus-per-task-unbound",
        description="With a type in --gpus-per-task, each task sees the GPUs of all.",
        proof="srun(1): --gpus-per-task takes a type, and binds that many GPUs to each task.",
        first="21.08",
        last="21.08",
        traits=(Trait.TYPED, Trait.SEVERAL_GPUS),
        workaround="Jobs can add --gpu-bind=per_task:N.",
        symptom=lambda case: (
            _has_a_type_per_task(case)
            and case.breaks(Rule.BINDING, About.GPUS)
            and all(view.devices == case.given.gpus for view in case.hold.views)
        ),
        example=Example(
            site("gpu:a100:2"),
            "srun -n2 --gpus-per-task=a100:1 printenv CUDA_VISIBLE_DEVICES | grep -c ,",
            right="0",
            wrong="2",
        ),
    ),
)
