"""Where jobs and their tasks go: spread, packed and in planes, on a torus, and on IMEX channels."""

from collections import Counter
from pathlib import Path

import pytest

from atf import NodeShape, Refused, Shape, needs

from .support import sandbox_of, soon

pytestmark = needs(sandbox="settings and idle nodes of its own")

_FOUR_NODES = sandbox_of("gpu:4", count=4, cpus=8, settings={"SelectTypeParameters": "CR_Core"})


def nodes_by_rank(tasks):
    """The place of each task's node among the job's."""
    names = sorted({task.node.name for task in tasks})
    return [names.index(task.node.name) for task in sorted(tasks, key=lambda task: task.rank)]


@pytest.mark.parametrize(
    ("distribution", "places"),
    [
        ("block", [0, 0, 0, 0, 1, 1, 1, 1]),
        ("cyclic", [0, 1, 0, 1, 0, 1, 0, 1]),
        ("plane=2", [0, 0, 1, 1, 0, 0, 1, 1]),
    ],
    ids=["block", "cyclic", "plane"],
)
@needs(shape=_FOUR_NODES)
def test_tasks_lie_as_distributed_and_each_has_its_own_gpu(cluster, distribution, places):
    """Ranks go to nodes in blocks, in turn or in planes, and no two see the same GPU."""
    job = cluster.srun(
        nodes=2, ntasks=8, gres="gpu:4", gpu_bind="per_task:1", cpus=2, distribution=distribution
    )

    assert nodes_by_rank(job.tasks) == places
    assert len({(task.node.name, task.devices) for task in job.tasks}) == 8


@needs(shape=_FOUR_NODES)
def test_spread_job_takes_as_many_nodes_as_it_can(cluster):
    """Four tasks that fit on one node get four, each with a GPU."""
    job = cluster.srun(ntasks=4, spread_job=True, gres="gpu:1")

    assert [len(given.gpus) for given in job.allocations.values()] == [1, 1, 1, 1]
    assert nodes_by_rank(job.tasks) == [0, 1, 2, 3]


@needs(shape=_FOUR_NODES)
def test_contiguous_job_goes_round_a_node_without_free_gpus(cluster):
    """Its nodes follow each other, and it waits while no such nodes have GPUs for it."""
    other = cluster.srun(gres="gpu:4", nodelist="n2").started()
    job = cluster.srun(gres="gpu:1", nodes=2, contiguous=True)
    assert list(job.allocations) == ["n3", "n4"]

    longer = cluster.srun(gres="gpu:1", nodes=3, contiguous=True)
    assert longer.is_waiting()
    other.release()
    assert list(longer.allocations) in (["n1", "n2", "n3"], ["n2", "n3", "n4"])


@pytest.mark.parametrize("named", ["n1", "n3", "n4"])
@needs(shape=_FOUR_NODES)
def test_job_gets_only_as_many_nodes_beside_a_named_one_as_it_needs(cluster, named):
    """Twelve tasks take two nodes of eight CPUs, wherever the named one lies."""
    nodes = list(
        cluster.salloc(
            gres="gpu:1", ntasks=12, nodes="1-4", use_min_nodes=True, nodelist=named
        ).allocations
    )

    assert (len(nodes), named in nodes) == (2, True)


_PACKING = sandbox_of(
    "gpu:2",
    count=3,
    cpus=8,
    settings={
        "SelectTypeParameters": "CR_Core,CR_Pack_Nodes",
        "SchedulerParameters": "pack_serial_at_end",
    },
)


@needs(shape=_PACKING)
def test_serial_jobs_are_packed_at_the_end_while_gpus_last(cluster, known_defect):
    """With pack_serial_at_end they fill the last node's GPUs, and then the one before."""
    jobs = [cluster.srun(gres="gpu:1", ntasks=1, nodes=1).started() for _ in range(3)]

    nodes = [job.task.node.name for job in jobs]
    known_defect("one-node-job-takes-first-node", shows=nodes == ["n1", "n1", "n2"])
    assert nodes == ["n3", "n3", "n2"]


@needs(shape=_PACKING)
def test_packed_tasks_fill_the_first_node(cluster):
    """With CR_Pack_Nodes, ten tasks on two whole nodes of eight CPUs lie as eight and two."""
    job = cluster.salloc(gres="gpu:2", nodes=2, exclusive=True)
    tasks = job.step(ntasks=10, distribution="block").tasks

    assert Counter(nodes_by_rank(tasks)) == {0: 8, 1: 2}


_TORUS = """\
- topology: pod
  cluster_default: true
  torus3d:
    toruses:
      - name: pod
        dims: {x: 4, y: 2, z: 1}
        nodes: n[1-8]
        placements:
          - dims: {x: 1, y: 1, z: 1}
          - dims: {x: 2, y: 1, z: 1}
          - dims: {x: 2, y: 2, z: 1}
"""
_ROWS = [{"n1", "n2"}, {"n3", "n4"}, {"n5", "n6"}, {"n7", "n8"}]


@needs(
    features=("topology/torus3d",),
    shape=Shape((NodeShape(8, "gpu:2"),), files={"topology.yaml": _TORUS}),
)
def test_job_on_a_torus_gets_a_placement_whose_gpus_are_free(cluster):
    """Its nodes, or each segment's, form one of the site's shapes. Other sizes never run."""
    cluster.srun(gres="gpu:2", nodelist="n1").started()

    square = cluster.srun(gres="gpu:1", nodes=4)
    assert set(square.allocations) == _ROWS[1] | _ROWS[3]
    segments = set(cluster.srun(gres="gpu:1", nodes=4, segment=2).allocations)
    assert len([row for row in _ROWS[1:] if row <= segments]) == 2
    square.release()
    assert cluster.srun(gres="gpu:2", nodes=4).is_waiting()
    with pytest.raises(Refused):
        cluster.srun(gres="gpu:1", nodes=3).started()


@pytest.mark.skipif(
    "imex" in Path("/proc/devices").read_text(),
    reason="this machine has real IMEX channels, which a sandbox's slurmd would try to remove",
)
@needs(
    features=("waiting for an IMEX channel",),
    shape=sandbox_of(
        "gpu:4",
        count=2,
        settings={"SwitchType": "switch/nvidia_imex", "SwitchParameters": "imex_channel_count=3"},
    ),
)
def test_no_more_jobs_run_than_there_are_imex_channels(cluster):
    """Each job has a channel of its own, and the next job gets the one that comes back."""
    jobs = [cluster.srun(gres="gpu:1", nodes=2).started() for _ in range(3)]
    extra = cluster.sbatch(gres="gpu:1", nodes=2)
    assert extra.pending_reason() in ("NvidiaImexChannels", "Resources")

    jobs[0].release()
    assert soon(lambda: extra.state == "RUNNING")
