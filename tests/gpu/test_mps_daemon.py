import json
import sys
from pathlib import Path

import psutil
import pytest

from atf.errors import CouldNotCheck
from atf.gpu.mps import private_daemon


def written_down(pipes):
    return json.loads((pipes / "control").read_text())


def is_gone(daemon, pipes):
    return not (any(map(psutil.pid_exists, (daemon["pid"], daemon["server"]))) or pipes.exists())


def test_the_daemon_is_private_and_stopped_again(machine, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "/the/sites/own")
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "10")
    with private_daemon([machine.uuid(1)]) as pipes:
        daemon = written_down(pipes)
        assert pipes.stat().st_mode & 0o777 == 0o700
    assert daemon["devices"] == machine.uuid(1)
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" not in daemon["environment"]
    assert is_gone(daemon, pipes)


def test_even_a_deaf_daemon_is_stopped_after_kill_9(machine):
    machine.set(mps_deaf=True)
    program = "from atf.gpu.mps import *\nwith private_daemon([]) as pipes: print(pipes); input()"
    parent = machine.spawn(sys.executable, "-uc", program)
    pipes = Path(parent.stdout.readline().strip())
    daemon = written_down(pipes)
    assert not is_gone(daemon, pipes)
    parent.kill()
    machine.eventually(lambda: is_gone(daemon, pipes))


def test_a_daemon_that_will_not_start_is_quoted(machine):
    machine.set(mps_refuses=True)
    with pytest.raises(CouldNotCheck, match="already running"), private_daemon([]):
        pass
