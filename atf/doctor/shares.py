"""MPS shares and shards that do not fit the node's GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from atf.conf.siteconf import NodeGroup
from atf.doctor.finding import TOO_FEW, Finding, FindingKind

SHARES_WITHOUT_GPU = FindingKind(
    "shares-without-gpu", "`mps` or `shard` on a node without GPUs: slurmd stops"
)
SHARE_COUNT = FindingKind(
    "share-count", "the two files' share counts differ: slurmd stops, or shares go unused"
)
SHARE_FILE = FindingKind(
    "share-file", "shares on a device that is no GPU of the node: it is invalid"
)
SHARE_GAP = FindingKind("share-gap", "shares on a later GPU only: jobs are pointed at another card")
TYPE_MISMATCH = FindingKind("type-mismatch", "the two files' types differ: the node is invalid")


def check(group: NodeGroup, name: str) -> Iterator[Finding]:
    place, lines = group.node.place_of("Gres"), group.lines_of(name)
    if not group.promised("gpu"):
        cause = f"Gres= has {name} but no gpu to share, so slurmd stops."
        yield SHARES_WITHOUT_GPU.stopper(place, cause, "Add the GPUs to the node's Gres=.")
        return
    promised, given = group.promised(name), sum(line.amount for line in lines)
    figures = f"slurm.conf promises {name}:{promised}, and gres.conf adds up to {given}."
    fix = f"Make the two agree. Count= is for the whole line, not for each file of a {name} line."
    if lines and given < promised:
        yield SHARE_COUNT.stopper(lines[-1].place, f"{figures} slurmd stops.", fix)
    elif given > promised:
        yield SHARE_COUNT.warning(lines[-1].place, f"{figures} No job gets the rest.", fix)
    if not group.autodetect:
        yield from _share_devices(group, name)


def _share_devices(group: NodeGroup, name: str) -> Iterator[Finding]:
    gpus = group.used("gpu")
    if not gpus:
        return
    unshared = {path for line in gpus for path in line.paths}
    for line in group.used(name):
        if stray := [path for path in line.files if path not in unshared]:
            cause = f"{stray[0]} is not one of the node's GPUs, or has shares already. {TOO_FEW}"
            yield SHARE_FILE.stopper(line.place, cause, "Name each GPU's File= once.")
        unshared.difference_update(line.files)
    place = group.node.place_of("Gres")
    yield from _gap_in_shares(group, name)
    types = {item.type for item in group.declared(name) if item.type}
    for kind in sorted(types.difference(line.type for line in gpus)):
        cause = f"Gres= has {name}:{kind}, but no GPU has that type. The node becomes invalid."
        yield TYPE_MISMATCH.stopper(place, cause, f"Leave the type out: {name} takes the GPU's.")
    if len(types) > 1 and not any(line.devices for line in group.lines_of(name)):
        cause = f"{name} has several types but no File= to tell them apart, so slurmd stops."
        yield SHARE_FILE.stopper(place, cause, f"Give each GPU a {name} line with File=.")


def _gap_in_shares(group: NodeGroup, name: str) -> Iterator[Finding]:
    if any(item.type for item in group.declared("gpu")):
        return
    lines = [line for line in group.lines_of(name) if line.amount]
    shared = {path for line in lines for path in line.files}
    has_shares = [path in shared for line in group.used("gpu") for path in line.files]
    if has_shares != sorted(has_shares, reverse=True):
        yield SHARE_GAP.warning(
            lines[0].place,
            f"An untyped GPU without {name} comes before one with it, so {name} jobs land on the "
            "wrong GPU.",
            "Share the first GPUs of the node, not the last.",
        ).due_to("share-on-gpu-without-shares")
