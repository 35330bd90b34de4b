"""`Cores=`, whose rule has been tightened twice."""

from __future__ import annotations

from collections.abc import Iterator

from atf.conf.gresconf import GresLine
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.conf.slurmconf import Topology
from atf.doctor.finding import Finding, FindingKind
from atf.slurm.gres import SHARED
from atf.slurm.releases import series, since, supports
from atf.slurm.version import Version

CORES_SYNTAX = FindingKind("cores-syntax", "`Cores=` is no list of numbers")
CORES_OUT_OF_RANGE = FindingKind(
    "cores-out-of-range", "thread numbers in `Cores=`: ignored, or the node is invalid"
)
CORES_PART_SOCKET = FindingKind(
    "cores-part-socket", "`Cores=` is not made of whole sockets: newer releases reject the node"
)
CORES_SOME_SOCKETS = FindingKind(
    "cores-some-sockets",
    "`Cores=` is neither one socket nor all: the newest releases reject the node",
)

WHOLE_SOCKETS = "the rule that Cores= is whole sockets"
_ONE_SOCKET = "the rule that Cores= is one socket or all"


def check(site: SiteConf, group: NodeGroup, name: str, version: Version) -> Iterator[Finding]:
    if name in SHARED:
        return  # shares take the cores of their GPU
    # Without these keys the sockets are the hardware's, which no file shows.
    sure = any(map(group.node.value, ("Sockets", "SocketsPerBoard", "CoresPerSocket")))
    sure |= "config_overrides" in site.slurm.value("SlurmdParameters").lower()
    lines = group.lines_of(name) if group.autodetect else group.used(name)
    for line in lines:
        if line.cores:
            yield from _line(line, group.node.topology, version, sure=sure)


def _line(line: GresLine, node: Topology, version: Version, *, sure: bool) -> Iterator[Finding]:
    cores = line.core_ids
    size = node.cores_per_socket
    layout = f"{node.sockets} x {size} cores" + ("" if sure else ", as far as slurm.conf says")
    if not cores:
        cause = f"Cores={line.cores} is not a list of core numbers."
        yield CORES_SYNTAX.error(line.place, cause, f"Write a range, such as {_span(0, size)}.")
        return
    if max(cores) >= node.cores:
        cause = f"Cores={line.cores} goes past the last core, {node.cores - 1} ({layout}). "
        fix = "Count cores, not threads, socket by socket as `lstopo -l` does: "
        fix += f"socket 0 is {_span(0, size)}."
        if supports(version, WHOLE_SOCKETS):
            cause += "The node becomes invalid."
            yield CORES_OUT_OF_RANGE.stopper(line.place, cause, fix, sure=sure)
        else:
            cause += "Slurm places jobs as if there were no Cores=."
            yield CORES_OUT_OF_RANGE.error(line.place, cause, fix, sure=sure)
        return
    sockets = sorted({core // size for core in cores})
    spans = " or ".join(_span(socket, size) for socket in sockets[:4])
    fix = f"Write the one socket that the device is attached to ({spans}), or leave Cores= out."
    if len(cores) != len(sockets) * size:
        kind, rule, fault = CORES_PART_SOCKET, WHOLE_SOCKETS, "is not made of whole sockets"
    elif 1 < len(sockets) < node.sockets:
        kind, rule, fault = CORES_SOME_SOCKETS, _ONE_SOCKET, "is neither one socket nor all"
    else:
        return
    cause = f"Cores={line.cores} {fault} ({layout}). "
    if supports(version, rule):
        cause += 'The node becomes invalid: "doesn\'t match socket boundaries".'
        yield kind.stopper(line.place, cause, fix, sure=sure)
    else:
        cause += f"This Slurm takes that; {series(since(rule))} makes the node invalid."
        yield kind.warning(line.place, cause, fix)


def _span(socket: int, size: int) -> str:
    first, last = socket * size, (socket + 1) * size - 1
    return f"Cores={first}" if size == 1 else f"Cores={first}-{last}"
