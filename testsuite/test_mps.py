"""MPS: a GPU is divided into shares, and each job and step is told its part as a percentage."""

import pytest

from atf import Refused, needs

pytestmark = needs(mps=True)


def percent(shares, of):
    """The contract's rule: rounded down, and never below 1."""
    return max(1, shares * 100 // of)


def seen(holder):
    return {"devices": holder.devices, "percentage": holder.percentage}


def due(shares, job, node):
    """What `shares` of the job's GPU on this node must look like from inside."""
    (gpu,) = job.allocations[node.name].shares
    return {"devices": (gpu,), "percentage": percent(shares, of=node.shares[gpu])}


@pytest.fixture
def whole(node):
    """The shares on one GPU. Where a node's GPUs differ, those of the smallest."""
    return node.shares_per_gpu("mps")


halves = needs(having={"2 shares per GPU": lambda node: node.shares_per_gpu("mps") >= 2})


@pytest.mark.smoke
def test_job_of_a_whole_gpu_sees_its_device_at_100_percent(cluster, node, whole):
    """A job of all of a GPU's shares runs where it asked to, and sees that GPU at 100 percent."""
    job = cluster.srun(gres=f"mps:{whole}", node=node)

    assert job.task.node == node
    assert list(job.allocation.shares.values()) == [whole]
    assert seen(job) == due(whole, job, node)


def check_whole_step_then_two_halves(job, node, whole):
    half = whole // 2
    for overlap in (True, False):
        step = job.step(gres=f"mps:{whole}", cpus=node.threads, overlap=overlap)
        assert seen(step) == due(whole, job, node)
        step.release()

        steps = [job.step(gres=f"mps:{half}", cpus=node.threads, overlap=overlap) for _ in "ab"]
        assert [seen(step) for step in steps] == [due(half, job, node)] * 2
        for step in steps:
            step.release()


@pytest.mark.smoke
@halves
@needs(cores=2)
def test_steps_under_sbatch_see_their_own_percentage(cluster, node, whole):
    """A step of the whole GPU sees 100; then two of half run at once, and each sees 50."""
    job = cluster.sbatch(gres=f"mps:{whole}", node=node, cpus=2 * node.threads)

    assert seen(job) == due(whole, job, node)
    check_whole_step_then_two_halves(job, node, whole)


@pytest.mark.smoke
@halves
@needs(cores=2)
def test_steps_under_salloc_see_their_own_percentage(cluster, node, whole):
    """A step of the whole GPU sees 100; then two of half run at once, and each sees 50."""
    job = cluster.salloc(gres=f"mps:{whole}", node=node, cpus=2 * node.threads)

    check_whole_step_then_two_halves(job, node, whole)


@pytest.mark.smoke
@halves
@needs(cores=3)
def test_third_step_waits_until_a_share_is_released(cluster, node, whole):
    """A step that would oversubscribe the job's shares waits for one to end."""
    half, core = whole // 2, node.threads
    job = cluster.salloc(gres=f"mps:{2 * half}", node=node, cpus=3 * core)
    first, second = (job.step(gres=f"mps:{half}", cpus=core).started() for _ in "ab")
    # There is room for a third step, so what it waits for below can only be shares.
    job.step(gres="none", cpus=core).release()

    third = job.step(gres=f"mps:{half}", cpus=core)
    assert third.is_waiting()

    first.release()
    assert [seen(second), seen(third)] == [due(half, job, node)] * 2


@pytest.mark.smoke
@halves
def test_step_of_more_shares_than_its_job_is_refused(cluster, node, whole):
    """A step that asks for one share more than its job has is refused, and never runs."""
    for shares in (whole, whole // 2):
        job = cluster.salloc(gres=f"mps:{shares}", node=node)
        step = job.step(gres=f"mps:{shares + 1}")

        with pytest.raises(Refused, match="Unable to create step"):
            step.started()
        assert not step.has_run
        assert seen(job.step(gres=f"mps:{shares}")) == due(shares, job, node)
        job.release()


@pytest.mark.smoke
@needs(nodes=2)
def test_two_node_job_has_the_right_device_and_percentage_on_each(cluster, nodes):
    """A two-node job runs a task on each node, and each sees that node's device and percentage."""
    whole = min(node.shares_per_gpu("mps") for node in nodes)
    job = cluster.srun(gres=f"mps:{whole}", nodes=nodes, ntasks=2)

    assert sorted(task.node.name for task in job.tasks) == sorted(node.name for node in nodes)
    assert {task.node: seen(task) for task in job.tasks} == {
        node: due(whole, job, node) for node in nodes
    }


@pytest.mark.smoke
@needs(gpus=2, jobs=2, having={"MPS on every GPU": lambda node: all(node.shares)})
def test_gpu_job_and_mps_job_run_at_once_on_different_devices(cluster, node, whole):
    """An MPS job that is submitted from inside a GPU job runs beside it, on another GPU."""
    gpu_job = cluster.srun(gres="gpu:1", node=node).started()
    mps_job = cluster.sbatch(gres=f"mps:{whole}", node=node, inside=gpu_job).started()

    assert [gpu_job.state, mps_job.state] == ["RUNNING", "RUNNING"]
    assert set(gpu_job.allocation.gpus) & set(mps_job.allocation.shares) == set()
    assert seen(gpu_job) == {"devices": gpu_job.allocation.gpus, "percentage": None}
    assert seen(mps_job) == due(whole, mps_job, node)
    assert len({*gpu_job.devices, *mps_job.devices}) == 2
