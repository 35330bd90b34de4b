"""Claims, as people write them and as they are stored."""

from __future__ import annotations

import re
import socket
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec

from atf.errors import BadInput

LARGEST_PID = 2**22
Time = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
"""Seconds since 1970."""

_HOST = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,252}")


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
        stored = Stored(*self.gpu, self.user, self.controller, self.pid, self.since, self.birth)
        record: dict[str, Any] = msgspec.to_builtins(stored)
        return record


class Stored(msgspec.Struct):
    """A claim in a file."""

    host: str
    gpu: Annotated[int, msgspec.Meta(ge=0)]
    user: str
    controller: str
    pid: Annotated[int, msgspec.Meta(gt=0, le=LARGEST_PID)]
    since: Time
    birth: Birth | None = None

    def claim(self) -> Claim:
        gpu = Gpu(host_name(self.host), self.gpu)
        return Claim(gpu, self.user, host_name(self.controller), self.pid, self.since, self.birth)
