"""Runs commands: argument lists, a fixed environment and a deadline on each."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from atf.errors import ControllerDown, CouldNotCheck
from atf.slurm import answers

COMMAND_TIMEOUT = 60.0


@dataclass(frozen=True)
class Result:
    """A command that has ended."""

    argv: tuple[str, ...]
    exit_code: int
    stdout: str
    stderr: str
    duration: float

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def answer(self) -> answers.Answer:
        return answers.read(self.stderr or self.stdout, ok=self.ok)

    def __str__(self) -> str:
        said = (self.stderr or self.stdout).strip()
        return f"`{shlex.join(self.argv)}` exited with {self.exit_code}: {said}"


class CommandTimeout(CouldNotCheck):
    """A command outran its deadline and was stopped. `result` has its output so far."""

    def __init__(self, result: Result) -> None:
        said = f": {result.stderr.strip()}" if result.stderr.strip() else ""
        super().__init__(f"`{shlex.join(result.argv)}` hung for {result.duration:.0f} s{said}")
        self.result = result


class Slurm:
    """The commands of one cluster.

    `query_rate` caps status queries per second. `outage` is how many seconds the controller may
    stay away, as in a restart. `on_start` hears the id of every process that is started.
    """

    def __init__(
        self,
        environment: Mapping[str, str],
        *,
        query_rate: float | None = None,
        outage: float = 0.0,
        on_start: Callable[[int], None] | None = None,
    ) -> None:
        self.environment = dict(environment)
        self.outage = outage
        self.queries = self._started = 0
        self._pace = _Pace(query_rate) if query_rate else None
        self._turn = threading.Lock()
        self._on_start = on_start

    @property
    def actions(self) -> int:
        """How many commands have been started that may change something."""
        return self._started - self.queries

    def run(
        self,
        argv: Sequence[str],
        *,
        timeout: float = COMMAND_TIMEOUT,
        input: str | None = None,
        cwd: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Result:
        """Runs a command to its end, whatever its exit code."""
        begun = time.monotonic()
        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        process = self._start(argv, stdin, subprocess.PIPE, subprocess.PIPE, cwd, environment)

        def result(output: tuple[str, str]) -> Result:
            return Result(tuple(argv), process.returncode, *output, time.monotonic() - begun)

        try:
            return result(process.communicate(input, timeout))
        except subprocess.TimeoutExpired:
            stop(process)
            raise CommandTimeout(result(_output_so_far(process))) from None
        except BaseException:
            stop(process)
            raise

    def spawn(
        self, argv: Sequence[str], *, log: Path, cwd: Path, talk: Path | None = None
    ) -> subprocess.Popen[str]:
        """Starts a command that runs as long as a job does. The caller must `stop` it.

        With `talk`, its input is a pipe and its standard output goes to that file.
        """
        stdin = subprocess.PIPE if talk else subprocess.DEVNULL
        with log.open("a") as errors, (talk or log).open("a") as output:
            return self._start(argv, stdin, output, errors, cwd, None)

    def query(self, *argv: str, absent: str | None = None) -> str:
        """The output of a status query. It may fail with words that match `absent`."""
        return self._insist(argv, absent, self._wait_for_turn)

    def cancel(self, ids: Sequence[str]) -> None:
        """Has the controller end these jobs. Raises CouldNotCheck if it has not agreed to."""
        if ids:
            gone = "already completing or completed|Invalid job id"
            self._insist(["scancel", "--quiet", *ids], gone, lambda: None)

    def _insist(self, argv: Sequence[str], absent: str | None, before: Callable[[], None]) -> str:
        """Runs a command that does no harm if it is obeyed twice, until it gets an answer."""
        deadline = time.monotonic() + self.outage
        while True:
            before()
            try:
                result = self.run(argv)
            except CommandTimeout as error:
                raise ControllerDown(f"the controller does not answer: {error}") from None
            if result.ok:
                return result.stdout
            if result.answer.kind is not answers.AnswerKind.NOT_ANSWERED:
                if absent and re.search(absent, result.stderr + result.stdout):
                    return result.stdout
                raise CouldNotCheck(str(result))
            if time.monotonic() >= deadline:
                self.outage = 0.0  # it has had its time: cleaning up must not wait it out again
                raise ControllerDown(f"the controller does not answer: {result}")
            time.sleep(0.5)

    def _wait_for_turn(self) -> None:
        with self._turn:
            if self._pace:
                self._pace.wait()
            self.queries += 1

    def _start(
        self,
        argv: Sequence[str],
        stdin: int,
        stdout: int | IO[Any],
        stderr: int | IO[Any],
        cwd: Path | None,
        environment: Mapping[str, str] | None,
    ) -> subprocess.Popen[str]:
        try:
            # Its own session keeps Ctrl-C away from it and lets `stop` reach what it started.
            process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env={**self.environment, **(environment or {})},
                start_new_session=True,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise CouldNotCheck(f"cannot run {argv[0]}: {error.strerror}") from error
        self._started += 1
        if self._on_start:
            self._on_start(process.pid)
        return process


class _Pace:
    """Keeps to a rate in every single second, and on average since the first query."""

    def __init__(self, rate: float) -> None:
        self._latest: deque[float] = deque(maxlen=max(1, int(rate)))
        # With a margin, since a command takes a varying time to reach the controller.
        self._spacing = 1.05 / rate
        self._due = 0.0

    def wait(self) -> None:
        is_full = len(self._latest) == self._latest.maxlen
        in_window = self._latest[0] + self._spacing * len(self._latest) if is_full else 0.0
        time.sleep(max(0.0, max(self._due, in_window) - time.monotonic()))
        self._latest.append(time.monotonic())
        self._due = (self._due or time.monotonic()) + self._spacing


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise CouldNotCheck(f"Slurm needs a user name, and user {os.getuid()} has none") from None


def stop(process: subprocess.Popen[str]) -> None:
    """Ends a process of ours and its group: politely first, so that srun gives up its job."""
    for sent, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, 10)):
        # Until the process is reaped, its id and so its group's cannot be anybody else's.
        if process.returncode is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, sent)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)


def _output_so_far(process: subprocess.Popen[str]) -> tuple[str, str]:
    try:
        return process.communicate(timeout=1)
    except subprocess.TimeoutExpired as error:  # a child that left the group holds the pipes
        stdout, stderr = error.stdout or b"", error.stderr or b""
        return stdout.decode(errors="replace"), stderr.decode(errors="replace")
