"""Sharing: a GPU is held whole or in shares, never both, in any order of arrival and departure."""

import pytest

from atf import needs

from .support import (
    EVERY_GPU_SHARED,
    INVALID_GRES,
    TWO_SHARES,
    all_gpus,
    case,
    due,
    is_refused,
    seen,
)

pytestmark = [
    needs(jobs=4, having={**EVERY_GPU_SHARED, **TWO_SHARES}),
    pytest.mark.parametrize(
        "kind",
        [
            case(kind, id=f"{kind}-{label}", types=types, having=having, **{kind: True})
            for kind in ("mps", "shard")
            for label, types, having in (
                ("typed", 1, {}),
                ("untyped", 0, {"untyped GPUs": lambda node: not node.gpu_types}),
            )
        ],
    ),
]


@pytest.fixture
def last_gpu(cluster, node):
    """The one GPU that is left once a job holds all others whole."""
    if len(node.gpus) == 1:
        return 0
    others = cluster.srun(gres=f"gpu:{len(node.gpus) - 1}", node=node)
    (gpu,) = set(all_gpus(node)) - set(others.allocation.gpus)
    return gpu


@pytest.fixture
def check_for_double_grant(node, known_defect):
    def check(whole, sharer, *, after_a_departure=False):
        shows = not whole.is_waiting() and set(sharer.devices) <= set(whole.allocation.gpus)
        if not node.gpu_types:
            known_defect("shared-gpu-granted-whole", shows=shows)
        elif after_a_departure:
            known_defect("first-sharer-frees-gpu", shows=shows)

    return check


def test_share_waits_for_a_gpu_that_is_held_whole(cluster, node, kind, last_gpu):
    """No share of a GPU is given out while a job has it whole."""
    whole = cluster.srun(gres="gpu:1", node=node).started()
    sharer = cluster.srun(gres=f"{kind}:1", node=node)
    assert sharer.is_waiting()

    whole.release()
    assert sharer.devices == (last_gpu,)
    assert seen(sharer) == due(1, sharer, node)


def test_whole_gpu_waits_for_a_share(cluster, node, kind, last_gpu, check_for_double_grant):
    """A GPU is not given out whole while a job has a single share of it."""
    sharer = cluster.srun(gres=f"{kind}:1", node=node).started()
    whole = cluster.srun(gres="gpu:1", node=node)
    check_for_double_grant(whole, sharer)
    assert whole.is_waiting()

    sharer.release()
    assert (whole.devices, whole.percentage) == ((last_gpu,), None)


@pytest.mark.parametrize("leaves_first", [0, 1], ids=["older-leaves", "newer-leaves"])
def test_whole_gpu_waits_for_the_last_sharer(
    cluster, node, kind, last_gpu, check_for_double_grant, leaves_first
):
    """A GPU can be had whole again when its last sharer ends, and not when its first does."""
    sharers = [cluster.srun(gres=f"{kind}:1", node=node).started() for _ in "ab"]
    sharers.pop(leaves_first).release()
    whole = cluster.srun(gres="gpu:1", node=node)
    check_for_double_grant(whole, sharers[0], after_a_departure=True)
    assert whole.is_waiting()

    sharers[0].release()
    assert whole.devices == (last_gpu,)


def test_gpu_goes_back_and_forth_between_whole_and_shared(cluster, node, kind, last_gpu):
    """Neither kind of use leaves anything behind that keeps the other from the GPU."""
    for gres in (f"{kind}:{node.shares[last_gpu]}", "gpu:1") * 2:
        job = cluster.srun(gres=gres, node=node)
        assert job.devices == (last_gpu,)
        job.release()


@needs(gpus=2)
def test_whole_gpus_are_taken_from_beside_a_shared_one(cluster, node, kind, check_for_double_grant):
    """With one GPU shared, all the others can still be had whole, and only those."""
    sharer = cluster.srun(gres=f"{kind}:1", node=node).started()
    whole = cluster.srun(gres=f"gpu:{len(node.gpus) - 1}", node=node)

    check_for_double_grant(whole, sharer)
    assert tuple(sorted(whole.devices + sharer.devices)) == all_gpus(node)


def test_step_inherits_shares_that_were_asked_for_by_type(cluster, node, kind, known_defect):
    """A job may name its GPU's type when it asks for shares, and its steps inherit them."""
    name = node.gpus[0].type
    job = cluster.salloc(gres=":".join(filter(None, [kind, name, "1"])), node=node)
    step = job.step()

    if name:
        known_defect("typed-share-step-refused", shows=is_refused(step, INVALID_GRES))
    assert seen(step) == due(1, job, node)
