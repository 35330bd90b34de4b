"""Whether Slurm takes a request, and whether it could ever start it. No job runs for this."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from atf.cluster.limits import minutes
from atf.cluster.plan import held
from atf.errors import CouldNotCheck
from atf.scripts import options
from atf.scripts.script import Script
from atf.scripts.submit_filter import BARRED
from atf.slurm import accounts, queries, usage
from atf.slurm.answers import AnswerKind
from atf.slurm.commands import Result, Slurm
from atf.slurm.records import JobRecord
from atf.waits import limits, stated
from atf.waits.reasons import HOPELESS

_ONLY_SRUNS = ("accel-bind", "cpu-bind", "exact", "mpi", "overlap", "relative", "whole")
_ABOUT_NODES = re.compile(r"node configuration|nodes are busy|not available|topology")
_BROKEN_LAUNCH = re.compile(r"[Ll]aunch|aborted|task \d+|work folder|CANCELLED")


@dataclass(frozen=True)
class Admission:
    refusal: str = ""
    """Slurm's words."""
    doubt: str = ""
    """Its words where it takes the job, but finds no nodes for it among those that are up."""
    obstacles: Sequence[str] = field(default_factory=tuple)
    """What would keep the job waiting for ever."""
    record: JobRecord | None = None

    @property
    def is_clear(self) -> bool:
        return not (self.refusal or self.doubt or self.obstacles)


def ask(slurm: Slurm, script: Script, config: Mapping[str, str]) -> Admission:
    request, is_batch = script.request, script.command == "sbatch"
    batch = {k: v for k, v in request.items() if is_batch or k not in _ONLY_SRUNS}
    if script.command == "srun":
        test = slurm.run(["srun", "--test-only", *options.words_of(request), "true"])
    else:
        checked = options.only(script.options, options.CHECKED) if is_batch else {}
        words = options.words_of({**batch, **checked})
        test = slurm.run(["sbatch", "--test-only", *words, "--wrap=true"])
    doubt = refusal_in(test)
    if doubt and not _ABOUT_NODES.search(test.answer.reason):
        return Admission(doubt)
    job = held.submit(slurm, "atf-try", batch)
    if not (record := job.record):
        return Admission(job.answer.text if is_batch else doubt)
    return Admission("", doubt, list(_obstacles(slurm, record, config)), record)


def objection(slurm: Slurm, command: str, word: str) -> str:
    """What a command says to an option that atf does not know. Empty if it takes it."""
    result = slurm.run(["srun" if command == "srun" else "sbatch", word, "--usage"])
    return "" if result.ok else result.stderr.strip().partition("\n")[0]


def refusal_in(result: Result, *, is_step: bool = False) -> str:
    """Empty if the command succeeded. Raises if it failed for anything but its request."""
    if result.ok:
        return ""
    said = result.answer.text
    if BARRED in said:
        why = said.partition(BARRED)[2].strip().partition("\n")[0]
        raise CouldNotCheck(f"the twin cannot run the site's submit filter: {why}")
    # Before it asks the controller, a command objects to options in words of every kind.
    is_objection = result.answer.reason == said.rpartition("\n")[2] and result.exit_code > 0
    is_objection &= not (is_step and _BROKEN_LAUNCH.search(said))
    kind = result.answer.kind
    if kind is AnswerKind.NOT_ANSWERED or (kind is AnswerKind.FAILED and not is_objection):
        raise CouldNotCheck(str(result))
    return said or "(it gave no reason)"


def _obstacles(slurm: Slurm, job: JobRecord, config: Mapping[str, str]) -> Iterator[str]:
    known = queries.partitions(slurm)
    partitions = [known[name] for name in job.fields["Partition"].split(",") if name in known]
    each = [_beyond(slurm, job, partition, config) for partition in partitions]
    if all(each):
        yield from filter(None, each[:1])
    if partitions and "limits" in config.get("accountingstorageenforce", ""):
        first = partitions[0]
        names = [name for name in (first.get("QoS", "N/A"), job.fields["QOS"]) if name != "N/A"]
        account, name = job.fields["Account"], first["PartitionName"]
        found = usage.of_job(slurm, job.fields["UserId"], account, names, name)
        yield from (limits.cause(job, limit).text for limit in limits.never_met(job, found))


def _beyond(
    slurm: Slurm, job: JobRecord, partition: Mapping[str, str], config: Mapping[str, str]
) -> str | None:
    """Unless EnforcePartLimits is set, Slurm takes a job that its partition will never start."""
    time = minutes(job.fields.get("TimeMin", "")) or minutes(job.fields["TimeLimit"]) or 0
    nodes = int(job.fields["NumNodes"].partition("-")[0])
    most = partition.get("MaxNodes", "")
    is_beyond = {
        "PartitionDown": partition.get("State", "UP") != "UP",
        "PartitionTimeLimit": time > (minutes(partition.get("MaxTime", "")) or time),
        "PartitionNodeLimit": most.isdecimal() and nodes > int(most),
        job.reason: bool(HOPELESS.fullmatch(job.reason)),
    }
    for reason in filter(is_beyond.get, is_beyond):
        if reason.endswith("Limit") and _overrides(slurm, job, reason, config):
            continue
        waiting = JobRecord(job.text, {**job.fields, "Reason": reason})
        if cause := stated.cause(waiting, partition):
            return cause.text
    return None


def _overrides(slurm: Slurm, job: JobRecord, reason: str, config: Mapping[str, str]) -> bool:
    """Whether the job's QOS has a flag that lifts this limit of its partition."""
    if "slurmdbd" not in config.get("accountingstoragetype", "") or reason == job.reason:
        return False
    flags = accounts.qos(slurm).get(job.fields["QOS"], {}).get("Flags", "")
    return reason.replace("NodeLimit", "MaxNodes") in flags
