"""Requests in which options meet: every pair of them, on sites that vary what Slurm weighs."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from allpairspy import AllPairs

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.cluster.shape import NodeShape, Shape
from atf.explore.operations import Operation, Verb, job_name
from atf.explore.shipped import SHIPPED
from atf.rules import fits
from atf.slurm.releases import OLDEST, supports
from atf.slurm.version import Version

Factor = Sequence[str]
"""Ways to settle one matter, each as long options without dashes. An empty one leaves it open."""

GPUS = (
    "gres=gpu:1", "gpus-per-node=2", "gpus=2", "gpus=3", "gpus-per-task=1", "gpus-per-task=2",
    "gpus=4 gpus-per-task=1", "gpus=4 ntasks-per-gpu=1", "gpus=4 ntasks-per-gpu=2",
    "gres=gpu:2 ntasks-per-gpu=2", "ntasks-per-gpu=2", "tres-per-task=gres/gpu:1",
)  # fmt: skip
PER_SOCKET = ("gpus-per-socket=1 sockets-per-node=2",)
TYPED = (
    "gres=gpu:b:1", "gres=gpu:a:1,gpu:b:2", "gpus=a:2", "gpus=a:2,b:1", "gpus-per-node=a:1,b:1",
    "gpus-per-task=b:1", "gpus-per-task=a:1,b:1", "gpus=b:2 ntasks-per-gpu=2", "gpus=3",
)  # fmt: skip
SHARES = (
    "gres=shard:1",
    "gres=shard:4",
    "tres-per-task=gres/shard:1",
    "tres-per-task=gres/shard:2",
)
SIZE = ("", "ntasks=1", "ntasks=4", "nodes=2", "nodes=1 ntasks=2")
MORE_SIZES = (*SIZE, "nodes=2 ntasks=2", "nodes=2 ntasks-per-node=2")
CPUS = ("", "cpus-per-task=2", "cpus-per-task=4", "cpus-per-gpu=1", "cpus-per-gpu=3")
MEMORY = ("", "mem=3000", "mem-per-cpu=500", "mem-per-cpu=2000", "mem-per-gpu=1500")
SOCKETS = (
    "", "gres-flags=enforce-binding", "gres-flags=enforce-binding sockets-per-node=2",
    "gres-flags=disable-binding",
)  # fmt: skip
THREADS = ("", "threads-per-core=1", "hint=nomultithread")
SPREAD = ("", "exclusive", "distribution=block:block")
BINDING = ("", "gpu-bind=none", "gpu-bind=per_task:1", "gpu-bind=single:1", "gpu-bind=single:2")
LAUNCH = ("", ">")
"""After `>` come the options of a step, which `srun` launches inside `salloc`."""

STEPS = (
    "gres=gpu:1 nodes=1 ntasks=1", "gres=gpu:2 nodes=2 ntasks=4", "gpus=1 nodes=1 ntasks=1",
    "gpus=2 nodes=2 ntasks=2", "gpus=3 nodes=2 ntasks=2", "gpus=2 nodes=1 ntasks=1",
    "gpus-per-node=1 nodes=2 ntasks=2", "gpus-per-task=1 nodes=2 ntasks=4",
    "gpus-per-task=2 nodes=1 ntasks=1", "gpus=4 ntasks-per-gpu=2", "gres=none ntasks=2",
)  # fmt: skip
IN_JOB = ("gres=gpu:2 nodes=2 mincpus=8 >",)
STEP_CPUS = ("", "cpus-per-task=2", "cpus-per-gpu=2")
STEP_SHARING = ("", "exact", "overlap")


class Site(NamedTuple):
    shape: Shape
    factors: Sequence[Factor]
    needs: tuple[str, ...] = ()

    def suits(self, version: Version) -> bool:
        return all(supports(version, feature) for feature in self.needs)


def _nodes(gres: str, *lines: str, count: int = 2, threads: int = 1, **more: str) -> NodeShape:
    return NodeShape(count, gres, 8 * threads, 2, threads, gres_conf=lines or None, settings=more)


def _site(select: str, *nodes: NodeShape, **settings: str) -> Shape:
    return Shape(nodes, {"SelectTypeParameters": select, **settings})


def _bound(first: str, second: str, type_: str = "") -> tuple[str, str]:
    line = f"Name=gpu {type_} File={{dev}}/gpu"
    return f"{line}{first} Cores=0-3", f"{line}{second} Cores=4-7"


_PLAIN, _BOUND = _nodes("gpu:2"), _bound("[0-1]", "[2-3]")
_TWO_TYPES = _nodes("gpu:a:2,gpu:b:2", *_bound("0", "1", "Type=a"), *_bound("2", "3", "Type=b"))
_SHARDS = _nodes("gpu:2,shard:8", *_bound("0", "1"), "Name=shard Count=8")
_UNLIKE = _nodes("gpu:1", count=1, Weight="1"), _nodes("gpu:4", count=1, Weight="2")
_LIMITS = {"MaxMemPerCPU": "1000", "DefMemPerCPU": "500", "EnforcePartLimits": "ALL"}

SITES: Mapping[str, Site] = {
    "plain": Site(_site("CR_Core", _PLAIN), (GPUS, MORE_SIZES, CPUS, BINDING, LAUNCH)),
    "bound": Site(
        _site("CR_Core", _nodes("gpu:4", *_BOUND)), (GPUS + PER_SOCKET, MORE_SIZES, CPUS, SOCKETS)
    ),
    "types": Site(_site("CR_Core", _TWO_TYPES), (TYPED, SIZE, CPUS, SOCKETS[:2], LAUNCH)),
    "threads": Site(
        _site("CR_Core", _nodes("gpu:4", *_BOUND, threads=2)),
        (GPUS, SIZE, CPUS, THREADS, SOCKETS[:2]),
    ),
    "sockets": Site(_site("CR_Socket", _PLAIN), (GPUS, SIZE, CPUS, SPREAD)),
    "limits": Site(_site("CR_Core_Memory", _PLAIN, **_LIMITS), (GPUS, SIZE, CPUS, MEMORY)),
    "defaults": Site(
        _site("CR_CPU_Memory", _nodes("gpu:2", threads=2), DefCpuPerGPU="2", DefMemPerGPU="1000"),
        (GPUS, SIZE, CPUS, MEMORY),
    ),
    "unlike": Site(_site("CR_Core", *_UNLIKE), (GPUS, SIZE, CPUS)),
    "shards": Site(
        _site("CR_Core", _SHARDS), (SHARES, MORE_SIZES, CPUS[:3], SOCKETS[:2], LAUNCH), ("shards",)
    ),
    "one-gpu": Site(
        _site("CR_Core", _nodes("gpu:1,shard:4")),
        (SHARES, SIZE[:2], SPREAD[:2], LAUNCH),
        ("shards",),
    ),
    "steps": Site(_site("CR_Core", _PLAIN), (IN_JOB, STEPS, STEP_CPUS, STEP_SHARING)),
    "bound-steps": Site(
        _site("CR_Core", _nodes("gpu:2", *_bound("0", "1"))),
        (IN_JOB, STEPS, STEP_CPUS, STEP_SHARING),
    ),
}


ANYWHERE = (GPUS, SIZE, CPUS)
"""What can be asked of any site with GPUs."""


def fixed_set(name: str, version: Version) -> list[Operation]:
    """The suite's requests for one of SITES."""
    site = SITES[name]
    also = (operation(text) for text in SHIPPED.get(name, ()) if _has(version, text))
    return [*pairs(site.factors, version, seed=list(SITES).index(name)), *also]


