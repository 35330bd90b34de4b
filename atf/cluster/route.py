"""How a job gets to a node: the partition and QOS, the form of its request, and the limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from atf.cluster import fit
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.slurm.gres import Gres, total

_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")


class Form(NamedTuple):
    """How a request must spell its GPUs for the site's submit filter to take it."""

    option: str = "gres"
    is_typed: bool = False

    def __str__(self) -> str:
        return f"--{self.option}={'gpu:' * (self.option == 'gres')}{'TYPE:' * self.is_typed}N"

    def applied(self, request: Request, nodes: Sequence[Node]) -> Request:
        """The same job in this form, as far as it has one."""
        options, gpus = dict(request.options), _gres_gpus(request)
        if self.is_typed and nodes:
            gpus = [typed for item in gpus for typed in _with_types(item, nodes)]
            for name in filter(request.number, _GPU_COUNTS):
                items = _with_types(Gres("gpu", None, request.number(name)), nodes)
                options[name] = _spelt(items) if len(items) == 1 else options[name]
        if gpus and self.option == "gpus" and not request.has(*_GPU_COUNTS):
            count = fit.fewest_nodes(request)
            del options["gres"]
            options.setdefault("nodes", "1")
            options["gpus"] = _spelt([replace(item, count=item.count * count) for item in gpus])
            if count > 1 and total(gpus, "gpu") > 1:
                options["gpus-per-node"] = _spelt(gpus)
        elif gpus and self.is_typed:
            options["gres"] = ",".join(map(str, gpus))
        return Request(options)

    def of_step(self, step: Request, job: Request) -> Request:
        """Where the form has split a job's GPUs by type, 22.05 refuses a step their plain sum."""
        gpus = _gres_gpus(job)
        wants_all = _gres_gpus(step) == [Gres("gpu", None, total(gpus, "gpu"))]
        return step.without("gres") if self.is_typed and len(gpus) > 1 and wants_all else step

    def is_that_of(self, request: Request) -> bool:
        items = [*request.per_node, *request.per_job, *request.per_socket, *request.per_task]
        gpus = [item for item in items if item.name == "gpu"]
        is_spelt_so = request.has(self.option) and all(i.type or not self.is_typed for i in gpus)
        return self == Form() or (bool(gpus) and is_spelt_so)


class Limits(NamedTuple):
    """What the user's QOS and association allow. Memory is in megabytes."""

    gpus: fit.Amount | None = None
    """The most at once."""
    gpus_per_node: fit.Amount | None = None
    least_gpus: int = 0
    least_cpus: int = 0
    least_memory: int = 0
    minutes: int | None = None

    @property
    def least(self) -> str:
        """As sacctmgr spells it."""
        amounts = {"cpu": self.least_cpus, "mem": self.least_memory, "gres/gpu": self.least_gpus}
        return ",".join(f"{name}={count}" for name, count in amounts.items() if count)

    def gpus_of(self, node: Node) -> fit.Amount:
        """How many of a node's GPUs the user can have, and the limit that says so."""
        return min(filter(None, (fit.Amount(len(node.gpus)), self.gpus, self.gpus_per_node)))


@dataclass(frozen=True)
class Route:
    partition: str
    """Where the job runs, whatever a submit filter has made of the options."""
    options: tuple[tuple[str, str], ...] = ()
    """The partition and QOS to ask for. What the site's defaults give is left out."""
    form: Form = Form()  # noqa: RUF009
    limits: Limits = Limits()  # noqa: RUF009

    def fitted(self, request: Request, nodes: Sequence[Node]) -> Request:
        """In the site's form, and with the CPUs and memory of MinTRES where it names none."""
        count, limits, least = fit.fewest_nodes(request), self.limits, {}
        tasks = fit.tasks_in_all(request, count, 0) or count
        if limits.least_cpus > tasks and not request.has("cpus-per-gpu"):
            least["cpus-per-task"] = str(-(-limits.least_cpus // tasks))
        if limits.least_memory and not request.has("mem-per-cpu", "mem-per-gpu"):
            least["mem"] = str(-(-limits.least_memory // count))
        return self.form.applied(request.with_defaults(least), nodes)

    def rules_out(self, request: Request) -> str | None:
        """Why the site is known not to run a request, if it is."""
        count, limits = fit.fewest_nodes(request), self.limits
        gpus = fit.gpus_in_all(request, count) or fit.even_part(request, count).gpus * count
        if gpus < limits.least_gpus:
            return f"the site's MinTRES wants {limits.least_gpus} or more whole GPUs in every job"
        for most, asked in ((limits.gpus, gpus), (limits.gpus_per_node, gpus // count)):
            if most and asked > most.number:
                return f"the job needs more GPUs than {most.setting} allows"
        return None if self.form.is_that_of(request) else f"the site wants GPUs as {self.form}"


def _gres_gpus(request: Request) -> list[Gres]:
    """The items of --gres, if they are all GPUs."""
    items = request.without("gpus-per-node").per_node
    return items if all(item.name == "gpu" and item.count for item in items) else []


def _with_types(item: Gres, nodes: Sequence[Node]) -> list[Gres]:
    """As many GPUs by type, of those that all of the nodes have free, or else have at all."""
    for room in () if item.type else (fit.Room.free, fit.Room.idle):
        rooms = [room(node) for node in nodes]
        counts = {t: min(each.has("gpu", t).number for each in rooms) for t in nodes[0].gpu_types}
        items, left = [], item.count
        for name in sorted(counts, key=lambda name: -counts[name]):
            if taken := min(left, counts[name]):
                items.append(Gres("gpu", name, taken))
                left -= taken
        if items and not left:
            return items
    return [replace(item, type=item.type or next(iter(nodes[0].gpu_types), None))]


def _spelt(gpus: Sequence[Gres]) -> str:
    return ",".join(str(item).removeprefix("gpu:") for item in gpus)
