"""Visits many nodes side by side, so that a bad, busy or slow one holds up no other."""

import contextlib
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor

from atf import CouldNotCheck, Wrong
from atf.cluster import fit, limits
from atf.cluster.polling import Backoff, ticks
from atf.cluster.request import Request
from atf.errors import Forbidden
from atf.jobs import neighbours
from atf.jobs.portions import BUSY, free_gpus
from atf.jobs.state import Phase
from atf.slurm import hostlist, queries
from atf.slurm.releases import backfill_interval
from atf.waits.reasons import HOPELESS, is_about_resources

from .findings import Findings
from .launches import Launches
from .support import all_gpus

# Jobs that begin close together share one query. None waits longer than this for the others.
_GATHERING_SECONDS = 0.2
_AT_ONCE = 8  # calls of sbatch
_MOST_ACTIVE = 32
"""With more jobs to look after, each would hold its GPUs longer."""
_ENDING_SECONDS = 5


def trouble_of(node, record):
    return record.trouble or (None if node.gpus else f"{node} has no gpu in its Gres=")


class Rounds(Findings):
    """With `only_free`, a job that finds no room is withdrawn, and its node counts as busy."""

    def __init__(self, cluster, *, only_free):
        super().__init__(cluster)
        self._cluster, self.only_free = cluster, only_free
        self._portions, self._launches = {}, Launches()
        self._ended = set()  # the jobs that need no further look
        self._unsent, self._waiting, self._active, self._asked = {}, {}, {}, {}
        self._most_jobs, self._ahead = math.inf, {}
        self._is_at_limit = False  # of the jobs that the site lets one user have

    def plan(self, node, portion):
        self._portions[node] = portion
        if not portion.gpus:
            self.pass_over(node, portion.left_out)

    def visit(self, requests, look, *, at_once=math.inf, ahead=()):
        """Runs a batch job on each node, and ends it as soon as `look(node, job)` is done.

        `look` yields whenever it waits. `ahead` has, by node, the GPUs of held jobs that are let go
        just before that one, and end as soon as they have begun.
        """
        self._unsent.update(requests)
        self._most_jobs, self._ahead = at_once, dict(ahead)
        self._asked = {n: _gpus_in(it) + sum(self._ahead.get(n, ())) for n, it in requests.items()}
        for node, portion in self._portions.items():
            if self._asked.get(node) == portion.gpus:  # a smaller job says nothing of the others
                self.pass_over(node, portion.left_out)
        forget = self.checkpoint()
        reported, poll, preemption = {}, None, Backoff(first=3, longest=3)
        news = time.monotonic()
        for _ in ticks(float("inf"), longest=0.05):
            if self._submit():
                news, poll = time.monotonic(), None
            for node, job in self._waiting.items():
                if node not in reported and self._launches.has_reported(job):
                    reported[node] = news = time.monotonic()
                    poll = None
            now = time.monotonic()
            is_complete = len(reported) == len(self._waiting)
            if reported and (is_complete or now - min(reported.values()) > _GATHERING_SECONDS):
                self._begin(list(reported), look)
                reported.clear()
            self._advance()
            poll = poll or Backoff(first=3, longest=5)
            if self._waiting and not reported and poll.is_due():
                self._look_at_the_queue(now - news)
            if self._active and preemption.is_due():
                self._give_way(forget)
            if not (self._unsent or self._waiting or self._active):
                break
        any(self._give_way(forget) for _ in ticks(_ENDING_SECONDS, first=0.1, longest=0.5))
        self._ended.update(self._cluster.group.jobs)

    def judge_launches(self):
        for node, complaint in self._launches.complaints().items():
            self.blame(node, [], complaint)

    def _submit(self):
        """Sends the next few jobs. False if it sent none."""
        provider, jobs = self._provider, {}
        if self._is_at_limit and not (self._waiting or self._active):
            self._cluster.group.finish()
            self._is_at_limit = False
        if not (nodes := self._next_nodes()):
            return False
        early = [job for node in nodes for job in self._send_ahead(node)]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            options = {node: self._options(node, self._unsent[node]) for node in nodes}
            sent = {node: pool.submit(self._cluster.sbatch, **options[node]) for node in nodes}
        for node, job in sorted(sent.items(), key=lambda pair: bool(pair[1].exception())):
            if "SubmitJob" in str(job.exception()) and (jobs or self._waiting or self._active):
                self._is_at_limit = True
                continue
            del self._unsent[node]
            with self.visiting(node):
                jobs[node] = job.result()
        held = [*early, *jobs.values()]
        harms = provider.guard.admit([job.id for job in held]) if provider.guard else {}
        self._withdraw(job for job in held if job.id in harms)
        for node, job in jobs.items():
            if job.id in harms:
                self.could_not_check(node, harms[job.id])
            else:
                self._waiting[node] = job
                self._launches.sent(job)
        return bool(jobs)

    def _send_ahead(self, node):
        for gpus in self._ahead.pop(node, ()):
            with contextlib.suppress(Forbidden):  # the verdict names the GPUs that went untried
                job = self._cluster.sbatch(**self._options(node, {"gres": f"gpu:{gpus}"}))
                job.dismiss()
                yield job

    def _next_nodes(self):
        """Together they stay within the GPUs that the site lets the user hold."""
        if self._is_at_limit or len(self._active) >= _MOST_ACTIVE:
            return []
        held, nodes = sum(self._asked[node] for node in (*self._waiting, *self._active)), []
        room = min(_AT_ONCE, self._most_jobs - len(self._waiting) - len(self._active))
        for node in self._unsent:
            most, held_then = self._provider.route_to([node]).limits.gpus, held + self._asked[node]
            if len(nodes) >= room or (most and held and held_then > most.number):
                break
            nodes.append(node)
            held = held_then
        return nodes

    def _options(self, node, request):
        provider, guard = self._provider, self._provider.guard
        options = {**request, "node": node, "begin": guard and guard.later}
        allowed = provider.route_to([node]).limits
        if "mem" in options:
            options["mem"] = max(options["mem"], allowed.least_memory)
        # The free GPUs' default CPUs may be in use.
        if self.only_free and limits.amount(node, "DefCpuPerGPU"):
            is_set = "cpus-per-task" in provider.site.job_options
            options.setdefault("cpus", not is_set and max(1, allowed.least_cpus))
        return options

    def _begin(self, nodes, look):
        jobs = {node: self._waiting.pop(node) for node in nodes}
        with contextlib.suppress(CouldNotCheck, Wrong):  # each job raises its own again below
            self._cluster.group.start_all(jobs.values())
        for node, job in jobs.items():
            with self.visiting(node):
                self._active[node] = job.started(), look(node, job)
                self._launches.begun(node, job)
        self._withdraw(job for node, job in jobs.items() if node not in self._active)

    def _advance(self):
        for node, (job, work) in list(self._active.items()):
            is_done = True
            with self.visiting(node):
                is_done = next(work, StopIteration) is StopIteration
            if is_done:
                job.dismiss()
                del self._active[node]

    def _give_way(self, forget):
        """A node on which somebody's job has preempted ours was busy. True once all have ended."""
        is_preemptible = self._provider.inventory.config.get("preemptmode", "OFF") != "OFF"
        ours = self._cluster.group.jobs
        jobs = {job.known_id: job for job in ours if job.known_id and job not in self._ended}
        if not (self.only_free and is_preemptible and jobs):
            return True
        rows = queries.queue(self._provider.slurm, "--states=all", f"--jobs={','.join(jobs)}")
        for row in rows:
            job = jobs[row.id]
            if row.state not in ("RUNNING", "PENDING", "COMPLETED") and _was_preempted(job):
                job.disown()
                if job.phase is not Phase.ENDED:
                    self._withdraw([job])
                for node in self._provider.nodes_of(job.request):
                    self._waiting.pop(node, None)
                    self._active.pop(node, None)
                    forget(node)
                    self.pass_over(node, dict.fromkeys(all_gpus(node), BUSY))
            if row.has_ended:
                self._ended.add(job)
        return all(row.state not in ("RUNNING", "SUSPENDED") for row in rows)

    def _look_at_the_queue(self, waited):
        """Gives up on the jobs that will not begin, with two queries for all."""
        provider, jobs = self._provider, self._waiting
        ids = ",".join(job.id for job in jobs.values())
        rows = {r.id: r for r in queries.queue(provider.slurm, "--states=all", f"--jobs={ids}")}
        records = provider.look_at((node.name for node in jobs), anew=True)
        taken = neighbours.taken(provider, self._cluster.group.jobs, records.values())
        given_up = []
        for node, job in list(jobs.items()):
            row, record = rows.get(job.id), records[node.name]
            is_pending = row and row.state == "PENDING"
            is_stuck = not row or row.has_ended or record.trouble or HOPELESS.fullmatch(row.reason)
            if is_pending and not self.only_free and node.name not in taken:
                is_stuck = is_stuck or is_about_resources(row.reason)
            if is_stuck and not self._active:
                with self.visiting(node):
                    job.started()  # which finds out why not
                    continue
            elif is_pending and self.only_free:
                has_room = free_gpus(provider, node, record) >= max(1, self._asked[node])
                if (has_room or "COMPLETING" in record.states) and waited < self._backfill_seconds:
                    continue
                if has_room and re.match("QOS|Assoc", row.reason):
                    self.could_not_check(node, f"a limit holds the job back: {row.reason}")
            elif is_stuck or waited < max(provider.queue_patience.seconds, 60 * (not is_pending)):
                continue
            else:
                cure = "--atf-queue-wait allows longer"
                if is_pending:
                    cure += ", and --atf-free-gpus checks what is free now"
                state = f"pending with reason {row.reason}" if is_pending else "still silent"
                self.could_not_check(node, f"the job is {state} after {waited:.0f} s. {cure}.")
            given_up.append(jobs.pop(node))
        self._withdraw(given_up)
        if jobs:
            names = hostlist.compress([node.name for node in jobs])
            provider.progress(f"waiting for jobs to begin on {names} ({waited:.0f} s)")

    @property
    def _backfill_seconds(self):
        """Behind other people's waiting jobs, only backfill starts ours."""
        interval = backfill_interval(self._provider.inventory.config)
        return min(self._provider.site.queue_wait, interval + 5)

    def _withdraw(self, jobs):
        if jobs := list(jobs):
            self._cluster.group.cancel(jobs)


def _gpus_in(options):
    return fit.gpus_in_all(Request.of(**options), 1) or 0


def _was_preempted(job):
    record = job.record
    return record.state == "SUSPENDED" or record.fields.get("PreemptTime", "None") != "None"
