"""gres.conf: which devices stand behind each node's generic resources."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from atf.conf import conffile
from atf.conf.conffile import Line, Malformed, Place
from atf.slurm.environment import DEVICE_VARIABLES
from atf.slurm.gres import parse_count

_KEYS = {
    "autodetect", "cores", "count", "cpus", "file", "files", "flags", "link", "links",
    "multiplefiles", "name", "nodename", "type",
}  # fmt: skip
_CORE_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5})(?::([1-9][0-9]{0,4}))?)?")

VARIABLE_OF_FLAG = dict(
    zip(
        ("nvidia_gpu_env", "amd_gpu_env", "intel_gpu_env", "opencl_env"),
        DEVICE_VARIABLES,
        strict=True,
    )
)
VENDOR_FLAGS = frozenset(VARIABLE_OF_FLAG)
ENV_FLAGS = VENDOR_FLAGS | {"no_gpu_env"}
FLAGS = ENV_FLAGS | {"countonly", "explicit", "one_sharing", "all_sharing", "env_uuid"}
_FLAG_OF_DETECTION = {"rsmi": "amd_gpu_env", "oneapi": "intel_gpu_env"}


@dataclass(frozen=True)
class GresLine:
    """One `Name=` line. `count` is None where the line gives none."""

    name: str
    type: str | None
    files: tuple[str, ...]
    multiple_files: tuple[str, ...]
    count: int | None
    cores: str | None
    links: str | None
    flags: frozenset[str]
    place: Place
    nodes: tuple[str, ...] | None = None
    """The nodes that the line is limited to."""

    @property
    def paths(self) -> tuple[str, ...]:
        """Every device file that the line names."""
        return self.files + self.multiple_files

    @property
    def devices(self) -> int:
        """How many devices stand behind the line. Those of `MultipleFiles` make one."""
        return 1 if self.multiple_files else len(self.files)

    @property
    def amount(self) -> int:
        """The count, or its default."""
        return (self.devices or 1) if self.count is None else self.count

    @property
    def core_ids(self) -> tuple[int, ...]:
        """The cores of `Cores=`, in order. Empty if it is absent, or no list of cores."""
        return parse_cores(self.cores or "")

    @property
    def link_counts(self) -> tuple[int, ...]:
        """The numbers of `Links=`. Empty if it is absent, or no list of numbers."""
        is_list = re.fullmatch(r"-?[0-9]{1,9}(,-?[0-9]{1,9})*", self.links or "")
        return tuple(map(int, is_list[0].split(","))) if is_list else ()


@dataclass(frozen=True)
class AutoDetect:
    """One `AutoDetect=` setting, in lower case."""

    method: str
    place: Place
    nodes: tuple[str, ...] | None = None

    @property
    def vendor_flag(self) -> str:
        """The flag that detected GPUs have unless a line gives them another."""
        return _FLAG_OF_DETECTION.get(self.method, "nvidia_gpu_env")


@dataclass(frozen=True)
class GresConf:
    """A gres.conf with its includes."""

    lines: tuple[GresLine, ...] = ()
    autodetects: tuple[AutoDetect, ...] = ()
    nameless: tuple[Place, ...] = ()
    """Lines that Slurm passes over for want of a `Name=`."""

    @classmethod
    def read(cls, path: Path, *, cluster_name: str = "") -> GresConf:
        """Raises BadInput if the file cannot be read or is malformed."""
        lines, autodetects, nameless = [], [], []
        for line in conffile.read(path, cluster_name=cluster_name):
            values = _values(line)
            nodes = None
            if "nodename" in values:
                nodes = tuple(conffile.names(values["nodename"], line.place))
            if "autodetect" in values and line.kind != "name":  # there Slurm ignores it
                autodetects.append(AutoDetect(values["autodetect"].lower(), line.place, nodes))
            if "name" in values:
                lines.append(_gres_line(values, nodes, line.place))
            elif "autodetect" not in values or set(values) - {"autodetect", "nodename"}:
                nameless.append(line.place)
        return cls(tuple(lines), tuple(autodetects), tuple(nameless))

    def for_node(self, name: str) -> list[GresLine]:
        """The lines that apply to a node, in the file's order."""
        indices = {*self._indices.get(None, ()), *self._indices.get(name, ())}
        return [self.lines[index] for index in sorted(indices)]

    def autodetect_for(self, name: str) -> AutoDetect | None:
        """How a node detects its GPUs, if it does."""
        setting = self._autodetects.get(name) or self._autodetects.get(None)
        return setting if setting and setting.method != "off" else None

    def device_variables(self, name: str) -> tuple[str, ...] | None:
        """The variables that name a GPU job's devices on a node. None if its cards decide that."""
        flags = {flag for line in self.for_node(name) if line.name == "gpu" for flag in line.flags}
        if not flags & ENV_FLAGS:
            detection = self.autodetect_for(name)
            if detection and detection.method == "full":
                return None
            flags = {detection.vendor_flag} if detection else set(VENDOR_FLAGS)
        if "no_gpu_env" in flags:
            return ()
        return tuple(variable for flag, variable in VARIABLE_OF_FLAG.items() if flag in flags)

    @cached_property
    def _indices(self) -> dict[str | None, list[int]]:
        indices: dict[str | None, list[int]] = defaultdict(list)
        for index, line in enumerate(self.lines):
            for node in line.nodes or [None]:
                indices[node].append(index)
        return indices

    @cached_property
    def _autodetects(self) -> dict[str | None, AutoDetect]:
        return {node: setting for setting in self.autodetects for node in setting.nodes or [None]}


def parse_cores(text: str) -> tuple[int, ...]:
    """The cores of a list such as `0-3,8`, `[0-3]` or `0-7:2`. Empty if it is not one."""
    cores: set[int] = set()
    # Slurm reads core 0 where nothing follows a comma.
    for part in re.sub(r",(?=,|$)", ",0", text.strip("[]")).split(","):
        match = _CORE_RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            return ()
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(sorted(cores))


def _values(line: Line) -> dict[str, str]:
    for key, _ in line.pairs:
        if key.lower() not in _KEYS:
            raise Malformed(line.place, f"gres.conf has no key {key}")
        if key.lower() == "nodename" and line.kind != "nodename":
            raise Malformed(line.place, "NodeName= must come first on its line")
    if line.kind == "autodetect":
        line.require_single()
    elif line.kind not in ("name", "nodename"):
        raise Malformed(line.place, "the line must start with NodeName= or Name=")
    return {key.lower(): value for key, value in line.pairs}


def _gres_line(values: dict[str, str], nodes: tuple[str, ...] | None, place: Place) -> GresLine:
    count = None
    if "count" in values and (count := parse_count(values["count"])) is None:
        raise Malformed(place, f"Count={values['count']} is not a number such as 100 or 10G")
    return GresLine(
        name=values["name"],
        type=values.get("type"),
        files=tuple(conffile.names(values.get("file") or values.get("files", ""), place)),
        multiple_files=tuple(conffile.names(values.get("multiplefiles", ""), place)),
        count=count,
        cores=values.get("cores") or values.get("cpus"),
        links=values.get("links") or values.get("link"),
        flags=frozenset(filter(None, values.get("flags", "").lower().split(","))),
        place=place,
        nodes=nodes,
    )
