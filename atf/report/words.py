"""The phrases that the terminal, the page and a comparison have in common."""

from __future__ import annotations

import datetime
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from atf.cluster.kind import ClusterKind
from atf.report.model import (
    Blame,
    Check,
    Evidence,
    Finding,
    Mark,
    Node,
    Outcome,
    Report,
    Shape,
    Verdict,
    tally,
)
from atf.slurm import hostlist


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def cluster(report: Report) -> str:
    """As in `attached cluster orion, Slurm 24.11.5`."""
    kind = {
        ClusterKind.ATTACHED: f"attached cluster {report.site.cluster_name if report.site else ''}",
        ClusterKind.SANDBOX: "sandbox",
        ClusterKind.TWIN: "sandbox twin of a site",
        None: "cluster unknown",
    }[report.kind]
    return f"{kind.strip()}, Slurm {report.slurm_version or 'version unknown'}"


def totals(checks: Iterable[Check]) -> str:
    counts = tally(checks)
    return ", ".join(f"{counts[each]} {each.value}" for each in Outcome if counts[each])


def grounds(report: Report) -> str:
    """What the verdict rests on."""
    if report.verdict is not Verdict.NOTHING_CHECKED:
        return totals(report.checks) or "no check ran"
    why = [reason for reason, _ in reasons(report, Outcome.NOT_APPLICABLE)[:3]]
    why += ["known defects stood in the way"] * bool(report.having(Outcome.KNOWN_DEFECT))
    return "; ".join(why) or "no test that uses a cluster was selected"


def subjects(report: Report) -> dict[str, list[Check]]:
    """The checks of each test module, under its name without `test_` where that is unambiguous."""
    modules: dict[str, list[Check]] = {}
    for check in report.checks:
        modules.setdefault(check.module, []).append(check)
    names = {path: PurePosixPath(path).stem.removeprefix("test_") for path in modules}
    uses = Counter(names.values())
    return {
        name.replace("_", " ") if uses[name] == 1 else path: modules[path]
        for path, name in names.items()
    }


def reasons(report: Report, outcome: Outcome) -> list[tuple[str, int]]:
    """The messages of the checks with this outcome, the commonest first."""
    first: dict[str, str] = {}
    messages = (check.message for check in report.having(outcome))
    return Counter(first.setdefault(without_ids(text), text) for text in messages).most_common()


def without_ids(text: str) -> str:
    """What two messages have in common if they say the same of different jobs."""
    return re.sub(r"\b(job|step|by|and) [0-9][0-9._+]*", "", text)


def gist(check: Check) -> str:
    """Why a check is not right, in as few words as there are."""
    evidence = check.evidence
    if check.defect:
        return f"known defect {check.defect}"
    if evidence and evidence.expected is not None:
        whole = f"expected {evidence.expected} / seen {evidence.seen}"
        return "; ".join(evidence.differences) or whole
    return check.message


def happened(check: Check) -> list[str]:
    """What went wrong, without Python's notation where that can be had."""
    evidence = check.evidence or Evidence()
    said, is_assertion, values = f"\n{check.message}".partition("\nassert ")
    lines = [*said.strip().splitlines(), *evidence.differences, *evidence.rules_broken]
    if is_assertion and not lines:
        source, values = evidence.where.partition(": assert ")[2], values.partition("\n")[0]
        is_telling = not re.search(r"<\w|^(not )?(True|False|None)$", values) and values != source
        lines = [f"this did not hold: {source}" + f" ({values})" * is_telling if source else values]
    return list(dict.fromkeys(lines))


def place(check: Check) -> str:
    evidence = check.evidence or Evidence()
    where = gpus(evidence.wrong_gpus) or gpus(evidence.gpus_in_doubt)
    if not check.visits_every_node:  # whose message names the nodes
        where = where or hostlist.compress(evidence.nodes)
    return where and where + {
        Blame.CLUSTER: ", on like nodes alike, so the fault is the cluster's",
        Blame.SLURM: ", but the fault is Slurm's",
        Blame.UNKNOWN: "; nothing shows that the node is at fault",
    }.get(evidence.blame, "")


def bearing_on(check: Check, findings: Sequence[Finding]) -> list[Finding]:
    nodes = set(check.evidence.nodes if check.evidence else ())
    return [each for each in findings if not (nodes and each.nodes) or nodes & set(each.nodes)]


