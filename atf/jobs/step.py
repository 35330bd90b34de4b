"""A step, launched by srun from inside its job as a job script would."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from atf.errors import CouldNotCheck, Wrong
from atf.jobs.gate import Gate
from atf.jobs.holder import ANSWER_TIMEOUT, SHOW_AND_HOLD, Holder
from atf.jobs.task import Task
from atf.rules.history import Hold
from atf.rules.request import Request
from atf.slurm import queries
from atf.slurm.releases import supports

if TYPE_CHECKING:
    from atf.jobs.job import Job

# A waiting step is woken within a tenth of a second once there is room for it.
_HOPELESS_AFTER = 10
_LAUNCH_TIMEOUT = 60
_WAKING = "waking a step on a host that is no node"


class Step(Holder):
    """Made by `Job.step`."""

    def __init__(self, job: Job, request: Request, launcher: Task) -> None:
        roster = job._roster
        super().__init__(roster, request, Gate(roster.provider.workspace, is_script=False))
        self.job = job
        if job._request.binds_gpus:
            self._expect_binding()
        self._id: str | None = None
        self._srun = launcher.spawn(
            ["srun", *request.argv, f"--job-name={self._gate.name}", *self._gate.argv]
        )
        repeat = ["srun", f"--jobid={job.id}", *request.argv, "sh", "-c", SHOW_AND_HOLD]
        self._command = roster.history.note(repeat, background=True)

    @property
    def id(self) -> str:
        """As in `12.0`."""
        return str(self.started()._id)

    def release(self) -> None:
        """Lets the tasks exit, and waits until the step has ended."""
        self.started()
        if not self._is_over:
            self._roster.before_ending(["scancel", self.id])
            self._tell_to_end()
            self._wait_for_end()

    def __str__(self) -> str:
        return f"step {self._id or '`' + shlex.join(['srun', *self._request.argv]) + '`'}"

    def _tell_to_end(self, exit_code: int = 0) -> None:
        super()._tell_to_end(exit_code)
        if self._tasks is None:
            self._srun.terminate()

    def _wait_for_end(self) -> None:
        self._wait_for_answer()
        self._srun.wait(ANSWER_TIMEOUT)

    def _launcher_complaint(self) -> str | None:
        return self._srun.stderr if self._srun.has_ended else None

    def _is_held_back(self, waited: float) -> bool:
        records = queries.steps(self._roster.slurm, self.job.id)
        pending = sum(record.is_pending for record in records)
        # Waiting steps have no names. If as many wait as have not begun, this is one of them.
        unbegun = [
            step
            for step in self.job._steps
            if not (step._is_over or step._srun.has_ended or step.has_run)
            and step._gate.name not in {record.name for record in records}
        ]
        is_held_back = self in unbegun and pending >= len(unbegun)
        if waited > 1 and (disturbance := self._roster.disturbance()):
            raise CouldNotCheck(disturbance)
        said = self._srun.stderr.strip() or "nothing"
        if is_held_back and waited > _HOPELESS_AFTER:
            # One that came before the nodes had reported to a new controller is not woken.
            before = self._roster.provider.inventory.config.get("boot_time")
            if queries.config(self._roster.slurm).get("boot_time") != before:
                raise CouldNotCheck(f"{self} waits, and the controller has restarted in this run")
            raise Wrong(f"{self} should start, but waits for job {self.job.id}; srun said {said}")
        if waited > _LAUNCH_TIMEOUT:
            nodes = ", ".join(self.job.allocations)
            if not supports(self._roster.provider.inventory.version, _WAKING):
                said += f". This Slurm lacks {_WAKING}: submit from a node"
            raise CouldNotCheck(
                f"{self} did not begin on {nodes} in {waited:.0f} s; srun said {said}"
            )
        return is_held_back

    def _record_start(self, tasks: list[Task]) -> list[Hold]:
        self._id = f"{self.job.id}.{tasks[0].env.get('SLURM_STEP_ID')}"
        self._roster.history.annotate(self._command, f"step {self._id}")
        in_job = {hold.node: hold for hold in self.job._holds}
        if strays := [task for task in tasks if task.node not in in_job]:
            where = strays[0].env.get("SLURMD_NODENAME")
            raise Wrong(f"{self} runs on {where}, which is not a node of its job")
        return [
            Hold(self._id, node, self._request, here, job.allocation, job)
            for node, job in in_job.items()
            if (here := [task for task in tasks if task.node is node])
        ]
