"""GRES strings, as they stand in requests, node records and job records of every version."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from atf.errors import BadInput

SHARED = ("mps", "shard")

_ITEM = re.compile(r"(?:[^,()]|\([^()]*\))+")
_COUNT = re.compile(r"([0-9]{1,20})([KMGTP]?)", re.IGNORECASE)
_SHARES = re.compile(r"(?:\d+|-)/\d+(?:,(?:\d+|-)/\d+)*")


@dataclass(frozen=True)
class Gres:
    """One item of a GRES string, such as `gpu:a100:2(IDX:0-1)` or `mps:50(50/100,0/100)`."""

    name: str
    type: str | None = None
    count: int = 1
    indices: tuple[int, ...] = ()
    shares: tuple[tuple[int, int], ...] = ()
    """Shares in use and in all, per device."""
    sockets: tuple[int, ...] = ()
    no_consume: bool = False

    def __str__(self) -> str:
        """As slurm.conf has it."""
        words = (self.name, self.type, "no_consume" * self.no_consume, str(self.count))
        return ":".join(filter(None, words))


def parse_gres(text: str) -> list[Gres]:
    """The items of a GRES string. Raises BadInput for what is none."""
    if text.strip().lower() in ("", "(null)", "n/a", "none"):
        return []
    items = _ITEM.findall(text)
    if ",".join(items) != text:
        raise BadInput(f"cannot read the GRES {text!r}: write it as gpu:2 or gpu:a100:2,mps:200")
    return [_item(item.strip()) for item in items]


def parse_declared(text: str) -> tuple[list[Gres], list[str]]:
    """The items of a `Gres=` in slurm.conf, and the text of those that Slurm cannot read."""
    items, unreadable = [], []
    for word in _ITEM.findall(text):
        try:
            item = _item(word)
        except BadInput:
            item = None
        # Here a last part that begins with a digit must be a count, even in `gpu:1g.10gb`.
        if item is None or (word == f"{item.name}:{item.type}" and str(item.type)[0].isdigit()):
            unreadable.append(word)
        else:
            items.append(item)
    return items, unreadable


def parse_ranges(text: str) -> list[int]:
    """`1,3-5` as [1, 3, 4, 5]."""
    numbers: list[int] = []
    for part in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise BadInput(f"cannot read {text!r} as numbers and ranges such as 1,3-5")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def total(items: Iterable[Gres], name: str) -> int:
    """How many of the GRES `name` the items add up to, of whichever type."""
    return sum(item.count for item in items if item.name == name)


def percentage(shares: int, of: int) -> int:
    """The MPS thread percentage that Slurm promises for `shares` on a GPU that has `of`."""
    return max(1, shares * 100 // of)


@dataclass(frozen=True)
class Allocation:
    """What the controller gave a job on one node."""

    gpus: tuple[int, ...] = ()
    """Indices of the GPUs held whole."""
    kind: str | None = None
    """`mps` or `shard`, if the job holds shares."""
    shares: Mapping[int, int] = field(default_factory=dict)
    """Shares held, by the index of their GPU."""
    gpu_types: Mapping[int, str] = field(default_factory=dict)
    other: Mapping[str, int] = field(default_factory=dict)
    """Counts of all other GRES."""
    cpus: tuple[int, ...] = ()
    memory: int = 0
    """Megabytes."""

    @property
    def devices(self) -> tuple[int, ...]:
        """Indices of the GPUs held, whole or shared."""
        return tuple(sorted({*self.gpus, *self.shares}))

    @classmethod
    def parse(cls, gres: str, cpus: str = "", memory: int = 0) -> Allocation:
        """Reads the `GRES=` and `CPU_IDs=` of one node in `scontrol -d show job`."""
        gpus: list[int] = []
        kind, shares, types, other = None, {}, {}, {}
        for item in parse_gres(gres):
            if item.name == "gpu":
                gpus += item.indices
                types.update({index: item.type for index in item.indices if item.type})
            elif item.name in SHARED:
                # Before 23.11 shares lie on one GPU, and only its index is shown.
                held = {index: used for index, (used, _) in enumerate(item.shares) if used}
                shares.update(held or dict.fromkeys(item.indices, item.count))
                kind = item.name if shares else None
            elif item.count:
                other[item.name] = item.count
        return cls(tuple(sorted(gpus)), kind, shares, types, other, (*parse_ranges(cpus),), memory)


@functools.lru_cache(maxsize=1024)  # the rules read the same few again and again
def _item(text: str) -> Gres:
    head, _, detail = re.sub(r"^gres[:/]|:\(null\)", "", text).partition("(")
    detail = detail.removesuffix(")")
    name, *parts = re.split(r"[:=]", head)
    no_consume = "no_consume" in parts
    parts = [part for part in parts if part != "no_consume"]
    count = parse_count(parts[-1]) if parts else None
    types = parts if count is None else parts[:-1]
    if not all(re.fullmatch(r"\w[\w.+-]*", word) for word in (name, *types)) or len(types) > 1:
        raise BadInput(f"cannot read the GRES {text!r}: write it as name[:type][:count]")
    label, _, value = detail.partition(":")
    if label == "CNT":
        count = parse_count(value)
    return Gres(
        name,
        type=types[0] if types else None,
        count=1 if count is None else count,
        indices=tuple(parse_ranges(value)) if label == "IDX" and value != "N/A" else (),
        shares=_shares(detail) if _SHARES.fullmatch(detail) else (),
        sockets=tuple(parse_ranges(value)) if label == "S" else (),
        no_consume=no_consume,
    )


def parse_count(text: str) -> int | None:
    """A count such as `200` or `10G`, or None if `text` is not one."""
    match = _COUNT.fullmatch(text)
    return int(match[1]) << 10 * " KMGTP".index(match[2].upper() or " ") if match else None


def _shares(detail: str) -> tuple[tuple[int, int], ...]:
    # A dash stands for a GPU that is held whole.
    pairs = (pair.replace("-", "0").split("/") for pair in detail.split(","))
    return tuple((int(used), int(capacity)) for used, capacity in pairs)
