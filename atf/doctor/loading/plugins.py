"""The plugins that a site names. The copy loads few of them, so their files are looked for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from atf.conf.siteconf import SiteConf
from atf.doctor.finding import Finding, FindingKind
from atf.errors import CouldNotCheck
from atf.sandbox.programs import Programs
from atf.slurm.releases import has_plugin

NO_PLUGIN = FindingKind(
    "no-such-plugin", "a plugin that this Slurm does not have: daemons do not start"
)

# Any build has all of Slurm's plugins of these kinds. Of the others, it depends on its libraries.
_ALWAYS_BUILT = (
    "accounting_storage", "jobacct_gather", "preempt", "priority", "proctrack", "sched", "select",
    "task", "topology",
)  # fmt: skip
_WITHOUT_A_FILE = ("none", "default")


def check(site: SiteConf, programs: Programs) -> Iterator[Finding]:
    files = {path.stem for path in folder_of(programs).glob("*.so")}
    files |= {"cred_slurm"} if "auth_slurm" in files else set()  # one file holds both
    for key, setting in (*site.slurm.settings.items(), *site.cgroup.settings.items()):
        for plugin in setting.members if re.search(r"(type|plugin)s?$", key) else ():
            kind, _, name = plugin.rpartition("/")
            kind = kind or "task" * (key == "taskplugin")
            # A kind that has no file at all is one that this release has done away with.
            is_used = kind and any(file.startswith(f"{kind}_") for file in files)
            if is_used and name.lower() not in _WITHOUT_A_FILE and f"{kind}_{name}" not in files:
                is_sure = kind in _ALWAYS_BUILT and not site.slurm.value("PluginDir")
                yield NO_PLUGIN.stopper(
                    setting.place,
                    f"The Slurm {programs.version} here has no plugin {plugin}. Where that is so, "
                    "the daemons that need it stop.",
                    f"Choose one that the manual names for {setting.key}, or install it.",
                    sure=is_sure or not has_plugin(programs.version, plugin),
                )


def folder_of(programs: Programs) -> Path:
    if (
        folder := programs.plugin_dir
        or dataclasses.replace(programs, prefix=root_of(programs)).plugin_dir
    ):
        return folder
    raise CouldNotCheck(f"there are no plugins of Slurm's under {root_of(programs)}")


def root_of(programs: Programs) -> Path:
    """Their prefix. Installed programs have one too: the folder above `sbin` or `usr/sbin`."""
    above = programs.paths["slurmd"].resolve().parent.parent
    return programs.prefix or (above.parent if above.name == "usr" else above)
