"""What a sandbox and an attached cluster have in common."""

from __future__ import annotations

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping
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
FIRST_LOOK = 16
"""On a large cluster so many nodes usually do, which spares the controller a list of all."""


class Provider(abc.ABC):
    """A Slurm to submit to. Use it in a `with` block, which leaves no job of the run behind."""

    slurm: Slurm
    workspace: Workspace
    _STAYS_IDLE = 1.0
    """For how many seconds an idle node is taken to stay so, where others submit too."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.queue_patience = Patience(site.queue_wait)
        self.idle_patience = Patience(site.queue_wait)
        self.has_run_a_job = False
        self.progress: Callable[[str], None] = lambda text: None
        """Hears what a long wait is for."""
        self.last_seen: dict[str, NodeRecord] = {}
        self._cleanup = contextlib.ExitStack()
        self._of_interest: list[str] = []
        self._idle: set[str] = set()
        self._idle_after, self._idle_until = 0, 0.0

    def __enter__(self: _Self) -> _Self:
        with contextlib.ExitStack() as cleanup:
            self._open(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def inventory(self) -> Inventory:
        inventory = survey(self.slurm, self.site)
        self.remember({name: node.record for name, node in inventory.nodes.items()})
        return inventory

    def look_at(self, nodes: Iterable[str], *, anew: bool = False) -> dict[str, NodeRecord]:
        """The records of these nodes. Unless `anew`, those that were idle a moment ago are so."""
        names = list(nodes)
        is_current = self._idle_after == self.slurm.actions and time.monotonic() < self._idle_until
        # The next test is likely to ask about the same nodes as this one did at first.
        self._of_interest = self._of_interest if anew else names[:FIRST_LOOK]
        if names and (anew or not is_current or not self._idle.issuperset(names)):
            records = queries.nodes(self.slurm, dict.fromkeys([*self._of_interest, *names]))
            self.remember(records)
            return {name: records[name] for name in names if name in records}
        return {name: self.last_seen[name] for name in names}

    def remember(self, records: Mapping[str, NodeRecord]) -> None:
        self.last_seen.update(records)
        self._idle = {name for name, record in records.items() if record.is_idle}
        self._idle_after, self._idle_until = self.slurm.actions, time.monotonic() + self._STAYS_IDLE

    def placement(self) -> dict[str, str]:
        """The options that take a job to where the run's jobs go."""
        partitions = self.inventory.partitions
        is_default = all(fields.get("Default") == "YES" for fields in partitions.values())
        chosen = {} if is_default else {"partition": ",".join(partitions)}
        return {**chosen, **self.site.options()}

    def job_options(self) -> dict[str, str]:
        """The options that every job of the run is submitted with."""
        # A job may have to hold its devices while the test's next one waits in the queue.
        minutes = _JOB_MINUTES + math.ceil(self.site.queue_wait / 60)
        options = {
            "time": str(min(minutes, self.inventory.max_minutes or minutes)),
            "comment": self.workspace.name,
            **self.placement(),
        }
        if self.inventory.excluded:
            options["exclude"] = hostlist.compress(list(self.inventory.excluded))
        return options

    @abc.abstractmethod
    def _open(self, cleanup: contextlib.ExitStack) -> None:
        """Sets `slurm` and `workspace`, and leaves on `cleanup` how to undo it all."""
