"""The questions that atf puts to the controller. Most cost one status query."""

from __future__ import annotations

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from atf.slurm import hostlist
from atf.slurm.commands import Slurm
from atf.slurm.records import (
    FINAL_STATES,
    NEWLINE,
    JobRecord,
    NodeRecord,
    StepRecord,
    parse_config,
    parse_fields,
    split_records,
    true_reason,
)

_NO_SUCH_JOB = "Invalid job id"
# Without --local, each question about jobs is preceded by one about the federation.
_SCONTROL = ("scontrol", "--all", "--local")
# Names, comments and paths may hold any text, but hardly this.
_SEPARATOR = f"|{secrets.token_hex(6)}|"
_HAS_FREE_TEXT = re.compile(r"\n   (Reason|Comment|Extra)=")


@dataclass(frozen=True)
class QueueRow:
    """One job as `squeue` lists it. `id` may be `12`, `12_3` or `12+1`."""

    id: str
    state: str
    name: str
    comment: str
    workdir: str
    submitted: str
    ended: str
    """Both in ISO format, by the controller's clock."""
    said: str
    account: str

    @property
    def reason(self) -> str:
        return true_reason(self.said, self.account)

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True)
class WaitingRow:
    """Where a pending job may run. Nodes are host lists, and what is not set is empty."""

    id: str
    name: str
    reason: str
    partition: str
    qos: str
    reservation: str
    node_count: str
    required: str
    excluded: str
    planned: str
    features: str
    gres: str

    @property
    def whole_id(self) -> str:
        """That of its array or heterogeneous job, if it is part of one."""
        return re.split(r"[_+]", self.id)[0]

    @property
    def is_pinned(self) -> bool:
        return str(len(hostlist.expand(self.required))) == self.node_count


def queue(slurm: Slurm, *filters: str) -> list[QueueRow]:
    """The jobs that `squeue` lists with these options, those of hidden partitions too."""
    return [QueueRow(*row) for row in _listed(slurm, "iTjkZVera", "--array", *filters)]


def waiting(slurm: Slurm, *filters: str) -> list[WaitingRow]:
    rows = _listed(slurm, "ijrPqvDnxYfb", "--states=pending", *filters)
    return [WaitingRow(*("" if at in ("(null)", "N/A") else at for at in row)) for row in rows]


def states(slurm: Slurm, ids: Collection[str]) -> dict[str, str]:
    """The states of our own jobs, by their ids as squeue shows them."""
    # The id of an array or a heterogeneous job stands for all of its parts.
    whole = list(dict.fromkeys(re.split(r"[_+]", each)[0] for each in ids))
    if len(whole) == 1 and whole[0] in ids:  # one request, where squeue makes two
        text = slurm.query(*_SCONTROL, "show", "job", whole[0], absent=_NO_SUCH_JOB)
        return {record.label: record.state for record in JobRecord.parse_all(text)}
    rows = queue(slurm, "--states=all", f"--jobs={','.join(whole)}") if whole else []
    return {row.id: row.state for row in rows}


def batch_hosts(slurm: Slurm, ids: Iterable[str]) -> dict[str, str]:
    """Where each job's script runs; empty until it does. Jobs that have ended are left out."""
    rows = _listed(slurm, "iTB", "--states=pending,configuring,running", f"--jobs={','.join(ids)}")
    return {job: host if state == "RUNNING" else "" for job, state, host in rows}


def _listed(slurm: Slurm, columns: str, *options: str) -> list[list[str]]:
    layout = _SEPARATOR.join(["", *(f"%{letter}" for letter in columns), ""])
    argv = ["squeue", "--all", "--local", "--noheader", f"--format={layout}", *options]
    pieces = slurm.query(*argv, absent=_NO_SUCH_JOB).split(_SEPARATOR)
    starts = range(1, len(pieces) - len(columns), len(columns) + 1)
    return [pieces[start : start + len(columns)] for start in starts]


