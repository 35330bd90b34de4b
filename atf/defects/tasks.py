"""Defects in how tasks are counted and placed when they follow from GPUs."""

from __future__ import annotations

from atf.cluster.fit import rounded_up
from atf.cluster.limits import amount
from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, site
from atf.rules.violation import About, Rule
from atf.slurm.gres import total

_PER_GPU = "srun(1): --ntasks-per-gpu starts that many tasks for each GPU, and raises the CPUs."
_GIVE_NTASKS = "Jobs can give --ntasks-per-node and --gpus-per-node instead."
_BY_NODE = "printenv SLURMD_NODENAME | sort | uniq -c | awk '{ print $1 }' | paste -s -d + -"


def _lacks_cpus_for_its_tasks(case: Case) -> bool:
    is_short = case.breaks(Rule.REFUSED) or case.lacks(About.CPUS, About.TASKS, About.MEMORY)
    return case.asks("ntasks-per-gpu", "cpus-per-task") and is_short


def _is_laid_out_unevenly(case: Case) -> bool:
    is_uneven = (
        case.breaks(Rule.GRANT, About.TASKS)
        or case.lacks(About.CPUS, About.MEMORY)
        or case.breaks(Rule.BINDING, About.GPUS)
        or case.is_job_refused
    )
    return case.asks("ntasks-per-gpu") and not case.asks("nodes=1") and is_uneven


def _fills_its_cpus_with_tasks(case: Case) -> bool:
    is_exposed = case.asks("ntasks-per-gpu", "cpus-per-task") and not case.asks("ntasks")
    return is_exposed and case.has_too_many(About.TASKS)


def _counts_on_default(case: Case) -> bool:
    names_cpus = case.request.has("cpus-per-task", "cpus-per-gpu")
    return case.asks("ntasks-per-gpu") and not names_cpus and amount(case.node, "DefCpuPerGPU") > 0


def _has_a_cpu_for_each_task(case: Case) -> bool:
    if not (case.lacks(About.CPUS, About.MEMORY) and _counts_on_default(case)):
        return False
    tasks = case.request.number("ntasks-per-gpu") * len(case.given.gpus)
    by_cpu = case.request.number("mem-per-cpu") * len(case.given.cpus)
    follows = case.lacks(About.CPUS) or case.given.memory == by_cpu
    return follows and len(case.given.cpus) == rounded_up(tasks, case.node.threads)


def _has_a_node_without_a_task(case: Case) -> bool:
    gpus = total(case.job.request.per_job + case.job.request.per_task, "gpu")
    is_spread = len(case.violation.holds) > 1 or gpus > len(case.node.gpus)
    is_amiss = case.is_step_refused or case.has_too_many(About.TASKS)
    return case.asks("ntasks=1") and gpus > 1 and is_spread and is_amiss


DEFECTS = (
    Defect(
        id="ntasks-per-gpu-step-fatal",
        description="In a job of --ntasks-per-gpu and --cpus-per-task, srun dies of the variables "
        "that salloc has set.",
        proof="The changelog of 25.05.1 has the fix.",
        first="23.11",
        last="24.11",
        fixed_in="25.05.1",
        traits=(Trait.GPUS,),
        workaround="Scripts can unset SLURM_TRES_PER_TASK.",
        example=Example(
            site("gpu:2"),
            "salloc -Q --gres=gpu:2 --ntasks-per-gpu=2 -c2 srun true && echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
        symptom=lambda case: (
            case.is_step_refused
            and case.asks("ntasks-per-gpu", "cpus-per-task")
            and "SLURM_TRES_PER_TASK" in case.violation.answer
        ),
    ),
    Defect(
        id="ntasks-per-gpu-short-of-cpus",
        description="With --ntasks-per-gpu and --cpus-per-task, a job that fits is refused, or "
        "gets too few CPUs for its tasks.",
        proof=f"{_PER_GPU} The changelog of 25.05.1 has the fix.",
        first="21.08",
        last="24.11",
        fixed_in="25.05.1",
        traits=(Trait.GPUS,),
        workaround=_GIVE_NTASKS,
        symptom=_lacks_cpus_for_its_tasks,
        example=Example(
            site("gpu:2", nodes=2),
            """
            salloc -I --no-shell -N2 --gpus=4 --ntasks-per-gpu=1 -c4
            squeue -h -t R -o %C | grep -x 16 || echo not 16
            """,
            right="16",
            wrong="not 16",
        ),
    ),
    Defect(
        id="ntasks-per-gpu-uneven",
        description="On several nodes, --ntasks-per-gpu starts too few tasks, or puts them where "
        "the GPUs are not.",
        proof=f"{_PER_GPU} The changelog of 23.02.3 has a part of the fix.",
        first="21.08",
        last="23.02",
        traits=(Trait.SEVERAL_NODES,),
        workaround=_GIVE_NTASKS,
        symptom=_is_laid_out_unevenly,
        example=Example(
            site("gpu:2", nodes=2),
            f"""
            for request in "--gpus=4" "-N2 --gres=gpu:2"; do
              srun $request --ntasks-per-gpu=2 {_BY_NODE}
            done | grep -qv 4+4 && echo uneven || echo even
            """,
            right="even",
            wrong="uneven",
        ),
    ),
    Defect(
        id="ntasks-per-gpu-starts-too-many",
        description="With --ntasks-per-gpu and --cpus-per-task, a job that has spare CPUs, as an "
        "exclusive one has, fills them with more tasks.",
        proof=_PER_GPU,
        first="21.08",
        traits=(Trait.GPUS,),
        workaround=_GIVE_NTASKS,
        symptom=_fills_its_cpus_with_tasks,
        example=Example(
            site("gpu:2", nodes=2),
            """
            srun -N2 --exclusive --gpus=4 --ntasks-per-gpu=1 -c2 echo task |
              wc -l | grep -x 4 || echo not 4
            """,
            right="4",
            wrong="not 4",
        ),
    ),
    Defect(
        id="ntasks-per-gpu-ignores-default-cpus",
        description="A job of --ntasks-per-gpu gets a CPU for each task, in place of DefCpuPerGPU.",
        proof="slurm.conf(5): DefCpuPerGPU holds unless a job gives --cpus-per-task or "
        "--cpus-per-gpu.",
        first="22.05",
        traits=(Trait.DEF_CPU_PER_GPU,),
        workaround="Jobs can give --cpus-per-gpu.",
        symptom=lambda case: case.lacks(About.CPUS, About.MEMORY) and _counts_on_default(case),
        by_default=_has_a_cpu_for_each_task,
        example=Example(
            site("gpu:2", DefCpuPerGPU="2"),
            "salloc -Q -N1 --gpus=2 --ntasks-per-gpu=1 printenv SLURM_JOB_CPUS_PER_NODE",
            right="4",
            wrong="2",
        ),
    ),
    Defect(
        id="one-task-on-two-nodes",
        description="A job of one task whose GPUs no single node gives it starts on several, and "
        "then has too many tasks or none.",
        proof="srun(1): --ntasks is the number of tasks to run.",
        first="21.08",
        last="25.11",
        spared=("22.05", "23.02", "23.11"),
        traits=(Trait.SEVERAL_NODES,),
        workaround="Jobs of one task can give --nodes=1.",
        symptom=_has_a_node_without_a_task,
        example=Example(
            site("gpu:2", nodes=2),
            """
            salloc -Q -I -n1 --gpus=3 --cpus-per-gpu=3 printenv SLURM_JOB_NUM_NODES |
              grep 2 || echo one or none
            """,
            right="one or none",
            wrong="2",
        ),
    ),
)
