"""Faults in the settings that hold for the whole cluster."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from atf.conf.gresconf import AutoDetect
from atf.conf.siteconf import SiteConf
from atf.conf.slurmconf import SlurmConf
from atf.doctor.counts import NOT_IN_GRESTYPES
from atf.doctor.finding import Finding, FindingKind
from atf.doctor.lines import LINE_IGNORED
from atf.slurm import hostlist
from atf.slurm.gres import SHARED
from atf.slurm.releases import has_plugin, series, since, supports
from atf.slurm.version import Version

SELECT_TYPE = FindingKind(
    "select-type", "a `SelectType` that this release lacks, or that cannot hand out GPUs or shares"
)
TOO_NEW = FindingKind("too-new", "an option of a later release: daemons do not start")
MPS_AND_SHARD = FindingKind(
    "mps-and-shard", "both kinds of share in `GresTypes`: jobs get no `CUDA_VISIBLE_DEVICES`"
)
DUPLICATE_NODE = FindingKind("duplicate-node", "a node defined twice: slurmctld stops")
TWO_DETECTIONS = FindingKind(
    "autodetect-conflict", "two values of `AutoDetect=` for a node: slurmd stops"
)
UNKNOWN_NODE = FindingKind("unknown-node", "a line of gres.conf for nodes that slurm.conf lacks")

CONS_TRES = "select/cons_tres"
_PARAMETERS = (
    "MULTIPLE_SHARING_GRES_PJ", "LL_SHARED_GRES", "ENFORCE_BINDING_GRES",
    "ONE_TASK_PER_SHARING_GRES",
)  # fmt: skip


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    yield from _select_plugin(site.slurm, version)
    yield from _too_new(site.slurm, version)
    yield from _shared_types(site.slurm)
    yield from _repeated_nodes(site.slurm)
    yield from _idle_lines(site)
    yield from _detections(site)


def select_type(conf: SlurmConf, version: Version) -> str:
    default = CONS_TRES if supports(version, "cons_tres by default") else "select/linear"
    return conf.value("SelectType") or default


def _select_plugin(conf: SlurmConf, version: Version) -> Iterator[Finding]:
    plugin, place = select_type(conf, version), conf.place_of("SelectType")
    types = conf.members("GresTypes")
    fix = f"Set SelectType={CONS_TRES} and restart the daemons."
    if not plugin.startswith("select/") or not has_plugin(version, plugin):
        cause = f"Slurm {version} has no plugin {plugin}, so slurmctld stops."
        yield SELECT_TYPE.stopper(place, cause, fix)
    elif plugin in ("select/linear", "select/cons_res"):
        chosen = plugin if conf.value("SelectType") else f"the default, {plugin}"
        if shared := [name for name in types if name in SHARED]:
            cause = f"{shared[0]} needs {CONS_TRES}. With {chosen}, slurmctld stops."
            yield SELECT_TYPE.stopper(place, cause, fix)
        elif "gpu" in types:
            cause = f"--gpus and the other --gpu* options do not work with {chosen}."
            yield SELECT_TYPE.warning(place, cause, fix)


def _too_new(conf: SlurmConf, version: Version) -> Iterator[Finding]:
    used = [
        (name, conf.place_of("SelectTypeParameters"))
        for name in map(str.upper, conf.members("SelectTypeParameters"))
        if name in _PARAMETERS
    ]
    key = "RestrictedCoresPerGPU"
    used += [(key, node.place_of(key)) for node in conf.nodes if node.value(key)]
    for name, place in used:
        if not supports(version, name):
            yield TOO_NEW.stopper(
                place,
                f"Slurm {version} does not know {name}, so no daemon starts.",
                f"Remove it, or upgrade to {series(since(name))} or later.",
            )


def _shared_types(conf: SlurmConf) -> Iterator[Finding]:
    types, place = conf.members("GresTypes"), conf.place_of("GresTypes")
    shared = [name for name in types if name in SHARED]
    if shared and "gpu" not in types:
        cause = f"GresTypes has {shared[0]} but not gpu, so slurmctld stops."
        yield NOT_IN_GRESTYPES.stopper(place, cause, "Add gpu to GresTypes.")
    elif len(set(shared)) > 1:
        first, last = shared[0], shared[-1]
        if any(item.name == first for node in conf.nodes for item in node.gres):
            yield MPS_AND_SHARD.error(
                place,
                f"GresTypes names {first} before {last}, so {first} jobs get no "
                "CUDA_VISIBLE_DEVICES: nothing points them at their GPU.",
                f"Keep one of the two, or name {first} last if no node has {last}.",
            ).due_to("mps-and-shard-hide-devices")


def _repeated_nodes(conf: SlurmConf) -> Iterator[Finding]:
    first = {}
    for node in conf.nodes:
        for name in node.names:
            if name not in first:
                first[name] = node.place
                continue
            finding = DUPLICATE_NODE.stopper(
                node.place,
                f"The node is already defined at {first[name]}, so slurmctld stops.",
                "Define each node once.",
            )
            yield dataclasses.replace(finding, nodes=(name,))


def _detections(site: SiteConf) -> Iterator[Finding]:
    first: dict[str | None, AutoDetect] = {}
    known = {name for node in site.slurm.nodes for name in node.names}
    for setting in site.gres.autodetects:
        for name in filter(known.__contains__, setting.nodes or ()):
            if (earlier := first.setdefault(name, setting)).method != setting.method:
                cause = f"{earlier.place} gives the node AutoDetect={earlier.method}, and this "
                cause += f"line {setting.method}, so slurmd stops."
                finding = TWO_DETECTIONS.stopper(setting.place, cause, "Keep one of the two.")
                yield dataclasses.replace(finding, nodes=(name,))


def _idle_lines(site: SiteConf) -> Iterator[Finding]:
    """Lines of gres.conf that have no effect."""
    for place in site.gres.nameless:
        cause = "The line has no Name=, so Slurm passes it over."
        yield LINE_IGNORED.warning(place, cause, "Add Name=gpu, or whatever it describes.")
    if site.slurm.takes_dynamic_nodes:
        return  # dynamic nodes are in no file
    known = {name for node in site.slurm.nodes for name in node.names}
    for line in site.gres.lines:
        if line.nodes and known.isdisjoint(line.nodes):
            yield UNKNOWN_NODE.warning(
                line.place,
                f"slurm.conf has no node {hostlist.compress(list(line.nodes))}, "
                "so the line applies to none.",
                "Use the NodeName of slurm.conf, in the same case and with the same zero padding.",
            )
