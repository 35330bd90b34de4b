"""The queue: who gets a GPU next, when jobs race, wait, change their minds or are preempted."""

import pytest

from atf import NodeShape, Shape, needs
from atf.explore import commands

from .support import NO_STEP, case, is_refused, sandbox_of, scontrol, soon

ONE_GPU = sandbox_of("gpu:a:1,shard:4")
SHARED = sandbox_of("gpu:a:2,shard:8")
in_a_sandbox = needs(sandbox="a queue that nobody else uses")


def preempting(mode):
    settings = {"PreemptType": "preempt/partition_prio", "PreemptMode": mode}
    partitions = (
        "PartitionName=low Nodes=ALL Default=YES PriorityTier=1",
        "PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF",
    )
    return Shape((NodeShape(1, "gpu:a:2,shard:8", cpus=4),), settings, partitions=partitions)


preempts = needs(sandbox="partitions that preempt")


@pytest.mark.parametrize(
    ("victims", "wanted"),
    [
        case("gpu:1", "gpu:1", id="cancel-gpu-for-gpu", shape=preempting("CANCEL")),
        case(
            "shard:4", "gpu:1", id="cancel-shards-for-gpu", shape=preempting("CANCEL"), shard=True
        ),
        case(
            "gpu:1", "shard:2", id="cancel-gpu-for-shards", shape=preempting("CANCEL"), shard=True
        ),
        case("gpu:1", "gpu:1", id="requeue-gpu-for-gpu", shape=preempting("REQUEUE")),
    ],
)
@preempts
def test_preemption_frees_the_gpu_that_is_needed(cluster, node, victims, wanted):
    """A job of a higher tier gets the GPU of one that is preempted for it. The other runs on."""
    low = [cluster.sbatch(gres=victims, requeue=True, node=node) for _ in "ab"]
    holders = {job.devices: job for job in low}

    urgent = cluster.sbatch(gres=wanted, partition="high", node=node)
    assert soon(lambda: urgent.has_run)

    holders.pop(urgent.devices).preempted()
    assert [job.state for job in holders.values()] == ["RUNNING"]


@needs(shape=preempting("CANCEL"))
@preempts
def test_forecast_names_the_job_that_would_be_preempted(cluster, node):
    """--test-only says that an urgent job starts now, at the cost of the one that has the GPUs."""
    low = cluster.sbatch(gres="gpu:2", time=60, node=node).started()

    cluster.history.note(argv := ["sbatch", "--test-only", "-phigh", "--gres=gpu:1", "--wrap=true"])
    said = cluster.slurm.run(argv, environment={"SLURM_TIME_FORMAT": "%s"}).stderr

    assert commands.forecast(said) == (node.name, 0)
    assert f"Preempts: {low.id}" in said


@needs(shape=preempting("SUSPEND,GANG"))
@preempts
def test_job_that_is_suspended_for_another_keeps_its_gpu(cluster, node):
    """Preemption by suspension frees CPUs and no GPUs, so the newcomer gets the other GPU."""
    low = cluster.sbatch(gres="gpu:1", cpus=node.cpus, node=node).started()

    urgent = cluster.sbatch(gres="gpu:1", cpus=node.cpus, partition="high", node=node)
    assert soon(lambda: urgent.has_run)

    assert urgent.devices != low.devices
    assert soon(lambda: low.state == "SUSPENDED")
    urgent.release()
    assert soon(lambda: low.state == "RUNNING")
    assert low.record.allocations == low.allocations


@pytest.mark.parametrize(
    ("held", "wanted"),
    [("gpu:1", "gpu:1"), ("gpu:1", "shard:1"), ("shard:1", "gpu:1"), ("shard:4", "shard:1")],
)
@needs(shape=ONE_GPU, shard=True)
@in_a_sandbox
def test_waiting_job_is_expected_when_the_holder_ends(cluster, node, held, wanted, known_defect):
    """Backfill plans a job for the time at which its GPU, or its share of one, comes free."""
    holder = cluster.salloc(gres=held, time=20, node=node).started()
    job = cluster.sbatch(gres=wanted, time=5, node=node)

    soon(lambda: job.record.fields["StartTime"] != "Unknown")

    # To the minute, as backfill plans.
    start, end = job.record.fields["StartTime"][:16], holder.record.fields["EndTime"][:16]
    assert job.state == "PENDING"
    if held[:3] != wanted[:3]:
        known_defect("backfill-overlooks-sharing", shows=start < end)
    assert end <= start < "Unknown"


