"""Every node: each GPU of each selected node can be had, is shown rightly, and computes. Opt-in.

With --atf-free-gpus it is each GPU that is free now.
"""

import pytest

from atf import CouldNotCheck, NotApplicable, Wrong
from atf.cluster import limits
from atf.cluster.request import MEMORY_OPTIONS
from atf.gpu import health, inspection
from atf.gpu.asking import together
from atf.gpu.inspection import Cards, binds_to_sockets
from atf.gpu.orphan import Orphan, survivors
from atf.jobs import devices
from atf.rules.cards import names, promises, risks
from atf.slurm.gres import SHARED

from .each_gpu import Shares, briefly_until
from .rounds import trouble_of
from .support import all_gpus, due, seen

pytestmark = pytest.mark.atf_every_node


@pytest.fixture
def cards(cluster):
    return Cards(cluster)


@pytest.mark.atf_reads_only
def test_every_gpu_node_takes_jobs(cluster, records):
    """No GPU node is drained, down or invalid, or hides the GPUs that gres.conf gives it."""
    troubles = {node.name: trouble_of(node, record) for node, record in records.items()}
    cluster.history.observed.blamed.update(filter(troubles.get, troubles))

    assert list(filter(None, troubles.values())) == []


def a_job_of(count, node, in_use, cluster):
    """With room for a probe on each GPU, as far as the node has that beside `in_use` megabytes."""
    request, group = {"gres": f"gpu:{count}"}, devices.demands(cluster, node)
    megabytes = inspection.MEGABYTES_OF_THE_REST + count * inspection.MEGABYTES_PER_PROBE
    if group and group.health:
        megabytes += health.MEGABYTES
        request["time"] = 2 + group.health_seconds // 60
    limit = min(
        node.memory * count // len(node.gpus),
        max(node.memory - in_use, inspection.MEGABYTES_PER_PROBE),
        *(limits.amount(node, name) or node.memory for name in ("MaxMemPerCPU", "MaxMemPerNode")),
    )
    is_set = any(name in MEMORY_OPTIONS for name in cluster.provider.site.job_options)
    return (
        request if is_set or not node.tracks_memory else {**request, "mem": min(megabytes, limit)}
    )


def binds_by_node_index(node, task):
    """map_gpu counts a confined job's own GPUs, unless the node names devices by UUID."""
    if not node.confines_devices:
        return True
    flags, listed = node.gres_flags("gpu"), task.listed(task.device_variable)
    has_slices = any(map(names.names_a_slice, node.gpu_types))
    if has_slices or any(name.startswith("MIG-") for name in listed):
        return node.version >= (23, 11, 4)
    is_flagged = not "".join(listed).isdecimal() if flags is None else "env_uuid" in flags
    return is_flagged and node.supports("Flags=env_uuid")


def a_task_per_gpu(job, node):
    gpus = job.allocation.gpus
    numbers = gpus if binds_by_node_index(node, job.task) else range(len(gpus))
    return {
        "gres": f"gpu:{len(gpus)}",
        "gpu_bind": len(gpus) > 1 and "map_gpu:" + ",".join(map(str, numbers)),
        "ntasks": len(gpus),
        "overcommit": True,
        "mem": 0,
    }


def complaints_by_variables(task, gpu):
    try:
        return [] if task.devices == (gpu,) else [f"its task sees {list(task.devices)}"]
    except Wrong as error:
        return [str(error)]


def complaints_by_files(tasks):
    """Without File=, nothing tells which GPU a confined task has: only that it is its own."""
    opened = yield from together([devices.readable_files(task) for task in tasks])
    listed = [task.listed(task.device_variable) for task in tasks]
    views = list(zip(listed, map(sorted, opened), strict=True))
    return [
        [f"its task has {names} and opens {files}, which is no GPU of its own"]
        * (len(names) != 1 or (bool(files) and views.count((names, files)) > 1))
        for names, files in views
    ]


def judge_cards(rounds, looks):
    for each in promises.violations(looks):
        rounds.blame(each.holds[0].node, each.gpus, each.complaint)
    for look in looks:
        rounds.judge(look.node, *look.gpus, [])


def ask_the_site(cluster, rounds, node, job):
    group = devices.demands(cluster, node)
    if not (group and group.health):
        return
    result = yield from health.run(job, group.health, group.health_seconds)
    cluster.history.observed.health[node.name] = result
    if not health.has_result(result):
        raise CouldNotCheck(health.in_words(result))
    if result.exit_code:
        rounds.blame(node, result.gpus, health.in_words(result))


@pytest.fixture
def orphans():
    """By node, the process that its job leaves behind."""
    left = {}
    yield left
    for orphan in left.values():
        orphan.end()


def leave_an_orphan(cluster, orphans, node, job):
    remarks = cluster.history.observed.remarks
    remark = "without a shared folder, it is unknown whether a job can leave a process behind"
    if cluster.provider.workspace.is_shared:
        orphans[node] = Orphan(job)
        yield from orphans[node].leave()
    elif remark not in remarks:
        remarks.append(remark)


