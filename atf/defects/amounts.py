"""Defects in the CPUs and memory that go with a job's GPUs."""

from __future__ import annotations

from dataclasses import replace

from atf.cluster.limits import amount
from atf.cluster.shape import Shape
from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, bound, site
from atf.rules.violation import About, Rule
from atf.slurm.answers import NO_SUCH_NODE

_EACH_GPU = "srun(1): --cpus-per-gpu gives that many CPUs for each allocated GPU."
_RAISES_CPUS = (
    "srun(1): a --mem-per-cpu beyond MaxMemPerCPU is met with more CPUs. slurm.conf(5) lets that "
    "fail at a limit on CPUs, but this job reaches none."
)
_BY_TASK = "Jobs can ask with --cpus-per-task instead."
_CPUS_OF_JOB = "printenv SLURM_JOB_CPUS_PER_NODE"
_RESTRICTED = replace(
    bound(1), nodes=[replace(bound(1).nodes[0], settings={"RestrictedCoresPerGPU": "2"})]
)


def _limited(nodes: int = 1) -> Shape:
    return site(
        "gpu:2",
        nodes=nodes,
        SelectTypeParameters="CR_Core_Memory",
        MaxMemPerCPU="1000",
        DefMemPerCPU="500",
        EnforcePartLimits="ALL",
    )


def _exceeds_the_limit(case: Case, option: str) -> bool:
    return case.job.request.number(option) > amount(case.node, "MaxMemPerCPU") > 0


def _is_short_of_cpus(case: Case) -> bool:
    """A job's step is refused for lack of the CPUs that the job was due."""
    is_short = (case.is_job and case.lacks(About.CPUS)) or case.is_step_refused
    return is_short and case.job.request.has("cpus-per-gpu")


def _counts_whole_cores(case: Case) -> bool:
    uses_one_thread = case.asks("threads-per-core=1") or case.asks("hint=nomultithread")
    return case.breaks(Rule.REFUSED) and uses_one_thread and case.node.threads > 1


