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
        is_in_doubt = bool(group.promised("gpu")) and site.may_have_own_gres(group)
        of_lines = {line.place for line in group.lines}
        found = [(it, it.place in of_lines) for it in counts.check_declaration(site, group)]
        found += ((it, True) for it in _against_gres_conf(site, group, version))
        for finding, is_about_gres in found:
            if is_in_doubt and is_about_gres:
                fix = f"{finding.fix} {_OWN_FILE}"
                finding = dataclasses.replace(finding, severity="warning", fix=fix)
            yield dataclasses.replace(finding, nodes=group.names)
        yield from machine.check(site, group, version, plugins, is_running=is_running)


def malformed(error: Malformed) -> Finding:
    cause = f"Slurm cannot read this: {error.problem}."
    return SYNTAX.stopper(error.place, cause, "Correct the line: no daemon that reads it starts.")


def _against_gres_conf(site: SiteConf, group: NodeGroup, version: Version) -> Iterator[Finding]:
    for name in counts.names_to_check(site, group):
        faults = list(lines.check(group, name, version))
        yield from faults
        # Counting lines that slurmd refuses would only report the same fault again.
        if not any(fault.stops_node for fault in faults):
            yield from counts.check(site, group, name)
        yield from cores.check(site, group, name, version)
