"""Dynamic nodes: `slurmd -Z` joins with the GPUs that it detects, unless it is told otherwise."""

import contextlib

import pytest

from atf import NodeShape, Shape, needs
from atf.sandbox import files, network, programs
from atf.slurm import queries

from .support import case, soon

FOUND = "".join(f"a100|2|(null)|(null)|{{dev}}/found{n}|GPU-{n}|nvidia_gpu_env\n" for n in (0, 1))

pytestmark = needs(features=("GPUs that a dynamic node detects",), sandbox="a node that joins")


def site(gres_conf):
    """n1 has a GPU line of its own, which must not keep another node from detecting."""
    settings = {"MaxNodeCount": "4", "GresTypes": "gpu,bandwidth"}
    texts = {"fake_gpus.conf": FOUND, "gres.conf": f"Name=bandwidth Count=4\n{gres_conf}\n"}
    return Shape((NodeShape(1, "gpu:1"),), settings, files=texts)


@pytest.fixture
def joined(cluster):
    """The record of d1, which is started with what it has besides GPUs."""
    sandbox = cluster.provider
    used = programs.provide().by_usual_names(sandbox.path)
    (sandbox.path / "spool/d1").mkdir()
    with contextlib.ExitStack() as claims:
        own = network.claim(1, claims)
        conf = files.write_variant(sandbox.path, "d1", files.listening(sandbox.shape, own))
        has = "CPUs=3 RealMemory=1234 Gres=bandwidth:4"
        line = f"{has} NodeHostname=d1 NodeAddr={own.address} Port={own.node_ports[0]}"
        argv = [used.paths["slurmd"], "-D", "-Z", "-N", "d1", "-d", used.paths["slurmstepd"]]
        environment = {**sandbox.environment, "SLURM_CONF": conf}
        sandbox.keeper.start("d1", [*argv, "--conf", line], environment)

        def has_joined():
            record = queries.nodes(cluster.slurm).get("d1")
            return record and record.has_registered

        assert soon(has_joined), sandbox.keeper.last_words("d1")
        yield queries.nodes(cluster.slurm)["d1"]


@pytest.mark.parametrize(
    "gpus",
    [
        case(2, id="detected", shape=site("")),
        case(0, id="off", shape=site("AutoDetect=off")),
        case(0, id="line-of-its-own", shape=site("NodeName=d1 Name=gpu File={dev}/found0")),
    ],
)
def test_dynamic_node_has_the_gpus_that_it_detects(cluster, joined, gpus):
    """They join what the node was given. AutoDetect=off prevents that, and so does a GPU line."""
    has = {item.name: item.count for item in joined.gres}

    assert (has.get("gpu", 0), has.get("bandwidth")) == (gpus, 4)
    assert (joined.number("CPUTot"), joined.number("RealMemory")) == (3, 1234)
