"""One scontrol that stays. Starting one for each question costs four times as much."""

from __future__ import annotations

import os
import pty
import re
import select
import subprocess
import tty
from collections.abc import Mapping

from atf.errors import ControllerDown, CouldNotCheck
from atf.slurm.answers import is_unreachable
from atf.slurm.commands import COMMAND_TIMEOUT, stop
from atf.slurm.records import JobRecord, NodeRecord, StepRecord

# `version` follows each command, since its answer is known and so marks the end.
_END = re.compile(rb"^(scontrol: )?slurm\S* \d+\.\d+\.\S+\n", re.MULTILINE)
_SILENT = {"UNKNOWN", "NOT_RESPONDING"}
_RECORDS = ("JobId=", "NodeName=", "StepId=")


class Console:
    def __init__(self, environment: Mapping[str, str]) -> None:
        # Into a pipe, scontrol would hold its answers back until it has a buffer full.
        self._output, terminal = pty.openpty()
        try:
            tty.setraw(terminal)
            self._process = subprocess.Popen(
                ["scontrol", "--details"],
                stdin=subprocess.PIPE,
                stdout=terminal,
                stderr=terminal,
                env={**environment, "TERM": "dumb", "INPUTRC": os.devnull},
                start_new_session=True,
                text=True,
                bufsize=1,
            )
        except OSError as error:
            os.close(self._output)
            raise CouldNotCheck(f"cannot run scontrol: {error.strerror}") from error
        finally:
            os.close(terminal)

    def ask(self, command: str) -> str:
        """All that scontrol prints for a command, complaints included."""
        assert self._process.stdin
        answer, output = b"", select.poll()
        output.register(self._output, select.POLLIN)
        try:
            os.write(self._process.stdin.fileno(), f"{command}\nversion\n".encode())
            while not (end := _END.search(answer)):
                if not output.poll(COMMAND_TIMEOUT * 1000):
                    raise ControllerDown(f"`scontrol {command}` hung for {COMMAND_TIMEOUT:.0f} s")
                if not (more := os.read(self._output, 1 << 16)):
                    raise BrokenPipeError
                answer += more
        except OSError:
            raise CouldNotCheck(f"`scontrol {command}` ended after {answer!r}") from None
        lines = answer[: end.start()].decode(errors="replace").replace("scontrol: ", "").split("\n")
        text = "\n".join(line for line in lines if line not in (command, "version"))
        if not text.lstrip().startswith(_RECORDS) and is_unreachable(text):
            raise ControllerDown(f"the controller does not answer: {text.strip()}")
        return text

    def do(self, command: str) -> None:
        if complaint := self.ask(command).strip():
            raise CouldNotCheck(f"`scontrol {command}` said: {complaint}")

    def job(self, job_id: str) -> JobRecord:
        answer = self.ask(f"show job {job_id}")
        if not (records := JobRecord.parse_all(answer)):
            raise CouldNotCheck(f"the controller does not know job {job_id}: {answer.strip()}")
        return records[0]

    def steps(self, job_or_step_id: str) -> list[StepRecord]:
        return StepRecord.parse_all(self.ask(f"show step {job_or_step_id}"))

    def nodes(self) -> list[NodeRecord]:
        answer = self.ask("show node")
        if not (records := NodeRecord.parse_all(answer)):
            raise CouldNotCheck(f"the controller lists no nodes: {answer.strip()}")
        return records

    def is_waiting(self, job_id: str, srun_pid: int) -> bool:
        # The record of a step that has given up waiting lingers, so the process id must match.
        waiting = (step.fields["SrunHost:Pid"] for step in self.steps(job_id) if step.is_pending)
        return any(owner.endswith(f":{srun_pid}") for owner in waiting)

    def have_registered(self) -> bool:
        return all(node.has_registered and not node.states & _SILENT for node in self.nodes())

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        stop(self._process)
        os.close(self._output)
