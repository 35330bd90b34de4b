"""Operations in which jobs contend for GPUs: preemption, the queue and reservations.

Each ends the jobs that it began, so that nothing is left to start at a time of Slurm's choosing.
"""

from __future__ import annotations

from collections.abc import Callable

from atf.cluster.polling import ticks
from atf.errors import CouldNotCheck
from atf.explore import commands
from atf.explore.events import Event
from atf.explore.launcher import Launcher
from atf.explore.operations import Operation
from atf.explore.stage import Running
from atf.rules import queue
from atf.rules.history import Hold
from atf.slurm.commands import user_name
from atf.slurm.gres import Allocation


class Contests(Launcher):
    @property
    def _preempt_mode(self) -> str:
        return self.sandbox.shape.settings.get("PreemptMode", "")

    def _preempt(self, operation: Operation, event: Event) -> None:
        """A job of a higher tier arrives. Whoever is cancelled or requeued for it stays away."""
        others = list(self.jobs.values())
        is_due = not others or "SUSPEND" not in self._preempt_mode  # which frees no GPU
        if job := self._hand_in(operation, event):
            self._let_start([job], commands.START_WAIT if is_due else commands.PLAN_WAIT)
            record = self._console.job(job.id)
        if victims := [each for each in others if not self._is_in(each, "RUNNING", "SUSPENDED")]:
            event.jobs = [each.name for each in victims]
            self._cancel(victims)
        if job:  # only now, since the victims held nothing beside it
            self._take_or_withdraw(job, record, event)
        spared = [each for each in others if each not in victims]
        self._check_kept(spared, event)
        urgent = operation.asking({**operation.request.options, "partition": commands.URGENT})
        self._note_refusal(urgent, event, was_alone=is_due)
        if job and not event.refusal:
            self._cancel([job])
        self._wait("jobs to resume", lambda: all(self._is_in(each, "RUNNING") for each in spared))
        self._check_returned(self._console.nodes(), event)

    def _queue(self, operation: Operation, event: Event) -> None:
        """Two like jobs arrive. If the first has to wait, all jobs that run make way for it."""
        others, asked = list(self.jobs.values()), commands.rivals(operation)
        pair = [job for each in asked if (job := self._hand_in(each, event))]
        if len(pair) == 1:
            raise CouldNotCheck(f"one of two like jobs was refused: {event.refusal}")
        if pair:
            self._watch_queue(pair[0], pair[1], others, event)
        self._note_refusal(asked[0], event, was_alone=not self.jobs)

    def _watch_queue(
        self, first: Running, second: Running, others: list[Running], event: Event
    ) -> None:
        look = self._console.job
        self._at_most(commands.PLAN_WAIT, lambda: look(first.id).fields["StartTime"] != "Unknown")
        waiter = Hold(first.name, next(iter(self.nodes.values())), first.request, (), Allocation())
        later, record = look(second.id), look(first.id)
        out_of_order = list(queue.in_order(waiter, record, later))
        running, holds = [look(job.id) for job in others], [h for j in others for h in j.holds]
        event.history.violations += queue.planned(waiter, record, running, holds)
        if record.state == "PENDING":
            if others:
                event.jobs = [job.name for job in others]
                self._cancel(others)
            self._let_start([first, second], commands.START_WAIT)
            later, record = look(second.id), look(first.id)
        event.history.violations += out_of_order or queue.in_order(waiter, record, later)
        self._take_or_withdraw(first, record, event)
        self._check_returned(self._cancel([second] if event.refusal else [second, first]), event)

    def _reserve(self, operation: Operation, event: Event) -> None:
        """Nodes are reserved for a request. It is made outside the reservation, then inside."""
        request, is_idle = operation.request, not self.jobs
        named = request.options.get("nodelist")
        event.reserved = [named] if named else list(self.nodes)[: request.number("nodes") or 1]
        said = self._console.ask(commands.reserve(event.reserved, user_name()))
        if "created" not in said:
            raise CouldNotCheck(f"cannot make a reservation: {said.strip()}")
        for each in commands.rivals(operation):
            event.refusal = ""
            if job := self._hand_in(each, event):
                self._await_start(job, event)
                event.history.violations += queue.reserved(job.holds, event.reserved)
                self._cancel([job])
        self._note_refusal(each, event, was_alone=is_idle)
        self._console.do(f"delete ReservationName={commands.RESERVATION}")
        self._check_returned(self._console.nodes(), event)

    def _is_in(self, job: Running, *states: str) -> bool:
        return self._console.job(job.id).state in states

    def _let_start(self, jobs: list[Running], seconds: float) -> None:
        """Until one of them starts. No reason that Slurm gives tells that none ever will."""
        self._at_most(seconds, lambda: not all(self._is_in(job, "PENDING") for job in jobs))

    def _at_most(self, seconds: float, is_done: Callable[[], bool]) -> None:
        for _ in ticks(seconds, first=0.2, longest=0.4):
            if is_done():
                return
