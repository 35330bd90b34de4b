"""Defects in which CPUs and GPUs go together."""

from __future__ import annotations

from atf.cluster.shape import Shape
from atf.defects.record import Defect, Example, Trait, bound, site

_LINKED = "gres.conf(5): Links= lets better connected devices be scheduled together."


def _linked(cores: str) -> Shape:
    rows = ("-1,0,2", "0,-1,0", "2,0,-1")
    lines = (f"Name=gpu File={{dev}}/gpu{n} Links={row}{cores}" for n, row in enumerate(rows))
    return site("gpu:3", *lines)


DEFECTS = (
    Defect(
        id="enforce-binding-wrong-socket",
        description="With --cpus-per-gpu and enforce-binding, a job gets CPUs away from its "
        "GPUs' socket.",
        proof="srun(1): under enforce-binding a job has only CPUs of its GPUs. The changelog of "
        "25.11.0 has the fix.",
        first="22.05",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask with --cpus-per-task instead.",
        example=Example(
            site(
                "gpu:6",
                "Name=gpu File={dev}/gpu[0-2] Cores=0-7",
                "Name=gpu File={dev}/gpu[3-5] Cores=8-15",
                nodes=2,
                cpus=32,
                sockets=2,
                threads=2,
            ),
            """
            salloc --no-shell -N2 -n2 --gpus-per-task=3 --cpus-per-gpu=2 \\
              --gres-flags=enforce-binding
            scontrol -d show job | grep -o "CPU_IDs=[^ ]*"
            """,
            right="CPU_IDs=0-5",
            wrong="CPU_IDs=0-1,16-19",
        ),
    ),
    Defect(
        id="enforce-binding-takes-whole-socket",
        description="With enforce-binding and no CPU count, a job is given every CPU of its "
        "GPU's socket.",
        proof="srun(1): a job has one CPU for each task unless it asks for more, and "
        "enforce-binding only narrows which.",
        first="24.11",
        traits=(Trait.CORES,),
        workaround="Jobs can give --ntasks and --cpus-per-task.",
        example=Example(
            bound(1),
            "salloc -Q -N1 --gres=gpu:1 --gres-flags=enforce-binding "
            "printenv SLURM_JOB_CPUS_PER_NODE",
            right="1",
            wrong="4",
        ),
    ),
    Defect(
        id="links-ignored-without-cores",
        description="Links= does not affect which GPUs a job gets unless their lines also have "
        "Cores=.",
        proof=_LINKED,
        first="21.08",
        traits=(Trait.LINKS, Trait.NO_CORES),
        workaround="Adding Cores= to the lines avoids it.",
        example=Example(
            _linked(""), "srun --gpus=2 printenv SLURM_STEP_GPUS", right="0,2", wrong="0,1"
        ),
    ),
    Defect(
        id="links-ignored-per-node",
        description="A job that asks per node, as with --gres, gets the GPUs with the fewest links "
        "to its first one, not the most.",
        proof=_LINKED,
        first="24.05",
        traits=(Trait.LINKS, Trait.CORES),
        workaround="Jobs can ask with --gpus instead.",
        example=Example(
            _linked(" Cores=0-7"),
            "srun --gres=gpu:2 printenv SLURM_STEP_GPUS",
            right="0,2",
            wrong="0,1",
        ),
    ),
)
