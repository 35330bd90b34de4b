"""A machine with fake GPUs (see fake/fake_machine.py), and `atf gpu` run on it."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

FAKE = Path(__file__).parent / "fake"
ROOT = Path(__file__).parents[2]


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.ledger = folder / "ledger"
        self.processes = ExitStack()
        self._settings = {}
        self.set(cards=2)
        for minor, device in enumerate(("null", "zero", "full")):
            (folder / f"nvidia{minor}").symlink_to(f"/dev/{device}")

    @staticmethod
    def uuid(card):
        return f"GPU-{card}{card}abcdef-0000-0000-0000-000000000000"

    def set(self, **settings):
        self._settings.update(settings)
        (self.folder / "draft").write_text(json.dumps(self._settings))
        (self.folder / "draft").rename(self.folder / "settings.json")

    def contexts(self):
        """The contexts that were opened and not closed, even by a process that has died."""
        return sorted(path.stem for path in self.folder.glob("*.use"))

    def spawn(self, *command, **environment):
        process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.processes.enter_context(process)
        self.processes.callback(process.kill)
        return process

    def start(self, arguments, **environment):
        return self.spawn(sys.executable, "-m", "atf", "gpu", *arguments.split(), **environment)

    def run(self, arguments, **environment):
        process = self.start(arguments, **environment)
        output = process.communicate(timeout=60)
        return subprocess.CompletedProcess(arguments, process.returncode, *output)

    def json(self, arguments, **environment):
        done = self.run(f"{arguments} --json", **environment)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def occupy(self, card, mebibytes=1, **environment):
        """A stranger's process on a card, which knows nothing of the ledger."""
        program = (
            "from atf.gpu.driver import *; "
            f"Context(visible_devices()[{card}]).allocate({mebibytes} << 20); print(); input()"
        )
        process = self.spawn(sys.executable, "-uc", program, **environment)
        assert process.stdout.readline() == "\n", process.stderr.read()
        return process

    @staticmethod
    def eventually(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    @staticmethod
    def until(process, condition):
        """The first of a process's JSON lines that meets the condition."""
        deadline = time.monotonic() + 30
        for line in map(json.loads, process.stdout):
            if condition(line):
                return line
            assert time.monotonic() < deadline, f"still {line}"
        raise AssertionError(f"it ended: {process.stderr.read()}")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    for name in list(os.environ):
        if name.startswith(("CUDA_", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FAKE_GPU", str(tmp_path))
    monkeypatch.setenv("ATF_GPU_LEDGER", str(machine.ledger))
    monkeypatch.setenv("PYTHONPATH", f"{FAKE}:{ROOT}", prepend=":")
    monkeypatch.setenv("PATH", f"{FAKE / 'bin'}:{Path(sys.executable).parent}", prepend=":")
    with machine.processes:
        yield machine
