"""The tests that test_faults.py runs on the submit host, while it breaks the cluster."""

from pathlib import Path

import pytest

from atf import needs
from atf.cluster.polling import happens
from atf.slurm import queries


def wait_for_the_fault():
    Path("/work/ready").touch()
    assert happens(Path("/work/go-on").exists, timeout=120)


def wait_until_the_nodes_have_reported(cluster):
    """Until then a new controller makes steps wait."""

    def have_reported():
        records = queries.nodes(cluster.slurm).values()
        return all(record.has_registered for record in records)

    assert happens(have_reported, timeout=60)


@pytest.mark.parametrize("command", ["sbatch", "srun"])
def test_only_holds_a_gpu(cluster, command):
    """Its assertion holds whatever happens, so only atf can keep it from passing."""
    job = getattr(cluster, command)(node=cluster.nodes["gpu-node-2"], gres="gpu:1").started()
    wait_for_the_fault()
    assert job.devices == job.allocation.gpus


def test_launches_a_step(cluster):
    job = cluster.sbatch(nodes=list(cluster.nodes.values()), gres="gpu:1").started()
    wait_for_the_fault()
    assert len(job.step().tasks) == 2


def test_has_jobs_of_every_kind(cluster):
    first, second = cluster.nodes.values()
    cluster.sbatch(node=first, gres=f"gpu:{len(first.gpus)}").started()
    cluster.srun(node=second, gres="mps:1").started()
    cluster.salloc(node=second, gres="mps:1").step().started()
    assert cluster.sbatch(node=first, gres="gpu:1").is_waiting()
    wait_for_the_fault()


def test_comes_next(cluster, node):
    assert len(cluster.srun(node=node, gres="gpu:1").devices) == 1


@needs(nodes=2, mps=True, jobs=4)
def test_devices_outlast_the_controller(cluster, nodes):
    whole, shared = nodes
    shares = shared.shares_per_gpu("mps")
    gpu_job = cluster.sbatch(node=whole, gres="gpu:2").started()
    mps_job = cluster.sbatch(node=shared, gres=f"mps:{shares // 2}").started()

    wait_for_the_fault()

    for job in (gpu_job, mps_job):
        assert (job.state, job.record.allocations) == ("RUNNING", job.allocations)
    wait_until_the_nodes_have_reported(cluster)
    for job in (gpu_job, mps_job):
        assert job.step().devices == job.allocation.devices

    other_gpus = cluster.sbatch(node=whole, gres=f"gpu:{len(whole.gpus) - 2}")
    assert sorted(gpu_job.devices + other_gpus.devices) == [gpu.index for gpu in whole.gpus]

    too_much = (gpu_job, whole, "gpu:1"), (mps_job, shared, f"mps:{shares // 2 + 1}")
    for job, node, gres in too_much:
        one_more = cluster.sbatch(node=node, gres=gres)
        assert one_more.is_waiting()
        job.release()
        assert set(one_more.devices) <= set(job.devices)


@needs(mps=True, jobs=3)
def test_rest_of_a_shared_gpu_stays_usable(cluster, node):
    half = f"mps:{node.shares_per_gpu('mps') // 2}"
    first = cluster.sbatch(node=node, gres=half).started()

    wait_for_the_fault()

    wait_until_the_nodes_have_reported(cluster)
    assert cluster.sbatch(node=node, gres=half).devices == first.devices
    assert cluster.sbatch(node=node, gres="mps:1").is_waiting()


@needs(mps=True, types=1, jobs=3)
def test_shared_gpu_stays_shared(cluster, node):
    """Typed, since 22.05 grants an untyped shared GPU whole even without a restart."""
    mps_job = cluster.sbatch(node=node, gres="mps:1").started()

    wait_for_the_fault()

    others = cluster.sbatch(node=node, gres=f"gpu:{len(node.gpus) - 1}")
    assert sorted(mps_job.devices + others.devices) == [gpu.index for gpu in node.gpus]
    assert cluster.sbatch(node=node, gres="gpu:1").is_waiting()
