"""The doctor's two examinations: of files, and of a running cluster."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

from atf.conf.conffile import Malformed
from atf.conf.gresconf import GresConf
from atf.conf.siteconf import SiteConf, locate
from atf.conf.slurmconf import SlurmConf
from atf.doctor import cores, exposure, files, live, machine, settings
from atf.doctor.finding import Diagnosis, Finding, merged
from atf.doctor.live import NOWHERE, Live
from atf.errors import AtfError, BadInput
from atf.sandbox import programs
from atf.slurm import hostlist
from atf.slurm.commands import Slurm
from atf.slurm.releases import NEWEST, caveat, since
from atf.slurm.version import Version

_NO_GPUS = "no node has GPUs in its Gres=, so there was nothing to examine"


def of_files(where: Path, version: Version | None = None) -> Diagnosis:
    """Examine a folder's files for `version`, or else for the Slurm on this machine."""
    notes = []
    if not (version := version or _installed_version()):
        version = NEWEST
        notes.append("Slurm is not installed here; --slurm-version says which one to check for")
    diagnosis = Diagnosis(f"the files in {where}", version)
    try:
        site = SiteConf.read(where)
    except Malformed as error:
        return dataclasses.replace(diagnosis, findings=(files.malformed(error),))
    except BadInput as error:
        return dataclasses.replace(diagnosis, unchecked=(str(error),))
    return dataclasses.replace(
        diagnosis,
        findings=merged([*files.check(site, version), *exposure.check(site, version)]),
        unchecked=() if _gpu_nodes(site) else (_NO_GPUS,),
        notes=(*notes, *_assumptions(site, version)),
    )


def of_local_files(environment: Mapping[str, str], version: Version | None = None) -> Diagnosis:
    """Examine the files that this machine's Slurm reads, when its controller cannot be asked."""
    path = locate(environment, {})
    if path and path.with_name("gres.conf").exists():
        return of_files(path, version)
    # A login node may lack gres.conf without the GPU nodes lacking theirs.
    diagnosis = of_files(path, version) if path else Diagnosis("the cluster", version)
    findings = tuple(finding for finding in diagnosis.findings if finding.id != "no-gpu-line")
    return dataclasses.replace(diagnosis, findings=findings)


def of_cluster(slurm: Slurm, version: Version | None = None) -> Diagnosis:
    """Examine the cluster that `slurm` reaches, as it runs or as it would on `version`."""
    path = locate(slurm.environment, {})
    # Slurm's own commands crash or hang on a file that they cannot read.
    if path and (refusal := _unreadable(path)):
        return refusal
    try:
        cluster = Live.read(slurm)
    except AtfError as error:
        on_file = of_local_files(slurm.environment, version)
        return dataclasses.replace(on_file, unchecked=(str(error), *on_file.unchecked))
    diagnosis = Diagnosis(
        f"the cluster {cluster.config.get('clustername', '')}", version or cluster.version
    )
    site = None
    if path := locate(slurm.environment, cluster.config):
        try:
            site = SiteConf.read(path)
        except Malformed as error:
            diagnosis = dataclasses.replace(diagnosis, findings=(files.malformed(error),))
        except BadInput as error:
            diagnosis = dataclasses.replace(diagnosis, unchecked=(str(error),))
    return examine(diagnosis, cluster, site)


def examine(diagnosis: Diagnosis, cluster: Live, on_file: SiteConf | None) -> Diagnosis:
    """Add to `diagnosis` what a cluster's state shows, with its files if they are at hand."""
    as_shown = _with_live_nodes(None, cluster)
    version, site = diagnosis.version or cluster.version, _with_live_nodes(on_file, cluster)
    if on_file:
        now = list(files.check(site, cluster.version))
        then = now if version == cluster.version else list(files.check(site, version))
    else:
        now, then = [], list(settings.check(site, version))
    # The nodes' states can confirm or refute only what holds for the running version too.
    holding_now = set(now)
    findings = [
        *diagnosis.findings,
        *live.weigh((finding for finding in then if finding in holding_now), site, cluster),
        *(finding for finding in then if finding not in holding_now),
        *exposure.check(site, version),
        *exposure.check(as_shown, version),
        *live.drift(site, cluster),
    ]
    explained = {name for finding in findings if finding.stops_node for name in finding.nodes}
    explained = set(filter(cluster.is_rejected, explained))
    shown = _gpu_nodes(as_shown)
    gpu_nodes = list(dict.fromkeys([*_gpu_nodes(site), *shown]))
    findings += live.unexplained(gpu_nodes, explained, cluster)

    unchecked, notes = list(diagnosis.unchecked), list(_assumptions(site, version))
    if not shown:
        unchecked.append(_NO_GPUS)
    if not site.has_gres_file:
        lack = "gres.conf is not on this machine, so"
        if version == cluster.version:
            notes.append(f"{lack} GPUs that only it names would go unnoticed")
        else:
            unchecked.append(f"{lack} it was not checked for {version}; run this on a GPU node")
    if asleep := [name for name in shown if cluster.is_asleep(name)]:
        (unchecked if asleep == shown else notes).append(
            f"{hostlist.compress(asleep)}: powered down, so their GPUs have not been seen"
        )
    if version >= since(cores.WHOLE_SOCKETS) > cluster.version and site.gres.autodetects:
        notes.append("the cores that AutoDetect finds must be whole sockets too: see `slurmd -G`")
    return dataclasses.replace(
        diagnosis,
        findings=merged(map(_without_false_place, findings)),
        unchecked=tuple(unchecked),
        notes=tuple(notes),
    )


def _with_live_nodes(site: SiteConf | None, cluster: Live) -> SiteConf:
    """The files, completed by the nodes that are in none: all of them, or the dynamic ones."""
    if not site:
        return SiteConf(cluster.as_conf(cluster.nodes), GresConf(), NOWHERE.path, False)
    on_file = {name for node in site.slurm.nodes for name in node.names}
    dynamic = cluster.as_conf(name for name in cluster.nodes if name not in on_file).nodes
    slurm_conf = dataclasses.replace(site.slurm, nodes=site.slurm.nodes + dynamic)
    return dataclasses.replace(site, slurm=slurm_conf)


def _without_false_place(finding: Finding) -> Finding:
    return dataclasses.replace(finding, place=None) if finding.place == NOWHERE else finding


def _unreadable(path: Path) -> Diagnosis | None:
    try:
        SlurmConf.read(path)
    except BadInput:
        return of_files(path)
    return None


def _gpu_nodes(site: SiteConf) -> list[str]:
    return [name for group in site.groups if group.promised("gpu") for name in group.names]


def _installed_version() -> Version | None:
    try:
        found = programs.find()
        return found.version if found else None
    except AtfError:
        return None


def _assumptions(site: SiteConf, version: Version) -> Iterator[str]:
    if unknown := caveat(version):
        yield unknown
    remote = [group for group in site.groups if group.names != machine.local_nodes(group)]
    if any(line.devices for group in remote for line in group.lines):
        yield "whether each File= exists can only be seen by running this on its node"
    if any(group.autodetect and group.promised("gpu") for group in site.groups):
        yield "what AutoDetect finds is in no file, so counts and types were not compared there"
