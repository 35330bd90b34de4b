"""What Slurm promises in variables holds on the cards themselves. See docs/gpu.md."""

import math
import time

import pytest

from atf import needs
from atf.cluster.polling import ticks
from atf.errors import CouldNotCheck, NotApplicable
from atf.gpu.inside import LOAD_SECONDS, Inside, rates
from atf.gpu.sizes import MIB
from atf.probe.probe import OCCUPIED
from atf.rules.cards.mps import PAIR

pytestmark = pytest.mark.atf_real_gpus

# What may stay of an MPS server's.
MEMORY_NOISE = 64 * MIB


@pytest.fixture(params=["one GPU", "all GPUs"])
def gpus(request, node):
    return f"gpu:{1 if request.param == 'one GPU' else len(node.gpus)}"


def start(cluster, node, gres):
    return Inside(cluster, cluster.srun(node=node, ntasks=1, gres=gres).started())


def mps(node, percent):
    """About that much of a GPU: no more, so that such shares fit together."""
    return f"mps:{max(1, node.shares_per_gpu('mps') * percent // 100)}"


def fraction_of_gpu(inside):
    ((index, shares),) = inside.job.allocation.shares.items()
    return shares / inside.job.task.node.shares[index]


def neighbours(cluster, node, *percents):
    """MPS clients on one GPU."""
    jobs = [start(cluster, node, mps(node, percent)) for percent in percents]
    if len({inside.job.allocation.devices for inside in jobs}) > 1:
        raise NotApplicable(f"{node} spreads MPS jobs over its GPUs")
    for inside in jobs:
        inside.checked()
    return jobs


def rate_of_a_whole_gpu(cluster, node):
    (inside,) = neighbours(cluster, node, 100)
    with inside.computing() as load:
        (rate,) = rates(load)
    inside.job.release()
    return rate / fraction_of_gpu(inside)


def require_sight_of(pid, usage):
    """A list of processes that lacks one that is known to be there proves nothing."""
    if pid not in (process.pid for process in usage.processes):
        raise CouldNotCheck(
            f"NVML does not list the job's own process {pid} on its GPU, but {usage.processes}; "
            "jobs in a PID namespace of their own cannot be checked"
        )


def test_job_computes_on_exactly_its_gpus(cluster, node, gpus):
    """CUDA shows a job the cards that it was given, by UUID, and each computes rightly."""
    inside = start(cluster, node, gpus)

    assert inside.computes_on() == inside.allocated()


@needs(gpus=2, jobs=2)
def test_concurrent_jobs_compute_on_different_gpus(cluster, node):
    """Jobs that run side by side each compute on their own card, and no two on the same."""
    jobs = [start(cluster, node, "gpu:1") for _ in range(min(len(node.gpus), node.max_jobs))]

    seen = [inside.computes_on() for inside in jobs]
    assert seen == [inside.allocated() for inside in jobs]
    assert len({uuid for (uuid,) in seen}) == len(jobs)


def test_no_outsider_uses_an_allocated_gpu(cluster, node, gpus):
    """A job finds no process on its GPUs, and while it uses them none but its own."""
    inside = start(cluster, node, gpus)
    before = inside.usage()
    pid = inside.leave_running()

    usage = inside.usage()
    require_sight_of(pid, usage)
    outsiders = {process.pid: process for process in before.processes + usage.processes}
    del outsiders[pid]
    assert outsiders == {}


@needs(alone=True)
@pytest.mark.parametrize("ending", ["release", "cancel"])
@pytest.mark.parametrize("kind", ["gpu", pytest.param("mps", marks=needs(mps=True))])
def test_nothing_of_a_job_stays_on_the_card(cluster, node, kind, ending):
    """After a job ends or is cancelled, the next finds neither its processes nor its memory."""
    gres = mps(node, 100) if kind == "mps" else "gpu:1"
    inside = start(cluster, node, gres)
    before = inside.usage()
    launched = time.monotonic()
    pid = inside.leave_running()
    during = inside.usage()
    require_sight_of(pid, during)
    assert during.memory - before.memory >= OCCUPIED

    getattr(inside.job, ending)()
    successor = start(cluster, node, gres)

    # An MPS server frees a client's memory a moment after the client has gone.
    for _ in ticks(2, first=0.1, longest=0.5):
        after = successor.usage()
        if after.uuids != before.uuids:
            raise CouldNotCheck(f"{successor} was given another GPU than the job before it")
        left = [process for process in after.processes if process.pid == pid]
        if not left and after.memory - before.memory <= MEMORY_NOISE:
            break
    assert left == []
    assert after.memory - before.memory <= MEMORY_NOISE
    if time.monotonic() - launched > LOAD_SECONDS:
        raise CouldNotCheck("the next job came so late that the load had ended by itself")


@needs(mps=True)
@pytest.mark.parametrize("percent", [100, 50, 25, 10])
def test_mps_job_is_held_to_its_share(cluster, node, percent):
    """An MPS job is a client of the daemon, with its share of its GPU's multiprocessors."""
    inside = start(cluster, node, mps(node, percent))

    seen, whole = inside.multiprocessors()
    granted = max(1, math.floor(round(100 * fraction_of_gpu(inside), 6)))
    assert seen == pytest.approx(whole * granted / 100, abs=PAIR)
    assert inside.computes_on() == inside.allocated()


@needs(mps=True, jobs=2)
def test_two_halves_compute_at_once_at_half_the_rate(cluster, node):
    """Two jobs of half a GPU compute at the same time, each at about half of its whole rate."""
    whole = rate_of_a_whole_gpu(cluster, node)
    first, second = neighbours(cluster, node, 50, 50)

    with first.computing() as one, second.computing() as other:
        seen = [rate / whole for rate in rates(one, other)]

    assert seen == pytest.approx([fraction_of_gpu(first), fraction_of_gpu(second)], rel=0.25)


@needs(mps=True, jobs=2)
def test_small_share_keeps_its_rate_beside_a_busy_neighbour(cluster, node):
    """A job of a tenth of a GPU keeps its rate while another loads all the rest."""
    whole = rate_of_a_whole_gpu(cluster, node)
    small, large = neighbours(cluster, node, 10, 90)
    own, of_all = small.multiprocessors()

    with small.computing() as load:
        (alone,) = rates(load)
        with large.computing() as neighbour:
            beside, neighbours_rate = rates(load, neighbour)

    # Alone it may enjoy higher clocks than a fully loaded card can keep up.
    due = min(alone, whole * own / of_all)
    assert neighbours_rate > beside
    assert beside >= 0.75 * due


@needs(mps=True, alone=True)
def test_memory_cap_holds(cluster, node):
    """Where the site caps an MPS job's memory, the job gets some, and no more than the cap."""
    (inside,) = neighbours(cluster, node, 25)

    granted, cap = inside.memory_under_cap()
    assert 0 < granted <= cap


@needs(
    shard=True,
    jobs=2,
    having={
        "two shards on a GPU": lambda node: node.shares_per_gpu("shard") >= 2,
        "shards packed onto one GPU (no LL_SHARED_GRES)": (
            lambda node: not node.has_setting("SelectTypeParameters", "LL_SHARED_GRES")
        ),
    },
)
def test_shards_land_on_the_same_gpu(cluster, node):
    """Two shard jobs compute on one and the same card, the one that each was given."""
    first, second = (start(cluster, node, "shard:1") for _ in range(2))

    assert first.computes_on() == first.allocated()
    assert second.computes_on() == second.allocated() == first.allocated()
