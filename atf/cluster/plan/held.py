"""Learns what the site makes of a request, from a job that is held and never starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from atf.errors import CouldNotCheck
from atf.slurm import queries
from atf.slurm.answers import Answer, AnswerKind
from atf.slurm.commands import Slurm
from atf.slurm.options import as_words
from atf.slurm.records import JobRecord, job_id_in

LATER = "now+52weeks"
"""Jobs are held by --begin. With --hold, Slurm would accept requests that it otherwise refuses."""
_INERT = {"output": "/dev/null", "error": "/dev/null", "wrap": "true"}


class Held(NamedTuple):
    answer: Answer
    record: JobRecord | None = None
    """None if the request was turned down."""
    can_be_released: bool = True

    @property
    def partition(self) -> str:
        return self.record.fields["Partition"] if self.record else ""

    @property
    def qos(self) -> str:
        return self.record.fields.get("QOS", "") if self.record else ""


def has_filter(config: Mapping[str, str]) -> bool:
    return bool(config.get("jobsubmitplugins") or config.get("clifilterplugins"))


def submit(slurm: Slurm, run: str, options: Mapping[str, str], *, update: bool = False) -> Held:
    """`update` also shows what a filter does when the start is moved, which it hears of too."""
    marks = {"job-name": f"{run}-held", "comment": options.get("comment", run)}
    argv = ["sbatch", "--parsable", *as_words({**options, **marks, "begin": LATER, **_INERT})]
    answer, output = _decision(slurm, argv)
    if answer.kind is not AnswerKind.ACCEPTED:
        return Held(answer)
    job = job_id_in(output)
    try:
        can_be_released = not update or slurm.run(starting([job], "now+51weeks")).ok
        records = queries.jobs(slurm, job, own=True)
    finally:
        slurm.cancel([job])
    if not records:
        raise CouldNotCheck(f"the controller has forgotten the held job {job}")
    return Held(answer, records[0], can_be_released)


def starting(ids: Sequence[str], when: str) -> list[str]:
    """The command that moves the start of held jobs."""
    return ["scontrol", "update", f"JobId={','.join(ids)}", f"StartTime={when}"]


def could_start(slurm: Slurm, options: Mapping[str, str]) -> Answer:
    """Whether any nodes could ever run it. Slurm accepts some jobs that none could."""
    return _decision(slurm, ["sbatch", "--test-only", *as_words({**options, **_INERT})])[0]


def _decision(slurm: Slurm, argv: list[str]) -> tuple[Answer, str]:
    result = slurm.run(argv)
    if result.answer.kind is AnswerKind.NOT_ANSWERED:  # a job that it made stays held until the end
        slurm.query("scontrol", "ping")
        result = slurm.run(argv)
    if result.answer.kind in (AnswerKind.NOT_ANSWERED, AnswerKind.FAILED):
        raise result.answer.error("a held job")
    return result.answer, result.stdout
