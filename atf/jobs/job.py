"""A job under sbatch, srun or salloc."""

from __future__ import annotations

import dataclasses
import math
import re
import shlex
import subprocess
import time
from collections.abc import Callable

from atf.cluster.node import WHOLE_NODES
from atf.cluster.polling import ticks
from atf.cluster.request import Option, Request
from atf.errors import BadInput, BarredAtLimit, CouldNotCheck, Excused, NotApplicable, Wrong
from atf.jobs import neighbours
from atf.jobs.gate import Gate
from atf.jobs.job_or_step import ANSWER_TIMEOUT, Group, JobOrStep
from atf.jobs.queue_watch import QueueWatch
from atf.jobs.state import Phase
from atf.jobs.step import Step
from atf.jobs.task import Task
from atf.rules.history import Hold
from atf.slurm import answers, queries
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord

_EXACT_BY_CPUS = "an --exact implied by --cpus-per-task"
_TOO_MANY_JOBS = re.compile(r"MaxSubmitJob|GrpSubmitJob")


class Job(JobOrStep):
    """Made by `Cluster.sbatch`, `srun` or `salloc`. It holds what it gets until it is released."""

    def __init__(
        self, group: Group, command: str, request: Request, gate: Gate, *, as_typed: bool
    ) -> None:
        super().__init__(group, request, gate)
        self.command = command
        """`sbatch`, `srun` or `salloc`."""
        self.as_typed = as_typed
        self.steps: list[Step] = []
        self.component: int | None = None
        self.launcher: subprocess.Popen[str] | None = None
        self.relaunch: Callable[[], None] | None = None
        self.noted: int | None = None
        """The place of its command in the history."""
        self.outside_route: str | None = None
        """Why its request cannot be put in the form that the site demands, if so."""
        self.last_record: JobRecord | None = None
        self._slurm = group.provider.slurm
        self._seen_running = 0.0
        self._endings_before = group.endings
        self._watch = QueueWatch(group, self)

    @property
    def id(self) -> str:
        """As Slurm's commands take it: `12`, or `12_0` in an array, or `12+1` for a component."""
        return self.known_id or self.record.id

    @property
    def record(self) -> JobRecord:
        """What the controller says of the job now."""
        for _ in ticks(ANSWER_TIMEOUT, first=0.02, longest=1):
            complaint = self._complaint()
            if record := self.find_record():
                return record
            if self.known_id:
                break
            if complaint is not None:
                self.turned_away(answers.read(complaint))
        raise CouldNotCheck(f"the controller does not know {self}")

    @property
    def state(self) -> str:
        return self.record.state

    @property
    def allocations(self) -> dict[str, Allocation]:
        """What the controller gave the job, by the name of the node."""
        return {hold.node.name: hold.allocation for hold in self.started().holds}

    @property
    def allocation(self) -> Allocation:
        """What the controller gave the job on its only node."""
        if len(self.allocations) != 1:
            raise BadInput(f"{self} has {len(self.allocations)} nodes: look at its `allocations`")
        return next(iter(self.allocations.values()))

    def pending_reason(self) -> str:
        """Why the job waits, once the scheduler has said. Raises Wrong if it does not wait."""
        for _ in ticks(self._group.provider.site.queue_wait, first=0.05, longest=1):
            record = self.record
            if record.state != "PENDING":
                raise Wrong(f"{self} should wait, but is {record.state}")
            if record.reason != "None":
                return record.reason
        raise CouldNotCheck(f"the scheduler has not looked at {self}")

    def step(self, **options: Option) -> Step:
        """Has the job's script call srun with these options. Does not wait for the step."""
        request = Request.of(het_group=self.component, **options)
        if "cpus" in options and not request.has("ntasks", "ntasks-per-node", "ntasks-per-gpu"):
            # One task a node. Left to itself, srun starts as many as fill the job's CPUs.
            nodes = request.options.get("nodes", str(len(self.allocations)))
            request = request.with_defaults({"ntasks": nodes})
        provider = self._group.provider
        request = request.with_defaults(provider.site.container)
        request = provider.route_to(provider.nodes_of(self.request)).form.of_step(
            request, self.request
        )
        if "cpus" in options and not self.started().holds[0].node.supports(_EXACT_BY_CPUS):
            request = request.with_defaults({"exact": ""})
        self.steps.append(Step(self._group, self.started(), request, self.steps))
        return self.steps[-1]

    def work(self) -> list[Task]:
        """The job's tasks under srun. Otherwise those of a plain `srun`, launched now."""
        return self.tasks if self.command == "srun" else self.step().tasks

    def release(self, exit_code: int = 0) -> None:
        """Ends the job's steps, lets its script exit, and waits until the job has ended."""
        if self.started().phase in (Phase.HOLDING, Phase.SUSPENDED):
            self._group.before_ending(["scancel", self.id])
            self._group.release([self], exit_code)

    def cancel(self) -> None:
        """Calls scancel, and waits until the job has ended."""
        self._group.before_ending(["scancel", self.id])
        self._group.cancel([self])

    def suspend(self) -> None:
        """Needs an operator's rights; without them the test is skipped."""
        self._control("suspend")
        self.phase = self.phase.to(Phase.SUSPENDED)

    def resume(self) -> None:
        self._control("resume")
        self.phase = self.phase.to(Phase.HOLDING)

    def requeue(self) -> None:
        """Sends a batch job of `requeue=True` back to the queue, where it stays held."""
        self.started()
        self._group.before_ending(None)
        for holder in (*self.steps, self):
            holder.leave(Phase.ABANDONED)
        self._control("requeuehold")
        if not any(self.state == "PENDING" for _ in ticks(ANSWER_TIMEOUT, 0.02, 1)):
            raise CouldNotCheck(f"{self} is still {self.state} after it was requeued")

    def preempted(self) -> Job:
        """Waits until Slurm has cancelled, requeued or suspended the job for another.

        Call it once that other job has started. Raises Wrong if this one goes on running.
        """
        self.started()
        for _ in ticks(ANSWER_TIMEOUT, first=0.05, longest=1):
            record = self.record
            was_chosen = record.fields.get("PreemptTime", "None") != "None"
            if record.state in ("PREEMPTED", "SUSPENDED", "PENDING", "REQUEUED") or (
                was_chosen and record.state != "RUNNING"
            ):
                if record.state != "SUSPENDED":  # which keeps its devices
                    self.disown()
                self.phase = self.phase.to(Phase.PREEMPTED)
                self._group.before_ending(None)
                return self
        raise Wrong(f"{self} should have been preempted, but is {record.state}")

    def was_changed_to(self, **options: Option) -> None:
        """For after `scontrol update`: what the waiting job now asks for."""
        self.request = Request.of(**options)
        self._endings_before = -1  # the reason that it has now was given for the old request

    def disown(self) -> None:
        """For a job that Slurm ended: it held its devices only while it was seen to run."""
        for hold in (hold for holder in (self, *self.steps) for hold in holder.holds):
            last = min(hold.end or self._seen_running, self._seen_running)
            hold.end = max(last, math.nextafter(hold.start, math.inf))

    def __str__(self) -> str:
        return f"job {self.known_id or '`' + shlex.join([self.command, *self.request.argv]) + '`'}"

    def identify(self, job_id: str) -> None:
        if self.known_id is None and self.noted is not None:
            self._group.history.annotate(self.noted, f"job {job_id}")
        self.known_id = self.known_id or job_id

    def find_record(self) -> JobRecord | None:
        if self.known_id is None:
            for row in queries.queue(self._slurm, "--states=all", f"--name={self.gate.name}"):
                self.identify(row.id)
        asked = time.monotonic()
        records = queries.jobs(self._slurm, self.known_id, own=True) if self.known_id else []
        if records:
            self.keep(records[0], asked)
        return records[0] if records else None

    def keep(self, record: JobRecord, asked: float) -> None:
        self.last_record = record
        if record.state == "RUNNING":
            self._seen_running = asked

    def turned_away(self, answer: answers.Answer) -> None:
        if answer.kind is answers.AnswerKind.NOT_ANSWERED and self.relaunch and not self.known_id:
            relaunch, self.relaunch = self.relaunch, None
            return relaunch()
        provider = self._group.provider
        expect, said = provider.site.expect, answer.text
        if expect and (policy := expect.barring(self.request.options, said)):
            raise Excused(
                f"{expect.path.name} says that the site refuses {policy}. Slurm said: {said}"
            )
        if answer.kind is answers.AnswerKind.FORBIDDEN:
            why, jobs = self.outside_route, self._group.jobs
            if _TOO_MANY_JOBS.search(said) and neighbours.fill_the_users_limit(provider, jobs):
                why = "needs more jobs at once than MaxSubmitJobs allows"
            if why:
                raise BarredAtLimit(f"{why}. Slurm said: {said}", words=answer.reason)
        return super().turned_away(answer)

    def _control(self, verb: str) -> None:
        argv = ["scontrol", verb, self.started().id]
        self._group.history.note(argv)
        result = self._slurm.run(argv)
        if not result.ok and "permission denied" in result.stderr + result.stdout:
            raise NotApplicable(f"this user may not {verb} jobs")
        if not result.ok:
            raise CouldNotCheck(str(result))

    def _wait(self, *, until_waiting: bool) -> bool:
        self._watch = QueueWatch(self._group, self)
        return super()._wait(until_waiting=until_waiting)

    def _is_held_back(self, waited: float) -> bool:
        record = self.find_record()
        if record is None or record.state != "PENDING":
            self._watch.check_launch(record, waited, is_batch=self.launcher is None)
            return False
        # A reason from before the test last freed something says nothing about now.
        return self._watch.finds_no_room(record, waited) and (
            self._watch.has_seen_a_pass or self._endings_before == self._group.endings
        )

    def _complaint(self) -> str | None:
        has_ended = self.launcher is not None and self.launcher.poll() is not None
        return self.gate.read("log") if has_ended else None

    def _record_start(self, tasks: list[Task]) -> list[Hold]:
        self.identify(tasks[0].env["SLURM_JOB_ID"])
        provider = self._group.provider
        provider.queue_patience.regain()
        provider.has_run_a_job = True
        if self._is_dismissed:  # it may be gone by now, and only had to run
            return []
        if self.command == "salloc":
            tasks[0] = dataclasses.replace(tasks[0], node=None)
        # Only a record from after the gate's report shows that the two are of the same run.
        is_fresh = self._seen_running > self.gate.reported_at
        record = self.last_record if is_fresh and self.last_record else self.record
        if record.state not in ("RUNNING", "CONFIGURING"):
            raise CouldNotCheck(f"{self} on {', '.join(record.nodes)} is {record.state} already")
        if not record.allocations:
            raise CouldNotCheck(f"cannot tell what {self} was given:\n{record.text}")
        ran_on = {task.env.get("SLURMD_NODENAME") for task in tasks if self.command != "salloc"}
        if not self.component and not ran_on <= set(record.allocations):
            raise Wrong(f"{self} runs on {ran_on}, but was given {set(record.allocations)}")
        holds, partition, request = [], record.fields.get("Partition", ""), self.request
        settings = provider.inventory.all_partitions.get(partition, {}).items()
        if request.has("partition") and not settings.isdisjoint(WHOLE_NODES):
            request = request.with_defaults({"exclusive": ""})
        for name, allocation in record.allocations.items():
            if not (node := provider.inventory.nodes.get(name)):
                raise CouldNotCheck(f"{self} was given {name}, which is not a node of this run")
            node.learn_types(allocation.gpu_types)
            here = [task for task in tasks if task.node is node and not self.component]
            # A node has the defaults of its route's partition, and no others.
            known = record if provider.route_to([node]).partition == partition else None
            holds.append(Hold(self.id, node, request, here, allocation, record=known))
        return holds
