"""Starts jobs and steps, and finds out what they were given. One that must wait is withdrawn."""

from __future__ import annotations

import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from atf.cluster.polling import Backoff
from atf.cluster.request import Request
from atf.errors import CouldNotCheck
from atf.explore import commands
from atf.explore.events import Event
from atf.explore.operations import Operation, Verb
from atf.explore.single import Run
from atf.explore.stage import Running, Stage
from atf.explore.tasks import variables, views_by_node
from atf.rules import counts, forecast, grants
from atf.rules.history import WAITS, Hold, Refusal
from atf.slurm import hostlist
from atf.slurm.commands import stop
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord
from atf.slurm.releases import silent_wait
from atf.waits.reasons import is_about_resources

_NO_ROOM = ("Priority", "BadConstraints")


class Launcher(Stage):
    def _run(self, operation: Operation, event: Event) -> None:
        result = self.sandbox.slurm.run(commands.launch(operation), cwd=self._tasks.folder)
        event.told, record = sorted(result.stdout.splitlines()), self._tasks.take_record()
        event.refusal = "" if result.ok else commands.refusal(result.stderr)
        if job_id := record.id if record else commands.job_id(result.stderr):
            nodes = self._await_end([Running(operation.name, job_id, operation.request)], 0.005)
            event.given = {operation.name: commands.given(record)} if record else {}
            record = record or self._console.job(job_id)
            event.history.violations += counts.returned(nodes, self.nodes, self.holds)
            event.allocations = list(record.allocations.values())
        run = Run(operation, record, event.told, event.refusal)
        run.enter(event.history, self.nodes, self._open, self._job_holds, self._fabric)

    def _forecast(self, operation: Operation, event: Event) -> None:
        name, said = operation.name, self.sandbox.slurm.run(commands.launch(operation)).stderr
        if not (found := commands.forecast(said)):
            event.refusal = commands.refusal(said)
            self._note_refusal(operation, event, was_alone=True)  # in time, every job ends
            return
        names, minutes = found
        event.given[name] = f"{names} in {minutes} minutes"
        nodes = (self.nodes[each] for each in hostlist.expand(names))
        job = [Hold(name, node, operation.request, (), Allocation()) for node in nodes]
        event.history.violations += forecast.violations(
            job, minutes, self._open, self._job_holds, self._fabric
        )

    def _race(self, operation: Operation, event: Event) -> None:
        argv, run = commands.launch(operation), self.sandbox.slurm.run
        with ThreadPoolExecutor(commands.RACERS) as pool:
            said = list(pool.map(lambda _: run(argv).stderr, range(commands.RACERS)))
        winners = []
        for number, text in enumerate(said, 1):
            if job_id := commands.job_id(text):
                winners.append(Running(f"{operation.name}{number}", job_id, operation.request))
                self._await_start(winners[-1], Event(operation, 0, history=event.history))
            else:
                commands.refusal(text)  # which raises if it is none
        event.jobs = [job.name for job in winners]
        if winners:
            self._check_returned(self._cancel(winners), event)

    def _submit(self, operation: Operation, event: Event) -> None:
        if job := self._hand_in(operation, event):
            if operation.verb is Verb.UPDATE:
                for command in commands.update(operation, job.id):
                    event.refusal = event.refusal or self._console.ask(command).strip()
            if event.refusal:
                self._cancel([job])
            else:
                self._await_start(job, event)
        self._note_refusal(operation, event)

    def _hand_in(self, operation: Operation, event: Event) -> Running | None:
        """The job, unless Slurm turns it down."""
        is_batch = operation.verb is not Verb.ALLOCATE
        if is_batch:
            self._tasks.prepare(operation.name)
        result = self.sandbox.slurm.run(commands.launch(operation), cwd=self._tasks.folder)
        if result.ok and (job_id := commands.job_id(result.stdout + result.stderr)):
            return Running(operation.name, job_id, operation.request, is_batch=is_batch)
        event.refusal = commands.refusal(result.stderr)
        return None

    def _await_start(self, job: Running, event: Event) -> None:
        inventory = self.sandbox.inventory
        silent_until = time.monotonic() + silent_wait(inventory.version, inventory.config)

        def is_decided() -> bool:
            record = self._console.job(job.id)
            has_no_room = record.reason in _NO_ROOM or is_about_resources(record.reason)
            return record.state != "PENDING" or has_no_room or time.monotonic() > silent_until

        if job.is_batch:
            self._wait(f"the scheduler to look at job {job.name}", is_decided, 0.2, 0.3)
        self._take_or_withdraw(job, self._console.job(job.id), event)

    def _take_or_withdraw(self, job: Running, record: JobRecord, event: Event) -> None:
        if record.state == "PENDING":
            event.refusal = f"{WAITS}, with Reason={record.reason}"
            self._cancel([job])
            return
        self.jobs[job.name] = job
        if job.is_batch:
            self._wait(f"the script of job {job.name}", lambda: bool(self._tasks.told(job.name)))
            event.told = self._tasks.told(job.name)
        event.given[job.name] = commands.given(record)
        event.allocations = list(record.allocations.values())
        views = views_by_node(event.told, self.nodes, in_step=False)
        job.holds = [
            Hold(job.name, self.nodes[name], job.request, views.get(name, []), given, record=record)
            for name, given in record.allocations.items()
        ]
        event.history.holds += job.holds
        if record.state != "RUNNING" or not job.holds:
            raise CouldNotCheck(f"cannot tell what job {job.name} was given:\n{record.text}")

    def _requeue(self, job: Running, event: Event) -> None:
        withdraw, *start_again = commands.requeue(job.id)
        self._console.do(withdraw)
        self._check_returned(self._await_end([job]), event)
        self._tasks.prepare(job.name)
        time.sleep(commands.REQUEUE_PAUSE)
        for command in start_again:
            self._console.do(command)
        self._await_start(job, event)
        self._note_refusal(job, event)

    def _shrink(self, job: Running, operation: Operation, event: Event) -> None:
        """It gives up one node, though not its first, on which its script runs."""
        gone = job.holds[1 + operation.request.number("drop") % (len(job.holds) - 1)]
        kept = [hold for hold in job.holds if hold is not gone]
        event.kept = [hold.node.name for hold in kept]
        result = self.sandbox.slurm.run(commands.shrink(job.id, event.kept), cwd=self._tasks.folder)
        if not result.ok:
            raise CouldNotCheck(str(result))
        nodes = self._await_end([job])
        # What it asked for in all no longer holds, and its record no longer has to say so.
        for name in ("nodes", "ntasks", "nodelist"):
            job.request = job.request.without(name)
        if job.request.per_job:
            left = sum(len(hold.allocation.gpus) for hold in kept)
            gpus = re.sub(r"\d+$", str(left), job.request.options["gpus"])
            job.request = Request({**job.request.options, "gpus": gpus})
        job.holds = [replace(hold, request=job.request, end=None, record=None) for hold in kept]
        self.jobs[job.name] = job
        self._check_kept([job], event)
        self._check_returned(nodes, event)

    def _start_step(self, job: Running, operation: Operation, event: Event) -> None:
        name, log = operation.name, self._tasks.prepare(operation.name)
        srun = self.sandbox.slurm.spawn(
            commands.launch(operation, job.id), log=log, cwd=self._tasks.folder
        )
        rivals = [hold for hold in self.holds if hold.job in job.holds]
        step = self.steps[name] = Running(name, "", operation.request, job=job, srun=srun)
        tasks, look = int(operation.request.options["ntasks"]), Backoff(first=0.15, longest=0.3)

        def is_decided() -> bool:
            if len(self._tasks.told(name)) >= tasks:
                return True
            if srun.poll() is not None:
                event.refusal = commands.refusal(log.read_text(errors="replace"))
            elif look.is_due() and self._console.is_waiting(job.id, srun.pid):
                event.refusal = WAITS
            return bool(event.refusal)

        self._wait(f"step {name} ({step.request}) to start", is_decided)
        if event.refusal:
            stop(srun)
            del self.steps[name]
            refusal = Refusal(name, step.request, event.refusal, True, job=job.holds, beside=rivals)
            event.history.refusals.append(refusal)
            return
        event.told = self._tasks.told(name)
        step.id = f"{job.id}.{variables(event.told[0])['SLURM_STEP_ID']}"
        views = views_by_node(event.told, self.nodes, in_step=True)
        step.holds = [
            Hold(name, hold.node, step.request, views[hold.node.name], hold.allocation, hold)
            for hold in job.holds
            if hold.node.name in views
        ]
        event.history.holds += step.holds
        event.history.violations += grants.within_nodes(job.holds, sorted(views))

    def _end_step(self, step: Running) -> None:
        def has_ended() -> bool:
            assert step.srun
            return step.srun.poll() is not None and not self._console.steps(step.id)

        self._tasks.release(step.name)
        self._wait(f"step {step.name} to end", has_ended)
        del self.steps[step.name]
