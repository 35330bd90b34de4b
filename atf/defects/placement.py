"""Defects in which nodes a job gets, or that it gets none."""

from __future__ import annotations

from atf.cluster.shape import NodeShape, Shape
from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, bound, site
from atf.rules.history import WAITS
from atf.rules.violation import About, Rule
from atf.slurm.answers import NO_SUCH_NODE

GRANTED = "&& echo granted || echo refused"
_BY_CORE = {"SelectTypeParameters": "CR_Core"}


def _stops_at_a_used_node(case: Case) -> bool:
    is_on_one = case.asks("gpus") and (case.asks("nodes=1") or case.asks("ntasks=1"))
    is_short = case.is_step_refused and len(case.given.gpus) < case.job.request.number("gpus")
    if is_short and not case.asks("nodes"):
        return len(case.violation.holds) == 1
    return is_on_one and (case.is_job_refused or (case.is_job and case.lacks(About.GPUS)))


def _is_spread_too_far(case: Case) -> bool:
    nodes = len(case.job.record.nodes) if case.job.record else 0
    is_beyond = 0 < (case.job.request.number("nodes") or case.job.request.number("ntasks")) < nodes
    is_refused = case.is_job_refused and any(
        hold.node.record.number("Weight", 1) > 1 for hold in case.violation.holds
    )
    return case.asks("spread-job") and (is_refused or (case.breaks(Rule.GRANT) and is_beyond))


def is_least_loaded(case: Case) -> bool:
    return case.node.has_setting("SelectTypeParameters", "CR_LLN")


