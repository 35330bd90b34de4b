"""Where the nodes' `Gres=` in slurm.conf and the lines of gres.conf disagree."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from atf.conf.gresconf import GresLine
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.doctor import shares
from atf.doctor.finding import TOO_FEW, Finding, FindingKind
from atf.doctor.lines import LINE_IGNORED, MIXED_TYPES
from atf.doctor.shares import TYPE_MISMATCH
from atf.slurm.gres import SHARED

BAD_GRES = FindingKind("bad-gres", "an item of `Gres=` that Slurm cannot read: jobs are refused")
NOT_IN_GRESTYPES = FindingKind(
    "not-in-grestypes", "a resource missing from `GresTypes`: jobs are refused"
)
NAME_CASE = FindingKind("name-case", "`Name=GPU` and the like: Slurm minds the case")
NOT_DECLARED = FindingKind(
    "not-declared", "GPUs or shares in gres.conf, but not in `Gres=`: jobs are refused"
)
NO_GPU_LINE = FindingKind(
    "no-gpu-line", "GPUs in `Gres=`, and no line in gres.conf: the node is invalid"
)
NO_FILE = FindingKind("no-file", "`Name=gpu` without `File=`: the node is invalid")
TOO_FEW_FILES = FindingKind(
    "too-few-files", "fewer devices than `Gres=` promises: the node is invalid"
)
UNUSED_GPUS = FindingKind("unused-gpus", "more devices than `Gres=` promises: no job gets the rest")
GPU_ORDER = FindingKind(
    "gpu-order", "types in another order than their devices: jobs are pointed at other cards"
)


def names_to_check(site: SiteConf, group: NodeGroup) -> list[str]:
    """With gpu even while GresTypes lacks it, so that one restart mends all."""
    return list(
        dict.fromkeys(site.slurm.members("GresTypes") + ["gpu"] * bool(group.promised("gpu")))
    )


def check_declaration(site: SiteConf, group: NodeGroup) -> Iterator[Finding]:
    """Judge `Gres=` by itself, and the names of both files against GresTypes."""
    place, types = group.node.place_of("Gres"), site.slurm.members("GresTypes")
    for text in group.node.unreadable_gres:
        cause = f"Slurm cannot read {text} in Gres=, and refuses jobs that ask for it."
        yield BAD_GRES.error(place, cause, "Write NAME:COUNT or NAME:TYPE:COUNT.")
    for item in group.node.gres:
        if item.name not in types:
            yield NOT_IN_GRESTYPES.error(
                place,
                f"Gres= has {item.name}, but GresTypes={','.join(types)} does not. The node "
                "stays in service, and jobs that ask for it are refused: "
                '"Invalid generic resource (gres) specification".',
                f"Add {item.name} to GresTypes, in the same case, and restart the daemons.",
            )
    declared = {item.name for item in group.node.gres}
    for line in group.lines:
        if line.name in types or line.name in declared:
            continue
        if line.name.lower() in types:
            cause = f"Name={line.name} is not {line.name.lower()}: here Slurm minds the case."
            yield NAME_CASE.error(line.place, cause, f"Write Name={line.name.lower()}.")
        elif line.name == "gpu":
            yield from _undeclared(site, group, "gpu")
        else:
            cause = f"GresTypes does not have {line.name}, so Slurm passes the line over."
            fix = f"Add {line.name} to GresTypes and to the node's Gres=, or remove the line."
            yield LINE_IGNORED.warning(line.place, cause, fix)


def check(site: SiteConf, group: NodeGroup, name: str) -> Iterator[Finding]:
    """Compare the two files for one resource of GresTypes."""
    if group.node.unreadable_gres:
        return
    if not any(item.name.lower() == name for item in group.node.gres):
        yield from _undeclared(site, group, name)
    elif not group.promised(name):
        return
    elif len({item.type is None for item in group.declared(name)}) > 1:
        cause = f"Gres= has {name} both with and without a type, so slurmd stops."
        fix = f"Give every {name} of the node a type."
        yield MIXED_TYPES.stopper(group.node.place_of("Gres"), cause, fix)
    elif name == "gpu":
        # With AutoDetect the count is the hardware's, which no file shows.
        if not group.autodetect:
            yield from _gpus(site, group)
        elif (named := sum(it.devices for it in group.lines_of("gpu"))) > group.promised("gpu"):
            yield unused(group, named, "gres.conf names")
    elif name in SHARED:
        yield from shares.check(group, name)


def unused(group: NodeGroup, count: int, source: str) -> Finding:
    return UNUSED_GPUS.warning(
        group.node.place_of("Gres"),
        f"slurm.conf promises {group.promised('gpu')} GPUs, and {source} {count}. Slurm leaves "
        "the rest out without draining the node, and no job gets them.",
        f"Write all {count} in Gres=, unless the rest are held back on purpose.",
    )


def _undeclared(site: SiteConf, group: NodeGroup, name: str) -> Iterator[Finding]:
    lines = [line for line in group.lines_of(name) if line.amount]
    source = lines[0] if lines else group.autodetect if name == "gpu" else None
    # A line for all nodes is common where only the GPU nodes have the file.
    if not source or (source.nodes is None and name in site.declared_names):
        return
    amounts: Counter[str] = Counter()
    for line in lines:
        amounts[":".join(filter(None, (name, line.type)))] += line.amount
    gres = ",".join(f"{kind}:{amount}" for kind, amount in amounts.items()) or "gpu:COUNT"
    fix = f"Add {gres} to the node's Gres="
    fix += "." if name in site.slurm.members("GresTypes") else f", and {name} to GresTypes."
    yield NOT_DECLARED.error(
        group.node.place,
        f"{source.place.path.name} gives the node {name}, but its Gres= in slurm.conf does not. "
        f"Slurm does not complain: it shows the node without {name} and runs no {name} job on it.",
        fix,
    )


def _gpus(site: SiteConf, group: NodeGroup) -> Iterator[Finding]:
    lines, promised = group.lines_of("gpu"), group.promised("gpu")
    example = _example(group)
    if not lines:
        lack = "has no Name=gpu line for this node" if site.has_gres_file else "does not exist"
        yield NO_GPU_LINE.stopper(
            group.node.place_of("Gres"),
            f"Gres= promises gpu:{promised}, but {site.gres_path} {lack}. {TOO_FEW}",
            f"Describe the devices in gres.conf, such as: {example}. If the node has a file of its "
            "own, put that here as gres/NODE.conf.",
        )
    elif not lines[0].devices:
        yield NO_FILE.stopper(
            lines[0].place,
            f"The line has no File=, and Slurm drops a GPU without a device file. {TOO_FEW}",
            f"Name the devices instead of counting them, such as: {example}",
        )
    elif mismatches := list(_types(group, lines)):
        yield from mismatches
    else:
        yield from _gpu_counts(group, lines)
        if not site.confines_devices:
            yield from _order(group)


def _example(group: NodeGroup) -> str:
    first = group.declared("gpu")[0]
    numbers = "0" if first.count == 1 else f"[0-{first.count - 1}]"
    return f"Name=gpu{f' Type={first.type}' if first.type else ''} File=/dev/nvidia{numbers}"


def _types(group: NodeGroup, lines: list[GresLine]) -> Iterator[Finding]:
    promised = {item.type for item in group.declared("gpu") if item.type}
    given = {line.type for line in lines}
    odd = next((line for line in lines if line.type not in promised), None)
    if not odd:
        return
    for missing in sorted(promised - given):
        found = f"Type={odd.type}" if odd.type else "no Type="
        only_case = missing.lower() == (odd.type or "").lower()
        yield TYPE_MISMATCH.stopper(
            odd.place,
            f"slurm.conf promises GPUs of type {missing}, but this line has {found}. "
            + ("The case differs, and the node becomes invalid." if only_case else TOO_FEW),
            f"Write Type={missing} here, or change Gres= in slurm.conf to match.",
        )


def _gpu_counts(group: NodeGroup, lines: list[GresLine]) -> Iterator[Finding]:
    promised: Counter[str] = Counter()
    for item in group.declared("gpu"):
        promised[f"gpu:{item.type}" if item.type else "gpu"] += item.count
    given: dict[str, list[GresLine]] = {kind: [] for kind in promised}
    for line in lines:
        given.setdefault("gpu" if "gpu" in promised else f"gpu:{line.type}", []).append(line)
    for kind, its_lines in given.items():
        devices = sum(line.devices for line in its_lines)
        place = its_lines[-1].place if its_lines else group.node.place_of("Gres")
        figures = f"slurm.conf promises {promised[kind]} of {kind}, and gres.conf names {devices}."
        if devices < promised[kind]:
            fix = "Name the missing devices in gres.conf, or lower the count in Gres=."
            yield TOO_FEW_FILES.stopper(place, f"{figures} {TOO_FEW}", fix)
        elif devices > promised[kind]:
            fix = f"Write {kind}:{devices} in Gres=, unless the rest are held back on purpose."
            yield UNUSED_GPUS.warning(place, f"{figures} No job gets the rest.", fix)


def _order(group: NodeGroup) -> Iterator[Finding]:
    """Slurm numbers GPUs type by type in the order of `Gres=`, whatever their files are called."""
    numbers: list[int] = []
    for kind in dict.fromkeys(item.type for item in group.declared("gpu") if item.type):
        paths = (path for line in group.used("gpu") if line.type == kind for path in line.files)
        endings = (re.search(r"[0-9]{1,9}$", path) for path in paths)
        numbers += sorted(int(ending[0]) for ending in endings if ending)
    if numbers != sorted(numbers):
        yield GPU_ORDER.warning(
            group.node.place_of("Gres"),
            "Slurm numbers GPUs in the order of the types in Gres=, which here is devices "
            f"{','.join(map(str, numbers))}. CUDA_VISIBLE_DEVICES then points jobs at other cards "
            "than they were given.",
            "List the types in the order of their devices, or set ConstrainDevices=yes.",
        )
