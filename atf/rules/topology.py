"""Which sets of nodes a job may have, by Slurm's Topology Guide and `--segment` in srun(1)."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from atf.cluster.request import Request
from atf.conf.topology import Fabric


def objection(fabric: Fabric, request: Request, nodes: Collection[str]) -> str | None:
    """Why the job may not have just these nodes. None if it may."""
    if len(nodes) == 1 or not fabric.units:
        return None
    check = {"tree": _in_tree, "block": _in_blocks, "ring": _in_rings}[fabric.plugin]
    return check(fabric, request, set(nodes))


def is_promised(fabric: Fabric, request: Request, nodes: Collection[str]) -> bool:
    """Whether a job is due if these nodes have room. Slurm may keep blocks whole instead."""
    if request.has("switches"):  # it may wait until Slurm's best fit happens to be good enough
        return False
    if fabric.plugin in ("block", "ring") and not request.number("nodes"):
        return False
    if _segment(request, nodes) < len(nodes) and request.has("gpus", "ntasks"):
        return False  # no manual says how segments share out a total
    if fabric.plugin == "block" and _segment(request, nodes) > _sizes(fabric)[0]:
        size = _segment(request, nodes)
        lower = max(each for each in _sizes(fabric) if each < size)
        is_tight = len(_counts(_blocks(fabric, lower), nodes)) == -(-size // lower)
        if size < len(nodes) or not is_tight:
            return False
    return not objection(fabric, request, nodes)


def level(fabric: Fabric, nodes: Collection[str]) -> int | None:
    """Of the lowest switch that joins them, 0 for a leaf. None if there is none."""
    switches = set(fabric.units)
    for height in range(len(fabric.spines) + 1):
        if any(fabric.nodes_below(switch) >= set(nodes) for switch in switches):
            return height
        switches |= {name for name, below in fabric.spines.items() if switches >= set(below)}
    return None


def _in_tree(fabric: Fabric, request: Request, nodes: set[str]) -> str | None:
    if level(fabric, nodes) is None:
        return "no switch joins them"
    most = request.options.get("switches", "").partition("@")[0]
    if most == "1" and level(fabric, nodes):
        return "they are on more than one leaf switch"
    return None


def _in_blocks(fabric: Fabric, request: Request, nodes: set[str]) -> str | None:
    segment = _segment(request, nodes)
    counts = _counts(_enclosing(fabric, segment), nodes)
    if len(nodes) % segment or any(count % segment for count in counts):
        return f"they are not in groups of {segment} that each lie in one block"
    if request.has("spread-segments") and segment <= _sizes(fabric)[0] and max(counts) > segment:
        return "two segments share a base block"
    is_apart = len(_counts(_enclosing(fabric, len(nodes)), nodes)) > 1
    if request.has("consolidate-segments") and is_apart:
        return "their segments are not in one block"
    return None


def _in_rings(fabric: Fabric, request: Request, nodes: set[str]) -> str | None:
    segment, runs = _segment(request, nodes), list[int]()
    for ring in fabric.units.values():
        stretches = "".join("x" if node in nodes else " " for node in ring).split(" ")
        if len(stretches) > 1:  # the last goes on in the first
            stretches[0] += stretches.pop()
        runs += map(len, stretches)
    if any(run % segment for run in runs):
        return f"they are not in runs of {segment} on a ring"
    return None


def _segment(request: Request, nodes: Collection[str]) -> int:
    return min(request.number("segment") or len(nodes), len(nodes))


def _sizes(fabric: Fabric) -> Sequence[int]:
    """Without BlockSizes, the smallest block is the base, and each level doubles it."""
    base = min(map(len, fabric.units.values()))
    return fabric.sizes or [base << n for n in range(len(fabric.units).bit_length())]


def _blocks(fabric: Fabric, size: int) -> list[set[str]]:
    """Those of one level: so many base blocks that follow each other make one."""
    bases, each = list(fabric.units.values()), size // _sizes(fabric)[0]
    return [set[str]().union(*bases[at : at + each]) for at in range(0, len(bases), each)]


def _enclosing(fabric: Fabric, count: int) -> list[set[str]]:
    """The blocks of the lowest level that takes so many nodes. Above all levels is the cluster."""
    whole = _sizes(fabric)[0] * len(fabric.units)
    return _blocks(fabric, next((size for size in _sizes(fabric) if size >= count), whole))


def _counts(blocks: Sequence[set[str]], nodes: Collection[str]) -> list[int]:
    return [count for block in blocks if (count := len(block.intersection(nodes)))]
