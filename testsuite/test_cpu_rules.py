"""Settings and options about CPUs and memory hold for a job that has GPUs too."""

from dataclasses import replace

import pytest

from atf import Shape, needs

from .support import NO_SUCH_NODE, TWO_SOCKETS, is_refused, sockets_of

pytestmark = needs(sandbox="settings and partitions of its own")


def site(select, *partitions, threads=1, node=None, **settings):
    """One node with two sockets, each of four cores and two GPUs."""
    only = replace(
        TWO_SOCKETS.nodes[0], count=1, cpus=8 * threads, threads=threads, settings=node or {}
    )
    names = ("main Default=YES", *partitions)
    return Shape(
        (only,),
        {"SelectTypeParameters": select, **settings},
        partitions=[f"PartitionName={each} Nodes=ALL" for each in names],
    )


def is_held_back(job):
    """It is then cancelled, or Slurm would keep the node for it."""
    waits = job.is_waiting()
    job.cancel()
    return waits


_PARTITIONS = site(
    "CR_Core_Memory",
    "cpu MaxCPUsPerNode=6",
    "sockets SelectTypeParameters=CR_Socket_Memory",
    "whole OverSubscribe=EXCLUSIVE",
)


@needs(shape=_PARTITIONS)
def test_max_cpus_per_node_leaves_cpus_for_gpu_jobs(cluster):
    """The jobs of a limited partition together stop at its limit. A GPU job gets the rest."""
    for cpus in (4, 2):
        cluster.salloc(partition="cpu", cpus=cpus).started()
    assert is_held_back(cluster.salloc(partition="cpu", cpus=1))

    assert len(cluster.salloc(gres="gpu:1", cpus=2).allocation.cpus) == 2


@needs(shape=site("CR_Core", "cpu MaxCPUsPerSocket=3"), features=("MaxCPUsPerSocket that counts",))
def test_max_cpus_per_socket_leaves_a_cpu_beside_each_gpu(cluster, node):
    """When a limited partition is full, a bound GPU job still starts on either socket."""
    cluster.salloc(partition="cpu", ntasks=6).started()
    assert is_held_back(cluster.salloc(partition="cpu", ntasks=1))

    options = {"gres": "gpu:2", "gres_flags": "enforce-binding", "ntasks": 1, "cpus": 1}
    jobs = [cluster.salloc(**options).started() for _ in "ab"]
    assert sorted(sockets_of(job.allocation, node) for job in jobs) == [[0], [1]]


@needs(shape=_PARTITIONS)
def test_partition_can_give_out_whole_sockets(cluster, node):
    """Its job of one GPU has the four cores of that GPU's socket, and leaves the other."""
    given = cluster.salloc(partition="sockets", gres="gpu:1", ntasks=1).allocation

    assert given.cpus == node.gpus[given.gpus[0]].cores
    assert len(cluster.salloc(gres="gpu:1", cpus=4).allocation.cpus) == 4


@needs(shape=_PARTITIONS)
def test_job_of_an_exclusive_partition_waits_for_the_whole_node(cluster):
    """It does not start beside another partition's job, and no other job starts beside it."""
    first = cluster.salloc(gres="gpu:1").started()
    whole = cluster.salloc(partition="whole", gres="gpu:1")
    assert whole.is_waiting()

    first.release()
    assert (len(whole.allocation.gpus), len(whole.allocation.cpus)) == (4, 8)
    assert cluster.salloc().is_waiting()


@needs(shape=_PARTITIONS)
def test_job_of_all_memory_waits_beside_free_gpus(cluster, node):
    """--mem=0 is all of a node's memory, so such a job starts only when no other has any."""
    first = cluster.salloc(gres="gpu:1", mem=100).started()
    job = cluster.salloc(gres="gpu:1", mem=0)
    assert job.is_waiting()

    first.release()
    assert job.allocation.memory == node.memory


