"""The jobs of one test, taken together: ending them, and telling them from other people's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from atf.cluster.polling import ticks
from atf.cluster.provider import Provider
from atf.cluster.sweep import run_of
from atf.errors import AtfError, CouldNotCheck, Wrong
from atf.jobs.job import Job
from atf.rules.history import History
from atf.slurm import hostlist, queries
from atf.slurm.commands import stop
from atf.slurm.records import FINAL_STATES, NodeRecord

_ABANDON_TIMEOUT = 10
_NOT_QUIET = {"COMPLETING", "POWERING_DOWN", "REBOOT_ISSUED", "REBOOT_REQUESTED"}
_RESERVED = {"MAINTENANCE", "RESERVED"}


class Roster:
    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self.slurm = provider.slurm
        self.nodes = provider.inventory.nodes
        self.history = History()
        self.jobs: list[Job] = []
        self.endings = 0
        """How often the test has freed something."""

    def finish(self) -> None:
        """Ends all jobs. Raises if one was lost on the way, or if devices did not come back."""
        self.before_ending(None)
        unended = [job for job in self.jobs if job._ending is None]
        self.cancel([job for job in unended if job._tasks is None or job._is_over])
        self.release([job for job in unended if job._ending is None])
        used = dict.fromkeys(hold.node.name for hold in self.history.holds)
        for record in self.provider.look_at(used, anew=True).values():
            if record.trouble:
                raise CouldNotCheck(f"during the test, node {record.trouble}")
            if record.gres_in_use and not record.number("CPUAlloc"):
                self._check_for_leak(record.name)

    def abandon(self) -> None:
        """Ends all jobs as well as can be, after something has gone wrong."""
        with contextlib.suppress(AtfError):
            self.cancel([job for job in self.jobs if job._ending is None], _ABANDON_TIMEOUT)

    def before_ending(self, command: Sequence[str] | None) -> None:
        # Whatever has begun by now did so beside the holder that is about to end.
        for job in self.jobs:
            for holder in (job, *job._steps):
                holder._has_started()
        self.endings += 1
        if command:
            self.history.note(command)

    def release(self, jobs: Sequence[Job], exit_code: int = 0) -> None:
        jobs = self._with_components(jobs)
        for job in jobs:
            if job._is_suspended:
                job.resume()
        steps = [step for job in jobs for step in job._steps if not step._is_over]
        # Those that wait go first, or they would begin as the others end.
        for step in sorted(steps, key=lambda step: step._tasks is not None):
            step._tell_to_end()
        for step in steps:
            step._wait_for_end()
        for job in jobs:
            job._tell_to_end(exit_code)
        for job in jobs:
            job._wait_for_answer()
        self._wait_until_ended(jobs, None)
        for job in jobs:
            if job._ending not in ("FAILED" if exit_code else "COMPLETED", "PURGED"):
                nodes = ", ".join(job.allocations)
                raise CouldNotCheck(f"{job} on {nodes} ended as {job._ending} under the test")

    def cancel(self, jobs: Sequence[Job], timeout: float | None = None) -> None:
        jobs = self._with_components(jobs)
        for job in jobs:
            if job._id is None and job._launcher:
                stop(job._launcher)  # which withdraws its request, if it has made one
            for holder in (*job._steps, job):
                holder._abandon()
        try:
            for job in jobs:
                if job._id is None and job._launcher:
                    job._find_record()
            if ids := [job._id for job in jobs if job._id]:
                self.slurm.run(["scancel", "--quiet", *ids])
        finally:
            for job in jobs:
                for holder in (*job._steps, job):
                    holder._gate.release()
        self._wait_until_ended(jobs, timeout)

    def _with_components(self, jobs: Sequence[Job]) -> list[Job]:
        gates = {job._gate for job in jobs}
        return [job for job in self.jobs if job._gate in gates]

    def _wait_until_ended(self, jobs: Sequence[Job], timeout: float | None) -> None:
        # A site's Epilog may take as long as its queue.
        timeout = timeout or max(_ABANDON_TIMEOUT, self.provider.site.queue_wait)
        left = {job._id: job for job in jobs if job._id}
        try:
            for job in jobs:
                job._wait_for_launcher()
            for waited in ticks(timeout, first=0.02, longest=1):
                states = self._states(left)
                for job_id in list(left):
                    if (state := states.get(job_id, "PURGED")) in {*FINAL_STATES, "PURGED"}:
                        left.pop(job_id)._ending = state
                if not left:
                    break
                if waited > 2 and (trouble := self._node_trouble()):
                    raise CouldNotCheck(trouble)
            else:
                stuck = ", ".join(f"{job} is {states[job_id]}" for job_id, job in left.items())
                raise CouldNotCheck(f"{stuck} and keeps its devices, {timeout:.0f} s after its end")
        finally:
            for job in jobs:
                if job._launcher:
                    stop(job._launcher)
        for job in jobs:
            job._ending = job._ending or "UNSUBMITTED"

    def _states(self, ids: Iterable[str]) -> dict[str, str]:
        # The id of an array or a heterogeneous job stands for all of its parts.
        whole = dict.fromkeys(job_id.replace("+", "_").partition("_")[0] for job_id in ids)
        rows = (
            queries.queue(self.slurm, "--states=all", f"--jobs={','.join(whole)}") if whole else []
        )
        return {row.id: row.state for row in rows}

    def disturbance(self) -> str | None:
        """What has befallen the running jobs or their nodes from outside the test, if anything."""
        jobs = {job.id: job for job in self.jobs if job._holds and job._should_be_running}
        states = self._states(jobs)
        for job_id, job in jobs.items():
            expected = "SUSPENDED" if job._is_suspended else "RUNNING"
            state = states.get(job_id, "gone")
            if state not in (expected, "CONFIGURING") and job._should_be_running:
                return f"{job} on {', '.join(job.allocations)} is {state}, though it was not ended"
        return self._node_trouble()

    def _node_trouble(self) -> str | None:
        used = dict.fromkeys(hold.node.name for hold in self.history.holds)
        troubles = [
            node.trouble for node in queries.nodes(self.slurm, used).values() if node.trouble
        ]
        return f"during the test, node {'; '.join(troubles)}" if troubles else None

    def used_by_others(self, records: Iterable[NodeRecord]) -> list[str]:
        """Those of these nodes that are taken by anything but this test's running jobs."""
        ours: dict[str, int] = {}
        for job in self.jobs:
            if job._has_started() and not job._is_over:
                for hold in job._holds:
                    cpus = 0 if job._is_suspended else len(hold.allocation.cpus)
                    ours[hold.node.name] = ours.get(hold.node.name, 0) + cpus
        taken = _NOT_QUIET if self.provider.site.reservation else _NOT_QUIET | _RESERVED
        if not self.jobs:  # otherwise backfill may have planned the node for one of these
            taken = taken | {"PLANNED"}
        return [
            record.name
            for record in records
            if record.number("CPUAlloc") > ours.get(record.name, 0)
            or record.states & taken
            or (record.gres_in_use and record.name not in ours)
        ]

    def visitors(self, nodes: Iterable[str], *, lately: bool = False) -> list[str]:
        """The ids of other jobs on these nodes; `lately`, also of those that came and went.

        Node records alone would miss suspended jobs, which hold GPUs but no CPUs.
        """
        filters = ["--all", "--states=all", f"--nodelist={hostlist.compress(list(nodes))}"]
        rows = [row for row in queries.queue(self.slurm, *filters) if row.state != "PENDING"]
        ours = {job._id for job in self.jobs}
        # The controller's clock alone decides what counts as during this test.
        began = min((row.submitted for row in rows if row.id in ours), default="never")
        return [
            row.id
            for row in rows
            if row.id not in ours
            and (
                not row.has_ended
                or (lately and row.ended >= began and run_of(row) != self.provider.workspace.name)
            )
        ]

    def _check_for_leak(self, node: str) -> None:
        # Before and after: a job of someone else's may end between two looks.
        if self.visitors([node]):
            return
        record = queries.nodes(self.slurm, [node])[node]
        if record.gres_in_use and not record.number("CPUAlloc") and not self.visitors([node]):
            used = record.fields["GresUsed"]
            raise Wrong(f"devices did not come back: {node} runs no job, yet has GresUsed={used}")
