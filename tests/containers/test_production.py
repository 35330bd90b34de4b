"""docker/run --profile production: all passes there, and each fault of a card or of MPS is seen.

The tests share one cluster, and run in this order. From the nightly check on, another user has
GPUs 0 to 3 of each node. The last test takes the cgroups away.
"""

import json
import subprocess

import pytest

from tests.containers.engine import HOLD, Run, docker, eventually

ONE, TWO = NODES = "gpu-node-1", "gpu-node-2"
SITE_TOML = """
version = 1
[[nodes]]
names = "gpu-node-[1-2]"
gpus = {h100 = 8}
mps = 800
real_cards = true
confinement = true
mps_enforced = true
mps_multiuser = true
health = "test ! -e /work/sick.$SLURMD_NODENAME"
"""
OCCUPY = """
import sys, time
sys.path.append("/src/tests/gpu/fake")
import fake_machine
fake_machine.publish(4, {"memory": 70 << 30, "busy_until": 0, "mps": False})
time.sleep(500)
"""


class Site:
    def __init__(self, run):
        self.run = run
        self.healthy = json.loads(run.on("submit", "cat", "/work/gpus.json"))
        self.write("site.toml", SITE_TOML)

    def write(self, name, text):
        self.root("submit", 'printf "%s\\n" "$1" >"/work/$0"', name, text)

    def root(self, host, script, *arguments):
        return self.run.on(host, "sh", "-c", script, *arguments, user="root")

    def set(self, one=(), two=()):
        self.write("gpus.json", json.dumps({**self.healthy, ONE: dict(one), TWO: dict(two)}))

    def run_mps_for(self, one, two):
        self.write(f"mps.{ONE}", one)
        self.write(f"mps.{TWO}", two)

    def pytest(self, *options):
        """The exit status, and the output on one line."""
        argv = ["docker", "exec", "-u", "tester", "-e", "COLUMNS=400", self.run.container("submit")]
        argv += ["pytest", "-q", "--tb=line", "--atf-report=/results/report", *options]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=300)
        print(done.stdout, done.stderr)
        return done.returncode, " ".join(done.stdout.split())

    def every_node(self, *options):
        return self.pytest("testsuite/test_every_node.py", "--atf-expect=/work/site.toml", *options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), "--profile", "production", *HOLD) as run:
        yield Site(run.held())


def missing(output, *texts):
    return [text for text in texts if text not in output]


def test_smoke_passes_with_one_daemon_for_the_node(site):
    status, output = site.pytest("-m", "smoke")

    assert (status, "no card was asked" in output) == (0, False)


def test_every_node_passes_with_a_daemon_for_each_gpu_or_job(site):
    site.run_mps_for("gpu", "job")
    status, output = site.every_node("--atf-every-node")

    assert (status, "could not be made" in output) == (0, False)
    assert site.root(ONE, "ls /run/mps").split() == [f"gpu_{index}" for index in range(8)]


def test_probe_that_our_own_memory_limit_kills_blames_no_card(site):
    options = ["testsuite/test_cards.py", "-k", "one and GPU", "--atf-job-option=--mem=24"]
    status, output = site.pytest(*options)

    assert (status, missing(output, "was killed by signal 9")) == (1, [])
    assert "crashed" not in output


def test_nightly_check_passes_beside_another_users_job(site):
    def as_neighbour(*command):
        return site.run.on("submit", *command, user="neighbour")

    site.run_mps_for("node", "node")
    as_neighbour("sbatch", "-t9", "--gres=gpu:4", "-N2", "-o/dev/null", "--wrap=sleep 500")
    eventually(lambda: as_neighbour("squeue", "--me", "-htRUNNING"), "the neighbour's job")
    status, output = site.every_node("--atf-free-gpus")

    assert (status, missing(output, "8 right")) == (0, [])
    assert as_neighbour("squeue", "--me", "-htRUNNING")


def test_each_fault_of_a_card_is_named(site):
    stranger = ["-e", "FAKE_GPU=/run/gpus", "-e", f"SLURMD_NODENAME={ONE}", "-u", "neighbour"]
    docker("exec", "-d", *stranger, site.run.container(ONE), "/usr/bin/python3", "-c", OCCUPY)
    site.set(
        one={"remapping": {5: "pending", 6: "failed"}, "flips_a_bit": 7, "mps_unreachable": True},
        two={
            "ecc_errors": {4: 2},
            "compute_modes": {5: 2, 6: 3},
            "lanes": {6: 4},
            "mps_ceiling": 25,
            "cards": 9,  # one that gres.conf lacks
        },
    )
    site.write(f"sick.{TWO}", "")
    status, output = site.every_node("--atf-free-gpus")
    site.root("submit", f"rm /work/sick.{TWO}")

    assert status == 1
    assert not missing(
        output,
        "is not empty: 71,828 MiB are in use, by python3",
        "of neighbour, in no job",
        "whose remapping is pending",
        "has failed to remap a row",
        "1 of 16384 results are wrong",
        "is no MPS client on GPU 7",
        "has had 2 uncorrected ECC errors",
        "is in compute mode PROHIBITED",
        f"{TWO} GPU 6 has the compute mode EXCLUSIVE_PROCESS",
        f"{TWO} GPU 6 has a PCIe link of x4",
        "holds it to 32 of 132 multiprocessors",
        "has 50 percent of GPU 7, but it can use 32 of 132",
        "should be confined",
        "the health command `test ! -e /work/sick.$SLURMD_NODENAME` exits with 1",
    )


def test_faults_of_a_site_without_cgroups_are_named(site):
    edit = "s,proctrack/cgroup,proctrack/linuxproc,; s,task/cgroup,task/none,"
    for host in ("controller", *NODES, "submit"):
        site.root(host, f"sed -i '{edit}' /etc/slurm/*.conf")
    site.root("controller", "scontrol reconfigure")
    restart = "echo quit | nvidia-cuda-mps-control; sleep 0.2; nvidia-cuda-mps-control -d"
    site.root(TWO, restart)
    site.run_mps_for("gpu", "node")
    site.set(one={"mps_misplaced": True}, two={"misnumbered": True})
    status, output = site.every_node("--atf-free-gpus")

    assert status == 1
    assert not missing(
        output,
        "it must serve the job's GPU",
        "but the driver gives it GPU-00abcdef",
        "demands mps_multiuser, but MPS serves one user at a time",
        "ProctrackType is proctrack/linuxproc",
    )
