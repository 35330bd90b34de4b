"""Faults in the settings that hold for the whole cluster."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator

from atf.conf.siteconf import SiteConf
from atf.conf.slurmconf import SlurmConf
from atf.doctor.finding import Finding, error, series, stopper, warning
from atf.slurm import hostlist
from atf.slurm.gres import SHARED
from atf.slurm.version import Version

CONS_TRES = "select/cons_tres"
_GPU_KEYS = {key.lower(): key for key in ("GresTypes", "SelectType", "SelectTypeParameters")}
_PARAMETERS_SINCE = {
    "MULTIPLE_SHARING_GRES_PJ": (23, 11),
    "LL_SHARED_GRES": (23, 11),
    "ENFORCE_BINDING_GRES": (23, 11),
    "ONE_TASK_PER_SHARING_GRES": (23, 11),
}


def check(site: SiteConf, version: Version) -> Iterator[Finding]:
    yield from _misspelt_keys(site.slurm)
    yield from _select_plugin(site.slurm, version)
    yield from _too_new(site.slurm, version)
    yield from _shared_types(site.slurm)
    yield from _repeated_nodes(site.slurm)
    yield from _idle_lines(site)


def select_type(conf: SlurmConf, version: Version) -> str:
    return conf.value("SelectType") or (CONS_TRES if version >= (23, 11) else "select/linear")


def _misspelt_keys(conf: SlurmConf) -> Iterator[Finding]:
    for key, setting in conf.settings.items():
        if key not in _GPU_KEYS and (close := difflib.get_close_matches(key, _GPU_KEYS, 1, 0.88)):
            yield stopper(
                "syntax",
                setting.place,
                f"slurm.conf has no key {setting.key}, so no daemon starts.",
                f"Write {_GPU_KEYS[close[0]]}.",
            )


def _select_plugin(conf: SlurmConf, version: Version) -> Iterator[Finding]:
    plugin, place = select_type(conf, version), conf.place_of("SelectType")
    types = conf.members("GresTypes")
    fix = f"Set SelectType={CONS_TRES} and restart the daemons."
    if not plugin.startswith("select/") or (plugin == "select/cons_res" and version >= (23, 11)):
        cause = f"Slurm {version} has no plugin {plugin}, so slurmctld stops."
        yield stopper("select-type", place, cause, fix)
    elif plugin in ("select/linear", "select/cons_res"):
        chosen = plugin if conf.value("SelectType") else f"the default, {plugin}"
        if shared := [name for name in types if name in SHARED]:
            cause = f"{shared[0]} needs {CONS_TRES}. With {chosen}, slurmctld stops."
            yield stopper("select-type", place, cause, fix)
        elif "gpu" in types:
            cause = f"--gpus and the other --gpu* options do not work with {chosen}."
            yield warning("select-type", place, cause, fix)


def _too_new(conf: SlurmConf, version: Version) -> Iterator[Finding]:
    used = [
        (name, conf.place_of("SelectTypeParameters"), _PARAMETERS_SINCE[name])
        for name in map(str.upper, conf.members("SelectTypeParameters"))
        if name in _PARAMETERS_SINCE
    ]
    key = "RestrictedCoresPerGPU"
    used += [(key, node.place_of(key), (24, 5)) for node in conf.nodes if node.value(key)]
    for name, place, since in used:
        if version < since:
            yield stopper(
                "too-new",
                place,
                f"Slurm {version} does not know {name}, so no daemon starts.",
                f"Remove it, or upgrade to {series(since)} or later.",
            )


def _shared_types(conf: SlurmConf) -> Iterator[Finding]:
    types, place = conf.members("GresTypes"), conf.place_of("GresTypes")
    shared = [name for name in types if name in SHARED]
    if shared and "gpu" not in types:
        cause = f"GresTypes has {shared[0]} but not gpu, so slurmctld stops."
        yield stopper("not-in-grestypes", place, cause, "Add gpu to GresTypes.")
    elif len(set(shared)) > 1:
        first, last = shared[0], shared[-1]
        if any(item.name == first for node in conf.nodes for item in node.gres):
            yield error(
                "mps-and-shard",
                place,
                f"GresTypes names {first} before {last}, so {first} jobs get no "
                "CUDA_VISIBLE_DEVICES: nothing points them at their GPU (known defect "
                "mps-and-shard-hide-devices).",
                f"Keep one of the two, or name {first} last if no node has {last}.",
            )


def _repeated_nodes(conf: SlurmConf) -> Iterator[Finding]:
    first = {}
    for node in conf.nodes:
        for name in node.names:
            if name not in first:
                first[name] = node.place
                continue
            finding = stopper(
                "duplicate-node",
                node.place,
                f"The node is already defined at {first[name]}, so slurmctld stops.",
                "Define each node once.",
            )
            yield dataclasses.replace(finding, nodes=(name,))


def _idle_lines(site: SiteConf) -> Iterator[Finding]:
    """Lines of gres.conf that have no effect."""
    for place in site.gres.nameless:
        cause = "The line has no Name=, so Slurm passes it over."
        yield warning("line-ignored", place, cause, "Add Name=gpu, or whatever it describes.")
    if site.slurm.value("MaxNodeCount") not in ("", "0"):
        return  # dynamic nodes are in no file
    known = {name for node in site.slurm.nodes for name in node.names}
    for line in site.gres.lines:
        if line.nodes and known.isdisjoint(line.nodes):
            yield warning(
                "unknown-node",
                line.place,
                f"slurm.conf has no node {hostlist.compress(list(line.nodes))}, "
                "so the line applies to none.",
                "Use the NodeName of slurm.conf, in the same case and with the same zero padding.",
            )
