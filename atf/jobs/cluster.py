"""The cluster as one test sees it."""

from __future__ import annotations

from collections.abc import Mapping

from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.jobs import submit
from atf.jobs.job import Job
from atf.jobs.roster import Roster
from atf.rules.history import History
from atf.rules.request import Option, Request
from atf.slurm.commands import Slurm
from atf.slurm.version import Version


class Cluster:
    """Submits gated jobs. None of its methods waits for the job to begin.

    Keyword arguments are Slurm's long options: `gpus_per_node=2`, `exclusive=True`. `node=` and
    `nodes=[...]` ask for exactly those nodes, and `cpus=` is per task. Leaving its `with` block
    ends all of its jobs, and checks that their devices came back.
    """

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self._roster = Roster(provider)

    @property
    def slurm(self) -> Slurm:
        """Runs any command against this cluster: `cluster.slurm.run(["sinfo"])`."""
        return self.provider.slurm

    @property
    def version(self) -> Version:
        return self.provider.inventory.version

    @property
    def nodes(self) -> Mapping[str, Node]:
        """All nodes that the run may use, by name."""
        return self.provider.inventory.nodes

    @property
    def history(self) -> History:
        return self._roster.history

    def sbatch(self, *, inside: Job | None = None, **options: Option) -> Job:
        """Submits a batch job, from the script of the job `inside` if one is given."""
        return submit.batch(self._roster, Request.of(**options), inside)

    def srun(self, **options: Option) -> Job:
        return submit.interactive(self._roster, "srun", Request.of(**options))

    def salloc(self, **options: Option) -> Job:
        return submit.interactive(self._roster, "salloc", Request.of(**options))

    def array(self, count: int, /, **options: Option) -> list[Job]:
        """Submits a job array, and returns its elements."""
        return submit.array(self._roster, count, Request.of(**options))

    def heterogeneous(self, *components: Mapping[str, Option]) -> list[Job]:
        """Submits a heterogeneous batch job, and returns its components. They end together."""
        return submit.heterogeneous(self._roster, [Request.of(**each) for each in components])

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._roster.finish()
        finally:
            self._roster.abandon()
