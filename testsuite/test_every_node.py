"""Every node: each GPU of each selected node can be had, is shown rightly, and computes. Opt-in.

With --atf-free-gpus it is each GPU that is free now.
"""

import time

import pytest

from atf import NotApplicable, Wrong
from atf.gpu import promises
from atf.gpu.asking import together
from atf.gpu.inspection import Cards, binds_to_sockets, device_files, files_that_open
from atf.slurm.gres import SHARED

from .rounds import trouble_of
from .support import all_gpus, due, seen

pytestmark = pytest.mark.atf_every_node

# After this, a step that has not begun is worth the queries that tell why.
SLOW_STEP_SECONDS = 20


@pytest.fixture
def cards(cluster):
    return Cards(cluster)


@pytest.mark.atf_reads_only
def test_every_gpu_node_takes_jobs(cluster, records):
    """No GPU node is drained, down or invalid, or hides the GPUs that gres.conf gives it."""
    troubles = {node.name: trouble_of(node, record) for node, record in records.items()}
    cluster.history.observed.blamed.update(filter(troubles.get, troubles))

    assert list(filter(None, troubles.values())) == []


def a_task_per_gpu(node, gpus):
    numbers = range(len(gpus)) if node.confines_devices else gpus
    return {
        "gres": f"gpu:{len(gpus)}",
        "gpu_bind": len(gpus) > 1 and "map_gpu:" + ",".join(map(str, numbers)),
        "ntasks": len(gpus),
        "overcommit": True,
        "mem": 0,
    }


def briefly_until(condition):
    deadline = time.monotonic() + SLOW_STEP_SECONDS
    while not condition() and time.monotonic() < deadline:
        yield


def complaints_by_variables(task, gpu):
    try:
        return [] if task.devices == (gpu,) else [f"its task sees {list(task.devices)}"]
    except Wrong as error:
        return [str(error)]


def complaints_by_files(tasks):
    """Without File=, nothing tells which GPU a confined task has: only that it is its own."""
    opened = yield from together([files_that_open(task) for task in tasks])
    listed = [task.listed(task.device_variable) for task in tasks]
    views = list(zip(listed, map(sorted, opened), strict=True))
    return [
        [f"its task has {names} and opens {files}, which is no GPU of its own"]
        * (len(names) != 1 or (bool(files) and views.count((names, files)) > 1))
        for names, files in views
    ]


def test_every_device_of_every_node_is_given_out_and_shown(cluster, wanted, rounds, cards):
    """On each node, one job has all GPUs, and each of its tasks computes on a different one."""
    observed = cluster.history.observed

    def look(node, job):
        gpus = job.allocation.gpus
        if len(gpus) < wanted[node]:
            missing = sorted(set(all_gpus(node)) - set(gpus))
            rounds.blame(node, missing, f"the controller shows {list(gpus)}")
        if odd := sorted(set(job.devices) ^ set(gpus)):
            rounds.blame(node, odd, f"the batch script shows {list(job.devices)}")
        is_opaque = len(gpus) > 1 and node.confines_devices and not all(g.file for g in node.gpus)
        step = job.step(**a_task_per_gpu(node, gpus))
        yield from device_files(job.task)  # while srun starts
        has_cards = cards.may_ask(node)
        if not (has_cards or is_opaque):
            step.dismiss()  # its tasks have only to report
        yield from briefly_until(lambda: step.has_settled)
        tasks = dict(zip(gpus, step.tasks, strict=True))
        if is_opaque:
            cluster.history.holds.remove(*step.holds)  # no rule could judge it
            complaints = yield from complaints_by_files(step.tasks)
        else:
            complaints = [complaints_by_variables(task, gpu) for gpu, task in tasks.items()]
        faults = dict(zip(gpus, complaints, strict=True))
        # A task that is shown another GPU would say nothing about this one.
        asked = [gpu for gpu in gpus if has_cards and not faults[gpu]]
        works = [cards.ask("its task", tasks[gpu], (gpu,)) for gpu in asked]
        grants = list(filter(None, (yield from together(works))))
        for grant in grants:
            faults[grant.gpus[0]] += cards.gpu_faults(grant)
        for one, other, uuid in promises.twins(grants):
            for (gpu,), (twin,) in ((one.gpus, other.gpus), (other.gpus, one.gpus)):
                faults[gpu].append(f"it is the same card as GPU {twin}, {uuid}")
        for gpu, texts in faults.items():
            rounds.judge(node, gpu, texts)
        step.dismiss()
        # Slurm takes seconds to end a job that still has a step.
        yield from briefly_until(lambda: step.srun.has_ended)

    rounds.visit({node: {"gres": f"gpu:{count}"} for node, count in wanted.items() if count}, look)

    observed.warnings += promises.odd_ones(observed.cards, cluster.nodes)
    rounds.conclude()


