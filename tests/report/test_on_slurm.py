"""Reports of runs on real Slurm, sound and faulty."""

import shutil
from pathlib import Path

from atf import NodeShape, Shape
from atf.report import words
from atf.report.model import Mark
from atf.sandbox.provider import Sandbox

ROOT = Path(__file__).parents[2]
HOSTILE = "<img src=x onerror=alert(1)>&amp;]]>"
FAULTS = """
case $SLURMD_NODENAME/$CUDA_VISIBLE_DEVICES/$CUDA_MPS_ACTIVE_THREAD_PERCENTAGE in
n2/1/) echo export CUDA_VISIBLE_DEVICES=0 ;;
n3/0/50) echo export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=5 ;;
esac
"""
FUNCTION_API = f"""
import atf

def test_first():
    atf.run_command("sinfo", fatal=True)

def test_output():
    '''A job's output is empty.'''
    output = atf.run_job_output("printf '{HOSTILE}\\\\033[2J'")
    assert not output, output
"""
TWO_SHAPES = """
from atf import needs

@needs(gpus=2)
def test_two(cluster, nodes):
    cluster.srun(gres="gpu:1", node="n1").started()

@needs(gpus=4)
def test_four(cluster, nodes):
    cluster.srun(gres="gpu:2", node="n1").started()
    assert False
"""


def marks(shape):
    signs = {Mark.RIGHT: "+", Mark.WRONG: "x", Mark.IN_DOUBT: "?", Mark.NOT_SAMPLED: "."}
    signs[Mark.OUT] = "!"
    return {node.name: "".join(signs[gpu.mark] for gpu in node.gpus) for node in shape.nodes}


def test_faulty_cluster_is_told_by_node_and_device(run_pytest):
    with Sandbox(Shape((NodeShape(count=4),), scripts={"TaskProlog": FAULTS})) as sandbox:
        drain = ["scontrol", "update", "NodeName=n4", "State=DRAIN", f"Reason={HOSTILE}"]
        assert sandbox.slurm.run(drain).ok
        run = run_pytest(
            *("-n1", "--atf-cluster=attach", "--atf-query-rate=100", "--atf-every-node"),
            f"{ROOT}/testsuite/test_mps.py::test_steps_under_salloc_see_their_own_percentage",
            *(ROOT / "testsuite/test_every_node.py", "test_own.py", "--rootdir=."),
            environment=sandbox.environment,
            test_own=FUNCTION_API,
        )
    site = run.report.site
    assert marks(site) == {"n1": "++", "n2": "+x", "n3": "x+", "n4": "!!"}
    assert site.nodes[3].unusable.startswith(f"IDLE+DRAIN ({HOSTILE}")
    assert "GPUs: 8 in all: 4 right, 2 wrong, 2 out" in run.verdict_lines
    assert "  wrong: n2 GPU 1; n3 GPU 0" in run.verdict_lines
    assert [(each.id, each.nodes) for each in run.report.findings] == [("node-out", ["n4"])]

    check = run.checks["test_steps_under_salloc_see_their_own_percentage"]
    evidence = check.evidence
    assert check.promise.startswith("A step of the whole GPU sees 100")
    assert "'percentage': 50," in evidence.expected
    assert "'percentage': 5," in evidence.seen
    assert "item 1 percentage: expected 50 / seen 5" in "\n".join(run.verdict_lines)
    assert evidence.rerun.startswith(f"atf test testsuite/test_mps.py::{check.name} --atf-")
    assert evidence.commands[0].startswith("salloc --gres=mps:100")
    assert evidence.job_records[0].startswith("JobId=")
    assert len(evidence.rules_broken) == 2
    assert [(hold.fraction, hold.broke_a_rule) for hold in evidence.holds] == [
        *[(1, False)] * 2,
        *[(0.5, True)] * 2,
    ]

    own = run.checks["test_output"]
    assert (own.id, own.promise) == ("test_own.py::test_output", "A job's output is empty.")
    assert own.message.startswith(f"{HOSTILE}\\x1b[2J")
    assert own.evidence.commands == [f"srun printf '{HOSTILE}\\033[2J'"]
    assert "\x1b" not in "".join([*run.verdict_lines, *run.files.values()])
    assert "<img" not in run.files["report.html"]
    assert run.junit.get("failures") == "5"


def test_nodes_of_one_name_in_two_shapes_stay_apart(run_pytest):
    run = run_pytest(test_it=TWO_SHAPES)
    assert [marks(shape)["n1"] for shape in run.report.shapes] == ["+.", "??.."]
    assert words.gpus(run.checks["test_four"].evidence.gpus_in_doubt) == "n1 GPU 0,1"
    assert run.report.site is None


def test_ids_are_the_same_from_a_checkout_and_from_a_wheel(run_pytest, tmp_path):
    shutil.copytree(ROOT / "atf", tmp_path / "atf")
    shutil.copytree(ROOT / "testsuite", tmp_path / "atf/testsuite")
    test = "test_mps.py::test_job_of_a_whole_gpu_sees_its_device_at_100_percent"
    own = {"test_own": "import pytest\n@pytest.mark.atf\ndef test_it(): pass"}
    runs = [
        run_pytest(ROOT / "testsuite" / test, "test_own.py", "--rootdir=.", **own),
        run_pytest(test, "test_own.py", program="atf test", path=tmp_path, **own),
    ]
    for run in runs:
        ids = [check.id for check in run.report.checks]
        assert (run.status, ids) == (0, [f"testsuite/{test}", "test_own.py::test_it"])