def judge_orphans(cluster, rounds, orphans):
    try:
        cluster.group.finish()
        alive = survivors(list(orphans.values()))
    except CouldNotCheck as error:
        for node in orphans:
            rounds.could_not_check(node, error)
        return
    for node in (node for node, orphan in orphans.items() if orphan in alive):
        text = (
            "a process that a job left behind still runs after the job has ended, and could keep "
            f"a card from the next job. ProctrackType is {node.config.get('proctracktype')}: only "
            "proctrack/cgroup finds a process that has left its parent."
        )
        # A slurmd that is not root's cannot have cgroups.
        if node.has_setting("SlurmdUser", "root(0)"):
            rounds.blame(node, [], text)
        elif text not in cluster.history.observed.warnings:
            cluster.history.observed.warnings.append(text)


def test_every_device_of_every_node_is_given_out_and_shown(
    cluster, records, wanted, rounds, cards, orphans
):
    """On each node, one job has all GPUs. Each is the granted card, is empty, and computes."""

    def look(node, job):
        gpus = job.allocation.gpus
        if len(gpus) < wanted[node]:
            missing = sorted(set(all_gpus(node)) - set(gpus))
            rounds.blame(node, missing, f"the controller shows {list(gpus)}")
        if odd := sorted(set(job.devices) ^ set(gpus)):
            rounds.blame(node, odd, f"the batch script shows {list(job.devices)}")
        is_opaque = len(gpus) > 1 and node.confines_devices and not all(g.file for g in node.gpus)
        # First, so that tasks with no card to ask need not wait: hundreds would, and each polls.
        yield from devices.survey(job.task)
        step = job.step(**a_task_per_gpu(job, node))
        try:
            yield from look_at_the_tasks(node, job, step, is_opaque)
        finally:
            step.dismiss()
        # Slurm takes seconds to end a job that still has a step.
        yield from briefly_until(lambda: step.srun.has_ended)
        yield from ask_the_site(cluster, rounds, node, job)

    def look_at_the_tasks(node, job, step, is_opaque):
        if has_cards := cards.may_ask(node):
            yield from leave_an_orphan(cluster, orphans, node, job)
        elif not is_opaque:
            step.dismiss()  # its tasks have only to report
        yield from briefly_until(lambda: step.has_settled)
        tasks = dict(zip(job.allocation.gpus, step.tasks, strict=True))
        if is_opaque:
            cluster.history.holds.remove(*step.holds)  # no rule could judge it
            complaints = yield from complaints_by_files(step.tasks)
        else:
            complaints = [complaints_by_variables(task, gpu) for gpu, task in tasks.items()]
        faults = dict(zip(tasks, complaints, strict=True))
        # A task that is shown another GPU would say nothing about this one.
        works = [
            cards.ask(step, tasks[gpu], (gpu,)) for gpu in tasks if has_cards and not faults[gpu]
        ]
        looks = yield from together(works, inspection.probes_at_once(job.allocation.memory))
        judge_cards(rounds, list(filter(None, looks)))
        for gpu, texts in faults.items():
            rounds.judge(node, gpu, texts)

    in_use = {n: records[n].number("AllocMem") if rounds.only_free else 0 for n in wanted}
    requests = {n: a_job_of(count, n, in_use[n], cluster) for n, count in wanted.items() if count}
    rounds.visit(requests, look)

    rounds.judge_launches()
    if orphans:
        judge_orphans(cluster, rounds, orphans)
    cluster.history.observed.warnings += risks.odd_ones(cards.looks)
    rounds.conclude()


def in_words(share):
    words = f"GPU {','.join(map(str, share['devices']))}" if share["devices"] else "no GPU"
    if share["percentage"] is not None:
        words += f" at {share['percentage']} percent"
    return words if share["shards"] is None else f"{words} with {share['shards']} shards"


@pytest.mark.timeout(6 * 3600, method="signal")  # on a large cluster, thousands of jobs in turn
def test_every_node_gives_out_its_shares(request, cluster, records, wanted, rounds, cards):
    """On each GPU that is shared, a job sees its share, and MPS holds it to that."""
    sharing = [node for node in wanted if node.sharing and not node.is_given_whole]
    if not sharing:
        raise NotApplicable("no node with MPS or shards among those selected")
    if rounds.only_free:  # a newcomer may make the site's Prolog restart MPS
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
        if answer := (yield from cards.ask(job, job.task, (gpu,))):
            judge_cards(rounds, [answer])
        rounds.judge(node, gpu, [])

    shares = Shares(cluster, rounds, {n: f"{n.sharing}:{half[n]}" for n in sharing}, look)
    shares.try_one_gpu()
    if request.node.get_closest_marker("atf_every_node"):  # the smoke tests make do with one
        # A shard has no daemon, so without a card one GPU is like another.
        others = [node for node in sharing if node.sharing == "mps" or devices.has_cards(node)]
        shares.try_the_other_gpus({node: records[node] for node in others}, wanted)
    rounds.conclude()


def test_every_node_keeps_a_job_to_its_card(cluster, wanted, rounds, cards):
    """On each node, a confined job reaches no other card, and a bound one is on its socket."""
    nodes = [node for node in wanted if len(node.gpus) > 1 and not node.is_given_whole]
    if not nodes:
        raise NotApplicable("no node that gives out one of several GPUs among those selected")
    unconfined = set()

    def look(node, job):
        is_bound = job.request.has("gres-flags")
        answer = yield from cards.ask(
            job, job.task, job.allocation.gpus, reach=True, sockets=is_bound
        )
        cards.require(node)
        judge_cards(rounds, [answer])
        if promises.trespass(answer):
            unconfined.add(node)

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
    if unconfined == {answer.node for answer in cards.looks}:
        raise NotApplicable("jobs are not confined, and can reach each other's cards")
