"""The plugin in a user's own project: which cluster it takes, and what it makes of outcomes."""

import pytest

from atf import Sandbox
from atf.cluster.attached import is_configured
from atf.sandbox import programs
from tests import harness
from tests.harness import ATTACH, PYTEST

USES_MPS = """
from atf import needs

@needs(mps=True)
def test_it(cluster, node):
    assert cluster.srun(gres="mps:50", node=node).percentage == 50
"""


def run(folder, source, *arguments, env=None):
    (folder / "test_it.py").write_text(source)
    return harness.run([*PYTEST, *arguments], folder, env)


def test_auto_takes_a_sandbox_where_slurm_is_not_configured(tmp_path):
    if is_configured():
        pytest.skip("this machine is configured for a cluster")
    version = programs.provide().version

    status, output = run(tmp_path, USES_MPS + USES_MPS.replace("test_it", "test_too"), "-n2")

    assert (status, "2 passed" in output) == (0, True), output
    assert f"atf cluster: sandbox, Slurm {version}" in output


def test_auto_does_not_answer_for_a_named_partition_with_a_sandbox(tmp_path):
    if is_configured():
        pytest.skip("this machine is configured for a cluster")

    status, output = run(tmp_path, USES_MPS, "--atf-partition=gpu")

    assert (status, "Slurm is not configured here" in output) == (4, True), output


def test_auto_attaches_where_slurm_is_configured(tmp_path):
    with Sandbox() as sandbox:
        status, output = run(tmp_path, USES_MPS, env=sandbox.environment)

        assert status == 0, output
        assert f"atf cluster: attach, Slurm {sandbox.inventory.version}" in output
        assert "COMPLETED" in sandbox.slurm.query("squeue", "--states=all", "--format=%T")


@pytest.mark.parametrize("trouble", ["controller", "file"])
def test_configured_but_not_answering_is_an_error(tmp_path, trouble):
    with Sandbox() as sandbox:
        sandbox.keeper.stop("slurmctld")
        with (sandbox.path / "slurm.conf").open("a") as conf:
            conf.write("MessageTimeout=2\n")
        env = sandbox.environment | ({"SLURM_CONF": "/no/such"} if trouble == "file" else {})
        status, output = run(tmp_path, USES_MPS, env=env)

    words = {"controller": "the controller does not answer", "file": "SLURM_CONF=/no/such"}
    assert (status, words[trouble] in output, " passed" in output) == (1, True, False), output


def test_run_that_checks_nothing_fails_and_says_why(tmp_path):
    with Sandbox() as sandbox:
        source = USES_MPS.replace("mps=True", "gpus=3")
        status, output = run(tmp_path, source, *ATTACH, env=sandbox.environment)

    assert status == 1
    assert "nothing was checked" in output.lower()
    assert "no node with 3 GPUs in partition main" in output


def test_project_that_does_not_use_atf_is_left_alone(tmp_path):
    source = "import pytest\ndef test_it():\n    pytest.skip()\n"

    assert run(tmp_path, source, env=harness.environment(SLURM_CONF="/no/such"))[0] == 0


JUDGED = """
from atf import Shape, needs

@needs(shape=Shape(scripts={"TaskProlog": "echo export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=51"}))
def test_it(cluster, node):
    cluster.srun(gres="mps:50", node=node).started()
"""


def test_history_is_judged_and_a_failure_has_its_evidence(tmp_path):
    status, output = run(tmp_path, JUDGED, "--atf-cluster=sandbox")

    assert (status, "1 failed" in output) == (1, True)
    for words in ("a percentage of 50, but task 0 on n2 has 51", "srun --gres=mps:50", "JobId=1"):
        assert words in output


DEFECT = """
def test_shows(known_defect):
    known_defect("share-exceeds-gpu", shows=True)

def test_absent(known_defect):
    known_defect("share-exceeds-gpu", shows=False)

def test_other_symptom(known_defect):
    known_defect("share-exceeds-gpu", shows=False)
    assert False
"""


def outcomes(output):
    lines = (
        line.split("::")[1].split()
        for line in output.splitlines()
        if line.startswith("test_it.py::")
    )
    return [words[1] for words in lines]


def test_known_defect_is_a_strict_expected_failure_in_a_sandbox(tmp_path):
    _, output = run(tmp_path, DEFECT, "--atf-cluster=sandbox", "-v")

    is_listed = programs.provide().version[:2] in ((22, 5), (24, 11), (26, 5))
    assert outcomes(output) == ["XFAIL", "FAILED" if is_listed else "PASSED", "FAILED"]


def test_known_defect_fails_on_an_attached_cluster_unless_accepted(tmp_path):
    accept = "--atf-accept-defect=share-exceeds-gpu"
    none = "--atf-accept-defect=none"
    with Sandbox() as sandbox:
        _, plain = run(tmp_path, DEFECT, *ATTACH, "-v", none, env=sandbox.environment)
        _, accepted = run(tmp_path, DEFECT, *ATTACH, "-v", accept, env=sandbox.environment)

    assert outcomes(plain) == ["FAILED", "PASSED", "FAILED"]
    assert accept in plain
    assert outcomes(accepted) == ["XFAIL", "PASSED", "FAILED"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--atf-cluster=real", "auto, sandbox, attach"),
        ("--atf-queue-wait=5m", "--atf-queue-wait takes a plain number"),
        ("--atf-nodes=n[1-", "brackets"),
        ("--atf-accept-defect=typo", "no known defect has the id 'typo'"),
    ],
)
def test_bad_option_is_named(tmp_path, option, words):
    status, output = run(tmp_path, USES_MPS, option)

    assert (status, words in output) == (4, True), output
