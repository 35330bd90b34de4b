"""Cores: those that are kept for GPUs, and those that a job of GPUs on several sockets gets."""

import pytest

from atf import NodeShape, Shape, needs
from atf.slurm.gres import parse_ranges

from .support import NO_SUCH_NODE, asking, is_refused, sandbox_of, sockets_of

BOUND = ("Name=gpu File={dev}/gpu0 Cores=0-3", "Name=gpu File={dev}/gpu1 Cores=4-7")
BY_CORE = {"SelectTypeParameters": "CR_Core"}


def restricted(gres, *lines, **more):
    """Of each socket's four cores, two are for its GPU alone."""
    settings = {"RestrictedCoresPerGPU": "2", **more}
    node = NodeShape(1, gres, cpus=8, sockets=2, gres_conf=(*BOUND, *lines), settings=settings)
    return needs(
        shape=Shape((node,), BY_CORE),
        features=("RestrictedCoresPerGPU",),
        sandbox="RestrictedCoresPerGPU=2",
    )


def kept_cores(node):
    shown = node.record.fields.get("RestrictedCoresPerGPU", "")
    assert shown, f"{node} keeps no cores for its GPUs"
    return set(parse_ranges(shown.partition("(")[2][:-1]))


@restricted("gpu:2")
def test_job_without_gpus_never_gets_restricted_cores(cluster, node):
    """The node lists the cores that it keeps for GPUs. A job without one gets only the others."""
    kept = kept_cores(node)
    assert [len(kept & set(gpu.cores)) for gpu in node.gpus] == [2, 2]

    assert set(cluster.salloc(cpus=4, node=node).allocation.cpus) == set(range(8)) - kept
    assert is_refused(cluster.salloc(cpus=5, node=node), NO_SUCH_NODE)


@pytest.mark.parametrize("option", ["gres", "gpus", "gpus_per_task"])
@pytest.mark.parametrize(("gpus", "most"), [(1, 6), (2, 8)])
@restricted("gpu:2")
def test_gpu_job_gets_the_restricted_cores_of_its_own_gpus(cluster, node, gpus, most, option):
    """It can have those and the free ones, and no more."""
    asked = {**asking(option, str(gpus)), "ntasks": 1, "node": node}
    job = cluster.salloc(cpus=most, **asked)

    others = {
        core for gpu in node.gpus if gpu.index not in job.allocation.gpus for core in gpu.cores
    }
    assert len(job.allocation.cpus) == most
    assert set(job.allocation.cpus) & kept_cores(node) & others == set()
    if most < node.cpus:
        assert is_refused(cluster.salloc(cpus=most + 1, **asked), NO_SUCH_NODE)


@pytest.mark.parametrize(
    "asked",
    [
        {"gpus": 1, "cpus_per_gpu": 2},
        {"gpus_per_task": 1, "ntasks": 1, "cpus": 2},
        {"gres": "gpu:1", "ntasks": 2},
    ],
    ids=["per-gpu", "per-task", "tasks"],
)
@restricted("gpu:2")
def test_restricted_cores_are_there_when_all_others_are_taken(cluster, node, asked):
    """Beside a job that has every free core, a job of each GPU starts on that GPU's own."""
    cluster.salloc(cpus=4, node=node).started()

    for given in [cluster.salloc(node=node, **asked).allocation for _ in "ab"]:
        assert set(given.cpus) == kept_cores(node) & set(node.gpus[given.gpus[0]].cores)


@restricted("gpu:2", CpuSpecList="0,3,4,7")
def test_cores_of_the_system_are_not_kept_for_gpus(node, known_defect):
    """No job can have a specialised core, so a GPU's restricted cores are others."""
    known_defect("system-cores-kept-for-gpus", shows=kept_cores(node) == {0, 1, 4, 5})
    assert kept_cores(node) == {1, 2, 5, 6}


@restricted("gpu:2")
def test_exclusive_job_has_the_restricted_cores_too(cluster, node):
    """An exclusive job has every GPU, and so every core."""
    job = cluster.salloc(gres="gpu:1", exclusive=True, node=node)

    assert (job.allocation.gpus, len(job.allocation.cpus)) == ((0, 1), 8)


@restricted("gpu:2")
def test_exclusive_job_can_put_tasks_on_the_restricted_cores(cluster, node, known_defect):
    """It may ask for a task on every core, though it names only one of the GPUs."""
    job = cluster.salloc(gres="gpu:1", exclusive=True, ntasks=8, node=node)

    known_defect("restricted-cores-refuse-exclusive-job", shows=is_refused(job, NO_SUCH_NODE))
    assert len(job.allocation.cpus) == 8


