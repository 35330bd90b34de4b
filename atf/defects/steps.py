"""Defects by which a step cannot use what its job has."""

from __future__ import annotations

from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, bound, site
from atf.rules.held import seen
from atf.rules.history import WAITS
from atf.rules.violation import About, Rule
from atf.slurm.answers import INVALID_GRES
from atf.slurm.gres import total

_INHERITS = "srun(1), --gres: a step gets all the GRES that its job asked for."
_TOTAL = "srun(1): --gpus is the number of GPUs required, and --overlap only lets steps share them."
_CPUS_EVERYWHERE = "Jobs can ask for CPUs on every socket that their GPUs belong to."
_BY_GRES = "Such steps can ask with --gres instead."


def _lacks_remote_gpus(case: Case) -> bool:
    if case.is_job or not (case.lacks(About.GPUS) and case.asks("overlap")):
        return False
    held, sees = set(case.given.gpus), set(seen(case.hold))
    asked = total(case.request.per_node + case.request.per_job, "gpu") or len(held)
    lacks = sees <= held and len(sees) < asked <= len(held)
    return lacks and sum(map(case.is_remote, held - sees)) >= asked - len(sees)


def _is_overlapping_total(case: Case) -> bool:
    return not case.is_job and case.request.has("overlap") and case.request.has("gpus")


def _has_one_gpu_of_first_node(case: Case) -> bool:
    """And all that the job has on the others."""
    first, *others = case.violation.holds
    if case.has_too_many(About.CPUS) and case.asks("cpus-per-gpu"):  # those of the GPU it lacks
        return _is_overlapping_total(case)
    if not (case.lacks(About.GPUS) and others and _is_overlapping_total(case)):
        return False
    counts = [len(seen(hold)) for hold in (first, *others)]
    return counts == [1, *(len(hold.allocation.gpus) for hold in others)]


def _is_refused_for_too_few(case: Case) -> bool:
    nodes, asked = case.request.number("nodes") or 1, total(case.request.per_job, "gpu")
    is_few = 1 < nodes <= asked < len(case.given.gpus)
    return case.is_step_refused and _is_overlapping_total(case) and is_few


def _is_told_its_jobs_count(case: Case) -> bool:
    """Its tasks take the job's count of GPUs each, round and round. Confined, all are told that."""
    own, jobs = (total(hold.request.per_task, "gpu") for hold in (case.hold, case.job))
    told = {len(view.listed(view.device_variable)) for view in case.hold.views}
    if case.node.confines_devices:
        return case.breaks(Rule.VARIABLES) and 0 < own < jobs and told == {jobs}
    return case.breaks(Rule.BINDING, About.GPUS) and 0 < own < jobs == max(told)


