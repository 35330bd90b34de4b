"""Visits many nodes side by side, so that a bad, busy or slow one holds up no other."""

import contextlib
import re
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from atf import CouldNotCheck, NotApplicable, Wrong
from atf.cluster import limits
from atf.cluster.polling import Backoff, ticks
from atf.errors import CannotRun
from atf.jobs import neighbours
from atf.jobs.submit import MEGABYTES_PER_CPU
from atf.slurm import hostlist, queries
from atf.slurm.gres import total
from atf.slurm.releases import backfill_interval
from atf.waits.pending import HOPELESS, idle_gpus

from .support import all_gpus

# Jobs that begin close together share one query. None waits longer than _LONGEST for the others.
_LULL, _LONGEST = 1.5, 10
_AT_ONCE = 8  # calls of sbatch
# Last in the queue, and short enough for backfill to fit it in before anybody else's turn.
_HUMBLE = {"nice": 2_000_000_000, "time": 2}


def free_gpus(node, record):
    """How many GPUs a small job could have now."""
    cpus = node.cpus - record.number("CPUAlloc")
    memory = node.memory - record.number("AllocMem") if node.tracks_memory else node.memory
    # Where preemption is on, a job that asked for more than is free would evict somebody.
    needed = node.cpus // node.max_jobs
    if cpus < needed or memory < needed * min(MEGABYTES_PER_CPU, node.memory // node.cpus):
        return 0
    return idle_gpus(replace(node, record=record))


def trouble_of(node, record):
    return record.trouble or (None if node.gpus else f"{node} has no gpu in its Gres=")


def is_hopeless(reason):
    # Without accounting, 23.11 and 24.05 give this reason for every job that waits.
    return reason != "InvalidAccount" and HOPELESS.fullmatch(reason)


class Rounds:
    def __init__(self, cluster):
        self._cluster, self._provider = cluster, cluster.provider
        self._is_humble = cluster.provider.site.free_gpus
        self._wrong, self._is_right = [], cluster.history.observed.is_right
        self._passed_over = cluster.history.observed.passed_over
        self._unchecked, self._skipped = defaultdict(list), []
        self._unsent, self._waiting, self._active = {}, {}, {}
        self._is_at_limit = False  # of the jobs that the site lets one user have

    def judge(self, node, gpu, complaints):
        for complaint in complaints:
            self.blame(node, [gpu], complaint)
        self._is_right.setdefault((node.name, gpu), True)

    def blame(self, node, gpus, complaint):
        """`gpus` are those that the complaint is evidence against, which may be none."""
        place = f"{node} GPU {','.join(map(str, gpus))}" if gpus else node
        self._wrong.append(f"{place}: {complaint}")
        self._is_right.update({(node.name, gpu): False for gpu in gpus})

    def could_not_check(self, node, reason):
        self._unchecked[str(reason)].append(node.name)
        for gpu in all_gpus(node):
            self._passed_over.pop((node.name, gpu), None)

    def pass_over(self, node, left_out):
        """Says why those of a node's GPUs that get no judgement have none."""
        self._passed_over.update({(node.name, gpu): left_out for gpu in all_gpus(node)})

    @contextlib.contextmanager
    def visiting(self, node):
        """What goes wrong inside is about the node as a whole, and says nothing against a GPU."""
        try:
            yield
        except CannotRun:
            raise
        except CouldNotCheck as error:
            self.could_not_check(node, error)
        except NotApplicable as error:
            self._skipped.append(error)
        except Wrong as error:
            self.blame(node, [], error)

    def visit(self, requests, look):
        """Runs a batch job on each node, and ends it as soon as `look(node, job)` is done.

        `look` yields whenever it waits. With --atf-free-gpus, a job without room is withdrawn.
        """
        self._unsent.update(requests)
        reported, poll = {}, None
        news = time.monotonic()
        for _ in ticks(float("inf"), longest=0.1):
            if self._submit():
                news, poll = time.monotonic(), None
            for node, job in self._waiting.items():
                if node not in reported and job.has_run:
                    reported[node] = news = time.monotonic()
                    poll = None
            now = time.monotonic()
            is_complete = len(reported) == len(self._waiting) or now - news > _LULL
            if reported and (is_complete or now - min(reported.values()) > _LONGEST):
                self._begin(list(reported), look)
                reported.clear()
            self._advance()
            poll = poll or Backoff(first=2 * _LULL, longest=5)
            if self._waiting and not reported and poll.is_due():
                self._look_at_the_queue(now - news)
            if not (self._unsent or self._waiting or self._active):
                return

    def _submit(self):
        """Sends jobs for a while. False if it sent none."""
        begun, before = time.monotonic(), len(self._waiting)
        if self._is_at_limit and not (self._waiting or self._active):
            self._cluster.group.finish()
            self._is_at_limit = False
        while self._unsent and not self._is_at_limit and time.monotonic() - begun < _LONGEST:
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                sent = {
                    node: pool.submit(self._cluster.sbatch, **request, **self._options(node))
                    for node, request in list(self._unsent.items())[:_AT_ONCE]
                }
            for node, job in sorted(sent.items(), key=lambda pair: bool(pair[1].exception())):
                if "SubmitJob" in str(job.exception()) and (self._waiting or self._active):
                    self._is_at_limit = True
                    continue
                del self._unsent[node]
                with self.visiting(node):
                    self._waiting[node] = job.result()
        return len(self._waiting) > before

    def _options(self, node):
        if not self._is_humble:
            return {"node": node}
        ours = {**_HUMBLE, "cpus": bool(limits.amount(node, "DefCpuPerGPU")) and 1}
        site = self._provider.site.job_options
        return {"node": node, **{name: value for name, value in ours.items() if name not in site}}

    def _begin(self, nodes, look):
        jobs = {node: self._waiting.pop(node) for node in nodes}
        with contextlib.suppress(CouldNotCheck, Wrong):  # each job raises its own again below
            self._cluster.group.start_all(jobs.values())
        for node, job in jobs.items():
            with self.visiting(node):
                self._active[node] = job.started(), look(node, job)
        self._withdraw(job for node, job in jobs.items() if node not in self._active)

    def _advance(self):
        for node, (job, work) in list(self._active.items()):
            is_done = True
            with self.visiting(node):
                is_done = next(work, StopIteration) is StopIteration
            if is_done:
                job.dismiss()
                del self._active[node]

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
            is_stuck = not row or row.has_ended or record.trouble or is_hopeless(row.reason)
            if is_pending and not self._is_humble and node.name not in taken:
                is_stuck = is_stuck or row.reason == "Resources"
            if is_stuck and not self._active:
                with self.visiting(node):
                    job.started()  # which finds out why not
                    continue
            elif is_pending and self._is_humble:
                has_room = free_gpus(node, record) >= max(1, total(job.request.per_node, "gpu"))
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

    def conclude(self):
        __tracebackhide__ = True
        unchecked = [f"{hostlist.compress(at)}: {why}" for why, at in self._unchecked.items()]
        if self._wrong:
            raise Wrong("\n".join(self._wrong + [f"could not check {at}" for at in unchecked]))
        if unchecked:
            raise CouldNotCheck("\n".join(unchecked))
        if not self._is_right and self._skipped:
            raise self._skipped[0]
        if not self._is_right:
            raise NotApplicable("no GPU that this check needs is free now")
