"""The hardware as a job finds it: what the tests ask of the probe and of the load."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from atf.cluster.polling import happens
from atf.errors import CouldNotCheck, Wrong
from atf.gpu import probe
from atf.gpu.errors import DeviceFailed, NoDevice, NoGpu
from atf.gpu.hold import Status
from atf.gpu.processes import Process

if TYPE_CHECKING:
    from atf.jobs.gate import Command
    from atf.jobs.job import Job

LOAD_SECONDS = 120

_PATIENCE = 60
_WINDOW_SECONDS = 1.0
_CANNOT_EXECUTE = (126, 127)


@dataclass(frozen=True)
class Client:
    """`multiprocessors` is how many the job may use."""

    is_mps_client: bool
    multiprocessors: int
    uuid: str
    pipes: str


@dataclass(frozen=True)
class Usage:
    """The processes and memory on a job's cards, apart from an MPS or X server."""

    uuids: list[str]
    processes: list[Process]
    memory: int


class Inside:
    """Runs things in a job of one task."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._client: Client | None = None

    def __str__(self) -> str:
        return f"{self.job} on {self.job.task.node}"

    def computes_on(self) -> list[str]:
        """The UUIDs of the GPUs that CUDA shows, each of which has computed a right product."""
        return sorted(self._ask("compute"))

    def allocated(self) -> list[str]:
        """The UUIDs of the GPUs that the controller gave the job, found without CUDA."""
        return self._survey()[0]

    def as_mps_client(self) -> Client:
        """Raises Wrong, and says why, unless the job is a client of an MPS daemon."""
        client = self._client = self._client or Client(**self._ask("client"))
        if not client.is_mps_client:
            raise Wrong(
                f"{self} is no MPS client: it reaches no daemon in {client.pipes}, so nothing "
                f"enforces its {self.job.percentage} percent, and it can use "
                f"{client.multiprocessors} of {self._whole(client)} multiprocessors. "
                "Slurm does not start nvidia-cuda-mps-control: the Prolog must, "
                "and jobs need the same CUDA_MPS_PIPE_DIRECTORY as the daemon."
            )
        return client

    def multiprocessors(self) -> tuple[int, int]:
        """How many an MPS job may use, and how many its GPU has."""
        client = self.as_mps_client()
        return client.multiprocessors, self._whole(client)

    def memory_under_cap(self) -> tuple[int, int]:
        """The bytes that the job gets when it tries to pass its cap, and that cap."""
        report = self._ask("cap")
        return report["granted"], report["cap"]

    def usage(self) -> Usage:
        uuids, visible = self._survey()
        cards = [card for card in visible if card["uuid"] in uuids]
        if len(cards) < len(uuids) or any(card["memory_used"] is None for card in cards):
            raise CouldNotCheck(f"NVML does not show {self} the use of {', '.join(uuids)}")
        everybody = [Process(**process) for card in cards for process in card["processes"]]
        of_services = sum(process.memory or 0 for process in everybody if process.is_service)
        return Usage(
            uuids,
            [process for process in everybody if not process.is_service],
            sum(card["memory_used"] for card in cards) - of_services,
        )

    @contextmanager
    def computing(self) -> Iterator[Running]:
        """Full load until the block ends. It then stops gently, to spare its MPS neighbours."""
        command = self.job.task.spawn(_hold("--sleep=0"))
        load = Running(self, command)
        try:
            yield load
        finally:
            command.terminate()
            exit_code = command.wait().exit_code
        if exit_code:
            raise load.failure()

    def leave_running(self) -> Running:
        """An idle holder of the job's GPUs, in the background, which only Slurm will end."""
        hold = _hold("--compute=0.01", f"--sleep={LOAD_SECONDS}")
        load = Running(self, self.job.task.spawn(["sh", "-c", '"$@" & wait $!', "sh", *hold]))
        load.status_after(0)
        return load

    def _survey(self) -> tuple[list[str], list[dict[str, Any]]]:
        """The UUIDs of the job's GPUs, and all cards that NVML shows it."""
        node = self.job.task.node
        assert node
        gpus = [node.gpus[index] for index in self.job.allocation.devices]
        files = [gpu.file for gpu in gpus if gpu.file]
        report = self._ask("cards", *files)
        cards = report["cards"]
        if len(files) == len(gpus):
            uuids = [report["files"][file] or f"no GPU at {file}" for file in files]
        elif len(cards) == len(gpus):  # a cgroup hides all others, or there are none
            uuids = [card["uuid"] for card in cards]
        elif len(cards) == len(node.gpus) and len(node.gpu_types) <= 1:
            uuids = [cards[gpu.index]["uuid"] for gpu in gpus]
        else:
            raise CouldNotCheck(
                f"cannot tell which of the {len(cards)} cards {self} was given: "
                "that takes a gres.conf that can be read here and names their files"
            )
        return sorted(uuids), cards

    def _whole(self, client: Client) -> int:
        return int(self._ask("whole", client.uuid)[client.uuid])

    def _ask(self, verb: str, *arguments: str) -> Any:
        result = self.job.task.run(probe.command(verb, *arguments))
        if result.exit_code in _CANNOT_EXECUTE or "No module named" in result.stderr:
            raise NoGpu(
                f"{self} cannot run slurm-atf with {sys.executable}: "
                "install slurm-atf[gpu] in a folder that the nodes share"
            )
        try:
            return probe.answer(result.stdout, result.stderr, f"in {self}")
        except NoDevice as error:  # there is a driver, and Slurm says that there is a GPU
            raise Wrong(f"{error}, though the job was given one") from None


class Running:
    """`atf gpu hold` in a job. All times are its node's."""

    def __init__(self, inside: Inside, command: Command) -> None:
        self._inside, self._command = inside, command

    @property
    def pid(self) -> int:
        return self.status_after(0).pid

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
        is_verdict = self._command.has_ended and self._command.wait().exit_code == 1
        kind = DeviceFailed if is_verdict and words.startswith("Error:") else CouldNotCheck
        return kind(f"the load in {self._inside} failed: {words}")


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


def _hold(*options: str) -> list[str]:
    # With a time limit, so that it is gone in the end even where Slurm fails to end it.
    limit = f"--duration={LOAD_SECONDS}"
    return probe.command("hold", "--fraction=0", "--interval=0.2", "--json", limit, *options)
