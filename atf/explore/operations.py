"""What can be done to a cluster. A scenario is a layout and a sequence of these."""

from __future__ import annotations

import dataclasses
import enum
import string
from collections.abc import Sequence
from dataclasses import dataclass, field

from atf.cluster.request import Request


class Verb(enum.Enum):
    ALLOCATE = "allocate"
    SUBMIT = "submit"
    RUN = "run"
    UPDATE = "submit and then change to"
    RACE = "race"
    PREEMPT = "preempt for"
    QUEUE = "queue two of"
    RESERVE = "reserve nodes for"
    FORECAST = "ask for a forecast of"
    CANCEL = "cancel"
    START_STEP = "start step"
    END_STEP = "end step"
    SUSPEND = "suspend"
    RESUME = "resume"
    REQUEUE = "requeue"
    SHRINK = "shrink"
    RESTART = "restart the controller"
    TAKE_OVER = "restart the controller as a backup"
    RECONFIGURE = "reconfigure"
    MEND = "invalidate and mend"
    CANCEL_ALL = "cancel all jobs"


class Way(enum.Enum):
    """How a job's GPU options reach Slurm."""

    OPTION = ""
    VARIABLE = "by variables"
    DIRECTIVE = "by #SBATCH"


CONTESTS = (Verb.PREEMPT, Verb.QUEUE, Verb.RESERVE)
BEGINNINGS = (
    Verb.ALLOCATE,
    Verb.SUBMIT,
    Verb.RUN,
    Verb.UPDATE,
    Verb.RACE,
    Verb.FORECAST,
    *CONTESTS,
)
RESTARTS = (Verb.RESTART, Verb.TAKE_OVER, Verb.RECONFIGURE)


@dataclass(frozen=True)
class Operation:
    """Jobs are named `A`, `B`, and steps `A.1`, so that one can be left out and the rest stand."""

    verb: Verb
    name: str = ""
    request: Request = field(default_factory=lambda: Request({}))
    step: Request | None = None
    """For a run: the step that salloc is to launch. Without one, srun submits the job."""
    way: Way = Way.OPTION

    @classmethod
    def parse(cls, text: str) -> Operation:
        """From `allocate A gres=gpu:1`: a verb by its name, and long options without dashes."""
        verb, name, *options = f"{text.strip()} ".split(" ")
        return cls(Verb[verb.upper()], name, Request.parse(" ".join(options)))

    @property
    def job(self) -> str:
        return self.name.partition(".")[0]

    def asking(self, options: dict[str, str]) -> Operation:
        return dataclasses.replace(self, request=Request(options))

    def __str__(self) -> str:
        step = ["with a step", *self.step.argv] if self.step else []
        words = [self.verb.value, self.name, *self.request.argv, self.way.value, *step]
        return " ".join(filter(None, words))


def job_name(number: int) -> str:
    """A, B, ... Z, AA, for 0, 1, ... 25, 26."""
    before, last = divmod(number, 26)
    return (job_name(before - 1) if before else "") + string.ascii_uppercase[last]


def renamed(operations: Sequence[Operation]) -> list[Operation]:
    """The same operations, with jobs and steps named in order and without gaps."""
    jobs: dict[str, str] = {}
    steps: dict[str, list[str]] = {}
    result = []
    for operation in operations:
        name = operation.name and jobs.setdefault(operation.job, job_name(len(jobs)))
        if operation.name != operation.job:
            siblings = steps.setdefault(operation.job, [])
            siblings += [] if operation.name in siblings else [operation.name]
            name += f".{siblings.index(operation.name) + 1}"
        result.append(dataclasses.replace(operation, name=name))
    return result
