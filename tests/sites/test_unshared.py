"""Runs on a cluster whose nodes cannot see the work folder."""

import pytest

from atf import Attached, Cluster, Sandbox, Site
from atf.cluster.polling import happens
from atf.slurm import queries
from tests import harness
from tests.harness import ATTACH, PYTEST, ROOT

# What a job is told of the folder leads nowhere.
HIDE = 'for word; do shift; set -- "$@" "$(printf %s "$word" | sed s/atf-work/unseen/g)"; done'
ODD = "a\\tb %s \\ $HOME `x` 'é' \t @atf 0 exit.1 n 7 " + "x" * 3000
HOLDS_JOBS = """
import pathlib, time

def test_it(cluster, node):
    cluster.sbatch(gres="gpu:1", node=node).step().started()
    cluster.salloc(gres="gpu:1", node=node).step().started()
    pathlib.Path("ready").touch()
    time.sleep(100)
"""


@pytest.fixture
def site():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def env(site, tmp_path):
    return harness.write_wrappers(tmp_path / "bin", {"srun": HIDE}, site.environment)


@pytest.mark.parametrize(
    ("module", "option", "words"),
    [
        ("test_mps.py", "-msmoke", "PASSED: 7 right"),
        ("test_every_node.py", "--atf-free-gpus", "GPUs: 4 in all: 4 right"),
    ],
)
def test_checks_pass_and_the_verdict_names_the_channel(env, tmp_path, module, option, words):
    status, output = harness.run(
        [*PYTEST, *ATTACH, ROOT / "testsuite" / module, option], tmp_path, env
    )

    assert (status, words in output) == (0, True), output
    assert "so Slurm carried the tasks' input and output" in output


@pytest.mark.parametrize("command", ["sbatch", "salloc"])
def test_any_text_passes_through_a_job_and_its_step(site, tmp_path, monkeypatch, command):
    monkeypatch.setattr("os.environ", site.environment)
    with Attached(Site(workdir=tmp_path, query_rate=200)) as provider:
        provider.do_without_folder()
        with Cluster(provider) as cluster:
            job = getattr(cluster, command)(gres="gpu:2", ntasks=2, node="n1")
            for task in job.task, *job.step().tasks:
                result = task.run(["sh", "-c", 'printf %s "$0"; echo "a\n b " >&2; exit 3', ODD])

                assert (result.exit_code, result.stdout, result.stderr) == (3, ODD, "a\n b \n")


def test_jobs_end_when_the_run_is_killed(site, env, tmp_path):
    (tmp_path / "test_it.py").write_text(HOLDS_JOBS)
    owner = harness.start([*PYTEST, *ATTACH], tmp_path, env)
    harness.wait_for((tmp_path / "ready").exists, owner)

    owner.kill()
    harness.finish(owner)

    assert happens(lambda: not queries.queue(site.slurm), 60)
