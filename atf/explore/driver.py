"""Performs operations on a sandbox, one at a time and each to its end, and judges the outcome."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from atf.checks.rules import Violation, judge
from atf.cluster.polling import Backoff, ticks
from atf.cluster.sandbox import Sandbox
from atf.cluster.shape import Shape
from atf.errors import BadInput, CouldNotCheck
from atf.explore import commands, promises
from atf.explore.console import Console
from atf.explore.events import Event
from atf.explore.operations import Operation, Verb
from atf.jobs.history import Hold
from atf.jobs.request import Request
from atf.jobs.view import View
from atf.slurm.commands import is_unreachable, stop
from atf.slurm.records import FINAL_STATES, JobRecord, NodeRecord, StepRecord

_PATIENCE = 30
_GRANT = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)
_TURNED_DOWN = re.compile(
    r"(?:allocate resources|allocate failed|submission failed|create step for job \d+): (.+)"
)
_NO_ROOM = ("Resources", "Priority", "BadConstraints")


class Rejected(BadInput):
    """Slurm does not accept the shape."""


@dataclass(eq=False)
class Running:
    """A job or a step."""

    name: str
    id: str
    request: Request
    holds: list[Hold] = field(default_factory=list)
    job: Running | None = None
    srun: subprocess.Popen[str] | None = None
    is_batch: bool = False
    is_suspended: bool = False


@contextlib.contextmanager
def driving(shape: Shape) -> Iterator[Driver]:
    """A driver of a fresh sandbox."""
    with Sandbox(shape) as sandbox, contextlib.closing(Console(sandbox.environment)) as console:
        driver = Driver(sandbox, console)
        try:
            yield driver
        finally:
            for step in driver.steps.values():
                assert step.srun
                step.srun.kill()
                step.srun.wait()


class Driver:
    def __init__(self, sandbox: Sandbox, console: Console) -> None:
        self.sandbox = sandbox
        self.nodes = sandbox.inventory.nodes
        self.jobs: dict[str, Running] = {}
        self.steps: dict[str, Running] = {}
        self._console = console
        self._folder = sandbox.workspace.path
        self._begun = time.monotonic()
        if troubles := [node.record.trouble for node in self.nodes.values() if node.record.trouble]:
            raise Rejected(f"Slurm rejects the configuration: {'; '.join(troubles)}")
        # Written by a process of its own: a file that a thread's fork holds open cannot be run.
        script = 'cat >"$0" && chmod +x "$0"'
        sandbox.slurm.run(
            ["sh", "-c", script, commands.TASK_FILE], input=commands.TASK, cwd=self._folder
        )

    @property
    def holds(self) -> list[Hold]:
        """What is held now."""
        return [hold for each in (*self.jobs.values(), *self.steps.values()) for hold in each.holds]

    def perform(self, operation: Operation) -> Event | None:
        """None if the operation has nothing to act upon, as happens while shrinking."""
        if not self._is_possible(operation):
            return None
        event = Event(operation, time.monotonic() - self._begun)
        try:
            self._dispatch(operation, event)
            self.sandbox.keeper.check()
        except CouldNotCheck:
            if not (crash := self._crash()):
                raise
            event.violations.append(crash)
        # All that is held overlaps now, and what has ended was judged while it was held.
        if operation.verb not in (Verb.CANCEL, Verb.CANCEL_ALL, Verb.END_STEP):
            event.violations[:0] = judge(self.holds)
        return event

    def is_idle(self) -> bool:
        """Cancels all jobs, and tells whether the nodes have everything back."""
        if self.jobs:
            self._cancel(list(self.jobs.values()))
        return not any(node.trouble or node.gres_in_use for node in self._node_records())

    def _is_possible(self, operation: Operation) -> bool:
        verb, job = operation.verb, self.jobs.get(operation.job)
        if verb in (Verb.RESTART, Verb.CANCEL_ALL):
            return bool(self.jobs)
        named = operation.request.options.get("nodelist")
        count = int(operation.request.options.get("nodes", 1))
        among = [hold.node.name for hold in job.holds] if job else list(self.nodes)
        if (named and named not in among) or count > len(among):
            return False
        if job is None:
            return verb in (Verb.ALLOCATE, Verb.SUBMIT)
        if job.is_suspended:
            return verb in (Verb.RESUME, Verb.CANCEL)
        return {
            Verb.RESUME: False,
            Verb.REQUEUE: job.is_batch,
            Verb.END_STEP: operation.name in self.steps,
        }.get(verb, True)

    def _dispatch(self, operation: Operation, event: Event) -> None:
        job = self.jobs.get(operation.job)
        match operation.verb:
            case Verb.ALLOCATE | Verb.SUBMIT:
                self._submit(operation, event)
            case Verb.CANCEL | Verb.CANCEL_ALL:
                jobs = [job] if job else list(self.jobs.values())
                event.jobs = [each.name for each in jobs]
                self._cancel(jobs)
                self._check_returned(event)
            case Verb.START_STEP if job:
                self._start_step(job, operation, event)
            case Verb.END_STEP:
                self._end_step(self.steps[operation.name])
            case Verb.SUSPEND | Verb.RESUME if job:
                self._console.do(f"{operation.verb.value} {job.id}")
                job.is_suspended = operation.verb is Verb.SUSPEND
                self._check_kept([job], event)
            case Verb.REQUEUE if job:
                self._requeue(job, event)
            case Verb.RESTART:
                self.sandbox.restart_controller()
                self._wait("the nodes to register", self._have_registered, longest=0.2)
                self._check_kept(list(self.jobs.values()), event)
                self._check_returned(event)

    def _submit(self, operation: Operation, event: Event) -> None:
        is_batch = operation.verb is Verb.SUBMIT
        if is_batch:
            self._prepare_task(operation.name)
        result = self.sandbox.slurm.run(commands.launch(operation), cwd=self._folder)
        granted = re.search(
            r"(?:^|Granted job allocation )(\d+)$", result.stdout + result.stderr, re.M
        )
        if result.ok and granted:
            job = Running(operation.name, granted[1], operation.request, is_batch=is_batch)
            self._await_start(job, event)
        else:
            event.refusal = _refusal(result.stderr)
        if event.refusal and not self.jobs:
            event.violations += promises.job_fits(operation, self.nodes, event.refusal)

    def _await_start(self, job: Running, event: Event) -> None:
        def is_decided() -> bool:
            return (record := self._record(job)).state != "PENDING" or record.reason in _NO_ROOM

        if job.is_batch:
            self._wait(f"the scheduler to look at job {job.name}", is_decided, longest=0.1)
        record = self._record(job)
        if record.state == "PENDING":
            event.refusal = f"it waits, with Reason={record.reason}"
            self._cancel([job])
            return
        self.jobs[job.name] = job
        if job.is_batch:
            self._wait(f"the script of job {job.name}", lambda: bool(self._told(job.name)))
            event.told = self._told(job.name)
        event.given[job.name] = _given(record)
        views = self._views(event.told, in_step=False)
        job.holds = [
            Hold(job.name, self.nodes[name], job.request, views.get(name, []), allocation)
            for name, allocation in record.allocations.items()
        ]
        if record.state != "RUNNING" or not job.holds:
            raise CouldNotCheck(f"cannot tell what job {job.name} was given:\n{record.text}")

    def _cancel(self, jobs: list[Running]) -> None:
        result = self.sandbox.slurm.run(["scancel", *(job.id for job in jobs)])
        if not result.ok:
            raise CouldNotCheck(str(result))
        for job in jobs:
            self._await_end(job, FINAL_STATES)

    def _requeue(self, job: Running, event: Event) -> None:
        withdraw, *start_again = commands.requeue(job.id)
        self._console.do(withdraw)
        self._await_end(job, frozenset({"PENDING"}))
        self._check_returned(event)
        self._prepare_task(job.name)
        time.sleep(commands.REQUEUE_PAUSE)
        for command in start_again:
            self._console.do(command)
        self._await_start(job, event)
        if event.refusal and not self.jobs:
            again = Operation(Verb.SUBMIT, job.name, job.request)
            event.violations += promises.job_fits(again, self.nodes, event.refusal)

    def _await_end(self, job: Running, states: frozenset[str]) -> None:
        self._wait(f"job {job.name} to end", lambda: self._record(job).state in states)
        self.jobs.pop(job.name, None)
        for step in [step for step in self.steps.values() if step.job is job]:
            assert step.srun
            stop(step.srun)
            del self.steps[step.name]

    def _start_step(self, job: Running, operation: Operation, event: Event) -> None:
        name, log = operation.name, self._prepare_task(operation.name)
        srun = self.sandbox.slurm.spawn(
            commands.launch(operation, job.id), log=log, cwd=self._folder
        )
        rivals = [hold for hold in self.holds if hold.job in job.holds]
        step = self.steps[name] = Running(name, "", operation.request, job=job, srun=srun)
        tasks, look = int(operation.request.options["ntasks"]), Backoff(first=0.06, longest=0.3)

        def is_decided() -> bool:
            if srun.poll() is not None:
                event.refusal = _refusal(log.read_text(errors="replace"))
            elif len(self._told(name)) < tasks and look.is_due() and self._is_pending(job, srun):
                event.refusal = "it waits"
            return bool(event.refusal) or len(self._told(name)) >= tasks

        self._wait(f"step {name} to start", is_decided, first=0.02)
        if event.refusal:
            stop(srun)
            del self.steps[name]
            event.violations += promises.step_fits(operation, job.holds, rivals, event.refusal)
            return
        event.told = self._told(name)
        step.id = f"{job.id}.{_variables(event.told[0])['SLURM_STEP_ID']}"
        views = self._views(event.told, in_step=True)
        step.holds = [
            Hold(name, hold.node, step.request, views[hold.node.name], hold.allocation, hold)
            for hold in job.holds
            if hold.node.name in views
        ]
        event.violations += promises.step_as_asked(step.holds, sorted(views), job.holds)

    def _end_step(self, step: Running) -> None:
        def has_ended() -> bool:
            assert step.srun
            return step.srun.poll() is not None and not self._steps(step.id)

        with os.fdopen(os.open(self._folder / f"{step.name}.hold", os.O_RDWR), "w") as pipe:
            pipe.write("\n" * len(self._told(step.name)))
        self._wait(f"step {step.name} to end", has_ended, first=0.01)
        del self.steps[step.name]

    def _check_returned(self, event: Event) -> None:
        records = self._node_records()
        event.used = " ".join(f"{node.name} {node.fields.get('GresUsed')}" for node in records)
        event.violations += promises.returned(records, self.nodes, self.holds)

    def _check_kept(self, jobs: list[Running], event: Event) -> None:
        for job in jobs:
            record = self._record(job)
            if record.state not in ("RUNNING", "SUSPENDED"):
                raise CouldNotCheck(f"job {job.name} is {record.state}, though nothing ended it")
            event.given[job.name] = _given(record)
            event.violations += promises.kept(job.holds, record.allocations)

    def _crash(self) -> Violation | None:
        daemons = ("slurmctld", *self.nodes)
        if not (ended := [name for name in daemons if self.sandbox.keeper.has_ended(name)]):
            return None
        text = f"the daemon {ended[0]} ended. {self.sandbox.keeper.last_words(ended[0])}"
        return Violation("crash", text, ())

    def _record(self, job: Running) -> JobRecord:
        answer = self._console.ask(f"show job {job.id}")
        if not (records := JobRecord.parse_all(answer)):
            raise CouldNotCheck(f"the controller does not know job {job.name}: {answer.strip()}")
        return records[0]

    def _steps(self, job_or_step_id: str) -> list[StepRecord]:
        return StepRecord.parse_all(self._console.ask(f"show step {job_or_step_id}"))

    def _node_records(self) -> list[NodeRecord]:
        records = NodeRecord.parse_all(self._console.ask("show node"))
        if len(records) < len(self.nodes):
            raise CouldNotCheck("the controller does not list all of its nodes")
        return records

    def _is_pending(self, job: Running, srun: subprocess.Popen[str]) -> bool:
        # The record of a step that has given up waiting lingers, so the process id must match.
        waiting = (step.fields["SrunHost:Pid"] for step in self._steps(job.id) if step.is_pending)
        return any(owner.endswith(f":{srun.pid}") for owner in waiting)

    def _have_registered(self) -> bool:
        return not any(
            node.trouble or node.fields["SlurmdStartTime"] == "None"
            for node in self._node_records()
        )

    def _prepare_task(self, name: str) -> Path:
        """Makes the files of a job's script or a step's tasks. Returns the one for srun's words."""
        (self._folder / f"{name}.hold").unlink(missing_ok=True)
        os.mkfifo(self._folder / f"{name}.hold")
        for suffix in ("told", "log"):
            (self._folder / f"{name}.{suffix}").write_text("")
        return self._folder / f"{name}.log"

    def _told(self, name: str) -> list[str]:
        return sorted((self._folder / f"{name}.told").read_text().split("\n")[:-1])

    def _views(self, told: list[str], *, in_step: bool) -> dict[str, list[View]]:
        views: dict[str, list[View]] = {}
        for rank, env in enumerate(map(_variables, told)):
            node = env["SLURMD_NODENAME"]
            views.setdefault(node, []).append(View(self.nodes[node], rank, env, in_step))
        return views

    def _wait(
        self, what: str, is_done: Callable[[], bool], first: float = 0.005, longest: float = 0.05
    ) -> None:
        for _ in ticks(_PATIENCE, first, longest):
            if is_done():
                return
            self.sandbox.keeper.check()
        raise CouldNotCheck(f"waited {_PATIENCE} s in vain for {what}")


def _refusal(complaint: str) -> str:
    """Why Slurm turned a request down. Any other failure says nothing about scheduling."""
    reason = _TURNED_DOWN.search(complaint)
    if not reason or is_unreachable(complaint):
        raise CouldNotCheck(f"a launch failed: {complaint.strip() or 'it gave no reason'}")
    return reason[1].strip()


def _given(record: JobRecord) -> str:
    return " ".join(f"{nodes} GRES={gres}" for nodes, gres in _GRANT.findall(record.text))


def _variables(line: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in line.split())}