def advice(check: Check, report: Report) -> str:
    """What to do about a wrong check."""
    evidence = check.evidence or Evidence()
    for defect in report.defects:
        if defect.id == check.defect:
            return f"{defect.way_out} To live with it, give --atf-accept-defect={defect.id}."
    if evidence.blame is Blame.NODE and report.kind is ClusterKind.ATTACHED:
        nodes = hostlist.compress(list(evidence.wrong_gpus))
        return f"Keep jobs off {nodes}, and look at the cards, gres.conf and Prolog there."
    errors = [each for each in bearing_on(check, report.findings) if each.severity == "error"]
    named = [each for each in errors if hostlist.named_in(check.message) & set(each.nodes)]
    for finding in named or [each for each in errors if evidence.nodes and not each.nodes]:
        if finding.id == "node-out":
            return f"{finding.fix} Until then, it can be listed under [out] in site.toml."
        return f"The doctor found {finding.id}, which may be the cause. {finding.fix}"
    if evidence.blame is Blame.CLUSTER:
        return "Look at what the nodes share: slurm.conf, gres.conf, the Prologs, the image."
    if (
        evidence.rules_broken
        and report.kind is ClusterKind.ATTACHED
        and not report.visited_every_node
    ):
        return "Add --atf-every-node, which compares like nodes."
    if check.is_of_site_toml:
        return "Mend the cluster. If the change is meant, correct site.toml."
    return "Repeat this check alone, and read its commands and job records."


def age(moment: str | None, now: str) -> str:
    """As in `3 days ago`."""
    if moment is None:
        return "never"
    then, later = map(datetime.datetime.fromisoformat, (moment, now))
    minutes = max(0, int((later - then).total_seconds() // 60))
    if minutes >= 48 * 60:
        return f"{minutes // (24 * 60)} days ago"
    return f"{minutes // 60} hours ago" if minutes >= 120 else f"{count(minutes, 'minute')} ago"


def last_right(report: Report) -> list[str]:
    """Of the GPUs that are not right in this run and that earlier runs knew, the oldest first."""
    nodes = {node.name for node in report.site.nodes} if report.site else set()
    by_age: dict[str, dict[str, list[int]]] = {}
    for past in sorted(report.past, key=lambda past: past.last_right or ""):
        if past.node in nodes and report.started not in (past.last_right, past.first_listed):
            when = age(past.last_right, report.started)
            by_age.setdefault(when, {}).setdefault(past.node, []).append(past.gpu)
    return [f"{gpus(places)}: {when}" for when, places in by_age.items()]


def cards(shape: Shape) -> list[str]:
    """As in `8 x NVIDIA H200, 140 GiB, driver 570.86 on n[1-2]`."""
    alike: dict[str, list[str]] = {}
    for node in shape.nodes:
        for card in node.cards:
            kind = f"{card.model}, {card.megabytes / 1024:.0f} GiB, driver {card.driver}"
            alike.setdefault(kind, []).append(node.name)
    return [
        f"{len(nodes)} x {kind} on {hostlist.compress(list(dict.fromkeys(nodes)))}"
        for kind, nodes in alike.items()
    ]


def gpus(by_node: Mapping[str, Sequence[int]]) -> str:
    """As in `n[1-2] GPU 0; n3 GPU 1,3`."""
    alike: dict[str, list[str]] = {}
    for node, indices in by_node.items():
        if indices:
            alike.setdefault(",".join(map(str, sorted(indices))), []).append(node)
    return "; ".join(f"{hostlist.compress(nodes)} GPU {which}" for which, nodes in alike.items())


def marked(shape: Shape, mark: Mark) -> dict[str, list[int]]:
    return {node.name: [gpu.index for gpu in node.gpus if gpu.mark is mark] for node in shape.nodes}


def coverage(shape: Shape) -> str:
    """As in `3 right, 1 wrong, 12 not checked`."""
    marks = Counter(gpu.mark for node in shape.nodes for gpu in node.gpus)
    order = (Mark.RIGHT, Mark.WRONG, Mark.IN_DOUBT, Mark.BUSY, Mark.NOT_CHECKED)
    return ", ".join(f"{marks[each]} {each.value}" for each in order if marks[each]) or "none"


def hardware(shape: Shape) -> list[tuple[str, Node]]:
    """Nodes that are alike, as a host list and one of them."""
    alike: dict[tuple[object, ...], list[Node]] = {}
    for node in shape.nodes:
        facts = (node.gres, node.cpus, node.sockets, node.megabytes, node.slurm_version)
        alike.setdefault(facts, []).append(node)
    return [(hostlist.compress([n.name for n in nodes]), nodes[0]) for nodes in alike.values()]
