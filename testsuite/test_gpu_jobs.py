"""GPU jobs: each way of asking for whole GPUs gives that many, of that type, in that place."""

from collections import Counter

import pytest

from atf import Refused, needs
from atf.cluster.limits import amount

from .support import (
    INVALID_GRES,
    NO_SUCH_NODE,
    TWO_SOCKETS,
    all_gpus,
    asking,
    devices_by_node,
    gpus_by_socket,
    granted_by_node,
    is_refused,
    on_two_sockets,
)

pytestmark = needs(gpus=1)


def counts(job):
    return sorted(len(allocation.gpus) for allocation in job.allocations.values())


def types(allocation):
    return Counter(allocation.gpu_types.values())


def test_job_that_asks_for_no_gpu_sees_no_device(launch, node):
    """A job gets no GPU unless it asks for one."""
    job = launch(node=node)

    assert job.allocation.devices == ()
    assert [task.devices for task in job.work()] == [()]


@pytest.mark.parametrize("option", ["gres", "gpus", "gpus_per_node"])
@needs(gpus=2)
def test_job_sees_exactly_the_devices_that_it_was_given(launch, node, typed, option):
    """A job of one GPU gets one, and its tasks see that one and no other."""
    job = launch(node=node, **asking(option, f"{typed}1"))

    assert counts(job) == [1]
    assert devices_by_node(job.work()) == granted_by_node(job)


def test_gres_without_a_count_is_one_gpu(launch, node, typed):
    """The count of --gres defaults to 1."""
    job = launch(gres=f"gpu:{typed}".rstrip(":"), node=node)

    assert counts(job) == [1]


def test_job_can_have_all_devices_of_a_node(launch, node):
    """Every GPU that a node advertises can be had, all in one job."""
    job = launch(gres=f"gpu:{len(node.gpus)}", node=node)

    assert job.allocation.gpus == all_gpus(node)
    assert [task.devices for task in job.work()] == [all_gpus(node)]


@pytest.mark.parametrize("option", ["gres", "gpus_per_node"])
@needs(nodes=2, gpus=2)
def test_per_node_request_gives_devices_on_each_node(launch, nodes, typed, option):
    """--gres and --gpus-per-node count per node."""
    job = launch(nodes=nodes, **asking(option, f"{typed}2"))

    assert counts(job) == [2, 2]
    assert devices_by_node(job.work()) == granted_by_node(job)


@pytest.mark.parametrize(("gpus", "split"), [(2, [1, 1]), (3, [1, 2])])
@needs(nodes=2, gpus=2)
def test_gpus_counts_for_the_job_with_one_on_every_node(launch, nodes, typed, gpus, split):
    """--gpus is the job's total, and every node has at least one of them."""
    job = launch(gpus=f"{typed}{gpus}", nodes=nodes)

    assert counts(job) == split
    assert devices_by_node(job.work()) == granted_by_node(job)


@needs(gpus=2, cpus=2)
def test_gpus_per_task_gives_each_task_its_own_device(launch, node, typed, known_defect):
    """--gpus-per-task allocates that many for each task, and binds them to it."""
    job = launch(gpus_per_task=f"{typed}1", ntasks=2, node=node)
    assert counts(job) == [2]

    devices = sorted(task.devices for task in job.work())
    if typed:
        known_defect("typed-gpus-per-task-hides-devices", shows=devices == [(), ()])
        known_defect("typed-gpus-per-task-unbound", shows=devices == [job.allocation.gpus] * 2)
    assert devices == [(gpu,) for gpu in job.allocation.gpus]


@needs(nodes=2, gpus=2)
def test_gpus_per_task_on_two_nodes(launch, nodes, typed):
    """Two tasks of two GPUs on two nodes each see both GPUs of their own node."""
    job = launch(gpus_per_task=f"{typed}2", ntasks=2, nodes=nodes)

    assert counts(job) == [2, 2]
    assert {task.node.name: task.devices for task in job.work()} == granted_by_node(job)


@needs(gpus=2, cpus=2)
def test_gpus_stands_in_for_the_task_count_of_gpus_per_task(cluster, node):
    """With --gpus, --gpus-per-task needs no --ntasks."""
    job = cluster.salloc(gpus=2, gpus_per_task=1, nodelist=node)

    assert counts(job) == [2]


