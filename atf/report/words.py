"""The phrases that the terminal, the page and a comparison have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from atf.cluster.kind import Kind
from atf.report.model import Check, Mark, Node, Outcome, Report, Shape, Verdict, tally
from atf.slurm import hostlist


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def cluster(report: Report) -> str:
    """As in `attached cluster orion, Slurm 24.11.5`."""
    kind = {
        Kind.ATTACHED: f"attached cluster {report.site.cluster_name if report.site else ''}",
        Kind.SANDBOX: "sandbox",
        Kind.TWIN: "sandbox twin of a site",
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
    return Counter(check.message for check in report.having(outcome)).most_common()


def gist(check: Check) -> str:
    """Why a check is not right, in as few words as there are."""
    evidence = check.evidence
    if check.defect:
        return f"known defect {check.defect}"
    if evidence and evidence.expected is not None:
        whole = f"expected {evidence.expected} / seen {evidence.seen}"
        return "; ".join(evidence.differences) or whole
    return check.message


def gpus(by_node: Mapping[str, Sequence[int]]) -> str:
    """As in `n[1-2] GPU 0; n3 GPU 1,3`."""
    alike: dict[str, list[str]] = {}
    for node, indices in by_node.items():
        if indices:
            alike.setdefault(",".join(map(str, indices)), []).append(node)
    return "; ".join(f"{hostlist.compress(nodes)} GPU {which}" for which, nodes in alike.items())


def marked(shape: Shape, mark: Mark) -> dict[str, list[int]]:
    return {node.name: [gpu.index for gpu in node.gpus if gpu.mark is mark] for node in shape.nodes}


def coverage(shape: Shape) -> str:
    """As in `3 right, 1 wrong, 12 not checked`."""
    marks = Counter(gpu.mark for node in shape.nodes for gpu in node.gpus)
    return ", ".join(f"{marks[each]} {each.value}" for each in Mark if marks[each]) or "none"


def hardware(shape: Shape) -> list[tuple[str, Node]]:
    """Nodes that are alike, as a host list and one of them."""
    alike: dict[tuple[object, ...], list[Node]] = {}
    for node in shape.nodes:
        alike.setdefault((node.gres, node.cpus, node.sockets, node.megabytes), []).append(node)
    return [(hostlist.compress([n.name for n in nodes]), nodes[0]) for nodes in alike.values()]
