"""Shards: a GPU is divided into equal parts that jobs hold, with nothing to keep them apart."""

import pytest

from atf import Refused, needs

from .share_checks import check_third_step_waits, share_checks
from .support import (
    EVEN_SHARES,
    NO_STEP,
    NO_SUCH_NODE,
    ONE_GPU_PER_REQUEST,
    TWO_SHARES,
    case,
    due,
    is_refused,
    sandbox_of,
    seen,
)

pytestmark = needs(shard=True)


class TestShares(share_checks("shard")):
    """What shards have in common with MPS."""


@pytest.fixture
def whole(node):
    return node.shares_per_gpu("shard")


def with_parameter(name):
    return needs(
        gpus=2,
        features=(name,),
        shape=sandbox_of("gpu:2,shard:16", settings={"SelectTypeParameters": f"CR_Core,{name}"}),
        having={
            f"{name} in SelectTypeParameters": lambda n: n.has_setting(
                "SelectTypeParameters", name
            ),
            **EVEN_SHARES,
            **TWO_SHARES,
        },
    )


def test_shard_job_has_the_device_variables_of_a_gpu_job(launch, node):
    """A shard job finds its GPU in the same variables as a job of a whole GPU."""
    job = launch(gres="shard:1", node=node)
    (task,) = job.work()

    assert task.devices == tuple(job.allocation.shares)
    assert {name: task.env.get(name) for name in node.device_variables} == dict.fromkeys(
        node.device_variables, task.env[task.device_variable]
    )


@needs(cores=3, having=TWO_SHARES)
def test_third_step_waits_until_shards_are_released(allocate, node):
    """Each step is told its own shard count, and one that does not fit waits for another."""
    check_third_step_waits(allocate, node, "shard")


@needs(having=TWO_SHARES)
def test_step_of_more_shards_than_its_job_is_refused(allocate, node, whole):
    """A step that asks for one shard more than its job has is refused, and never runs."""
    step = allocate(gres=f"shard:{whole // 2}", node=node).step(gres=f"shard:{whole // 2 + 1}")

    with pytest.raises(Refused, match=NO_STEP):
        step.started()
    assert not step.has_run


@needs(nodes=2)
def test_two_node_job_has_the_right_device_and_shards_on_each(launch, nodes):
    """A two-node job has its shards on each node, and each task sees those of its own."""
    whole = min(node.shares_per_gpu("shard") for node in nodes)
    job = launch(gres=f"shard:{whole}", nodes=nodes, ntasks=2)

    assert {task.node: seen(task) for task in job.work()} == {
        node: due(whole, job, node) for node in nodes
    }


@needs(gpus=2, jobs=2, having={**EVEN_SHARES, **ONE_GPU_PER_REQUEST})
def test_every_gpu_serves_shards_at_once(cluster, node, whole):
    """Unlike MPS, shards are handed out on all of a node's GPUs at the same time."""
    jobs = [cluster.srun(gres=f"shard:{whole}", node=node).started() for _ in "ab"]

    assert [seen(job) for job in jobs] == [due(whole, job, node) for job in jobs]
    assert len({job.devices for job in jobs}) == 2


@needs(
    jobs=4,
    gpus=2,
    having={
        **EVEN_SHARES,
        **ONE_GPU_PER_REQUEST,
        "3 shards per GPU": lambda node: node.shares[0] >= 3,
    },
)
def test_leftovers_of_two_gpus_are_not_added_up(cluster, node, whole):
    """With one shard left on each of two GPUs, a job of two waits."""
    if len(node.gpus) > 2:
        cluster.srun(gres=f"gpu:{len(node.gpus) - 2}", node=node).started()
    first, _ = (cluster.srun(gres=f"shard:{whole - 1}", node=node).started() for _ in "ab")
    job = cluster.srun(gres="shard:2", node=node)
    assert job.is_waiting()

    first.release()
    assert seen(job) == due(2, first, node)


@with_parameter("MULTIPLE_SHARING_GRES_PJ")
def test_multiple_sharing_lets_a_job_span_gpus(launch, node, whole):
    """With MULTIPLE_SHARING_GRES_PJ, a job of more shards than one GPU has gets several GPUs."""
    job = launch(gres=f"shard:{whole + 1}", node=node)
    (task,) = job.work()

    assert sum(job.allocation.shares.values()) == whole + 1
    assert len(job.allocation.shares) >= 2
    assert (task.devices, task.shards) == (job.allocation.devices, whole + 1)


