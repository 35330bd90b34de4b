"""What a job gets that asks for a GPU and nothing else, against what its node has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from atf.cluster import fit, limits
from atf.cluster.fit import Amount
from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.conffile import Place
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.conf.slurmconf import Record
from atf.doctor.finding import Finding, FindingKind
from atf.doctor.settings import select_type
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord
from atf.slurm.version import Version

TOO_LARGE = FindingKind(
    "default-too-large",
    "a default for memory or CPUs that refuses a plain GPU job, or leaves GPUs idle beside it",
)
NO_DEFAULT = FindingKind(
    "no-memory-default", "no default for memory: one job takes all of a node's"
)
NO_MEMORY = FindingKind("no-real-memory", "no `RealMemory`: the node has 1 MB to hand out")
FEW_CPUS = FindingKind("too-few-cpus", "fewer cores than GPUs: some GPUs are never used at once")

PLAIN_JOB = Request({"gres": "gpu:1"})
_PLAIN = "a job that asks only for --gres=gpu:1"

_FOR_MEMORY = ("DefMemPerGPU", "DefMemPerCPU", "DefMemPerNode")
_FOR_EACH_GPU = ("DefCpuPerGPU", "DefMemPerGPU")

Where = Callable[[str], Place | None]
"""Finds the line that sets a key."""


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    config = {key: setting.value for key, setting in site.slurm.settings.items()}
    config["selecttype"] = plugin = select_type(site.slurm, version)
    config.setdefault("selecttypeparameters", "" if "linear" in plugin else "CR_Core_Memory")
    for partition in site.slurm.partitions:
        members = site.slurm.nodes_of(partition)
        settings = limits.settings_in(_as_shown(partition), config)
        sound = set()  # a site may have thousands of lines that say the same
        for group in site.gpu_groups:
            if names := tuple(name for name in group.names if name in members):
                node = Node(_record(group), settings)
                kind = tuple(it for it in node.record.fields.items() if it[0] != "NodeName")
                where = functools.partial(_place, group.node, partition, site.slurm)
                if not (found := [] if kind in sound else list(of_node(node, where))):
                    sound.add(kind)
                for finding in (*found, *_bound_cores(node, group)):
                    yield dataclasses.replace(finding, nodes=names)


def of_node(node: Node, where: Where = lambda key: None) -> Iterator[Finding]:
    """`node` has the settings of one of its partitions."""
    is_whole = _is_whole(node)
    gpus = 1 if is_whole else total(node.record.gres, "gpu")
    plain, room = fit.least(PLAIN_JOB, node), fit.Room.idle(node)
    if each := limits.amount(node, "DefCpuPerGPU"):
        need = Amount(each if is_whole else plain.cpus.number, f"DefCpuPerGPU={each}")
        yield from _fit(need, room.cpus, "CPUs", gpus, where)
    if node.cores < gpus and not _shares_cores(node):
        yield FEW_CPUS.warning(
            where("NodeName"),
            f"The node has {gpus} GPUs but only {node.cores} of the cores that jobs need, so "
            "one-GPU jobs wait beside idle GPUs.",
            "Write CPUs=, or Sockets= and CoresPerSocket=, as `slurmd -C` prints them.",
        )
    # Slurm holds the default for a job without GPUs against the node, even if it counts no memory.
    bare = fit.least(Request({}), node).memory
    needs = [bare] * (bool(bare.setting) and bare.number > node.memory)
    needs += [plain.memory] * (plain.memory.setting.startswith("Def") and node.tracks_memory)
    if node.record.number("RealMemory") == 1:
        yield from _no_memory(node, needs, where)
    elif needs:
        yield from _fit(needs[0], Amount(node.memory), "MB", gpus, where)
    elif not any(limits.amount(node, key) for key in _FOR_MEMORY):
        is_shared = gpus > 1 or (bool(node.sharing) and not is_whole)
        yield from _no_default(node, where, is_shared=is_shared)
    if node.sharing and node.tracks_memory and node.memory > 1 and not is_whole:
        yield from _no_default_for_shares(node, where)


def _is_whole(node: Node) -> bool:
    return node.is_given_whole or node.has_setting("SelectType", "select/linear")


def _shares_cores(node: Node) -> bool:
    return "force" in node.config.get("oversubscribe", "").lower()


def _bound_cores(node: Node, group: NodeGroup) -> Iterator[Finding]:
    """select/cons_res keeps a GPU's jobs to its `Cores=`, where cons_tres only prefers them."""
    is_bound = node.has_setting("SelectType", "select/cons_res")
    if not is_bound or _is_whole(node) or _shares_cores(node):
        return
    count = group.node.topology.cores
    # Slurm passes over a Cores= that goes past the last core.
    lines = [it for it in group.used("gpu") if it.core_ids and it.core_ids[-1] < count]
    for cores, line in {frozenset(it.core_ids): it for it in reversed(lines)}.items():
        gpus = sum(it.devices for it in lines if cores.issuperset(it.core_ids))
        if len(cores) < gpus:
            yield FEW_CPUS.warning(
                line.place,
                f"With select/cons_res, the jobs of {gpus} GPUs are kept to Cores={line.cores}, "
                f"so only {len(cores)} can run at once and the rest wait beside idle GPUs.",
                "Write the whole socket that each device is attached to, or leave Cores= out.",
            )


