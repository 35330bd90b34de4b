"""`atf upgrade` between real releases, each fetched from Debian."""

import subprocess

import pytest

from tests.harness import ATF

SLURM_CONF = """\
ClusterName=site
SlurmctldHost=head.invalid
Prolog=/opt/site/prolog
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu,mps
NodeName=gpu[01-20] Sockets=2 CoresPerSocket=4 RealMemory=64000 Gres=gpu:a100:2,mps:200
PartitionName=gpu Nodes=ALL Default=YES
"""


@pytest.fixture
def upgrade(tmp_path):
    def upgrade(old, new, cores, cgroup):
        site = tmp_path / "site"
        site.mkdir(mode=0o755)
        (site / "slurm.conf").write_text(SLURM_CONF)
        (site / "gres.conf").write_text(f"Name=gpu Type=a100 File=/dev/nvidia[0-1] Cores={cores}\n")
        (site / "cgroup.conf").write_text(cgroup)
        argv = [*ATF, "upgrade", "--conf", site, "--from", old, "--to", new]
        done = subprocess.run(argv, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return upgrade


def test_all_that_would_take_a_site_down_from_22_05_to_24_11(upgrade):
    status, output = upgrade("22.05", "24.11", "0-1", "ConstrainKmemSpace=no\nCgroupAutomount=no\n")
    assert status == 1, output
    assert "Go through 23.11" in output
    assert "site/cgroup.conf:1: error: syntax" in output
    assert "site/cgroup.conf:2: warning: defunct" in output
    assert "site/gres.conf:1: error: cores-part-socket nodes: gpu[01-20]" in output


def test_jobs_survive_from_24_11_to_26_05(upgrade):
    status, output = upgrade("24.11", "26.05", "0-3", "ConstrainDevices=yes\n")
    assert status == 0, output
    assert "Yes. The controller and then the nodes were upgraded under 2 running" in output
    assert "Prolog" in output.partition("which leaves out")[2]
