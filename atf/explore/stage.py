"""A sandbox and what runs in it: looking at that, waiting for it and ending it."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from atf.cluster.polling import ticks
from atf.cluster.request import Request
from atf.conf import conffile, topology
from atf.errors import BadInput, CouldNotCheck
from atf.explore import commands
from atf.explore.console import Console
from atf.explore.events import Event
from atf.explore.operations import Operation
from atf.explore.tasks import Tasks
from atf.rules import books, counts, history
from atf.rules.alike import Attempt
from atf.rules.history import Hold, Refusal
from atf.sandbox.provider import Sandbox
from atf.slurm.commands import stop
from atf.slurm.records import NodeRecord

_PATIENCE = 30


class Rejected(BadInput):
    """The shape cannot be searched."""


@dataclass(eq=False)
class Running:
    """A job or a step."""

    name: str
    id: str
    request: Request
    holds: list[Hold] = field(default_factory=list)
    job: Running | None = None
    srun: subprocess.Popen[str] | None = None
    is_batch: bool = False
    is_suspended: bool = False


class Stage:
    def __init__(self, sandbox: Sandbox, console: Console) -> None:
        self.sandbox = sandbox
        self.nodes = sandbox.inventory.nodes
        self.jobs: dict[str, Running] = {}
        self.steps: dict[str, Running] = {}
        home = sandbox.route_to([]).partition
        self._open = [n for n in self.nodes.values() if sandbox.route_to([n]).partition == home]
        self._fabric = _fabric_of(sandbox)
        self._attempts: list[Attempt] = []
        self._console = console
        self._tasks = Tasks(sandbox.workspace.path, sandbox.slurm)
        self._ended: list[Hold] = []
        self._begun = time.monotonic()
        if troubles := [node.record.trouble for node in self.nodes.values() if node.record.trouble]:
            raise Rejected(f"Slurm rejects the configuration: {'; '.join(troubles)}")
        if "cons_tres" not in (select := sandbox.inventory.config.get("selecttype", "")):
            raise Rejected(f"the search needs select/cons_tres, and this cluster has {select}")

    @property
    def holds(self) -> list[Hold]:
        """What is held now."""
        return [hold for each in (*self.jobs.values(), *self.steps.values()) for hold in each.holds]

    @property
    def _job_holds(self) -> list[Hold]:
        return [hold for job in self.jobs.values() for hold in job.holds]

    @property
    def _has_suspended(self) -> bool:
        """Whether some job holds its GPUs and memory, but not its CPUs."""
        return any(job.is_suspended for job in self.jobs.values())

    def _has_steps(self, job: Running) -> bool:
        return any(step.job is job for step in self.steps.values())

    def is_idle(self) -> bool:
        """Cancels all jobs, and tells whether the nodes have everything back."""
        nodes = self._cancel(list(self.jobs.values())) if self.jobs else self._console.nodes()
        self._attempts.clear()
        return not any(node.trouble or node.gres_in_use for node in nodes)

    def _cancel(self, jobs: list[Running]) -> list[NodeRecord]:
        """Returns the nodes as they are once the jobs have left them."""
        result = self.sandbox.slurm.run(["scancel", *(job.id for job in jobs)])
        if not result.ok:
            raise CouldNotCheck(str(result))
        return self._await_end(jobs)

    def _await_end(self, jobs: list[Running], first: float = 0.04) -> list[NodeRecord]:
        nodes: list[NodeRecord] = []

        def have_left() -> bool:
            nodes[:] = self._console.nodes()
            return not any("COMPLETING" in node.states for node in nodes)

        self._wait(f"job {jobs[0].name} to end", have_left, first, 0.1)
        for job in jobs:
            self.jobs.pop(job.name, None)
            history.end(job.holds)
            self._ended += job.holds
        for step in [step for step in self.steps.values() if step.job in jobs]:
            assert step.srun
            stop(step.srun)
            history.end(step.holds)
            del self.steps[step.name]
        return nodes

    def _check_returned(self, records: list[NodeRecord], event: Event) -> None:
        event.used = " ".join(f"{node.name} {node.fields.get('GresUsed')}" for node in records)
        event.history.violations += counts.returned(records, self.nodes, self.holds)
        if not (self._has_suspended or event.history.violations):
            event.history.violations += books.counted(records, self.nodes, self._job_holds)

    def _note_refusal(
        self, job: Operation | Running, event: Event, *, was_alone: bool | None = None
    ) -> None:
        """In a contest, `was_alone` says that it could push aside all that ran beside it."""
        if event.refusal:
            nodes = [node for node in self._open if node.name in (event.reserved or self.nodes)]
            is_due, beside = (True, self._job_holds) if was_alone is None else (was_alone, [])
            event.history.refusals.append(
                Refusal(
                    job.name, job.request, event.refusal, is_due, nodes, (), beside, self._fabric
                )
            )

    def _check_kept(self, jobs: list[Running], event: Event) -> None:
        for job in jobs:
            record = self._console.job(job.id)
            if record.state not in ("RUNNING", "SUSPENDED"):
                raise CouldNotCheck(f"job {job.name} is {record.state}, though nothing ended it")
            event.given[job.name] = commands.given(record)
            event.history.violations += counts.kept(job.holds, record.allocations)

    def _wait(
        self, what: str, is_done: Callable[[], bool], first: float = 0.03, longest: float = 0.05
    ) -> None:
        # A needless look takes CPU time from the other workers, and a pause takes none.
        time.sleep(first)
        for _ in ticks(_PATIENCE, first, longest):
            if is_done():
                return
            self.sandbox.keeper.check()
        raise CouldNotCheck(f"timed out after {_PATIENCE} s waiting for {what}")


def _fabric_of(sandbox: Sandbox) -> topology.Fabric:
    lines = (
        conffile.read(sandbox.path / topology.FILE) if topology.FILE in sandbox.shape.files else ()
    )
    return topology.Fabric.of(sandbox.shape.settings.get("TopologyPlugin", ""), lines)