def for_nodes(nodes: Sequence[Node], seed: int) -> list[Operation]:
    """Requests for the types and shares that these nodes have, which every release can read."""
    types = dict.fromkeys(type_ for node in nodes for type_ in node.gpu_types)
    kinds = dict.fromkeys(node.sharing for node in nodes if node.sharing)
    own = [f"{option}{type_}:1" for type_ in types for option in ("gres=gpu:", "gpus-per-task=")]
    own += [f"gres={kind}:1" for kind in kinds]
    memory = MEMORY[::2] if any(node.tracks_memory for node in nodes) else MEMORY[:1]
    return list(pairs(((*GPUS, *own), SIZE, CPUS, memory), OLDEST, seed))


def pairs(factors: Sequence[Factor], version: Version, seed: int) -> Iterator[Operation]:
    """Requests in which each value of a factor meets each of every other, where it legally can."""
    chance = random.Random(seed)
    # Given a filter, AllPairs stops long before it has all pairs. So rows are mended afterwards.
    rows = AllPairs([chance.sample(values, len(values)) for values in factors])
    mended = (next(filter(_is_legal, _variants(row, factors[1], chance)), "") for row in rows)
    texts = dict.fromkeys(filter(None, mended))
    numbered = enumerate(texts)
    return (operation(text, job_name(n)) for n, text in numbered if _has(version, text))


def _variants(row: Sequence[str], sizes: Factor, chance: random.Random) -> Iterator[str]:
    """The row, and then the same in other sizes: most that are illegal lack a count of tasks."""
    first, own, *rest = row
    return (" ".join([first, size, *rest]) for size in (own, *chance.sample(sizes, len(sizes))))


def operation(text: str, name: str = "A") -> Operation:
    job, within, step = text.partition(">")
    return Operation(Verb.RUN, name, Request.parse(job), Request.parse(step) if within else None)


def _has(version: Version, text: str) -> bool:
    # 23.02 has the option, but spells its values in another way.
    return "tres-per-task" not in text or supports(version, "--tres-bind")


def _is_legal(text: str) -> bool:
    asked = operation(text)
    return fits.is_legal(asked.step if asked.step and asked.step.options else asked.request)
