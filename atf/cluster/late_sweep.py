"""Cancels a run's jobs once the controller is back, from a process that outlives the run.

The allocation of an srun or salloc that ended during an outage is otherwise held to its time limit.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

from atf.cluster.polling import ticks
from atf.cluster.sweep import cancel_runs
from atf.errors import CouldNotCheck
from atf.slurm.commands import Slurm


def start(slurm: Slurm, run: str, minutes: int) -> None:
    """`minutes` is the jobs' time limit: a controller that is away longer ends them itself."""
    subprocess.Popen(
        [sys.executable, "-m", __name__, run, str(minutes)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={**slurm.environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )


def _sweep(run: str, minutes: int) -> None:
    for _ in ticks(60 * minutes, first=1, longest=5):
        if not os.access(os.environ.get("SLURM_CONF", "/"), os.R_OK):
            return  # the cluster itself is gone
        with contextlib.suppress(CouldNotCheck):
            cancel_runs(Slurm(os.environ), {run})
            return


if __name__ == "__main__":
    _sweep(sys.argv[1], int(sys.argv[2]))
