"""A private MPS daemon that never outlives the process that asked for it.

A keeper, this module run as a program, starts the daemon and waits for its standard input to
close. That happens however the parent ends, kill -9 included.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from atf.errors import CouldNotCheck
from atf.gpu import python_module
from atf.slurm.environment import PIPES

CONTROL = "nvidia-cuda-mps-control"
CAP = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"

_START_SECONDS = 10.0
_QUIT_SECONDS = 2
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def private_daemon(uuids: Sequence[str]) -> Iterator[Path]:
    """Serves these GPUs, numbered from 0 in this order. Yields the daemon's pipe directory."""
    if not shutil.which(CONTROL):
        raise CouldNotCheck(f"{CONTROL} is not on PATH; it comes with the NVIDIA driver")
    # An inherited percentage or memory limit would become the ceiling of every client.
    environment = {name: value for name, value in os.environ.items() if "CUDA_MPS_" not in name}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    with subprocess.Popen(
        python_module(__name__),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # out of reach of Ctrl-C and of a kill of our process group
    ) as keeper:
        assert keeper.stdout
        answer = keeper.stdout.readline().strip()
        if not answer.startswith("/"):
            raise CouldNotCheck(f"the MPS daemon did not start: {answer or 'its keeper died'}")
        yield Path(answer)


def ask(pipes: Path, command: str) -> str | None:
    """The answer of the daemon at `pipes`, or None if there is none."""
    try:
        done = subprocess.run(
            [CONTROL],
            input=f"{command}\n",
            env={**os.environ, PIPES: str(pipes)},
            capture_output=True,
            text=True,
            timeout=_QUIT_SECONDS + 1,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _keep() -> None:
    # As a subreaper we stay the ancestor of every server, whatever becomes of the daemon.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Not under TMPDIR: the path of a socket holds 108 bytes.
    with tempfile.TemporaryDirectory(prefix="atf-mps-", dir="/tmp") as folder:
        pipes, log = Path(folder), Path(folder, "daemon.log")
        try:
            with log.open("w") as output:
                daemon = subprocess.Popen(
                    [CONTROL, "-f"],
                    env={**os.environ, PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            if _comes_up(daemon, pipes):
                print(folder, flush=True)
                sys.stdin.read()
            else:
                last_words = log.read_text(errors="replace").splitlines()[-3:]
                print("it said:", " / ".join(last_words) or "nothing", flush=True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _stop(pipes)


def _comes_up(daemon: subprocess.Popen[bytes], pipes: Path) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while daemon.poll() is None and time.monotonic() < deadline:
        if ask(pipes, "get_default_active_thread_percentage"):
            return True
        time.sleep(0.02)
    return False


def _stop(pipes: Path) -> None:
    ask(pipes, f"quit -t {_QUIT_SECONDS}")
    _, left = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=1)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(left, timeout=5)


if __name__ == "__main__":
    _keep()
