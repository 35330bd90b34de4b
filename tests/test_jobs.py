"""Jobs and steps: waits that cannot end well end at once, and a lost job proves nothing."""

import threading

import pytest

from atf import BadInput, Cluster, CouldNotCheck, NodeShape, Sandbox, Shape, Wrong
from atf.cluster.needs import Needs
from atf.cluster.polling import happens, ticks
from atf.jobs.selection import choose_nodes
from tests import harness


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gres": "mps:150"}, Wrong, "reason Resources and will never start"),
        ({"hold": True}, CouldNotCheck, "reason JobHeldUser"),
    ],
)
def test_hopeless_wait_quotes_slurms_reason(sandbox, options, error, words):
    with pytest.raises(error, match=words), Cluster(sandbox) as cluster:
        cluster.sbatch(**options).started()

    assert sandbox.slurm.query("squeue", "--noheader") == ""


def test_wait_for_a_drained_node_names_it(sandbox):
    with Cluster(sandbox) as cluster:
        sandbox.slurm.run(["scontrol", "update", "node=n2", "state=drain", "reason=hot"])

        with pytest.raises(CouldNotCheck, match=r"n2 is IDLE\+DRAIN \(hot"):
            cluster.sbatch(node="n2").started()


def test_idle_nodes_are_looked_at_again_only_after_an_action(sandbox):
    def are_idle():
        return all(node.states == {"IDLE"} for node in sandbox.look_at(["n1", "n2"]).values())

    assert happens(are_idle, 30)
    asked = sandbox.slurm.queries
    sandbox.look_at(["n2"])
    assert sandbox.slurm.queries == asked

    sandbox.slurm.run(["scontrol", "update", "node=n2", "state=drain", "reason=hot"])
    assert "DRAIN" in sandbox.look_at(["n2"])["n2"].states


def test_job_that_starts_is_not_waiting(sandbox):
    with Cluster(sandbox) as cluster:
        job = cluster.sbatch(gres="gpu:1")

        assert not job.is_waiting()
        assert not job.step().is_waiting()


@pytest.mark.parametrize("command", ["srun", "salloc"])
def test_job_that_was_ended_from_outside_proves_nothing(sandbox, command):
    cluster = Cluster(sandbox)
    job = getattr(cluster, command)(gres="gpu:1").started()
    sandbox.slurm.run(["scancel", job.id])

    with pytest.raises(CouldNotCheck, match=f"job {job.id} on n1"), cluster:
        pass


def test_job_survives_a_restart_of_the_controller(sandbox):
    with Cluster(sandbox) as cluster:
        job = cluster.srun(gres="mps:30").started()
        sandbox.control.restart_controller()

        assert job.record.allocations["n1"].shares == {0: 30}


def test_command_runs_in_the_task_with_its_text_intact(sandbox):
    text = "a 'b' \"c\" $HOME `d` *\né"
    with Cluster(sandbox) as cluster:
        task = cluster.srun(gres="mps:30").task
        script = 'printf "%s|%s" "$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" "$1"; echo e >&2; exit 4'
        result = task.run(["sh", "-c", script, "sh", text])

        assert (result.exit_code, result.stdout, result.stderr) == (4, f"30|{text}", "e\n")


