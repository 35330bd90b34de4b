"""Every finding that follows from slurm.conf and gres.conf."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from atf.conf.conffile import Malformed
from atf.conf.siteconf import NodeGroup, SiteConf
from atf.doctor import cores, counts, lines, machine, settings
from atf.doctor.finding import SYNTAX, Finding
from atf.errors import BadInput
from atf.slurm.version import Version

_OWN_FILE = "If the node has a gres.conf of its own, put that here as gres/NODE.conf."


def check(
    site: SiteConf, version: Version, plugins: Path | None = None, *, is_running: bool = False
) -> Iterator[Finding]:
    yield from settings.check(site, version)
    try:
        site.lines_of("cgroup.conf")
    except Malformed as error:
        yield malformed(error)
    except BadInput:
        pass  # the verdict lists it as unread
    for group in site.groups:
        for finding in _group(site, group, version):
            if (
                group.promised("gpu")
                and site.may_have_own_gres(group)
                and _is_about_gres(finding, group)
            ):
                fix = f"{finding.fix} {_OWN_FILE}"
                finding = dataclasses.replace(finding, severity="warning", fix=fix)
            yield dataclasses.replace(finding, nodes=group.names)
        yield from machine.check(site, group, version, plugins, is_running=is_running)


def malformed(error: Malformed) -> Finding:
    cause = f"Slurm cannot read this: {error.problem}."
    return SYNTAX.stopper(error.place, cause, "Correct the line: no daemon that reads it starts.")


def _is_about_gres(finding: Finding, group: NodeGroup) -> bool:
    return any(line.place == finding.place for line in group.lines)


def _group(site: SiteConf, group: NodeGroup, version: Version) -> Iterator[Finding]:
    yield from counts.check_declaration(site, group)
    for name in dict.fromkeys(site.slurm.members("GresTypes")):
        faults = list(lines.check(group, name, version))
        yield from faults
        # Counting lines that slurmd refuses would only report the same fault again.
        if not any(fault.stops_node for fault in faults):
            yield from counts.check(site, group, name)
        yield from cores.check(site, group, name, version)
