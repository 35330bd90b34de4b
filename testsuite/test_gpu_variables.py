"""GPU variables: which of them are set, to what, and for whom."""

import pytest

from atf import needs

from .support import (
    DEVICE_VARIABLES,
    all_gpus,
    case,
    due,
    recording_scripts,
    sandbox_of,
    seen,
    told,
)

pytestmark = needs(gpus=1)

CUDA, ROCR = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ZE, OPENCL = "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"
VENDORS = (CUDA, ROCR, ZE, OPENCL)


def vendor_variables(task):
    return {name: task.env[name] for name in VENDORS if name in task.env}


def flagged(flags, *names):
    """The case of a gpu line with these flags, where exactly `names` must be set."""
    wanted = set(flags.split(",")) - {""}
    return case(
        names,
        id=flags or "no-flag",
        features=("ZE_AFFINITY_MASK",) * (ZE in names),
        shape=sandbox_of("gpu:2", "Name=gpu File={dev}/gpu[0-1]" + f" Flags={flags}" * bool(flags)),
        having={
            f"device files and {flags or 'no flags'} in gres.conf": lambda node: (
                node.gpus[0].file and node.gres_flags("gpu") == wanted
            )
        },
    )


@pytest.mark.parametrize(
    "names",
    [
        flagged("", *VENDORS),
        flagged("nvidia_gpu_env", CUDA),
        flagged("amd_gpu_env", ROCR),
        flagged("intel_gpu_env", ZE),
        flagged("opencl_env", OPENCL),
        flagged("nvidia_gpu_env,opencl_env", CUDA, OPENCL),
        flagged("no_gpu_env"),
    ],
)
def test_flags_choose_the_device_variables(cluster, node, names):
    """Without flags all four vendors' variables are set; a flag selects its own, or none."""
    job = cluster.srun(gres=f"gpu:{len(node.gpus)}", node=node)

    listed = ",".join(map(str, all_gpus(node)))
    assert vendor_variables(job.task) == dict.fromkeys(names, listed)


@needs(
    shape=sandbox_of("gpu:2", "Name=gpu File={dev}/gpu[0-1] Flags=explicit"),
    features=("Flags=explicit",),
    having={
        "device files and Flags=explicit alone in gres.conf": lambda node: (
            node.gpus[0].file and node.gres_flags("gpu") == {"explicit"}
        )
    },
)
def test_other_flags_leave_the_device_variables_set(cluster, node, known_defect):
    """A flag that is not about variables does not change which are set."""
    job = cluster.srun(gres=f"gpu:{len(node.gpus)}", node=node)

    known_defect("flags-hide-device-variables", shows=vendor_variables(job.task) == {})
    listed = ",".join(map(str, all_gpus(node)))
    assert vendor_variables(job.task) == dict.fromkeys(VENDORS, listed)


def listed_as(kind, order):
    def has_order(node):
        listed = node.config.get("grestypes", "").split(",")
        return [name for name in listed if name in ("mps", "shard")] == order.split(",")

    return case(
        kind,
        order,
        id=f"{kind}-of-{order}",
        shape=sandbox_of(f"gpu:2,{kind}:200", settings={"GresTypes": f"gpu,{order}"}),
        having={f"{order} in GresTypes": has_order},
        **{kind: True},
    )


@pytest.mark.parametrize(
    ("kind", "order"),
    [listed_as(kind, order) for kind in ("mps", "shard") for order in ("mps,shard", "shard,mps")],
)
def test_shared_job_has_its_variables_where_both_kinds_are_listed(
    cluster, node, kind, order, known_defect
):
    """A cluster may have MPS on some nodes and shards on others."""
    job = cluster.srun(gres=f"{kind}:1", node=node)

    if order.startswith(kind):
        known_defect("mps-and-shard-hide-devices", shows=CUDA not in job.task.env)
    elif kind == "mps":
        known_defect("mps-and-shard-hide-devices", shows=job.percentage == 0)
    assert seen(job) == due(1, job, node)


@needs(gpus=2, having=DEVICE_VARIABLES)
def test_batch_script_sees_exactly_its_devices(cluster, node, typed):
    """A batch script has the device variables too, before it launches any step."""
    job = cluster.sbatch(gres=f"gpu:{typed}1", node=node)

    assert job.devices == job.allocation.gpus
    assert job.task.env["SLURM_JOB_GPUS"] == str(*job.allocation.gpus)
    assert job.task.env["SLURM_GPUS_ON_NODE"] == "1"


@needs(nodes=2, gpus=2, having=DEVICE_VARIABLES)
def test_batch_script_sees_the_devices_of_the_first_node_only(cluster, nodes):
    """In a job of several nodes, the script's variables are about the node that it runs on."""
    job = cluster.sbatch(gpus=3, nodes=nodes)

    assert job.devices == job.allocations[job.task.node.name].gpus


def test_gpu_job_has_no_percentage(cluster, node):
    """A job of a whole GPU is not limited to a part of it."""
    job = cluster.srun(gres="gpu:1", node=node)

    assert (job.percentage, job.task.shards) == (None, None)


def test_salloc_sets_no_device_variable(cluster, node):
    """salloc's shell runs on the submit host, where the job has no GPU."""
    job = cluster.salloc(gres="gpu:1", node=node)

    assert vendor_variables(job.task) == {}


@needs(gpus=2)
def test_step_is_told_how_many_gpus_it_has(allocate, node):
    """SLURM_GPUS_ON_NODE and SLURM_STEP_GPUS are about the step, not about its job."""
    step = allocate(gres="gpu:2", node=node).step(gres="gpu:1")

    assert step.task.env["SLURM_GPUS_ON_NODE"] == "1"
    assert step.task.env["SLURM_STEP_GPUS"] == str(*step.devices)


@pytest.mark.parametrize("gres", ["gpu:a:1", "gpu:a:1,gpu:b:1", "shard:1"])
@recording_scripts("gpu:a:2,gpu:b:1,shard:12", count=2)
@needs(shard=True)
def test_prolog_and_epilog_see_the_jobs_gpus_on_their_own_node(cluster, gres, known_defect):
    """A site's clean-up of the job's GPUs relies on these, and they differ from node to node."""
    cluster.salloc(gres="gpu:a:1", nodelist="n2").started()
    job = cluster.srun(gres=gres, nodes=2)
    job.release()

    for node, given in job.allocations.items():
        listed = ",".join(map(str, given.devices))
        for script in ("prolog", "epilog"):
            values = told(script, cluster, job, node, (CUDA, ROCR, OPENCL))
            if "," in gres:
                known_defect("prolog-sees-one-type", shows=values == ["2"] * 3)
            assert values == [listed] * 3
