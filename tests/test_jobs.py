"""Jobs and steps: waits that cannot end well end at once, and a lost job proves nothing."""

import pytest

from atf import BadInput, Cluster, CouldNotCheck, Sandbox, Wrong
from atf.cluster.polling import happens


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
        sandbox.restart_controller()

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
