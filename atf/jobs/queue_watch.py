"""Watches a job that has not begun, and tells a wait with a future from a hopeless one."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from atf.errors import CouldNotCheck, Forbidden, Wrong
from atf.slurm import queries
from atf.slurm.records import FINAL_STATES, JobRecord

if TYPE_CHECKING:
    from atf.jobs.job import Job

# Reasons that only an administrator can lift.
HOPELESS = re.compile(
    r"Partition(Config|Down|Inactive|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|JobHeld\w+|\w*(launch_failed|held)\w*"
    r"|(Assoc|QOS)Max\w*Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit|ReservationDeleted"
)
_LAUNCH_TIMEOUT = 60
# The first may have begun before the nodes were quiet. The second saw them as they are.
_DECISIVE_PASSES = 2


class QueueWatch:
    """One wait for one job. The test is blocked meanwhile, so none of its jobs is going to end."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._roster = job._roster
        self._evaluations: list[str] = []
        self._left_queue_at: float | None = None

    def is_held_back(self, waited: float) -> bool:
        """Whether the scheduler finds no room for the job beside the test's own."""
        record = self._job._find_record()
        if record is None or record.state != "PENDING":
            self._check_launch(record, waited)
            return False
        said = f"{self._job} is pending with reason {record.reason}"
        if HOPELESS.fullmatch(record.reason):
            raise Forbidden(f"{said}, which waiting does not cure")
        if record.reason == "None" and waited < 5:
            return False
        nodes = record.requested_nodes or list(self._roster.nodes)
        states = queries.nodes(self._roster.slurm, nodes)
        troubles = [state.trouble for state in states.values() if state.trouble]
        if troubles and (record.requested_nodes or len(troubles) == len(states)):
            raise CouldNotCheck(f"{said}: {'; '.join(troubles)}")
        busy = self._roster.used_by_others(states.values())
        if busy or not self._is_about_resources(record):
            self._evaluations.clear()
            self._check_patience(f"{said}, on busy {', '.join(busy[:8])}" if busy else said, waited)
            return False

        evaluated = record.fields.get("LastSchedEval", "")
        if evaluated not in self._evaluations:
            self._evaluations.append(evaluated)
        passes = len(self._evaluations) - 1
        if passes >= _DECISIVE_PASSES and record.reason == "Resources":
            if self._roster.visitors(nodes):
                self._evaluations.clear()
            else:
                raise Wrong(f"{said} and will never start: nobody else uses {', '.join(nodes[:8])}")
        self._check_patience(said, waited)
        # A reason from before the test last freed something says nothing about now.
        return passes > 0 or self._job._endings_before == self._roster.endings

    def _is_about_resources(self, record: JobRecord) -> bool:
        ours_ahead = self._roster.jobs[: self._roster.jobs.index(self._job)]
        behind_ours = any(not job.has_run and not job._is_over for job in ours_ahead)
        return record.reason == "Resources" or (record.reason == "Priority" and behind_ours)

    def _check_patience(self, said: str, waited: float) -> None:
        provider = self._roster.provider
        if waited > provider.queue_patience.seconds:
            provider.queue_patience.lose()
            raise CouldNotCheck(f"{said}, after {waited:.0f} s. --atf-queue-wait allows longer.")
        if waited > 2:
            provider.progress(f"{said} ({waited:.0f} of {provider.queue_patience.seconds:.0f} s)")

    def _check_launch(self, record: JobRecord | None, waited: float) -> None:
        if self._left_queue_at is None:
            self._left_queue_at = waited
        if self._job._gate.all_have_reported():
            return
        output = self._job._gate.read("log").strip()
        where = f" on {', '.join(record.nodes)}" if record and record.nodes else ""
        if record and record.state in FINAL_STATES and self._job._launcher is None:
            hint = "It wrote nothing: if that node cannot see the work folder, set --atf-workdir."
            raise CouldNotCheck(
                f"{self._job} ended{where} as {record.state} (reason {record.reason}) "
                f"before it reported. {output or hint}"
            )
        if record and waited > 1:
            states = queries.nodes(self._roster.slurm, record.nodes).values()
            if troubles := [state.trouble for state in states if state.trouble]:
                raise CouldNotCheck(f"{self._job} cannot begin: {'; '.join(troubles)}")
        # A node may have to be powered up first, or run a long Prolog.
        limit = max(_LAUNCH_TIMEOUT, self._roster.provider.site.queue_wait)
        if waited - self._left_queue_at > limit:
            state = record.state if record else "unknown to the controller"
            raise CouldNotCheck(
                f"{self._job} is {state}{where} but silent for {limit:.0f} s. {output}"
            )
        if waited - self._left_queue_at > 5:
            self._roster.provider.progress(f"{self._job} is being launched{where}")
