"""The clusters that are searched, described so that each knows its simpler neighbours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from atf.cluster.shape import NodeShape, Shape
from atf.conf.topology import Fabric
from atf.explore.commands import URGENT
from atf.slurm.gres import SHARED, parse_gres, total

_TIERS = (
    "PartitionName=main Nodes=ALL Default=YES DefaultTime=20 PriorityTier=1",
    f"PartitionName={URGENT} Nodes=ALL DefaultTime=20 PriorityTier=2 PreemptMode=OFF",
)
_LOGGING = {"DebugFlags": "Gres,SelectType", "SlurmctldDebug": "debug3", "SlurmdDebug": "debug3"}


class Layout(Protocol):
    @property
    def against(self) -> Path | None:
        """The programs of a second release, to compare with."""

    def shape(self) -> Shape: ...

    def simpler(self) -> Iterator[Layout]:
        """Layouts that each lack one thing that this one has."""


@dataclass(frozen=True)
class Given:
    """A shape that is taken as it is, such as the twin of a site."""

    given: Shape
    against: Path | None = None

    def shape(self) -> Shape:
        return self.given

    def simpler(self) -> Iterator[Layout]:
        return iter(())

    def __str__(self) -> str:
        return " and ".join(f"{nodes.count} x {nodes.gres}" for nodes in self.given.nodes)


@dataclass(frozen=True)
class Generated:
    """Nodes that are alike."""

    gres: str
    nodes: int = 1
    split: tuple[int, ...] = ()
    """The shares of each GPU. Left empty, Slurm spreads the node's count."""
    sockets: tuple[int, ...] = ()
    """Which of two sockets each GPU's `Cores=` names. Left empty, there is no `Cores=`."""
    flag: str = ""
    """`Flags=` of the shares."""
    select: tuple[str, ...] = ("CR_CPU",)
    """`SelectTypeParameters`."""
    preempt: str = ""
    """`PreemptMode`. With it come a partition that preempts, and time limits for backfill."""
    cores: int = 16
    """Of each socket."""
    threads: int = 1
    weights: tuple[int, ...] = ()
    """Each node's `Weight`."""
    fabric: Fabric = field(default_factory=Fabric)
    scheduler: str = ""
    """One of `SchedulerParameters`."""
    links: bool = False
    """Whether `Links=` joins each GPU best to the one after the next."""
    logs: bool = False
    """Whether the daemons log all that they decide about GRES."""
    oversubscribes: bool = False
    """Whether two jobs may have the same CPUs."""
    keeps_gres: bool = False
    """Whether the user chose `gres`, so that it is not for shrinking."""
    against: Path | None = None

    @property
    def types(self) -> list[str | None]:
        gpus = (item for item in parse_gres(self.gres) if item.name == "gpu")
        return [item.type for item in gpus for _ in range(item.count)]

    @property
    def kind(self) -> str | None:
        return next((kind for kind in SHARED if total(parse_gres(self.gres), kind)), None)

    def shape(self) -> Shape:
        node = NodeShape(
            count=self.nodes,
            gres=self.gres,
            cpus=2 * self.cores * self.threads,
            sockets=2,
            threads=self.threads,
            gres_conf=(*self._gpu_lines(), *self._share_lines()),
        )
        weighed = (replace(node, count=1, settings={"Weight": str(n)}) for n in self.weights)
        settings = {"SelectTypeParameters": ",".join(self.select), **self.fabric.settings}
        settings |= {"SchedulerParameters": self.scheduler} if self.scheduler else {}
        settings |= _LOGGING if self.logs else {}
        shape = Shape(tuple(weighed) or (node,), settings, files=self.fabric.files)
        if self.oversubscribes:
            return replace(shape, partitions=[f"{shape.partitions[0]} OverSubscribe=FORCE:2"])
        if not self.preempt:
            return shape
        settings |= {"PreemptType": "preempt/partition_prio", "PreemptMode": self.preempt}
        return replace(shape, settings=settings, partitions=_TIERS)

    def simpler(self) -> Iterator[Layout]:
        flat = replace(self, weights=(), fabric=Fabric())
        plain = replace(flat, nodes=1, sockets=(), flag="", select=("CR_CPU",), threads=1)
        candidates = [
            plain,
            replace(flat, nodes=1),
            replace(flat, nodes=max(1, self.nodes - 1)),
            replace(self, weights=()),
            replace(self, fabric=Fabric()),
            replace(self, threads=1),
            replace(self, scheduler="", oversubscribes=False),
            replace(self, links=False, logs=False),
            replace(self, sockets=()),
            replace(self, flag=""),
            replace(self, preempt=""),
            replace(self, select=self.select[:1]),
            replace(self, select=("CR_CPU", *self.select[1:])),
            *(() if self.keeps_gres else self._with_less_gres()),
        ]
        return (layout for layout in dict.fromkeys(candidates) if layout != self)

    def __str__(self) -> str:
        details = [
            f"{self.nodes} x {self.gres}",
            self.split and f"shares {_joined(self.split)}",
            self.sockets and f"GPUs on sockets {_joined(self.sockets)}",
            self.cores != Generated.cores and f"{self.cores} cores a socket",
            self.threads > 1 and f"{self.threads} threads a core",
            self.weights and f"weights {_joined(self.weights)}",
            self.fabric.units and self.fabric,
            self.scheduler,
            self.links and "Links=",
            self.logs and f"DebugFlags={_LOGGING['DebugFlags']}",
            self.oversubscribes and "OverSubscribe=FORCE:2",
            self.flag and f"Flags={self.flag}",
            ",".join(self.select),
            self.preempt and f"PreemptMode={self.preempt}",
        ]
        return "; ".join(str(detail) for detail in details if detail)

    def _with_less_gres(self) -> Iterator[Generated]:
        types, kind = self.types, self.kind
        count = total(parse_gres(self.gres), kind or "")
        yield replace(self, gres=gres_of(types, None, 0), split=(), flag="")
        for gone in reversed(range(len(types)) if len(types) > 1 else ()):
            left = count - (self.split[gone] if self.split else count // len(types))
            if left or not kind:
                yield replace(
                    self,
                    gres=gres_of(types[:gone] + types[gone + 1 :], kind, left),
                    split=self.split[:gone] + self.split[gone + 1 :],
                    sockets=self.sockets[:gone] + self.sockets[gone + 1 :],
                )
        yield replace(self, gres=gres_of([None] * len(types), kind, count))
        if self.split:
            yield replace(self, gres=gres_of(types, kind, max(self.split) * len(types)), split=())

    def _gpu_lines(self) -> Iterator[str]:
        for index, type_ in enumerate(self.types):
            line = "Name=gpu" + (f" Type={type_}" if type_ else "") + f" File={{dev}}/gpu{index}"
            if self.sockets:
                first = self.sockets[index] * self.cores
                line += f" Cores={first}-{first + self.cores - 1}"
            if self.links:
                others = range(len(self.types))
                counts = [-1 if n == index else 2 - (n - index) % 2 for n in others]
                line += f" Links={_joined(counts)}"
            yield line

    def _share_lines(self) -> Iterator[str]:
        flags = f" Flags={self.flag}" if self.flag else ""
        for index, count in enumerate(self.split):
            if count:
                yield f"Name={self.kind} Count={count} File={{dev}}/gpu{index}{flags}"
        if self.kind and not self.split:
            yield f"Name={self.kind} Count={total(parse_gres(self.gres), self.kind)}{flags}"


def gres_of(types: Sequence[str | None], kind: str | None, shares: int) -> str:
    """A node's `Gres=`. GPUs of one type must be next to each other in `types`."""
    gpus = [f"gpu:{type_}:{n}" if type_ else f"gpu:{n}" for type_, n in Counter(types).items()]
    return ",".join(gpus + [f"{kind}:{shares}"] * bool(kind))


def _joined(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
