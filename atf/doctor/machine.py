"""What only a look at this machine can tell: device files and Slurm's plugins."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import socket
import stat
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from atf.conf.gresconf import GresLine
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.doctor import counts
from atf.doctor.finding import Finding, FindingKind
from atf.sandbox.network import own_address
from atf.slurm.releases import supports
from atf.slurm.version import Version

FILE_MISSING = FindingKind("file-missing", "a device that does not exist: slurmd waits, then stops")
FILE_NOT_DEVICE = FindingKind(
    "file-not-device", "a plain file as a GPU: jobs get no `CUDA_VISIBLE_DEVICES`"
)
AUTODETECT_UNAVAILABLE = FindingKind(
    "autodetect-unavailable", "`AutoDetect=` that this release or build lacks"
)

_STAND_IN_GPUS = "fake_gpus.conf"
_DEV, _AMD_NODES = Path("/dev"), Path("/sys/class/kfd/kfd/topology/nodes")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PLUGIN_FOLDERS = ("lib*/slurm*", "lib/*/slurm*")
_DETECTIONS = ("nvml", "rsmi", "oneapi", "nrt", "nvidia", "full")


@cache
def _own_names(with_loopback: bool) -> frozenset[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], own_address() or host, *_LOOPBACK}
    loopback = {name for name in names if name in _LOOPBACK or name.startswith("127.")}
    return frozenset(names if with_loopback else names - loopback)


def local_nodes(group: NodeGroup, *, is_running: bool) -> tuple[str, ...]:
    """Those of the group's nodes that are this machine.

    Files that say `localhost` may be any machine's, unless their cluster was reached from here.
    """
    here = _own_names(with_loopback=is_running)
    if here.intersection(map(group.node.value, ("NodeHostname", "NodeAddr"))):
        return group.names
    return tuple(name for name in group.names if name in here)


def check(
    site: SiteConf, group: NodeGroup, version: Version, plugins: Path | None, *, is_running: bool
) -> Iterator[Finding]:
    """`plugins` are those of the Slurm in question, unless that is the installed one."""
    local = local_nodes(group, is_running=is_running)
    plugin_dir = str(plugins or site.slurm.value("PluginDir"))
    if any(item.name == "gpu" for item in group.node.gres):
        for finding in _autodetect(group, version, plugin_dir, local=bool(local)):
            yield dataclasses.replace(finding, nodes=group.names)
        for found, nodes in _detected(site, group, local):
            if found > group.promised("gpu") > 0:
                finding = counts.unused(group, found, "AutoDetect finds")
                yield dataclasses.replace(finding, nodes=nodes)
    for line in group.lines:
        if line.name in counts.names_to_check(site, group) and (local or group.promised(line.name)):
            for finding in _devices(line, local=bool(local)):
                yield dataclasses.replace(finding, nodes=local or group.names)


def _detected(
    site: SiteConf, group: NodeGroup, local: tuple[str, ...]
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """How many GPUs AutoDetect finds on which nodes, where that can be seen from here."""
    with contextlib.suppress(OSError):
        if site.has_file(_STAND_IN_GPUS):  # slurmd takes its lines for what it detects
            lines = (
                site.gres_path.with_name(_STAND_IN_GPUS).read_text(errors="replace").splitlines()
            )
            yield sum("|" in line and not line.startswith("#") for line in lines), group.names
        elif group.autodetect and local:
            cards = len(list(_DEV.glob("nvidia[0-9]*")))
            for file in _AMD_NODES.glob("*/properties"):  # the CPUs are among them, without SIMDs
                cards += bool(re.search(r"(?m)^simd_count [1-9]", file.read_text()))
            yield cards, local


def _devices(line: GresLine, *, local: bool) -> Iterator[Finding]:
    # Another machine's /dev says nothing about a node's. A path outside /dev is suspect anywhere.
    paths = [path for path in line.paths if local or not path.startswith("/dev/")]
    for path in paths:
        try:
            mode = Path(path).stat().st_mode
        except PermissionError:
            continue
        except OSError:
            yield FILE_MISSING.stopper(
                line.place,
                f"{path} does not exist on this machine. Where it is missing, slurmd waits "
                "about 20 s for it and then stops.",
                "Correct the path, or have the driver create the devices before slurmd starts.",
                sure=local,
            )
            return
        if line.name == "gpu" and not (stat.S_ISCHR(mode) or stat.S_ISBLK(mode)):
            cause = f"{path} is not a device, so jobs run without CUDA_VISIBLE_DEVICES."
            fix = "Name the GPU's device file, such as /dev/nvidia0."
            yield FILE_NOT_DEVICE.error(line.place, cause, fix, sure=local)
            return


def _autodetect(
    group: NodeGroup, version: Version, plugin_dir: str, *, local: bool
) -> Iterator[Finding]:
    if not group.autodetect:
        return
    method, place = group.autodetect.method, group.autodetect.place
    known = [name for name in _DETECTIONS if supports(version, f"AutoDetect={name}")]
    if not any(name in method for name in known):
        cause = f"Slurm {version} has no AutoDetect={method}"
        fix, sure = f"Use one of {', '.join(known)}, or name the devices with File=.", True
    elif _lacks_plugin(method, plugin_dir):
        cause = f"AutoDetect={method} needs gpu_{method}.so, which this machine's Slurm lacks"
        fix = f"Give the nodes a Slurm with the {method} plugin, or name the devices with File=."
        sure = local
    else:
        return
    if sum(line.devices for line in group.used("gpu")) >= group.promised("gpu"):
        cause += ". Nothing is detected, so nothing checks the File= lines."
        yield AUTODETECT_UNAVAILABLE.warning(place, cause, fix)
    else:
        cause += ". Without it slurmd finds no GPU: it stops, or the node becomes invalid."
        yield AUTODETECT_UNAVAILABLE.stopper(place, cause, fix, sure=sure)


def _lacks_plugin(method: str, plugin_dir: str) -> bool:
    plugins = _gpu_plugins(plugin_dir, shutil.which("scontrol"))
    return method in ("nvml", "rsmi", "oneapi") and bool(plugins) and method not in plugins


@cache
def _gpu_plugins(plugin_dir: str, scontrol: str | None) -> frozenset[str]:
    """The GPU plugins of the Slurm here. Empty if it cannot be found."""
    folders = [Path(folder) for folder in plugin_dir.split(os.pathsep) if folder]
    if not folders and scontrol:
        prefix = Path(scontrol).resolve().parent.parent
        folders = [folder for pattern in _PLUGIN_FOLDERS for folder in prefix.glob(pattern)]
    files = (file for folder in folders for file in folder.glob("gpu_*.so"))
    return frozenset(file.stem.removeprefix("gpu_") for file in files)
