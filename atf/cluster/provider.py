"""What a sandbox and an attached cluster have in common."""

from __future__ import annotations

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.cluster.polling import Patience
from atf.cluster.request import MEMORY_OPTIONS, SITES_CHOICE, Request
from atf.cluster.route import Route
from atf.cluster.site import Site
from atf.cluster.workspace import Workspace
from atf.slurm import hostlist, queries
from atf.slurm.commands import Slurm
from atf.slurm.records import NodeRecord

if TYPE_CHECKING:
    from atf.cluster.plan.guard import Guard

_Self = TypeVar("_Self", bound="Provider")
_JOB_MINUTES = 5
# Under --atf-free-gpus: short enough for backfill to fit a job in before anybody else's turn.
_BRIEF_MINUTES = 2
_LAST_IN_LINE = "2000000000"
_ANY = Request({})
MEGABYTES_PER_CPU = 256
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
        self.guard: Guard | None = None
        """Set where a job could preempt somebody's."""
        self.home: Route | None = None
        """The route to the present test's nodes, which its jobs take if they name none."""
        self.tried_nodes: set[str] = set()
        """Those on which a job has been seen to run."""
        self.node_faults: dict[str, str] = {}
        """Nodes on which no check can be made by their own fault, each with what is wrong."""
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

    def at_exit(self, undo: Callable[..., object], *arguments: object) -> None:
        self._cleanup.callback(undo, *arguments)

    @cached_property
    def inventory(self) -> Inventory:
        inventory = self._survey()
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

    @property
    def job_minutes(self) -> int:
        """A job may have to hold its devices while the test's next one waits in the queue."""
        usual = _JOB_MINUTES + math.ceil(self.site.queue_wait / 60)
        return _BRIEF_MINUTES if self.site.free_gpus else usual

    def do_without_folder(self) -> None:
        self.workspace.is_shared = False
        folder = self.workspace.path.parents[1]
        remark = f"the nodes do not share {folder}, so Slurm carried the tasks' input and output"
        self.inventory = replace(self.inventory, remarks=(*self.inventory.remarks, remark))

    def blame_for_work_folder(self, node: Node) -> None:
        folder = self.workspace.path.parents[1]
        self.node_faults[node.name] = f"cannot use the work folder {folder}, though other nodes can"

    def route_to(self, nodes: Sequence[Node]) -> Route:
        routes = self.inventory.routes
        return (routes.get(nodes[0].name) if nodes else self.home) or self.inventory.main_route

    def nodes_of(self, request: Request) -> list[Node]:
        """Those of the run that it names."""
        known, names = self.inventory.nodes, hostlist.expand(request.options.get("nodelist", ""))
        return [known[name] for name in names if name in known]

    def completed(self, request: Request) -> Request:
        """In the site's form, and with little memory: many sites would give it the node's."""
        named = self.nodes_of(request)
        route, routes = self.route_to(named), self.inventory.routes
        nodes = named or [
            n for name, n in self.inventory.nodes.items() if routes.get(name) == route
        ]
        now = [
            replace(node, record=self.last_seen.get(node.name, node.record)) for node in nodes[:8]
        ]
        request = route.fitted(request, now if named else [node for node in now if node.gpus][:1])
        amounts = [node.memory // node.cpus for node in nodes if node.tracks_memory]
        if not amounts or request.with_defaults(self.site.job_options).has(*MEMORY_OPTIONS):
            return request
        return request.with_defaults({"mem-per-cpu": str(max(1, min(MEGABYTES_PER_CPU, *amounts)))})

    def placement(self, request: Request = _ANY) -> dict[str, str]:
        """The options that take a job to where the run's jobs go."""
        if request.options.get("partition") == SITES_CHOICE:
            return self.site.options()
        return {**self.site.options(), **dict(self.route_to(self.nodes_of(request)).options)}

    def job_options(self, request: Request = _ANY) -> dict[str, str]:
        """The options that a job of the run gets, unless its request has them."""
        inventory, named = self.inventory, self.nodes_of(request)
        route = self.route_to(named)
        options = {
            "time": str(min(self.job_minutes, route.limits.minutes or self.job_minutes)),
            "comment": self.workspace.name,
            **({"nice": _LAST_IN_LINE} if self.site.free_gpus else {}),
            **self.placement(request),
        }
        if not named or request.number("nodes") != len(named):
            others = () if request.has("partition") else inventory.routes.items()
            apart = (name for name, other in others if other.partition != route.partition)
            if unwanted := [*inventory.excluded, *apart, *self.node_faults]:
                options["exclude"] = hostlist.compress(list(dict.fromkeys(unwanted)))
        return options

    @abc.abstractmethod
    def _survey(self) -> Inventory: ...

    @abc.abstractmethod
    def _open(self, cleanup: contextlib.ExitStack) -> None:
        """Sets `slurm` and `workspace`, and leaves on `cleanup` how to undo it all."""
