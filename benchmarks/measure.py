"""What the benchmarks of the suite share: timing a run, busy cores, and a table of targets."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def pytest(*arguments, env=None, cwd=ROOT):
    """The seconds from launch to exit, whether all passed, and the output."""
    argv = [sys.executable, "-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider", *arguments]
    begun = time.monotonic()
    result = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    return time.monotonic() - begun, result.returncode == 0, result.stdout + result.stderr


def passing(*arguments, **options):
    """The seconds that a run takes, and its last line. One that fails measures nothing."""
    seconds, passed, output = pytest(*arguments, **options)
    if not passed:
        sys.exit(output)
    return seconds, output.splitlines()[-1]


@contextlib.contextmanager
def busy_cores():
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            # A session each, or the kernel may give all of them one share of the CPUs together.
            spinner = subprocess.Popen([sys.executable, "-c", spin], start_new_session=True)
            stack.callback(spinner.wait)
            stack.callback(spinner.kill)
        yield


class Targets:
    def __init__(self):
        self.missed = 0

    def at_most(self, what, measured, limit, unit):
        self.missed += measured > limit
        verdict = "met" if measured <= limit else "MISSED"
        print(f"{what:58}{measured:8.2f} {unit:3}{measured / limit:6.2f} of {limit:g}  {verdict}")
