"""The cluster as one test sees it."""

from __future__ import annotations

from collections.abc import Mapping

from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.cluster.request import Option, Request
from atf.jobs import submit
from atf.jobs.group import JobGroup
from atf.jobs.job import Job
from atf.judge import judge
from atf.rules.history import History
from atf.slurm.commands import Slurm
from atf.slurm.version import Version


class Cluster:
    """Submits gated jobs. None of its methods waits for the job to begin.

    Keyword arguments are Slurm's long options: `gpus_per_node=2`, `exclusive=True`. `node=` and
    `nodes=[...]` ask for exactly those nodes, and `cpus=` is per task. `as_typed=True` leaves out
    atf's own time limit and memory. Leaving the `with` block ends all jobs, and raises `Wrong`
    if they broke a rule.
    """

    def __init__(self, provider: Provider, history: History | None = None) -> None:
        self.provider = provider
        self.group = JobGroup(provider, history or History())
        self.history.version = provider.inventory.version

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
        return self.group.history

    def sbatch(
        self, *, inside: Job | None = None, as_typed: bool = False, **options: Option
    ) -> Job:
        """Submits a batch job, from the script of the job `inside` if one is given."""
        return submit.batch(self.group, Request.of(**options), inside, as_typed=as_typed)

    def srun(self, *, as_typed: bool = False, **options: Option) -> Job:
        return submit.interactive(self.group, "srun", Request.of(**options), as_typed=as_typed)

    def salloc(self, *, as_typed: bool = False, **options: Option) -> Job:
        return submit.interactive(self.group, "salloc", Request.of(**options), as_typed=as_typed)

    def array(self, count: int, /, **options: Option) -> list[Job]:
        """Submits a job array, and returns its elements."""
        return submit.array(self.group, count, Request.of(**options))

    def heterogeneous(self, *components: Mapping[str, Option]) -> list[Job]:
        """Submits a heterogeneous batch job, and returns its components. They end together."""
        return submit.heterogeneous(self.group, [Request.of(**each) for each in components])

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self.group.finish()
        finally:
            self.group.abandon()
        if error is None and (found := judge(self.history)).violations and found.error:
            raise found.error
