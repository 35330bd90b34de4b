"""What is known of a node and its GPUs, from the controller and, if it can be read, gres.conf."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from atf.errors import NotApplicable
from atf.slurm.environment import DEVICE_VARIABLES
from atf.slurm.gres import SHARED, Gres, total
from atf.slurm.records import NodeRecord
from atf.slurm.releases import NEWEST, allocates_sockets, supports
from atf.slurm.version import Version

if TYPE_CHECKING:
    from atf.conf.gresconf import GresConf, GresLine

WHOLE_NODES = (("OverSubscribe", "EXCLUSIVE"), ("Exclusive", "NODE"), ("Exclusive", "TOPO"))


@dataclass(frozen=True)
class Gpu:
    """One GPU or MIG slice. Only gres.conf tells `file`, `cores` and `links`."""

    index: int
    type: str | None
    file: str | None = None
    cores: tuple[int, ...] = ()
    links: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A node as it was when the run first looked. Its `str` is its name."""

    record: NodeRecord
    config: Mapping[str, str] = field(default_factory=dict)
    """slurm.conf as it holds for this node's partition, with keys in lower case."""
    gres_conf: GresConf | None = None
    _known_types: dict[int, str] = field(default_factory=dict, init=False)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Node {self.name} {self.record.fields.get('Gres')}>"

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def cpus(self) -> int:
        """CPUs that jobs can have."""
        return self.record.number("CPUEfctv") or self.record.number("CPUTot")

    @property
    def sockets(self) -> int:
        return self.record.number("Sockets", 1)

    @property
    def threads(self) -> int:
        """CPUs in one core."""
        cores = self.sockets * self.record.number("CoresPerSocket", 1)
        return max(1, self.record.number("CPUTot") // cores)

    @property
    def cores(self) -> int:
        return self.cpus // self.threads

    @property
    def memory(self) -> int:
        """Megabytes that jobs can have."""
        return self.record.number("RealMemory") - self.record.number("MemSpecLimit")

    def has_setting(self, parameter: str, member: str) -> bool:
        """Whether a parameter of slurm.conf is, or lists, `member`, in any letter case."""
        return member.lower() in self.config.get(parameter.lower(), "").lower().split(",")

    def meets(self, constraint: str) -> bool:
        """Whether it has these features. Slurm alone judges more than a plain `a&b` or `a|b`."""
        has = self.record.members("AvailableFeatures")
        if re.fullmatch(r"[\w.=-]+(\|[\w.=-]+)+", constraint):
            return any(name in has for name in constraint.split("|"))
        is_plain = re.fullmatch(r"[\w.=-]+([&,][\w.=-]+)*", constraint)
        return not is_plain or all(name in has for name in re.split(r"[&,]", constraint))

    @property
    def tracks_memory(self) -> bool:
        return "memory" in self.config.get("selecttypeparameters", "").lower()

    @property
    def is_given_whole(self) -> bool:
        """Whether every job gets the whole node, whatever it asks for."""
        return any(self.has_setting(*setting) for setting in WHOLE_NODES)

    @property
    def is_given_by_socket(self) -> bool:
        return allocates_sockets(self.config.get("selecttypeparameters", ""))

    @property
    def max_jobs(self) -> int:
        """How many small jobs fit side by side."""
        if self.is_given_whole:
            return 1
        return self.sockets if self.is_given_by_socket else self.cores

    @property
    def confines_devices(self) -> bool:
        """Whether jobs can open their own devices only, and see them numbered from 0."""
        by_cgroup = any(self.has_setting("TaskPlugin", name) for name in ("task/cgroup", "cgroup"))
        return by_cgroup and self.has_setting("ConstrainDevices", "yes")

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        """By index. Slurm numbers those of gres.conf type by type, in the order of `Gres=`."""
        types = [i.type for i in self.record.gres if i.name == "gpu" for _ in range(i.count)]
        if self.detection or self.gres_conf is None:
            known = self._known_types
            others = (Counter(types) - Counter(known.values())).elements()
            return tuple(Gpu(i, known.get(i) or next(others, None)) for i in range(len(types)))
        listed = [
            (line, file)
            for line in self.gres_lines("gpu") or ()
            for file in line.files or line.multiple_files[:1]
        ]
        gpus: list[Gpu] = []
        for index, type_ in enumerate(types):
            if match := next((at for at in listed if _same_type(at[0].type, type_)), None):
                listed.remove(match)
                line, file = match
                gpus.append(Gpu(index, type_, file, line.core_ids, line.link_counts))
            else:
                gpus.append(Gpu(index, type_))
        return tuple(gpus)

    def learn_types(self, types: Mapping[int, str]) -> None:
        """Takes the types by index from the record of a job whose GPUs are all of one type.

        AutoDetect numbers GPUs card by card, so MIG profiles interleave, and only GPUs in use show
        how. The record of a job of mixed types lists its indices as if they did not.
        """
        if len(set(types.values())) == 1 and not types.items() <= self._known_types.items():
            self._known_types.update(types)
            vars(self).pop("gpus", None)

    def is_type_known(self, index: int) -> bool:
        """Whether the type of a GPU in `gpus` is more than a guess."""
        is_listed = self.gres_conf is not None and not self.detection
        return is_listed or index in self._known_types or len(self.gpu_types) < 2

    @property
    def is_gpu_node(self) -> bool:
        """Whether it has GPUs, or gres.conf has a line for it that says it should."""
        return bool(self.gpus) or any(line.nodes for line in self.gres_lines("gpu") or ())

    @property
    def gpu_types(self) -> list[str]:
        return list(dict.fromkeys(gpu.type for gpu in self.gpus if gpu.type))

    @cached_property
    def other_gres(self) -> list[Gres]:
        """All but GPUs and their shares. Empty where it is unknown which are `no_consume`."""
        gres = self.record.gres
        if not self.supports("no_consume in node records"):
            from atf.conf.siteconf import declared_gres

            gres = declared_gres(self.config, self.name)
        return [item for item in gres if item.name not in ("gpu", *SHARED)]

    @property
    def sharing(self) -> str | None:
        """`mps` or `shard`, if the node shares its GPUs."""
        return next((kind for kind in SHARED if total(self.record.gres, kind)), None)

    @cached_property
    def shares(self) -> tuple[int, ...]:
        """How many MPS shares or shards each GPU has, by index."""
        kind, count = self.sharing or "", total(self.record.gres, self.sharing or "")
        by_file = {
            file: (line.count or 0) // len(line.files)
            for line in self.gres_lines(kind) or ()
            for file in line.files
        }
        configured = [by_file.get(gpu.file or "", 0) for gpu in self.gpus]
        shown = [of for item in self.record.gres_used if item.name == kind for _, of in item.shares]
        by_type = [
            share
            for gpus in self.record.gres
            if gpus.name == "gpu"
            for share in spread(self._typed_total(kind, gpus.type), gpus.count)
        ]
        for counts in (configured, shown, by_type):
            if len(counts) == len(self.gpus) and sum(counts) == count:
                return tuple(counts)
        return tuple(spread(count, len(self.gpus)))

    def shares_per_gpu(self, kind: str) -> int:
        """The `mps` or `shard` count of one GPU: of the smallest, where they differ."""
        if kind != self.sharing or not any(self.shares):
            raise NotApplicable(f"{self.name} has no {kind} shares")
        return min(filter(None, self.shares))

    @cached_property
    def device_variables(self) -> tuple[str, ...]:
        """The variables that must name a GPU job's devices, as far as that is known."""
        if self.gres_conf is None:
            return DEVICE_VARIABLES[:1]
        has_intels = self.supports("ZE_AFFINITY_MASK")
        named = self.gres_conf.device_variables(self.name) or ()
        return tuple(name for name in named if has_intels or name != "ZE_AFFINITY_MASK")

    @cached_property
    def is_of_any_vendor(self) -> bool:
        """Whether its cards decide which variable names a job's devices: AutoDetect=full."""
        return self.gres_conf is not None and self.gres_conf.device_variables(self.name) is None

    @cached_property
    def version(self) -> Version:
        """Its cluster's."""
        return Version.parse(self.config.get("slurm_version", str(NEWEST)))

    def supports(self, feature: str) -> bool:
        """Whether its cluster's release has a feature of `atf.slurm.releases`."""
        return supports(self.version, feature)

    def gres_lines(self, name: str) -> Sequence[GresLine] | None:
        """This node's lines for one GRES; None if gres.conf cannot be read from here."""
        if self.gres_conf is None:
            return None
        return [line for line in self.gres_conf.for_node(self.name) if line.name == name]

    def gres_flags(self, name: str) -> frozenset[str] | None:
        """The `Flags=` of one GRES, in lower case; None if gres.conf cannot be read from here."""
        lines = self.gres_lines(name)
        return None if lines is None else frozenset(f for line in lines for f in line.flags)

    @property
    def detection(self) -> str | None:
        """Its `AutoDetect=`, in lower case."""
        setting = self.gres_conf.autodetect_for(self.name) if self.gres_conf else None
        return setting.method if setting else None

    def _typed_total(self, kind: str, type_: str | None) -> int:
        return total((item for item in self.record.gres if item.type == type_), kind)


def _same_type(listed: str | None, configured: str | None) -> bool:
    return configured is None or (listed or "").lower() == configured.lower()


def spread(count: int, over: int) -> list[int]:
    """An even split with the remainder on the last GPUs: 100 over 3 is 33, 33, 34."""
    return [count // over + (index >= over - count % over) for index in range(over)]