DEFECTS = (
    Defect(
        id="core-spec-keeps-to-one-socket",
        description="A job of --core-spec that asks for one GPU is given all of the node's, but "
        "only the cores of one socket. No other job can have the rest.",
        proof="srun(1): with --core-spec, a job can use all cores but the specialized ones.",
        first="21.08",
        traits=None,
        workaround="Jobs can ask for all of the node's GPUs.",
        example=Example(
            bound(1, AllowSpecResourcesUsage="YES"),
            "srun -I --core-spec=1 --gres=gpu:1 scontrol -d show job | grep -o 'CPU_IDs=[^ ]*'",
            right="CPU_IDs=0-6",
            wrong="CPU_IDs=0-3",
        ),
    ),
    Defect(
        id="memory-limit-drops-gpus-per-task",
        description="A job of --gpus-per-task whose --mem-per-cpu exceeds MaxMemPerCPU runs with "
        "no GPU.",
        proof=f"{_RAISES_CPUS} The changelog of 25.05.2 has the fix.",
        first="24.05",
        last="24.11",
        fixed_in="25.05.2",
        traits=(Trait.MAX_MEM_PER_CPU,),
        workaround="Jobs can ask for more CPUs themselves, or for their GPUs with --gres.",
        symptom=lambda case: (
            _exceeds_the_limit(case, "mem-per-cpu")
            and bool(case.job.request.per_task)
            and (case.is_step_refused or case.lacks(About.GPUS) or case.breaks(Rule.RECORD))
        ),
        example=Example(
            _limited(),
            """
            salloc --no-shell -n1 -c1 --gpus-per-task=1 --mem-per-cpu=2000
            scontrol -d show job | grep -c "GRES=gpu:1(IDX"
            """,
            right="1",
            wrong="0",
        ),
    ),
    Defect(
        id="memory-limit-cuts-cpus-per-gpu-job",
        description="A job of --cpus-per-gpu whose --mem-per-cpu exceeds MaxMemPerCPU gets less "
        "memory than it asked for, and no more CPUs.",
        proof=_RAISES_CPUS,
        first="21.08",
        traits=(Trait.MAX_MEM_PER_CPU,),
        workaround=_BY_TASK,
        symptom=lambda case: (
            _exceeds_the_limit(case, "mem-per-cpu")
            and (
                _is_short_of_cpus(case) or (case.asks("cpus-per-gpu") and case.lacks(About.MEMORY))
            )
        ),
        example=Example(
            _limited(),
            """
            salloc --no-shell -n1 --gpus=2 --cpus-per-gpu=1 --mem-per-cpu=2000
            scontrol -d show job | grep -o " Mem=[0-9]*"
            """,
            right=" Mem=4000",
            wrong=" Mem=2000",
        ),
    ),
    Defect(
        id="memory-limit-refuses-cpus-per-gpu",
        description="A job of --cpus-per-gpu and --ntasks-per-gpu or --gpus-per-task, whose "
        "--mem-per-cpu exceeds MaxMemPerCPU, is refused, though it fits.",
        proof=_RAISES_CPUS,
        first="21.08",
        traits=(Trait.MAX_MEM_PER_CPU,),
        workaround="Jobs can ask for more CPUs themselves.",
        symptom=lambda case: (
            case.is_job_refused
            and case.asks("cpus-per-gpu")
            and case.request.has("ntasks-per-gpu", "gpus-per-task")
            and _exceeds_the_limit(case, "mem-per-cpu")
        ),
        example=Example(
            _limited(nodes=2),
            """
            srun -I --gpus=4 --ntasks-per-gpu=1 --cpus-per-gpu=1 --mem-per-cpu=2000 true &&
              echo runs || echo refused
            """,
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="memory-limit-drops-tasks",
        description="A job of --ntasks-per-gpu and --cpus-per-task whose --mem exceeds "
        "MaxMemPerCPU starts too few tasks, and leaves GPUs without one.",
        proof="srun(1): --ntasks-per-gpu starts that many tasks for each GPU.",
        first="24.11",
        traits=(Trait.MAX_MEM_PER_CPU,),
        workaround="Jobs can give --ntasks-per-node and --gpus-per-node instead.",
        symptom=lambda case: (
            case.lacks(About.TASKS, About.CPUS)
            and case.asks("ntasks-per-gpu", "cpus-per-task")
            and _exceeds_the_limit(case, "mem")
        ),
        example=Example(
            _limited(nodes=2),
            "srun -I -N2 --gres=gpu:2 --ntasks-per-gpu=2 -c2 --mem=3000 echo task | wc -l",
            right="8",
            wrong="4",
        ),
    ),
    Defect(
        id="cpus-per-gpu-short-on-a-node",
        description="With --cpus-per-gpu, a job of several nodes or GPU types has too few CPUs "
        "beside some of its GPUs.",
        proof=f"{_EACH_GPU} The changelog of 23.11.0 has a part of the fix.",
        first="21.08",
        last="24.05",
        traits=(Trait.SEVERAL_NODES,),
        workaround=_BY_TASK,
        symptom=lambda case: (
            _is_short_of_cpus(case) and not (case.asks("nodes=1") and len(case.node.gpu_types) < 2)
        ),
        example=Example(
            site("gpu:2", nodes=2),
            f"salloc -Q -N2 --ntasks-per-node=2 --gpus=3 --cpus-per-gpu=3 {_CPUS_OF_JOB} | cut -c1",
            right="6",
            wrong="5",
        ),
    ),
    Defect(
        id="step-cpus-per-gpu-ignored",
        description="A step's --cpus-per-gpu has no effect on its CPUs.",
        proof="The changelog of 23.11.0 has the fix.",
        first="21.08",
        last="23.02",
        fixed_in="23.11.0",
        traits=(Trait.GPUS,),
        workaround="Steps can ask with --cpus-per-task instead.",
        symptom=lambda case: (
            not case.is_job
            and case.request.has("cpus-per-gpu")
            and (case.breaks(Rule.GRANT, About.CPUS) or case.is_step_refused)
        ),
        example=Example(
            site("gpu:2"),
            "salloc -Q -n8 --gpus=2 srun -n1 --gpus=1 --cpus-per-gpu=2 printenv SLURM_CPUS_ON_NODE",
            right="2",
            wrong="8",
        ),
    ),
    Defect(
        id="one-thread-refuses-cpus-per-gpu",
        description="A job of --cpus-per-gpu that uses one thread of each core waits for ever, or "
        "cannot start its step.",
        proof=_EACH_GPU,
        first="22.05",
        traits=(Trait.THREADS,),
        workaround=_BY_TASK,
        symptom=lambda case: (
            (_counts_whole_cores(case) or "sync loop not progressing" in case.violation.answer)
            and case.asks("cpus-per-gpu")
        ),
        example=Example(
            site("gpu:4", nodes=2, cpus=16, sockets=2, threads=2),
            """
            srun -I -N2 --gpus=4 --ntasks-per-gpu=1 --cpus-per-gpu=3 --hint=nomultithread true &&
              echo runs || echo refused
            """,
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="one-thread-refuses-gpus-per-task",
        description="Where GPUs have Cores=, a job of --gpus-per-task that uses one thread of each "
        "core waits for ever.",
        proof="srun(1): --threads-per-core only limits the threads that tasks use.",
        first="24.11",
        last="25.05",
        traits=(Trait.THREADS, Trait.CORES),
        workaround="Such jobs can ask with --gres instead.",
        symptom=lambda case: _counts_whole_cores(case) and bool(case.request.per_task),
        example=Example(
            bound(2, threads=2),
            "srun -I -N1 -n4 --gpus-per-task=1 --threads-per-core=1 echo runs || echo refused",
            right="runs",
            wrong="refused",
        ),
    ),
    Defect(
        id="counted-gres-moves-cpus",
        description="A job that asks for a GRES of Flags=CountOnly has its tasks spread over "
        "sockets, whatever its --distribution.",
        proof="The changelog of 26.05.0 has the fix.",
        first="21.08",
        last="25.11",
        fixed_in="26.05.0",
        traits=(Trait.OTHER_GRES,),
        workaround="Such jobs can ask for whole sockets.",
        example="test_counted_gres_leaves_the_cpus_where_they_were",
    ),
    Defect(
        id="gpu-job-takes-extra-socket",
        description="Under CR_Socket, a GPU job whose tasks are packed on one socket is given "
        "another too.",
        proof="The changelogs of 22.05.9 and 23.02.5 have the fix.",
        first="21.08",
        last="22.05.8",
        fixed_in="23.02.5",
        traits=(Trait.CR_SOCKET,),
        workaround="Giving the GPUs Cores= avoids it.",
        symptom=lambda case: (
            case.has_too_many(About.CPUS)
            and case.node.is_given_by_socket
            and case.asks("distribution=block:block")
        ),
        example=Example(
            site("gpu:2", sockets=2, SelectTypeParameters="CR_Socket"),
            f"salloc -Q -N1 -n2 --gpus-per-task=1 --cpus-per-gpu=1 -m block:block {_CPUS_OF_JOB}",
            right="4",
            wrong="8",
        ),
    ),
    Defect(
        id="system-cores-kept-for-gpus",
        description="RestrictedCoresPerGPU picks cores of CpuSpecList too, which no job can have.",
        proof="The changelog of 24.11.4 has the fix.",
        first="24.05",
        last="24.05",
        fixed_in="24.11.4",
        traits=(Trait.RESTRICTED_CORES,),
        workaround="The system can be given the last cores of each socket.",
        example="test_cores_of_the_system_are_not_kept_for_gpus",
    ),
    Defect(
        id="restricted-cores-refuse-exclusive-job",
        description="With RestrictedCoresPerGPU, an exclusive job that asks for some of a node's "
        "GPUs is refused if its tasks need the cores of the others.",
        proof="srun(1): an exclusive job has all CPUs and GRES of its node. With fewer tasks, the "
        "same job is given all of those cores.",
        first="24.05",
        traits=(Trait.RESTRICTED_CORES, Trait.SEVERAL_GPUS),
        workaround="Exclusive jobs can ask for all of the node's GPUs.",
        words=(NO_SUCH_NODE,),
        example=Example(
            _RESTRICTED,
            "salloc -Q -I --exclusive --gres=gpu:1 -n8 echo runs || echo refused",
            right="runs",
            wrong="refused",
            needs="RestrictedCoresPerGPU",
        ),
    ),
    Defect(
        id="cpus-per-gpu-variable-clashes",
        description="With SLURM_CPUS_PER_GPU in the environment, srun refuses --cpus-per-task.",
        proof="The changelog of 23.11.0 has the fix.",
        first="21.08",
        last="23.02",
        fixed_in="23.11.0",
        traits=(Trait.GPUS,),
        workaround="Unset the variable for such steps.",
        example="test_cpus_per_task_overrides_cpus_per_gpu_in_the_environment",
    ),
    Defect(
        id="cpus-per-gpu-counts-one-type",
        description="A job of two types of GPU on each of several nodes gets --cpus-per-gpu for "
        "only one of them, and cannot start its step.",
        proof=_EACH_GPU,
        first="23.11",
        traits=(Trait.SEVERAL_TYPES, Trait.SEVERAL_NODES),
        workaround=_BY_TASK,
        symptom=lambda case: _is_short_of_cpus(case) and len(case.job.request.per_node) > 1,
        example=Example(
            site("gpu:a:2,gpu:b:2", nodes=2),
            f"""
            salloc -Q -I -n4 --gpus-per-node=a:1,b:1 --cpus-per-gpu=3 {_CPUS_OF_JOB} |
                grep -q ^3 && echo three || echo more
            """,
            right="more",
            wrong="three",
        ),
    ),
)
