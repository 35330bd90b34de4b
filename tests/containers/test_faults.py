"""Breaks the containers' cluster under a running test, and judges the verdict that comes out."""

import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import pytest

from tests.containers.engine import HOLD, docker, eventually

# From the fault to the verdict. The tests inside have no time limit that could stand in for it.
HANG = 240
# Each look into a container starts several processes, on CPUs that the clusters need.
PAUSE = 2
# It is refused if the node has come back by itself meanwhile.
RESUME = 'scontrol update "nodename=$0" state=resume || true'


class Verdict:
    """How a pytest run on the submit host ended."""

    status = output = passed = None


@contextmanager
def paused_in(cluster, *scenarios):
    """Runs scenarios.py up to `wait_for_the_fault`, then the block, then the rest."""
    tests = [f"tests/containers/scenarios.py::{name}" for name in scenarios]
    command = ["pytest", "--timeout=0", "--junitxml=/tmp/junit.xml", *tests]
    verdict = Verdict()
    with subprocess.Popen(
        ["docker", "exec", "--user", "tester", cluster.container("submit"), *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as run:
        try:

            def is_ready():
                assert run.poll() is None, run.stdout.read()
                return "ready" in cluster.on("submit", "ls", "/work").split()

            eventually(is_ready, "the scenario's jobs", pause=PAUSE)
            yield verdict
            go_on(cluster)
            faulted = time.monotonic()
            verdict.output, _ = run.communicate(timeout=HANG)
        finally:
            run.kill()
    print(verdict.output, f"The verdict took {time.monotonic() - faulted:.0f} s.")
    verdict.status = run.returncode
    cases = ElementTree.fromstring(cluster.on("submit", "cat", "/tmp/junit.xml")).iter("testcase")
    verdict.passed = [
        case.get("name")
        for case in cases
        if case.get("name") and not {part.tag for part in case} & {"failure", "error", "skipped"}
    ]


def go_on(cluster):
    cluster.on("submit", "touch", "/work/go-on")


def assert_nothing_is_left(cluster):
    def is_clear():
        if cluster.on("submit", "sh", "-c", "squeue --noheader || echo no answer"):
            return False
        states = dict(map(str.split, cluster.on("submit", "sinfo", "-hNo", "%N %t").splitlines()))
        # Slurm calls a node that it has given up on only every 200 s. An administrator resumes it.
        for node in (node for node, state in states.items() if state == "down*"):
            cluster.on("submit", "sh", "-c", RESUME, node, user="root")
        return list(states.values()) == ["idle"] * 2

    try:
        # Well inside the jobs' time limit, which would clear them anyway.
        eventually(is_clear, "an empty queue and idle nodes", timeout=120, pause=PAUSE)
    finally:
        print(cluster.on("submit", "sh", "-c", "squeue; sinfo --Node --long; true"))
    for node in ("gpu-node-1", "gpu-node-2"):
        assert "tester" not in cluster.on(node, "ps", "-eo", "user=", user="root").split()


def assert_could_not_check(verdict, blamed):
    assert verdict.passed == []
    assert verdict.status != 0
    (reason,) = re.findall(r"(?ms)^Could not check: (.*?)^[-=]{3}", verdict.output)
    assert blamed in reason


@contextmanager
def killed(cluster, host):
    docker("kill", cluster.container(host))
    yield
    docker("start", cluster.container(host))


@contextmanager
def cut_off(cluster, host):
    ((network, _),) = cluster.inspect(host)["NetworkSettings"]["Networks"].items()
    docker("network", "disconnect", network, cluster.container(host))
    yield
    docker("network", "connect", "--alias", host, network, cluster.container(host))


@pytest.mark.parametrize(
    ("fault", "scenario", "slurm"),
    [
        (killed, "test_only_holds_a_gpu[sbatch]", "22.05"),
        (killed, "test_only_holds_a_gpu[srun]", "26.05"),
        (killed, "test_launches_a_step", "24.11"),
        (cut_off, "test_only_holds_a_gpu[sbatch]", "26.05"),
        (cut_off, "test_only_holds_a_gpu[srun]", "24.11"),
        (cut_off, "test_launches_a_step", "22.05"),
    ],
)
def test_node_lost_in_mid_job_is_named_and_nothing_passes(start_run, fault, scenario, slurm):
    cluster = start_run("--slurm", slurm, *HOLD).held()

    with ExitStack() as until_the_verdict, paused_in(cluster, scenario) as verdict:
        until_the_verdict.enter_context(fault(cluster, "gpu-node-2"))

    assert_could_not_check(verdict, "gpu-node-2")
    assert_nothing_is_left(cluster)


@pytest.mark.parametrize(("fault", "slurm"), [(killed, "24.11"), (cut_off, "26.05")])
def test_controller_gone_is_named_and_no_job_outlives_its_return(start_run, fault, slurm):
    cluster = start_run("--slurm", slurm, *HOLD).held()
    scenarios = "test_has_jobs_of_every_kind", "test_comes_next"

    with ExitStack() as until_the_verdict, paused_in(cluster, *scenarios) as verdict:
        until_the_verdict.enter_context(fault(cluster, "controller"))

    assert_could_not_check(verdict, "controller")
    assert_nothing_is_left(cluster)


def restart_controller_under(cluster, scenario):
    cluster.on("submit", "rm", "-f", "/work/ready", "/work/go-on")
    with paused_in(cluster, scenario) as verdict:
        docker("stop", cluster.container("controller"))
        go_on(cluster)
        time.sleep(3)  # The outage, which the test runs into.
        docker("start", cluster.container("controller"))
    assert_nothing_is_left(cluster)
    return verdict


@pytest.mark.parametrize("slurm", ["22.05", "24.11", "26.05"])
def test_jobs_keep_their_devices_across_a_controller_restart(start_run, slurm):
    cluster = start_run("--slurm", slurm, *HOLD).held()
    scenarios = ["test_devices_outlast_the_controller"]
    if slurm != "22.05":
        scenarios += ["test_rest_of_a_shared_gpu_stays_usable", "test_shared_gpu_stays_shared"]

    for scenario in scenarios:
        verdict = restart_controller_under(cluster, scenario)
        assert (verdict.status, verdict.passed) == (0, [scenario])


def test_22_05_forgets_its_shared_gpus_in_a_restart(start_run):
    """The defect restart-forgets-shared-gpu, by its own symptom."""
    cluster = start_run("--slurm", "22.05", *HOLD).held()

    verdict = restart_controller_under(cluster, "test_rest_of_a_shared_gpu_stays_usable")

    assert "is pending with reason Resources and will never start" in verdict.output
    pytest.xfail("known Slurm defect restart-forgets-shared-gpu: no further job may share it")