def jobs(slurm: Slurm, job_id: str | None = None, *, own: bool = False) -> list[JobRecord]:
    """The records under one id, or all: several for an array or a heterogeneous job.

    Unless we wrote the jobs' names and comments, squeue tells where these end.
    """
    which = [job_id] if job_id else []
    text = slurm.query(*_SCONTROL, "--details", "show", "job", *which, absent=_NO_SUCH_JOB)
    if not own and ("Comment=" in text or text.count("\n   UserId=") > 1):
        rows = queue(slurm, "--states=all", *(f"--jobs={each}" for each in which))
        said = {f"JobName={row.name}" for row in rows} | {f"Comment={row.comment}" for row in rows}
        for words in sorted((each for each in said if "\n" in each), key=len, reverse=True):
            text = text.replace(words, words.replace("\n", NEWLINE))
            # From 25.11 on, the record repeats them in the line that submitted the job.
            value = words.partition("=")[2]
            text = text.replace(value, value.replace("\n", NEWLINE)) if "Id=" in value else text
    return JobRecord.parse_all(text)


def jobs_named(slurm: Slurm, names: Collection[str]) -> dict[str, JobRecord]:
    """From one listing of all jobs, the records of those that alone have one of these names."""
    text = slurm.query(*_SCONTROL, "--details", "show", "job")
    found = re.findall(r"^(JobId=\d+ JobName=(\S+)\n(?:   .*\n)+)", text, re.MULTILINE)
    count = Counter(name for _, name in found)
    ours = ((name, text) for text, name in found if name in names and count[name] == 1)
    return {name: record for name, text in ours for record in JobRecord.parse_all(text)}


def steps(slurm: Slurm, job_or_step_id: str) -> list[StepRecord]:
    absent = f"not found|{_NO_SUCH_JOB}"
    text = slurm.query("scontrol", "show", "step", job_or_step_id, absent=absent)
    return StepRecord.parse_all(text)


def nodes(slurm: Slurm, names: Iterable[str] | None = None) -> dict[str, NodeRecord]:
    """The records of these nodes, or of all."""
    asked = None if names is None else list(names)
    if asked == []:
        return {}
    text = _show_nodes(slurm, asked)
    records = NodeRecord.parse_all(text)
    found = {record.name: record for record in records}
    if not _HAS_FREE_TEXT.search(text):
        return found
    # A comment may quote a whole record. Asked for alone, a node's own comes first.
    known = set(asked or slurm.query("sinfo", "--all", "--Node", "-h", "--format=%N").split())
    for name, count in Counter(record.name for record in records).items():
        if count > 1 or name not in known:
            alone = NodeRecord.parse_all(_show_nodes(slurm, [name]))
            if alone and (name in known or not asked):
                found[name] = alone[0]
            else:
                del found[name]
    return found


def _show_nodes(slurm: Slurm, names: list[str] | None) -> str:
    which = [hostlist.compress(names)] if names else []
    return slurm.query(*_SCONTROL, "--details", "show", "node", *which, absent="not found")


def partitions(slurm: Slurm) -> dict[str, dict[str, str]]:
    text = slurm.query("scontrol", "--all", "show", "partition", absent="No partitions in")
    records = map(parse_fields, split_records(text, "PartitionName"))
    return {fields["PartitionName"]: fields for fields in records}


def reservations(slurm: Slurm) -> dict[str, dict[str, str]]:
    text = slurm.query("scontrol", "show", "reservation", absent="No reservations")
    records = map(parse_fields, split_records(text, "ReservationName"))
    return {fields["ReservationName"]: fields for fields in records}


def topology(slurm: Slurm) -> list[frozenset[str]]:
    """The nodes under each switch, or in each block."""
    text = slurm.query("scontrol", "show", "topology")
    lists = re.findall(r"^(?:Switch|Block)Name=.* Nodes=([^\s(]+)", text, re.MULTILINE)
    return [frozenset(hostlist.expand(each)) for each in lists]


def config(slurm: Slurm) -> dict[str, str]:
    return parse_config(slurm.query("scontrol", "show", "config"))
