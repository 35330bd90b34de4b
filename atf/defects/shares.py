"""Defects in how MPS shares and shards are counted and handed out."""

from __future__ import annotations

from collections.abc import Sequence

from atf.cluster.node import Node, spread
from atf.cluster.shape import Shape
from atf.defects.case import Case
from atf.defects.record import Defect, Example, Harm, Trait, site
from atf.rules.history import WAITS
from atf.rules.violation import About, Rule
from atf.slurm.answers import INVALID_GRES, NO_SUCH_NODE
from atf.slurm.gres import percentage

_OWN_COUNT = "gres.conf(5): a line with File= and Count= gives the shares of that one GPU."


def _with_counts(first: int, second: int) -> Shape:
    return site(
        f"gpu:2,mps:{first + second}",
        "Name=gpu File={dev}/gpu[0-1]",
        f"Name=mps File={{dev}}/gpu0 Count={first}",
        f"Name=mps File={{dev}}/gpu1 Count={second}",
    )


def _even_split(node: Node) -> Sequence[int]:
    """What the controller takes the counts of untyped GPUs for. Empty if that is what they are."""
    split = spread(sum(node.shares), len(node.gpus))
    return () if node.gpu_types or tuple(split) == node.shares else split


def _overfilled(case: Case) -> list[int]:
    """The counts of GPUs that are over capacity, though not by the even split."""
    split, counts, held = _even_split(case.node), case.node.shares, case.given.shares
    if not (split and max(held, default=0) < len(split)):
        return []
    if not (case.is_job and case.breaks(Rule.OVER_CAPACITY)) and not _percentage_follows(case):
        return []
    taken = {
        gpu: sum(hold.allocation.shares.get(gpu, 0) for hold in case.violation.holds)
        for gpu in held
    }
    over = [gpu for gpu in held if counts[gpu] < taken[gpu]]
    return [counts[gpu] for gpu in over] if all(taken[gpu] <= split[gpu] for gpu in over) else []


def _percentage_follows(case: Case) -> bool:
    """Whether the complaint is of a percentage that only tells what was granted."""
    held, view = case.given.shares, case.violation.view
    if not (held and view and case.violation.about is About.PERCENTAGE):
        return False
    capacity = case.node.shares[min(held)]
    return view.percentage == (percentage(sum(held.values()), capacity) if capacity else 0)


def _adds_up_percentages(case: Case) -> bool:
    """All of a job's shares, as a part of those of one of its GPUs."""
    held, view = case.given.shares, case.violation.view
    if not (view and len(held) > 1 and case.breaks(Rule.PERCENTAGE_OVER_100)):
        return False
    asked = case.request.shares.count if case.request.shares else sum(held.values())
    return view.percentage in [percentage(asked, case.node.shares[gpu] or 1) for gpu in held]


def _is_beyond_the_average(case: Case) -> bool:
    asked, split = case.request.shares, _even_split(case.node)
    return case.is_job_refused and bool(asked and split and asked.count > max(split))