def test_no_unrelated_variable_is_written_down(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cret")
    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        job = cluster.srun(gres="gpu:1").started()
        cluster.srun(gres="gpu:1").started()
        assert job.task.spawn(["printenv", "SLURM_JOB_ID"], scrub=True).wait().exit_code == 1

        files = [path for path in sandbox.workspace.path.rglob("*") if path.is_file()]
        assert [path for path in files if b"s3cret" in path.read_bytes()] == []


def test_options_that_mark_a_job_as_ours_cannot_be_changed(sandbox):
    with Cluster(sandbox) as cluster, pytest.raises(BadInput, match="--job-name"):
        cluster.sbatch(job_name="mine")


def preempting(mode):
    settings = {"PreemptType": "preempt/partition_prio", "PreemptMode": mode}
    partitions = [
        "PartitionName=low Nodes=ALL Default=YES PriorityTier=1",
        "PartitionName=high Nodes=ALL PriorityTier=2",
    ]
    return Sandbox(Shape((NodeShape(1, "gpu:1"),), settings, partitions=partitions))


@pytest.mark.parametrize(("mode", "state"), [("CANCEL", "PREEMPTED"), ("REQUEUE", "PENDING")])
def test_preempted_job_does_not_hold_its_gpu_beside_the_next(mode, state):
    with preempting(mode) as sandbox, Cluster(sandbox) as cluster:
        low = cluster.sbatch(gres="gpu:1", as_typed=True).started()
        high = cluster.sbatch(gres="gpu:1", partition="high").started()

        assert (low.preempted().state, low.devices) == (state, high.devices)


def test_job_that_goes_on_running_was_not_preempted(sandbox, monkeypatch):
    monkeypatch.setattr("atf.jobs.job.ANSWER_TIMEOUT", 0.2)
    with Cluster(sandbox) as cluster, pytest.raises(Wrong, match="should have been preempted"):
        cluster.srun(gres="gpu:1").preempted()


def test_job_as_typed_has_neither_our_time_nor_our_memory():
    shape = Shape(settings={"SelectTypeParameters": "CR_Core_Memory", "DefMemPerCPU": "700"})
    with Sandbox(shape) as sandbox, Cluster(sandbox) as cluster:
        jobs = [cluster.srun(gres="gpu:1", as_typed=as_typed) for as_typed in (True, False)]

        seen = [(job.allocation.memory, job.record.fields["TimeLimit"]) for job in jobs]
        assert seen == [(700, "UNLIMITED"), (256, "00:06:00")]


def test_second_waiting_job_waits_too(sandbox):
    with Cluster(sandbox) as cluster:
        cluster.srun(gres="gpu:2", node="n1").started()
        waiting = [cluster.sbatch(gres="gpu:1", node="n1") for _ in "abc"]

        assert [job.is_waiting() for job in waiting] == [True] * 3


def test_records_of_many_jobs_take_one_query(sandbox):
    with Cluster(sandbox) as cluster:
        jobs = [cluster.srun(gres="mps:10") for _ in range(4)]
        assert happens(lambda: all(job.has_settled for job in jobs), 30)
        asked = sandbox.slurm.queries
        cluster.group.start_all(jobs)

        assert [sum(job.allocation.shares.values()) for job in jobs] == [10] * 4
        assert sandbox.slurm.queries == asked + 1


def test_unseen_suspended_job_is_not_taken_for_a_leak(tmp_path):
    with Sandbox(Shape((NodeShape(1, "gpu:2"),), {"PrivateData": "jobs"})) as sandbox:
        script = "salloc --no-shell --gres=gpu:1 -J theirs && scontrol suspend 1"
        assert sandbox.slurm.run(["sh", "-c", script]).ok
        # A sandbox's owner sees every job, as an ordinary user would not.
        hiding = {"squeue": '"$real" "$@" | grep -v theirs; exit 0'}
        sandbox.slurm.environment = harness.write_wrappers(tmp_path, hiding, sandbox.environment)

        with Cluster(sandbox) as cluster:
            assert cluster.srun(gres="gpu:1").devices == (1,)


def test_job_waits_for_its_node_to_be_powered_up():
    settings = {"SuspendTime": "900", "SuspendTimeout": "1", "ResumeTimeout": "90"}
    scripts = {"SuspendProgram": "true", "ResumeProgram": "true"}
    with Sandbox(Shape((NodeShape(1),), settings, scripts)) as sandbox, Cluster(sandbox) as cluster:

        def reaches(state):
            looks = (sandbox.look_at(["n1"], anew=True)["n1"] for _ in ticks(60, 0.3, 0.3))
            return any(state in record.states for record in looks)

        sandbox.slurm.run(["scontrol", "update", "node=n1", "state=power_down"])
        assert reaches("POWERED_DOWN")
        job = cluster.sbatch(gres="gpu:1", node=choose_nodes(sandbox, Needs())[0])
        assert reaches("POWERING_UP")
        boot = threading.Timer(3, sandbox.control.restart_node, ["n1", "-b"])
        boot.start()
        try:
            assert job.devices == (0,)
        finally:
            boot.join()
