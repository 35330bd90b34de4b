"""MPS: a GPU is divided into shares, and each job and step is told its part as a percentage.

The variables alone would pass without an MPS daemon, so the smoke tests also ask real cards.
"""

import os

import pytest

from atf import Refused, needs
from atf.jobs.devices import finish, survey, why_not_asked

from .share_checks import check_third_step_waits, share_checks
from .support import (
    EVEN_SHARES,
    EVERY_GPU_SHARED,
    NO_STEP,
    TWO_SHARES,
    case,
    due,
    recording_scripts,
    sandbox_of,
    seen,
    told,
)

pytestmark = needs(mps=True)


@pytest.fixture
def whole(node):
    """The shares on one GPU. Where a node's GPUs differ, those of the smallest."""
    return node.shares_per_gpu("mps")


def check_cards(cluster, *holders):
    """Where there are cards, the driver must agree with Slurm."""
    __tracebackhide__ = True
    tasks = [task for holder in holders for task in holder.tasks]
    for task in tasks:
        finish(survey(task))
    if None in [why_not_asked(cluster, task.node) for task in tasks]:
        from atf.gpu.inspection import Cards  # a run without cards loads none of that

        Cards(cluster).check(*holders)


# The smoke tests' order spreads the other jobs between the three that wait for a scheduler's tick.
@pytest.mark.smoke
def test_job_of_a_whole_gpu_sees_its_device_at_100_percent(cluster, node, whole):
    """A job of all of a GPU's shares runs where it asked to, and sees that GPU at 100 percent."""
    job = cluster.srun(gres=f"mps:{whole}", node=node)

    assert job.task.node == node
    assert list(job.allocation.shares.values()) == [whole]
    assert seen(job) == due(whole, job, node)
    check_cards(cluster, job)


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
    check_cards(cluster, job)


def check_whole_step_then_two_halves(cluster, job, node, whole):
    half = whole // 2
    for overlap in (True, False):
        step = job.step(gres=f"mps:{whole}", cpus=node.threads, overlap=overlap)
        assert seen(step) == due(whole, job, node)
        step.release()

        steps = [job.step(gres=f"mps:{half}", cpus=node.threads, overlap=overlap) for _ in "ab"]
        assert [seen(step) for step in steps] == [due(half, job, node)] * 2
        if not overlap:
            check_cards(cluster, *steps)
        for step in steps:
            step.release()


@pytest.mark.smoke
@needs(cores=2, having=TWO_SHARES)
def test_steps_under_sbatch_see_their_own_percentage(cluster, node, whole):
    """A step of the whole GPU sees 100; then two of half run at once, and each sees 50."""
    job = cluster.sbatch(gres=f"mps:{whole}", node=node, cpus=2 * node.threads)

    assert seen(job) == due(whole, job, node)
    check_whole_step_then_two_halves(cluster, job, node, whole)


