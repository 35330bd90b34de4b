"""In the sandbox of one of atf's checks, what only Slurm can have caused is wrong."""

import pytest

from atf import Shape, Wrong
from atf.cluster.site import Site
from atf.errors import CannotRun
from atf.plugin import blame
from atf.sandbox.keeper import Keeper
from atf.sandbox.pool import Pool
from tests import harness
from tests.harness import PYTEST, ROOT

CHECK = "testsuite/test_nics.py::test_bound_job_gets_the_nic_beside_its_gpu"
# Puts another body into a check of the suite.
PLUGIN = """
import os, signal
from atf import CouldNotCheck
from atf.cluster.polling import happens
from atf.jobs.gate import Gate

def kill(sandbox, number):
    os.kill(int((sandbox.path / "spool/n1.pid").read_text()), number)
    assert happens(lambda: sandbox.keeper.has_ended("n1"), 60)
    raise CouldNotCheck("the node is silent")

def log(sandbox, words):
    with (sandbox.path / "log/n1.log").open("a") as file:
        file.write(f"error: {{words}}\\n")

def break_launches(sandbox):
    (sandbox.path / "plugstack.conf").write_text("required /no/such/plugin.so\\n")

def break_machine():
    Gate.argv = ["/no/such/program"]

def pytest_collection_modifyitems(items):
    items[0].obj = lambda cluster: {}
"""


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("kill(cluster.provider, signal.SIGABRT)", "1 wrong"),
        ("kill(cluster.provider, signal.SIGKILL)", "1 could not check"),
        ("log(cluster.provider, 'gres count underflow')", "1 wrong"),
        ("cluster.sbatch(gres='gpu:1', hold=True).started()", "1 wrong"),
        ("break_launches(cluster.provider) or cluster.srun(gres='gpu:1').started()", "1 wrong"),
        ("break_machine() or cluster.srun(gres='gpu:1').started()", "1 could not check"),
        ("log(cluster.provider, 'gres count underflow') or {}['field']", "1 wrong"),
        ("{}['field']", "1 could not check"),
    ],
    ids=[
        "crash",
        "killed from outside",
        "complaint",
        "job that never starts",
        "launch that breaks",
        "machine on which no launch works",
        "slip beside a complaint",
        "slip alone",
    ],
)
def test_verdict_on_a_sandbox_that_goes_astray(tmp_path, body, verdict):
    (tmp_path / "astray.py").write_text(PLUGIN.format(body))
    env = harness.environment(PYTHONPATH=f"{tmp_path}:{ROOT}")

    _, output = harness.run([*PYTEST, "-p", "astray", "--atf-cluster=sandbox", CHECK], ROOT, env)

    assert verdict in output.rpartition("\natf: ")[2], output


@pytest.mark.parametrize(("ending", "error"), [("kill -SEGV $$", Wrong), ("exit 1", CannotRun)])
def test_daemon_that_does_not_start_is_wrong_only_if_it_crashes(monkeypatch, ending, error):
    start = Keeper.start

    def start_badly(keeper, name, argv, environment):
        start(keeper, name, ["/bin/sh", "-c", ending] if name == "n1" else argv, environment)

    monkeypatch.setattr(Keeper, "start", start_badly)

    with pytest.raises(error, match="n1 ended"):
        Pool(Site()).start(Shape())


@pytest.mark.parametrize(
    ("said", "is_blamed"),
    [
        ("Invalid GRES record for gpu, count does not match File value", True),
        ('SHARING configuration lacks "File" specification', True),
        ("cannot find gpu plugin for gpu/nvml", False),
        ("Unable to bind listen port (6818): Address already in use", False),
    ],
)
def test_sandbox_that_does_not_start_is_slurms_fault_if_it_objects_to_the_gres(said, is_blamed):
    assert bool(blame.cause(CannotRun("it ended", words=said), None)) is is_blamed
