"""A machine with fake GPUs (see fake/fake_machine.py), and `atf gpu` run on it."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from atf import NodeShape, Sandbox, Shape

FAKE = Path(__file__).parent / "fake"
ROOT = Path(__file__).parents[2]
CONTROL = "nvidia-cuda-mps-control"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.ledger = folder / "ledger"
        self.processes = ExitStack()
        self.reset()
        for minor, device in enumerate(("null", "zero", "full")):
            (folder / f"nvidia{minor}").symlink_to(f"/dev/{device}")

    @staticmethod
    def uuid(card):
        return f"GPU-{card}{card}abcdef-0000-0000-0000-000000000000"

    def reset(self):
        self._settings = {}
        self.set(cards=2)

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

    def start_daemon(self, pipes, *options, **environment):
        """An MPS daemon in the background, as a site starts it."""
        env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(pipes), **environment}
        subprocess.run([CONTROL, "-d", *options], env=env, check=True)
        self.processes.callback(subprocess.run, [CONTROL], input=b"quit", env=env)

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


@contextmanager
def fake_machine(folder):
    machine = Machine(folder)
    with pytest.MonkeyPatch.context() as patch, machine.processes:
        for name in list(os.environ):
            if name.startswith(("CUDA_", "SLURM_")):
                patch.delenv(name)
        patch.setenv("FAKE_GPU", str(folder))
        patch.setenv("FAKE_GPU_PYTHON", os.environ.get("FAKE_GPU_PYTHON", sys.executable))
        patch.setenv("ATF_GPU_LEDGER", str(machine.ledger))
        patch.setenv("PYTHONPATH", f"{FAKE}:{ROOT}", prepend=":")
        patch.setenv("PATH", f"{FAKE / 'bin'}:{Path(sys.executable).parent}", prepend=":")
        yield machine


@pytest.fixture
def machine(tmp_path):
    with fake_machine(tmp_path) as machine:
        yield machine


@pytest.fixture(scope="module")
def _site_with_cards(tmp_path_factory):
    with fake_machine(tmp_path_factory.mktemp("cards")) as machine:
        lines = ["Name=gpu Type=h100 File={dev}/nvidia[0-1]", "Name=mps Count=200"]
        nodes = NodeShape(count=3, gres="gpu:h100:2,mps:200", gres_conf=lines)
        prolog = f"echo export CUDA_MPS_PIPE_DIRECTORY={machine.folder}"
        with Sandbox(Shape((nodes,), scripts={"TaskProlog": prolog})) as machine.site:
            yield machine


@pytest.fixture
def rig(_site_with_cards):
    """A machine whose `site` is a Slurm of three nodes with two healthy cards and an MPS daemon."""
    machine = _site_with_cards
    machine.reset()
    for path in (*machine.folder.glob("*.touched"), machine.folder / "no-python"):
        path.unlink(missing_ok=True)
    (machine.folder / "nvidia-cuda-mps-control.pid").write_text("-1")  # 0 is a dying one's parent
    (machine.folder / "control").write_text(json.dumps({"pid": os.getpid(), "devices": None}))
    with ExitStack() as machine.processes:
        yield machine
