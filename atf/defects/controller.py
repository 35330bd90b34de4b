"""Defects in what the controller plans, records and reserves."""

from __future__ import annotations

from dataclasses import replace

from atf.defects.case import Case
from atf.defects.record import Defect, Example, Trait, site
from atf.rules.history import WAITS, Hold
from atf.rules.violation import About, Rule
from atf.slurm.answers import BUSY, INVALID_GRES

_REQUESTED = 'scontrol show job | grep -E -m1 "^ *(Req)?TRES=" | grep -o'


def _waits_for_the_other_use(case: Case) -> bool:
    uses = {bool(hold.request.shares) for hold in case.violation.holds}
    return case.breaks(Rule.PLAN) and len(uses) == 2


def _shared_a_cpu(job: Hold, other: Hold) -> bool:
    is_beside = other.node is job.node and other.start > job.start
    return is_beside and not set(job.allocation.cpus).isdisjoint(other.allocation.cpus)


def _preempts_in_vain(case: Case) -> bool:
    asked = case.request.per_node + case.request.per_job
    is_typed = any(item.name == "gpu" and item.type for item in asked)
    is_urgent = case.request.has("partition") and case.node.has_setting(
        "PreemptType", "preempt/partition_prio"
    )
    is_exposed = bool(case.request.shares) or (is_typed and len(case.node.gpu_types) > 1)
    return case.is_job_refused and is_urgent and is_exposed and bool(case.node.sharing)