@needs(shape=SHARED)
@in_a_sandbox
def test_backfill_lends_a_gpu_only_to_a_job_that_ends_in_time(cluster, node):
    """An idle GPU that an earlier job will need goes to a short job, and not to a long one."""
    holder = cluster.salloc(gres="gpu:1", time=20, node=node).started()
    wide = cluster.sbatch(gres="gpu:2", time=5, node=node)
    long, short = (cluster.sbatch(gres="gpu:1", time=time, node=node) for time in (60, 5))

    assert soon(lambda: short.has_run)
    assert (wide.has_run, long.has_run) == (False, False)

    short.release()
    holder.release()
    assert soon(lambda: wide.has_run or long.has_run)
    assert (wide.has_run, long.has_run) == (True, False)


@pytest.mark.parametrize(
    ("change", "gpus"),
    [
        case("Gres=gpu:0", 0, id="to-zero", features=("an update to no GRES",)),
        pytest.param("Gres=gpu:1", 1, id="to-fewer"),
    ],
)
@pytest.mark.parametrize("command", ["sbatch", "srun"])
@needs(shape=SHARED)
@in_a_sandbox
def test_waiting_job_starts_with_what_it_was_changed_to(
    cluster, node, command, change, gpus, known_defect
):
    """After `scontrol update`, a job that waited for two GPUs starts with the new count."""
    cluster.salloc(gres="gpu:1", node=node).started()
    job = getattr(cluster, command)(gres="gpu:2", node=node)
    assert job.is_waiting()

    scontrol(cluster, "update", f"JobId={job.id}", change)
    job.was_changed_to(gres=f"gpu:{gpus}", node=node)

    if gpus == 0:
        known_defect("update-to-no-gpu-ignored", shows=job.is_waiting())
    elif command == "srun":
        known_defect("srun-keeps-old-gres", shows=is_refused(job, NO_STEP))
    assert len(job.devices) == len(job.allocation.gpus) == gpus


@pytest.mark.parametrize(
    ("gres", "room"), [("gpu:1", 2), case("shard:2", 4, id="shards", shard=True)]
)
@needs(shape=SHARED)
@in_a_sandbox
def test_submissions_that_race_get_no_device_twice(cluster, node, gres, room):
    """Of jobs that arrive at once, as many start as there is room for, and then the others."""
    jobs = [cluster.srun(gres=gres, node=node) for _ in range(room + 2)]

    assert soon(lambda: sum(job.has_run for job in jobs) >= room)
    first = [job.started() for job in jobs if job.has_run]
    assert len(first) == room

    for job in first[:2]:
        job.release()
    assert soon(lambda: all(job.has_run for job in jobs))


@pytest.mark.parametrize("gres", ["gpu:a:1", case("shard:4", id="shards", shard=True)])
@needs(shape=SHARED)
@in_a_sandbox
def test_requeued_job_runs_again_and_leaves_nothing_behind(cluster, node, gres):
    """A job that comes back on another GPU gives that one back in the end, as it did the first."""
    job = cluster.sbatch(gres=gres, requeue=True, node=node).started()
    job.requeue()
    heir = cluster.salloc(gres=gres, node=node).started()
    assert heir.allocation.devices == job.allocation.devices

    scontrol(cluster, "update", f"JobId={job.id}", "StartTime=now")
    scontrol(cluster, "release", job.id)
    assert soon(lambda: job.state != "PENDING")
    job.cancel()
    heir.release()

    assert cluster.srun(gres="gpu:2", node=node).devices == (0, 1)
