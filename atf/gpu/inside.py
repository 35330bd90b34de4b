"""What only the hardware tests ask of a job: who uses its cards, its memory cap, and its rate."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from atf.cluster.polling import happens
from atf.errors import BadInput, CouldNotCheck, NotApplicable
from atf.gpu import jobload, mps, python_module
from atf.gpu.asking import answers, before_cuda, parse_answers, probe_command, time_limit
from atf.gpu.errors import DeviceFailed, NoGpu
from atf.gpu.hold import Status
from atf.gpu.inspection import Cards
from atf.gpu.sizes import GIB, MIB, parse_size, show_size
from atf.jobs.devices import Devices, finish, survey
from atf.rules.cards.look import Look, Process, State, granted_uuids

if TYPE_CHECKING:
    from atf.jobs.cluster import Cluster
    from atf.jobs.gate import Command
    from atf.jobs.job import Job

LOAD_SECONDS = 120
"""What is started in a job is gone after this long, even where Slurm fails to end it."""

_PATIENCE = 60
_WINDOW_SECONDS = 1.0
_NO_INSTALLATION = re.compile("No module named|not found|Permission denied|packages are missing")
_DEFAULT_CAP = (
    f'echo "get_default_device_pinned_mem_limit ${{CUDA_VISIBLE_DEVICES:-0}}" | {mps.CONTROL}'
)


@dataclass(frozen=True)
class Usage:
    """The processes and memory on a job's cards, apart from an MPS or X server."""

    uuids: list[str]
    processes: list[Process]
    memory: int


class Inside:
    """Runs things in a job of one task. Raises NoGpu where no card can be asked."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self.job = job
        self._cards = Cards(cluster)
        self._folder = cluster.provider.workspace.path
        self._is_shared = cluster.provider.workspace.is_shared
        self._look: Look | None = None
        self._survey = finish(survey(job.task))
        self._require_cards()
        if self._survey.devices is not Devices.NVIDIA:
            raise NoGpu("the hardware tests know NVIDIA's cards only")

    def __str__(self) -> str:
        return f"{self.job} on {self.job.task.node}"

    def checked(self) -> Look:
        """Raises Wrong unless the job computes on its cards, and within its MPS percentage."""
        self._look = self._look or next(iter(self._cards.check(self.job)), None)
        self._require_cards()
        if not (self._look and self._look.sight.has_computed):
            raise NoGpu(f"{self} has no python3")
        return self._look

    def computes_on(self) -> list[str]:
        """The UUIDs of the GPUs that CUDA shows, each of which has computed rightly."""
        return sorted(self.checked().uuids)

    def allocated(self) -> list[str]:
        """The UUIDs of the GPUs that the controller gave the job, found without CUDA."""
        return sorted(state.uuid for state in self._states())

    def multiprocessors(self) -> tuple[int | None, int | None]:
        """How many an MPS job may use, and how many its GPU has."""
        (card,) = self.checked().sight.cards
        return card.multiprocessors, self.checked().whole(card).multiprocessors

    def memory_under_cap(self) -> tuple[int, int]:
        """The bytes that the job gets when it tries to pass its cap, and that cap."""
        (uuid,) = self.computes_on()
        cap = self._cap(uuid)
        if (self._states()[0].free or 0) < cap + GIB:
            raise CouldNotCheck(f"the GPU has too little free to exceed a cap of {show_size(cap)}")
        return self._ask(f"allocate={cap + 1}"), cap

    def usage(self) -> Usage:
        states = self._states()
        everybody = [process for state in states for process in state.processes]
        of_services = sum(process.memory or 0 for process in everybody if process.is_service)
        return Usage(
            sorted(state.uuid for state in states),
            [process for process in everybody if not process.is_service],
            sum(state.used or 0 for state in states) - of_services,
        )

    @contextmanager
    def computing(self) -> Iterator[Running]:
        """Full load until the block ends. It then stops gently, to spare its MPS neighbours."""
        if not self._is_shared:
            raise NotApplicable("the load needs a folder that the nodes share with this host")
        command = self.job.task.spawn([*python_module(jobload.__name__), str(LOAD_SECONDS)])
        load = Running(self, command)
        try:
            yield load
        finally:
            command.terminate()
            exit_code = command.wait().exit_code
        if exit_code:
            raise load.failure()

    def leave_running(self) -> int:
        """The id of an idle process on the job's GPUs, in the background, for Slurm to end."""
        probe = probe_command(self._folder, 2 * LOAD_SECONDS, f"occupy={LOAD_SECONDS}")
        command = self.job.task.spawn(["sh", "-c", '"$@" & wait $!', "sh", *probe])
        happens(lambda: parse_answers(command.stdout) or command.has_ended, time_limit())
        found = parse_answers(command.stdout)
        if "occupy" not in found:
            raise DeviceFailed(
                f"in {self}, {found.get('occupy failed', 'the driver does not answer')}"
            )
        return int(found["occupy"])

    def _states(self) -> list[State]:
        """Those of the cards that the controller gave the job."""
        task, gpus = self.job.task, self.job.allocation.devices
        sight = finish(before_cuda(task, self._folder, reach=False))
        if not sight.has_computed:
            raise NoGpu(f"{self} has no python3")
        if sight.states is None:
            raise DeviceFailed(f"in {self}, {sight.nvml_failure or 'NVML cannot be loaded'}")
        if any(state.is_partitioned for state in sight.states):
            raise NotApplicable("MIG is on, and the hardware tests know whole cards only")
        uuids = granted_uuids(task, gpus, self._survey.minors, sight) or ()
        states = [s for s in sight.states if s.uuid in uuids and s.used is not None]
        if len(states) < len(gpus):
            raise CouldNotCheck(
                f"cannot tell which of the {len(sight.states)} cards {self} was given: "
                "that takes a gres.conf that can be read here and names their files"
            )
        return states

    def _cap(self, uuid: str) -> int:
        """From the job's variable, as in `0=1G,1=512M`, or else from the daemon's default."""
        task = self.job.task
        entries = task.run(["printenv", mps.CAP]).stdout.split(",")
        caps = dict(entry.strip().partition("=")[::2] for entry in entries)
        by_uuid = [name for name in caps if name.startswith("GPU-") and uuid.startswith(name)]
        names = (*by_uuid, "0", task.env.get("CUDA_VISIBLE_DEVICES"))
        text = next((caps[name] for name in names if name in caps), None)
        if not text and (default := task.run(["sh", "-c", _DEFAULT_CAP])).ok:
            text = default.stdout.strip()
        try:
            cap = parse_size(text or "0", MIB)
        except BadInput as error:
            raise CouldNotCheck(f"the memory cap cannot be read: {error}") from None
        if not cap:
            raise NotApplicable(f"MPS jobs have no memory cap, by {mps.CAP} or by the daemon")
        return cap

    def _require_cards(self) -> None:
        assert self.job.task.node
        try:
            self._cards.require(self.job.task.node)
        except NotApplicable as error:
            raise NoGpu(str(error)) from None

    def _ask(self, question: str) -> Any:
        found, name = finish(answers(self.job.task, self._folder, question)), question.split("=")[0]
        if name not in found:
            raise DeviceFailed(f"in {self}, {found.get(f'{name} failed')}")
        return found[name]


