"""Performs operations on a sandbox, one at a time and each to its end, and judges the outcome."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from atf.cluster import fit
from atf.cluster.shape import Shape
from atf.errors import CouldNotCheck
from atf.explore import commands
from atf.explore.console import Console
from atf.explore.contests import Contests
from atf.explore.events import Event
from atf.explore.operations import BEGINNINGS, CONTESTS, RESTARTS, Operation, Verb
from atf.judge import judge
from atf.rules import alike, books, choice, counts, daemons
from atf.rules.alike import Attempt
from atf.rules.history import History, Hold
from atf.rules.violation import Rule, Violation
from atf.sandbox.programs import Prefix
from atf.sandbox.provider import Sandbox
from atf.slurm.gres import Allocation

_ATTEMPTS = (Verb.ALLOCATE, Verb.SUBMIT, Verb.RUN, Verb.REQUEUE, Verb.START_STEP)
_Driver = TypeVar("_Driver", bound="Driver")


@contextlib.contextmanager
def driving(shape: Shape, prefix: Prefix | None = None) -> Iterator[Driver]:
    """A driver of a fresh sandbox."""
    with Sandbox(shape, prefix=prefix) as sandbox, driving_on(sandbox, Driver) as driver:
        yield driver


@contextlib.contextmanager
def driving_on(sandbox: Sandbox, kind: type[_Driver]) -> Iterator[_Driver]:
    with contextlib.closing(Console(sandbox.environment)) as console:
        driver = kind(sandbox, console)
        try:
            yield driver
        finally:
            for step in driver.steps.values():
                assert step.srun
                step.srun.kill()
                step.srun.wait()


class Driver(Contests):
    def perform(self, operation: Operation) -> Event | None:
        """None if the operation has nothing to act upon, as happens while shrinking."""
        if not self._is_possible(operation):
            return None
        history, before = History(self.sandbox.inventory.version), self.holds
        event = Event(operation, time.monotonic() - self._begun, history=history)
        failure = None
        try:
            self._dispatch(operation, event)
            self.sandbox.keeper.check()
        except CouldNotCheck as error:
            failure = error
        said = daemons.violations(self.sandbox.logs.crashes(), self.sandbox.logs.new_errors())
        if failure and not said:
            raise failure
        new = list(history.holds)
        if new:  # what began earlier has been judged, but for its meeting with these
            history.holds[:0] = [hold for hold in before if hold.overlaps(new[0].start)]
        event.violations = judge(history, listed={}).violations
        # Where a plainer rule is broken, these would only say the same in other words.
        if failure or not event.violations:
            in_context = [] if failure else list(self._in_context(operation, new, before))
            event.violations = in_context or [self._put_down_to(operation, each) for each in said]
            history.violations += event.violations
        event.ended = tuple(self._ended)
        if not self.jobs:
            self._ended.clear()
        return event

    def _put_down_to(self, operation: Operation, said: Violation) -> Violation:
        """A complaint that comes with a new job is about its request."""
        if said.rule is Rule.CRASH or operation.verb not in BEGINNINGS:
            return said
        node = next(iter(self.nodes.values()))
        return replace(
            said, holds=(Hold(operation.name, node, operation.request, (), Allocation()),)
        )

    def _in_context(
        self, operation: Operation, new: Sequence[Hold], before: Sequence[Hold]
    ) -> Iterator[Violation]:
        """Judges a grant or a refusal by what else there is, and by what like requests came to."""
        verb, name, job = operation.verb, operation.name, self.jobs.get(operation.job)
        if verb is Verb.CANCEL_ALL:  # a scenario ends, and the next is to stand by itself
            self._attempts.clear()
        if verb not in _ATTEMPTS or self._has_suspended:
            return
        if verb is Verb.START_STEP and job:
            rivals = [hold for hold in before if hold.job in job.holds]
            nodes = [hold.node for hold in job.holds]
            attempt = Attempt(name, operation.request, nodes, rivals, new, job.holds)
        else:
            own = [hold for hold in before if hold.holder == name]
            beside = [hold for hold in before if not hold.job and hold not in own]
            holds = [hold for hold in new if not hold.job]
            request = own[0].request if own else operation.request
            attempt = Attempt(name, request, self._open, beside, holds)
            yield from [*books.within_nodes(holds, beside), *books.in_total(holds)]
            if holds and not self._preempt_mode:
                yield from choice.violations(holds, self._open, beside, self._fabric)
        yield from alike.violations(attempt, self._attempts)
        self._attempts.append(attempt)

    @property
    def mendable(self) -> list[str]:
        """Idle nodes without shares. With shares and no GPU, slurmd does not start at all."""
        busy = {hold.node.name for hold in self.holds}
        return [name for name, node in self.nodes.items() if not (node.sharing or name in busy)]

    def _is_possible(self, operation: Operation) -> bool:
        verb, job = operation.verb, self.jobs.get(operation.job)
        if verb in (*RESTARTS, Verb.CANCEL_ALL):
            return bool(self.jobs)
        named = operation.request.options.get("nodelist")
        count = fit.fewest_nodes(operation.request)
        among = [hold.node.name for hold in job.holds] if job else list(self.nodes)
        if (named and named not in among) or count > len(among):
            return False
        if verb is Verb.MEND:
            return named in self.mendable
        if verb in (*CONTESTS, Verb.FORECAST) and self._has_suspended:
            return False
        if verb is Verb.PREEMPT and not self._preempt_mode:
            return False
        if job is None:
            return verb in BEGINNINGS
        if job.is_suspended:
            return verb in (Verb.RESUME, Verb.CANCEL)
        return {
            Verb.RESUME: False,
            Verb.REQUEUE: job.is_batch,
            Verb.SHRINK: len(job.holds) > 1 and not self._has_steps(job),
            Verb.END_STEP: operation.name in self.steps,
        }.get(verb, True)

    def _dispatch(self, operation: Operation, event: Event) -> None:
        job = self.jobs.get(operation.job)
        match operation.verb:
            case Verb.ALLOCATE | Verb.SUBMIT | Verb.UPDATE:
                self._submit(operation, event)
            case Verb.FORECAST:
                self._forecast(operation, event)
            case Verb.RACE:
                self._race(operation, event)
            case Verb.PREEMPT:
                self._preempt(operation, event)
            case Verb.QUEUE:
                self._queue(operation, event)
            case Verb.RESERVE:
                self._reserve(operation, event)
            case Verb.MEND:
                self._mend(operation.request.options["nodelist"], event)
            case Verb.RUN:
                self._run(operation, event)
            case Verb.CANCEL | Verb.CANCEL_ALL:
                jobs = [job] if job else list(self.jobs.values())
                event.jobs = [each.name for each in jobs]
                self._check_returned(self._cancel(jobs), event)
            case Verb.START_STEP if job:
                self._start_step(job, operation, event)
            case Verb.END_STEP:
                self._end_step(self.steps[operation.name])
            case Verb.SUSPEND | Verb.RESUME if job:
                self._console.do(f"{operation.verb.value} {job.id}")
                job.is_suspended = operation.verb is Verb.SUSPEND
                if job.is_suspended and (job.is_batch or self._has_steps(job)):
                    time.sleep(commands.SUSPEND_PAUSE)
                self._check_kept([job], event)
            case Verb.SHRINK if job:
                self._shrink(job, operation, event)
            case Verb.REQUEUE if job:
                self._requeue(job, event)
            case Verb.RESTART | Verb.TAKE_OVER | Verb.RECONFIGURE:
                self._restart(operation.verb, event)

    def _restart(self, verb: Verb, event: Event) -> None:
        before = self._console.nodes()
        if verb is Verb.RECONFIGURE:
            self.sandbox.control.reconfigure()
        else:
            self.sandbox.control.restart_controller(*["-R"] * (verb is Verb.TAKE_OVER))
        self._wait("the nodes to register", self._console.have_registered, 0.3, 0.5)
        after = self._console.nodes()
        self._check_kept(list(self.jobs.values()), event)
        self._check_returned(after, event)
        event.history.violations += counts.remembered(before, after, self.holds)
        event.history.violations += counts.in_service(after, self.nodes)

    def _mend(self, node: str, event: Event) -> None:
        """The node registers without its devices, then with them, and is resumed."""
        conf = self.sandbox.path / "gres.conf"
        whole = conf.read_text()
        for text in (re.sub(rf"(?m)^NodeName={re.escape(node)} .*\n", "", whole), whole):
            conf.write_text(text)
            self.sandbox.control.restart_node(node)
        self._console.ask(commands.resume(node))  # refused where Slurm has not drained it
        self._wait("the nodes to register", self._console.have_registered, 0.3, 0.5)
        after = self._console.nodes()
        self._check_returned(after, event)
        event.history.violations += counts.in_service(after, self.nodes)
