"""Why a run did not pass, where, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.cluster.kind import ClusterKind
from atf.report import words
from atf.report.model import Blame, Check, Evidence, Fault, Finding, Outcome, Report, Verdict
from atf.report.text import one_line
from atf.slurm import hostlist

_MOST_IN_FULL = 5
_WIDTH = 160


def cause(report: Report) -> str:
    """The first thing to know of a run that did not pass."""
    if report.verdict in (Verdict.PASSED, Verdict.NOTHING_CHECKED):
        return ""
    causes = [*map(told, report.faults), *map(headline, report.having(Outcome.WRONG))]
    causes += [reason for reason, _ in words.reasons(report, Outcome.COULD_NOT_CHECK)]
    return one_line(next(iter([*causes, *report.problems]), "checks were not run"), 3 * _WIDTH)


def told(fault: Fault) -> str:
    return f"{hostlist.compress(fault.nodes)} {fault.what}".strip()


def gist(check: Check) -> str:
    """Why a check is not right, in as few words as there are."""
    evidence = check.evidence
    if check.defect:
        return f"known defect {check.defect}"
    if evidence and evidence.expected is not None:
        whole = f"expected {evidence.expected} / seen {evidence.seen}"
        return "; ".join(evidence.differences) or whole
    return check.message


def headline(check: Check) -> str:
    happened = check.evidence.happened if check.evidence and not check.defect else []
    return happened[0] if happened else gist(check)


def place(check: Check) -> str:
    evidence = check.evidence or Evidence()
    where = words.gpus(evidence.wrong_gpus) or words.gpus(evidence.gpus_in_doubt)
    is_of_all_nodes = check.visits_nodes or check.is_of_site_toml
    if is_of_all_nodes and evidence.blame is Blame.UNKNOWN:
        return where or hostlist.compress(evidence.blamed)
    where = where or hostlist.compress(evidence.nodes)
    return where and where + {
        Blame.CLUSTER: ", and like nodes do the same, so the fault is the cluster's",
        Blame.SLURM: ", but the fault is Slurm's",
        Blame.UNKNOWN: "; nothing shows that the node is at fault",
    }.get(evidence.blame, "")


def bearing_on(check: Check, findings: Sequence[Finding]) -> list[Finding]:
    nodes = set(check.evidence.blamed or check.evidence.nodes if check.evidence else ())
    return [each for each in findings if not (nodes and each.nodes) or nodes & set(each.nodes)]


def advice(check: Check, report: Report) -> str:
    """What to do about a wrong check."""
    evidence = check.evidence or Evidence()
    for defect in report.defects:
        if defect.id == check.defect:
            return f"{defect.way_out} To live with it, give --atf-accept-defect={defect.id}."
    if evidence.cure:
        return evidence.cure
    if evidence.blame is Blame.NODE and report.kind is ClusterKind.ATTACHED:
        nodes = hostlist.compress(list(evidence.wrong_gpus))
        return f"Keep jobs off {nodes}, and look at the cards, gres.conf and Prolog there."
    if finding := _likeliest_cause(check, report.findings):
        if finding.id == "node-out":
            return f"{finding.fix} Until then, it can be listed under [out] in site.toml."
        return f"{finding.fix} That cures the doctor's {finding.id}, the likely cause."
    if evidence.was_refused:
        return (
            "Slurm did not run a job that fits the node. Look for its words in the submit filter, "
            "and at the limits of the partition and the QOS. If that is meant, make it a "
            "[[policy]] in site.toml."
        )
    if check.is_of_site_toml:
        cure = "run `atf nightly` with --accept" if report.accepted else "correct site.toml"
        return f"Mend the cluster. If the change is meant, {cure}."
    if evidence.blame is Blame.CLUSTER:
        return "Look at what the nodes share: slurm.conf, gres.conf, the Prologs, the image."
    if evidence.blamed and check.visits_nodes:
        return f"Read slurmd's log on {hostlist.compress(evidence.blamed)}."
    if evidence.rules_broken and report.kind is ClusterKind.ATTACHED:
        cure = "Look at gres.conf, and at the Prologs and plugins that set a task's variables."
        return cure + " --atf-every-node compares like nodes." * (not report.visited_every_node)
    return "The cause is not known. The check's commands and jobs' records may show it."


def _likeliest_cause(check: Check, findings: Sequence[Finding]) -> Finding | None:
    """The error about the fewest nodes. One that holds for nodes that were right is no cause."""
    evidence = check.evidence or Evidence()
    sound = set(evidence.nodes) - set(evidence.blamed) if check.visits_nodes else set()
    errors = (
        each
        for each in bearing_on(check, findings)
        if each.severity == "error" and evidence.nodes and sound.isdisjoint(each.nodes or sound)
    )
    return min(errors, key=lambda each: (not each.nodes, len(each.nodes)), default=None)


def lines(report: Report, *, is_brief: bool) -> Iterator[tuple[str, str]]:
    """The faults for the terminal. Unless `is_brief`, pytest has shown each check's in full."""
    for fault in report.faults[: 2 * _MOST_IN_FULL]:
        yield from _paragraph([told(fault)], Next=fault.cure)
    rest = [told(fault) for fault in report.faults[2 * _MOST_IN_FULL :]]
    groups = words.alike((headline(check), check) for check in report.having(Outcome.WRONG))
    for number, (check, *others) in enumerate(groups):
        name = check.name + f" and {len(others)} more" * bool(others)
        evidence = check.evidence or Evidence()
        defect = next((each for each in report.defects if each.id == check.defect), None)
        events = [f"{gist(check)}: {defect.description}"] if defect else evidence.happened
        if report.kind is ClusterKind.TWIN and not check.shape:  # the twin itself was refused
            yield from _paragraph(events or [gist(check)], Next=advice(check, report))
        elif number >= _MOST_IN_FULL:
            rest.append(f"{one_line(headline(check), _WIDTH - 60)} ({name})")
        else:
            yield from _paragraph(
                events or [gist(check)],
                Check=name,
                Promised=check.promise,
                Where=place(check),
                Next=advice(check, report),
                Details=f"{evidence.rerun} -v" if evidence.rerun and is_brief else "",
            )
    if rest:
        yield "Also wrong:", "red"
        yield from (
            (f"  {one_line(each, 3 * _WIDTH)}", "") for each in words.shortened(rest, _MOST_IN_FULL)
        )


def _paragraph(events: Sequence[str], **parts: str) -> Iterator[tuple[str, str]]:
    for number, event in enumerate(words.shortened(events, _MOST_IN_FULL)):
        yield f"{'' if number else 'Wrong:':<7}{one_line(event, 6 * _WIDTH)}", "red"
    for title, text in parts.items():
        if text:
            yield f"  {title + ':':<10}{one_line(text, 6 * _WIDTH)}", ""
