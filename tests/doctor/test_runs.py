"""Whole pytest runs: on a twin, and the findings that a failing one quotes."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.cluster.shape import NodeShape, Shape
from atf.sandbox.provider import Sandbox
from tests.harness import ROOT

GPUS = "Name=gpu File=/dev/nvidia[0-1]"
QUOTED = "findings that bear on this run"
TESTS = """
from atf import needs

@needs(gpus=2)
def test_runs(cluster, node):
    assert len(cluster.sbatch(gres="gpu:2", node=node).started().devices) == 2

@needs(gpus=4)
def test_on_the_large_node(node):
    assert node.gpu_types == ["a100"]

@needs(mps=True)
def test_needs_mps(node):
    assert node.sharing == "mps"

@needs(nodes=5)
def test_needs_more_than_a_twin_has(cluster):
    raise AssertionError
"""


@pytest.fixture
def run_pytest(tmp_path_factory):
    def run(*arguments, environment=os.environ):
        folder = tmp_path_factory.mktemp("run")
        (folder / "test_own.py").write_text(TESTS)
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-rs", "-p", "no:hypothesispytest", *arguments],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=100,
        )
        return result.returncode, result.stdout

    return run


def test_tests_search_the_twin_as_it_is(site, run_pytest):
    # A configured cluster would otherwise be attached to.
    environment = {**os.environ, "SLURM_CONF": str(site / "absent.conf")}
    status, output = run_pytest(f"--atf-like={site}", environment=environment)
    assert status == 0, output
    assert "2 passed, 2 skipped" in output
    assert "the twin cannot tell, since it leaves out the nodes r1g[01-04]" in output
    assert ": no node with MPS" in output
    assert "\nnodes without GPUs: cpu[001-100]\n" in output
    assert QUOTED not in output


@pytest.mark.parametrize(
    "edits",
    [
        ["Default=YES -> OverSubscribe=EXCLUSIVE"],
        ["gpu:3 -> gpu:1g.5gb:7 State=CLOUD", "Name=gpu File=/dev/nvidia[0-2] -> AutoDetect=nvml"],
    ],
    ids=["whole nodes", "MIG in the cloud"],
)
def test_a_twin_passes_the_smoke_tests(edited, run_pytest, edits):
    folder = edited(*edits, "CoresPerSocket=3 -> CoresPerSocket=4")
    status, output = run_pytest(
        f"--atf-like={folder}", "-m", "smoke", str(ROOT / "testsuite/test_site.py")
    )
    assert status == 0, output


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ("slurm.conf: KilWait=30", "slurm.conf:11: error: syntax"),
        ("Name=gpu File=/dev/nvidia[0-2] -> ", "error: no-gpu-line"),
        ("Nodes=b[1-3] -> Nodes=b[1-2]", "Wrong: b3 is in no partition"),
    ],
)
def test_a_twin_does_not_pass_for_a_site_with_an_error(edited, run_pytest, edit, said):
    folder = edited(edit, "DefMemPerCPU=500 -> #")
    status, output = run_pytest(f"--atf-like={folder}", "-k", "test_runs")
    assert (status, "1 passed" in output, "atf: FAILED" in output) == (1, False, True), output
    assert said in output
    assert ": warning: " not in output


def test_one_rejected_shape_fails_the_run_though_another_suits(write, run_pytest):
    gres = f"NodeName=g[1-2] {GPUS}\nNodeName=old Name=gpu Count=1"
    folder = write("Gres=gpu:2", gres, more="NodeName=old Gres=gpu:1")
    status, output = run_pytest(f"--atf-like={folder}")
    assert status == 1, output
    assert "this Slurm rejects the site's configuration" in output
    assert "count reported lower than configured (0 < 1)" in output
    assert f"{folder}/gres.conf:2: error: no-file\n  nodes: old\n" in output
    assert " passed" not in output


def test_no_command_is_run_on_a_rejected_twin(write):
    folder = write("Gres=gpu:2", "Name=gpu Count=2")
    result = CliRunner().invoke(main, ["sandbox", "--like", str(folder), "--", "true"])
    assert result.exit_code == 2
    assert "this Slurm rejects the site's configuration" in result.output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--atf-like=nowhere"], "nowhere: No such file"),
        (["--atf-like="], "needs a folder"),
        (["--atf-like=.", "--atf-cluster=attach"], "cannot be attach"),
    ],
)
def test_a_rehearsal_never_turns_into_another_kind_of_run(run_pytest, arguments, complaint):
    status, output = run_pytest(*arguments)
    assert (status, complaint in output) == (pytest.ExitCode.USAGE_ERROR, True), output


def test_an_attached_run_that_finds_no_gpus_quotes_why(run_pytest):
    silent = NodeShape(count=1, gres="", gres_conf=["Name=gpu File={dev}/gpu[0-1]"])
    with Sandbox(Shape((silent,), {"GresTypes": "gpu"})) as sandbox:
        status, output = run_pytest(environment=sandbox.environment)
    assert status == 1, output
    assert "error: not-declared\n  nodes: n1\n" in output


def test_a_failure_quotes_the_findings_of_its_node_and_no_others(run_pytest):
    large = NodeShape(count=1, gres="gpu:4", gres_conf=["Name=gpu File={dev}/gpu[0-4]"])
    with Sandbox(Shape((large, NodeShape(count=1, gres="gpu:1")))) as sandbox:
        assert sandbox.slurm.run(["scontrol", "update", "Node=n2", "State=DRAIN", "Reason=x"]).ok
        status, output = run_pytest("-k", "large", environment=sandbox.environment)
    assert status == 1, output
    assert "warning: unused-gpus\n  nodes: n1\n" in output
    assert "node-out" not in output
