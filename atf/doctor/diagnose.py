"""The doctor's two examinations: of files, and of a running cluster."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

from atf.conf.conffile import Malformed
from atf.conf.gresconf import GresConf
from atf.conf.siteconf import SiteConf, locate
from atf.conf.slurmconf import SlurmConf
from atf.doctor import (
    access,
    cores,
    defaults,
    exposure,
    files,
    live,
    machine,
    running,
    settings,
    upkeep,
)
from atf.doctor.counts import NO_GPU_LINE
from atf.doctor.finding import Diagnosis, Finding, merged
from atf.doctor.live import NOWHERE, Live
from atf.doctor.loading.examine import load
from atf.errors import AtfError, BadInput
from atf.sandbox.programs import Programs, find
from atf.slurm import hostlist
from atf.slurm.commands import Slurm
from atf.slurm.releases import NEWEST, caveat, series, since
from atf.slurm.version import Version

_NO_GPUS = "no node has GPUs in its Gres=, so there was nothing to examine"


def of_files(
    where: Path, version: Version | None = None, programs: Programs | None = None
) -> Diagnosis:
    """Examine a folder's files for `version`, or else for the Slurm on this machine.

    The daemons of `programs` read them too, if they are of that release.
    """
    notes = []
    found = None if version else programs or at_hand()
    if not (version := found.version if found else version):
        version = NEWEST
        notes.append("Slurm is not installed here; --slurm-version says which one to check for")
    diagnosis = Diagnosis(f"the files in {where}", version)
    try:
        site = SiteConf.read(where)
    except Malformed as error:
        return dataclasses.replace(diagnosis, findings=(files.malformed(error),))
    except BadInput as error:
        return dataclasses.replace(diagnosis, unchecked=(str(error),))
    findings = [
        *files.check(site, version, _plugins(programs, version)),
        *access.check(site, version),
    ]
    findings += (*defaults.check(site, version), *upkeep.check(site))
    diagnosis = dataclasses.replace(
        diagnosis,
        findings=merged(findings),
        unchecked=() if _gpu_nodes(site) else (_no_gpus(site),),
        notes=(*notes, *_assumptions(site, version, is_running=False)),
    )
    return _with_defects(_with_loading(diagnosis, site, version, programs), version, site)


def at_hand() -> Programs | None:
    """The Slurm on this machine, if it has one that runs."""
    with contextlib.suppress(AtfError):
        if (found := find()) and found.version:
            return found
    return None


def of_local_files(
    environment: Mapping[str, str], version: Version | None = None, programs: Programs | None = None
) -> Diagnosis:
    """Examine the files that this machine's Slurm reads, when its controller cannot be asked."""
    path = locate(environment, {})
    if path and path.with_name("gres.conf").exists():
        return of_files(path, version, programs)
    # A login node may lack gres.conf without the GPU nodes lacking theirs.
    diagnosis = of_files(path, version, programs) if path else Diagnosis("the cluster", version)
    findings = tuple(finding for finding in diagnosis.findings if finding.id != NO_GPU_LINE.id)
    return dataclasses.replace(diagnosis, findings=findings)


def of_cluster(
    slurm: Slurm, version: Version | None = None, programs: Programs | None = None
) -> Diagnosis:
    """Examine the cluster that `slurm` reaches, as it runs or as it would on `version`."""
    path = locate(slurm.environment, {})
    # Slurm's own commands crash or hang on a file that they cannot read.
    if path and (refusal := _unreadable(path)):
        return refusal
    try:
        cluster = Live.read(slurm)
    except AtfError as error:
        on_file = of_local_files(slurm.environment, version, programs)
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
    return examine(diagnosis, cluster, site, programs)


