"""Defects in which jobs start, and with how many GPUs."""

from __future__ import annotations

from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, site
from atf.rules.violation import About
from atf.slurm.gres import total


def _has_one_nodes_gpus(case: Case) -> bool:
    has_all = len(case.given.gpus) == len(case.node.gpus) < total(case.request.per_job, "gpu")
    is_exposed = case.is_job and case.asks("nodes=1") and not case.node.gpu_types
    return case.lacks(About.GPUS) and is_exposed and has_all


DEFECTS = (
    Defect(
        id="one-node-job-short-of-gpus",
        description="A job of one node that asks with --gpus for more untyped GPUs than a node "
        "has starts with fewer.",
        proof="srun(1): --gpus is the number of GPUs that the job requires.",
        first="26.05",
        traits=(Trait.UNTYPED,),
        workaround="Jobs can ask with --gres instead.",
        symptom=_has_one_nodes_gpus,
        example=Example(
            site("gpu:2", nodes=2),
            """
            salloc --no-shell -I -N1 --gpus=3 || echo refused
            scontrol -d show job | grep -o "GRES=gpu.*IDX.*"
            """,
            right="refused",
            wrong="GRES=gpu:2(IDX:0-1)",
        ),
    ),
    Defect(
        id="cpus-per-gpu-refuses-several-types",
        description="A job of several GPU types never runs with --cpus-per-gpu, or under "
        "DefCpuPerGPU.",
        proof="srun(1): --gres takes a list, and --cpus-per-gpu counts for each allocated GPU.",
        first="23.11",
        traits=(Trait.SEVERAL_TYPES,),
        workaround="Jobs can ask with --cpus-per-task instead.",
        example=Example(
            site("gpu:a100:1,gpu:h100:1"),
            "srun -I --gres=gpu:a100:1,gpu:h100:1 --cpus-per-gpu=2 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
)
