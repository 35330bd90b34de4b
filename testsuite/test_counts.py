"""Counts of GPUs that meet in one request: all of them hold, or the request is refused."""

from dataclasses import replace

import pytest

from atf import needs
from atf.cluster.request import Request

from .support import INVALID_GRES, TWO_SOCKETS, gpus_by_socket, is_refused

pytestmark = needs(
    shape=replace(TWO_SOCKETS, nodes=(replace(TWO_SOCKETS.nodes[0], count=3),)),
    sandbox="three idle nodes with two GPUs on each socket",
)


def salloc_of(cluster, text):
    return cluster.salloc(**Request.parse(text).options)


@pytest.mark.parametrize(
    ("options", "by_node"),
    [
        ("gpus=4 gpus-per-node=2", [2, 2]),
        ("gpus=6 gpus-per-node=2 nodes=1-3", [2, 2, 2]),
        ("gpus=2 nodes=2-3", [1, 1]),
        ("gpus-per-node=4 gpus-per-task=2 nodes=2 ntasks=4", [4, 4]),
        ("gpus-per-node=2 gpus-per-task=2 nodes=2 ntasks=2", [2, 2]),
        ("gpus-per-task=1 ntasks=4 ntasks-per-socket=1", [2, 2]),
    ],
)
def test_counts_that_agree_all_hold(cluster, options, by_node):
    """Together, the counts in total, per node and per task settle how many nodes a job has."""
    job = salloc_of(cluster, options)

    assert [len(given.gpus) for given in job.allocations.values()] == by_node


@pytest.mark.parametrize(
    ("options", "by_socket"),
    [
        ("gpus-per-socket=1 sockets-per-node=2 gpus-per-node=2 ntasks=2", [1, 1]),
        ("gpus-per-socket=2 sockets-per-node=2 gpus=4 ntasks=2", [2, 2]),
        ("gpus-per-socket=2 sockets-per-node=1 gpus-per-task=1 ntasks=2", [0, 2]),
    ],
)
def test_count_per_socket_holds_beside_the_others(cluster, node, options, by_socket):
    """As many sockets as were asked for have that count."""
    gpus = set(salloc_of(cluster, f"{options} nodes=1").allocation.gpus)

    assert sorted(len(gpus & set(own)) for own in gpus_by_socket(node).values()) == by_socket


@pytest.mark.parametrize(
    "options",
    [
        "gpus=2 gpus-per-node=4",
        "gpus=3 gpus-per-node=2",
        "gpus=4 gpus-per-node=2 nodes=1",
        "gpus=4 gpus-per-node=2 nodes=3",
        "gpus=1 gpus-per-socket=2 sockets-per-node=1",
        "gpus=3 gpus-per-task=2",
        "gpus-per-node=1 gpus-per-socket=2 sockets-per-node=1",
        "gpus-per-node=3 gpus-per-socket=2 sockets-per-node=2",
        "gpus-per-node=4 gpus-per-socket=1 sockets-per-node=2",
        "gpus-per-node=1 gpus-per-task=2 ntasks=1",
        "gpus-per-node=3 gpus-per-task=2 ntasks=2",
        "gpus-per-node=4 gpus-per-task=2 nodes=1 ntasks-per-node=1",
        "gpus-per-socket=1 sockets-per-node=1 gpus-per-task=2 ntasks=1",
        "gpus-per-socket=2 sockets-per-node=1 gpus-per-task=1 ntasks=2 ntasks-per-socket=1",
    ],
)
def test_counts_that_contradict_each_other_are_refused(cluster, options):
    """No allocation could meet them all, and Slurm does not pick one of them to ignore."""
    assert is_refused(salloc_of(cluster, options), INVALID_GRES)
