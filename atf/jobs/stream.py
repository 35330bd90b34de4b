"""This side of stream.sh, the gate for nodes that share no folder with this host.

Slurm carries a task's input and output. What the task says is written into the gate's folder here,
so all that reads a gate stays the same.
"""

from __future__ import annotations

import contextlib
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

from atf.cluster.provider import Provider
from atf.jobs.gate import Command, Gate
from atf.slurm import queries
from atf.slurm.commands import stop

NODE_FOLDER = "/tmp"
_SCRIPT = Path(__file__).with_name("stream.sh")
# The script comes as the first line of input, since a job's record repeats its command line.
_BOOT = 'read -r code && eval "$(printf %b "$code")"'
_FRAME = re.compile(rb"@atf \d+ ([a-z]+\.\d+) ([n0-]) (.*)")
_ENDS = {b"n": b"\n", b"0": b"\0", b"-": b""}
# A batch script has no input. It leaves two pipes, for a step that atf adds to the job.
_BATCH = (
    'mkdir -m 700 "$0" || exit 97; trap \'rm -rf "$0"\' EXIT; trap "exit 143" TERM; '
    'mkfifo "$0/down" "$0/up"; '
    'expect() { n=0; until [ -e "$1" ]; do [ $((n += 1)) -lt $2 ] || exit 98; sleep 0.05; done; }; '
    'expect "$0/seen" 600; "$@" <"$0/down" >"$0/up"; status=$?; (expect "$0/done" 40); exit $status'
)
_ATTACH = (
    'until [ -p "$0/up" ]; do sleep 0.05; done; : >"$0/seen"; exec 3<&0; '
    'cat <&3 >"$0/down" 2>&- & cat <"$0/up"; kill $! 2>&-; : >"$0/done"'
)
_ASIDE = ("--overlap", "--nodes=1", "--ntasks=1", "--gres=none", "--mem=0", "--quiet")


class StreamGate(Gate):
    def __init__(self, provider: Provider, *, is_script: bool) -> None:
        super().__init__(provider.workspace, is_script=is_script)
        self._provider, self._home = provider, f"{NODE_FOLDER}/{self.name}"
        self._unsent = [_escaped(_SCRIPT.read_bytes())]
        self._send: Callable[[str], None] = self._unsent.append
        self._source, self._offset = self.folder / "stream", 0
        self._before_reading: Callable[[], object] = lambda: None
        self._shipped: set[Path] = set()

    @property
    def argv(self) -> list[str]:
        role, variables = (
            "script" if self.is_script else "task",
            self._script.with_name("variables"),
        )
        lists = (
            " ".join(text.split()) for text in (variables.read_text(), super().read("devices"))
        )
        return ["/bin/sh", "-c", _BOOT, "sh", self._home, role, *lists]

    def launch(self, argv: Sequence[str]) -> subprocess.Popen[str]:
        """Starts an srun or salloc whose input and output are this gate's."""
        process = self._provider.slurm.spawn(argv, log=self.log, cwd=self.folder, talk=self._source)

        def send(line: str) -> None:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # its ending is seen elsewhere
                process.stdin.write(line + "\n")
                process.stdin.flush()

        self.connect(send)
        return process

    def batch_script(self, body: Sequence[str]) -> str:
        return "exec " + shlex.join(["/bin/sh", "-c", _BATCH, self._home, *body])

    def await_job(self, job_id: str) -> None:
        """Attaches to the batch script once it runs."""
        waiting = _WAITING.setdefault(self._provider, _BatchJobs())
        waiting.gates[job_id] = self
        self.listen(self._source, lambda: waiting.attach(self._provider))

    def attach(self, job_id: str, host: str) -> None:
        where = [f"--jobid={job_id}", f"--nodelist={host}", f"--chdir={NODE_FOLDER}"]
        process = self.launch(["srun", *where, *_ASIDE, "/bin/sh", "-c", _ATTACH, self._home])
        self._provider.at_exit(stop, process)

    def follow(self, parent: Gate) -> None:
        """A step's input and output pass through the gate whose last command was its srun."""
        assert isinstance(parent, StreamGate)
        parent.relay_for(self)

    def relay_for(self, step: StreamGate) -> None:
        number = self._commands
        step.connect(lambda line: self.order(f"0 pass {number} {line}"))
        step.listen(self.folder / f"out.{number}", self._take)

    def listen(self, source: Path, before_reading: Callable[[], object]) -> None:
        self._source, self._before_reading = source, before_reading

    def order(self, line: str) -> None:
        self._send(line)

    def spawn(self, rank: int, script: str, argv: Sequence[str]) -> Command:
        """A file of the run's folder that the command names goes with it."""
        for file in (Path(word) for word in argv if word.startswith(f"{self._script.parent}/")):
            if file.is_file():
                if file not in self._shipped:
                    self.order(f"all put {file.name} {_escaped(file.read_bytes())}")
                self._shipped.add(file)
                script = script.replace(shlex.quote(str(file)), f"{self._home}.{rank}/{file.name}")
        self._commands += 1
        self.order(f"{rank} put run.{self._commands} {_escaped(script.encode())}")
        self.order(f"{rank} {'relay' if _BOOT in argv else 'run'} {self._commands}")
        return Command(self, rank, self._commands, argv)

    def read(self, name: str) -> str:
        self._take()
        return super().read(name)

    def _ranks(self, kind: str) -> set[int]:
        self._take()
        return super()._ranks(kind)

    def connect(self, send: Callable[[str], None]) -> None:
        for line in self._unsent:
            send(line)
        self._send = send

    def _take(self) -> None:
        """Writes down what the tasks have said since the last look."""
        self._before_reading()
        with contextlib.suppress(FileNotFoundError), self._source.open("rb") as source:
            source.seek(self._offset)
            lines, newline, _ = source.read().rpartition(b"\n")
            self._offset += len(lines + newline)
            for frame in _FRAME.finditer(lines):
                with (self.folder / frame[1].decode()).open("ab") as file:
                    file.write(frame[3] + _ENDS[frame[2]])


class _BatchJobs:
    """Those that have not begun. One query tells of all."""

    def __init__(self) -> None:
        self.gates: dict[str, StreamGate] = {}
        self._asked = self._news = 0.0

    def attach(self, provider: Provider) -> None:
        now = time.monotonic()
        self._news = self._news if self.gates and self._news else now
        if not self.gates or now - self._asked < min(2, 0.2 + (now - self._news) / 10):
            return
        hosts = queries.batch_hosts(provider.slurm, list(self.gates))
        self._asked = time.monotonic()
        for job_id in [each for each in self.gates if hosts.get(each) != ""]:
            gate, self._news = self.gates.pop(job_id), 0.0
            if job_id in hosts:
                gate.attach(job_id, hosts[job_id])


_WAITING: WeakKeyDictionary[Provider, _BatchJobs] = WeakKeyDictionary()


def _escaped(content: bytes) -> str:
    """One line for printf's %b. `read` would drop spaces at its ends."""
    special = rb"[^ -\[\]-~]|^ | $"
    return re.sub(special, lambda match: b"\\0%03o" % match[0][0], content).decode()
