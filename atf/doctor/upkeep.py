"""Settings under which GPUs are handed out rightly, but are not counted or do not come back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from atf.conf.siteconf import SiteConf
from atf.doctor.finding import Finding, FindingKind

UNACCOUNTED = FindingKind(
    "gpus-unaccounted", "accounting that does not track GPUs: no limit, bill or report counts them"
)
ORPHANS = FindingKind(
    "orphans-keep-gpus", "a `ProctrackType` from which a process can escape, and keep its card"
)

_ESCAPES = {
    "proctrack/pgid": "starts a process group of its own, as torchrun's workers do",
    "proctrack/linuxproc": "outlives its parent, as a daemon or a crashed launcher's worker does",
}


def check(site: SiteConf) -> Iterator[Finding]:
    conf, nodes = site.slurm, tuple(name for group in site.gpu_groups for name in group.names)
    tracked = conf.value("AccountingStorageTRES").lower().split(",")
    if nodes and conf.has_database and "gres/gpu" not in tracked:
        key = "AccountingStorageTRES" if any(tracked) else "AccountingStorageType"
        finding = UNACCOUNTED.warning(
            conf.place_of(key),
            "AccountingStorageTRES lacks gres/gpu, so sacct and sreport show no GPUs, and no "
            "limit or fair share can count them.",
            "Add gres/gpu to AccountingStorageTRES, and gres/gpu:TYPE for limits by type.",
        )
        yield dataclasses.replace(finding, nodes=nodes)
    plugin = conf.value("ProctrackType").lower()
    if nodes and plugin in _ESCAPES:
        finding = ORPHANS.warning(
            conf.place_of("ProctrackType"),
            f"With {plugin}, Slurm loses a process that {_ESCAPES[plugin]}. It goes on after its "
            "job and keeps the card's memory, and the next job on that card runs out of it.",
            "Set ProctrackType=proctrack/cgroup, and restart the daemons while no job runs.",
        )
        yield dataclasses.replace(finding, nodes=nodes)
