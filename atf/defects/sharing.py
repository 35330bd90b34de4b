"""Defects by which a GPU goes to one job while it is another's."""

from __future__ import annotations

from atf.defects.case import Case
from atf.defects.record import Defect, Example, Harm, Trait, site
from atf.rules.violation import About, Rule

_NEVER_BOTH = "gres.html: a GPU is allocated whole or in shares, never both."
_KEEP_APART = "Keeping shared and whole use on separate nodes avoids it."


def _is_granted_whole_though_shared(case: Case) -> bool:
    is_whole = bool(case.given.gpus) and not case.given.kind
    return case.breaks(Rule.WHOLE_AND_SHARED) and case.is_job and is_whole


def _follows_a_departure(case: Case) -> bool:
    """All who share the GPU now were there when another sharer of it left."""
    sharers = [hold for hold in case.violation.holds if hold is not case.hold]
    return _is_granted_whole_though_shared(case) and any(
        gone.node is case.node
        and not gone.job
        and gone not in case.violation.holds
        and all(
            hold.start < (gone.end or 0) and hold.allocation.devices == gone.allocation.devices
            for hold in sharers
        )
        for gone in case.history
    )


def _is_shared_from_afar(case: Case) -> bool:
    is_share = case.breaks(Rule.WHOLE_AND_SHARED) and case.is_job and not case.given.gpus
    return is_share and all(map(case.is_remote, case.given.shares))


def _is_forgotten(case: Case) -> bool:
    is_plain = not (case.node.gpu_types or any(gpu.cores for gpu in case.node.gpus))
    return is_plain and case.breaks(Rule.FORGOTTEN, About.SHARES)


DEFECTS = (
    Defect(
        id="shared-gpu-granted-whole",
        description="An untyped GPU that MPS or shard jobs are using is also granted whole to "
        "another job.",
        proof=_NEVER_BOTH,
        first="21.08",
        last="23.02",
        fixed_in="23.11.5",
        traits=(Trait.UNTYPED, Trait.SHARED),
        harm=Harm.GIVEN_TWICE,
        workaround=_KEEP_APART,
        symptom=lambda case: _is_granted_whole_though_shared(case) and not case.node.gpu_types,
        example=Example(
            site("gpu:1,mps:100"),
            """
            salloc --no-shell --gres=mps:10
            srun -I --gres=gpu:1 echo granted || echo waits
            """,
            right="waits",
            wrong="granted",
        ),
    ),
    Defect(
        id="first-sharer-frees-gpu",
        description="Once one of the jobs that share a typed GPU ends, the GPU is granted whole "
        "to another.",
        proof=_NEVER_BOTH,
        first="21.08",
        last="23.02",
        traits=(Trait.TYPED, Trait.SHARED),
        harm=Harm.GIVEN_TWICE,
        workaround=_KEEP_APART,
        symptom=_follows_a_departure,
        example=Example(
            site("gpu:a100:1,mps:100"),
            """
            salloc --no-shell --gres=mps:10
            srun --gres=mps:10 true
            while [ "$(squeue -h | wc -l)" != 1 ]; do sleep 0.1; done
            srun -I --gres=gpu:1 echo granted || echo waits
            """,
            right="waits",
            wrong="granted",
        ),
    ),
    Defect(
        id="share-of-gpu-held-whole",
        description="When no CPU is free among its Cores=, a GPU that a job holds whole is also "
        "shared.",
        proof=_NEVER_BOTH,
        first="22.05",
        last="23.02",
        traits=(Trait.SHARED, Trait.CORES, Trait.SEVERAL_GPUS),
        harm=Harm.GIVEN_TWICE,
        workaround=_KEEP_APART,
        symptom=_is_shared_from_afar,
        example=Example(
            site(
                "gpu:2,shard:8",
                "Name=gpu File={dev}/gpu[0-1] Cores=0-3",
                "Name=shard Count=8",
                sockets=2,
            ),
            """
            salloc --no-shell -c4 --gres=gpu:1
            srun --gres=shard:1 printenv CUDA_VISIBLE_DEVICES
            """,
            right="1",
            wrong="0",
            needs="shards",
        ),
    ),
    Defect(
        id="restart-forgets-shared-gpu",
        description="After a restart of the controller, or from 24.11 a reconfigure, shares in "
        "use on GPUs with neither Type nor Cores= count as free.",
        proof="slurmctld(8): running jobs keep their state through a restart. gres.html: jobs "
        "share a GPU up to its count.",
        first="22.05",
        traits=(Trait.UNTYPED, Trait.NO_CORES, Trait.SHARED),
        harm=Harm.GIVEN_TWICE,
        workaround="Giving the GPUs a Type or Cores= avoids it.",
        symptom=_is_forgotten,
        example=Example(
            site("gpu:2,shard:8"),
            """
            salloc --no-shell --gres=shard:4
            scontrol reconfigure
            until salloc --no-shell -I --gres=shard:4; do sleep 0.2; done
            scontrol -d show job | grep -o "(./4,./4)" | paste -s -d " " -
            """,
            right="(4/4,0/4) (0/4,4/4)",
            wrong="(4/4,0/4) (4/4,0/4)",
            needs="a reconfiguration that restarts the controller",
        ),
    ),
)
