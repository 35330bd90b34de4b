"""The function API against a cluster that it may not change."""

from pathlib import Path

import pytest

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
    "version": ('require_version((99, 5), reason="too old")', "too old"),
    "accounting": ("require_accounting()", "needs AccountingStorageType"),
    "modify": ("require_accounting(modify=True)", "changes the accounting database"),
    "file": ('require_config_file("fake_gpus.conf", "")', "it writes fake_gpus.conf"),
    "text": ('require_config_parameter("Name", "gpu Type=x", source="gres")', "Name=gpu Type=x"),
    "key": ('require_nodes(1, [("Weight", 7)])', "of Weight=7, and 0 fit"),
    "restart": ("restart_slurm()", "it restarts Slurm"),
    "root": ('run_command("true", user="nobody")', "as nobody"),
    "folder": ('properties["slurm-config-dir"]', "for its slurm-config-dir"),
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

    assert (status, output.count("SKIPPED [1]")) == (1, len(REQUIREMENTS)), output
    assert [words for _, words in REQUIREMENTS.values() if words not in output] == []


def test_cancel_jobs_refuses_a_job_that_is_not_the_runs(tmp_path):
    (tmp_path / "test_it.py").write_text("import atf\ndef test_it():\n    atf.cancel_jobs([1])\n")
    with Sandbox() as site:
        site.slurm.run(["salloc", "--no-shell"])
        status, output = harness.run([*PYTEST, *ATTACH], tmp_path, site.environment)

        assert (status, "job 1 is not this run's" in output) == (1, True), output
        assert site.slurm.query("squeue", "-h", "-o", "%T") == "RUNNING\n"


@pytest.fixture(scope="module")
def site():
    with Sandbox() as site:
        yield site


def run_attached(site, folder, body, *options, env=None):
    (folder / "test_it.py").write_text(f"import atf, shutil\n{body}")
    argv = [*PYTEST, *ATTACH, *options, "test_it.py"]
    return harness.run(argv, folder, env or site.environment)


TWO_TESTS = "def test_first():\n    atf.{}\ndef test_second():\n    atf.run_command('touch $RAN')\n"


@pytest.mark.parametrize(
    ("workdir", "variables", "call", "words"),
    [
        ("a:b", {}, 'run_job("true")', "no colon in its path"),
        (".", {"BASH_FUNC_srun%%": "() { :; }"}, 'run_job("true")', "shell function"),
        (".", {}, 'run_job("--exclude=n2 true")', "on n1, outside --atf-nodes"),
        (".", {}, "run_command(f\"{shutil.which('srun')} -w n1 true\")", "outside --atf-nodes"),
    ],
    ids=["colon", "function", "own-exclude", "by-path"],
)
def test_run_stops_where_its_limits_would_not_hold(site, tmp_path, workdir, variables, call, words):
    (tmp_path / workdir).mkdir(exist_ok=True)
    env = {**site.environment, **variables, "RAN": str(tmp_path / "ran")}
    options = "--atf-nodes=n2", f"--atf-workdir={tmp_path / workdir}"

    status, output = run_attached(site, tmp_path, TWO_TESTS.format(call), *options, env=env)

    assert (status, words in output, (tmp_path / "ran").exists()) == (1, True, False), output


def test_sites_job_options_reach_a_tests_own_commands(site, tmp_path):
    body = """def test_it():
    job = atf.get_job(atf.submit_job_sbatch("--hold --wrap=true"))
    assert (job["Nice"], job["Contiguous"]) == (7, 1)
    assert atf.cancel_all_jobs()
    assert atf.get_version("bin/scontrol") == atf.get_version("sbin/slurmd")
"""
    site.slurm.run(["salloc", "--no-shell", "--job-name=a colleague's"])

    status, output = run_attached(site, tmp_path, body, "--atf-job-option=--nice=7 --contiguous")

    assert status == 0, output
    assert site.slurm.query("squeue", "-h", "-o", "%j") == "a colleague's\n"


NO_VERDICT = """
def test_silence_is_no_refusal():
    atf.run_job("silent", xfail=True)
def test_silence_is_no_zero():
    assert atf.submit_job_sbatch("silent") == 0
def test_hang_is_no_refusal():
    assert atf.run_job("hang", timeout=0.2, xfail=True)["exit_code"] != 0
def test_hang_is_no_zero():
    assert atf.submit_job_sbatch("hang", timeout=0.2) == 0
def test_hang_is_not_wrong():
    assert atf.run_job("hang", timeout=0.2)["exit_code"] == 0
def test_sites_policy_is_no_refusal():
    atf.run_job("barred", xfail=True, fatal=True)
def test_queue_is_not_wrong():
    job = atf.submit_job_sbatch("--begin=now+600 --wrap=true")
    assert atf.wait_for_job_state(job, "RUNNING", timeout=0.2)
"""
TROUBLE = """case $* in
*hang) exec sleep 60 ;;
*silent) why='Socket timed out on send/recv operation' ;;
*barred) why='Invalid account or account/partition combination specified' ;;
esac
[ -z "$why" ] || { echo "${0##*/}: error: Unable to allocate resources: $why" >&2; exit 1; }"""


def test_time_out_or_silence_is_never_a_verdict(site, tmp_path):
    wrappers = dict.fromkeys(("sbatch", "srun"), TROUBLE)
    env = harness.write_wrappers(tmp_path / "bin", wrappers, site.environment)

    status, output = run_attached(site, tmp_path, NO_VERDICT, env=env)

    assert (status, "INCOMPLETE: 7 could not check" in output) == (1, True), output