def in_words(share):
    words = f"GPU {','.join(map(str, share['devices']))}" if share["devices"] else "no GPU"
    if share["percentage"] is not None:
        words += f" at {share['percentage']} percent"
    return words if share["shards"] is None else f"{words} with {share['shards']} shards"


def test_every_node_gives_out_its_shares(cluster, records, wanted, rounds, cards):
    """On each node that shares its GPUs, a job sees its share, and MPS holds it to that."""
    sharing = [node for node in wanted if node.sharing and not node.is_given_whole]
    if not sharing:
        raise NotApplicable("no node with MPS or shards among those selected")
    if cluster.provider.site.free_gpus:  # a newcomer may make the site's Prolog restart MPS
        in_use = {n for n in sharing for g in records[n].gres_used if g.name in SHARED and g.count}
        sharing = [node for node in sharing if wanted[node] and node not in in_use]
    half = {node: max(1, node.shares_per_gpu(node.sharing) // 2) for node in sharing}

    def look(node, job):
        expected = due(half[node], job, node)
        (gpu,) = expected["devices"]
        if seen(job) != expected:
            rounds.blame(
                node, [gpu], f"its job sees {in_words(seen(job))}, not {in_words(expected)}"
            )
            return
        grant = yield from cards.ask(str(job), job.task, (gpu,))
        if grant and (faults := list(promises.mps_faults(grant))):
            rounds.blame(node, [], *faults)
        else:
            rounds.judge(node, gpu, cards.gpu_faults(grant) if grant else [])

    rounds.visit({node: {"gres": f"{node.sharing}:{half[node]}"} for node in sharing}, look)
    rounds.conclude()


def test_every_node_keeps_a_job_to_its_card(cluster, wanted, rounds, cards):
    """On each node, a confined job reaches no other card, and a bound one is on its socket."""
    nodes = [node for node in wanted if len(node.gpus) > 1 and not node.is_given_whole]
    if not nodes:
        raise NotApplicable("no node that gives out one of several GPUs among those selected")

    def look(node, job):
        (gpu,) = job.allocation.gpus
        if not (grant := (yield from cards.ask(str(job), job.task, (gpu,), reach=True))):
            cards.require(node)
        faults = list(cards.reach_faults(grant))
        if job.request.has("gres-flags") and not (faults or grant.sight.failure):
            faults += yield from cards.socket_faults(job.task, grant)
        for fault in faults:
            rounds.blame(node, [], fault)
        if not faults:
            rounds.judge(node, gpu, cards.gpu_faults(grant))

    requests = {}
    for node in filter(wanted.get, nodes):
        with rounds.visiting(node):
            cards.require(node)
            # Beside other jobs, the free GPU's socket may have no free CPU.
            is_idle = wanted[node] == len(node.gpus)
            binding = is_idle and binds_to_sockets(node) and "enforce-binding"
            requests[node] = {"gres": "gpu:1", "gres_flags": binding}
    rounds.visit(requests, look)
    rounds.conclude()