@needs(shape=_PARTITIONS)
def test_overcommitted_tasks_share_the_gpus_of_their_node(cluster):
    """With --overcommit a job has more tasks than the node has CPUs, and each sees its GPUs."""
    job = cluster.srun(gres="gpu:2", ntasks=10, overcommit=True, mem=100)

    assert [task.devices for task in job.tasks] == [job.allocation.gpus] * 10


@pytest.mark.parametrize(
    ("options", "cores"),
    [
        ({"gres": "gpu:1", "ntasks": 3}, 3),
        ({"gpus_per_task": 1, "ntasks": 3}, 3),
        ({"gpus_per_task": 1, "ntasks": 2, "cpus": 3}, 4),
    ],
    ids=["gres", "per-task", "wide-tasks"],
)
@needs(shape=site("CR_Core", threads=2))
def test_tasks_that_may_not_share_a_core_get_cores_of_their_own(cluster, options, cores):
    """With --ntasks-per-core=1, a GPU job has whole cores for each task, and no more."""
    job = cluster.salloc(ntasks_per_core=1, **options)

    assert len(job.allocation.cpus) == 2 * cores


@needs(shape=site("CR_Core,CR_ONE_TASK_PER_CORE", threads=2))
def test_one_task_per_core_holds_for_tasks_with_a_gpu_each(cluster):
    """Four tasks have four cores, though two would have a thread for each."""
    given = cluster.salloc(gpus_per_task=1, ntasks=4).allocation

    assert (len(given.gpus), len(given.cpus)) == (4, 8)


@needs(shape=site("CR_Core", "twice OverSubscribe=FORCE:2"))
def test_oversubscribed_cpus_take_so_many_gpu_jobs_and_come_back(cluster):
    """Two jobs of all CPUs run at once, on different GPUs. A third starts only when one ends."""
    asked = {"partition": "twice", "gres": "gpu:1", "cpus": 8}
    jobs = [cluster.salloc(**asked).started() for _ in "ab"]
    for ending in (0, 1):
        jobs.append(cluster.salloc(**asked))
        assert jobs[-1].is_waiting()
        jobs[ending].release()
        assert len(jobs[-1].allocation.cpus) == 8


_SPECIALISED = site("CR_Core", node={"CpuSpecList": "0,7"}, AllowSpecResourcesUsage="YES")


@needs(shape=_SPECIALISED)
def test_gpu_job_gets_no_specialised_core(cluster):
    """It can have all the others."""
    assert cluster.salloc(gres="gpu:4", ntasks=6).allocation.cpus == (1, 2, 3, 4, 5, 6)
    assert is_refused(cluster.salloc(gres="gpu:1", ntasks=7, nodes=1), NO_SUCH_NODE)


@pytest.mark.parametrize(("gpus", "spared"), [(4, 0), (4, 3), (1, 1)])
@needs(shape=_SPECIALISED)
def test_job_of_core_spec_has_all_gpus_and_all_other_cores(cluster, gpus, spared, known_defect):
    """--core-spec overrides the node's own count, and makes the job exclusive."""
    given = cluster.salloc(gres=f"gpu:{gpus}", core_spec=spared).allocation

    if gpus == 1:
        known_defect("core-spec-keeps-to-one-socket", shows=given.cpus == (4, 5, 6, 7))
    assert (len(given.gpus), len(given.cpus)) == (4, 8 - spared)


@pytest.mark.parametrize("flags", [None, "disable-binding"])
@needs(shape=site("CR_Core,ENFORCE_BINDING_GRES"), features=("ENFORCE_BINDING_GRES",))
def test_site_can_enforce_binding_by_default(cluster, flags):
    """Then a job of one GPU has at most the cores of its socket, unless it disables binding."""
    job = cluster.salloc(gres="gpu:1", ntasks=5, nodes=1, gres_flags=flags)

    assert is_refused(job, NO_SUCH_NODE) is (flags is None)