class Running:
    """The load in a job. All times are its node's."""

    def __init__(self, inside: Inside, command: Command) -> None:
        self._inside, self._command = inside, command

    def statuses(self) -> list[Status]:
        """Those since it began to compute."""
        lines = self._command.stdout.split("\n")[:-1]
        return [status for line in lines if (status := Status(**json.loads(line))).elapsed]

    def status_after(self, moment: float) -> Status:
        """Waits for the first status from that time on."""

        def find() -> Status | None:
            return next((status for status in self.statuses() if status.time >= moment), None)

        happens(lambda: find() or self._command.has_ended, _PATIENCE)
        if status := find():
            return status
        raise self.failure()

    def failure(self) -> Exception:
        words = self._command.stderr.strip() or "it fell silent"
        if _NO_INSTALLATION.search(words):
            return NoGpu(
                f"jobs cannot run the load with {sys.executable}: "
                "install slurm-atf[gpu] in a folder that the nodes share"
            )
        kind = DeviceFailed if words.startswith(jobload.FAILED) else CouldNotCheck
        return kind(f"the load in {self._inside} failed: {words.splitlines()[-1]}")


def rates(*loads: Running) -> list[float]:
    """The verified products per second of each, over one window in which all were running."""
    begin = max(load.status_after(0).time for load in loads)
    begin = max(begin, *(load.statuses()[-1].time for load in loads))
    return [_rate(load, begin) for load in loads]


def _rate(load: Running, begin: float) -> float:
    first = load.status_after(begin)
    last = load.status_after(first.time + _WINDOW_SECONDS)
    # A small share of a small card needs longer for a count that means something.
    while last.verified - first.verified < 20 and last.time - first.time < 20:
        last = load.status_after(last.time + _WINDOW_SECONDS)
    return (last.verified - first.verified) / (last.elapsed - first.elapsed)
