"""Real clusters that are faulty on purpose, each with the test whose name points at its fault."""

from dataclasses import dataclass, field

PERCENT, DEVICES = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUDA_VISIBLE_DEVICES"
MPS, SHARD, TYPED = "gpu:2,mps:200", "gpu:2,shard:16", "gpu:a100:2,gpu:h100:2"
FILES = "Name=gpu File={dev}/gpu[0-1]"


@dataclass(frozen=True)
class Site:
    name: str
    caught_by: str = ""
    gres: str = MPS
    scripts: dict = field(default_factory=dict)
    wrappers: dict = field(default_factory=dict)
    gres_conf: tuple | None = None
    """What the nodes really have."""
    believed: tuple | None = None
    """What the administrator's copy of gres.conf says instead."""
    verdict: str = "wrong"


EVERYWHERE = "true"
ON_ONE_NODE = '[ "$SLURMD_NODENAME" = n1 ]'
IN_STEPS = '[ -n "$SLURM_STEP_ID" ]'
IN_BATCH = '[ -z "$SLURM_STEP_ID" ]'


def changing(name, variable, value, caught_by, where=EVERYWHERE, **site):
    """A TaskProlog that gives a variable, where it is set, another value; `$v` is the right one."""
    order = f"unset {variable}" if value is None else f"export {variable}={value}"
    script = f'v=${variable}\nif [ -n "$v" ] && {where}; then echo "{order}"; fi'
    return Site(name, caught_by, scripts={"TaskProlog": script}, **site)


def rewriting(cases, only_steps=False):
    """The text of a wrapper that rewrites its arguments by these branches of `case`."""
    loop = f'for a; do shift; case $a in {cases} ;; esac; [ -z "$a" ] || set -- "$@" "$a"; done'
    return f'if [ -n "$SLURM_JOB_ID" ]; then {loop}; fi' if only_steps else loop


def in_steps(name, cases, caught_by, **site):
    return Site(name, caught_by, wrappers={"srun": rewriting(cases, only_steps=True)}, **site)


def in_all(name, cases, caught_by, **site):
    wrappers = dict.fromkeys(("sbatch", "srun", "salloc"), rewriting(cases))
    return Site(name, caught_by, wrappers=wrappers, **site)


WHOLE = "test_mps.py::test_job_of_a_whole_gpu_sees_its_device_at_100_percent"
UNDER_SBATCH = "test_mps.py::test_steps_under_sbatch_see_their_own_percentage"
UNDER_SALLOC = "test_mps.py::test_steps_under_salloc_see_their_own_percentage"
TWO_NODES = "test_mps.py::test_two_node_job_has_the_right_device_and_percentage_on_each"
ROUNDING = "test_mps.py::test_percentage_follows_each_steps_share"
JOB_DEVICES = (
    "test_gpu_jobs.py::test_job_sees_exactly_the_devices_that_it_was_given[srun-untyped-gres]"
)
STEP_DEVICES = (
    "test_gpu_steps.py::test_step_sees_only_the_devices_that_it_asked_for[salloc-untyped]"
)
BATCH_DEVICES = "test_gpu_variables.py::test_batch_script_sees_exactly_its_devices[untyped]"
VENDORS = "test_gpu_variables.py::test_flags_choose_the_device_variables[no-flag]"
OTHER = "$(echo $v | tr 01 10)"
OVERLAP = '--gres=mps*|--gres=gpu*|--gres=shard*) set -- "$@" --overlap'

