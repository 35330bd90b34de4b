"""Orders of events and requests in which `atf explore` caught a released Slurm out."""

import pytest

from atf import needs
from atf.slurm.gres import total

from .support import (
    EVERY_GPU_SHARED,
    NO_STEP,
    NO_SUCH_NODE,
    ONE_GPU_PER_REQUEST,
    TWO_SOCKETS,
    all_gpus,
    case,
    due,
    gpus_by_socket,
    is_refused,
    percent,
    sandbox_of,
    seen,
)


@pytest.mark.parametrize(
    "exposed",
    [
        case(False, id="typed", shape=sandbox_of("gpu:a:1,shard:4")),
        case(True, id="untyped", shape=sandbox_of("gpu:1,shard:4")),
    ],
)
@needs(shard=True, jobs=2, sandbox="it restarts the controller")
def test_shares_stay_taken_through_a_restart(cluster, node, known_defect, exposed):
    """A job that outlives a restart of the controller still counts against its GPU."""
    first = cluster.sbatch(gres=f"shard:{node.shares[0]}", node=node).started()
    cluster.provider.control.restart_controller()
    record = cluster.provider.control.wait_until_registered()[node.name]

    if exposed:
        known_defect("restart-forgets-shared-gpu", shows=not total(record.gres_used, "shard"))
    second = cluster.sbatch(gres="shard:1", node=node)
    assert second.is_waiting()

    first.release()
    assert seen(second) == due(1, second, node)