DEFECTS = (
    Defect(
        id="resumed-job-loses-its-cpus",
        description="A job is resumed on a CPU that another has taken meanwhile. When that other "
        "job ends, the node counts the CPU as idle, and gives it out again.",
        proof="scontrol(1) lets a resumed job share its CPUs with the jobs that came meanwhile, "
        "and a node's CPUAlloc is the CPUs that its jobs have.",
        first="21.08",
        traits=None,
        workaround="Resume a job only when its CPUs are free.",
        symptom=lambda case: (
            case.breaks(Rule.MISCOUNTED, About.CPUS)
            and not case.violation.is_excess
            and any(_shared_a_cpu(case.hold, other) for other in case.history)
        ),
        example=Example(
            site("gpu:2", cpus=1),
            """
            salloc --no-shell -I --gres=gpu:1 && scontrol suspend 1
            salloc --no-shell -I --gres=gpu:1 && scontrol resume 1
            scancel 2; while squeue -h -j 2 | grep -q .; do sleep 1; done
            scontrol show node n1 | grep -o "CPUAlloc=[0-9]*"
            """,
            right="CPUAlloc=1",
            wrong="CPUAlloc=0",
        ),
    ),
    Defect(
        id="request-counts-node-memory",
        description="Under DefMemPerGPU, a waiting job's request counts all of a node's memory.",
        proof="The changelog of 25.05.0 has the fix.",
        first="21.08",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.DEF_MEM_PER_GPU,),
        workaround="Jobs can give --mem-per-gpu.",
        example=Example(
            site("gpu:2", SelectTypeParameters="CR_Core_Memory", DefMemPerGPU="1000"),
            f"""
            sbatch --hold --gpus=2 --wrap true
            {_REQUESTED} "mem=[^,]*"
            """,
            right="mem=2000M",
            wrong="mem=8G",
        ),
    ),
    Defect(
        id="request-lacks-cpus-per-gpu",
        description="A waiting job's request does not count the CPUs of --cpus-per-gpu.",
        proof="The changelog of 24.05.0 has the fix.",
        first="21.08",
        last="23.11",
        fixed_in="24.05.0",
        traits=(Trait.GPUS,),
        workaround="Jobs can ask with --cpus-per-task instead.",
        example=Example(
            site("gpu:2"),
            f"""
            sbatch --hold --gpus=2 --cpus-per-gpu=3 --wrap true
            {_REQUESTED} "cpu=[^,]*"
            """,
            right="cpu=6",
            wrong="cpu=1",
        ),
    ),
    Defect(
        id="task-sharing-not-recorded",
        description="A job's record does not show --gres-flags=allow-task-sharing.",
        proof="The changelog of 25.11.0 has the fix.",
        first="23.11",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.SHARED,),
        workaround="The flag works all the same.",
        example=Example(
            site("gpu:2"),
            "srun --gpus=1 --gres-flags=allow-task-sharing scontrol show job | grep -c TaskSharing",
            right="1",
            wrong="0",
            needs="--tres-bind",
        ),
    ),
    Defect(
        id="update-to-no-gpu-ignored",
        description="A waiting job whose GPUs were changed to 0 goes on waiting for one.",
        proof="The changelog of 23.02.0 brings the clearing of a job's GRES as a feature.",
        first="23.02",
        last="26.05.3",
        traits=(Trait.GPUS,),
        workaround="The job can be submitted again.",
        words=(WAITS,),
        example=Example(
            site("gpu:1"),
            """
            salloc --no-shell --gres=gpu:1
            job=$(sbatch --parsable --gres=gpu:1 --wrap "sleep 60")
            scontrol update JobId=$job Gres=gpu:0
            for second in 1 2 3 4 5 6; do sleep 1; squeue -h -j $job -t R | grep -q . && break; done
            squeue -h -j $job -o %T
            """,
            right="RUNNING",
            wrong="PENDING",
            needs="an update to no GRES",
        ),
    ),
    Defect(
        id="srun-keeps-old-gres",
        description="An srun whose job was changed to fewer GPUs while it waited cannot launch.",
        proof="The changelog of 23.02.0 has the fix.",
        first="21.08",
        last="22.05",
        fixed_in="23.02.0",
        traits=(Trait.GPUS,),
        workaround="The job can be submitted again.",
        words=(INVALID_GRES,),
        example="test_waiting_job_starts_with_what_it_was_changed_to",
    ),
    Defect(
        id="backfill-overlooks-sharing",
        description="Backfill expects a job to start at once though its GPU is taken, if one of "
        "the two asks for shares and the other for the whole GPU.",
        proof="The changelog of 25.05.0 has the fix.",
        first="24.11",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.SHARED,),
        workaround="Keeping shared and whole use on separate nodes avoids it.",
        symptom=_waits_for_the_other_use,
        example="test_waiting_job_is_expected_when_the_holder_ends",
    ),
    Defect(
        id="preemption-overlooks-sharing",
        description="For a job that asks for a GPU by its type, Slurm preempts the jobs that "
        "share a GPU of another type, and the job goes on waiting. On several nodes, a job of "
        "shares may preempt none of the jobs that hold the GPUs whole.",
        proof="preempt.html: the jobs that are preempted are those whose resources the job is "
        "given.",
        first="22.05",
        last="24.11",
        traits=(Trait.PREEMPTION, Trait.SHARED, Trait.SEVERAL_TYPES),
        workaround="Keeping shared and whole use on separate nodes avoids it.",
        symptom=_preempts_in_vain,
        example=Example(
            replace(
                site(
                    "gpu:a:1,gpu:b:1,shard:2",
                    PreemptType="preempt/partition_prio",
                    PreemptMode="CANCEL",
                ),
                partitions=(
                    "PartitionName=main Nodes=ALL Default=YES PriorityTier=1",
                    "PartitionName=urgent Nodes=ALL PriorityTier=2",
                ),
            ),
            """
            for gpu in a b; do salloc -Q --no-shell -J on-$gpu --gres=shard:1; done
            sbatch -p urgent --gres=gpu:b:1 --wrap true
            spared() { squeue -h -p main -t R -o %j; }
            for second in $(seq 20); do [ $(spared | wc -l) = 2 ] || break; sleep 1; done
            spared
            """,
            right="on-a",
            wrong="on-b",
            needs="shards",
        ),
    ),
    Defect(
        id="typed-gpu-reservation-ignored",
        description="A reservation of GPUs by their type keeps no job from them.",
        proof="The changelog of 25.05.0 has the fix.",
        first="23.11",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.TYPED,),
        workaround="Reserving whole nodes avoids it.",
        example="test_reserved_gpu_goes_to_the_reservation_alone",
    ),
    Defect(
        id="gpu-reservation-blocks-others",
        description="A reservation of one GPU keeps other jobs from the others of its line in "
        "gres.conf, if that has Type= or Cores=.",
        proof="The changelogs of 25.05.0 and 25.05.3 have the fixes.",
        first="23.11",
        last="24.11",
        fixed_in="25.05.3",
        traits=(Trait.GPUS,),
        workaround="Reserving whole nodes avoids it.",
        words=(BUSY,),
        example="test_reserved_gpu_goes_to_the_reservation_alone",
    ),
    Defect(
        id="reservation-takes-busy-gpus",
        description="A reservation of GPUs begins while jobs are still using them.",
        proof="The changelog of 25.11.2 has the fix.",
        first="23.11",
        last="25.05",
        fixed_in="25.11.2",
        traits=(Trait.GPUS,),
        workaround="Reserving whole nodes avoids it.",
        example="test_gpus_that_jobs_are_using_cannot_be_reserved_for_now",
    ),
    Defect(
        id="capital-gres-not-counted",
        description="A GRES with a capital in its name is left out of its node's TRES, so that the "
        "database takes the cluster to have none.",
        proof="The changelog of 25.05.0 has the fix.",
        first="21.08",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.OTHER_GRES,),
        workaround="Names in lower case avoid it.",
        example="test_gres_with_a_capital_is_among_its_nodes_tres",
    ),
    Defect(
        id="job-escapes-gres-limit",
        description="An exclusive job, or one that asks for several types after another GRES, "
        "starts although its GRES, all told, is over a limit.",
        proof="The changelog of 23.11.5 has the fixes.",
        first="23.02",
        last="23.02",
        fixed_in="23.11.5",
        traits=(Trait.ACCOUNTING,),
        workaround="A submit filter can refuse such jobs.",
        example="test_limit_counts_all_nodes_and_types_together",
    ),
    Defect(
        id="waiting-job-blames-limit",
        description="A job of --gpus that waits for room blames a limit that it is within.",
        proof="The changelog of 24.05.0 has the fix.",
        first="21.08",
        last="23.11",
        fixed_in="24.05.0",
        traits=(Trait.ACCOUNTING,),
        workaround="It starts all the same, once there is room.",
        example="test_job_within_its_limit_that_waits_for_room_says_so",
    ),
    Defect(
        id="unknown-binding-accepted",
        description="A misspelt --gpu-bind is accepted.",
        proof="The changelog of 23.02.0 has the fix.",
        first="21.08",
        last="22.05",
        fixed_in="23.02.0",
        traits=(Trait.GPUS,),
        workaround="Check the spelling against srun(1).",
        example=Example(
            site("gpu:2"),
            "sbatch -Q -H --gpus=1 --gpu-bind=nearest --wrap true && echo taken || echo refused",
            right="refused",
            wrong="taken",
        ),
    ),
    Defect(
        id="linear-takes-gpu-options",
        description="select/linear accepts jobs of --gpus, which only select/cons_tres can serve.",
        proof="The changelog of 24.11.0 has the fix.",
        first="23.11",
        last="24.05",
        fixed_in="24.11.0",
        traits=(Trait.LINEAR,),
        workaround="Jobs can ask with --gres instead.",
        example=Example(
            site("gpu:2", SelectType="select/linear", SelectTypeParameters="CR_Memory"),
            "sbatch -Q -H --gpus=1 --wrap true && echo taken || echo refused",
            right="refused",
            wrong="taken",
        ),
    ),
    Defect(
        id="node-lists-foreign-gres",
        description="A node's GresUsed also lists GRES that only other nodes have.",
        proof="The changelog of 24.05.0 has the fix.",
        first="21.08",
        last="23.11",
        fixed_in="24.05.0",
        traits=(Trait.OTHER_GRES,),
        workaround="Its Gres tells what it has.",
        example="test_node_shows_the_use_of_its_own_gres_only",
    ),
)
