"""Every node: each GPU of each selected node can be had and is shown rightly. Opt-in."""

import contextlib

import pytest

from atf import CouldNotCheck, NotApplicable, Wrong
from atf.slurm import queries

from .support import all_gpus, due, seen

pytestmark = pytest.mark.atf_every_node


class Rounds:
    """Visits nodes side by side, so that one that is bad or busy hides nothing about the others."""

    def __init__(self, cluster):
        self.wrong, self.unchecked = [], []
        self._marks = cluster.history.observed.is_right

    def approve(self, node, gpu):
        self._marks.setdefault((node.name, gpu), True)

    def blame(self, node, gpus, complaint):
        self.wrong.append(f"{node} GPU {','.join(map(str, gpus))}: {complaint}")
        self._marks.update({(node.name, gpu): False for gpu in gpus})

    @contextlib.contextmanager
    def visiting(self, node):
        try:
            yield
        except Wrong as error:
            self.blame(node, all_gpus(node), error)
        except CouldNotCheck as error:
            self.unchecked.append(f"{node}: {error}")

    def start(self, nodes, submit):
        """The jobs that began, by node. All are submitted before any is waited for."""
        jobs, started = {}, {}
        for node in nodes:
            with self.visiting(node):
                jobs[node] = submit(node)
        for node, job in jobs.items():
            with self.visiting(node):
                started[node] = job.started()
        return started

    def conclude(self):
        __tracebackhide__ = True
        if self.wrong:
            unchecked = [f"could not check {line}" for line in self.unchecked]
            raise Wrong("\n".join(self.wrong + unchecked))
        if self.unchecked:
            raise CouldNotCheck("\n".join(self.unchecked))


@pytest.fixture
def rounds(cluster):
    return Rounds(cluster)


@pytest.fixture
def records(cluster):
    """The selected nodes that have GPUs, or should have, with their state now."""
    nodes = [node for node in cluster.nodes.values() if node.gpus or has_own_gpu_line(node)]
    if not nodes:
        raise NotApplicable("no node with GPUs among those selected")
    now = queries.nodes(cluster.slurm, (node.name for node in nodes))
    return {node: now[node.name] for node in nodes}


def has_own_gpu_line(node):
    return any(line.nodes for line in node.gres_lines("gpu") or ())


@pytest.fixture
def usable(records):
    nodes = [node for node, record in records.items() if node.gpus and not record.trouble]
    if not nodes:
        raise CouldNotCheck("no selected GPU node takes jobs")
    return nodes


def test_every_gpu_node_takes_jobs(records):
    """No GPU node is drained, down or invalid, or hides the GPUs that gres.conf gives it."""
    troubles = [record.trouble for record in records.values() if record.trouble]
    troubles += [f"{node} has no gpu in its Gres=" for node in records if not node.gpus]

    assert troubles == []


def a_task_per_gpu(node):
    return {
        "gres": f"gpu:{len(node.gpus)}",
        "gpu_bind": "map_gpu:" + ",".join(map(str, all_gpus(node))),
        "ntasks": max(2, len(node.gpus)),  # older versions do not bind a lone task
        "overcommit": True,
        "mem": 0,
    }


def test_every_device_of_every_node_is_given_out_and_shown(cluster, usable, rounds):
    """On each node, one job has all GPUs, and each of its tasks is shown a different one."""
    jobs = rounds.start(
        usable, lambda node: cluster.sbatch(gres=f"gpu:{len(node.gpus)}", node=node)
    )
    for node, job in jobs.items():
        with rounds.visiting(node):
            for who, devices in (
                ("controller", job.allocation.gpus),
                ("batch script", job.devices),
            ):
                if odd := sorted(set(devices) ^ set(all_gpus(node))):
                    rounds.blame(node, odd, f"the {who} shows {list(devices)}")
    steps = {node: job.step(**a_task_per_gpu(node)) for node, job in jobs.items()}
    for node, step in steps.items():
        with rounds.visiting(node):
            for gpu, task in zip(all_gpus(node), step.tasks, strict=False):
                if task.devices == (gpu,):
                    rounds.approve(node, gpu)
                else:
                    rounds.blame(node, [gpu], f"its task sees {list(task.devices)}")

    rounds.conclude()


def test_every_node_gives_out_its_shares(cluster, usable, rounds):
    """On each node that shares its GPUs, a job sees its device and its share of that."""
    sharing = [node for node in usable if node.sharing and not node.is_given_whole]
    if not sharing:
        raise NotApplicable("no node with MPS or shards among those selected")
    half = {node: max(1, node.shares_per_gpu(node.sharing) // 2) for node in sharing}
    jobs = rounds.start(
        sharing, lambda node: cluster.sbatch(gres=f"{node.sharing}:{half[node]}", node=node)
    )
    for node, job in jobs.items():
        with rounds.visiting(node):
            expected = due(half[node], job, node)
            if seen(job) == expected:
                rounds.approve(node, *expected["devices"])
            else:
                rounds.blame(node, expected["devices"], f"expected {expected} / seen {seen(job)}")

    rounds.conclude()