def examine(
    diagnosis: Diagnosis, cluster: Live, on_file: SiteConf | None, programs: Programs | None = None
) -> Diagnosis:
    """Add to `diagnosis` what a cluster's state shows, with its files if they are at hand."""
    as_shown = _with_live_nodes(None, cluster)
    version, site = diagnosis.version or cluster.version, _with_live_nodes(on_file, cluster)
    if on_file:
        now = then = list(files.check(site, cluster.version, is_running=True))
        if version != cluster.version:
            then = list(files.check(site, version, _plugins(programs, version), is_running=True))
    else:
        now, then = [], list(settings.check(site, version))
    # The nodes' states can confirm or refute only what holds for the running version too.
    holding_now = set(now)
    findings = [
        *diagnosis.findings,
        *live.weigh((finding for finding in then if finding in holding_now), site, cluster),
        *(finding for finding in then if finding not in holding_now),
        *(_silent(on_file, version, cluster) if on_file else ()),
        *upkeep.check(site if on_file else as_shown),
        *running.check(cluster, set(_gpu_nodes(on_file) if on_file else ())),
        *live.drift(site, cluster),
    ]
    explained = {name for finding in findings if finding.stops_node for name in finding.nodes}
    explained = set(filter(cluster.is_rejected, explained))
    shown = _gpu_nodes(as_shown)
    gpu_nodes = list(dict.fromkeys([*_gpu_nodes(site), *shown]))
    findings += live.unexplained(gpu_nodes, explained, site, cluster)

    unchecked, notes = list(diagnosis.unchecked), list(_assumptions(site, version, is_running=True))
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
    diagnosis = dataclasses.replace(
        diagnosis,
        findings=merged(map(_without_false_place, findings)),
        unchecked=tuple(unchecked),
        notes=tuple(notes),
    )
    if on_file:
        diagnosis = _with_loading(diagnosis, on_file, version, programs)
    return _with_defects(diagnosis, version, site, as_shown)


def _silent(site: SiteConf, version: Version, cluster: Live) -> Iterator[Finding]:
    # A login node may lack the cgroup.conf that the others have.
    is_constrained = cluster.config.get("constraindevices") == "yes"
    is_constrained &= not site.has_file("cgroup.conf") and "cgroup" in site.slurm.value(
        "TaskPlugin"
    )
    for finding in (*access.check(site, version, is_running=True), *defaults.check(site, version)):
        if not (is_constrained and finding.id == access.UNCONFINED.id):
            yield finding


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


def _no_gpus(site: SiteConf) -> str:
    if site.slurm.takes_dynamic_nodes:
        return "the GPU nodes are dynamic and in no file: run `atf doctor` on the running cluster"
    return _NO_GPUS


def _are_of(programs: Programs, version: Version) -> bool:
    return programs.version[:2] == version[:2]


def _plugins(programs: Programs | None, version: Version) -> Path | None:
    return programs.plugin_dir if programs and _are_of(programs, version) else None


def _with_loading(
    diagnosis: Diagnosis, site: SiteConf, version: Version, programs: Programs | None
) -> Diagnosis:
    if not (programs and _are_of(programs, version)):
        unread = (
            f"the daemons of Slurm {series(version)} are not at hand, so a key or value that stops "
            "them may have gone unnoticed in slurm.conf, cgroup.conf and topology.conf; "
            "--slurm-prefix names their folder"
        )
        return dataclasses.replace(diagnosis, unread=(unread,))
    errors = [it for it in diagnosis.findings if it.surely_stops_node]
    loading = load(site, programs, broken={name for it in errors for name in it.nodes})
    # Where a rule names the same line, it knows the cause and the cure.
    explained = {place for it in errors for place in (it.place, *it.more_places)}
    new = [it for it in loading.findings if not it.place or it.place not in explained]
    return dataclasses.replace(
        diagnosis,
        findings=merged([*new, *diagnosis.findings]),
        unread=tuple(loading.unread),
        notes=(*diagnosis.notes, *loading.notes),
    )


def _with_defects(diagnosis: Diagnosis, version: Version, *views: SiteConf) -> Diagnosis:
    """Only those that are harmful here are findings, and come last."""
    found = [list(exposure.check(site, version)) for site in views]
    harmful = {it.id for it in found[0] if exposure.is_harmful(it, views[0])}
    exposed = merged(it for each in found for it in each)
    return dataclasses.replace(
        diagnosis,
        findings=(*diagnosis.findings, *(it for it in exposed if it.id in harmful)),
        defects=tuple(it for it in exposed if it.id not in harmful),
    )


def _assumptions(site: SiteConf, version: Version, *, is_running: bool) -> Iterator[str]:
    if unknown := caveat(version):
        yield unknown
    remote = [
        it for it in site.groups if it.names != machine.local_nodes(it, is_running=is_running)
    ]
    if any(line.devices for group in remote for line in group.lines):
        yield "whether each File= exists can only be seen by running this on its node"
    bare = (it for it in site.groups if it.lines_of("gpu") and not it.promised("gpu"))
    names = [name for it in bare if not it.lines_of("gpu")[0].nodes for name in it.names]
    if names and site.gpu_groups:
        yield f"{hostlist.compress(names)} have no GPUs, and are taken not to read this gres.conf"
    if any(group.autodetect and group.promised("gpu") for group in site.groups):
        yield "what AutoDetect finds is in no file, so counts and types were not compared there"
