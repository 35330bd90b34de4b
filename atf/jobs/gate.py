"""This side of gate.sh: reads the tasks' reports and gives them orders, through a shared folder."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from atf.cluster.polling import happens
from atf.cluster.workspace import Workspace
from atf.slurm.commands import COMMAND_TIMEOUT, CommandTimeout, Result
from atf.slurm.environment import DEVICE_VARIABLES, PERCENTAGE, PIPES

GPU_VARIABLES = (
    *DEVICE_VARIABLES, PERCENTAGE,
    "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE",
)  # fmt: skip
# Nothing else of a job's environment is ever written down, so no key or token can be.
_REPORTED = (
    *GPU_VARIABLES,
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURMD_NODENAME",
    "SLURM_CPUS_ON_NODE", PIPES, "HIP_VISIBLE_DEVICES",
)  # fmt: skip


class Gate:
    """The folder of one job or step. A script is one task; a step has as many as srun says."""

    def __init__(self, workspace: Workspace, *, is_script: bool, is_gentle: bool = False) -> None:
        self.is_script = is_script
        self.folder = workspace.new_folder()
        self.name = f"{workspace.name}-{self.folder.name}"
        self.log = self.folder / "log"
        self._script = workspace.path / "gate.sh"
        self._reports: dict[int, dict[str, str]] = {}
        self._commands = 0
        self.reported_at = math.inf
        """When all tasks were first seen to have reported."""
        if is_gentle:
            (self.folder / "gentle").touch()
        if not self._script.exists():
            (workspace.path / "variables").write_text(" ".join(_REPORTED) + "\n")
            shutil.copyfile(Path(__file__).with_name("gate.sh"), self._script)
        (self.folder / "orders").touch()
        if workspace.is_local:
            os.mkfifo(self.folder / "bell.0")

    @property
    def argv(self) -> list[str]:
        role = "script" if self.is_script else "task"
        return ["/bin/sh", str(self._script), str(self.folder), role]

    @property
    def void(self) -> Path:
        """A file that is there once the submission under the present name has been given up."""
        return self.folder / f"{self.name}.void"

    def rename(self) -> None:
        """For a second submission, which must not be taken for the first."""
        self.void.touch()
        self.log.unlink(missing_ok=True)
        self.name += "b"

    def ask_about(self, devices: Iterable[str]) -> None:
        """Has each task report which of these files it may read, as the lines of `readable`."""
        (self.folder / "devices").write_text("".join(f"{file}\n" for file in devices))

    def reports(self) -> dict[int, dict[str, str]]:
        """The variables of each task that has begun, by rank."""
        for rank in self._ranks("task") - set(self._reports):
            *pairs, last = self.read(f"task.{rank}").removesuffix("\0").split("\0")
            if last == "end":
                self._reports[rank] = dict(pair.partition("=")[::2] for pair in pairs)
        return dict(sorted(self._reports.items()))

    def all_have_reported(self) -> bool:
        reports = list(self.reports().values())
        is_step = reports and not self.is_script
        if len(reports) < (int(reports[0].get("SLURM_STEP_NUM_TASKS", 1)) if is_step else 1):
            return False
        self.reported_at = min(self.reported_at, time.monotonic())
        return True

    def release(self, exit_code: int = 0) -> None:
        self.order(f"all release {exit_code}")

    def unreleased(self) -> set[int]:
        """The ranks that have begun and not yet answered `release`."""
        return set(self._reports) - self._ranks("released")

    def spawn(self, rank: int, script: str, argv: Sequence[str]) -> Command:
        self._commands += 1
        (self.folder / f"run.{self._commands}").write_text(script + "\n")
        self.order(f"{rank} run {self._commands}")
        return Command(self, rank, self._commands, argv)

    def follow(self, parent: Gate) -> None:
        """Hears that this is the gate of a step whose srun `parent` has just started."""

    def order(self, line: str) -> None:
        with (self.folder / "orders").open("a") as orders:
            orders.write(line + "\n")
        for rank in self._ranks("bell"):
            # A task that is not listening yet reads its orders before it first does.
            with contextlib.suppress(OSError):
                _ring(self.folder / f"bell.{rank}")

    def read(self, name: str) -> str:
        """A file that a node writes; empty until it does."""
        # Listing the folder makes NFS forget that the file was missing a moment ago.
        there = name in os.listdir(self.folder)  # noqa: PTH208
        return (self.folder / name).read_bytes().decode(errors="replace") if there else ""

    def _ranks(self, kind: str) -> set[int]:
        names = (name.partition(".") for name in os.listdir(self.folder))  # noqa: PTH208
        return {int(rank) for stem, _, rank in names if stem == kind and rank.isdecimal()}


def _ring(bell: Path) -> None:
    with os.fdopen(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        pipe.write(b"\n")


class Command:
    """A command that runs inside a task, with its environment and on its node."""

    def __init__(self, gate: Gate, rank: int, number: int, argv: Sequence[str]) -> None:
        self._gate, self._rank, self._number = gate, rank, number
        self._argv = tuple(argv)
        self._begun = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return self._read("exit").endswith("\n")

    @property
    def stdout(self) -> str:
        """What it has written so far."""
        return self._read("out")

    @property
    def stderr(self) -> str:
        return self._read("err")

    def terminate(self) -> None:
        self._gate.order(f"{self._rank} signal {self._number} TERM")

    def wait(self, timeout: float = COMMAND_TIMEOUT) -> Result:
        ended = happens(lambda: self.has_ended, timeout)
        exit_code = int(self._read("exit")) if ended else -1
        duration = time.monotonic() - self._begun
        result = Result(self._argv, exit_code, self.stdout, self.stderr, duration)
        if not ended:
            self.terminate()
            raise CommandTimeout(result)
        return result

    def _read(self, kind: str) -> str:
        return self._gate.read(f"{kind}.{self._number}")
