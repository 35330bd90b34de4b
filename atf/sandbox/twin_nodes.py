"""A group of a site's nodes as the nodes of a sandbox, faults included."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from atf.cluster.shape import NodeShape
from atf.conf.conffile import Line, Place
from atf.conf.gresconf import ENV_FLAGS, GresLine
from atf.conf.siteconf import NodeGroup
from atf.errors import BadInput
from atf.sandbox.twin_settings import GPU_GRES, fits

CARRIED_KEYS = frozenset({
    "boards", "corespersocket", "cpus", "feature", "features", "gres", "nodename", "procs",
    "realmemory", "sockets", "socketsperboard", "threadspercore",
})  # fmt: skip
_MAX_DEVICES = 1024


def gpu_shape(group: NodeGroup) -> NodeShape:
    """All that makes the group's GPUs what they are. Nodes that are alike give equal shapes."""
    node, place = group.node.topology, group.node.place_of("Gres")
    if unreadable := group.node.unreadable_gres:
        raise BadInput(f"{place}: Slurm cannot read {unreadable[0]!r} in Gres=")
    items = [item for item in group.node.gres if item.name.lower() in GPU_GRES]
    lines = [line for line in gres_lines(group) if line.name.lower() in GPU_GRES]
    gres = ",".join(_plain(str(item), place) for item in items)
    texts = (" ".join(map("=".join, line.pairs)) for line in lines_with_stand_ins(lines))
    gres_conf = tuple(texts)
    # Where CPUs= counts cores, Slurm schedules no threads.
    threads = node.threads_per_core if node.cpus > node.cores else 1
    try:
        return NodeShape(
            gres=gres,
            cpus=node.cores * threads,
            sockets=node.sockets,
            threads=threads,
            gres_conf=gres_conf,
        )
    except BadInput as error:
        raise BadInput(f"cannot build a twin of the nodes at {group.node.place}: {error}") from None


def gres_lines(group: NodeGroup) -> list[GresLine]:
    """The group's lines of gres.conf, with what AutoDetect is expected to find in its place."""
    if max(group.promised("gpu"), sum(len(line.paths) for line in group.lines)) > _MAX_DEVICES:
        raise BadInput(f"{group.node.place}: a twin's node has at most {_MAX_DEVICES} device files")
    if is_guessed(group):
        return [*as_declared(group), *(line for line in group.lines if line.name != "gpu")]
    return [_with_vendor_flag(line, group) if line.name == "gpu" else line for line in group.lines]


def is_guessed(group: NodeGroup) -> bool:
    """Whether the GPUs are known only to AutoDetect, which has no hardware to look at here."""
    named = sum(line.devices for line in group.used("gpu"))
    return bool(group.autodetect) and named < group.promised("gpu")


def as_declared(group: NodeGroup) -> Iterator[GresLine]:
    """The `Name=gpu` lines that would fit the group's `Gres=`."""
    numbers = itertools.count()
    flags = next((line.flags for line in group.lines_of("gpu")), frozenset())
    for item in group.declared("gpu"):
        files = tuple(f"/dev/nvidia{next(numbers)}" for _ in range(min(item.count, _MAX_DEVICES)))
        line = GresLine("gpu", item.type, files, (), None, None, None, flags, group.node.place)
        yield _with_vendor_flag(line, group)


def lines_with_stand_ins(lines: list[GresLine]) -> list[Line]:
    """With a stand-in under `{dev}` for each path. Of a path, Slurm reads the number at its end."""
    stems: dict[str, str] = {}
    stand_ins = {}
    for path in (path for line in lines for path in line.paths):
        stem = path[:-9] + path[-9:].rstrip("0123456789")
        name = stems.setdefault(stem, f"other{len(stems)}_" if stems else "gpu")
        stand_ins[path] = f"{{dev}}/{name}{path.removeprefix(stem)}"
    return [_written(line, stand_ins) for line in lines]


def _with_vendor_flag(line: GresLine, group: NodeGroup) -> GresLine:
    if not group.autodetect or any(gpu.flags & ENV_FLAGS for gpu in group.lines_of("gpu")):
        return line
    return dataclasses.replace(line, flags=line.flags | {group.autodetect.vendor_flag})


def _written(line: GresLine, stand_ins: dict[str, str]) -> Line:
    fields = {
        "Name": _plain(line.name, line.place),
        "Type": _plain(line.type, line.place),
        "File": ",".join(stand_ins[path] for path in line.files),
        "MultipleFiles": ",".join(stand_ins[path] for path in line.multiple_files),
        "Count": "" if line.count is None else str(line.count),
        "Cores": _plain(line.cores, line.place),
        "Links": _plain(line.links, line.place),
        "Flags": _plain(",".join(sorted(line.flags)), line.place),
    }
    return Line(tuple((key, value) for key, value in fields.items() if value), line.place)


def _plain(value: str | None, place: Place) -> str:
    """A value that can be written into a file of ours without becoming more than a value."""
    if not fits(r"[\w.,:+\[\]-]*", value or ""):
        raise BadInput(f"{place}: a twin takes only letters, digits and .,:+-_[] in {value!r}")
    return value or ""
