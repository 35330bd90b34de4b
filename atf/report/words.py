"""The phrases that the terminal, the page and a comparison have in common."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from atf.cluster.kind import ClusterKind
from atf.report.model import Check, Mark, Outcome, Report, Shape, Verdict, tally
from atf.slurm import hostlist

MARKS = (
    Mark.RIGHT, Mark.WRONG, Mark.IN_DOUBT, Mark.BUSY, Mark.OUT, Mark.ASLEEP, Mark.OUT_OF_REACH,
    Mark.NOT_SAMPLED,
)  # fmt: skip
"""In the order in which they are told."""
_LONGEST_HOST_LIST = 120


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
    groups = alike((check.message, check) for check in report.having(outcome))
    return Counter({checks[0].message: len(checks) for checks in groups}).most_common()


def alike(said: Iterable[tuple[str, Check]]) -> list[list[Check]]:
    """Groups the checks that say the same, but for the ids of their jobs."""
    groups: dict[str, list[Check]] = {}
    keys: dict[str, str] = {}
    for text, check in said:
        ids = {number for job in check.jobs for number in re.findall(r"^\d+", job)}
        key = "".join(part for part in re.split(r"\b(\d+)\b", text) if part not in ids)
        groups.setdefault(keys.setdefault(text, key), []).append(check)
    return list(groups.values())


def without_time(state: str) -> str:
    """Slurm ends a node's reason with who set it, and when."""
    return re.sub(r" \[[^][@ ]+@[^][]+\](?=\)$)", "", state)


def cards(shape: Shape) -> list[str]:
    """As in `8 x NVIDIA H200, 140 GiB, driver 570.86 on n[1-2]`."""
    kinds: dict[str, list[str]] = {}
    for node in shape.nodes:
        for card in node.cards:
            kind = f"{card.model}, {card.megabytes / 1024:.0f} GiB, driver {card.driver}"
            kinds.setdefault(kind, []).append(node.name)
    return [
        f"{len(nodes)} x {kind} on {hostlist.compress(list(dict.fromkeys(nodes)))}"
        for kind, nodes in kinds.items()
    ]


def gpus(by_node: Mapping[str, Sequence[int]]) -> str:
    """As in `n[1-2] GPU 0; n3 GPU 1,3`."""
    groups: dict[str, list[str]] = {}
    for node, indices in by_node.items():
        if indices:
            groups.setdefault(",".join(map(str, sorted(indices))), []).append(node)
    return "; ".join(f"{hostlist.compress(nodes)} GPU {which}" for which, nodes in groups.items())


def marked(shape: Shape, mark: Mark) -> dict[str, list[int]]:
    return {node.name: [gpu.index for gpu in node.gpus if gpu.mark is mark] for node in shape.nodes}


def coverage(shape: Shape) -> str:
    """As in `16 in all: 3 right, 1 wrong, 12 not sampled`."""
    marks = Counter(gpu.mark for node in shape.nodes for gpu in node.gpus)
    parts = (f"{marks[each]} {each.value}" for each in MARKS if marks[each] or each is Mark.RIGHT)
    return f"{marks.total()} in all: {', '.join(parts)}"


def passed_over(shape: Shape) -> dict[Mark, list[str]]:
    """Why GPUs were not checked, as in `n[1-2] has other people's jobs (3 GPUs)`."""
    groups: dict[tuple[Mark, str], list[str]] = {}
    for node in shape.nodes:
        why = node.unusable and f"is {without_time(node.unusable)}"
        if why and node.acknowledged:
            why += f", as [out] says: {node.acknowledged}"
        for gpu in node.gpus:
            if said := why or gpu.why:
                groups.setdefault((Mark.OUT if why else gpu.mark, said), []).append(node.name)
    reasons: dict[Mark, list[str]] = {mark: [] for mark in MARKS}
    for (mark, why), names in groups.items():
        nodes = hostlist.compress([*dict.fromkeys(names)])
        if len(nodes) > _LONGEST_HOST_LIST and mark is not Mark.OUT:
            nodes = f"{nodes[:_LONGEST_HOST_LIST]}... ({len(set(names))} nodes)"
        reasons[mark].append(f"{nodes} {why} ({count(len(names), 'GPU')})")
    return reasons


def shortened(entries: Sequence[str], most: int) -> Sequence[str]:
    if len(entries) <= most + 1:
        return entries
    return [*entries[:most], f"and {len(entries) - most} more"]
