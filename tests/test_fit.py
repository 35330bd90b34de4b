"""What a request takes of a node, and what the node lacks for it."""

import pytest

from atf import Allocation, Node
from atf.cluster import fit
from atf.cluster.fit import Amount, Resource, Room
from atf.cluster.limits import settings_in
from atf.cluster.request import Request
from atf.slurm.records import NodeRecord


def node(used=None, **settings):
    fields = {
        "NodeName": "n1", "Gres": "gpu:a100:2,gpu:t4:2,mps:400,nic:1", "CPUTot": "16",
        "Sockets": "2", "CoresPerSocket": "4", "RealMemory": "16000", **(used or {}),
    }  # fmt: skip
    config = {"SelectTypeParameters": "CR_CORE_MEMORY", "DefMemPerCPU": "100", **settings}
    return Node(NodeRecord(fields), {key.lower(): str(value) for key, value in config.items()})


@pytest.mark.parametrize(
    ("asked", "settings", "cpus", "memory"),
    [
        ("gres=gpu:1", {}, Amount(2), Amount(200, "DefMemPerCPU=100")),
        ("gpus=2 mem=4G", {"DefCpuPerGPU": 3}, Amount(6, "DefCpuPerGPU=3"), Amount(4096)),
        ("gpus=1 mem=0", {}, Amount(2), Amount(16000)),
        ("gpus=1 mem=6000", {"MaxMemPerCPU": 1000}, Amount(6, "MaxMemPerCPU=1000"), Amount(6000)),
        ("gpus=1 exclusive", {}, Amount(16), Amount(1600, "DefMemPerCPU=100")),
        ("gpus=1 exclusive=user mem-per-gpu=1g", {}, Amount(2), Amount(1024)),
        ("nodes=2-3 gpus=4", {"DefMemPerGPU": 7}, Amount(2), Amount(14, "DefMemPerGPU=7")),
        ("gpus=1 mem=1", {"SelectTypeParameters": "CR_SOCKET"}, Amount(8, "CR_Socket"), Amount(1)),
    ],
)
def test_the_least_names_the_setting_that_causes_it(asked, settings, cpus, memory):
    least = fit.least(Request.parse(asked), node(**settings))
    assert (least.cpus, least.memory) == (cpus, memory)


def test_the_most_allows_a_core_for_each_task():
    request = Request.parse("gpus=1 ntasks=4")
    assert (fit.least(request, node()).cpus.number, fit.most(request, node()).cpus.number) == (4, 8)


BUSY = {"GresUsed": "gpu:a100:2(IDX:0-1),gpu:t4:0(IDX:N/A),nic:1", "CPUAlloc": "14"}


@pytest.mark.parametrize(
    ("asked", "room", "resource", "needs", "has"),
    [
        ("gpus=t4:3", Room.idle(node()), Resource.GPUS, 3, Amount(2)),
        ("ntasks=5 gpus-per-task=1", Room.idle(node()), Resource.GPUS, 5, Amount(4)),
        ("gres=shard:1", Room.idle(node()), Resource.SHARES, 1, Amount(0)),
        ("ntasks=6", Room.idle(node(MaxCPUsPerNode=4)), Resource.CPUS, 6, (4, "MaxCPUsPerNode=4")),
        ("mem=9", Room.idle(node(MaxMemPerNode=8)), Resource.MEMORY, 9, (8, "MaxMemPerNode=8")),
        ("gres=gpu:a100:1", Room.free(node(BUSY)), Resource.GPUS, 1, Amount(0)),
        ("gres=nic", Room.free(node(BUSY)), Resource.OTHER_GRES, 1, Amount(0)),
        ("gpus=1 cpus-per-task=3", Room.free(node(BUSY)), Resource.CPUS, 4, Amount(2)),
        (
            "gres=mps:50",
            Room.free(node(), [Allocation.parse("mps:60(IDX:0)")]),
            Resource.SHARES,
            50,
            Amount(40, "Flags=one_sharing"),
        ),
    ],
)
def test_a_lack_has_both_amounts(asked, room, resource, needs, has):
    (lack,) = room.lacks(fit.least(Request.parse(asked), room.node))
    assert (lack.resource, lack.needs.number, lack.has) == (resource, needs, has)


def test_how_many_jobs_fit_and_what_runs_out_first():
    def holds(**settings):
        each = node(**settings)
        count, bound = Room.idle(each).holds(fit.least(Request.parse("gres=gpu:1"), each))
        return count, bound.resource

    assert holds() == (4, Resource.GPUS)
    assert holds(DefCpuPerGPU=6) == (2, Resource.CPUS)
    assert holds(DefMemPerCPU=0) == (1, Resource.MEMORY)
    assert holds(DefMemPerCPU=0, MaxMemPerNode=5000) == (3, Resource.MEMORY)
    assert holds(DefCpuPerGPU=20) == (0, Resource.CPUS)


@pytest.mark.parametrize(
    ("cluster", "partition", "in_force"),
    [
        ("CR_CORE_MEMORY,LL_SHARED_GRES", "CR_SOCKET", "CR_SOCKET,LL_SHARED_GRES"),
        ("CR_CPU_MEMORY,LL_SHARED_GRES", "CR_SOCKET", "CR_CPU_MEMORY,LL_SHARED_GRES"),
        ("CR_CORE", "NONE", "CR_CORE"),
    ],
)
def test_partition_replaces_only_the_unit_of_allocation(cluster, partition, in_force):
    settings = settings_in({"SelectTypeParameters": partition}, {"selecttypeparameters": cluster})
    assert settings["selecttypeparameters"] == in_force
