"""Topology as an administrator sees and changes it, and GPU jobs that must follow it."""

import re

import pytest

from atf import NodeShape, Shape, needs
from atf.explore.crowds import BLOCKS, RINGS, TREE
from atf.slurm import hostlist

from .support import case, scontrol

pytestmark = needs(sandbox="a topology of its own")


def joined_by(fabric, gres="gpu:2", **settings):
    return Shape((NodeShape(8, gres),), {**fabric.settings, **settings}, files=fabric.files)


def units(cluster):
    """The nodes of each leaf switch, base block or ring, as the controller shows them."""
    text = cluster.slurm.query("scontrol", "show", "topology")
    found = re.findall(r"Name=(u\d) .*?Nodes=(\S*)", text)
    return {name: set(hostlist.expand(nodes)) for name, nodes in found}


@pytest.mark.parametrize(
    "fabric",
    [
        case(TREE, id="tree", shape=joined_by(TREE)),
        case(BLOCKS, id="block", shape=joined_by(BLOCKS), features=("--segment",)),
        case(RINGS, id="ring", shape=joined_by(RINGS), features=("topology/ring",)),
    ],
)
def test_controller_shows_the_topology_that_it_was_given(cluster, fabric):
    """`scontrol show topology` has each switch, block or ring with its nodes."""
    assert units(cluster) == {name: set(nodes) for name, nodes in fabric.units.items()}


@pytest.mark.parametrize(
    "fabric",
    [case(each, id=each.plugin, shape=joined_by(each, "gpu:3")) for each in (TREE, BLOCKS)],
)
@needs(features=("a node's Topology=",))
def test_gpu_job_follows_nodes_that_change_places(cluster, fabric):
    """Once n1 and n5 have swapped, the only free pair that belongs together is n2 and n5."""
    for name, place in (("n1", "u3"), ("n5", "u1")):
        scontrol(cluster, "update", f"NodeName={name}", f"Topology=default:{place}")
    for name in ("n3", "n6", "n7"):
        cluster.salloc(gres="gpu:3", nodelist=name).started()

    assert units(cluster)["u1"] == {"n2", "n5"}
    assert set(cluster.salloc(gres="gpu:1", nodes=2).allocations) == {"n2", "n5"}


_DRAGONFLY = needs(shape=joined_by(TREE, TopologyParam="Dragonfly"))


@pytest.mark.parametrize("asked", [{"gres": "gpu:2"}, {"gpus": 4}], ids=["gres", "gpus"])
@_DRAGONFLY
def test_job_on_a_dragonfly_keeps_to_one_leaf_switch_if_it_can(cluster, asked):
    """It takes the only one whose nodes both have their GPUs free."""
    for name in ("n1", "n3", "n8"):
        cluster.salloc(gres="gpu:2", nodelist=name).started()

    assert set(cluster.salloc(nodes=2, **asked).allocations) == {"n5", "n6"}


@pytest.mark.parametrize("named", [None, "n4"])
@_DRAGONFLY
def test_larger_job_on_a_dragonfly_is_spread_over_the_leaf_switches(cluster, named, known_defect):
    """Four nodes lie on four of them, and each has its GPU."""
    cluster.salloc(gres="gpu:2", nodelist="n1").started()

    nodes = set(cluster.salloc(gres="gpu:1", nodes=4, nodelist=named).allocations)

    by_leaf = [len(nodes & set(leaf)) for leaf in TREE.units.values()]
    if named:
        known_defect("dragonfly-doubles-named-switch", shows=by_leaf == [1, 2, 1, 0])
    assert by_leaf == [1, 1, 1, 1]


@needs(shape=joined_by(TREE, TopologyParam="RouteTree"), features=("TopologyParam=RouteTree",))
def test_launch_along_the_switches_gives_each_node_its_own_gpus(cluster):
    """Nodes pass the launch on to each other, and each task still sees its own node's grant."""
    cluster.salloc(gres="gpu:1", nodes=3, nodelist="n[2,5,8]").started()

    job = cluster.srun(gres="gpu:1", nodes=8)

    assert [task.node.name for task in job.tasks if task.devices == (1,)] == ["n2", "n5", "n8"]
