"""What the nodes' state does to the verdict of a run whose checks are all right."""

import pytest

from atf import NodeShape, Sandbox, Shape
from tests.harness import ATTACH, ROOT

# The job is cancelled as the run ends, so that no check is there to see its Epilog.
LEAVES_A_JOB = """
import pytest

@pytest.mark.atf_reads_only
def test_it(cluster):
    comment = f"--comment={cluster.provider.workspace.name}"
    assert cluster.slurm.run(["salloc", "--no-shell", "-w", "n1", "--gres=gpu:1", comment]).ok
"""
READS = "import pytest\n@pytest.mark.atf_reads_only\ndef test_it(cluster): pass"


@pytest.mark.parametrize("mode", ["-q", "-n1"])
def test_a_node_that_the_last_epilog_drains_is_named(run_pytest, mode):
    with Sandbox(Shape(scripts={"Epilog": "sleep 1; exit 1"})) as site:
        run = run_pytest(mode, *ATTACH, environment=site.environment, test_it=LEAVES_A_JOB)

    assert (run.outcomes, run.is_green_anywhere) == ({"test_it": "right"}, False)
    assert run.report.problems == ["n1 went out during the run: IDLE+DRAIN (Epilog error)"]
    assert "GPUs: 4 in all: 0 right, 2 out, 2 not sampled" in run.verdict_lines


def test_a_rejected_node_and_one_in_no_partition_fail_a_run_unless_listed(run_pytest, tmp_path):
    short = NodeShape(1, "gpu:2", gres_conf=["Name=gpu File={dev}/gpu0"])
    partitions = ("PartitionName=main Nodes=n[1,3-4] Default=YES",)
    (file := tmp_path / "site.toml").write_text(
        'version = 1\n[[nodes]]\nnames = "n[1-4]"\ngpus = 2\n[out]\n"n[2-4]" = "new"\n'
    )
    with Sandbox(Shape((NodeShape(3, "gpu:2"), short), partitions=partitions)) as site:
        assert site.slurm.run(["scontrol", "update", "node=n3", "state=drain", "reason=fan"]).ok
        plain, listed = (
            run_pytest(*ATTACH, *more, "test_it.py", environment=site.environment, test_it=READS)
            for more in (
                [],
                [f"--atf-expect={file}", ROOT / "testsuite/test_expected.py", "--rootdir=."],
            )
        )

    faults = [(fault.key, fault.nodes) for fault in plain.report.faults]
    assert faults == [("rejected", ["n4"]), ("no partition", ["n2"])]
    assert (plain.status, plain.is_green_anywhere, "passed" in plain.output) == (1, False, False)
    assert plain.verdict_lines[1].startswith("Wrong: n4 was rejected by Slurm")
    assert plain.verdict_lines[2].startswith("  Next:     Name the missing devices in gres.conf")
    assert '<p class="grounds">n4 was rejected' in plain.files["report.html"]
    assert (listed.status, listed.report.faults) == (0, [])
    assert "GPUs: 8 in all: 0 right, 6 out, 2 not sampled" in listed.verdict_lines


def test_max_age_with_nothing_to_go_by_does_not_pass(run_pytest):
    with Sandbox() as site:
        without, missing = (
            run_pytest(
                *ATTACH, "--atf-max-age=7d", *more, environment=site.environment, test_it=READS
            )
            for more in ([], ["--atf-earlier=typo"])
        )

    assert (without.status, "needs --atf-earlier" in without.output) == (4, True)
    assert (missing.status, "has no earlier report to go by" in missing.output) == (1, True)
