"""What jobs and steps have in common: tasks at a gate, that hold devices until released."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from atf.cluster.polling import Backoff, ticks
from atf.cluster.provider import Provider
from atf.cluster.request import Request
from atf.errors import AtUserLimit, BadInput, CouldNotCheck, NeverStarts, Refused
from atf.jobs.gate import Gate
from atf.jobs.state import ACTIVE, Phase
from atf.jobs.task import Task
from atf.rules import history
from atf.rules.view import with_readable_gpus
from atf.slurm import answers

_Self = TypeVar("_Self", bound="JobOrStep")

# What stands in for the gate in the commands that repeat a test.
SHOW_AND_HOLD = "env | grep -e CUDA -e GPUS; sleep 60"
ANSWER_TIMEOUT = 30
# A batch job usually starts within a second, and until then the controller has nothing to tell.
_FIRST_LOOK = 1.2


class Group(Protocol):
    """What a job or step knows of the other jobs of its test. `JobGroup` is that."""

    provider: Provider
    history: history.History
    endings: int
    may_test_limits: bool

    @property
    def jobs(self) -> Sequence[JobOrStep]: ...

    def new_gate(self, *, is_script: bool) -> Gate: ...

    def before_ending(self, command: Sequence[str] | None) -> None: ...

    def release(self, jobs: Sequence[Any], exit_code: int = 0) -> None: ...

    def cancel(self, jobs: Sequence[Any]) -> None: ...

    def disturbance(self) -> str | None: ...


class JobOrStep(abc.ABC):
    """docs/writing-tests.md lists the members that tests use. The others are for this package."""

    def __init__(self, group: Group, request: Request, gate: Gate) -> None:
        self._group = group
        self._tasks: list[Task] | None = None
        self._is_dismissed = False
        self.request = request
        self.gate = gate
        self.phase = Phase.WAITING
        self.known_id: str | None = None
        self.holds: list[history.Hold] = []
        if request.binds_gpus:
            self._expect_binding()

    def started(self: _Self) -> _Self:
        """Waits until every task has begun. Raises Refused if Slurm turns the request down."""
        self._wait(until_waiting=False)
        return self

    def is_waiting(self) -> bool:
        """Whether Slurm has considered the request and holds it back. False if it begins."""
        try:
            if self._wait(until_waiting=True):
                return False
        except NeverStarts:
            pass
        except AtUserLimit as limit:
            if isinstance(limit, Refused) or not self._group.may_test_limits:
                raise
        self._note_refusal(history.WAITS)
        return True

    @property
    def has_run(self) -> bool:
        """Whether any task has begun so far."""
        return bool(self.gate.reports())

    @property
    def has_settled(self) -> bool:
        """Whether `started` would return or raise without waiting. Asks the controller nothing."""
        return self._complaint() is not None or self.gate.all_have_reported()

    @property
    def tasks(self) -> list[Task]:
        """By rank. A job under sbatch or salloc has one, its script."""
        self.started()
        assert self._tasks is not None
        return self._tasks

    @property
    def task(self) -> Task:
        """The only task."""
        if len(self.tasks) != 1:
            raise BadInput(f"{self} has {len(self.tasks)} tasks: look at each of its `tasks`")
        return self.tasks[0]

    @property
    def devices(self) -> tuple[int, ...]:
        """The GPUs that the only task sees."""
        return self.task.devices

    @property
    def percentage(self) -> int | None:
        """The MPS percentage that the only task sees."""
        return self.task.percentage

    def has_started(self) -> bool:
        """Puts it into the history the first time that all of its tasks have reported."""
        if self.phase is Phase.WAITING and self.gate.all_have_reported():
            tasks = [self._task(rank, env) for rank, env in self.gate.reports().items()]
            self.holds = self._record_start(tasks)
            self._group.history.holds += self.holds
            self._tasks, self.phase = tasks, self.phase.to(Phase.HOLDING)
            if self._is_dismissed:
                self.leave(Phase.RELEASED)
        return self._tasks is not None

    def dismiss(self, exit_code: int = 0) -> None:
        """Tells the tasks to exit, now or as soon as they have reported, and does not wait."""
        self._is_dismissed = True
        if self.phase is Phase.HOLDING:
            self.leave(Phase.RELEASED)
        self.gate.release(exit_code)

    def leave(self, phase: Phase) -> None:
        """From here on nothing is claimed about what it holds."""
        history.end(self.holds)
        if self.phase is not Phase.ENDED:
            self.phase = self.phase.to(phase)

    def wait_for_answer(self) -> None:
        """A task that answers has held its devices all along. One that is gone proves nothing."""
        look = Backoff(first=1, longest=3)
        for _ in ticks(ANSWER_TIMEOUT):
            if not self.gate.unreleased():
                return
            if look.is_due() and (disturbance := self._group.disturbance()):
                raise CouldNotCheck(disturbance)
        silent = [task for task in self._tasks or () if task.rank in self.gate.unreleased()]
        where = ", ".join(map(str, silent))
        raise CouldNotCheck(f"{self} was lost: {where} did not answer for {ANSWER_TIMEOUT} s")

    def _wait(self, *, until_waiting: bool) -> bool:
        """True once it has begun; false once it is seen to wait, if that ends the wait."""
        look = Backoff(first=0.03 if until_waiting else _FIRST_LOOK, longest=2)
        for waited in ticks(float("inf")):
            # Read first: a launcher that has just ended may have run its tasks.
            complaint = self._complaint()
            if self.has_started():
                return True
            if self.phase not in ACTIVE:
                raise BadInput(f"{self} was ended before it began")
            if complaint is not None:
                self.turned_away(answers.read(complaint))
            elif look.is_due() and self._is_held_back(waited) and until_waiting:
                return self.has_started()
        raise AssertionError("unreachable")

    def turned_away(self, answer: answers.Answer) -> None:
        """Raises for a submission that got this answer instead of running, unless it is mended."""
        self._note_refusal(answer.reason)
        raise answer.error(str(self))

    def _note_refusal(self, words: str) -> None:
        self._group.history.refusals.append(history.Refusal(str(self), self.request, words))

    def _task(self, rank: int, env: dict[str, str]) -> Task:
        node = self._group.provider.inventory.nodes.get(env.get("SLURMD_NODENAME", ""))
        return Task(node, rank, with_readable_gpus(env, node), not self.gate.is_script, self.gate)

    def _expect_binding(self) -> None:
        nodes = self._group.provider.inventory.nodes.values()
        confined = [node for node in nodes if node.confines_devices]
        if confined and not self.gate.is_script:
            self.gate.ask_about({gpu.file for node in confined for gpu in node.gpus if gpu.file})

    @abc.abstractmethod
    def _complaint(self) -> str | None:
        """What srun or salloc wrote, once it has ended."""

    @abc.abstractmethod
    def _is_held_back(self, waited: float) -> bool:
        """Asks the controller. Raises if waiting any longer is hopeless."""

    @abc.abstractmethod
    def _record_start(self, tasks: list[Task]) -> list[history.Hold]: ...
