"""The controller's books add up. It takes knowing of every job, so only a sandbox's are judged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from atf.cluster.node import Node
from atf.rules.hold import Hold
from atf.rules.violation import About, Rule, Violation
from atf.slurm.gres import SHARED, parse_gres, total
from atf.slurm.records import NodeRecord


def within_nodes(job: Sequence[Hold], beside: Sequence[Hold]) -> Iterator[Violation]:
    """A new job has cores and memory of its own. One that is resumed may have to share cores."""
    for hold in (each for each in job if _gives_cpus_once(each.node)):
        node = hold.node
        jobs = (*(other for other in beside if other.node is node), hold)
        taken = {cpu for other in jobs[:-1] for cpu in other.allocation.cpus}
        if twice := sorted(taken.intersection(hold.allocation.cpus)):
            text = f"CPUs {twice} of {node} are held twice, among {_who(jobs)}"
            yield Violation(Rule.OVER_CAPACITY, text, jobs, About.CPUS)
        memory = sum(each.allocation.memory for each in jobs)
        if node.tracks_memory and memory > node.memory:
            text = f"{node} has {memory} MB taken of {node.memory}, by {_who(jobs)}"
            yield Violation(Rule.OVER_CAPACITY, text, jobs, About.MEMORY)


def in_total(job: Sequence[Hold]) -> Iterator[Violation]:
    """A job's totals, by which it is limited and billed, are the sums of what it has by node."""
    if not job or not (record := job[0].record):
        return
    shown, given = parse_gres(record.fields.get("JOB_GRES", "")), [hold.allocation for hold in job]
    sums = {"gpu": sum(len(each.gpus) for each in given)}
    sums |= {
        kind: sum(sum(it.shares.values()) for it in given if it.kind == kind) for kind in SHARED
    }
    for name, held in sums.items():
        if (count := total(shown, name)) != held:
            text = f"job {job[0].holder} has {held} of {name} on its nodes, and {count} in JOB_GRES"
            yield Violation(Rule.RECORD, text, tuple(job), answer=f"JOB_GRES={name}:{count}")


def counted(
    records: Sequence[NodeRecord], nodes: Mapping[str, Node], running: Sequence[Hold]
) -> Iterator[Violation]:
    """A node shows in use the CPUs and memory of its jobs, and no fewer GPUs than they hold."""
    for record in (each for each in records if each.name in nodes):
        node = nodes[record.name]
        jobs = tuple(hold for hold in running if hold.node is node)
        given = [job.allocation for job in jobs]
        gpus = sum(len(each.gpus) for each in given)
        sums = {About.GPUS: (min(gpus, total(record.gres_used, "gpu")), gpus)}
        if _gives_cpus_once(node):
            sums[About.CPUS] = record.number("CPUAlloc"), len({n for it in given for n in it.cpus})
        if node.tracks_memory:
            sums[About.MEMORY] = record.number("AllocMem"), sum(each.memory for each in given)
        for about, (shown, held) in sums.items():
            if shown != held:
                text = f"{node} shows {shown} {about.value} in use, and its jobs hold {held}"
                yield Violation(Rule.MISCOUNTED, text, jobs, about, is_excess=shown > held)


def is_given_by_thread(node: Node) -> bool:
    """Under CR_CPU two jobs may have a thread each of one core, and both list the whole core."""
    return node.threads > 1 and "cr_cpu" in node.config.get("selecttypeparameters", "").lower()


def _gives_cpus_once(node: Node) -> bool:
    is_shared = node.config.get("oversubscribe", "NO").startswith(("YES", "FORCE"))
    is_as_listed = node.threads == node.record.number("ThreadsPerCore", 1)
    is_shared |= is_given_by_thread(node) or node.has_setting("PreemptMode", "GANG")
    return is_as_listed and not is_shared


def _who(jobs: Sequence[Hold]) -> str:
    return " and ".join(job.holder for job in jobs)
