"""A step, launched by srun from inside its job as a job script would."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from atf.cluster.request import Request
from atf.errors import CouldNotCheck, NeverStarts, Wrong
from atf.jobs.job_or_step import ANSWER_TIMEOUT, SHOW_AND_HOLD, Group, JobOrStep
from atf.jobs.state import Phase
from atf.jobs.task import Task
from atf.rules.history import Hold
from atf.slurm import queries
from atf.slurm.releases import WAKING, supports

# A waiting step is woken within a tenth of a second once there is room for it.
_HOPELESS_AFTER = 10
_LAUNCH_TIMEOUT = 60


class Step(JobOrStep):
    """Made by `Job.step`."""

    def __init__(
        self, group: Group, job: JobOrStep, request: Request, siblings: Sequence[Step]
    ) -> None:
        super().__init__(group, request, group.new_gate(is_script=False))
        self.job = job
        self._siblings = siblings
        if job.request.binds_gpus:
            self._expect_binding()
        self.srun = job.tasks[0].spawn(
            ["srun", *request.argv, f"--job-name={self.gate.name}", *self.gate.argv]
        )
        self.gate.follow(job.gate)
        repeat = ["srun", f"--jobid={job.known_id}", *request.argv, "sh", "-c", SHOW_AND_HOLD]
        self._command = group.history.note(repeat, background=True)

    @property
    def id(self) -> str:
        """As in `12.0`."""
        return str(self.started().known_id)

    def release(self) -> None:
        """Lets the tasks exit, and waits until the step has ended."""
        if self.started().phase is Phase.HOLDING:
            self._group.before_ending(["scancel", self.id])
            self.dismiss()
            self.wait_for_end()

    def tell_to_end(self) -> None:
        """Like `dismiss`, but a step that still waits gives up."""
        self.dismiss()
        if self.phase is Phase.WAITING:
            self.leave(Phase.ABANDONED)
            self.srun.terminate()

    def wait_for_end(self) -> None:
        self.wait_for_answer()
        self.srun.wait(ANSWER_TIMEOUT)
        self.leave(Phase.ENDED)

    def __str__(self) -> str:
        return f"step {self.known_id or '`' + shlex.join(['srun', *self.request.argv]) + '`'}"

    def _complaint(self) -> str | None:
        return self.srun.stderr if self.srun.has_ended else None

    def _is_held_back(self, waited: float) -> bool:
        provider, job_id = self._group.provider, str(self.job.known_id)
        records = queries.steps(provider.slurm, job_id)
        pending = sum(record.is_pending for record in records)
        # Waiting steps have no names. If as many wait as have not begun, this is one of them.
        unbegun = [
            step
            for step in self._siblings
            if step.phase is Phase.WAITING
            and not (step.srun.has_ended or step.has_run)
            and step.gate.name not in {record.name for record in records}
        ]
        is_held_back = self in unbegun and pending >= len(unbegun)
        if waited > 1 and (disturbance := self._group.disturbance()):
            raise CouldNotCheck(disturbance)
        said = self.srun.stderr.strip() or "nothing"
        if is_held_back and waited > _HOPELESS_AFTER:
            # One that came before the nodes had reported to a new controller is not woken.
            before = provider.inventory.config.get("boot_time")
            if queries.config(provider.slurm).get("boot_time") != before:
                raise CouldNotCheck(f"{self} waits, and the controller has restarted in this run")
            raise NeverStarts(f"{self} should start, but waits for job {job_id}; srun said {said}")
        if waited > _LAUNCH_TIMEOUT:
            nodes = ", ".join(hold.node.name for hold in self.job.holds)
            if not supports(provider.inventory.version, WAKING):
                said += f". This Slurm lacks {WAKING}: submit from a node"
            raise CouldNotCheck(
                f"{self} did not begin on {nodes} in {waited:.0f} s; srun said {said}"
            )
        return is_held_back

    def _record_start(self, tasks: list[Task]) -> list[Hold]:
        self.known_id = f"{self.job.known_id}.{tasks[0].env.get('SLURM_STEP_ID')}"
        self._group.history.annotate(self._command, f"step {self.known_id}")
        in_job = {hold.node: hold for hold in self.job.holds}
        if strays := [task for task in tasks if task.node not in in_job]:
            where = strays[0].env.get("SLURMD_NODENAME")
            raise Wrong(f"{self} runs on {where}, which is not a node of its job")
        return [
            Hold(self.known_id, node, self.request, here, job.allocation, job)
            for node, job in in_job.items()
            if (here := [task for task in tasks if task.node is node])
        ]
