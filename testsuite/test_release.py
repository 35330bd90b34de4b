"""Release: devices come back however their job ends, and not before."""

import pytest

from atf import needs

from .support import EVEN_SHARES, case

pytestmark = needs(jobs=3)

kinds = pytest.mark.parametrize(
    "kind",
    [
        "gpu",
        case("mps", id="mps", mps=True, having=EVEN_SHARES),
        case("shard", id="shard", shard=True, having=EVEN_SHARES),
    ],
)


@pytest.fixture
def all_there_is(cluster, node, kind):
    """A request that leaves none of its kind on the node, once the other GPUs are held."""
    if len(node.gpus) > 1:
        cluster.srun(gres=f"gpu:{len(node.gpus) - 1}", node=node).started()
    return {"gres": f"{kind}:{1 if kind == 'gpu' else node.shares[0]}", "node": node}


@kinds
@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
def test_devices_are_released_when_a_job_ends(launch, cluster, all_there_is, ending):
    """A job that waits for another's devices gets them when that one ends, well or badly."""
    holder = launch(**all_there_is).started()
    heir = cluster.srun(**all_there_is)
    assert heir.is_waiting()

    if ending == "cancelled":
        holder.cancel()
    else:
        holder.release(exit_code=3 if ending == "failed" else 0)

    assert holder.state == ending.upper()
    assert heir.devices == holder.allocation.devices


@kinds
def test_devices_are_released_when_a_job_is_requeued(cluster, all_there_is):
    """A job that goes back to the queue gives up its devices."""
    holder = cluster.sbatch(requeue=True, **all_there_is).started()
    heir = cluster.srun(**all_there_is)
    assert heir.is_waiting()

    holder.requeue()
    assert heir.devices == holder.allocation.devices


@kinds
def test_devices_are_released_by_a_job_cancelled_with_running_steps(cluster, all_there_is):
    """What a step holds goes back with its job's."""
    holder = cluster.salloc(**all_there_is)
    holder.step().started()
    holder.cancel()

    assert cluster.srun(**all_there_is).devices == holder.allocation.devices


@kinds
def test_devices_are_not_released_while_a_job_is_suspended(cluster, all_there_is):
    """A suspended job gives up its CPUs, but keeps its devices."""
    holder = cluster.salloc(**all_there_is).started()
    holder.suspend()
    heir = cluster.srun(**all_there_is)
    assert heir.is_waiting()

    holder.resume()
    assert holder.step().devices == holder.allocation.devices
    holder.release()
    assert heir.devices == holder.allocation.devices