@with_parameter("MULTIPLE_SHARING_GRES_PJ")
@needs(cpus=2, features=("--tres-per-task",))
def test_one_task_per_sharing_gives_each_task_its_own_gpu(cluster, node):
    """With --gres-flags=one-task-per-sharing, no two tasks have shards of the same GPU."""
    job = cluster.srun(
        tres_per_task="gres/shard:1", ntasks=2, gres_flags="one-task-per-sharing", node=node
    )

    assert list(job.allocation.shares.values()) == [1, 1]
    assert sorted(task.devices for task in job.tasks) == [(gpu,) for gpu in job.allocation.devices]


@with_parameter("MULTIPLE_SHARING_GRES_PJ")
@pytest.mark.parametrize("binding", ["per_task", "none"])
@needs(cpus=2, alone=True, features=("--tres-bind",))
def test_shards_are_bound_per_task_or_not_at_all(cluster, node, whole, binding):
    """per_task gives each task the GPU of its own shards, and none lets it see all of the job's."""
    bind = f"gres/shard:per_task:{whole}" if binding == "per_task" else "gres/shard:none"
    job = cluster.srun(gres=f"shard:{2 * whole}", ntasks=2, tres_bind=bind, node=node)

    gpus = job.allocation.devices
    expected = [(gpu,) for gpu in gpus] if binding == "per_task" else [gpus, gpus]
    assert sorted(task.devices for task in job.tasks) == expected


@with_parameter("MULTIPLE_SHARING_GRES_PJ")
@needs(
    jobs=4, features=("--tres-per-task",), having={"4 shards per GPU": lambda n: n.shares[0] >= 4}
)
def test_shards_of_a_task_come_from_one_gpu(cluster, node, whole):
    """A GPU with too few shards left for a task is passed over."""
    first = cluster.salloc(gres=f"shard:{whole - 1}", node=node).started()
    job = cluster.srun(tres_per_task="gres/shard:2", ntasks=2, node=node)

    assert not set(job.allocation.shares) & set(first.allocation.shares)
    assert sum(job.allocation.shares.values()) == 4


@with_parameter("LL_SHARED_GRES")
@needs(jobs=2)
def test_ll_shared_gres_picks_the_least_loaded_gpu(cluster, node):
    """With LL_SHARED_GRES, a second job goes to an idle GPU although the first has room."""
    jobs = [cluster.srun(gres="shard:1", node=node).started() for _ in "ab"]

    assert len({job.devices for job in jobs}) == 2


@pytest.mark.parametrize(("flags", "gpus"), [(None, 2), ("multiple-tasks-per-sharing", 1)])
@needs(
    features=("ONE_TASK_PER_SHARING_GRES",),
    shape=sandbox_of(
        "gpu:2,shard:16",
        settings={
            "SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ,ONE_TASK_PER_SHARING_GRES"
        },
    ),
    sandbox="ONE_TASK_PER_SHARING_GRES",
)
def test_site_can_give_each_task_its_own_gpu_by_default(cluster, flags, gpus):
    """Then two tasks have shards of two GPUs, unless their job says that they may share one."""
    job = cluster.srun(tres_per_task="gres/shard:1", ntasks=2, gres_flags=flags)

    assert len(job.allocation.shares) == len({task.devices for task in job.tasks}) == gpus


@pytest.mark.parametrize(
    ("each", "by_gpu"),
    [
        case(4, [8], id="one-gpu", shape=sandbox_of("gpu:2,shard:16")),
        pytest.param(4, [8, 8], marks=with_parameter("MULTIPLE_SHARING_GRES_PJ")),
        pytest.param(5, [5, 5], marks=with_parameter("MULTIPLE_SHARING_GRES_PJ")),
    ],
)
@needs(features=("--tres-bind",), sandbox="GPUs of eight shards")
def test_as_many_tasks_fit_as_whole_gpus_have_shards_for(cluster, node, each, by_gpu):
    """A task's shards lie on one GPU, and its job's on several only if the site allows that."""
    tasks, asked = sum(by_gpu) // each, {"tres_per_task": f"gres/shard:{each}", "node": node}

    assert is_refused(cluster.salloc(ntasks=tasks + 1, **asked), NO_SUCH_NODE)
    assert list(cluster.salloc(ntasks=tasks, **asked).allocation.shares.values()) == by_gpu
