"""AutoDetect and MIG: fake_gpus.conf stands in for what a node's library would find."""

import pytest

from atf import NodeShape, NotApplicable, Shape, needs
from atf.slurm import queries

from .support import COUNTS_CHECKED, edit

CUDA, ROCR = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def detecting(gres, *found, line=""):
    """Each of `found` is a type, its device files, its UUID and its flags.

    `line` is what gres.conf says of them itself.
    """
    lines = (
        f"{type_}|2|(null)|(null)|{','.join(f'{{dev}}/{name}' for name in files.split())}|{rest}\n"
        for type_, files, rest in found
    )
    node = NodeShape(1, gres, gres_conf=["AutoDetect=nvidia", *filter(None, [line])])
    shape = Shape((node,), files={"fake_gpus.conf": "".join(lines)})
    return needs(shape=shape, sandbox="GPUs that it detects")


def cards(flags="nvidia_gpu_env", count=2):
    return [("tesla_a100", f"gpu{n}", f"GPU-{n}a|{flags}") for n in range(count)]


# From 26.05 the library marks a slice with env_uuid. Earlier releases pass over that flag.
SLICES = [("1g.10gb", f"gpu1 cap{n}", f"MIG-{n}b|nvidia_gpu_env,env_uuid") for n in (1, 2)]


@detecting("gpu:a100:2", *cards())
def test_detected_gpus_are_given_out_by_a_part_of_their_name(cluster, node):
    """A type in slurm.conf may be any part of the detected name. No line of gres.conf is needed."""
    jobs = [cluster.srun(gres="gpu:a100:1", node=node).started() for _ in "ab"]

    assert sorted(job.devices for job in jobs) == [(0,), (1,)]


@detecting("gpu:a100:2", *cards())
@COUNTS_CHECKED
def test_node_whose_gpus_are_of_another_type_takes_no_jobs(cluster, node):
    """What is detected must match what is configured."""
    edit(cluster, "fake_gpus.conf", "a100", "h100")
    cluster.provider.control.restart_node(node.name)

    assert "count reported lower" in str(queries.nodes(cluster.slurm)[node.name].trouble)


_BOTH = "Name=gpu Type=a100 File={dev}/gpu[0-1]"


@detecting("gpu:a100:2", *cards(), line=_BOTH)
@COUNTS_CHECKED
def test_node_whose_gpus_are_linked_otherwise_takes_no_jobs(cluster, node):
    """A line of gres.conf is a check on the hardware: GPUs that contradict it are left out."""
    edit(cluster, "fake_gpus.conf", "(null)|(null)", "(null)|-1,1")
    edit(cluster, "gres.conf", "gpu[0-1]", "gpu[0-1] Links=-1,4")
    cluster.provider.control.restart_node(node.name)

    assert "count reported lower" in str(queries.nodes(cluster.slurm)[node.name].trouble)


@detecting("gpu:a100:2", *cards(), line=f"{_BOTH} Flags=amd_gpu_env")
def test_flags_in_gres_conf_override_the_detected_vendor(cluster):
    """The job has the variable that the line names, and not that of the vendor's library."""
    task = cluster.srun(gres="gpu:2").task

    assert (len(task.listed(ROCR)), task.listed(CUDA)) == (2, [])


@detecting("gpu:a100:1,gpu:1g.10gb:2", cards()[0], *SLICES)
def test_mig_slices_are_given_out_like_gpus(cluster, node):
    """Each slice goes to one job, by its own UUID, and the whole GPU beside them to another."""
    if cluster.version[:2] == (25, 11):
        raise NotApplicable("in 25.11, fake_gpus.conf has no way to mark a device as a slice")
    asked = ("1g.10gb", "1g.10gb", "a100")
    jobs = [cluster.srun(gres=f"gpu:{type_}:1", node=node).started() for type_ in asked]

    assert sorted(job.task.env[CUDA] for job in jobs[:2]) == ["MIG-1b", "MIG-2b"]
    assert len({job.devices for job in jobs}) == 3


@detecting("gpu:a100:1,gpu:1g.10gb:2", cards()[0], *SLICES)
def test_each_task_has_a_mig_slice_of_its_own(cluster, node):
    """--gpus-per-task binds slices as it does whole GPUs, also in a job that has both."""
    job = cluster.srun(gpus_per_task=1, ntasks=3, node=node)

    assert len({task.env[CUDA] for task in job.tasks}) == 3


@detecting("gpu:a100:2", *cards("nvidia_gpu_env,amd_gpu_env,env_uuid"))
@needs(features=("Flags=env_uuid",))
def test_env_uuid_names_each_gpu_by_its_uuid(cluster, node):
    """The CUDA and ROCR variables hold UUIDs, and steps that run at once have different ones."""
    job = cluster.salloc(gres="gpu:2", cpus=2, node=node)
    steps = [job.step(gres="gpu:1", cpus=1).started() for _ in "ab"]

    named = sorted((step.task.env[CUDA], step.task.env[ROCR]) for step in steps)
    assert named == [("GPU-0a", "GPU-0a"), ("GPU-1a", "GPU-1a")]


@pytest.mark.parametrize("binding", [None, "map_gpu:2,3"])
@detecting("gpu:a100:4", *cards("nvidia_gpu_env,env_uuid", count=4))
@needs(features=("Flags=env_uuid",))
def test_bound_tasks_are_told_the_uuids_of_their_own_gpus(cluster, binding):
    """Beside a job that has the first two GPUs, the tasks of another name only the last two."""
    cluster.salloc(gres="gpu:2").started()
    job = cluster.srun(gpus_per_task=1, ntasks=2, gpu_bind=binding)

    assert sorted(task.env[CUDA] for task in job.tasks) == ["GPU-2a", "GPU-3a"]