FAULTS = [
    changing("percentage always 100", PERCENT, "100", UNDER_SALLOC),
    changing("percentage missing", PERCENT, None, WHOLE),
    changing("percentage ten-fold", PERCENT, "${v}0", WHOLE),
    changing("percentage one too high", PERCENT, "$((v + 1))", WHOLE),
    changing("percentage one too low", PERCENT, "$((v - 1))", WHOLE),
    changing("percentage with a % sign", PERCENT, "$v%", WHOLE),
    changing("percentage rounded to tens", PERCENT, "$((v / 10 * 10))", ROUNDING),
    changing("percentage wrong on one node", PERCENT, "99", TWO_NODES, ON_ONE_NODE),
    changing("percentage wrong in steps", PERCENT, "100", UNDER_SBATCH, IN_STEPS),
    changing("percentage wrong in batch scripts", PERCENT, "50", UNDER_SBATCH, IN_BATCH),
    Site(
        "percentage set for whole GPUs",
        "test_gpu_variables.py::test_gpu_job_has_no_percentage",
        scripts={"TaskProlog": f"echo export {PERCENT}=${{{PERCENT}:-50}}"},
    ),
    changing("wrong device", DEVICES, OTHER, JOB_DEVICES),
    changing("wrong device for MPS", DEVICES, OTHER, WHOLE, f'[ -n "${PERCENT}" ]'),
    changing("wrong device on one node", DEVICES, OTHER, TWO_NODES, ON_ONE_NODE),
    changing("wrong device in steps", DEVICES, OTHER, STEP_DEVICES, IN_STEPS),
    changing("wrong device in batch scripts", DEVICES, OTHER, BATCH_DEVICES, IN_BATCH),
    changing("extra device", DEVICES, "0,1", JOB_DEVICES),
    changing("extra device on one node", DEVICES, "0,1", TWO_NODES, ON_ONE_NODE),
    changing("extra device in steps", DEVICES, "0,1", STEP_DEVICES, IN_STEPS),
    changing("extra device in batch scripts", DEVICES, "0,1", BATCH_DEVICES, IN_BATCH),
    changing("no device variable", DEVICES, None, JOB_DEVICES),
    changing("AMD's variable wrong", "ROCR_VISIBLE_DEVICES", "0", VENDORS),
    changing(
        "two jobs shown the same GPU",
        DEVICES,
        "0",
        "test_gpu_jobs.py::test_concurrent_jobs_see_different_devices[srun]",
    ),
    Site(
        "devices shown to a job without GPUs",
        "test_gpu_jobs.py::test_job_that_asks_for_no_gpu_sees_no_device[srun]",
        scripts={"TaskProlog": f"echo export {DEVICES}=${{{DEVICES}:-0,1}}"},
    ),
    changing(
        "shard count wrong",
        "SLURM_SHARDS_ON_NODE",
        "8",
        "test_shard.py::TestShares::test_job_sees_the_share_that_it_asked_for[srun]",
        gres=SHARD,
    ),
    in_steps(
        "MPS step runs that should wait",
        OVERLAP,
        "test_mps.py::test_third_step_waits_until_a_share_is_released",
    ),
    in_steps(
        "GPU step runs that should wait",
        OVERLAP,
        "test_gpu_steps.py::test_steps_have_different_devices_and_one_too_many_waits[salloc-untyped]",
    ),
    in_steps(
        "shard step runs that should wait",
        OVERLAP,
        "test_shard.py::test_third_step_waits_until_shards_are_released[salloc]",
        gres=SHARD,
    ),
    in_steps(
        "MPS step runs that should be refused",
        "--gres=mps:51) a=--gres=mps:50",
        "test_mps.py::test_step_of_more_shares_than_its_job_is_refused",
    ),
    in_steps(
        "GPU step runs that should be refused",
        "--gres=gpu*) a=",
        "test_gpu_steps.py::test_step_of_more_gpus_than_its_job_is_refused[salloc-untyped]",
    ),
    in_steps(
        "--gres=none ignored",
        "--gres=none) a=",
        "test_gpu_steps.py::test_step_that_asks_for_nothing_sees_no_device[salloc-none]",
    ),
    in_all("two GPUs given for one", "--gres=gpu:1) a=--gres=gpu:2", JOB_DEVICES),
    in_all(
        "type ignored",
        "--gres=gpu:*:*) a=--gres=gpu:${a##*:}",
        "test_gpu_jobs.py::test_typed_request_gets_only_devices_of_that_type[srun]",
        gres=TYPED,
    ),
    in_all(
        "binding ignored",
        "--gpu-bind=*) a=",
        "test_binding.py::test_map_and_mask_bind_the_devices_that_they_name[map_gpu:1,0-n2-srun]",
    ),
    in_all("node asked for ignored", "--nodelist=*) a=", WHOLE),
    Site(
        "nodes' gres.conf sets AMD's variable only",
        VENDORS,
        gres_conf=(f"{FILES} Flags=amd_gpu_env", "Name=mps Count=200"),
        believed=(FILES, "Name=mps Count=200"),
    ),
    Site(
        "nodes' gres.conf lets all GPUs serve MPS",
        "test_mps.py::test_only_one_gpu_of_a_node_serves_mps_at_a_time",
        gres_conf=(FILES, "Name=mps Count=200 Flags=all_sharing"),
        believed=(FILES, "Name=mps Count=200"),
    ),
    Site(
        "devices never released (Epilog hangs)",
        "test_release.py::test_devices_are_released_when_a_job_ends[srun-completed-gpu]",
        scripts={"Epilog": f'[ -z "${DEVICES}" ] || exec /bin/sleep 1000'},
        verdict="could not check",
    ),
    Site(
        "GPU jobs fail in their Prolog",
        JOB_DEVICES,
        scripts={"Prolog": f'[ -z "${DEVICES}" ]'},
        verdict="could not check",
    ),
]

# With scripts and wrappers of the same build as the faults', which change nothing.
CONTROLS = [
    Site(
        f"healthy {gres}",
        gres=gres,
        scripts={
            **changing("", DEVICES, "$v", "").scripts,
            "Prolog": "true",
            "Epilog": "true",
        },
        wrappers=in_all("", "--no-such-option) a=", "").wrappers,
    )
    for gres in (MPS, SHARD, TYPED)
]
