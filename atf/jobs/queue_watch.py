"""Watches a job that has not begun, and tells a wait with a future from a hopeless one."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from atf.cluster import fit
from atf.errors import (
    AtUserLimit,
    CouldNotCheck,
    Forbidden,
    NeverStarts,
    NotApplicable,
    WorkFolderUnseen,
)
from atf.jobs import neighbours
from atf.jobs.job_or_step import Group, JobOrStep
from atf.jobs.state import Phase
from atf.slurm import hostlist, queries
from atf.slurm.records import FINAL_STATES, JobRecord, NodeRecord
from atf.slurm.releases import backfill_interval, silent_wait
from atf.waits.reasons import BEHIND, HOPELESS, PER_USER, is_about_resources

if TYPE_CHECKING:
    from atf.waits.cause import Cause

_LAUNCH_TIMEOUT = 60
# The first may have begun before the nodes were quiet. The second saw them as they are.
_DECISIVE_PASSES = 2
_LIMIT = re.compile(r"QOS(Min|Max|Grp)|Assoc(Max|Grp)|Max\w+PerAccount")
_CURES = {
    "BUSY": "--atf-queue-wait allows a longer wait.",
    "RESERVED": "To run inside it, give --atf-reservation={0.reservation}.",
    "LIMIT": "Try another --atf-account or --atf-qos, or end your other jobs.",
}


class QueueWatch:
    """One wait for one job. The test is blocked meanwhile, so none of its jobs is going to end."""

    def __init__(self, group: Group, job: JobOrStep) -> None:
        self._job, self._ours, self._provider = job, group.jobs, group.provider
        self._evaluations: list[str] = []
        self._left_queue_at: float | None = None

    @property
    def has_seen_a_pass(self) -> bool:
        """Whether the scheduler has looked at the job anew during this wait."""
        return len(self._evaluations) > 1

    def finds_no_room(self, record: JobRecord, waited: float) -> bool:
        """Whether a pending job waits for nothing but the test's own."""
        provider, reason = self._provider, record.reason
        said = f"{self._job} is pending with reason {reason}"
        if _LIMIT.match(reason) and (why := self._own_limit(reason)):
            raise AtUserLimit(f"{said}: {why}", words=reason)
        if HOPELESS.fullmatch(reason):
            raise Forbidden(f"{said}, which waiting does not cure", words=reason)
        inventory = provider.inventory
        if reason == "None" and waited > silent_wait(inventory.version, inventory.config):
            reason = "Resources"
        if reason == "None" and waited < 5:
            return False
        nodes = record.requested_nodes or self._nodes_of(record)
        states = queries.nodes(provider.slurm, nodes).values()
        troubles = [state.trouble for state in states if state.trouble]
        if troubles and (record.requested_nodes or len(troubles) == len(states)):
            raise CouldNotCheck(f"{said}: {'; '.join(troubles)}")
        if busy := neighbours.taken(provider, self._ours, states):
            said += f", on busy {hostlist.compress(busy)}"
            if provider.site.takes_what_is_free and self._had_better_leave(states, waited):
                raise NotApplicable(f"other people's jobs came first: {said}")
        is_ours = not busy and self._is_about_resources(reason)
        if not is_ours:
            self._evaluations.clear()
        elif (evaluated := record.fields.get("LastSchedEval", "")) not in self._evaluations:
            self._evaluations.append(evaluated)
        if len(self._evaluations) > _DECISIVE_PASSES and is_about_resources(reason):
            if not neighbours.visitors(provider, self._ours, nodes):
                alone = f"nobody else uses {hostlist.compress(nodes)}"
                why = " ".join(f"{cause}." for cause in self._causes(record, states)[:3])
                raise NeverStarts(f"{said} and will never start: {alone}. {why}")
            self._evaluations.clear()
        if reason.startswith("ReqNodeNotAvail") and not is_ours:
            causes = self._causes(record, states)
            if all(cause.reservation for cause in causes):
                raise CouldNotCheck(f"{said}. {_told(causes)}")
        if waited > provider.queue_patience.seconds:
            provider.queue_patience.lose()
            why = _told(self._causes(record, states))
            raise CouldNotCheck(f"{said}, after {waited:.0f} s. {why}", words=reason)
        if waited > 2:
            provider.progress(f"{said} ({waited:.0f} of {provider.queue_patience.seconds:.0f} s)")
        return is_ours

    def check_launch(self, record: JobRecord | None, waited: float, *, is_batch: bool) -> None:
        """Raises if a job that has left the queue will not reach its gate."""
        if self._left_queue_at is None:
            self._left_queue_at = waited
        if self._job.gate.all_have_reported():
            return
        output = self._job.gate.read("log").strip()
        where = f" on {', '.join(record.nodes)}" if record and record.nodes else ""
        if record and record.state in FINAL_STATES and is_batch:
            hint = "It wrote nothing: if that node cannot see the work folder, set --atf-workdir."
            is_unseen = record.state == "FAILED" and (not output or "gate.sh" in output)
            raise (WorkFolderUnseen if is_unseen else CouldNotCheck)(
                f"{self._job} ended{where} as {record.state} (reason {record.reason}) "
                f"before it reported. {output or hint}"
            )
        if record and waited > 1:
            states = queries.nodes(self._provider.slurm, record.nodes).values()
            if troubles := [state.trouble for state in states if state.trouble]:
                raise CouldNotCheck(f"{self._job} cannot begin: {'; '.join(troubles)}")
        # A node may have to be powered up first, or run a long Prolog.
        limit = max(_LAUNCH_TIMEOUT, self._provider.site.queue_wait)
        if waited - self._left_queue_at > limit:
            state = record.state if record else "unknown to the controller"
            raise CouldNotCheck(
                f"{self._job} is {state}{where} but silent for {limit:.0f} s. "
                f"For a slow boot or Prolog, --atf-queue-wait allows longer. {output}"
            )
        if waited - self._left_queue_at > 5:
            self._provider.progress(f"{self._job} is being launched{where}")

    def _nodes_of(self, record: JobRecord) -> list[str]:
        partitions, nodes = {*record.fields["Partition"].split(",")}, self._provider.inventory.nodes
        inside = (n for n in nodes.values() if partitions & {*n.record.members("Partitions")})
        return [node.name for node in inside] or list(nodes)

    def _own_limit(self, reason: str) -> str | None:
        """Why the test's own jobs are too much, or too little, for a limit on its user."""
        provider, request = self._provider, self._job.request
        route = provider.route_to(provider.nodes_of(request))
        if not request.has("partition", "qos") and (why := route.rules_out(request)):
            return why
        holds = (hold for job in self._ours if job.phase is Phase.HOLDING for hold in job.holds)
        gpus = sum(len(hold.allocation.gpus) for hold in holds)
        gpus += fit.gpus_in_all(request, fit.fewest_nodes(request)) or 0
        if (most := route.limits.gpus) and gpus > most.number:
            return f"the test needs more GPUs at once than {most.setting} allows"
        if PER_USER.match(reason) and neighbours.fill_the_users_limit(provider, self._ours):
            return "the test needs more at once than the site allows one user"
        return None

    def _had_better_leave(self, states: Iterable[NodeRecord], waited: float) -> bool:
        """Whether the job has lost its room, or its turn, while GPUs are free elsewhere."""
        provider, request = self._provider, self._job.request
        known = provider.inventory.nodes
        nodes = [dataclasses.replace(known[s.name], record=s) for s in states if s.name in known]
        roomy = [n for n in nodes if not fit.Room.free(n).lacks(fit.least(request, n))]
        is_ending = any("COMPLETING" in node.record.states for node in nodes)
        has_room = is_ending or len(roomy) >= fit.fewest_nodes(request)
        is_late = waited > backfill_interval(provider.inventory.config) + 5
        may_leave = provider.site.free_gpus or neighbours.leave_a_gpu_free(provider)
        return (is_late or not has_room) and may_leave

    def _is_about_resources(self, reason: str) -> bool:
        ahead = self._ours[: self._ours.index(self._job)]
        is_behind_ours = any(job.phase is Phase.WAITING and not job.has_run for job in ahead)
        return is_about_resources(reason) or (is_behind_ours and bool(BEHIND.match(reason)))

    def _causes(self, record: JobRecord, states: Iterable[NodeRecord]) -> list[Cause]:
        from atf.waits import pending

        known = self._provider.inventory.nodes
        nodes = [dataclasses.replace(known[s.name], record=s) for s in states if s.name in known]
        return pending.explain(record, nodes, queries.reservations(self._provider.slurm))


def _told(causes: list[Cause]) -> str:
    cures = (_CURES[each.kind.name].format(each) for each in causes if each.kind.name in _CURES)
    return " ".join([*(f"{cause}." for cause in causes[:3]), *dict.fromkeys(cures)])