DEFECTS = (
    Defect(
        id="share-exceeds-gpu",
        description="Where untyped GPUs have different share counts, a request lands on one that "
        "is too small.",
        proof=_OWN_COUNT,
        first="21.08",
        traits=(Trait.UNTYPED, Trait.UNEVEN_SHARES),
        harm=Harm.GIVEN_TWICE,
        workaround="Giving the GPUs a Type avoids it.",
        symptom=lambda case: any(_overfilled(case)),
        example=Example(
            _with_counts(100, 300),
            "srun --gres=mps:150 printenv CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            right="50",
            wrong="150",
        ),
    ),
    Defect(
        id="share-on-gpu-without-shares",
        description="Shares are granted on an untyped GPU that gres.conf gives none, with a "
        "percentage of 0.",
        proof="gres.html: a count of 0 keeps a GPU out of sharing.",
        first="21.08",
        traits=None,
        harm=Harm.GIVEN_TWICE,
        workaround="Giving the shared GPUs a Type of their own avoids it.",
        symptom=lambda case: 0 in _overfilled(case),
        example=Example(
            _with_counts(0, 100),
            "srun --gres=mps:50 printenv CUDA_VISIBLE_DEVICES",
            right="1",
            wrong="0",
        ),
    ),
    Defect(
        id="share-of-larger-gpu-refused",
        description="Where untyped GPUs have different share counts, more than their average "
        "never starts.",
        proof=_OWN_COUNT,
        first="21.08",
        traits=(Trait.UNTYPED, Trait.UNEVEN_SHARES),
        workaround="Giving the GPUs a Type avoids it.",
        symptom=_is_beyond_the_average,
        words=(WAITS, NO_SUCH_NODE),
        example=Example(
            _with_counts(100, 300),
            "srun -I --gres=mps:300 echo runs || echo waits",
            right="runs",
            wrong="waits",
        ),
    ),
    Defect(
        id="split-share-over-100-percent",
        description="With MULTIPLE_SHARING_GRES_PJ, an MPS job on several GPUs gets a percentage "
        "over 100.",
        proof="gres.html: the percentage is the job's part of the shares of its GPU, and no job "
        "has more than all of them.",
        first="23.11",
        traits=(Trait.MPS, Trait.MULTIPLE_SHARING),
        workaround="Jobs can ask for no more than one GPU has.",
        symptom=_adds_up_percentages,
        by_default=_adds_up_percentages,
        example=Example(
            site("gpu:2,mps:200", SelectTypeParameters="CR_Core,MULTIPLE_SHARING_GRES_PJ"),
            "srun --gres=mps:200 printenv CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
            right="100",
            wrong="200",
            needs="MULTIPLE_SHARING_GRES_PJ",
        ),
    ),
    Defect(
        id="typed-share-step-refused",
        description="In a job of typed shares, as in --gres=shard:a100:2, a step that inherits is "
        "refused.",
        proof="srun(1), --gres: a step gets all the GRES that its job asked for.",
        first="21.08",
        traits=(Trait.TYPED, Trait.SHARED),
        workaround="Steps can ask for their shares without the type.",
        words=(INVALID_GRES,),
        example=Example(
            site("gpu:a100:1,mps:100"),
            "salloc -Q --gres=mps:a100:50 srun echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="exclusive-share-step-refused",
        description="An exclusive job that asks for MPS or shards is given the whole GPU instead, "
        "and cannot launch a step.",
        proof="The changelog of 23.11.4 has the fix.",
        first="21.08",
        last="23.02",
        fixed_in="23.11.4",
        traits=(Trait.SHARED,),
        workaround="Exclusive jobs can ask for whole GPUs.",
        symptom=lambda case: (
            (case.is_step_refused or case.lacks(About.SHARES))
            and case.asks("exclusive")
            and bool(case.job.request.shares)
        ),
        example=Example(
            site("gpu:1,mps:100"),
            "salloc -Q --exclusive --gres=mps:50 srun -n1 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="shards-per-task-refused-across-sockets",
        description="Under Cores=, a job of shards per task on several nodes is refused if the "
        "CPUs of a node's tasks need two sockets.",
        proof="srun(1): only enforce-binding keeps a job to its GPUs' sockets. On one node, the "
        "same tasks start.",
        first="24.05",
        traits=(Trait.SHARD, Trait.CORES, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.is_job_refused
            and case.asks("cpus-per-task")
            and len(case.violation.holds) > 1
            and any(item.name == "shard" for item in case.request.per_task)
        ),
        example=Example(
            site(
                "gpu:2,shard:8",
                "Name=gpu File={dev}/gpu0 Cores=0-3",
                "Name=gpu File={dev}/gpu1 Cores=4-7",
                "Name=shard Count=8",
                nodes=2,
                sockets=2,
            ),
            "salloc -Q -I -N2 -n4 -c3 --tres-per-task=gres/shard:1 echo runs || echo refused",
            right="runs",
            wrong="refused",
            needs="--tres-bind",
        ),
    ),
)
