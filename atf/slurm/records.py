"""What `scontrol show` prints, as typed records."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from atf.errors import CouldNotCheck
from atf.slurm import hostlist
from atf.slurm.gres import Allocation, Gres, parse_gres

FINAL_STATES = frozenset({
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REVOKED", "TIMEOUT",
})  # fmt: skip

_UNUSABLE = frozenset({
    "DOWN", "DRAIN", "ERROR", "FAIL", "FUTURE", "INVAL", "INVALID_REG", "NOT_RESPONDING", "UNKNOWN",
})  # fmt: skip
_RESERVED = frozenset({"MAINTENANCE", "RESERVED"})
_NULL = frozenset({"", "(null)", "N/A", "None"})
_KEY = re.compile(r"(?:^|\s+)([A-Za-z][\w:/]*)=")
# People write these, so they may hold anything that looks like a key. Each ends its line.
_FREE_TEXT = frozenset({
    "AdminComment", "Command", "Comment", "Extra", "JobName", "OS", "StdErr", "StdIn", "StdOut",
    "SubmitLine", "SystemComment", "WorkDir",
})  # fmt: skip
_NODE_LINE = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(\S*)", re.MULTILINE)
NEWLINE = "\0"
"""Stands for a newline that is known to be part of somebody's text."""
_JOB_NAME = re.compile(r"(?<= JobName=).*?(?=(?:\n   SLUID=\S+)?\n   UserId=)", re.DOTALL)
# What every true record has, though a line of somebody's comment may begin like one.
_MARKS = {
    "JobId": re.compile(r"\n   JobState="),
    "NodeName": re.compile(r"\n   CPUAlloc=.*\n   State=", re.DOTALL),
    "StepId": re.compile(r"\n   State="),
    "PartitionName": re.compile(r"\n   State="),
    "ReservationName": re.compile(r"\n   Nodes="),
}


def parse_fields(text: str) -> dict[str, str]:
    """The `Key=value` pairs of one record. Of a key that repeats, the first value counts."""
    fields: dict[str, str] = {}
    # Slurm indents all of a record's own lines but the first.
    for line in map(str.strip, re.split(r"\n(?=   +[A-Z])", text.strip())):
        keys = list(_KEY.finditer(line))
        for key, following in zip(keys, [*keys[1:], None], strict=False):
            free = key[1] in _FREE_TEXT or line.startswith("Reason=")
            value = line[key.end() : None if free or not following else following.start()]
            # Interned, since thousands of nodes say the same.
            fields.setdefault(sys.intern(key[1]), sys.intern(value.strip().replace(NEWLINE, "\n")))
            if free:
                break
    return fields


def split_records(text: str, first_key: str) -> list[str]:
    """The text of each record, from a line that begins with `first_key` to the next record."""
    records: list[str] = []
    if first_key == "JobId":  # the one free text that comes before a record's own fields
        text = _JOB_NAME.sub(lambda name: name[0].replace("\n", NEWLINE), text)
    for piece in re.split(rf"^(?={first_key}=)", text, flags=re.MULTILINE):
        if piece.startswith(f"{first_key}=") and _MARKS[first_key].search(piece):
            records.append(piece)
        elif records:
            records[-1] += piece
    return [record.rstrip() for record in records]


def parse_config(text: str) -> dict[str, str]:
    """`scontrol show config`, with keys in lower case. Unset parameters are left out."""
    pairs = re.findall(r"^(\w[\w\[\]]*) *= (.*)$", text, flags=re.MULTILINE)
    return {key.lower(): value.strip() for key, value in pairs if value.strip() != "(null)"}


def job_id_in(output: str) -> str:
    """From `sbatch --parsable`. A filter may print lines too, and `;cluster` may follow the id."""
    if not (ids := re.findall(r"^([0-9]+)(?:;.*)?$", output, re.MULTILINE)):
        raise CouldNotCheck(f"sbatch printed no job id: {output!r}")
    return str(ids[-1])


def true_reason(reason: str, account: str | None) -> str:
    """Without accounting, 23.11 and 24.05 blame any waiting job's account, and start it anyway."""
    return "None" if (reason, account) == ("InvalidAccount", "(null)") else reason


def _names(text: str) -> list[str]:
    return [] if text in _NULL else hostlist.expand(text)


@dataclass(frozen=True)
class JobRecord:
    """`scontrol -d show job`."""

    text: str
    fields: Mapping[str, str]

    @classmethod
    def parse_all(cls, text: str) -> list[JobRecord]:
        records = split_records(text, "JobId")
        return [cls(record.replace(NEWLINE, "\\n"), parse_fields(record)) for record in records]

    @property
    def id(self) -> str:
        """The job's own number, also for an element of an array or a heterogeneous job."""
        return self.fields["JobId"]

    @property
    def state(self) -> str:
        return self.fields["JobState"]

    @property
    def reason(self) -> str:
        return true_reason(self.fields["Reason"], self.fields.get("Account"))

    @property
    def label(self) -> str:
        """The id as squeue shows it: `12`, `12_3` or `12+1`."""
        for whole, sign, part in (
            ("ArrayJobId", "_", "ArrayTaskId"),
            ("HetJobId", "+", "HetJobOffset"),
        ):
            if part in self.fields:
                return f"{self.fields[whole]}{sign}{self.fields[part]}"
        return self.id

    @property
    def nodes(self) -> list[str]:
        return _names(self.fields.get("NodeList", ""))

    @property
    def requested_nodes(self) -> list[str]:
        return _names(self.fields.get("ReqNodeList", ""))

    @property
    def allocations(self) -> dict[str, Allocation]:
        """By node, in the job's order of nodes."""
        own_lines = self.text.partition("\n   MinCPUsNode=")[0]
        return {
            node: Allocation.parse(gres, cpus, int(memory))
            for nodes, cpus, memory, gres in _NODE_LINE.findall(own_lines)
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
        is_asleep = self.states & {"POWERED_DOWN", "POWERING_DOWN", "POWERING_UP"}
        if not (self.states - {"NOT_RESPONDING"} if is_asleep else self.states) & _UNUSABLE:
            return None
        reason = " ".join(self.fields.get("Reason", "").split())
        return f"{self.name} is {self.fields['State']}" + (f" ({reason})" if reason else "")

    @property
    def is_idle(self) -> bool:
        return self.states <= {"IDLE", "CLOUD", "DYNAMIC_NORM", *_RESERVED} and not self.gres_in_use

    @property
    def is_asleep(self) -> bool:
        """Whether a job would make Slurm power it up."""
        return bool(self.states & {"POWERED_DOWN", "POWERING_DOWN", "POWER_DOWN"})

    @property
    def is_reserved(self) -> bool:
        return bool(self.states & _RESERVED)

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
