"""The recipe of docs/rehearsal.md: the same files on today's Slurm and on the next."""

import pytest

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
def rehearse(docker_run, tmp_path):
    def rehearse(version, cores, results):
        site = tmp_path / "site"
        site.mkdir(mode=0o755, exist_ok=True)
        (site / "slurm.conf").write_text(SLURM_CONF)
        (site / "gres.conf").write_text(f"Name=gpu Type=a100 File=/dev/nvidia[0-1] Cores={cores}\n")
        done = docker_run(
            *("--slurm", version, "--sandbox", "--mount", site, "--results", tmp_path / results),
            *("--atf-like=/mnt", "testsuite/test_mps.py", "-m", "smoke"),
        )
        return done.returncode, done.stdout + done.stderr

    return rehearse


def test_half_a_socket_works_on_22_05_and_stops_24_11(rehearse):
    status, output = rehearse("22.05", "0-1", "now")
    assert status == 0, output
    assert "7 passed" in output
    assert "Prolog" in output.partition("left out of the twin")[2]

    status, output = rehearse("24.11", "0-1", "next")
    assert status == 1, output
    assert "core specification 0-1 for node n1 doesn't match socket boundaries" in output
    assert "/mnt/gres.conf:1: error: cores-part-socket\n  nodes: gpu[01-20]\n" in output

    status, output = rehearse("24.11", "0-3", "fixed")
    assert status == 0, output
    assert "7 passed" in output
