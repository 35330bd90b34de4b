"""What a request comes to, by the manuals: its tasks, and the CPUs and memory of each node."""

from __future__ import annotations

from typing import NamedTuple

from atf.cluster.limits import amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.slurm.gres import total

# srun(1) lets a request have only one option of each of these groups.
_RIVALS = (
    ("cpus-per-gpu", "cpus-per-task"),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("ntasks-per-gpu", "gpus-per-task", "tres-per-task"),
    ("ntasks-per-gpu", "gpus-per-socket"),
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("ntasks-per-gpu", "ntasks-per-socket"),
    ("gres", "gpus-per-node"),
    ("hint", "threads-per-core"),
)


class Part(NamedTuple):
    """What a job or step has on one node."""

    gpus: int
    tasks: int


def is_legal(request: Request) -> bool:
    """Whether no option excludes another, or lacks one that it needs."""
    counts_gpus = request.has("gres", "gpus", "gpus-per-node")
    counts_tasks = request.has("ntasks") or all(map(request.has, ("nodes", "ntasks-per-node")))
    is_total_alone = request.has("gpus") and not request.has("nodes")
    has_no_gpu = request.shares or request.options.get("gres") == "none"
    return not (
        any(sum(map(request.has, group)) > 1 for group in _RIVALS)
        or (request.per_task and not (counts_tasks or is_total_alone))
        or (request.per_socket and not request.has("sockets-per-node"))
        or (request.has("ntasks-per-gpu") and counts_gpus == request.has("ntasks"))
        or request.number("ntasks") % (request.number("ntasks-per-gpu") or 1)
        or _has_more_tasks_than_cpus(request)
        or (has_no_gpu and request.has("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"))
    )


def _has_more_tasks_than_cpus(request: Request) -> bool:
    nodes = request.number("nodes") or 1
    gpus = gpus_in_all(request, nodes) or 0
    return 0 < gpus * request.number("cpus-per-gpu") < (tasks_in_all(request, nodes, gpus) or 0)


def tasks_in_all(request: Request, nodes: int, gpus: int) -> int | None:
    """The tasks of a request that has so many nodes and GPUs. None if it leaves that to Slurm."""
    each = total(request.per_task, "gpu")
    return (
        request.number("ntasks")
        or request.number("ntasks-per-node") * nodes
        or request.number("ntasks-per-gpu") * gpus
        or (each and total(request.per_job, "gpu") // each)
        or None
    )


def gpus_in_all(request: Request, nodes: int) -> int | None:
    """The GPUs of a request that has so many nodes. None if it does not say."""
    tasks, each = tasks_in_all(request, nodes, 0) or 0, request.number("ntasks-per-gpu")
    return (
        total(request.per_job, "gpu")
        or total(request.per_node, "gpu") * nodes
        or total(request.per_socket, "gpu") * request.number("sockets-per-node") * nodes
        or total(request.per_task, "gpu") * tasks
        or (each and -(-tasks // each))
        or None
    )


def cpus_per_gpu(request: Request, node: Node) -> int:
    default = 0 if request.has("cpus-per-task") else amount(node, "DefCpuPerGPU")
    return request.number("cpus-per-gpu") or default


def least_cpus(request: Request, node: Node, part: Part) -> int:
    by_tasks = part.tasks * (request.number("cpus-per-task") or 1)
    return max(by_tasks, part.gpus * cpus_per_gpu(request, node), request.number("mincpus"))


def most_cpus(request: Request, node: Node, part: Part) -> int:
    """What Slurm may make of `least_cpus`, in whole cores."""
    uses_one_thread = request.number("threads-per-core") == 1 or request.has("hint")
    cpus = least_cpus(request, node, part)
    if limit := amount(node, "MaxMemPerCPU"):
        cpus *= max(1, -(-request.number("mem-per-cpu") // limit))
        if not request.has("mem-per-cpu"):
            # It is the CPUs of each task that Slurm raises, until one task has enough.
            cpus = max(cpus, part.tasks * -(-memory(request, node, part) // limit))
    each = -(-cpus // part.tasks) * (node.threads if uses_one_thread else 1)
    return part.tasks * rounded_up(each, node.threads)


def memory(request: Request, node: Node, part: Part) -> int:
    """The least megabytes. 0 where neither the request nor a default for GPUs says."""
    if not node.tracks_memory:
        return 0
    if request.has("mem", "mem-per-cpu"):
        by_cpu = request.number("mem-per-cpu") * least_cpus(request, node, part)
        return request.number("mem") or by_cpu
    return part.gpus * (request.number("mem-per-gpu") or amount(node, "DefMemPerGPU"))


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
