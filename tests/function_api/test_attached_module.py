"""The function API against a cluster that it may not change."""

from pathlib import Path

from atf import NodeShape, Sandbox, Shape
from tests import harness
from tests.harness import ATTACH, PYTEST

REQUIREMENTS = {
    "setting": ('require_config_parameter("SelectTypeParameters", "CR_Core")', "has CR_CPU"),
    "member": (
        'require_config_parameter_includes("GresTypes", "shard")',
        "needs shard in GresTypes",
    ),
    "gres": ('require_config_parameter("Name", {"mps": {"Count": 8}}, source="gres")', "gres.conf"),
    "nodes": ('require_nodes(2, [("CPUs", 64)])', "2 nodes of CPUs=64, and 0 fit"),
    "version": ('require_version((99, 5), "too old")', "too old"),
    "sandbox": ('require_auto_config("it restarts things")', "it restarts things"),
}


def test_module_passes_unchanged_within_the_sites_options(tmp_path):
    module = Path(__file__).with_name("test_as_written_for_slurm.py")
    shape = Shape((NodeShape(count=3),), partitions=("PartitionName=gpu Nodes=ALL",))
    options = ["--atf-partition=gpu", "--atf-nodes=n[2-3]"]
    with Sandbox(shape) as site:
        status, output = harness.run(
            [*PYTEST, *ATTACH, *options, module], tmp_path, site.environment
        )
        jobs = site.slurm.query("squeue", "-h", "-t", "all", "-o", "%T %l %N").splitlines()

    assert (status, "7 passed" in output) == (0, True), output
    assert [job for job in jobs if "PENDING" in job or "n1" in job or " 10:00" not in job] == []


def test_requirement_that_does_not_hold_skips_and_says_so(tmp_path):
    for name, (call, _) in REQUIREMENTS.items():
        (tmp_path / f"test_{name}.py").write_text(f"import atf\ndef test_it():\n    atf.{call}\n")
    with Sandbox() as site:
        status, output = harness.run([*PYTEST, *ATTACH], tmp_path, site.environment)

    assert (status, f"{len(REQUIREMENTS)} skipped" in output) == (1, True), output
    assert [words for _, words in REQUIREMENTS.values() if words not in output] == []


def test_cancel_jobs_refuses_a_job_that_is_not_the_runs(tmp_path):
    (tmp_path / "test_it.py").write_text("import atf\ndef test_it():\n    atf.cancel_jobs([1])\n")
    with Sandbox() as site:
        site.slurm.run(["salloc", "--no-shell"])
        status, output = harness.run([*PYTEST, *ATTACH], tmp_path, site.environment)

        assert (status, "job 1 is not this run's" in output) == (1, True), output
        assert site.slurm.query("squeue", "-h", "-o", "%T") == "RUNNING\n"
