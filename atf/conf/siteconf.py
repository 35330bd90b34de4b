"""A site's slurm.conf and gres.conf taken together, as each slurmd takes them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from atf.conf import conffile
from atf.conf.conffile import Line, Place
from atf.conf.gresconf import AutoDetect, GresConf, GresLine
from atf.conf.slurmconf import NodeLine, Record, SlurmConf, flat
from atf.errors import BadInput
from atf.slurm.gres import Gres

_CONFIGLESS_CACHE = Path("/run/slurm/conf/slurm.conf")
_USUAL_PLACES = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc")
_AROUND_A_NAME = re.compile(r"^gres(\.conf)?[._-]|([._-]gres)?(\.conf)?$")


def locate(environment: Mapping[str, str], config: Mapping[str, str]) -> Path | None:
    """A cluster's slurm.conf on this machine. `config` is its `scontrol show config`, if known."""
    if named := environment.get("SLURM_CONF"):
        return Path(named)
    if environment.get("SLURM_CONF_SERVER") and not config:
        return None
    usual = (f"{folder}/slurm.conf" for folder in _USUAL_PLACES)
    candidates = filter(None, (config.get("slurm_conf"), *usual, str(_CONFIGLESS_CACHE)))
    return next((Path(path) for path in candidates if os.access(path, os.R_OK)), None)


def gres_conf_of(environment: Mapping[str, str], config: Mapping[str, str]) -> GresConf | None:
    """A running cluster's gres.conf, or None if this machine has none that can be read."""
    if path := locate(environment, config):
        name = config.get("clustername", "").lower()
        with contextlib.suppress(BadInput):
            return GresConf.read(path.with_name("gres.conf"), cluster_name=name)
    return None


def declared_gres(config: Mapping[str, str], node: str) -> list[Gres]:
    """A node's `Gres=` as its cluster's slurm.conf has it. Empty if that cannot be read."""
    with contextlib.suppress(BadInput):
        lines = SlurmConf.read(Path(config.get("slurm_conf", ""))).nodes
        return next((line.gres for line in lines if node in line.names), [])
    return []


@dataclass(frozen=True)
class NodeGroup:
    """Nodes to which the same lines of both files apply."""

    names: tuple[str, ...]
    node: NodeLine
    lines: tuple[GresLine, ...]
    autodetect: AutoDetect | None

    def declared(self, name: str) -> list[Gres]:
        """What `Gres=` promises of a resource."""
        return [item for item in self.node.gres if item.name == name and item.count]

    def promised(self, name: str) -> int:
        """The sum of those counts."""
        return sum(item.count for item in self.declared(name))

    def lines_of(self, name: str) -> list[GresLine]:
        return [line for line in self.lines if line.name == name]

    @property
    def is_described(self) -> bool:
        """Whether the lines name the very GPUs that `Gres=` promises."""
        given, used = (
            sum(it.devices for it in lines) for lines in (self.lines_of("gpu"), self.used("gpu"))
        )
        return given == used == self.promised("gpu")

    def used(self, name: str) -> list[GresLine]:
        """The lines with devices that Slurm takes, cut down to what `Gres=` asks for."""
        wanted: dict[str, int] = defaultdict(int)
        for item in self.declared(name):
            wanted[(item.type or "").lower()] += item.count
        used = []
        # The lines for all nodes have the first turn, wherever they stand.
        for line in sorted(self.lines_of(name), key=lambda line: line.nodes is not None):
            kind = "" if "" in wanted else (line.type or "").lower()
            if taken := min(line.devices, wanted.get(kind, 0)):
                wanted[kind] -= taken
                used.append(dataclasses.replace(line, files=line.files[:taken], count=None))
        return used


