"""What `scontrol show` prints, as typed records."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from atf.slurm import hostlist
from atf.slurm.gres import Allocation, Gres, parse_gres

FINAL_STATES = frozenset({
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REVOKED", "TIMEOUT",
})  # fmt: skip

_UNUSABLE = frozenset({
    "DOWN", "DRAIN", "ERROR", "FAIL", "FUTURE", "INVAL", "INVALID_REG", "NOT_RESPONDING", "UNKNOWN",
})  # fmt: skip
_NULL = frozenset({"", "(null)", "N/A", "None"})
_KEY = re.compile(r"(?:^|\s+)([A-Za-z][\w:/]*)=")
# People write these, so they may hold anything that looks like a key. Each ends its line.
_FREE_TEXT = frozenset({
    "AdminComment", "Command", "Comment", "Extra", "JobName", "OS", "StdErr", "StdIn", "StdOut",
    "SubmitLine", "SystemComment", "WorkDir",
})  # fmt: skip
_NODE_LINE = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(\S*)", re.MULTILINE)


def parse_fields(text: str) -> dict[str, str]:
    """The `Key=value` pairs of one record. Of a key that repeats, the first value counts."""
    fields: dict[str, str] = {}
    for line in map(str.strip, text.splitlines()):
        keys = list(_KEY.finditer(line))
        for key, following in zip(keys, [*keys[1:], None], strict=False):
            free = key[1] in _FREE_TEXT or line.startswith("Reason=")
            value = line[key.end() : None if free or not following else following.start()]
            fields.setdefault(key[1], value.strip())
            if free:
                break
    return fields


def split_records(text: str, first_key: str) -> Iterator[str]:
    """The text of each record, from one line that begins with `first_key` to the next."""
    pieces = re.split(rf"^(?={first_key}=)", text, flags=re.MULTILINE)
    return (piece.rstrip() for piece in pieces if piece.startswith(f"{first_key}="))


def parse_config(text: str) -> dict[str, str]:
    """`scontrol show config`, with keys in lower case. Unset parameters are left out."""
    pairs = re.findall(r"^(\w[\w\[\]]*) *= (.*)$", text, flags=re.MULTILINE)
    return {key.lower(): value.strip() for key, value in pairs if value.strip() != "(null)"}


def _names(text: str) -> list[str]:
    return [] if text in _NULL else hostlist.expand(text)


@dataclass(frozen=True)
class JobRecord:
    """`scontrol -d show job`."""

    text: str
    fields: Mapping[str, str]

    @classmethod
    def parse_all(cls, text: str) -> list[JobRecord]:
        return [cls(record, parse_fields(record)) for record in split_records(text, "JobId")]

    @property
    def id(self) -> str:
        """The job's own number, also for an element of an array or a heterogeneous job."""
        return self.fields["JobId"]

    @property
    def state(self) -> str:
        return self.fields["JobState"]

    @property
    def reason(self) -> str:
        return self.fields["Reason"]

    @property
    def nodes(self) -> list[str]:
        return _names(self.fields.get("NodeList", ""))

    @property
    def requested_nodes(self) -> list[str]:
        return _names(self.fields.get("ReqNodeList", ""))

    @property
    def allocations(self) -> dict[str, Allocation]:
        """By node, in the job's order of nodes."""
        return {
            node: Allocation.parse(gres, cpus, int(memory))
            for nodes, cpus, memory, gres in _NODE_LINE.findall(self.text)
            for node in hostlist.expand(nodes)
        }


@dataclass(frozen=True)
class StepRecord:
    """`scontrol show step`. A step that waits has neither a number nor a name yet."""

    fields: Mapping[str, str]

    @classmethod
    def parse_all(cls, text: str) -> list[StepRecord]:
        return [cls(parse_fields(record)) for record in split_records(text, "StepId")]

    @property
    def name(self) -> str:
        return self.fields.get("Name", "")

    @property
    def is_pending(self) -> bool:
        return self.fields.get("State") == "PENDING"


@dataclass(frozen=True)
class NodeRecord:
    """`scontrol -d show node`."""

    fields: Mapping[str, str]

    @classmethod
    def parse_all(cls, text: str) -> list[NodeRecord]:
        return [cls(parse_fields(record)) for record in split_records(text, "NodeName")]

    @property
    def name(self) -> str:
        return self.fields["NodeName"]

    @property
    def states(self) -> frozenset[str]:
        """The base state and its flags, as in {"IDLE", "DRAIN"}."""
        text = self.fields["State"].replace("*", "+NOT_RESPONDING")
        return frozenset(text.split("+"))

    @property
    def has_registered(self) -> bool:
        """Whether its slurmd has reported to this controller, even if only to be rejected."""
        return self.fields["SlurmdStartTime"] != "None"

    @property
    def trouble(self) -> str | None:
        """Why the node takes no jobs, in Slurm's words; None if it does."""
        if not self.states & _UNUSABLE:
            return None
        reason = self.fields.get("Reason")
        return f"{self.name} is {self.fields['State']}" + (f" ({reason})" if reason else "")

    @property
    def gres(self) -> list[Gres]:
        return parse_gres(self.fields.get("Gres", ""))

    @property
    def gres_used(self) -> list[Gres]:
        return parse_gres(self.fields.get("GresUsed", ""))

    @property
    def gres_in_use(self) -> bool:
        return any(item.count or item.indices for item in self.gres_used)

    def number(self, key: str, default: int = 0) -> int:
        value = self.fields.get(key, "")
        return int(value) if value.isdecimal() else default

    def members(self, key: str) -> list[str]:
        """A field that is a comma list, such as `Partitions`."""
        value = self.fields.get(key, "")
        return [] if value in _NULL else value.split(",")
