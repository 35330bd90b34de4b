"""Once listed as defects, these break no promise. Sites' options and tests may still name them."""

from __future__ import annotations

from atf.defects.record import Defect
from atf.rules.violation import Rule

DEFECTS = (
    Defect(
        id="single-task-binding-ignored",
        description="--gpu-bind is ignored in a step of one task.",
        proof="The changelog of 25.11.0 brings the binding of a lone task as a feature.",
        first="21.08",
        last="25.05",
        fixed_in="25.11.0",
        traits=None,
        workaround="Such a step can ask for just the GPUs that it is to see.",
        example=None,
    ),
    Defect(
        id="step-gpus-ignored",
        description="In a job of --gpus-per-node, a step that asks for fewer with --gpus gets all "
        "of them.",
        proof="srun(1) has a step read SLURM_GPUS_PER_NODE. That --gpus overrides it is new in "
        "24.11.0.",
        first="21.08",
        last="24.05",
        fixed_in="24.11.0",
        traits=None,
        workaround="Steps can ask with --gpus-per-node instead.",
        symptom=lambda case: (
            case.breaks(Rule.GRANT) and not case.is_job and case.asks("gpus", "gpus-per-node")
        ),
        example=None,
    ),
    Defect(
        id="exclusive-share-never-starts",
        description="On a node of several GPUs, an exclusive job that asks for MPS or shards "
        "never starts.",
        proof="srun(1) says that --exclusive takes whole GPUs and no shares.",
        first="21.08",
        traits=None,
        workaround="Exclusive jobs can ask for whole GPUs.",
        example=None,
    ),
    Defect(
        id="split-share-over-100-percent",
        description="With MULTIPLE_SHARING_GRES_PJ, an MPS job on several GPUs gets a percentage "
        "over 100.",
        proof="No manual says what the percentage of shares on several GPUs is.",
        first="23.11",
        traits=None,
        workaround="Jobs can ask for no more than one GPU has.",
        example=None,
    ),
)
