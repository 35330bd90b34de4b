"""Defects in what the controller makes of its nodes when it, or they, start again."""

from __future__ import annotations

from atf.defects.record import Defect, Example, Harm, Trait, site
from atf.rules.violation import About, Rule

DEFECTS = (
    Defect(
        id="takeover-invalidates-node",
        description="When a backup controller takes over, a node whose GPUs or shares have a type "
        "that slurm.conf does not name becomes invalid.",
        proof="The changelog of 25.05.0 has the fix.",
        first="23.11",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.TYPED, Trait.SHARED),
        workaround="Naming the type in slurm.conf too, for shares as well, avoids it.",
        symptom=lambda case: (
            case.breaks(Rule.NOT_KEPT, About.NODES)
            and "but not configured" in case.violation.answer
        ),
        example="test_node_stays_in_service_through_a_takeover",
    ),
    Defect(
        id="invalid-node-looks-mended",
        description="A node whose Cores= is wrong is no longer invalid once slurmd restarts, only "
        "drained.",
        proof="The changelog of 25.11.0 has the fix.",
        first="24.11",
        last="25.05",
        fixed_in="25.11.0",
        traits=(Trait.CORES,),
        workaround="Run atf doctor before you resume such a node.",
        example="test_invalid_node_stays_invalid_until_it_is_mended",
    ),
    Defect(
        id="new-gpu-type-ignored",
        description="After both files have given a node's GPUs another type, a restart keeps the "
        "old one.",
        proof="The changelog of 23.11.0 has the fix.",
        first="23.02",
        last="23.02",
        fixed_in="23.11.0",
        traits=(Trait.TYPED,),
        workaround="Jobs can ask for the GPUs without a type.",
        example="test_new_type_takes_effect_with_a_restart",
    ),
    Defect(
        id="mended-node-keeps-wrong-shares",
        description="A node that first registered with a GPU too few keeps all of its shares on "
        "the others once it is mended, so that those are given out beyond their count.",
        proof="The changelog of 25.05.0 has the fix.",
        first="22.05",
        last="24.11",
        fixed_in="25.05.0",
        traits=(Trait.SHARED,),
        harm=Harm.GIVEN_TWICE,
        workaround="Look at such a node's shares with scontrol -d show node before it takes jobs.",
        example="test_node_that_comes_back_from_being_invalid_has_all_its_devices",
    ),
    Defect(
        id="restart-strands-typed-step",
        description="In a job of several GPU types, a typed step that outlives a restart of the "
        "controller never gives its GPUs back.",
        proof="The changelog of 24.05.0 has the fix.",
        first="21.08",
        last="23.11",
        fixed_in="24.05.0",
        traits=(Trait.SEVERAL_TYPES,),
        workaround="Steps can ask for GPUs without a type.",
        example="test_step_that_outlives_a_restart_gives_its_gpus_back",
    ),
    Defect(
        id="early-job-gets-no-gpu",
        description="After a restart of the controller, a job that starts on a node of State=IDLE "
        "before that has reported runs with no GPU.",
        proof="The changelog of 24.11.1 has the fix.",
        first="23.11",
        last="24.05",
        fixed_in="24.11.1",
        traits=(Trait.GPUS,),
        workaround="Leaving State= out of the node's line avoids it.",
        example="test_job_that_comes_right_after_a_restart_gets_its_gpu",
    ),
    Defect(
        id="early-job-ignores-cores",
        description="After a restart of the controller, enforce-binding does not hold on a node of "
        "State=IDLE until that has reported.",
        proof="sbatch(1), --gres-flags: with enforce-binding a job has only CPUs that are bound to "
        "its GPUs.",
        first="21.08",
        last="23.02",
        traits=(Trait.CORES,),
        workaround="Leaving State= out of the node's line avoids it.",
        example="test_job_that_comes_right_after_a_restart_gets_its_gpu",
    ),
    Defect(
        id="restricted-cores-hide-invalid-node",
        description="With RestrictedCoresPerGPU, a node whose Cores= is wrong stays in service.",
        proof="The changelog of 25.05.3 has the fix.",
        first="24.11",
        last="24.11",
        fixed_in="25.05.3",
        traits=(Trait.RESTRICTED_CORES,),
        workaround="atf doctor finds such a line.",
        example="test_restricted_cores_do_not_make_a_faulty_node_valid",
    ),
    Defect(
        id="added-node-moves-gpu-reservation",
        description="Once a node has been added, reserved GPUs go to jobs outside the reservation, "
        "or such a job crashes the controller.",
        proof="The changelog of 26.05.0 has the fix.",
        first="23.11",
        last="25.11",
        fixed_in="26.05.0",
        traits=(Trait.GPUS,),
        workaround="Delete reservations of GPUs before you add nodes, and make them again.",
        example="test_reservation_keeps_its_gpu_when_a_node_is_added",
    ),
    Defect(
        id="new-array-crashes-reconfiguration",
        description="slurmctld crashes if it is reconfigured within seconds of the submission of "
        "a job array that waits, and that nobody has listed since.",
        proof="scontrol(1): a reconfiguration leaves the daemons running.",
        first="25.05",
        last="25.05",
        traits=None,
        workaround="Run squeue just before scontrol reconfigure.",
        example=Example(
            site("gpu:1"),
            """
            sbatch --hold --gres=gpu:1 --wrap true && sleep 1
            sbatch --hold --gres=gpu:1 --array=0-1 --wrap true
            scontrol reconfigure && echo runs || echo crashes
            """,
            right="runs",
            wrong="crashes",
        ),
    ),
)
