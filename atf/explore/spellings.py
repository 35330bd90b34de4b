"""Other ways to ask for the same, or for less."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.cluster.request import Request
from atf.slurm.options import GRES_COUNTS
from atf.slurm.releases import supports
from atf.slurm.version import Version


def equal(request: Request, types: Sequence[str | None], version: Version) -> Iterator[Request]:
    """For a request of GPUs on each node: by each option, and with or without the only type."""
    if len(request.per_node) != 1 or request.per_node[0].name != "gpu":
        return
    (item,) = request.per_node
    nodes = request.number("nodes")
    tasks = request.number("ntasks-per-node") or request.number("ntasks") * (nodes == 1)
    rest = {name: value for name, value in request.options.items() if name not in GRES_COUNTS}
    for type_ in dict.fromkeys([None, types[0]] if len(set(types)) == 1 else [item.type]):
        prefix = f"{type_}:" if type_ else ""
        forms = {"gres": f"gpu:{prefix}{item.count}", "gpus-per-node": f"{prefix}{item.count}"}
        if nodes == 1:
            forms["gpus"] = f"{prefix}{item.count}"
        if nodes and tasks and not item.count % tasks:
            forms["gpus-per-task"] = each = f"{prefix}{item.count // tasks}"
            if supports(version, "--tres-bind"):  # 23.02 spells the values in another way
                forms["tres-per-task"] = f"gres/gpu:{each}"
        others = (Request({name: value, **rest}) for name, value in forms.items())
        yield from (each for each in others if each != request)


def less(request: Request) -> Iterator[Request]:
    """With a GPU less on each node, half the CPUs or memory, or one more node to choose from."""
    options = request.options
    if request.has("gres") and len(request.per_node) == 1 and request.per_node[0].count > 1:
        name, _, count = options["gres"].rpartition(":")
        yield Request({**options, "gres": f"{name}:{int(count) - 1}"})
    for name in ("cpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu"):
        if request.number(name) > 1:
            yield Request({**options, name: str(request.number(name) // 2)})
    if request.has("exclude"):
        yield request.without("exclude")