DEFECTS = (
    Defect(
        id="step-gres-none-refused",
        description="In a job of --gpus-per-node, a step with --gres=none is refused.",
        proof="srun(1): --gres=none gives a step no GRES. The changelog of 23.02.5 has the fix.",
        first="21.08",
        last="22.05",
        fixed_in="23.02.5",
        traits=(Trait.GPUS,),
        workaround="Jobs can ask with --gres instead.",
        words=(INVALID_GRES, "Invalid Trackable RESource (TRES) specification"),
        example=Example(
            site("gpu:2"),
            "salloc -Q --gpus-per-node=1 srun --gres=none echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="step-loses-gpu-of-other-socket",
        description="Under CR_Socket, a step does not get all of its job's GPUs if they have "
        "different Cores=. The cause is that of overlap-step-loses-remote-gpu.",
        proof=f"{_INHERITS} The changelog of 26.05.3 has the fix.",
        first="23.02",
        last="25.11",
        fixed_in="26.05.3",
        traits=(Trait.CR_SOCKET, Trait.CORES, Trait.SEVERAL_GPUS),
        workaround=_CPUS_EVERYWHERE,
        symptom=lambda case: case.node.is_given_by_socket and _lacks_remote_gpus(case),
        example=Example(
            site(
                "gpu:4",
                *(f"Name=gpu File={{dev}}/gpu{index} Cores={index}" for index in range(4)),
                cpus=6,
                sockets=6,
                SelectTypeParameters="CR_Socket_Memory",
            ),
            "salloc -Q -N1 -n1 --gpus-per-node=4 "
            "srun --overlap -n1 --mem=0 printenv SLURM_STEP_GPUS",
            right="0,1,2,3",
            wrong="0,1,2",
        ),
    ),
    Defect(
        id="overlap-step-loses-remote-gpu",
        description="A step of --overlap lacks those of its job's GPUs on whose socket the job "
        "has no CPU.",
        proof=f"{_INHERITS} The changelog of 26.05.3 has the fix.",
        first="22.05",
        last="25.11",
        fixed_in="26.05.3",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround=_CPUS_EVERYWHERE,
        symptom=_lacks_remote_gpus,
        example=Example(
            bound(1),
            "salloc -Q -N1 --gres=gpu:2 srun --overlap -n1 printenv CUDA_VISIBLE_DEVICES",
            right="0,1",
            wrong="0",
        ),
    ),
    Defect(
        id="overlap-step-loses-remote-type",
        description="A step of --overlap lacks its job's GPUs of another type, where the job has "
        "no CPU on their socket.",
        proof=_INHERITS,
        first="22.05",
        traits=(Trait.CORES, Trait.SEVERAL_TYPES),
        workaround=_CPUS_EVERYWHERE,
        symptom=lambda case: len(case.node.gpu_types) > 1 and _lacks_remote_gpus(case),
        example=Example(
            site(
                "gpu:a100:1,gpu:h100:1",
                "Name=gpu Type=a100 File={dev}/gpu0 Cores=0-3",
                "Name=gpu Type=h100 File={dev}/gpu1 Cores=4-7",
                sockets=2,
            ),
            "salloc -Q -N1 --gres=gpu:2 srun --overlap -n1 printenv CUDA_VISIBLE_DEVICES",
            right="0,1",
            wrong="0",
        ),
    ),
    Defect(
        id="overlap-step-refused-under-cores",
        description="Where GPUs have Cores=, a step of --overlap on several nodes that asks with "
        "--gpus for all of its job's GPUs is refused.",
        proof=_TOTAL,
        first="22.05",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround=_BY_GRES,
        symptom=lambda case: (
            case.is_step_refused
            and _is_overlapping_total(case)
            and total(case.request.per_job, "gpu")
            == len(case.violation.holds) * len(case.given.gpus)
            and any(gpu.cores for gpu in case.node.gpus)
        ),
        words=("Insufficient GRES available in allocation",),
        example=Example(
            bound(2, nodes=2),
            "salloc -Q -N2 --gres=gpu:2 srun --overlap -N2 -n2 --gpus=4 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="overlap-step-short-of-gpus",
        description="A step of --overlap and --gpus on several nodes gets one GPU of the first, "
        "however many it needs.",
        proof=_TOTAL,
        first="22.05",
        traits=(Trait.SEVERAL_GPUS,),
        workaround=_BY_GRES,
        symptom=_has_one_gpu_of_first_node,
        example=Example(
            site("gpu:2", nodes=2),
            """
            salloc -Q -N2 --gres=gpu:2 srun --overlap -N2 -n2 --gpus=4 \\
              printenv SLURM_GPUS_ON_NODE | sort | paste -s -d + -
            """,
            right="2+2",
            wrong="1+2",
        ),
    ),
    Defect(
        id="overlap-step-gpus-refused",
        description="A step of --overlap on several nodes is refused if its --gpus are fewer "
        "than its job has on one node.",
        proof=_TOTAL,
        first="22.05",
        last="25.05",
        traits=(Trait.SEVERAL_GPUS,),
        workaround=_BY_GRES,
        symptom=_is_refused_for_too_few,
        words=("Unspecified error", INVALID_GRES),
        example=Example(
            site("gpu:3", nodes=2),
            "salloc -Q -N2 --gres=gpu:3 srun --overlap -N2 -n2 --gpus=2 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="overlap-step-short-of-cpus",
        description="A step of --overlap whose task needs more cores than its GPU's socket has "
        "gets only those.",
        proof="The changelog of 25.05.0 has the fix.",
        first="22.05",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.CORES,),
        workaround="Such steps can do without --overlap.",
        symptom=lambda case: (
            not case.is_job
            and case.lacks(About.CPUS)
            and case.asks("overlap", "cpus-per-task")
            and any(gpu.cores for gpu in case.node.gpus)
        ),
        example=Example(
            bound(1),
            """
            salloc -Q -n8 --gres=gpu:2 srun --overlap -n1 -c6 --gres=gpu:1 \\
              printenv SLURM_CPUS_ON_NODE | grep -x 4 || echo enough
            """,
            right="enough",
            wrong="4",
        ),
    ),
    Defect(
        id="step-keeps-binding-of-job",
        description="In a job of --gpus-per-task, a step that asks for fewer is still bound by the "
        "job's count, so that its tasks share GPUs.",
        proof="srun(1): --gpus-per-task implies a binding of that many GPUs to each task.",
        first="23.11",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="The step can add --gpu-bind=per_task:N.",
        symptom=_is_told_its_jobs_count,
        example=Example(
            site("gpu:4"),
            """
            salloc -Q -n2 --gpus-per-task=2 srun -n2 --gpus-per-task=1 \\
              printenv CUDA_VISIBLE_DEVICES | sort | paste -s -d + -
            """,
            right="0+1",
            wrong="0+0,1",
        ),
    ),
    Defect(
        id="step-of-few-gpus-refused",
        description="A step whose --gpus are fewer than its job has nodes is refused.",
        proof="The changelog of 24.11.0 has the fix.",
        first="21.08",
        last="24.05",
        fixed_in="24.11.0",
        traits=(Trait.GPUS,),
        workaround="The step can say how many nodes it wants.",
        example=Example(
            site("gpu:2", nodes=3),
            "salloc -Q -N3 --gres=gpu:2 srun --gpus=1 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="step-beyond-job-waits",
        description="A step whose --gpus are more than its job has waits for ever.",
        proof="The changelog of 22.05.0 has the fix.",
        first="21.08",
        last="21.08",
        fixed_in="22.05.0",
        traits=(Trait.GPUS,),
        workaround=_BY_GRES,
        words=(WAITS,),
        example="test_step_of_more_gpus_in_total_than_its_job_is_refused",
    ),
)
