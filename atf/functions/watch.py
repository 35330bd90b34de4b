"""Enters the jobs of a test's own commands into its history, from the controller's records.

They have no gate, and a record loses its GPUs when its job ends. So srun keeps the records just
before it launches a step, and atf looks whenever the test has submitted or waited for a job.
"""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Iterable
from pathlib import Path

from atf.cluster.provider import Provider
from atf.functions import leftovers
from atf.plugin.trial import Trial
from atf.rules import counts
from atf.rules.hold import Hold
from atf.sandbox.provider import Sandbox
from atf.slurm import queries
from atf.slurm.records import JobRecord
from atf.waits.asked import request_of

_KEEP = """#!/bin/sh
cd {folder} && scontrol -d show job {which} >"$$.part" 2>/dev/null && mv "$$.part" "$$.jobs"
exit 0
"""


class Watch:
    """Of one cluster. Two jobs count as side by side only if one listing shows both running."""

    def __init__(self, provider: Provider, folder: Path) -> None:
        self.provider, self._folder = provider, folder
        self._trial: Trial | None = None
        self._running: dict[str, list[Hold]] = {}
        which = "" if isinstance(provider, Sandbox) else '"$SLURM_JOB_ID"'
        (folder / "keep").write_text(_KEEP.format(folder=shlex.quote(str(folder)), which=which))
        (folder / "keep").chmod(0o700)

    @property
    def environment(self) -> dict[str, str]:
        """The variable would replace the cluster's own SrunProlog."""
        has_own = self.provider.inventory.config.get("srunprolog")
        return {} if has_own else {"SLURM_PROLOG": str(self._folder / "keep")}

    def look(self, trial: Trial) -> None:
        if trial is not self._trial:
            self._trial, self._running = trial, {}
        for kept in sorted(self._folder.glob("*.jobs"), key=lambda file: file.stat().st_mtime_ns):
            self._enter(trial, JobRecord.parse_all(kept.read_text(errors="replace")))
            kept.unlink()
        running = queries.queue(self.provider.slurm, "--me", "--states=running")
        if ours := {job.id for job in running if leftovers.is_ours(self.provider, job)}:
            records = queries.jobs(self.provider.slurm, min(ours) if len(ours) == 1 else None)
            self._enter(trial, (each for each in records if {each.id, each.label} & ours))

    def look_for_leaks(self, trial: Trial) -> None:
        """Only in a sandbox whose queue is empty is it certain that nothing may be in use."""
        provider = self.provider
        if isinstance(provider, Sandbox) and not queries.queue(provider.slurm):
            for name, record in queries.nodes(provider.slurm, provider.inventory.nodes).items():
                leak = counts.leaked(provider.inventory.nodes[name], record)
                trial.history.violations += [leak] if leak else []

    def _enter(self, trial: Trial, records: Iterable[JobRecord]) -> None:
        gated = {job.gate.name for job in trial.cluster.group.jobs} if trial.cluster else set()
        now, before, self._running = time.monotonic(), self._running, {}
        for record in records:
            if record.state == "RUNNING" and record.fields["JobName"] not in gated:
                key = repr((record.id, record.allocations))
                self._running[key] = before.get(key) or self._begin(trial, record, now)
                for hold in self._running[key]:
                    hold.end = math.nextafter(now, math.inf)

    def _begin(self, trial: Trial, record: JobRecord, now: float) -> list[Hold]:
        nodes, request = self.provider.inventory.nodes, request_of(record)
        if each := record.fields.get("NtasksPerTRES"):
            request = request.with_defaults({"ntasks-per-gpu": each})
        if not set(record.allocations) <= set(nodes):
            return []
        # A job may run again, and a new sandbox uses the ids of the last.
        earlier = {hold.holder for hold in trial.history.holds}
        names = (record.label + "'" * times for times in range(len(earlier) + 1))
        name = next(each for each in names if each not in earlier)
        given = record.allocations.items()
        holds = [Hold(name, nodes[node], request, (), it, start=now) for node, it in given]
        trial.history.holds += holds
        return holds
