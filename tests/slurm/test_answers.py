"""Only Slurm's own decision is a refusal, and nobody's text makes up a record."""

import pytest

from atf import Cluster, CouldNotCheck, Refused, Sandbox
from atf.slurm import queries
from atf.slurm.answers import AnswerKind, read
from tests import harness

NO_NODE = (
    "sbatch: error: Batch job submission failed: Requested node configuration is not available"
)
JOB = "sbatch: error: Batch job submission failed:"
STEP = "srun: error: Unable to create step for job 7:"
CHATTER = "sbatch: your default account is used; the Prolog may be slow; Connection refused by LDAP"


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        (NO_NODE, AnswerKind.REFUSED),
        (f"{CHATTER}\n{NO_NODE}", AnswerKind.REFUSED),
        (f"{STEP} Requested nodes are busy", AnswerKind.REFUSED),
        ("srun: error: Invalid generic resource (gres) specification", AnswerKind.REFUSED),
        ("srun: fatal: --gpus-per-node and --gres=gpu are mutually exclusive.", AnswerKind.REFUSED),
        ("salloc: Job submit/allocate failed: Invalid qos specification", AnswerKind.FORBIDDEN),
        ("sbatch: error: no\nBatch job submission failed: Unspecified error", AnswerKind.FORBIDDEN),
        ("sbatch: error: cli_filter plugin terminated with error", AnswerKind.FORBIDDEN),
        (f"{STEP} Socket timed out on send/recv", AnswerKind.NOT_ANSWERED),
        ("slurm_load_jobs error: Unable to contact slurm controller", AnswerKind.NOT_ANSWERED),
        (f"{STEP} Job/step already completing or completed", AnswerKind.FAILED),
        ("srun: error: Task launch for StepId=7.0 failed: Socket timed out", AnswerKind.FAILED),
        ("srun: error: n1: task 0: Segmentation fault", AnswerKind.FAILED),
        ("srun: error: Invalid job id specified", AnswerKind.FAILED),
        (f"{JOB} Controller is in standby mode, try a different one", AnswerKind.NOT_ANSWERED),
        (f"{JOB} MaxJobCount limit reached", AnswerKind.NOT_ANSWERED),
        (f"{JOB} System submissions disabled", AnswerKind.FAILED),
        (f"{JOB} I/O error writing script/environment to file", AnswerKind.FAILED),
        (f"{STEP} Error generating job credential", AnswerKind.FAILED),
        (f"{JOB} Words of a later release", AnswerKind.FAILED),
        ("srun: error: Invalid X\nsalloc: Relinquishing job 7", AnswerKind.REFUSED),
        ("", AnswerKind.FAILED),
    ],
)  # fmt: skip
def test_kind_of_a_reply(said, kind):
    answer = read(said)

    assert answer.kind is kind
    assert isinstance(answer.error("it"), Refused) == (
        kind in (AnswerKind.REFUSED, AnswerKind.FORBIDDEN)
    )
    assert isinstance(answer.error("it"), CouldNotCheck) == (kind is not AnswerKind.REFUSED)


def test_what_a_command_says_that_succeeds_is_a_warning():
    assert read(CHATTER, ok=True).kind is AnswerKind.ACCEPTED


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


def wrap(sandbox, folder, **wrappers):
    sandbox.slurm.environment = harness.write_wrappers(folder, wrappers, sandbox.environment)


@pytest.mark.parametrize("arrives", [True, False])
def test_unanswered_sbatch_makes_exactly_one_job(sandbox, tmp_path, arrives):
    lost = "echo 'Batch job submission failed: Socket timed out on send/recv' >&2; exit 1"
    send = '"$real" "$@" >/dev/null;' * arrives
    wrap(sandbox, tmp_path, sbatch=f'mkdir "$0.once" 2>/dev/null && {{ {send} {lost}; }}')

    with Cluster(sandbox) as cluster:
        assert cluster.sbatch(gres="gpu:1").devices == (0,)
    assert len(queries.queue(sandbox.slurm, "--states=all")) == 1


@pytest.mark.parametrize("command", ["scancel", "srun"])
def test_command_that_fails_is_no_verdict(sandbox, tmp_path, command):
    wrap(sandbox, tmp_path, **{command: "echo 'Segmentation fault' >&2; exit 139"})

    def run():
        with Cluster(sandbox) as cluster:
            job = cluster.salloc(gres="gpu:1")
            job.step().started()
            job.cancel()

    with pytest.raises(CouldNotCheck, match="Segmentation fault") as error:
        run()
    assert not isinstance(error.value, AssertionError)


def test_node_comments_make_up_no_node(sandbox):
    own = sandbox.slurm.query("scontrol", "-d", "show", "node", "n2").replace("IDLE", "DOWN")
    for text in ("x\nNodeName=spare State=DOWN", f"x\n\n{own.replace('n2', 'spare')}", f"x\n{own}"):
        for node in ("n1", "n2"):
            assert sandbox.slurm.run(["scontrol", "update", f"node={node}", f"comment={text}"]).ok

        for records in (queries.nodes(sandbox.slurm), queries.nodes(sandbox.slurm, ["n1", "n2"])):
            assert {name: each.trouble for name, each in records.items()} == {
                "n1": None,
                "n2": None,
            }


@pytest.mark.parametrize("option", ["job-name", "comment"])
def test_names_and_comments_make_up_no_job(sandbox, option):
    text = (
        "x JobState=FAILED\n\nJobId=9 JobName=y\n   UserId=root(0)\n   JobState=RUNNING\n"
        "     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n   TresPerJob=gres/gpu:9"
    )
    assert sandbox.slurm.run(["sbatch", "--hold", f"--{option}={text}", "--wrap=true"]).ok

    (row,) = queries.queue(sandbox.slurm)
    assert (row.id, row.state, text in (row.name, row.comment)) == ("1", "PENDING", True)
    for (job,) in (queries.jobs(sandbox.slurm, "1"), queries.jobs(sandbox.slurm)):
        assert (job.id, job.state, job.allocations) == ("1", "PENDING", {})
        assert "TresPerJob" not in job.fields
