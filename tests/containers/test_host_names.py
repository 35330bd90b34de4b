"""Sandboxes on machines whose own name leads nowhere usual, and that have loopback alone."""

import subprocess

import pytest

from tests.containers.engine import DOCKER_RUN, docker

# A task that calls its srun back, and a controller that wakes a waiting step.
CHECKS = "testsuite/test_mps.py", "-m", "smoke", "-k", "100_percent or third_step"


@pytest.mark.parametrize("slurm", ["22.05", "26.05"])
@pytest.mark.parametrize("hosts", [["--add-host", "box:127.0.1.1"], []], ids=["debian", "unknown"])
def test_sandbox_works_whatever_the_host_name_resolves_to(slurm, hosts):
    image = subprocess.check_output([DOCKER_RUN.with_name("build"), slurm], text=True).strip()
    machine = "--network", "none", "--hostname", "box", *hosts, "--ulimit", "nofile=8192"

    output = docker("run", "--rm", "--init", "--user", "tester", *machine, image, "pytest", *CHECKS)

    assert "atf: PASSED: 2 right" in output


LISTENERS = """
import psutil
from atf import Cluster, Sandbox, Shape

with Sandbox(Shape(settings={"AccountingStorageType": "accounting_storage/slurmdbd"})) as sandbox:
    with Cluster(sandbox) as cluster:
        for job in cluster.sbatch(), cluster.salloc():
            job.step().started()
        cluster.srun().started()
        print(*{each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"})
    assert sandbox.slurm.run(["/usr/bin/srun", "true"]).ok
"""


@pytest.mark.parametrize("slurm", ["22.05", "26.05"])
def test_sandbox_keeps_to_loopback_where_users_may_have_namespaces(slurm):
    image = subprocess.check_output([DOCKER_RUN.with_name("build"), slurm], text=True).strip()
    machine = ["--network", "none", "--hostname", "box", "--add-host", "box:127.0.1.1"]
    machine += ["--security-opt", "seccomp=unconfined", "--security-opt", "apparmor=unconfined"]
    run = "run", "--rm", "--init", "--user", "tester", "--ulimit", "nofile=8192", *machine, image

    assert docker(*run, "python", "-c", LISTENERS).split() == ["127.0.0.1"]
    assert "atf: PASSED: 2 right" in docker(*run, "pytest", *CHECKS)
