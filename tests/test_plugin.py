"""The plugin in a user's own project: which cluster it takes, and what it makes of outcomes."""

import pytest

from atf import Sandbox, Shape
from atf.cluster.attached import is_configured
from atf.defects import every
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


OTHER_PROJECT = """
import sys, pytest

class Lazy:
    def __getattribute__(self, name):
        if name == "__class__" and sys._getframe(1).f_globals["__name__"] == "inspect":
            caller = sys._getframe(2).f_globals["__name__"]
            assert not caller.startswith("atf"), "woken"
        return object.__getattribute__(self, name)

settings = Lazy()

def test_it(request):
    assert request.fixturenames == ["request"]
    loaded = {name for name in sys.modules if name.startswith("atf.")}
    assert loaded == {f"atf.plugin{name}" for name in ("", ".options", ".run", ".fixtures")}

def test_skip():
    pytest.skip()
"""


def test_project_that_does_not_use_atf_is_left_alone(tmp_path):
    env = harness.environment(SLURM_CONF="/no/such")

    status, output = run(tmp_path, OTHER_PROJECT, "-pno:hypothesispytest", env=env)

    assert (status, "atf cluster" in output, "atf verdict" in output) == (0, False, False), output


def test_function_api_is_found_in_code_alone_and_works_through_a_helper(tmp_path):
    (tmp_path / "helper.py").write_text(
        "def path():\n    import atf\n    return atf.module_tmp_path"
    )
    (tmp_path / "test_says.py").write_text("import atf\ndef test_it(): 'atf.run_command'")
    (tmp_path / "test_uses.py").write_text("import atf as lib\ndef test_it(): lib.run_command")
    source = "import helper\ndef test_it(): assert helper.path().is_dir()"

    _, listing = run(tmp_path, source, "--collect-only", "-q", "-m", "atf")
    status, output = run(tmp_path, source, "test_it.py") if not is_configured() else (0, "")

    assert [line for line in listing.splitlines() if "::" in line] == ["test_uses.py::test_it"]
    assert status == 0, output


LOSES_MPS = """
from atf import Shape, needs

def test_plain(cluster): pass

@needs(mps=True, shape=Shape(settings={"GresTypes": "gpu"}))
def test_it(cluster, node): pass
"""


def test_sandbox_that_lacks_what_it_was_built_with_does_not_skip(tmp_path):
    status, output = run(tmp_path, LOSES_MPS, "--atf-cluster=sandbox")

    assert (status, "built with Gres=gpu:2,mps:200, and lacks it" in output) == (1, True), output


NEVER_STARTS = """
import atf, pytest

def fail(sandbox):
    print("a start")
    raise atf.CouldNotCheck("munged ended")

atf.Sandbox.__enter__ = fail

@pytest.mark.parametrize("gpus", [pytest.param(n, marks=atf.needs(gpus=n)) for n in (3, 4, 5)])
def test_it(cluster, gpus): pass
"""


def test_sandbox_that_cannot_start_says_so_once(tmp_path):
    status, output = run(tmp_path, NEVER_STARTS, "--atf-cluster=sandbox")

    assert (status, "does not start: munged ended (1 check)" in output) == (1, True), output
    assert "1 could not check, 2 not run" in output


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


SEEN = """
import pytest
from atf import Wrong, defects

harmless = next(each for each in defects.every() if not each.harm)

def test_harmless(cluster):
    raise defects.KnownDefect(harmless)

def test_harmful(cluster):
    raise defects.KnownDefect(harmless, defects.find("share-of-gpu-held-whole"))

def test_another_rule_is_broken(cluster, node):
    cluster.srun(gres="mps:50", node=node).started()
    raise defects.KnownDefect(harmless)

def test_skips_after_a_broken_rule(cluster, node):
    cluster.srun(gres="mps:50", node=node).started()
    pytest.skip()

def test_devices_leak(cluster, monkeypatch):
    def leak():
        raise Wrong("devices did not come back")
    monkeypatch.setattr(cluster.group, "finish", leak)
    raise defects.KnownDefect(harmless)
"""


def test_attached_only_a_harmful_defect_fails_and_none_hides_another_fault(tmp_path):
    fault = {"TaskProlog": "echo export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=51"}
    expected = {
        "": ["XFAIL", "FAILED"],
        "none": ["FAILED", "FAILED"],
        "share-of-gpu-held-whole": ["XFAIL", "XFAIL"],
        "all": ["XFAIL", "XFAIL", "FAILED", "FAILED", "FAILED"],
    }
    with Sandbox(Shape(scripts=fault)) as sandbox:
        for accepted, due in expected.items():
            options = [f"--atf-accept-defect={accepted}"] * bool(accepted)
            options += ["-k", "" if due[2:] else "test_harm"]
            _, output = run(tmp_path, SEEN, *ATTACH, "-v", *options, env=sandbox.environment)
            assert outcomes(output) == due, output

    harmless = next(each for each in every() if not each.harm)
    assert f"  {harmless.id}: {' '.join(harmless.way_out.split())}" in output
    assert "Wrong: devices did not come back Check: test_devices_leak" in " ".join(output.split())


HOLDS_JOBS = """
import pathlib, time, pytest

@pytest.mark.parametrize("number", range(4))
def test_it(cluster, node, number):
    cluster.sbatch(gres="gpu:1", node=node).started()
    cluster.sbatch(hold=True).id
    pathlib.Path(__file__).with_name("ready").touch()
    time.sleep(100)
"""


INTERRUPTS_THE_WAKING = """
import importlib, os

def import_module(name, *rest, real=importlib.import_module, once=[KeyboardInterrupt]):
    if name == "atf.report.plugin" and once and "PYTEST_XDIST_WORKER" not in os.environ:
        raise once.pop()
    return real(name, *rest)

importlib.import_module = import_module
"""


def test_parallel_run_that_is_interrupted_while_the_plugin_wakes_has_a_verdict(tmp_path):
    (tmp_path / "conftest.py").write_text(INTERRUPTS_THE_WAKING)

    status, output = run(tmp_path, "def test_it(cluster): pass", "-n1")

    assert (status, "it was interrupted" in output) == (2, True), output


def test_sigterm_of_a_parallel_run_leaves_no_job(tmp_path):
    (tmp_path / "test_it.py").write_text(HOLDS_JOBS)
    with Sandbox() as site:
        owner = harness.start([*PYTEST, "-n2"], tmp_path, site.environment)
        harness.wait_for((tmp_path / "ready").exists, owner)

        owner.terminate()
        owner.wait(100)

        states = site.slurm.query("squeue", "-h", "-t", "pending,running", "-o", "%T")
        status, output = harness.finish(owner)
    assert (status, states, "it was interrupted" in output) == (2, "", True), output
    assert not (tmp_path / ".atf-work").exists()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--atf-cluster=real", "auto, sandbox, attach"),
        ("--atf-queue-wait=5m", "--atf-queue-wait takes a plain number"),
        ("--atf-max-age=7", "a number and a unit"),
        ("--atf-metrics=/no/such/atf.prom", "cannot write in /no/such"),
        ("--atf-nodes=n[1-", "brackets"),
        ("--atf-accept-defect=typo", "no known defect has the id 'typo'"),
    ],
)
def test_bad_option_is_named(tmp_path, option, words):
    status, output = run(tmp_path, USES_MPS, option)

    assert (status, words in output) == (4, True), output
