"""A job under sbatch, srun or salloc."""

from __future__ import annotations

import dataclasses
import shlex
import subprocess
from typing import TYPE_CHECKING

from atf.cluster.polling import happens, ticks
from atf.errors import BadInput, CouldNotCheck, NotApplicable, Wrong
from atf.jobs.gate import Gate
from atf.jobs.holder import ANSWER_TIMEOUT, Holder, explain
from atf.jobs.queue_watch import QueueWatch
from atf.jobs.step import Step
from atf.jobs.task import Task
from atf.rules.history import Hold
from atf.rules.request import Option, Request
from atf.slurm import queries
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord

if TYPE_CHECKING:
    from atf.jobs.roster import Roster


class Job(Holder):
    """Made by `Cluster.sbatch`, `srun` or `salloc`. It holds what it gets until it is released."""

    def __init__(self, roster: Roster, command: str, request: Request, gate: Gate) -> None:
        super().__init__(roster, request, gate)
        self.command = command
        """`sbatch`, `srun` or `salloc`."""
        self._id: str | None = None
        self._launcher: subprocess.Popen[str] | None = None
        self._noted: int | None = None
        self._component: int | None = None
        self._steps: list[Step] = []
        self._record: JobRecord | None = None
        self._endings_before = roster.endings
        self._watch = QueueWatch(self)
        self._is_suspended = False
        self._is_released = False
        self._ending: str | None = None

    @property
    def id(self) -> str:
        """As Slurm's commands take it: `12`, or `12_0` in an array, or `12+1` for a component."""
        return self._id or self.record.id

    @property
    def record(self) -> JobRecord:
        """What the controller says of the job now."""
        for _ in ticks(ANSWER_TIMEOUT, first=0.02, longest=1):
            complaint = self._launcher_complaint()
            if record := self._find_record():
                return record
            if self._id:
                break
            if complaint is not None:
                raise explain(str(self), complaint)
        raise CouldNotCheck(f"the controller does not know {self}")

    @property
    def state(self) -> str:
        return self.record.state

    @property
    def allocations(self) -> dict[str, Allocation]:
        """What the controller gave the job, by the name of the node."""
        return {hold.node.name: hold.allocation for hold in self.started()._holds}

    @property
    def allocation(self) -> Allocation:
        """What the controller gave the job on its only node."""
        if len(self.allocations) != 1:
            raise BadInput(f"{self} has {len(self.allocations)} nodes: look at its `allocations`")
        return next(iter(self.allocations.values()))

    def pending_reason(self) -> str:
        """Why the job waits, once the scheduler has said. Raises Wrong if it does not wait."""
        for _ in ticks(self._roster.provider.site.queue_wait, first=0.05, longest=1):
            record = self.record
            if record.state != "PENDING":
                raise Wrong(f"{self} should wait, but is {record.state}")
            if record.reason != "None":
                return record.reason
        raise CouldNotCheck(f"the scheduler has not looked at {self}")

    def step(self, **options: Option) -> Step:
        """Has the job's script call srun with these options. Does not wait for the step."""
        request = Request.of(het_group=self._component, **options)
        if "cpus" in options and not request.has("ntasks", "ntasks-per-node", "ntasks-per-gpu"):
            # One task a node. Left to itself, srun starts as many as fill the job's CPUs.
            nodes = request.options.get("nodes", str(len(self.allocations)))
            request = request.with_defaults({"ntasks": nodes})
        self._steps.append(Step(self, request, self.tasks[0]))
        return self._steps[-1]

    def work(self) -> list[Task]:
        """The job's tasks under srun. Otherwise those of a plain `srun`, launched now."""
        return self.tasks if self.command == "srun" else self.step().tasks

    def release(self, exit_code: int = 0) -> None:
        """Ends the job's steps, lets its script exit, and waits until the job has ended."""
        self.started()
        if not self._is_over:
            self._roster.before_ending(["scancel", self.id])
            self._roster.release([self], exit_code)

    def cancel(self) -> None:
        """Calls scancel, and waits until the job has ended."""
        self._roster.before_ending(["scancel", self.id])
        self._roster.cancel([self])

    def suspend(self) -> None:
        """Needs an operator's rights; without them the test is skipped."""
        self._control("suspend")
        self._is_suspended = True

    def resume(self) -> None:
        self._control("resume")
        self._is_suspended = False

    def requeue(self) -> None:
        """Sends a batch job of `requeue=True` back to the queue, where it stays held."""
        self.started()
        self._roster.before_ending(None)
        for holder in (*self._steps, self):
            holder._abandon()
        self._control("requeuehold")
        if not any(self.state == "PENDING" for _ in ticks(ANSWER_TIMEOUT, 0.02, 1)):
            raise CouldNotCheck(f"{self} is still {self.state} after it was requeued")

    def __str__(self) -> str:
        return f"job {self._id or '`' + shlex.join([self.command, *self._request.argv]) + '`'}"

    @property
    def _should_be_running(self) -> bool:
        # One that was released runs until it answers.
        return not self._is_over or (self._is_released and bool(self._gate.unreleased()))

    def _tell_to_end(self, exit_code: int = 0) -> None:
        self._is_released = True
        super()._tell_to_end(exit_code)

    def _control(self, verb: str) -> None:
        argv = ["scontrol", verb, self.started().id]
        self._roster.history.note(argv)
        result = self._roster.slurm.run(argv)
        if "permission denied" in result.stderr + result.stdout:
            raise NotApplicable(f"this user may not {verb} jobs")
        if not result.ok:
            raise CouldNotCheck(str(result))

    def _identify(self, job_id: str) -> None:
        if self._id is None and self._noted is not None:
            self._roster.history.annotate(self._noted, f"job {job_id}")
        self._id = self._id or job_id

    def _find_record(self) -> JobRecord | None:
        slurm = self._roster.slurm
        if self._id is None:
            for row in queries.queue(slurm, "--states=all", f"--name={self._gate.name}"):
                self._identify(row.id)
        records = queries.jobs(slurm, self._id) if self._id else []
        self._record = records[0] if records else self._record
        return records[0] if records else None

    def _wait(self, *, until_waiting: bool) -> bool:
        self._watch = QueueWatch(self)
        return super()._wait(until_waiting=until_waiting)

    def _is_held_back(self, waited: float) -> bool:
        return self._watch.is_held_back(waited)

    def _launcher_complaint(self) -> str | None:
        has_ended = self._launcher is not None and self._launcher.poll() is not None
        return self._gate.read("log") if has_ended else None

    def _wait_for_launcher(self) -> None:
        """It usually ends just after its job does, and is cheaper to watch than the controller."""
        happens(lambda: self._launcher is None or self._launcher.poll() is not None, 1)

    def _record_start(self, tasks: list[Task]) -> list[Hold]:
        self._identify(tasks[0].env["SLURM_JOB_ID"])
        provider = self._roster.provider
        provider.queue_patience.regain()
        provider.has_run_a_job = True
        if self.command == "salloc":
            tasks[0] = dataclasses.replace(tasks[0], node=None)
        record = self.record
        if record.state not in ("RUNNING", "CONFIGURING"):
            raise CouldNotCheck(f"{self} on {', '.join(record.nodes)} is {record.state} already")
        if not record.allocations:
            raise CouldNotCheck(f"cannot tell what {self} was given:\n{record.text}")
        ran_on = {task.env.get("SLURMD_NODENAME") for task in tasks if self.command != "salloc"}
        if not self._component and not ran_on <= set(record.allocations):
            raise Wrong(f"{self} runs on {ran_on}, but was given {set(record.allocations)}")
        holds = []
        for name, allocation in record.allocations.items():
            if name not in self._roster.nodes:
                raise CouldNotCheck(f"{self} was given {name}, which is not a node of this run")
            node = self._roster.nodes[name]
            here = [task for task in tasks if task.node is node and not self._component]
            holds.append(Hold(self.id, node, self._request, here, allocation))
        return holds
