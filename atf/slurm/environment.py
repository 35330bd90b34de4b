"""The environment that Slurm's commands run in, cleared of what would change a request."""

from __future__ import annotations

from collections.abc import Mapping

DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
)
PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"

SCRUBBED_PREFIXES = (
    "SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_",
    "SCONTROL_", "SACCT_", "CUDA_",
)  # fmt: skip
SCRUBBED_NAMES = (*DEVICE_VARIABLES, PERCENTAGE, "HIP_VISIBLE_DEVICES")

# How the user reaches the cluster, and where they may submit. Each command reads its own spelling.
CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
CLUSTER_VARIABLES = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS", "SALLOC_CLUSTERS")
SUBMIT_PREFIXES = ("SBATCH_", "SALLOC_", "SLURM_")


def scrubbed(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` without an enclosing job's variables and the user's own for Slurm and CUDA."""
    return {
        name: value
        for name, value in environ.items()
        if name in CONNECTION or not (name.startswith(SCRUBBED_PREFIXES) or name in SCRUBBED_NAMES)
    }


def submit_default(environ: Mapping[str, str], setting: str) -> str | None:
    """The partition, account, QOS or reservation that the user chose through a variable."""
    values = (environ.get(prefix + setting.upper()) for prefix in SUBMIT_PREFIXES)
    return next(filter(None, values), None)