@dataclass(frozen=True)
class SiteConf:
    """The files that decide how GPUs are handed out."""

    slurm: SlurmConf
    gres: GresConf
    gres_path: Path
    has_gres_file: bool
    own_gres: Mapping[str, GresConf] = dataclasses.field(default_factory=dict)
    """By node, where the folder has a gres.conf for that node alone."""

    @classmethod
    def read(cls, where: Path) -> SiteConf:
        """Read a folder, or a slurm.conf of any name with the gres.conf beside it."""
        try:
            slurm_path = where / "slurm.conf" if where.is_dir() else where
            gres_path = slurm_path.with_name("gres.conf")
            has_gres_file = gres_path.is_symlink() or gres_path.exists()
        except OSError as error:
            raise BadInput(f"cannot read {where}: {error.strerror}") from None
        if slurm_path == gres_path:
            slurm_path = slurm_path.with_name("slurm.conf")
        slurm = SlurmConf.read(slurm_path)
        read = partial(GresConf.read, cluster_name=slurm.value("ClusterName").lower())
        gres = read(gres_path) if has_gres_file else GresConf()
        nodes = {name for line in slurm.nodes for name in line.names}
        included = {line.place.path for line in gres.lines}
        files = _own_gres_files(slurm_path.parent, nodes)
        own = {node: read(path) for node, path in files if path not in included}
        return cls(slurm, gres, gres_path, has_gres_file, own)

    @cached_property
    def groups(self) -> list[NodeGroup]:
        """Every node, in the order of slurm.conf."""
        groups = []
        for node in self.slurm.nodes:
            alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
            for name in node.names:
                gres = self.own_gres.get(name, self.gres)
                applying = (*gres.for_node(name), gres.autodetect_for(name))
                alike[tuple(map(id, applying))].append(name)
            for names in alike.values():
                gres = self.own_gres.get(names[0], self.gres)
                lines, autodetect = tuple(gres.for_node(names[0])), gres.autodetect_for(names[0])
                groups.append(NodeGroup(tuple(names), node, lines, autodetect))
        return groups

    @property
    def gpu_groups(self) -> list[NodeGroup]:
        return [group for group in self.groups if group.promised("gpu")]

    @property
    def is_configless(self) -> bool:
        """Whether the controller hands its own files to every node."""
        return "enable_configless" in self.slurm.value("SlurmctldParameters").lower()

    def may_have_own_gres(self, group: NodeGroup) -> bool:
        """Whether the gres.conf here names no node, and fits others but not these."""
        lines = group.lines_of("gpu")
        if self.is_configless or group.names[0] in self.own_gres or group.is_described:
            return False
        is_for_anyone = bool(lines) and not any(line.nodes for line in lines)
        return is_for_anyone and self._describes_any

    @cached_property
    def _describes_any(self) -> bool:
        return any(it.is_described and it.names[0] not in self.own_gres for it in self.gpu_groups)

    @cached_property
    def declared_names(self) -> set[str]:
        """The resources that some node's `Gres=` has."""
        return {item.name for node in self.slurm.nodes for item in node.gres}

    @cached_property
    def cgroup(self) -> Record:
        """The settings of cgroup.conf, as far as it can be read."""
        place = Place(self.gres_path.with_name("cgroup.conf"), 1)
        try:
            return flat(self.lines_of("cgroup.conf"), place)
        except BadInput:
            return Record({}, place)

    @property
    def confines_devices(self) -> bool:
        """Whether jobs can open their own devices only."""
        return self.cgroup.is_on("ConstrainDevices") and "cgroup" in self.slurm.value("TaskPlugin")

    def has_file(self, name: str) -> bool:
        """Whether there is a file of this name beside slurm.conf."""
        return self.slurm.place.line > 0 and os.path.lexists(self.gres_path.with_name(name))

    def lines_of(self, name: str) -> list[Line]:
        """What that file says, or nothing if there is none. Raises BadInput."""
        if not self.has_file(name):
            return []
        cluster_name = self.slurm.value("ClusterName").lower()
        return conffile.read(self.gres_path.with_name(name), cluster_name=cluster_name)


def _own_gres_files(folder: Path, nodes: set[str]) -> Iterator[tuple[str, Path]]:
    """The files such as gres/NODE.conf, gres.conf.NODE and NODE/gres.conf, with their nodes."""
    for pattern in ("*gres*", "*gres*/*", "*/*gres*", "*/*/gres.conf"):
        for path in sorted(folder.glob(pattern)):
            names = (_AROUND_A_NAME.sub("", part) for part in path.relative_to(folder).parts)
            if (node := next(filter(nodes.__contains__, names), None)) and path.is_file():
                yield node, path
