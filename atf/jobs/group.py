"""The jobs of one test, taken together: ending them, and checking that their devices came back."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Sequence

from atf.cluster.polling import happens, ticks
from atf.cluster.provider import Provider
from atf.errors import AtfError, CouldNotCheck
from atf.jobs import neighbours
from atf.jobs.gate import Gate
from atf.jobs.job import Job
from atf.jobs.state import ACTIVE, HAS_DEVICES, Phase
from atf.rules.counts import leaked
from atf.rules.history import History
from atf.rules.violation import Violation
from atf.slurm import queries
from atf.slurm.commands import stop
from atf.slurm.records import FINAL_STATES, NodeRecord

_ABANDON_TIMEOUT = 10
# From so many jobs on, gates look less often, and one listing of all jobs replaces their own.
_CROWD = 8
_LISTING = 3


class JobGroup:
    def __init__(self, provider: Provider, history: History) -> None:
        self.provider = provider
        self.slurm = provider.slurm
        self.history = history
        self.jobs: list[Job] = []
        self.endings = 0
        """How often the test has freed something."""
        self.may_test_limits = True
        """Whether a job that a limit on the user holds back counts as waiting."""
        self._nodes = provider.inventory.nodes
        self._at_first = dict(provider.last_seen)
        self._saw_idle_nodes = False

    def new_gate(self, *, is_script: bool) -> Gate:
        if not self.provider.workspace.is_shared:
            from atf.jobs.stream import StreamGate

            return StreamGate(self.provider, is_script=is_script)
        is_crowded = len(self._in(ACTIVE)) >= _CROWD
        return Gate(self.provider.workspace, is_script=is_script, is_gentle=is_crowded)

    def start_all(self, jobs: Iterable[Job]) -> None:
        """Puts those that have reported into the history, with one query however many they are."""
        new = [job for job in jobs if job.phase is Phase.WAITING and job.gate.all_have_reported()]
        if len(new) >= _LISTING:
            asked = time.monotonic()
            records = queries.jobs_named(self.slurm, {job.gate.name for job in new})
            for job in new:
                if record := records.get(job.gate.name):
                    job.keep(record, asked)
        for job in new:
            job.has_started()

    def finish(self) -> None:
        """Ends all jobs. Raises if one was lost, and notes devices that did not come back."""
        self.before_ending(None)
        self.cancel(self._in({Phase.WAITING, Phase.ABANDONED, Phase.PREEMPTED}))
        jobs = self._in({*HAS_DEVICES, Phase.RELEASED})
        self._let_go(jobs, 0)
        self._wait_for_launchers(jobs)
        self._confirm_endings([job for job in jobs if job.holds], 0)
        self._close(jobs)
        records = self.provider.look_at(self._used, anew=not self._saw_idle_nodes)
        for name, record in records.items():
            if record.trouble:
                raise CouldNotCheck(f"during the test, node {record.trouble}")
            if self._leak(record):
                self._confirm_leak(name)

    def abandon(self) -> None:
        """Ends all jobs as well as can be, after something has gone wrong."""
        with contextlib.suppress(AtfError):
            self.cancel(self._in(set(Phase) - {Phase.ENDED}), _ABANDON_TIMEOUT)
        self._close(self.jobs)

    def before_ending(self, command: Sequence[str] | None) -> None:
        # Whatever has begun by now did so beside the holder that is about to end.
        self.start_all(self.jobs)
        for step in (step for job in self.jobs for step in job.steps):
            step.has_started()
        self.endings += 1
        if command:
            self.history.note(command)

    def release(self, jobs: Sequence[Job], exit_code: int = 0) -> None:
        jobs = self._with_components(jobs)
        self._let_go(jobs, exit_code)
        self._confirm_endings(jobs, exit_code)

    def cancel(self, jobs: Sequence[Job], timeout: float | None = None) -> None:
        jobs = self._with_components(jobs)
        holders = [holder for job in jobs for holder in (*job.steps, job)]
        unknown = [job for job in jobs if job.known_id is None and job.launcher]
        for job in unknown:
            assert job.launcher
            stop(job.launcher)  # which withdraws its request, if it has made one
        for holder in holders:
            holder.leave(Phase.ABANDONED)
        try:
            for job in unknown:
                job.find_record()
            self.slurm.cancel([job.known_id for job in jobs if job.known_id])
        finally:
            for holder in holders:
                holder.gate.release()
        self._wait_until_ended(jobs, timeout)

    def disturbance(self) -> str | None:
        """What has befallen the running jobs or their nodes from outside the test, if anything."""
        jobs = [job for job in self.jobs if _should_be_running(job)]
        states = self._states(jobs)
        for job in filter(_should_be_running, jobs):
            expected = "SUSPENDED" if job.phase is Phase.SUSPENDED else "RUNNING"
            if (state := states.get(job.id, "gone")) not in (expected, "CONFIGURING"):
                if state != "SUSPENDED":
                    job.disown()
                return f"{job} on {', '.join(job.allocations)} is {state}, though it was not ended"
        return self._node_trouble()

    def visitors(self, nodes: Iterable[str], *, lately: bool = False) -> list[str]:
        return neighbours.visitors(self.provider, self.jobs, list(nodes), lately=lately)

    @property
    def _used(self) -> list[str]:
        return list(dict.fromkeys(hold.node.name for hold in self.history.holds))

    def _in(self, phases: Collection[Phase]) -> list[Job]:
        return [job for job in self.jobs if job.phase in phases]

    def _with_components(self, jobs: Sequence[Job]) -> list[Job]:
        gates = {job.gate for job in jobs}
        return [job for job in self.jobs if job.gate in gates]

    def _let_go(self, jobs: Sequence[Job], exit_code: int) -> None:
        for job in jobs:
            if job.phase is Phase.SUSPENDED:
                job.resume()
        # The script of a job that was dismissed is no longer there to end its steps.
        steps = [step for job in jobs if job.phase is Phase.HOLDING for step in job.steps]
        steps = [step for step in steps if step.phase is not Phase.ENDED]
        # Those that wait go first, or they would begin as the others end.
        for step in sorted(steps, key=lambda step: step.phase is not Phase.WAITING):
            step.tell_to_end()
        for step in steps:
            step.wait_for_end()
        for job in jobs:
            job.dismiss(exit_code)
        for job in jobs:
            job.wait_for_answer()

    def _confirm_endings(self, jobs: Sequence[Job], exit_code: int) -> None:
        if jobs:
            self._saw_idle_nodes = self._leave_nodes_idle(jobs, exit_code)
        if self._saw_idle_nodes:
            self._close(jobs)
            return
        for job, state in self._wait_until_ended(jobs, None).items():
            if state not in ("FAILED" if exit_code else "COMPLETED", "PURGED"):
                job.disown()
                nodes = ", ".join(job.allocations)
                raise CouldNotCheck(f"{job} on {nodes} ended as {state} under the test")

    def _leave_nodes_idle(self, jobs: Sequence[Job], exit_code: int) -> bool:
        """Spares a site's controller a query: idle nodes show that the jobs ended, and no leak."""
        were_idle = all(self._at_first[name].is_idle for name in self._used)
        if self.provider.workspace.is_local or self._in(ACTIVE) or not were_idle:
            return False
        self._wait_for_launchers(jobs)
        if any(job.launcher and job.launcher.poll() != exit_code for job in jobs):
            return False
        for waited in ticks(_ABANDON_TIMEOUT, first=0.1, longest=1):
            records = self.provider.look_at(self._used, anew=True).values()
            if all(record.is_idle for record in records):
                return True
            if waited > 0.1 and not any("COMPLETING" in record.states for record in records):
                break
        return False

    def _wait_until_ended(self, jobs: Sequence[Job], timeout: float | None) -> dict[Job, str]:
        # A site's Epilog may take as long as its queue.
        timeout = timeout or max(_ABANDON_TIMEOUT, self.provider.site.queue_wait)
        submitted, states = [job for job in jobs if job.known_id], {}
        self._wait_for_launchers(jobs)
        for waited in ticks(timeout, first=0.02, longest=1):
            listed = self._states(submitted)
            states = {job: listed.get(job.id, "PURGED") for job in submitted}
            left = [job for job in submitted if states[job] not in {*FINAL_STATES, "PURGED"}]
            if not left:
                self._close(jobs)
                return states
            if waited > 2 and (trouble := self._node_trouble()):
                raise CouldNotCheck(trouble)
        stuck = ", ".join(f"{job} is {states[job]}" for job in left)
        raise CouldNotCheck(f"{stuck} and keeps its devices, {timeout:.0f} s after its end")

    def _wait_for_launchers(self, jobs: Sequence[Job]) -> None:
        """They usually end just after their jobs, and are cheaper to watch than the controller."""
        happens(lambda: all(not job.launcher or job.launcher.poll() is not None for job in jobs), 1)

    def _close(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.launcher:
                stop(job.launcher)
            for holder in (*job.steps, job):
                holder.leave(Phase.ENDED)

    def _states(self, jobs: Iterable[Job]) -> dict[str, str]:
        return queries.states(self.slurm, [job.id for job in jobs])

    def _node_trouble(self) -> str | None:
        records = self.provider.look_at(self._used, anew=True).values()
        troubles = "; ".join(record.trouble for record in records if record.trouble)
        return f"during the test, node {troubles}" if troubles else None

    def _leak(self, record: NodeRecord) -> Violation | None:
        # What was in use before may be a suspended job's that PrivateData hides.
        is_as_before = self._at_first[record.name].gres_used == record.gres_used
        if is_as_before and self.provider.inventory.hides_jobs:
            return None
        return leaked(self._nodes[record.name], record)

    def _confirm_leak(self, node: str) -> None:
        # Before and after: a job of someone else's may end between two looks.
        if self.visitors([node]):
            return
        leak = self._leak(self.provider.look_at([node], anew=True)[node])
        if leak and not self.visitors([node], lately=True):
            self.history.violations.append(leak)


def _should_be_running(job: Job) -> bool:
    # One that was released runs until it answers.
    is_awaited = job.phase is Phase.RELEASED and bool(job.gate.unreleased())
    return bool(job.holds) and (job.phase in HAS_DEVICES or is_awaited)
