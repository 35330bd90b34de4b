"""A job has the nodes, CPUs and memory that go with its GPUs, and its tasks lie as it asked.

A site's submit filter may change any of these, so they are judged where there is none.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from atf.cluster import fit
from atf.cluster.fit import Part
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.errors import Wrong
from atf.rules import binding, records
from atf.rules.held import seen, takes_all
from atf.rules.hold import Hold, by_holder
from atf.rules.violation import About, Rule, Violation, broken
from atf.slurm.gres import total
from atf.slurm.options import GRES_COUNTS

# With any other option, such as --overcommit, the rules cannot tell what is due.
_UNDERSTOOD = {
    *GRES_COUNTS, "account", "begin", "comment", "constraint", "cpus-per-gpu", "cpus-per-task",
    "dependency", "distribution", "exact", "exclude", "exclusive", "gpu-bind", "gpu-freq",
    "gres-flags", "hint", "hold", "immediate", "mem", "mem-per-cpu", "mem-per-gpu", "mincpus",
    "nice", "no-requeue", "nodelist", "nodes", "ntasks", "ntasks-per-gpu", "ntasks-per-node",
    "ntasks-per-socket", "overlap", "partition", "qos", "requeue", "reservation",
    "sockets-per-node", "threads-per-core", "time", "tres-bind", "wckey", "segment", "switches",
    "spread-job", "use-min-nodes", "spread-segments", "consolidate-segments",
}  # fmt: skip


def violations(holds: Sequence[Hold]) -> Iterator[Violation]:
    for parts in by_holder(holds):
        first = parts[0]
        job = first.job or first
        options = {*first.request.options, *job.request.options}
        if not (job.record and options <= _UNDERSTOOD and all(_is_plain(p.node) for p in parts)):
            continue
        if first is job:
            yield from _of_job(parts)
            yield from records.as_requested(job, job.record)
        if ran := [hold for hold in parts if hold.views and hold.views[0].in_step]:
            request = first.request if first.request.options else job.request
            with contextlib.suppress(Wrong):  # variables that make no sense break another rule
                yield from [*_of_tasks(ran, request), *binding.of_tasks(ran, request)]


def _is_plain(node: Node) -> bool:
    """Whether no filter stands before it, and its CPUs are counted as its records list them."""
    filters = {node.config.get(key, "").lower() for key in ("jobsubmitplugins", "clifilterplugins")}
    return filters <= {"", "none"} and node.threads == node.record.number("ThreadsPerCore", 1)


def _of_job(job: Sequence[Hold]) -> Iterator[Violation]:
    """`job` is one job on each of its nodes."""
    request, gpus = job[0].request, sum(len(hold.allocation.gpus) for hold in job)
    if request.number("nodes") not in (0, len(job)):
        yield _miscount(job, About.NODES, request.number("nodes"), len(job))
    asked = fit.gpus_in_all(request, len(job)) or gpus
    if gpus < asked or (gpus > asked and not takes_all(job[0])):
        yield _miscount(job, About.GPUS, asked, gpus)
    yield from _types(job)
    tasks = fit.tasks_in_all(request, len(job), asked) or len(job)
    cpus = sum(len(hold.allocation.cpus) for hold in job)
    if cpus < (due := tasks * (request.number("cpus-per-task") or 1)):
        yield _miscount(job, About.CPUS, due, cpus)
    for hold in job:
        least = Part(0 if takes_all(hold) else len(hold.allocation.gpus), 1)
        # Slurm may give each node what the fullest one needs.
        yield from _cpus(hold, least, Part(max(asked, gpus), tasks))
        yield from _memory(hold, least)
        yield from _sockets(hold)


def _of_tasks(step: Sequence[Hold], request: Request) -> Iterator[Violation]:
    """`step` is one step on each of its nodes, and `request` is its own or what it inherits."""
    gpus = fit.gpus_in_all(request, len(step)) or 0
    tasks = sum(len(hold.views) for hold in step)
    # With --gpus and --gpus-per-task, the job has room for the tasks, but srun need not start them.
    is_counted = request.has("ntasks", "ntasks-per-node", "ntasks-per-gpu")
    if is_counted and tasks != (asked := fit.tasks_in_all(request, len(step), gpus) or tasks):
        yield _miscount(step, About.TASKS, asked, tasks)
    if sum(len(seen(hold)) for hold in step) > (gpus or tasks * len(step[0].node.gpus)):
        yield _miscount(step, About.GPUS, gpus, sum(len(seen(hold)) for hold in step))
    for hold in step:
        yield from _tasks_on_node(hold, request)


def _miscount(parts: Sequence[Hold], about: About, asked: int, has: int, of: str = "") -> Violation:
    who = parts[0] if len(parts) == 1 else f"{'step' if parts[0].job else 'job'} {parts[0].holder}"
    text = f"{who} has {has} {of or about.value}, where {asked} are due"
    return Violation(Rule.GRANT, text, tuple(parts), about, is_excess=has > asked, answer=str(has))


def _types(job: Sequence[Hold]) -> Iterator[Violation]:
    request = job[0].request
    has = Counter(type_ for hold in job for type_ in hold.allocation.gpu_types.values())
    tasks = fit.tasks_in_all(request, len(job), 0) or 1
    asked = [(item, item.count) for item in request.per_job]
    for item, count in asked + [(item, item.count * tasks) for item in request.per_task]:
        if item.type and item.name == "gpu" and has[item.type] < count:
            yield _miscount(job, About.TYPES, count, has[item.type], f"GPUs of type {item.type}")
    for item in request.per_task:
        shares = sum(sum(hold.allocation.shares.values()) for hold in job)
        if item.name != "gpu" and shares != item.count * tasks and not takes_all(job[0]):
            yield _miscount(job, About.SHARES, item.count * tasks, shares)


def _cpus(hold: Hold, least: Part, most: Part) -> Iterator[Violation]:
    request, node, has = hold.request, hold.node, len(hold.allocation.cpus)
    if has < (due := fit.least_cpus(request, node, least)):
        yield _miscount([hold], About.CPUS, due, has)
    # A job may be given a core beside each of its GPUs, and on each socket that it asks for.
    sockets = max(len(_gpu_sockets(hold)), request.number("sockets-per-node"), 1)
    due = fit.most_cpus(request, node, most) + (sockets - 1) * node.threads
    on_each = request.number("ntasks-per-socket") * node.threads
    if request.per_socket:  # or a task's CPUs on each
        on_each = max(on_each, fit.most_cpus(request, node, least))
    due = max(due, on_each * sockets)
    if node.is_given_by_socket:
        is_packed = request.options.get("distribution", "").endswith(":block")
        socket = node.cpus // node.sockets
        due = max(sockets * socket, fit.rounded_up(due, socket)) if is_packed else node.cpus
    if has > due and not (takes_all(hold) or node.has_setting("SelectType", "select/linear")):
        yield _miscount([hold], About.CPUS, due, has)


def _memory(hold: Hold, least: Part) -> Iterator[Violation]:
    request, has = hold.request, hold.allocation.memory
    due = fit.asked_memory(request, hold.node, least)
    is_exact = not (request.has("mem-per-cpu") or takes_all(hold))
    if due and (has < due or (has > due and is_exact)):
        yield _miscount([hold], About.MEMORY, due, has, "MB")


def _gpu_sockets(hold: Hold) -> Counter[int]:
    """How many of its GPUs lie on each socket, if each has the Cores= of one."""
    size = hold.node.record.number("CoresPerSocket", 1)
    homes = [{core // size for core in hold.node.gpus[n].cores} for n in hold.allocation.devices]
    return Counter(min(home) for home in homes if all(len(each) == 1 for each in homes))


def _sockets(hold: Hold) -> Iterator[Violation]:
    request, of_gpus = hold.request, _gpu_sockets(hold)
    if not of_gpus or takes_all(hold):
        return
    cpus = hold.allocation.cpus
    of_cpus = {cpu * hold.node.sockets // hold.node.record.number("CPUTot") for cpu in cpus}
    is_spread = request.has("sockets-per-node") and of_cpus > set(of_gpus)
    # srun(1) leaves it open what binding several GRES over several sockets comes to.
    is_open = len(request.per_node + request.per_job) > 1 and of_cpus < set(of_gpus)
    is_apart = of_cpus != set(of_gpus) and not (is_spread or is_open)
    if fit.enforces_binding(request, hold.node) and is_apart:
        text = f"has GPUs on sockets {sorted(of_gpus)}, and CPUs on {sorted(of_cpus)}"
        is_excess = of_cpus > set(of_gpus)
        yield broken(Rule.BINDING, hold, text, About.SOCKETS, is_excess=is_excess)
    if (each := total(request.per_socket, "gpu")) and set(of_gpus.values()) != {each}:
        text = f"asked for {each} GPUs a socket and has {dict(of_gpus)}"
        yield broken(Rule.GRANT, hold, text, About.SOCKETS)


def _tasks_on_node(hold: Hold, request: Request) -> Iterator[Violation]:
    tasks, cpus = len(hold.views), len(hold.allocation.cpus)
    if tasks != (request.number("ntasks-per-node") or tasks) and not request.has("ntasks"):
        yield _miscount([hold], About.TASKS, request.number("ntasks-per-node"), tasks)
    each = request.number("ntasks-per-gpu")
    if each and tasks > (most := each * len(hold.allocation.gpus)):
        yield _miscount([hold], About.TASKS, most, tasks)
    if not hold.job and cpus < (due := tasks * (request.number("cpus-per-task") or 1)):
        yield _miscount([hold], About.CPUS, due, cpus)
    if hold.job and hold.request.has("cpus-per-gpu", "cpus-per-task"):
        part = Part(len(seen(hold)), tasks)
        has = int(hold.views[0].env["SLURM_CPUS_ON_NODE"])
        due = fit.least_cpus(request, hold.node, part)
        is_exact = hold.request.has("cpus-per-gpu")
        if has < due or (is_exact and has > fit.most_cpus(request, hold.node, part)):
            yield _miscount([hold], About.CPUS, due, has)
