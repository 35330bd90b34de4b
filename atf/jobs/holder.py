"""What jobs and steps have in common: tasks at a gate, that hold devices until released."""

from __future__ import annotations

import abc
import re
from typing import TYPE_CHECKING, TypeVar

from atf.cluster.polling import Backoff, ticks
from atf.errors import AtfError, BadInput, ControllerDown, CouldNotCheck, Forbidden, Refused
from atf.jobs.gate import Gate
from atf.jobs.task import Task
from atf.rules import history
from atf.rules.request import Request
from atf.rules.view import with_readable_gpus
from atf.slurm.commands import is_unreachable

if TYPE_CHECKING:
    from atf.jobs.roster import Roster

_Self = TypeVar("_Self", bound="Holder")

# What stands in for the gate in the commands that repeat a test.
SHOW_AND_HOLD = "env | grep -e CUDA -e GPUS; sleep 60"
ANSWER_TIMEOUT = 30

_WORK_FOLDER = re.compile(r"gate\.sh|cannot write in the work folder|couldn't chdir")
_BROKEN_LAUNCH = re.compile(
    r"Task launch for|Application launch failed|Job step aborted|revoked|CANCELLED|Terminated"
    r"|[Nn]ode failure|not responding|Killed|already completing|[Pp]rolog"
)
_TURNED_DOWN = re.compile(r"submit/allocate failed|Unable to allocate resources|submission failed")
_POLICY = {
    r"Invalid account": "Name an account with --atf-account.",
    r"Invalid qos": "Name a QOS with --atf-qos.",
    r"[Rr]eservation": "Check --atf-reservation.",
    r"[Pp]artition(?! combination)|permission denied": "Choose another with --atf-partition.",
    r"QOS policy|[Aa]ccount|\bQOS|\bAssoc": "Try --atf-account, --atf-qos or --atf-partition.",
}


class WorkFolderUnseen(CouldNotCheck):
    """A node cannot use the run's folder."""


class Holder(abc.ABC):
    def __init__(self, roster: Roster, request: Request, gate: Gate) -> None:
        self._roster = roster
        self._request = request
        self._gate = gate
        self._tasks: list[Task] | None = None
        self._holds: list[history.Hold] = []
        self._is_over = False
        if request.binds_gpus:
            self._expect_binding()

    def started(self: _Self) -> _Self:
        """Waits until every task has begun. Raises Refused if Slurm turns the request down."""
        self._wait(until_waiting=False)
        return self

    def is_waiting(self) -> bool:
        """Whether Slurm has considered the request and holds it back. False if it begins."""
        return not self._wait(until_waiting=True)

    @property
    def has_run(self) -> bool:
        """Whether any task has begun so far."""
        return bool(self._gate.reports())

    @property
    def tasks(self) -> list[Task]:
        """By rank. A job under sbatch or salloc has one, its script."""
        tasks = self.started()._tasks
        assert tasks is not None
        return tasks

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

    def _wait(self, *, until_waiting: bool) -> bool:
        """True once it has begun; false once it is seen to wait, if that ends the wait."""
        look = Backoff(first=0.03 if until_waiting else 0.5, longest=2)
        for waited in ticks(float("inf")):
            # Read first: a launcher that has just ended may have run its tasks.
            complaint = self._launcher_complaint()
            if self._has_started():
                return True
            if self._is_over:
                raise BadInput(f"{self} was ended before it began")
            if complaint is not None:
                raise explain(str(self), complaint)
            if look.is_due() and self._is_held_back(waited) and until_waiting:
                return self._has_started()
        raise AssertionError("unreachable")

    def _expect_binding(self) -> None:
        confined = [node for node in self._roster.nodes.values() if node.confines_devices]
        if confined and not self._gate.is_script:
            self._gate.ask_about({gpu.file for node in confined for gpu in node.gpus if gpu.file})

    def _has_started(self) -> bool:
        if self._tasks is None and not self._is_over and self._gate.all_have_reported():
            nodes = self._roster.nodes
            tasks = [
                Task(
                    node=nodes.get(env.get("SLURMD_NODENAME", "")),
                    rank=rank,
                    env=with_readable_gpus(env, nodes.get(env.get("SLURMD_NODENAME", ""))),
                    in_step=not self._gate.is_script,
                    _gate=self._gate,
                )
                for rank, env in self._gate.reports().items()
            ]
            self._holds = self._record_start(tasks)
            self._roster.history.holds += self._holds
            self._tasks = tasks
        return self._tasks is not None

    def _abandon(self) -> None:
        """From here on nothing is claimed about what it holds."""
        history.end(self._holds)
        self._is_over = True

    def _tell_to_end(self, exit_code: int = 0) -> None:
        self._abandon()
        self._gate.release(exit_code)

    def _wait_for_answer(self) -> None:
        """A task that answers has held its devices all along. One that is gone proves nothing."""
        look = Backoff(first=1, longest=3)
        for _ in ticks(ANSWER_TIMEOUT):
            if not self._gate.unreleased():
                return
            if look.is_due() and (disturbance := self._roster.disturbance()):
                raise CouldNotCheck(disturbance)
        silent = [task for task in self._tasks or () if task.rank in self._gate.unreleased()]
        where = ", ".join(map(str, silent))
        raise CouldNotCheck(f"{self} was lost: {where} did not answer for {ANSWER_TIMEOUT} s")

    @abc.abstractmethod
    def _launcher_complaint(self) -> str | None:
        """What srun or salloc wrote, once it has ended."""

    @abc.abstractmethod
    def _is_held_back(self, waited: float) -> bool:
        """Asks the controller. Raises if waiting any longer is hopeless."""

    @abc.abstractmethod
    def _record_start(self, tasks: list[Task]) -> list[history.Hold]: ...


def explain(what: str, complaint: str) -> AtfError:
    """The error for a submission that ended with this complaint instead of running."""
    complaint = complaint.strip() or "(it gave no reason)"
    if _WORK_FOLDER.search(complaint):
        return WorkFolderUnseen(
            f"{what} cannot use the work folder on its node. Name one that the nodes can read and "
            f"write with --atf-workdir. Slurm said: {complaint}"
        )
    launching = _BROKEN_LAUNCH.search(complaint) and not _TURNED_DOWN.search(complaint)
    if is_unreachable(complaint) and not launching:
        return ControllerDown(f"the controller does not answer: {complaint}")
    if launching:
        return CouldNotCheck(f"{what} could not be launched: {complaint}")
    for pattern, cure in _POLICY.items():
        if re.search(pattern, complaint):
            return Forbidden(f"the site does not allow {what}. {cure} Slurm said: {complaint}")
    return Refused(f"{what} was refused: {complaint}")