@needs(shape=TWO_SOCKETS, having=on_two_sockets(each=1), alone=True)
def test_gpus_per_socket_gives_devices_on_each_socket(launch, node):
    """--gpus-per-socket counts for each of the sockets that --sockets-per-node asks for."""
    job = launch(gpus_per_socket=1, sockets_per_node=2, cpus=2 * node.threads, node=node)

    granted = set(job.allocation.gpus)
    assert [len(granted & set(gpus)) for gpus in gpus_by_socket(node).values()] == [1, 1]
    assert devices_by_node(job.work()) == granted_by_node(job)


@needs(types=2, gpus=4)
def test_typed_request_gets_only_devices_of_that_type(launch, node):
    """Asking for all GPUs of one type gives exactly the devices that have it."""
    name = node.gpu_types[-1]
    of_type = tuple(gpu.index for gpu in node.gpus if gpu.type == name)
    job = launch(gres=f"gpu:{name}:{len(of_type)}", node=node)

    assert types(job.allocation) == {name: len(of_type)}
    assert [task.devices for task in job.work()] == [job.allocation.gpus]
    if node.gpus[0].file:  # only gres.conf tells which device has which type
        assert job.allocation.gpus == of_type


@pytest.mark.parametrize("option", ["gres", "gpus", "gpus_per_node"])
@needs(types=2, gpus=4)
def test_job_can_ask_for_several_types(launch, node, option):
    """A list of types gives the count of each."""
    wanted = node.gpu_types[:2]
    job = launch(node=node, cpus=1, **asking(option, *(f"{name}:1" for name in wanted)))

    assert types(job.allocation) == dict.fromkeys(wanted, 1)
    assert devices_by_node(job.work()) == granted_by_node(job)


@needs(gpus=2, jobs=3)
def test_concurrent_jobs_see_different_devices(launch, cluster, node):
    """Jobs that run at once never have the same GPU, and one too many waits for its turn."""
    first = launch(gres="gpu:1", node=node).started()
    second = cluster.srun(gres=f"gpu:{len(node.gpus) - 1}", node=node)
    (task,) = first.work()
    assert tuple(sorted(task.devices + second.devices)) == all_gpus(node)

    third = cluster.srun(gres="gpu:1", node=node)
    assert third.is_waiting()

    first.release()
    assert third.devices == task.devices


@needs(alone=True, whole_nodes_too=True)
def test_exclusive_job_has_all_gpus_and_no_shares(launch, node):
    """--exclusive takes every GPU of the node, whatever was asked for, and no MPS or shards."""
    job = launch(exclusive=True, node=node)

    assert (job.allocation.gpus, job.allocation.shares) == (all_gpus(node), {})


@needs(gpus=2, cores=4)
def test_cpus_per_gpu_scales_the_cpus(launch, node, typed):
    """--cpus-per-gpu gives that many CPUs for each GPU."""
    each = 2 * node.threads
    job = launch(gres=f"gpu:{typed}2", cpus_per_gpu=each, node=node)

    assert counts(job) == [2]
    if node.max_jobs == node.cores:  # CR_Socket rounds up to whole sockets
        assert len(job.allocation.cpus) == 2 * each
    assert len(job.allocation.cpus) >= 2 * each


@needs(types=2, gpus=4, cores=4)
def test_cpus_per_gpu_counts_the_gpus_of_all_types(cluster, node, known_defect):
    """--cpus-per-gpu also serves a job of several types."""
    each, gres = 2 * node.threads, ",".join(f"gpu:{name}:1" for name in node.gpu_types[:2])
    job = cluster.salloc(gres=gres, cpus_per_gpu=each, node=node)

    known_defect("cpus-per-gpu-refuses-several-types", shows=is_refused(job, NO_SUCH_NODE))
    if len(job.allocation.cpus) == each:
        known_defect("cpus-per-gpu-short-on-a-node", shows=True)
    assert len(job.allocation.cpus) >= 2 * each


@pytest.mark.parametrize("gpus", [1, 2])
@needs(gpus=2, shape=TWO_SOCKETS, having={"memory as a resource": lambda node: node.tracks_memory})
def test_mem_per_gpu_scales_the_memory(launch, node, gpus):
    """--mem-per-gpu gives that much memory for each GPU."""
    job = launch(gres=f"gpu:{gpus}", mem_per_gpu=200, node=node)

    assert job.allocation.memory == 200 * gpus