@needs(
    shape=sandbox_of(
        "gpu:2,shard:8",
        "Name=gpu File={dev}/gpu[0-1] Cores=0-1",
        "Name=shard Count=8",
        cpus=4,
        sockets=2,
    ),
    gpus=2,
    shard=True,
    jobs=2,
    having={
        **EVERY_GPU_SHARED,
        "several sockets, with all GPUs on one by Cores=": lambda node: (
            node.sockets > 1 and len(gpus_by_socket(node)) == 1
        ),
    },
)
def test_gpu_held_whole_is_not_shared_from_another_socket(cluster, node, known_defect):
    """A job whose CPUs cannot be near any GPU still gets its share of a GPU that is free."""
    whole = cluster.salloc(gres="gpu:1", cpus=node.cpus // node.sockets, node=node).started()
    sharer = cluster.salloc(gres="shard:1", node=node)

    both = set(sharer.allocation.shares) & set(whole.allocation.gpus)
    known_defect("share-of-gpu-held-whole", shows=bool(both))
    assert both == set()


def uneven(gpus, type_=""):
    return sandbox_of(
        f"{gpus},mps:400",
        f"Name=gpu {type_} File={{dev}}/gpu[0-1]",
        "Name=mps File={dev}/gpu0 Count=100",
        "Name=mps File={dev}/gpu1 Count=300",
    )


@pytest.mark.parametrize(
    "exposed",
    [
        case(False, id="typed", types=1, shape=uneven("gpu:a:2", "Type=a")),
        case(True, id="untyped", shape=uneven("gpu:2")),
    ],
)
@needs(
    mps=True,
    alone=True,
    having={
        **ONE_GPU_PER_REQUEST,
        "GPUs whose share counts differ by 2 or more": lambda node: (
            max(node.shares) - min(node.shares) > 1
        ),
    },
)
def test_largest_gpu_can_be_had_in_full(cluster, node, known_defect, exposed):
    """Where GPUs have counts of their own, an idle node grants all the shares of the largest."""
    most = max(node.shares)
    job = cluster.srun(gres=f"mps:{most}", node=node)

    if exposed:
        is_old = cluster.version < (22, 5)
        is_held_off = is_refused(job, NO_SUCH_NODE) if is_old else job.is_waiting()
        known_defect("share-of-larger-gpu-refused", shows=is_held_off)
    assert seen(job) == due(most, job, node)


@pytest.mark.parametrize(
    "kind",
    [
        case(kind, id=kind, shape=sandbox_of(f"gpu:1,{kind}:4"), **{kind: True})
        for kind in ("mps", "shard")
    ],
)
@needs(alone=True, having={"a single GPU": lambda node: len(node.gpus) == 1})
def test_exclusive_job_can_ask_for_shares(cluster, node, known_defect, kind):
    """An idle node of one GPU grants an exclusive job the shares that it asks for."""
    job = cluster.salloc(gres=f"{kind}:1", exclusive=True, node=node)

    known_defect("exclusive-share-step-refused", shows=job.allocation.gpus == (0,))
    assert job.allocation.kind == kind
    assert job.step(ntasks=1).devices == (0,)


@needs(
    shape=sandbox_of(
        "gpu:2,mps:200", settings={"SelectTypeParameters": "CR_CPU,MULTIPLE_SHARING_GRES_PJ"}
    ),
    features=("MULTIPLE_SHARING_GRES_PJ",),
    gpus=2,
    mps=True,
    having={
        **EVERY_GPU_SHARED,
        "MULTIPLE_SHARING_GRES_PJ": lambda node: node.has_setting(
            "SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ"
        ),
    },
)
def test_shares_of_several_gpus_are_at_most_100_percent(cluster, node, known_defect):
    """Shares that fit on one GPU stay there. A job that has all of every GPU has 100 percent."""
    job = cluster.srun(gres="mps:1", node=node)
    assert seen(job) == due(1, job, node)
    job.release()

    job = cluster.srun(gres=f"mps:{sum(node.shares)}", node=node)
    assert job.devices == all_gpus(node)
    added_up = {percent(sum(node.shares), of=each) for each in node.shares}
    known_defect("split-share-over-100-percent", shows=job.percentage in added_up)
    assert job.percentage == 100


@needs(shape=sandbox_of("gpu:2", count=2), nodes=2, alone=True)
def test_job_of_one_node_does_not_start_short_of_gpus(cluster, known_defect):
    """--gpus that no single node has are not granted in part to a job of one node."""
    most = max(len(node.gpus) for node in cluster.nodes.values())
    job = cluster.salloc(gpus=most + 1, nodes=1)

    is_held_off = is_refused(job, NO_SUCH_NODE) or job.is_waiting()
    granted = None if is_held_off else job.allocation.gpus
    known_defect("one-node-job-short-of-gpus", shows=bool(granted))
    assert granted is None


@pytest.mark.parametrize(
    "defect",
    [
        case(
            "overlap-step-loses-remote-gpu",
            id="one-type",
            shape=TWO_SOCKETS,
            having={"GPUs of one type": lambda node: len(node.gpu_types) < 2},
        ),
        case(
            "overlap-step-loses-remote-type",
            id="two-types",
            types=2,
            shape=sandbox_of(
                "gpu:a100:1,gpu:h100:1",
                "Name=gpu Type=a100 File={dev}/gpu0 Cores=0-2",
                "Name=gpu Type=h100 File={dev}/gpu1 Cores=3-5",
                sockets=2,
            ),
        ),
    ],
)
@needs(
    gpus=2,
    having={"GPUs on several sockets by Cores=": lambda node: len(gpus_by_socket(node)) > 1},
)
def test_overlapping_step_has_the_gpus_far_from_its_cpus(cluster, node, known_defect, defect):
    """A step inherits all of its job's GPUs, also where the job has a single CPU."""
    job = cluster.salloc(gres=f"gpu:{len(node.gpus)}", node=node)
    step = job.step(overlap=True, ntasks=1)

    known_defect(defect, shows=set() < set(step.devices) < set(all_gpus(node)))
    assert step.devices == all_gpus(node)


def has_cores(node):
    return any(item.sockets for item in node.record.gres) or node.gpus[0].cores


@pytest.mark.parametrize(
    "with_cores",
    [
        case(False, id="plain", having={"GPUs without Cores=": lambda node: not has_cores(node)}),
        case(True, id="cores", shape=TWO_SOCKETS, having={"GPUs with Cores=": has_cores}),
    ],
)
@needs(nodes=2, gpus=2)
def test_overlapping_step_has_all_the_gpus_that_it_asks_for(
    cluster, nodes, known_defect, with_cores
):
    """--gpus is a total that a step gets in full, also with --overlap on several nodes."""
    job = cluster.salloc(gres="gpu:2", nodes=nodes)
    step = job.step(overlap=True, nodes=2, ntasks=2, gpus=4)

    if with_cores:
        known_defect("overlap-step-refused-under-cores", shows=is_refused(step, NO_STEP))
    counts = [len(task.devices) for task in step.tasks]
    known_defect("overlap-step-short-of-gpus", shows=counts == [1, 2])
    assert counts == [2, 2]


@needs(nodes=2, gpus=3)
def test_overlapping_step_can_ask_for_one_gpu_a_node(cluster, nodes, known_defect):
    """A step of --overlap may ask with --gpus for as many GPUs as it has nodes."""
    job = cluster.salloc(gres="gpu:3", nodes=nodes)
    step = job.step(overlap=True, nodes=2, ntasks=2, gpus=2)

    known_defect("overlap-step-gpus-refused", shows=is_refused(step, NO_STEP))
    assert [len(task.devices) for task in step.tasks] == [1, 1]
