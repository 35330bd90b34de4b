"""docker/run: what it starts, what it hands back, and that it leaves nothing behind."""

import os
import signal
from xml.etree import ElementTree

import pytest

from tests.containers.engine import HOLD, docker, eventually

HOSTS = "controller", "gpu-node-1", "gpu-node-2", "submit"
COULD_NOT_RUN = 125


def cases_in(results):
    cases = ElementTree.parse(results / "junit.xml").iter("testcase")
    return {case.get("name"): [child.tag for child in case] for case in cases if case.get("name")}


@pytest.fixture
def own_tests(tmp_path):
    """Writes a test file into a folder for --mount."""

    def write(source):
        folder = tmp_path / "a site's, tests $HOME"
        folder.mkdir(mode=0o755)
        (folder / "test_own.py").write_text(source)
        return folder

    return write


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--slurm", "23.02"], "no image of Slurm '23.02'. Choose 22.05, 24.11 or 26.05"),
        (["--slurm"], "--slurm needs a value"),
        (["--profile=billing"], "no profile 'billing'"),
        (["--sandbox", "--profile", "accounting"], "--sandbox has none"),
        (["--mount", "/no/such folder"], "'/no/such folder' is no folder"),
        (["-k", "mps", "--", "sinfo"], "'-k' is for pytest"),
        (["--"], "-- needs a command"),
    ],
)
def test_bad_arguments_are_named(docker_run, args, complaint):
    done = docker_run(*args)
    assert complaint in done.stderr
    assert done.returncode == COULD_NOT_RUN


def test_says_so_when_no_engine_answers(docker_run, tmp_path):
    done = docker_run(env={**os.environ, "DOCKER_HOST": f"unix://{tmp_path}/none"})
    assert "no Docker engine answers" in done.stderr
    assert done.returncode == COULD_NOT_RUN


def test_hands_back_status_junit_and_logs(start_run, own_tests):
    folder = own_tests(
        "def test_passes(cluster): cluster.sbatch(gres='gpu:1').started()\n"
        "def test_fails(): open('/mnt/written', 'w')\n"
    )
    run = start_run("--mount", folder, "/mnt/test_own.py")

    assert run.process.wait() == pytest.ExitCode.TESTS_FAILED
    assert cases_in(run.results) == {"test_passes": [], "test_fails": ["failure"]}
    assert "Read-only file system: '/mnt/written'" in run.output
    logs = {log.name: log.read_text() for log in (run.results / "logs").iterdir()}
    assert "JobId=1" in logs["slurmctld.log"]
    assert "slurmd started" in logs["slurmd.gpu-node-1.log"]
    assert "slurmd started" in logs["slurmd.gpu-node-2.log"]
    assert run.leftovers() == []


def test_an_unreadable_mount_is_named_and_no_old_verdict_stays(docker_run, tmp_path):
    (tmp_path / "private").mkdir(mode=0o000)
    (tmp_path / "results").mkdir()
    (tmp_path / "results/junit.xml").write_text("an earlier run's")

    done = docker_run("--sandbox", "--mount", tmp_path / "private")

    assert f"{tmp_path}/private" in done.stderr
    assert done.returncode == COULD_NOT_RUN
    assert not (tmp_path / "results/junit.xml").exists()


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm"],
)
def test_interrupted_run_keeps_its_results_and_removes_the_rest(start_run, own_tests, send, number):
    folder = own_tests(
        "import time\n"
        "def test_done(): pass\n"
        "def test_endless(): print('\\nwaiting', flush=True); time.sleep(600)\n"
    )
    run = start_run("--mount", folder, "-s", "/mnt/test_own.py")
    run.wait_for("^waiting$")

    send(run.process.pid, number)
    run.wait_for("Removing")
    send(run.process.pid, number)  # An impatient second one.

    assert run.process.wait() == 128 + number
    assert cases_in(run.results) == {"test_done": []}
    assert run.leftovers() == []


def test_ctrl_c_while_the_containers_are_made_removes_them(start_run):
    run = start_run(*HOLD)
    eventually(run.leftovers, "the first part of the cluster")

    os.killpg(run.process.pid, signal.SIGINT)

    assert run.process.wait() == 128 + signal.SIGINT
    assert run.leftovers() == []


def test_a_daemon_that_stops_at_the_start_is_named(start_run):
    run = start_run("--profile", "accounting", *HOLD)
    running = "--quiet", "--filter", f"name={run.project}.gpu-node-2"
    docker("kill", eventually(lambda: docker("ps", *running).strip(), "the node's container"))

    assert run.process.wait() == COULD_NOT_RUN
    run.wait_for(r"gpu-node-2.1 stopped:")
    assert run.leftovers() == []


def test_two_runs_at_once_are_separate_clusters_like_a_sites(start_run):
    first, second = start_run(*HOLD), start_run(*HOLD)
    runs = first.held(), second.held()
    hosts = [run.inspect(host) for run in runs for host in HOSTS]
    addresses = {
        network["IPAddress"]
        for host in hosts
        for network in host["NetworkSettings"]["Networks"].values()
    }
    assert len(addresses) == len(hosts)
    for config in (host["HostConfig"] for host in hosts):
        assert not any(config[key] for key in ("Privileged", "CapAdd", "PortBindings"))

    def owner(host, daemon):
        return first.on(host, "ps", "-o", "user=", "-C", daemon).split()[0]

    assert (owner("controller", "slurmctld"), owner("gpu-node-1", "slurmd")) == ("slurm", "root")
    assert first.on("submit", "ps", "-o", "user=", "-C", "cat").split() == ["tester"]

    keys = {run.on("submit", "sha256sum", "/etc/munge/munge.key", user="root") for run in runs}
    assert len(keys) == 2
    assert docker("run", "--rm", hosts[0]["Image"], "ls", "-A", "/etc/munge") == ""

    first.process.stdin.close()
    assert first.process.wait() == 0
    assert second.on("submit", "srun", "-w", "gpu-node-2", "hostname") == "gpu-node-2\n"