@pytest.mark.parametrize("given", [{"gpus": 2}, {"ntasks": 4}], ids=["from-gpus", "from-tasks"])
@needs(gpus=2, cores=4)
def test_ntasks_per_gpu_derives_tasks_or_gpus(launch, node, given):
    """--ntasks-per-gpu gives the tasks from the GPUs, or the GPUs from the tasks."""
    job = launch(ntasks_per_gpu=2, node=node, **given)

    assert counts(job) == [2]
    assert Counter(task.devices for task in job.work()) == {(g,): 2 for g in job.allocation.gpus}


@needs(gpus=2, jobs=2, having={"job arrays": lambda node: amount(node, "MaxArraySize") >= 2})
def test_array_elements_have_their_own_devices(cluster, node, typed):
    """Each element of an array gets what the array asked for, and not another's."""
    jobs = cluster.array(2, gres=f"gpu:{typed}1", node=node)

    assert [job.devices for job in jobs] == [job.allocation.gpus for job in jobs]
    assert len({job.devices for job in jobs}) == 2


@needs(
    nodes=2, gpus=2, having={"backfill": lambda n: n.has_setting("SchedulerType", "sched/backfill")}
)
def test_heterogeneous_components_have_their_own_devices(cluster, nodes, typed):
    """Each component of a heterogeneous job gets its own request, and its steps see that."""
    jobs = cluster.heterogeneous(
        {"gres": f"gpu:{typed}1", "node": nodes[0]}, {"gres": f"gpu:{typed}2", "node": nodes[1]}
    )

    assert [counts(job) for job in jobs] == [[1], [2]]
    assert [devices_by_node(job.work()) for job in jobs] == [granted_by_node(job) for job in jobs]


def test_more_gpus_than_the_node_has_are_refused(launch, node):
    """A job that no node could ever hold is refused at submission."""
    with pytest.raises(Refused, match=NO_SUCH_NODE):
        launch(gres=f"gpu:{len(node.gpus) + 1}", node=node).started()


def test_unknown_gpu_type_is_refused(launch, node):
    """A type that the node does not have is never met with another."""
    with pytest.raises(Refused, match=f"{NO_SUCH_NODE}|{INVALID_GRES}"):
        launch(gres="gpu:no_such_type:1", node=node).started()


@needs(nodes=2)
def test_fewer_gpus_than_nodes_are_refused(launch, nodes):
    """--gpus must leave at least one GPU for every node."""
    with pytest.raises(Refused, match=f"{INVALID_GRES}|{NO_SUCH_NODE}"):
        launch(gpus=1, nodes=nodes).started()


CONFLICTS = {
    "per-socket-without-sockets": {"gpus_per_socket": 1},
    "per-task-without-tasks": {"gpus_per_task": 1},
    "cpus-per-gpu-and-per-task": {"gpus": 1, "cpus_per_gpu": 1, "cpus": 1},
    "mem-per-gpu-and-mem": {"gpus": 1, "mem_per_gpu": 100, "mem": 100},
    "mem-per-gpu-and-per-cpu": {"gpus": 1, "mem_per_gpu": 100, "mem_per_cpu": 100},
    "ntasks-per-gpu-and-gpus-per-task": {"ntasks_per_gpu": 1, "gpus_per_task": 1, "ntasks": 1},
    "ntasks-per-gpu-and-gpus-per-socket": {
        "ntasks_per_gpu": 1,
        "gpus_per_socket": 1,
        "sockets_per_node": 1,
    },
    "ntasks-per-gpu-and-per-node": {"ntasks_per_gpu": 1, "ntasks_per_node": 2, "gpus": 1},
    "per-node-above-total": {"gpus": 1, "gpus_per_node": 2},
}


@pytest.mark.parametrize("options", CONFLICTS.values(), ids=CONFLICTS)
@needs(gpus=2, cpus=2)
def test_conflicting_options_are_refused(launch, node, options):
    """Options that contradict each other, or lack one that they need, are refused."""
    with pytest.raises(Refused, match=f"mutually exclusive|{INVALID_GRES}"):
        launch(nodelist=node, **options).started()


@needs(types=1, gpus=2)
def test_typed_and_untyped_request_together_are_refused(launch, node):
    """One job cannot ask for GPUs both with and without a type."""
    with pytest.raises(Refused, match="Invalid GRES specification|" + INVALID_GRES):
        launch(gres=f"gpu:1,gpu:{node.gpu_types[0]}:1", node=node).started()
