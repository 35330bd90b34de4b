"""Gets a share onto each GPU of a node, one after another.

No option names a GPU. So jobs of whole GPUs hold those that Slurm would take first, for the moment
that it takes to place the share.
"""

import contextlib
import itertools
import math
import time
from collections import defaultdict

from atf import CouldNotCheck, Wrong
from atf.jobs.devices import has_cards
from atf.slurm import hostlist

# After this, a step or a job that has not begun is worth the queries that tell why.
_SLOW_SECONDS = 20
# How long GPUs are held for a share to be placed, where users may be waiting for them. On a node
# with cards the Prolog has work to do first.
_HOLD_SECONDS, _WITH_CARDS = 1.5, 6
# A node's GPUs stay held while the other nodes' queries take their turns.
_NODES_AT_ONCE = 4


def briefly_until(condition, seconds=_SLOW_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        yield


def _free_with_shares(node, record):
    used = {index for item in record.gres_used if item.name == "gpu" for index in item.indices}
    return {gpu.index for gpu in node.gpus if gpu.index not in used and node.shares[gpu.index]}


def _jobs_to_hold(node, count):
    """Their sizes. Between sockets, only jobs of one GPU are placed in the order of a share."""
    has_sockets = node.sockets > 1 and any(item.sockets for item in node.record.gres)
    return [1] * count if has_sockets else [count]


class Shares:
    """`asked` has each node's `--gres`, and `look(node, job)` judges a job of it."""

    def __init__(self, cluster, rounds, asked, look):
        self._cluster, self._rounds, self._asked, self._look = cluster, rounds, asked, look
        self._tried = defaultdict(set)
        self._placed, self._sizes, self._sent = set(), {}, {}

    def try_one_gpu(self):
        self._rounds.visit({node: {"gres": gres} for node, gres in self._asked.items()}, self._try)

    def try_the_other_gpus(self, records, wanted):
        due = {node: _free_with_shares(node, record) for node, record in records.items()}
        for count in itertools.count(1):
            # A node drops out once it has had no room for a share.
            left = [node for node in due if node in self._placed and due[node] - self._tried[node]]
            sizes = {node: _jobs_to_hold(node, count) for node in left if count < wanted[node]}
            self._sizes = {node: each for node, each in sizes.items() if len(each) < node.max_jobs}
            self._placed = set()
            if not self._sizes:
                break
            try:
                self._cluster.group.finish()  # or the GPUs of the round before would not be free
            except CouldNotCheck as error:
                for node in self._sizes:
                    self._rounds.could_not_check(node, error)
                return
            self._run_a_round()
        if left := [n.name for n in due if self._tried[n] and due[n] - self._tried[n]]:
            self._cluster.history.observed.remarks.append(
                f"on {hostlist.compress(left)}, Slurm could not be made to put a share on every "
                "free GPU, so some were tried as whole GPUs only"
            )

    def _run_a_round(self):
        rounds, sizes = self._rounds, self._sizes
        at_once = _NODES_AT_ONCE if rounds.only_free else math.inf
        if rounds.only_free and self._cluster.provider.guard:
            # A held job waits for the scheduler's pass. Let go together, all begin in the same one.
            shares = {node: {"gres": self._asked[node]} for node in sizes}
            rounds.visit(shares, self._try, at_once=at_once, ahead=sizes)
        else:
            holders = {node: {"gres": f"gpu:{each[0]}"} for node, each in sizes.items()}
            rounds.visit(holders, self._try_beside, at_once=at_once)

    def _try(self, node, job):
        self._placed.add(node)
        gpus = set(job.allocation.shares)
        if not gpus or gpus - self._tried[node]:
            self._tried[node] |= gpus
            yield from self._look(node, job)

    def _try_beside(self, node, first):
        cluster, jobs = self._cluster, [first]
        seconds = _WITH_CARDS if has_cards(node) else _HOLD_SECONDS
        until = first.gate.reported_at + (seconds if self._rounds.only_free else _SLOW_SECONDS)

        def send(gres):
            """srun is answered at once, where sbatch would wait for the scheduler's next pass."""
            return cluster.srun(gres=gres, node=node, ntasks=1)

        def have_begun():
            return all(job.has_settled for job in jobs)

        try:
            jobs += [send(f"gpu:{size}") for size in self._sizes[node][1:]]
            yield from briefly_until(have_begun, until - time.monotonic())
            job = self._sent[node] = send(self._asked[node])
            jobs.append(job)
            yield from briefly_until(have_begun, until - time.monotonic())
            for holder in jobs[:-1]:
                holder.dismiss()
            yield from briefly_until(lambda: job.has_settled)  # a Prolog may take its time
            if job.has_settled:
                with contextlib.suppress(CouldNotCheck, Wrong):  # each raises its own again
                    cluster.group.start_all(self._sent.values())  # one query for many nodes
                yield from self._try(node, job.started())
        finally:
            self._sent.pop(node, None)
            for job in jobs:
                job.dismiss()
            if waiting := [job for job in jobs if not job.has_settled]:
                cluster.group.cancel(waiting)