@restricted("gpu:2")
def test_array_without_gpus_runs_on_the_free_cores_only(cluster, node):
    """As many elements run at once as there are cores that are not kept for GPUs."""
    jobs = cluster.array(3, cpus=2, node=node)

    assert {cpu for job in jobs[:2] for cpu in job.allocation.cpus} & kept_cores(node) == set()
    assert jobs[2].is_waiting()


@restricted("gpu:2,shard:8", "Name=shard Count=8")
@needs(shard=True, features=("restricted cores for shares",))
def test_shard_jobs_can_use_restricted_cores(cluster, node):
    """With all other cores taken, a job of shards still starts on each that is kept."""
    cluster.salloc(cpus=4, node=node).started()
    jobs = [cluster.salloc(gres="shard:1", node=node).started() for _ in range(4)]

    assert {cpu for job in jobs for cpu in job.allocation.cpus} == kept_cores(node)


two_sockets = needs(
    shape=sandbox_of(
        "gpu:2,shard:8,bandwidth:4",
        *BOUND,
        "Name=shard Count=8",
        "Name=bandwidth Count=4 Flags=CountOnly",
        count=2,
        cpus=8,
        sockets=2,
        settings=BY_CORE,
    ),
    shard=True,
    sandbox="a GPU on each of two sockets",
)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("sockets", [None, 2])
@two_sockets
def test_enforce_binding_gives_a_core_beside_each_gpu(cluster, count, sockets, known_defect):
    """A job whose GPUs lie on two sockets gets a core on each, also if it asks for one CPU."""
    options = {"gres_flags": "enforce-binding", "sockets_per_node": sockets, "cpus": 1}
    job = cluster.salloc(gres="gpu:2", nodes=count, ntasks=count, **options)

    cpus = [each.cpus for each in job.allocations.values()]
    if cpus == [(0,)] * count:
        known_defect("enforce-binding-misses-socket", shows=True)
    assert cpus == [(0, 4)] * count


@two_sockets
def test_job_without_enforce_binding_gets_only_the_cpus_that_it_asks_for(cluster, node):
    """GPUs on two sockets add no core unless binding is enforced."""
    job = cluster.salloc(gres="gpu:2", ntasks=1, cpus=1, node=node)

    assert len(job.allocation.cpus) == 1


@two_sockets
def test_more_tasks_than_the_gpus_socket_may_take_are_refused(cluster, node):
    """With enforce-binding and --ntasks-per-socket, one GPU's socket must hold all tasks."""
    options = {"gres_flags": "enforce-binding", "ntasks_per_socket": 1, "ntasks": 2}

    assert is_refused(cluster.salloc(gres="gpu:1", node=node, **options), NO_SUCH_NODE)


@pytest.mark.parametrize(
    "asked",
    [
        {"gres": "gpu:1"},
        {"gpus": 1, "ntasks": 2},
        {"gres": "shard:1"},
        {"gres": "shard:1", "gres_flags": "enforce-binding", "ntasks": 1, "cpus": 1},
    ],
    ids=["gres", "gpus", "shard", "enforced-shard"],
)
@two_sockets
def test_job_gets_the_gpu_beside_the_free_cores(cluster, node, asked):
    """With one socket full, a job gets the GPU of the other, though the first is idle too."""
    full = cluster.salloc(cpus=4, distribution="block:block", node=node)
    (socket,) = sockets_of(full.allocation, node)

    assert cluster.salloc(node=node, **asked).allocation.devices == (1 - socket,)


@pytest.mark.parametrize("distribution", ["block:block", "block:cyclic"])
@two_sockets
def test_counted_gres_leaves_the_cpus_where_they_were(cluster, node, distribution, known_defect):
    """A job has the same cores with a GRES that is only counted as without it."""
    cpus = []
    for gres in (None, "bandwidth:1"):
        job = cluster.salloc(gres=gres, ntasks=4, distribution=distribution, node=node)
        cpus.append(job.allocation.cpus)
        job.release()

    if distribution == "block:block":
        known_defect("counted-gres-moves-cpus", shows=cpus == [(0, 1, 2, 3), (0, 1, 4, 5)])
    assert cpus[1] == cpus[0]


@needs(shape=sandbox_of("gpu:4", cpus=2), gpus=4, sandbox="a node of more GPUs than CPUs")
def test_overcommit_does_not_stack_tasks_that_each_have_a_gpu(cluster, node):
    """--overcommit does not help a job of more tasks with a GPU each than there are CPUs."""
    job = cluster.salloc(gpus_per_task=1, ntasks=4, overcommit=True, node=node)

    assert is_refused(job, NO_SUCH_NODE) or job.is_waiting()
