"""Defects in which GPUs go together."""

from __future__ import annotations

from atf.cluster.shape import Shape
from atf.defects.record import Defect, Example, Trait, site

_LINKED = "gres.conf(5): Links= lets better connected devices be scheduled together."


def _linked(cores: str) -> Shape:
    rows = ("-1,0,2", "0,-1,0", "2,0,-1")
    lines = (f"Name=gpu File={{dev}}/gpu{n} Links={row}{cores}" for n, row in enumerate(rows))
    return site("gpu:3", *lines)


DEFECTS = (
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
