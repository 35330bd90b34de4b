"""What a sandbox and an attached cluster have in common."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

from atf.cluster.inventory import Inventory, survey
from atf.cluster.polling import Patience
from atf.cluster.site import Site
from atf.cluster.workspace import Workspace
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.records import NodeRecord

_Self = TypeVar("_Self", bound="Provider")
_JOB_MINUTES = 5


class Provider(abc.ABC):
    """A Slurm to submit to. Use it in a `with` block, which leaves no job of the run behind."""

    slurm: Slurm
    workspace: Workspace

    def __init__(self, site: Site) -> None:
        self.site = site
        self.queue_patience = Patience(site.queue_wait)
        self.idle_patience = Patience(site.queue_wait)
        self.has_run_a_job = False
        self.progress: Callable[[str], None] = lambda text: None
        """Hears what a long wait is for."""
        self._cleanup = contextlib.ExitStack()

    def __enter__(self: _Self) -> _Self:
        with contextlib.ExitStack() as cleanup:
            self._open(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def inventory(self) -> Inventory:
        return survey(self.slurm, self.site)

    def look_at(self, nodes: Iterable[str], *, anew: bool = False) -> dict[str, NodeRecord]:
        """The records of these nodes. Unless `anew`, from a look that nothing can have outdated."""
        return queries.nodes(self.slurm, nodes)

    def job_options(self) -> dict[str, str]:
        """The options that every job of the run is submitted with."""
        # A job may have to hold its devices while the test's next one waits in the queue.
        minutes = _JOB_MINUTES + math.ceil(self.site.queue_wait / 60)
        options = {
            **self.site.options(),
            "time": str(min(minutes, self.inventory.max_minutes or minutes)),
            "comment": self.workspace.name,
        }
        if self.inventory.excluded:
            options["exclude"] = hostlist.compress(list(self.inventory.excluded))
        return options

    @abc.abstractmethod
    def _open(self, cleanup: contextlib.ExitStack) -> None:
        """Sets `slurm` and `workspace`, and leaves on `cleanup` how to undo it all."""