@pytest.mark.smoke
@needs(having=TWO_SHARES)
def test_step_of_more_shares_than_its_job_is_refused(cluster, node, whole):
    """A step that asks for one share more than its job has is refused, and never runs."""
    for shares in (whole, whole // 2):
        job = cluster.salloc(gres=f"mps:{shares}", node=node)
        step = job.step(gres=f"mps:{shares + 1}")

        with pytest.raises(Refused, match=NO_STEP):
            step.started()
        assert not step.has_run
        assert seen(job.step(gres=f"mps:{shares}")) == due(shares, job, node)
        job.release()


@pytest.mark.smoke
@needs(cores=3, having=TWO_SHARES)
def test_third_step_waits_until_a_share_is_released(cluster, node):
    """A step that would oversubscribe the job's shares waits for one to end."""
    check_third_step_waits(cluster.sbatch, node, "mps")


@pytest.mark.smoke
@needs(cores=2, having=TWO_SHARES)
def test_steps_under_salloc_see_their_own_percentage(cluster, node, whole):
    """A step of the whole GPU sees 100; then two of half run at once, and each sees 50."""
    job = cluster.salloc(gres=f"mps:{whole}", node=node, cpus=2 * node.threads)

    check_whole_step_then_two_halves(cluster, job, node, whole)


@pytest.mark.smoke
@needs(gpus=2, jobs=2, having=EVERY_GPU_SHARED)
def test_gpu_job_and_mps_job_run_at_once_on_different_devices(cluster, node, whole):
    """An MPS job that is submitted from inside a GPU job runs beside it, on another GPU."""
    # srun is quicker, but its task would find no sbatch in a site's container.
    submit = cluster.sbatch if cluster.provider.site.container else cluster.srun
    gpu_job = submit(gres="gpu:1", node=node).started()
    mps_job = cluster.sbatch(gres=f"mps:{whole}", node=node, inside=gpu_job).started()

    assert [gpu_job.state, mps_job.state] == ["RUNNING", "RUNNING"]
    assert set(gpu_job.allocation.gpus) & set(mps_job.allocation.shares) == set()
    assert (gpu_job.devices, gpu_job.percentage) == (gpu_job.allocation.gpus, None)
    assert seen(mps_job) == due(whole, mps_job, node)
    assert len({*gpu_job.devices, *mps_job.devices}) == 2
    check_cards(cluster, gpu_job, mps_job)


class TestShares(share_checks("mps")):
    """What MPS has in common with shards."""


def with_shares(count):
    return {
        "shape": sandbox_of(f"gpu:2,mps:{2 * count}"),
        "having": {f"{count} shares per GPU": lambda node: set(node.shares) == {count}},
    }


@pytest.mark.parametrize(
    "percentages",
    [
        case({1: 4, 5: 20, 23: 95, 24: 100}, id="24", **with_shares(24)),
        case({1: 1, 33: 33, 99: 99, 100: 100}, id="100", **with_shares(100)),
        case({1: 1, 7: 2, 160: 50, 319: 99}, id="320", **with_shares(320)),
    ],
)
def test_percentage_is_rounded_down_and_at_least_1(cluster, node, percentages):
    """A job's percentage is its shares times 100 over its GPU's, rounded down, and at least 1."""
    found = {}
    for shares in percentages:
        job = cluster.srun(gres=f"mps:{shares}", node=node)
        found[shares] = job.percentage
        job.release()

    assert found == percentages


@needs(cores=3, having={"8 shares per GPU": lambda node: node.shares_per_gpu("mps") >= 8})
def test_percentage_follows_each_steps_share(cluster, node, whole):
    """Steps that split a job's shares unevenly each see the percentage of their own part."""
    parts = [1, whole // 3, whole - whole // 3 - 1]
    job = cluster.salloc(gres=f"mps:{whole}", node=node, cpus=3 * node.threads)
    steps = [job.step(gres=f"mps:{part}", cpus=node.threads) for part in parts]

    assert [seen(step) for step in steps] == [due(part, job, node) for part in parts]


def has_flag(node):
    return "all_sharing" in node.gres_flags("mps")


def mps_line(which, condition):
    return {
        "a gres.conf that can be read from here": lambda node: node.gres_conf,
        f"{which} in gres.conf": condition,
        **EVEN_SHARES,
    }


@needs(
    gpus=2,
    jobs=2,
    having=mps_line(
        "an mps line without all_sharing", lambda n: n.gres_lines("mps") and not has_flag(n)
    ),
)
def test_only_one_gpu_of_a_node_serves_mps_at_a_time(cluster, node, whole):
    """By default, a job that does not fit on the GPU that serves MPS waits beside an idle one."""
    first = cluster.srun(gres=f"mps:{whole}", node=node).started()
    second = cluster.srun(gres=f"mps:{whole}", node=node)
    assert second.is_waiting()

    first.release()
    assert seen(second) == due(whole, second, node)


@needs(
    gpus=2,
    jobs=2,
    shape=sandbox_of("gpu:2,mps:200", "Name=gpu File={dev}/gpu[0-1]"),
    having=mps_line("no mps line", lambda node: not node.gres_lines("mps")),
)
def test_only_one_gpu_serves_mps_without_a_line_in_gres_conf(cluster, node, whole):
    """That default also holds where MPS is named in slurm.conf alone."""
    cluster.srun(gres=f"mps:{whole}", node=node).started()

    assert cluster.srun(gres=f"mps:{whole}", node=node).is_waiting()


@needs(
    gpus=2,
    jobs=2,
    shape=sandbox_of(
        "gpu:2,mps:200", "Name=gpu File={dev}/gpu[0-1]", "Name=mps Count=200 Flags=all_sharing"
    ),
    features=("Flags=all_sharing",),
    having=mps_line("Flags=all_sharing", has_flag),
)
def test_all_sharing_lets_every_gpu_serve_mps(cluster, node, whole):
    """With Flags=all_sharing, two jobs of a whole GPU's shares run at once on different GPUs."""
    jobs = [cluster.srun(gres=f"mps:{whole}", node=node).started() for _ in "ab"]

    assert [seen(job) for job in jobs] == [due(whole, job, node) for job in jobs]
    assert len({job.devices for job in jobs}) == 2


@recording_scripts("gpu:2,mps:200")
def test_prolog_and_epilog_see_the_device_percentage_and_user(cluster, node):
    """The scripts that start and stop a site's MPS daemon are told the GPU, share and user."""
    gpu_job = cluster.srun(gres="gpu:1", node=node).started()
    job = cluster.srun(gres="mps:30", node=node).started()
    job.release()
    gpu_job.release()

    uid = str(os.getuid())
    names = ("CUDA_VISIBLE_DEVICES", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "SLURM_JOB_UID")
    for script in ("prolog", "epilog"):
        assert told(script, cluster, job, node, names) == [str(*job.allocation.shares), "30", uid]
        for_whole = [str(*gpu_job.allocation.gpus), None, uid]
        assert told(script, cluster, gpu_job, node, names) == for_whole