def _no_default_for_shares(node: Node, where: Where) -> Iterator[Finding]:
    if limits.amount(node, "DefMemPerGPU") and not any(
        limits.amount(node, key) for key in _FOR_MEMORY[1:]
    ):
        yield NO_DEFAULT.warning(
            where("DefMemPerGPU"),
            "DefMemPerGPU does not hold for shares, so a job that asks only for "
            f"--gres={node.sharing}:1 wants all of the node's memory, and the next one waits.",
            _set(node, "DefMemPerCPU as well"),
        )


def _set(node: Node, keys: str) -> str:
    has_filter = node.config.get("jobsubmitplugins")
    return f"Set {keys}{', unless your submit filter sets one' if has_filter else ''}."


def _no_memory(node: Node, needs: list[Amount], where: Where) -> Iterator[Finding]:
    is_refused = any(need.number > 1 for need in needs)
    if is_refused or node.tracks_memory:
        effect = f"{_PLAIN} is refused" if is_refused else "one job takes it, and --mem is refused"
        cause = f"Without RealMemory= the node has 1 MB, so {effect}."
        fix = "Write RealMemory=, a little below what `slurmd -C` prints."
        yield NO_MEMORY.error(where("NodeName"), cause, fix, sure=is_refused)


def _no_default(node: Node, where: Where, *, is_shared: bool) -> Iterator[Finding]:
    cause = f"Memory has no default, so {_PLAIN} wants all of the node's"
    fix = _set(node, "DefMemPerCPU" if node.sharing else "DefMemPerCPU or DefMemPerGPU")
    if 0 < (most := limits.amount(node, "MaxMemPerNode")) < node.memory:
        cause += f", exceeds MaxMemPerNode={most} and never starts."
        yield NO_DEFAULT.warning(where("MaxMemPerNode"), cause, fix)
    elif is_shared and (node.tracks_memory or limits.amount(node, "MaxMemPerCPU")):
        cause += ", and the next one waits beside an idle GPU."
        yield NO_DEFAULT.warning(where("SelectTypeParameters"), cause, fix)


def _fit(need: Amount, has: Amount, unit: str, gpus: int, where: Where) -> Iterator[Finding]:
    key, _, value = need.setting.partition("=")
    there = f"{has.setting} allows" if has.setting else "the node has"
    cause = f"With {need.setting}, {_PLAIN} needs {need.number} {unit}, and {there} {has.number}. "
    fitting = max(1, int(value) * has.number // (need.number * gpus))
    fix = f"Lower {key} to {fitting}, here or in a partition for these nodes"
    fix += f", or raise {has.setting.partition('=')[0]}." if has.setting else "."
    if need.number > has.number:
        yield TOO_LARGE.error(where(key), cause + "It cannot run there.", fix)
    elif need.number * gpus > has.number:
        cause += f"Such jobs can use only {has.number // need.number} of its {gpus} GPUs at once."
        yield TOO_LARGE.warning(where(key), cause, fix)


def _place(node: Record, partition: Record, conf: Record, key: str) -> Place:
    return next((it for it in (node, partition) if it.value(key)), conf).place_of(key)


def _record(group: NodeGroup) -> NodeRecord:
    """As the controller would show the node."""
    line, topology = group.node, group.node.topology
    kept_back = line.number("CoreSpecCount") * max(1, topology.cpus // topology.cores)
    fields = {
        "NodeName": group.names[0],
        "Gres": ",".join(map(str, line.gres)),
        "Sockets": topology.sockets,
        "CoresPerSocket": topology.cores_per_socket,
        "CPUTot": topology.cpus,
        "CPUEfctv": topology.cpus - kept_back,
        "RealMemory": line.number("RealMemory") or 1,
        "MemSpecLimit": line.number("MemSpecLimit"),
    }
    return NodeRecord({key: str(value) for key, value in fields.items()})


def _as_shown(partition: Record) -> dict[str, str]:
    fields = {key: setting.value for key, setting in partition.settings.items()}
    own = {key: partition.value(key) for key in ("Exclusive", "SelectTypeParameters")}
    own["OverSubscribe"] = partition.value("OverSubscribe") or partition.value("Shared")
    fields["jobdefaults"] = ",".join(f"{key}={partition.value(key)}" for key in _FOR_EACH_GPU)
    return fields | {key: value for key, value in own.items() if value}
