"""How a job's runs ended and what befell their nodes, by the accounting database."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from atf.errors import CouldNotCheck
from atf.slurm import hostlist
from atf.slurm.commands import Slurm
from atf.slurm.records import JobRecord

_COLUMNS = "JobID,State,ExitCode,NodeList,Start,End,Timelimit,ReqMem,MaxRSS"
_TIMEOUT = 20


class StepEnd(NamedTuple):
    id: str
    state: str
    peak_memory: str


@dataclass(frozen=True)
class Run:
    """A job has one, and another each time that it is requeued."""

    id: str
    state: str
    exit_code: int
    signal: int
    nodes: Sequence[str]
    start: str
    end: str
    time_limit: str
    memory: str
    cancelled_by: str = ""
    """A user's number."""
    steps: list[StepEnd] = field(default_factory=list)

    @classmethod
    def of(cls, job: JobRecord) -> Run:
        """As far as the controller's record tells."""
        fields = job.fields
        tres = (fields.get(key, "") for key in ("AllocTRES", "ReqTRES", "TRES"))
        memory = next((it.split("mem=")[1].split(",")[0] for it in tres if "mem=" in it), "")
        start, end, limit = (fields.get(key, "") for key in ("StartTime", "EndTime", "TimeLimit"))
        return cls(
            job.label, job.state, *_codes(fields["ExitCode"]), job.nodes, start, end, limit, memory
        )


class NodeEvent(NamedTuple):
    node: str
    time: str
    reason: str


def runs(slurm: Slurm, job_id: str) -> list[Run]:
    """Oldest first. Raises CouldNotCheck where sacct cannot be asked."""
    argv = ["sacct", "--duplicates", "--allusers", f"--jobs={job_id}", f"--format={_COLUMNS}"]
    found: list[Run] = []
    for id_, state, codes, nodes, start, end, limit, memory, peak in _rows(slurm, argv, 9):
        if "." not in id_:
            state, _, user = state.partition(" by ")
            names = [] if nodes.startswith("None") else hostlist.expand(nodes)
            found.append(Run(id_, state, *_codes(codes), names, start, end, limit, memory, user))
        elif found:
            found[-1].steps.append(StepEnd(id_, state, peak))
    return found


def node_events(slurm: Slurm, run: Run) -> list[NodeEvent]:
    """Each time since the run began that one of its nodes was drained or went down."""
    argv = ["sacctmgr", "show", "event", f"nodes={hostlist.compress(list(run.nodes))}"]
    argv += [f"start={run.start}", "format=NodeName,TimeStart,Reason"]
    return [NodeEvent(*row) for row in _rows(slurm, argv, 3)]


def _codes(text: str) -> tuple[int, int]:
    code, _, signal = text.partition(":")
    return int(code or 0), int(signal or 0)


def _rows(slurm: Slurm, argv: list[str], width: int) -> list[list[str]]:
    result = slurm.run([argv[0], "--noheader", "--parsable2", *argv[1:]], timeout=_TIMEOUT)
    if not result.ok:
        raise CouldNotCheck(str(result))
    rows = (line.split("|", width - 1) for line in result.stdout.splitlines())
    return [row for row in rows if len(row) == width]
