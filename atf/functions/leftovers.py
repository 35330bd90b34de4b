"""The jobs that a module's own commands have submitted."""

from __future__ import annotations

from collections.abc import Collection

from atf.cluster import sweep
from atf.cluster.polling import ticks
from atf.cluster.provider import Provider
from atf.errors import CannotRun, CouldNotCheck
from atf.sandbox.provider import Sandbox
from atf.slurm import hostlist, queries
from atf.slurm.queries import QueueRow

_TIMEOUT = 45


def is_ours(provider: Provider, job: QueueRow) -> bool:
    return isinstance(provider, Sandbox) or sweep.run_of(job) == provider.workspace.name


def ids(provider: Provider) -> set[str]:
    """Those that have not ended."""
    return {job.id for job in sweep.own_jobs(provider.slurm) if is_ours(provider, job)}


def cancel(
    provider: Provider, timeout: float, pause: float = 0.1, but: Collection[str] = ()
) -> list[str]:
    """Cancels them, and returns those that have not ended in time."""
    left: list[str] = []
    # It goes round again because a job may submit another before it is cancelled.
    for _ in ticks(timeout, first=min(0.02, pause), longest=pause):
        if not (left := sorted(ids(provider).difference(but))):
            break
        provider.slurm.cancel(left)
    return left


def end(provider: Provider, but: Collection[str]) -> None:
    """Ends a test's jobs. Stops the run if one of them has got past --atf-nodes."""
    if left := cancel(provider, _TIMEOUT, 1, but):
        raise CouldNotCheck(f"jobs {', '.join(left)} have not ended {_TIMEOUT} s after scancel")
    if not provider.site.nodes:
        return
    jobs = queries.queue(provider.slurm, "--me", "--states=all")
    if ours := ",".join(job.id for job in jobs if is_ours(provider, job)):
        argv = "squeue", "--all", "--noheader", "--states=all", "--format=%N", f"--jobs={ours}"
        lists = provider.slurm.query(*argv, absent="Invalid job id").split()
        used = {node for each in lists for node in hostlist.expand(each)}
        if outside := sorted(used - set(provider.inventory.nodes)):
            raise CannotRun(
                f"a test's command ran a job on {hostlist.compress(outside)}, outside --atf-nodes. "
                "It may name a partition or --exclude of its own, or call sbatch or srun by a path."
            )
