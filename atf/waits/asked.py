"""What a job asked for, by its record."""

from __future__ import annotations

from collections.abc import Sequence

from atf.cluster import fit
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.slurm import hostlist
from atf.slurm.gres import parse_gres, total
from atf.slurm.records import JobRecord

_PER_GPU = {"CpusPerTres": "cpus-per-gpu", "MemPerTres": "mem-per-gpu"}
_GPUS = {"TresPerJob": "gpus", "TresPerSocket": "gpus-per-socket"}


def request_of(job: JobRecord) -> Request:
    """The options that would give a job this record."""
    fields = job.fields
    options = {"nodes": str(_least(job, "NumNodes")), "ntasks": str(_least(job, "NumTasks"))}
    options["gres"] = ",".join(map(str, parse_gres(fields.get("TresPerNode", ""))))
    options["tres-per-task"] = ",".join(map(str, parse_gres(fields.get("TresPerTask", ""))))
    for key, option in _GPUS.items():
        gpus = (item for item in parse_gres(fields.get(key, "")) if item.name == "gpu")
        options[option] = ",".join(str(item).removeprefix("gpu:") for item in gpus)
    for key, option in _PER_GPU.items():
        options[option] = str(total(parse_gres(fields.get(key, "")), "gpu") or "")
    # A record shows one CPU for each task also where the job named none, and a default holds.
    if _least(job, "CPUs/Task") > 1 or "cpu" in options["tres-per-task"]:
        options["cpus-per-task"] = str(_least(job, "CPUs/Task"))
    options["mincpus"] = str(_least(job, "MinCPUsNode"))
    if not options["mem-per-gpu"]:
        options["mem-per-cpu"] = fields.get("MinMemoryCPU", "")
        options["mem"] = fields.get("MinMemoryNode", "").removeprefix("0")
    if "Yes" in fields.get("GresEnforceBind", ""):
        options["gres-flags"] = "enforce-binding"
    options = {name: value for name, value in options.items() if value}
    if sharing := exclusive(job):
        options["exclusive"] = sharing.replace("node", "")
    return Request(options)


def exclusive(job: JobRecord) -> str:
    """`node`, `user`, `mcs` or `topo`. Empty for a job that runs beside any other."""
    # 26.05 has a field for it. Before, it showed as a way not to be oversubscribed.
    older = job.fields.get("OverSubscribe", "").replace("NO", "NODE")
    value = job.fields.get("Exclusive", older).lower()
    return value if value in ("node", "user", "mcs", "topo") else ""


def allowed_nodes(job: JobRecord, nodes: Sequence[Node]) -> list[Node]:
    """Those that the job's lists and constraint leave."""
    excluded = set(hostlist.expand(job.fields.get("ExcNodeList", "")))
    named = set(job.requested_nodes)
    is_complete = len(named) >= _least(job, "NumNodes")
    return [
        node
        for node in nodes
        if node.name not in excluded
        and (node.name in named or not is_complete)
        and node.meets(job.fields.get("Features", ""))
    ]


def fewest_nodes(job: JobRecord, nodes: Sequence[Node]) -> int:
    """How many of these it takes at least to hold the job."""
    request = request_of(job)
    gpus = 0 if request.per_node else fit.gpus_in_all(request, fit.fewest_nodes(request)) or 0
    spread = max(
        -(-gpus // max([1, *(len(node.gpus) for node in nodes)])),
        -(-_least(job, "NumCPUs") // max([1, *(node.cpus for node in nodes)])),
    )
    most = job.fields.get("NumNodes", "").partition("-")[2]
    return max(fit.fewest_nodes(request), min(spread, int(most) if most.isdecimal() else spread))


def _least(job: JobRecord, key: str) -> int:
    number = job.fields.get(key, "").partition("-")[0]
    return int(number) if number.isdecimal() else 1
