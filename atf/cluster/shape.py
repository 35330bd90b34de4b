"""The shape of a sandbox: its nodes, their GPUs and its settings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from atf.errors import BadInput
from atf.slurm.gres import SHARED, parse_gres, total

MAX_NODES = 256
MAX_GPUS = 64
SLURMDBD = "accounting_storage/slurmdbd"
_ADDRESS_KEYS = ("nodename", "nodehostname", "nodeaddr", "bcastaddr", "port")


@dataclass(frozen=True)
class NodeShape:
    """`count` nodes that are alike.

    `gres_conf` holds their lines of gres.conf. In it, `{dev}` is a folder in which every file
    named is a stand-in device: `Name=gpu File={dev}/gpu[0-1]`. Left out, the lines follow from
    `gres`. A node has one socket of `cpus` cores unless `sockets` or `threads` divide them.
    """

    count: int = 2
    gres: str = "gpu:2,mps:200"
    cpus: int = 6
    sockets: int = 1
    threads: int = 1
    memory: int = 8192
    features: str = ""
    gres_conf: Sequence[str] | None = None
    prefix: str = "n"
    """Nodes are named by this and their number in the cluster."""
    settings: Mapping[str, str] = field(default_factory=dict, hash=False)
    """More keys for their lines of slurm.conf, such as `Weight`."""

    def __post_init__(self) -> None:
        for name in ("count", "cpus", "sockets", "threads", "memory"):
            if getattr(self, name) < 1:
                raise BadInput(f"a node's {name} must be 1 or more, not {getattr(self, name)}")
        if self.cpus % (self.sockets * self.threads):
            raise BadInput(
                f"{self.cpus} CPUs do not divide into {self.sockets} sockets "
                f"and {self.threads} threads per core"
            )
        if not re.fullmatch(r"[A-Za-z][\w.-]*", self.prefix):
            raise BadInput(f"{self.prefix!r} cannot begin a node's name")
        if re.search(r"[\s#]", self.gres + self.features):
            raise BadInput(f"GRES and features hold no spaces or #: {self.gres} {self.features}")
        for key, value in self.settings.items():
            if key.lower() in _ADDRESS_KEYS or not re.fullmatch(r"\w+=[^\s#]+", f"{key}={value}"):
                raise BadInput(f"{key}={value} cannot go on the line of a sandbox's node")
        gres = parse_gres(self.gres)
        if total(gres, "gpu") > MAX_GPUS:
            raise BadInput(f"{self.gres}: a sandbox's node has at most {MAX_GPUS} GPUs")
        shared = [kind for kind in SHARED if total(gres, kind)]
        if self.gres_conf is None and shared and not total(gres, "gpu"):
            raise BadInput(f"{self.gres}: {shared[0]} shares need GPUs, as in gpu:2,{self.gres}")
        if self.gres_conf is None and len(shared) > 1:
            raise BadInput(f"{self.gres}: Slurm shares a node's GPUs by mps or by shard, not both")

    def gres_lines(self) -> list[str]:
        return usual_gres_lines(self.gres) if self.gres_conf is None else list(self.gres_conf)


def usual_gres_lines(text: str) -> list[str]:
    gres, lines, first = parse_gres(text), [], 0
    for item in gres:
        if item.name == "gpu" and item.count:
            type_ = f" Type={item.type}" if item.type else ""
            last = first + item.count - 1
            lines.append(f"Name=gpu{type_} File={{dev}}/gpu[{first}-{last}]")
            first = last + 1
    return lines + [f"Name={k} Count={total(gres, k)}" for k in SHARED if total(gres, k)]


@dataclass(frozen=True)
class Shape:
    """A whole sandbox. The default is two nodes of 6 CPUs with `gpu:2,mps:200`.

    `settings` go into slurm.conf. `scripts` maps `Prolog`, `Epilog`, `TaskProlog` and the like to
    the text of a script. `environment` is given to every command, and so to every job. `files`
    maps names to the text of more files beside slurm.conf, with `{dev}` as in `NodeShape`. The text
    for gres.conf follows the nodes' own lines.

    With `AccountingStorageType=accounting_storage/slurmdbd` the sandbox has a database of its own.
    `accounts` are command lines for sacctmgr that fill it, in which `{user}` is the current user.
    """

    nodes: Sequence[NodeShape] = (NodeShape(),)
    settings: Mapping[str, str] = field(default_factory=dict)
    scripts: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    partitions: Sequence[str] = ("PartitionName=main Nodes=ALL Default=YES",)
    files: Mapping[str, str] = field(default_factory=dict)
    accounts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 1 <= (count := sum(nodes.count for nodes in self.nodes)) <= MAX_NODES:
            raise BadInput(f"a sandbox has 1 to {MAX_NODES} nodes, not {count}")
        for name in self.files:
            if not re.fullmatch(r"\w[\w.-]*", name):
                raise BadInput(f"{name!r} is not the plain name of a file beside slurm.conf")
        if self.accounts and not self.has_database:
            raise BadInput(f"accounts need the setting AccountingStorageType={SLURMDBD}")

    @property
    def has_database(self) -> bool:
        return any(
            key.lower() == "accountingstoragetype" and not value.lower().endswith("none") and value
            for key, value in self.settings.items()
        )

    def named_nodes(self) -> dict[str, NodeShape]:
        each = [nodes for nodes in self.nodes for _ in range(nodes.count)]
        return {f"{node.prefix}{number}": node for number, node in enumerate(each, 1)}
