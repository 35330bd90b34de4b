"""What the state of a site's nodes means for the verdict, whichever checks were made."""

from __future__ import annotations

import os

from atf.cluster.polling import ticks
from atf.errors import CouldNotCheck
from atf.report import grid, words
from atf.report.model import Fault, Mark, Node, Report, Shape, Verdict
from atf.report.results import Results
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm

REJECTED = "rejected"
_OR_LIST_IT = "Until then, list it under [out] in site.toml."
THEN_RESUME = f"Then restart slurmd there, and resume the node with scontrol. {_OR_LIST_IT}"
_NO_PARTITION = f"Add it to Nodes= of a partition in slurm.conf. {_OR_LIST_IT}"


def last_look(slurm: Slurm, site: Shape, seconds: float) -> dict[str, tuple[str, bool]]:
    """The nodes that are out once the Epilogs of the run's last jobs have ended."""
    names = [node.name for node in site.nodes]
    records = queries.nodes(slurm, names)
    if any("COMPLETING" in record.states for record in records.values()):
        ending = _completing(slurm)
        for _ in ticks(seconds, first=0.2, longest=3):
            if not (ending := ending and ending & _completing(slurm)):
                break
        else:
            raise CouldNotCheck(
                f"job {min(ending)} is still in its Epilog after {seconds:.0f} s, which may yet "
                "drain its node. --atf-queue-wait allows longer."
            )
        records = queries.nodes(slurm, names)
    return {name: out for name, record in records.items() if (out := grid.outage(record))}


def _completing(slurm: Slurm) -> set[str]:
    from atf.cluster.sweep import run_of

    jobs = queries.queue(slurm, f"--user={os.getuid()}", "--states=COMPLETING")
    return {job.id for job in jobs if run_of(job)}


def account_for(report: Report, results: Results) -> None:
    """Marks the GPUs of nodes that take no jobs, and adds what that means to the report."""
    faults: dict[tuple[str, str, str], list[str]] = {}
    went_out: dict[str, list[str]] = {}
    are_back = []
    for node in report.site.nodes if report.site else ():
        if out := results.out.get(node.name):
            if not (node.unusable or node.acknowledged):
                went_out.setdefault(words.without_time(out[0]), []).append(node.name)
            node.unusable, node.is_rejected = out
        elif node.unusable and any(gpu.jobs for gpu in node.gpus):  # it was resumed in time
            node.unusable, node.is_rejected = None, False
        if node.acknowledged and node.gpus and not node.unusable:
            are_back.append(node.name)
            node.acknowledged, node.is_back = None, True
        if fault := _fault(node, results.node_faults.get(node.name)):
            faults.setdefault(fault, []).append(node.name)
    for node in (node for shape in report.shapes for node in shape.nodes if node.unusable):
        for gpu in node.gpus:
            gpu.mark = gpu.mark if gpu.mark is Mark.WRONG else Mark.OUT
    report.faults += [Fault(key, names, what, cure) for (key, what, cure), names in faults.items()]
    for state, names in went_out.items():
        report.problems.append(f"{hostlist.compress(names)} went out during the run: {state}")
    if report.site and report.visited_every_node and report.verdict is Verdict.PASSED:
        marks = {gpu.mark for node in report.site.nodes for gpu in node.gpus}
        if not marks & {Mark.RIGHT, Mark.BUSY, Mark.ASLEEP}:
            report.problems.append("no GPU could be checked, though none is busy or asleep")
    if are_back:
        back = hostlist.compress(are_back)
        report.warnings.append(f"{back} takes jobs again: remove it from [out] in site.toml")


def _fault(node: Node, own_fault: str | None) -> tuple[str, str, str] | None:
    if own_fault:
        for gpu in node.gpus:
            gpu.mark, gpu.why = Mark.WRONG, None
        return "node", own_fault, "Keep jobs off the node until that is mended."
    if node.acknowledged:
        return None
    if node.is_rejected:
        state = words.without_time(node.unusable or "")
        cure = f"Run `atf doctor` on the node, and mend what it names. {THEN_RESUME}"
        return REJECTED, f"was rejected by Slurm: {state}", cure
    if node.partitions == []:
        return "no partition", "is in no partition, so no job can have its GPUs", _NO_PARTITION
    return None
