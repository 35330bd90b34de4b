"""What an administrator can do to a sandbox, its database, and where it all listens."""

from pathlib import Path

import psutil
import pytest

from atf import BadInput, Cluster, NodeShape, Sandbox, Shape
from atf.cluster.polling import happens
from atf.cluster.shape import SLURMDBD
from atf.sandbox import network, programs
from tests import harness
from tests.harness import ATTACH, PYTEST


def processes_of(sandbox):
    def belongs(process):
        conf = (process.info["environ"] or {}).get("SLURM_CONF", "")
        return f"{sandbox.path}/" in " ".join([conf, *(process.info["cmdline"] or ())])

    return [*filter(belongs, psutil.process_iter(["environ", "cmdline"]))]


def listeners(processes):
    return {
        (process.name().removesuffix("-wlm"), each.laddr.ip)
        for process in processes
        if process.name().startswith(("slurmd", "slurmctld", "srun", "salloc", "maria"))
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }


def only_address(sandbox):
    if (sandbox.path / "bin/srun").exists():  # it has a namespace
        return "127.0.0.1"
    if network.own_address() is None or network.own_address().startswith("127.0.1."):
        pytest.skip("Slurm cannot be held to one address under this host's name")
    return network.own_address()


def test_job_on_two_nodes_lives_through_every_restart():
    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        job = cluster.sbatch(nodes=list(cluster.nodes), gres="gpu:1").started()
        before = (sandbox.path / "spool/n2.pid").read_text()

        sandbox.control.restart_node("n2")
        assert (sandbox.path / "spool/n2.pid").read_text() != before
        with (sandbox.path / "slurm.conf").open("a") as conf:
            conf.write("MaxArraySize=77\n")
        sandbox.control.reconfigure()
        assert sandbox.inventory.config["maxarraysize"] == "77"
        sandbox.control.restart_all()

        assert len(job.step(gres="gpu:1", cpus=1).started().tasks) == 2


def test_each_node_has_a_munged_of_its_own():
    """A default build of Slurm needs that for a step on two nodes. Debian's does not."""
    with Sandbox() as sandbox:
        show = 'cat "${SLURM_CONF%/*}/slurm.conf" "$SLURM_CONF" | tac | grep -m1 ^AuthInfo='
        sockets = sandbox.slurm.run(["srun", "-N2", "sh", "-c", show]).stdout.split()

        assert len({each for each in sockets if Path(each.split("=")[2]).is_socket()}) == 2


def test_srun_listens_on_one_address_alone():
    with Sandbox() as sandbox, Cluster(sandbox) as cluster:
        cluster.srun(node="n1").started()
        cluster.sbatch(node="n2").step().started()

        address = only_address(sandbox)
        names = "slurmctld", "slurmd", "srun"
        assert listeners(processes_of(sandbox)) == {(name, address) for name in names}


def test_prefix_without_munge_takes_it_from_path(tmp_path, monkeypatch):
    real = programs.provide().paths
    for folder in ("bin", "lib/slurm", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "lib/slurm/auth_munge.so").touch()
    for name, path in real.items():
        (tmp_path / ("elsewhere" if name == "munged" else "bin") / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))

    assert programs.at(tmp_path).paths["munged"] == tmp_path / "elsewhere/munged"


STEPS = """
import atf
def test_it():
    atf.require_accounting()
    job = atf.submit_job_sbatch("-n2 --wrap='srun true; srun sleep 3; srun true'", fatal=True)
    assert atf.wait_for_job_state(job, "DONE")
    assert [atf.check_steps_delayed(job, count, 1) for count in (0, 1)] == [False, True]
"""


def test_database_is_private_serves_an_attached_run_and_goes_with_the_sandbox(tmp_path):
    (tmp_path / "test_it.py").write_text(STEPS)
    with Sandbox(Shape((NodeShape(count=1),), {"accountingstoragetype": SLURMDBD})) as sandbox:
        status, output = harness.run([*PYTEST, *ATTACH], tmp_path, sandbox.environment)
        family = processes_of(sandbox)
        names, listening = {each.name() for each in family}, listeners(family)
        address = only_address(sandbox)

    assert (status, "1 passed" in output) == (0, True), output
    assert {"mariadbd", "slurmdbd"} <= names
    assert happens(lambda: not any(map(harness.is_alive, family)), 5)
    assert "mariadbd" not in dict(listening)
    assert {each for _, each in listening} == {address}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Shape(settings={"AccountingStorageType": SLURMDBD, "AccountingStorageHost": "db"}),
        lambda: Shape(settings={"AccountingStorageType": "accounting_storage/mysql"}),
        lambda: Shape(settings={"AccountingStorageExternalHost": "db"}),
        lambda: Shape(accounts=["add account a"]),
        lambda: Shape(files={"cgroup.conf": ""}),
        lambda: Shape(files={"slurmdbd.conf": ""}),
        lambda: Shape(files={"../elsewhere": ""}),
        lambda: Shape((NodeShape(settings={"NodeAddr": "elsewhere"}),)),
        lambda: Shape((NodeShape(settings={"Weight": "1 Port=1"}),)),
    ],
)
def test_shape_that_would_reach_out_is_refused_before_any_daemon_starts(make):
    with pytest.raises(BadInput), Sandbox(make()):
        pass
