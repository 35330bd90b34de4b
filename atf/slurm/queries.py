"""The questions that atf puts to the controller. Each costs one status query."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from atf.slurm import hostlist
from atf.slurm.commands import Slurm
from atf.slurm.records import (
    FINAL_STATES,
    JobRecord,
    NodeRecord,
    StepRecord,
    parse_config,
    parse_fields,
    split_records,
)

_NO_SUCH_JOB = "Invalid job id"
# No name, comment or path holds this control character, as they may hold any printable one.
_SEPARATOR = "\x1f"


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

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


def queue(slurm: Slurm, *filters: str) -> list[QueueRow]:
    """The jobs that `squeue` lists with these options."""
    columns = _SEPARATOR.join(["%i", "%T", "%j", "%k", "%Z", "%V", "%e"])
    argv = ["squeue", "--noheader", "--array", f"--format={columns}", *filters]
    rows = (line.split(_SEPARATOR) for line in slurm.query(*argv, absent=_NO_SUCH_JOB).split("\n"))
    return [QueueRow(*row) for row in rows if len(row) == 7]


def jobs(slurm: Slurm, job_id: str) -> list[JobRecord]:
    """The records under one id: several for an array or a heterogeneous job, none if purged."""
    return JobRecord.parse_all(
        slurm.query("scontrol", "--details", "show", "job", job_id, absent=_NO_SUCH_JOB)
    )


def steps(slurm: Slurm, job_or_step_id: str) -> list[StepRecord]:
    absent = f"not found|{_NO_SUCH_JOB}"
    text = slurm.query("scontrol", "show", "step", job_or_step_id, absent=absent)
    return StepRecord.parse_all(text)


def nodes(slurm: Slurm, names: Iterable[str] | None = None) -> dict[str, NodeRecord]:
    """The records of these nodes, or of all."""
    which = [] if names is None else [hostlist.compress(list(names))]
    if which == [""]:
        return {}
    text = slurm.query("scontrol", "--details", "show", "node", *which, absent="not found")
    return {record.name: record for record in NodeRecord.parse_all(text)}


def partitions(slurm: Slurm) -> dict[str, dict[str, str]]:
    text = slurm.query("scontrol", "--all", "show", "partition", absent="No partitions in")
    records = map(parse_fields, split_records(text, "PartitionName"))
    return {fields["PartitionName"]: fields for fields in records}


def reservation(slurm: Slurm, name: str) -> dict[str, str]:
    """The fields of a reservation; empty if there is none of that name."""
    return parse_fields(slurm.query("scontrol", "show", "reservation", name, absent="not found"))


def config(slurm: Slurm) -> dict[str, str]:
    return parse_config(slurm.query("scontrol", "show", "config"))
