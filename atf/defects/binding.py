"""Defects in which CPUs and GPUs go together."""

from __future__ import annotations

from atf.cluster.fit import enforces_binding, gpus_in_all
from atf.defects.case import Case
from atf.defects.record import TWO_TYPES, Defect, Example, Trait, bound, site
from atf.rules.violation import About, Rule
from atf.slurm.gres import total

_ONLY_NARROWS = "srun(1): enforce-binding only narrows a job's CPUs to those beside its GPUs."
_ENFORCED = "--gres-flags=enforce-binding"
_RUNS = "echo runs || echo refused"


def _is_enforced(case: Case) -> bool:
    return enforces_binding(case.job.request, case.node)


def _has_cpus_elsewhere(case: Case) -> bool:
    return case.breaks(Rule.BINDING, About.SOCKETS) and case.violation.is_excess


def _has_its_gpus_sockets(case: Case) -> bool:
    """Under ENFORCE_BINDING_GRES: every CPU beside its GPUs, and no other."""
    if not (case.has_too_many(About.CPUS) and case.is_job and _is_enforced(case)):
        return False
    near = {core for gpu in case.given.devices for core in case.node.gpus[gpu].cores}
    has = {cpu // case.node.threads for cpu in case.given.cpus}
    return has == near and not case.asks("ntasks")


def _spans_sockets(case: Case) -> bool:
    """Whether it may have more GPUs on a node than one socket has."""
    gpus = gpus_in_all(case.job.request, nodes=1) or 0
    return gpus > len(case.node.gpus) // case.node.sockets


def _refuses_tasks_of_two_sockets(case: Case) -> bool:
    """It may also show as the same job, asked for per node, being granted after all."""
    is_refused = case.breaks(Rule.REFUSED) and total(case.job.request.per_task, "gpu") > 1
    is_granted = case.breaks(Rule.UNLIKE) and case.asks("cpus-per-gpu") and bool(case.given.gpus)
    return _is_enforced(case) and (is_refused or is_granted)


DEFECTS = (
    Defect(
        id="enforce-binding-wrong-socket",
        description="With enforce-binding, a job of several nodes or many CPUs gets some away "
        "from its GPUs' socket.",
        proof="srun(1): under enforce-binding a job has only CPUs of its GPUs. The changelog of "
        "25.11.0 has the fix.",
        first="22.05",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can give --gres, --ntasks-per-node and --cpus-per-task.",
        symptom=_has_cpus_elsewhere,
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
        description="With enforce-binding and no count of tasks, a job is given every CPU of its "
        "GPU's socket.",
        proof="srun(1): a job has one CPU for each task unless it asks for more, and "
        "enforce-binding only narrows which.",
        first="24.11",
        traits=(Trait.CORES,),
        workaround="Jobs can give --ntasks and --cpus-per-task.",
        symptom=lambda case: (
            _is_enforced(case) and case.has_too_many(About.CPUS) and not case.asks("ntasks")
        ),
        by_default=_has_its_gpus_sockets,
        example=Example(
            bound(1),
            "salloc -Q -N1 --gres=gpu:1 --gres-flags=enforce-binding "
            "printenv SLURM_JOB_CPUS_PER_NODE",
            right="1",
            wrong="4",
        ),
    ),
    Defect(
        id="enforce-binding-ignored",
        description="With enforce-binding, a job's tasks are still spread over all sockets.",
        proof="The changelog of 22.05.7 has the fix.",
        first="21.08",
        last="21.08",
        fixed_in="22.05.7",
        traits=(Trait.CORES,),
        workaround="Jobs can add --distribution=block:block.",
        symptom=_has_cpus_elsewhere,
        example=Example(
            bound(2),
            f"""
            salloc --no-shell -n4 --ntasks-per-gpu=2 {_ENFORCED}
            scontrol -d show job | grep -q "CPU_IDs=[0-9-]*," && echo two sockets || echo one
            """,
            right="one",
            wrong="two sockets",
        ),
    ),
    Defect(
        id="enforce-binding-short-of-gpus",
        description="With enforce-binding and --gpus-per-task, a job whose tasks need two sockets "
        "gets the GPUs of one.",
        proof="srun(1): --gpus-per-task is the number of GPUs that each task requires.",
        first="24.05",
        last="24.05",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Such jobs can ask with --gres instead.",
        symptom=lambda case: (
            _is_enforced(case)
            and bool(case.job.request.per_task)
            and (case.is_step_refused or case.lacks(About.GPUS, About.TYPES))
        ),
        example=Example(
            bound(2),
            f"srun -I -N1 -n2 -c4 --gpus-per-task=2 {_ENFORCED} {_RUNS}",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="enforce-binding-adds-cpus",
        description="With enforce-binding, a task of several GPUs gets its --cpus-per-task for "
        "each of them.",
        proof=_ONLY_NARROWS,
        first="23.02",
        last="23.02",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask with --cpus-per-gpu instead.",
        symptom=lambda case: (
            _is_enforced(case) and case.has_too_many(About.CPUS) and case.asks("cpus-per-task")
        ),
        example=Example(
            bound(2),
            f"salloc -Q -n1 -c2 --gpus=2 {_ENFORCED} printenv SLURM_JOB_CPUS_PER_NODE",
            right="2",
            wrong="4",
        ),
    ),
    Defect(
        id="enforce-binding-uneven-nodes",
        description="With enforce-binding and --cpus-per-gpu, a node that has fewer of a job's "
        "--gpus gives as many CPUs as the fullest, also from another socket.",
        proof=_ONLY_NARROWS,
        first="24.11",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: _has_cpus_elsewhere(case) and case.asks("gpus", "cpus-per-gpu"),
        example=Example(
            bound(2, nodes=2),
            f"salloc -Q --gpus=3 --cpus-per-gpu=3 {_ENFORCED} printenv SLURM_JOB_CPUS_PER_NODE |\n"
            "  grep -q x2 && echo alike || echo apart",
            right="apart",
            wrong="alike",
        ),
    ),
    Defect(
        id="enforce-binding-strands-step",
        description="With enforce-binding and one thread of each core, a job whose --gpus fall "
        "unevenly on its nodes is granted, and then cannot start its own tasks.",
        proof=_ONLY_NARROWS,
        first="22.05",
        traits=(Trait.THREADS, Trait.CORES, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.is_step_refused
            and _is_enforced(case)
            and case.asks("gpus", "cpus-per-task")
            and (case.asks("hint=nomultithread") or case.asks("threads-per-core=1"))
            and len(case.violation.holds) > 1
        ),
        example=Example(
            bound(2, nodes=2, threads=2),
            f"""
            srun -I -n4 -c4 --gpus=3 --hint=nomultithread {_ENFORCED} true 2>&1 |
              grep -q "Unable to create step" && echo stranded || echo not stranded
            """,
            right="not stranded",
            wrong="stranded",
        ),
    ),
    Defect(
        id="enforce-binding-misses-socket",
        description="With enforce-binding, a job whose GPUs lie on two sockets gets CPUs or GPUs "
        "of only one, or is refused.",
        proof="The changelogs of 23.11.6 and 24.11.1 have the fixes.",
        first="21.08",
        last="24.05",
        fixed_in="24.11.1",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask for more CPUs than one socket has.",
        symptom=lambda case: (
            (case.breaks(Rule.BINDING, About.SOCKETS) and not case.violation.is_excess)
            or (
                (case.breaks(Rule.REFUSED) or (case.is_job and case.lacks(About.GPUS)))
                and _is_enforced(case)
                and _spans_sockets(case)
            )
        ),
        example=Example(
            bound(2, threads=2),
            f"""
            for request in -c4 "-N1 -n2"; do
              salloc -Q $request --gpus=3 {_ENFORCED} \\
                sh -c 'scontrol -d show job $SLURM_JOB_ID | grep "^ *Nodes="'
            done | grep -Eqv "([89]|1[0-5]) Mem" && echo one || echo both
            """,
            right="both",
            wrong="one",
        ),
    ),
    Defect(
        id="enforce-binding-refuses-sockets",
        description="With enforce-binding, a job of --gpus is refused if it has fewer tasks than "
        "its --sockets-per-node.",
        proof="The changelog of 25.11.0 has the fix.",
        first="21.08",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.is_job_refused
            and _is_enforced(case)
            and case.asks("gpus", "ntasks=1", "sockets-per-node=2")
        ),
        example=Example(
            bound(2),
            f"""
            salloc -Q -I -n1 --gpus=4 --sockets-per-node=2 {_ENFORCED} \\
              echo runs || echo refused
            """,
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="enforce-binding-refuses-several-types",
        description="With enforce-binding, a job is refused if one of its GPU types needs more "
        "sockets than another.",
        proof=_ONLY_NARROWS,
        first="21.08",
        traits=(Trait.CORES, Trait.SEVERAL_TYPES),
        workaround="Such jobs can do without enforce-binding.",
        symptom=lambda case: (
            case.is_job_refused
            and _is_enforced(case)
            and len({item.count for item in case.request.per_node + case.request.per_job}) > 1
        ),
        example=Example(
            TWO_TYPES,
            f"srun -I -n2 -c2 --gres=gpu:a:1,gpu:b:2 {_ENFORCED} {_RUNS}",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="enforce-binding-refuses-gpus-per-task",
        description="With enforce-binding, a job whose --gpus-per-task need two sockets or two "
        "nodes is refused, or cannot start its step.",
        proof="The changelog of 25.11.0 has the fixes.",
        first="21.08",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS),
        workaround="Such jobs can ask with --gres instead.",
        symptom=_refuses_tasks_of_two_sockets,
        example=Example(
            bound(2),
            f"srun -I -n1 --gpus-per-task=3 {_ENFORCED} {_RUNS}",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="enforce-binding-misses-socket-of-next-node",
        description="With enforce-binding, a job of one node whose --gpus need two sockets gets "
        "cores on only one, if a node before its own is partly used.",
        proof="srun(1): with enforce-binding, a job has CPUs beside its GPUs. On an idle cluster, "
        "this one has.",
        first="26.05",
        traits=(Trait.CORES, Trait.SEVERAL_GPUS, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.breaks(Rule.BINDING, About.SOCKETS)
            and not case.violation.is_excess
            and case.asks("gpus", "nodes=1")
        ),
        example=Example(
            bound(1, nodes=2),
            f"""
            salloc --no-shell -I -n1 --gres=gpu:1
            salloc -Q -I -N1 -n1 --gpus=2 {_ENFORCED} printenv SLURM_JOB_CPUS_PER_NODE |
                grep -qx 1 && echo one core || echo not one core
            """,
            right="not one core",
            wrong="one core",
        ),
    ),
)
