"""Runs pytest and atf as a user would, in processes of their own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from atf.cluster.polling import happens
from atf.slurm.environment import CONNECTION, scrubbed

ROOT = Path(__file__).parent.parent
ATF = [sys.executable, "-m", "atf"]
PYTEST = [sys.executable, "-m", "pytest", "-ra", "-p", "no:cacheprovider"]
# Our own sandboxes need no sparing.
ATTACH = ["--atf-cluster=attach", "--atf-query-rate=200"]


def environment(base=None, **extra):
    """Without a base, one in which no cluster is named."""
    base = base or {k: v for k, v in scrubbed(os.environ).items() if k not in CONNECTION}
    own = {k: v for k, v in base.items() if not k.startswith("PYTEST_")}
    return {**own, "COLUMNS": "250", **extra}


def start(argv, cwd, env=None, **options):
    return subprocess.Popen(
        [*map(str, argv)],
        cwd=cwd,
        env=environment(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, timeout=110):
    """The exit status and all output."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, output


def run(argv, cwd, env=None, timeout=110):
    return finish(start(argv, cwd, env), timeout)


def wait_for(condition, process):
    """Waits for something that a running process is to bring about."""
    happens(lambda: condition() or process.poll() is not None, 100)
    assert condition(), finish(process, 1)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_ended(pid):
    """It may be reaped between any two looks."""
    try:
        return not is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return True


def names_of(process):
    """Its name, or none if it has just ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process.name()]
    return []


def write_wrappers(folder, wrappers, env):
    """Puts scripts before Slurm's commands on PATH. In each, `$real` is the command itself."""
    folder.mkdir(exist_ok=True)
    for name, body in wrappers.items():
        find = f"real=$(PATH='{env['PATH']}' && command -v {name})"
        (folder / name).write_text(f'#!/bin/sh\n{find}\n{body}\nexec "$real" "$@"\n')
        (folder / name).chmod(0o755)
    return {**env, "PATH": f"{folder}:{env['PATH']}"}
