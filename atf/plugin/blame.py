"""Why only Slurm can be to blame, where one of atf's checks could not be made in its sandbox.

Nobody else uses a sandbox, so all that is left to rule out is the machine.
"""

from __future__ import annotations

import contextlib
import re
import time

from atf.cluster.shape import NodeShape, Shape
from atf.errors import AtfError, CouldNotCheck
from atf.jobs.cluster import Cluster
from atf.sandbox.provider import Sandbox

# Without GPUs and cons_tres, so that it runs whatever is wrong with those.
_CONTROL = Shape((NodeShape(gres=""),), {"SelectType": "select/linear", "SelectTypeParameters": ""})
# In seconds. It takes about one, and no wait that ends a check is shorter than 30.
_PROMPT = 15
_ABOUT_GRES = re.compile(r"gres|gpu|mps|shar(d|ed|ing)", re.IGNORECASE)


def cause(error: CouldNotCheck, sandbox: Sandbox | None) -> str | None:
    """None if the machine may be why. Without a sandbox, the error is that it did not start."""
    if sandbox is None:
        # A build may lack a plugin that the check's shape names.
        objects = _ABOUT_GRES.search(error.words) and "plugin" not in error.words
        return "Slurm rejects a configuration that its manuals allow" if objects else None
    if error.words not in ("", "None"):
        return "nobody else uses the sandbox, and it has no policy against the job"
    try:
        sandbox.keeper.check()
    except CouldNotCheck:  # a daemon has ended without a crash, so something has killed it
        return None
    if not _machine_runs_jobs():
        return None
    return "nobody else uses the sandbox, and beside it a Slurm without GPUs runs jobs promptly"


def _machine_runs_jobs() -> bool:
    begun = time.monotonic()
    with contextlib.suppress(AtfError, OSError), Sandbox(_CONTROL) as control:
        with Cluster(control) as cluster:
            cluster.sbatch(nodes=2).step(nodes=2).started()
        return time.monotonic() - begun < _PROMPT
    return False