DEFECTS = (
    Defect(
        id="one-node-job-stops-at-used-node",
        description="A job of one node that asks with --gpus is tried on a node that has too few "
        "free, and no other. It waits beside idle nodes, or starts short of untyped GPUs.",
        proof="srun(1): --gpus is the number of GPUs that the job requires. The same job by --gres "
        "starts on an idle node, as this one does on 25.11.",
        first="26.05",
        traits=(Trait.SEVERAL_GPUS, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres instead.",
        symptom=_stops_at_a_used_node,
        example=Example(
            site("gpu:a:2", nodes=4),
            f"""
            salloc --no-shell -I -N2 --gres=gpu:1
            salloc --no-shell -I2 -N1 --gpus=2 {GRANTED}
            """,
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="plane-refuses-gpus-per-task",
        description="A job of --gpus-per-task on several nodes is refused with "
        "--distribution=plane.",
        proof="srun(1): --distribution says where the tasks go, and excludes no option for GPUs.",
        first="24.05",
        traits=(Trait.SEVERAL_GPUS, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres, and bind with --gpu-bind=per_task.",
        symptom=lambda case: case.is_job_refused and case.asks("distribution=plane=2"),
        example=Example(
            site("gpu:4", nodes=2, sockets=2),
            f"salloc --no-shell -I -N2 -n8 --gpus-per-task=1 -m plane=2 {GRANTED}",
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="least-loaded-refuses-gpus",
        description="Under CR_LLN, a job of --gpus with several tasks on each node is refused on "
        "an idle cluster.",
        proof="slurm.conf(5): CR_LLN only says which nodes are taken first.",
        first="24.05",
        traits=None,
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: case.is_job_refused and case.asks("gpus") and is_least_loaded(case),
        example=Example(
            site("gpu:4", nodes=2, sockets=2, SelectTypeParameters="CR_Core,CR_LLN"),
            f"salloc --no-shell -I -N2 --ntasks-per-node=2 --gpus=4 {GRANTED}",
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="one-node-job-takes-first-node",
        description="A job of one node gets the first that has room, whatever CR_LLN or "
        "pack_serial_at_end say.",
        proof="slurm.conf(5): CR_LLN takes the nodes with most idle CPUs, and pack_serial_at_end "
        "the last ones.",
        first="26.05.3",
        last="26.05.3",
        traits=None,
        workaround="None is known.",
        symptom=lambda case: (
            case.breaks(Rule.CHOICE) and is_least_loaded(case) and case.asks("nodes=1")
        ),
        example=Example(
            site("gpu:2", nodes=2, SelectTypeParameters="CR_Core,CR_LLN"),
            """
            salloc --no-shell -I -w n1 -c4
            srun -I -N1 -n1 printenv SLURMD_NODENAME
            """,
            right="n2",
            wrong="n1",
        ),
    ),
    Defect(
        id="uneven-gpus-per-task-waits",
        description="Where cores have several threads, a job of --gpus-per-task waits although it "
        "fits, if one of its nodes has a single GPU free.",
        proof="srun(1): --ntasks need not lie evenly. With one thread a core, the job starts.",
        first="21.08",
        traits=(Trait.THREADS, Trait.SEVERAL_NODES),
        workaround="None is known.",
        symptom=lambda case: (
            case.is_job_refused
            and case.asks("gpus-per-task", "ntasks")
            and case.node.threads > 1
            and len(case.violation.holds) > 1
        ),
        example=Example(
            site("gpu:3", nodes=2, cpus=16, sockets=2, threads=2),
            f"""
            salloc --no-shell -I -w n1 --gres=gpu:2
            salloc --no-shell -I2 -N2 -n3 --gpus-per-task=1 {GRANTED}
            """,
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="spread-job-of-gpus-per-task",
        description="With --gpus-per-task, --spread-job does not spread a job. From 24.05 on, "
        "slurmctld crashes.",
        proof="srun(1): --spread-job takes as many nodes as it can.",
        first="21.08",
        last="24.11",
        traits=(Trait.GPUS, Trait.SEVERAL_NODES),
        workaround="A submit filter can refuse the two options together.",
        example=Example(
            site("gpu:4", nodes=4, MessageTimeout="2"),
            """
            nodes=$(srun -I -n4 --gpus-per-task=1 --spread-job printenv SLURMD_NODENAME | sort -u)
            [ "$(echo $nodes)" = "n1 n2 n3 n4" ] && echo spread || echo not spread
            """,
            right="spread",
            wrong="not spread",
        ),
    ),
    Defect(
        id="spread-job-exceeds-nodes",
        description="Where nodes differ in Weight, a job of --spread-job is refused, or gets more "
        "nodes than its --nodes, and GPUs on each.",
        proof="srun(1): a single number in --nodes is also the most.",
        first="25.05",
        traits=(Trait.GPUS, Trait.SEVERAL_NODES),
        workaround="With --nodes, leave out --spread-job.",
        symptom=_is_spread_too_far,
        example=Example(
            Shape([NodeShape(1, "gpu:1", settings={"Weight": each}) for each in "123"], _BY_CORE),
            """
            salloc --no-shell -I -N2 --ntasks-per-node=1 --gres=gpu:1 --spread-job
            [ "$(squeue -h -o %D)" = 2 ] && echo two || echo not two
            """,
            right="two",
            wrong="not two",
        ),
    ),
    Defect(
        id="spread-job-waits-for-cpus-per-gpu",
        description="A job of --spread-job, --gpus and --cpus-per-gpu waits beside idle nodes "
        "that hold it, if another node has no GPU free.",
        proof="srun(1): --spread-job only says where a job goes. Without it, the job starts.",
        first="24.05",
        traits=(Trait.SEVERAL_GPUS, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --cpus-per-task instead.",
        symptom=lambda case: (
            case.is_job_refused and case.asks("spread-job", "gpus", "cpus-per-gpu")
        ),
        example=Example(
            site("gpu:2", nodes=3, sockets=2),
            f"""
            salloc --no-shell -I -w n1 --gres=gpu:2
            salloc --no-shell -I2 -N2 -n4 --gpus=3 --cpus-per-gpu=2 --spread-job {GRANTED}
            """,
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="test-only-refuses-partial-nodelist",
        description="--test-only turns down a job whose --nodelist names only some of its nodes, "
        "though the job itself starts.",
        proof="srun(1): a job gets further nodes beside those of --nodelist, and --test-only tells "
        "when it would start.",
        first="22.05",
        traits=None,
        workaround="Ask without --nodelist.",
        symptom=lambda case: (
            case.is_job_refused
            and case.asks("nodelist")
            and case.violation.answer == NO_SUCH_NODE
            and len(case.violation.holds) > 1
        ),
        example=Example(
            site("gpu:1", nodes=2),
            f"srun --test-only -N2 -w n1 --gres=gpu:1 true {GRANTED}",
            right="granted",
            wrong="refused",
        ),
    ),
    Defect(
        id="held-ntasks-per-gpu-never-starts",
        description="A job of --ntasks and --ntasks-per-gpu that was held loses tasks from its "
        "request when it is released, and never starts.",
        proof="srun(1): --ntasks-per-gpu derives the GPUs from --ntasks. Unheld, the job starts.",
        first="24.05",
        last="24.11",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Jobs can ask with --gpus and --ntasks-per-gpu instead.",
        example=Example(
            site("gpu:4"),
            """
            sbatch -H -o /dev/null -N1 -n4 --ntasks-per-gpu=2 --wrap "sleep 9"
            scontrol release 1 && sleep 3
            squeue -h -o %T
            """,
            right="RUNNING",
            wrong="PENDING",
        ),
    ),
    Defect(
        id="held-ntasks-per-gpu-loses-tasks",
        description="A job of --ntasks and --ntasks-per-gpu that was held starts with a task for "
        "each GPU only.",
        proof="srun(1): --ntasks is the number of tasks. Unheld, the job has them all.",
        first="23.02",
        last="23.11",
        traits=(Trait.SEVERAL_GPUS,),
        workaround="Steps can give --ntasks again.",
        symptom=lambda case: case.lacks(About.TASKS) and case.asks("hold", "ntasks-per-gpu"),
        example=Example(
            site("gpu:4"),
            """
            sbatch -H -o told -N1 -n4 --ntasks-per-gpu=2 --wrap "printenv SLURM_NTASKS"
            scontrol release 1 && sleep 4
            grep -sqx 2 told && echo two || echo not two
            """,
            right="not two",
            wrong="two",
        ),
    ),
    Defect(
        id="mem-per-gpu-exceeds-node",
        description="A job of --gpus and --mem-per-gpu on several nodes takes more GPUs of a node "
        "than its free memory allows, so that the node's memory is given twice.",
        proof="slurmctld itself logs that the node's memory is overallocated.",
        first="21.08",
        traits=None,
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.breaks(Rule.OVER_CAPACITY, About.MEMORY) and case.asks("gpus", "mem-per-gpu")
        ),
        example=Example(
            site("gpu:4", nodes=2, sockets=2, SelectTypeParameters="CR_Core_Memory"),
            """
            salloc --no-shell -I -w n1 --mem=4500
            salloc --no-shell -I -N2 --gpus=4 --mem-per-gpu=1500
            scontrol -d show job 2 | grep -q "Nodes=n1 .*Mem=4500" && echo beyond || echo within
            """,
            right="within",
            wrong="beyond",
        ),
    ),
    Defect(
        id="shrinking-to-named-nodes-ignored",
        description="A job that is shrunk to just the nodes of its --nodelist keeps the others and "
        "their GPUs, and scontrol reports success.",
        proof="scontrol(1): NodeList shrinks a running job to that subset of its nodes.",
        first="23.02",
        traits=(Trait.SEVERAL_NODES,),
        workaround="Shrink it with NumNodes instead.",
        example=Example(
            site("gpu:1", nodes=2),
            """
            salloc --no-shell -I -N2 -w n1 --gres=gpu:1
            scontrol update JobId=1 NodeList=n1
            squeue -h -o %N
            """,
            right="n1",
            wrong="n[1-2]",
        ),
    ),
    Defect(
        id="shrinking-strands-gpus-of-step",
        description="A job gives up a node from its middle while a step runs on the others. When "
        "the step ends, its GPU on the last node stays taken.",
        proof="srun(1): a step's GPUs are free for the job's next step once it has ended.",
        first="21.08",
        traits=(Trait.SEVERAL_NODES,),
        workaround="Shrink a job between its steps, or from its end.",
        words=(WAITS, "Insufficient GRES available in allocation"),
        example=Example(
            site("gpu:1", nodes=3),
            """
            salloc --no-shell -I -N3 --gres=gpu:1
            srun --jobid=1 -N2 -n2 -w n1,n3 sh -c 'touch on; while [ -e on ]; do sleep 1; done' &
            until [ -e on ]; do sleep 1; done
            scontrol update JobId=1 NodeList=n1,n3
            while [ -e on ] || squeue -hs | grep -q .; do rm -f on; sleep 1; done
            srun --jobid=1 -I -N1 -n1 -w n3 --gres=gpu:1 echo runs || echo taken
            """,
            right="runs",
            wrong="taken",
        ),
    ),
    Defect(
        id="least-loaded-misplaces-cpus-per-gpu",
        description="Under CR_LLN or with --spread-job, a job of --gpus and --cpus-per-gpu has its "
        "CPUs on other nodes than the GPUs that they are for.",
        proof="srun(1): --cpus-per-gpu gives that many CPUs for each allocated GPU.",
        first="24.05",
        traits=None,
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.lacks(About.CPUS)
            and case.asks("gpus", "cpus-per-gpu")
            and (is_least_loaded(case) or case.asks("spread-job"))
        ),
        example=Example(
            site("gpu:3", nodes=4, sockets=2, SelectTypeParameters="CR_CPU,CR_LLN"),
            """
            salloc --no-shell -I -N3 -n3 --gres=gpu:1
            salloc -Q -I -N3 --gpus=5 --cpus-per-gpu=2 printenv SLURM_JOB_CPUS_PER_NODE |
                grep -q '2(x2)' && echo elsewhere || echo beside
            """,
            right="beside",
            wrong="elsewhere",
        ),
    ),
    Defect(
        id="enforce-binding-core-of-other-node",
        description="With enforce-binding, a job whose --gpus need two sockets of one node gets a "
        "core on both sockets of the next node too, where it has a single GPU.",
        proof="srun(1): with enforce-binding, a job has only CPUs beside its GPUs.",
        first="25.11",
        traits=(Trait.CORES, Trait.SEVERAL_NODES),
        workaround="Jobs can ask with --gres instead.",
        symptom=lambda case: (
            case.breaks(Rule.BINDING, About.SOCKETS)
            and case.violation.is_excess
            and case.asks("gpus", "gres-flags=enforce-binding")
            and case.request.number("nodes") > 1
        ),
        example=Example(
            bound(2, nodes=2),
            """
            salloc --no-shell -I -N2 -n2 --gpus=5 --gres-flags=enforce-binding
            scontrol -d show job | grep -q "CPU_IDs=[0-3].*,[4-7].*GRES=gpu:1" && echo apart ||
                echo beside
            """,
            right="beside",
            wrong="apart",
        ),
    ),
    Defect(
        id="enforce-binding-strays-on-used-node",
        description="With enforce-binding, a job of shares whose GPU has too few free cores beside "
        "it does not wait, but takes cores of the other socket.",
        proof="srun(1): with enforce-binding, a job has only CPUs beside its GPUs.",
        first="24.11",
        traits=(Trait.CORES, Trait.SHARED),
        workaround="None is known.",
        symptom=lambda case: (
            case.breaks(Rule.BINDING, About.SOCKETS)
            and case.violation.is_excess
            and bool(case.given.shares)
        ),
        example=Example(
            site(
                "gpu:a:2,shard:8",
                "Name=gpu Type=a File={dev}/gpu0 Cores=0-3",
                "Name=gpu Type=a File={dev}/gpu1 Cores=4-7",
                "Name=shard Count=8",
                sockets=2,
                SelectTypeParameters="CR_Core,CR_CORE_DEFAULT_DIST_BLOCK",
            ),
            """
            salloc --no-shell -I -c2 --gres=shard:3
            salloc --no-shell -I -c3 --gres=shard:1 --gres-flags=enforce-binding
            salloc --no-shell -I -n2 --gres=shard:3 --gres-flags=enforce-binding
            scontrol -d show job 3 | grep -q "CPU_IDs=[0-3].*,[4-7]" && echo apart || echo not apart
            """,
            right="not apart",
            wrong="apart",
            needs="shards",
        ),
    ),
)
