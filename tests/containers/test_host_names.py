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
