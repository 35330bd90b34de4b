"""Defects in which jobs start, and with how many GPUs."""

from __future__ import annotations

from atf.cluster.shape import NodeShape, Shape
from atf.defects.case import Case
from atf.defects.record import TWO_TYPES, Defect, Example, Trait, site
from atf.rules.violation import About, Rule
from atf.slurm.answers import NO_SUCH_NODE
from atf.slurm.gres import total


def _has_one_nodes_gpus(case: Case) -> bool:
    is_beyond = len(case.node.gpus) < total(case.job.request.per_job, "gpu")
    has_all = len(case.given.gpus) == len(case.node.gpus)
    is_on_one = (case.asks("nodes=1") or case.asks("ntasks=1")) and len(case.violation.holds) == 1
    is_short = (case.is_job and case.lacks(About.GPUS) and has_all) or case.is_step_refused
    return is_on_one and is_beyond and is_short and not case.node.gpu_types


def _needs_the_heavier_node(case: Case) -> bool:
    is_weighed = any(hold.node.record.number("Weight") > 1 for hold in case.violation.holds)
    return case.is_job_refused and case.asks("gpus") and is_weighed


def _named_types(case: Case) -> int:
    request = case.job.request
    return len({item.type for item in request.per_node + request.per_job + request.per_task})


_UNLIKE = Shape(
    (
        NodeShape(1, "gpu:1", 8, settings={"Weight": "1"}),
        NodeShape(1, "gpu:4", 8, settings={"Weight": "2"}),
    ),
    {"SelectTypeParameters": "CR_Core"},
)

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
        symptom=lambda case: (
            case.breaks(Rule.REFUSED) and _named_types(case) > 1 and case.asks("cpus-per-gpu")
        ),
        words=(NO_SUCH_NODE,),
        example=Example(
            site("gpu:a100:1,gpu:h100:1"),
            "srun -I --gres=gpu:a100:1,gpu:h100:1 --cpus-per-gpu=2 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="gpus-per-task-takes-first-type",
        description="Of several types in --gpus-per-task, a job gets only the first. With "
        "--tres-per-task it gets all, and each task is bound to too few.",
        proof="srun(1): --gpus-per-task takes a list. The changelog of 25.05.0 has the fix.",
        first="23.11",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.SEVERAL_TYPES,),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            len(case.job.request.per_task) > 1
            and (
                case.lacks(About.GPUS, About.TYPES, About.CPUS)
                or case.breaks(Rule.RECORD)
                or case.breaks(Rule.BINDING)
                or case.is_step_refused
            )
        ),
        example=Example(
            site("gpu:a:1,gpu:b:1"),
            """
            salloc --no-shell -n1 --gpus-per-task=a:1,b:1
            scontrol -d show job | grep -c "gpu:b:1(IDX"
            """,
            right="1",
            wrong="0",
        ),
    ),
    Defect(
        id="gpus-refused-on-unlike-nodes",
        description="Where a node of few GPUs has the lower weight, a job of --gpus that fits "
        "another node, or both, is not started.",
        proof="slurm.conf(5): Weight only orders the nodes that can satisfy a job.",
        first="24.05",
        last="25.11",
        traits=(Trait.UNLIKE_NODES,),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: _needs_the_heavier_node(case) and not case.asks("ntasks-per-gpu"),
        example=Example(
            _UNLIKE, "srun -I -n1 --gpus=2 echo runs || echo waits", right="runs", wrong="waits"
        ),
    ),
    Defect(
        id="gpus-with-cpus-refused-on-unlike-nodes",
        description="Where nodes have different numbers of GPUs, a job of --gpus whose CPUs follow "
        "from its GPUs does not run, though it fits.",
        proof="srun(1): --gpus is a total, with at least one GPU on each node.",
        first="22.05",
        traits=(Trait.UNLIKE_NODES,),
        workaround="Jobs can give --ntasks and --gpus-per-task instead.",
        symptom=lambda case: (
            _needs_the_heavier_node(case)
            and (
                case.asks("cpus-per-gpu")
                or case.asks("ntasks-per-gpu", "cpus-per-task")
                or case.asks("ntasks-per-gpu", "nodes=2")
            )
        ),
        example=Example(
            _UNLIKE,
            "srun -I -N2 --gpus=4 --ntasks-per-gpu=1 -c2 true && echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="several-types-short-of-gpus",
        description="A job whose --gpus names two types gets too few of one, if they lie on "
        "several sockets.",
        proof="The changelog of 24.05.0 has the fix.",
        first="21.08",
        last="23.11",
        fixed_in="24.05.0",
        traits=(Trait.SEVERAL_TYPES, Trait.CORES),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            len(case.job.request.per_job) > 1
            and (case.is_step_refused or case.lacks(About.GPUS, About.TYPES))
        ),
        example=Example(
            TWO_TYPES,
            "srun -I --gpus=a:2,b:1 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="gpus-per-task-total-short",
        description="A job of --gpus, --gpus-per-task and --cpus-per-task without --ntasks is "
        "refused, or starts with too few GPUs and CPUs.",
        proof="srun(1): --gpus with --gpus-per-task stands in for a count of tasks.",
        first="21.08",
        last="24.11",
        traits=(Trait.GPUS,),
        workaround="Jobs can give --ntasks too.",
        symptom=lambda case: (
            case.asks("gpus", "gpus-per-task", "cpus-per-task")
            and not case.asks("ntasks")
            and (case.breaks(Rule.REFUSED) or case.lacks(About.GPUS, About.CPUS))
        ),
        example=Example(
            site("gpu:2", nodes=2),
            """
            salloc -I --no-shell --gpus=4 --gpus-per-task=1 -c4
            scontrol -d show job | grep -c JOB_GRES=gpu:4
            """,
            right="1",
            wrong="0",
        ),
    ),
)
