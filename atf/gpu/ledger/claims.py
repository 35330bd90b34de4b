"""Claims, as people write them and as they are stored."""

from __future__ import annotations

import re
import socket
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, TypeVar

from atf.errors import BadInput

LARGEST_PID = 2**22

_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,252}")
_T = TypeVar("_T")


def this_host() -> str:
    return socket.gethostname().lower()


def host_name(text: str) -> str:
    """Checked strictly, because a name from somebody else's file is handed to ssh."""
    name = text.strip().lower().removesuffix(".")
    if not _HOST.fullmatch(name):
        raise BadInput(f"{text!r} is not a host name")
    return this_host() if name == "localhost" else name


def same_host(one: str, other: str) -> bool:
    """`node1` is `node1.example.org`, but that is not `node1.example.com`."""
    short, long = sorted((one, other), key=len)
    return short == long or (short == long.partition(".")[0] and not short.isdigit())


class Gpu(NamedTuple):
    host: str
    number: int

    def __str__(self) -> str:
        return f"{self.host}:{self.number}"

    def is_same(self, other: Gpu) -> bool:
        return self.number == other.number and same_host(self.host, other.host)


def parse_gpus(text: str) -> list[Gpu]:
    """`host:1:2,other` is GPUs 1 and 2 of `host` and GPU 0 of `other`."""
    gpus = []
    for entry in re.findall(r"[^,\s]+", re.sub(r"\s*:\s*", ":", text)):
        host, *numbers = entry.split(":")
        if not host or host.isdigit() or not all(re.fullmatch("[0-9]{1,4}", n) for n in numbers):
            raise BadInput(f"{entry!r} is not a claim: write HOST or HOST:GPU, as host:1:2,other")
        gpus += [Gpu(host_name(host), int(number)) for number in numbers or [0]]
    if not gpus:
        raise BadInput("no GPU is named: write HOST or HOST:GPU, as host:1:2,other")
    return list(dict.fromkeys(gpus))


@dataclass(frozen=True)
class Birth:
    """What tells a process from a later one with the same id. No clock comes into it."""

    boot: str
    namespace: str
    ticks: int


@dataclass(frozen=True)
class Claim:
    """`birth` is None if the controller could not be asked when the claim was made."""

    gpu: Gpu
    user: str
    controller: str
    pid: int
    since: float
    birth: Birth | None

    @property
    def holder(self) -> str:
        return f"{self.user} (process {self.pid} on {self.controller})"

    def belongs_to(self, controller: str, pid: int) -> bool:
        return self.pid == pid and same_host(self.controller, controller)

    def to_json(self) -> dict[str, Any]:
        return {
            "host": self.gpu.host,
            "gpu": self.gpu.number,
            "user": self.user,
            "controller": self.controller,
            "pid": self.pid,
            "since": self.since,
            "birth": asdict(self.birth) if self.birth else None,
        }

    @classmethod
    def from_json(cls, record: object) -> Claim:
        number, pid = take(record, "gpu", int), take(record, "pid", int)
        if number < 0 or not 0 < pid <= LARGEST_PID:
            raise BadInput(f"GPU {number} or process {pid} is out of range")
        birth = record.get("birth") if isinstance(record, dict) else None
        return cls(
            Gpu(host_name(take(record, "host", str)), number),
            take(record, "user", str),
            host_name(take(record, "controller", str)),
            pid,
            take_time(record, "since"),
            None
            if birth is None
            else Birth(
                take(birth, "boot", str), take(birth, "namespace", str), take(birth, "ticks", int)
            ),
        )


def take(record: object, key: str, kind: type[_T]) -> _T:
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, kind) or isinstance(value, bool):
        raise BadInput(f"{key!r} is missing or not of type {kind.__name__}")
    return value


def take_time(record: object, key: str) -> float:
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, (int, float)) or not 0 <= value < 1e12:
        raise BadInput(f"{key!r} is missing or not a time in seconds since 1970")
    return value
