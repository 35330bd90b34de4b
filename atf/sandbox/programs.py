"""Finds the programs that a sandbox runs: installed, or unpacked into a folder."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import cache
from atf.slurm.version import Version

PREFIX_VARIABLE = "ATF_SLURM_PREFIX"
Prefix = str | os.PathLike[str]
_REQUIRED = (
    "munged", "slurmctld", "slurmd", "slurmstepd",
    "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun",
)  # fmt: skip
_DAEMON_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/sbin")


@dataclass(frozen=True)
class Programs:
    """Programs of one installation, by their usual names."""

    paths: Mapping[str, Path]
    prefix: Path | None = None
    """The folder that they were unpacked into, unless they are installed."""

    @functools.cached_property
    def version(self) -> Version:
        argv = [str(self.paths["slurmd"]), "-V"]
        environment = self.environment(os.environ)
        result = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=60)
        if result.returncode:
            raise CouldNotCheck(f"{argv[0]} does not run: {result.stderr.strip()}")
        return Version.parse(result.stdout)

    @functools.cached_property
    def plugin_dir(self) -> Path | None:
        """Where unpacked programs find their plugins. Installed ones know."""
        if self.prefix is None:
            return None
        patterns = ("usr/lib/*/slurm*", "usr/lib*/slurm*", "lib*/slurm")
        found = (path for at in patterns for path in self.prefix.glob(f"{at}/auth_munge.so"))
        return next((path.parent for path in found), None)

    @property
    def is_self_contained(self) -> bool:
        return self.prefix is not None and (self.prefix / cache.SELF_CONTAINED).exists()

    def by_usual_names(self, folder: Path) -> Programs:
        """The same, through links in `folder` for those that have another name.

        Debian 12 ships slurmctld-wlm and so on. Started by that name, it ignores all GRES.
        """
        renamed = [name for name, path in self.paths.items() if path.name != name]
        links = {name: folder / f"sbin-{self.version}" / name for name in renamed}
        for name, link in links.items():
            link.parent.mkdir(exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(self.paths[name])
        return replace(self, paths={**self.paths, **links}) if links else self

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """`base`, with what it takes to find and load these programs."""
        environment = dict(base)
        if self.prefix is None:
            return environment
        ours = (name for name in ("srun", "slurmd") if name in self.paths)
        _prepend(environment, "PATH", [self.paths[name].parent for name in ours])
        if not self.is_self_contained:
            _prepend(environment, "LD_LIBRARY_PATH", cache.library_folders(self.prefix))
        return environment


_chosen: list[Programs] = []


def choose(release: str) -> None:
    """Makes `of_release` the programs of all sandboxes of this process."""
    _chosen[:] = [of_release(release)]
    provide.cache_clear()


def of_release(release: str) -> Programs:
    """Those of a series such as 24.11, fetched unless they are at hand, or those in a folder."""
    if not (number := re.fullmatch(r"(\d+\.\d+)(\.\d+)?", release)):
        if not (release and Path(release).is_dir()):
            raise BadInput(f"{release!r} is neither a release such as 24.11, nor a folder")
        return at(release)
    if (found := find()) and f"{found.version}.".startswith(f"{release}."):
        return found
    found = _fetched(number[1])
    if not f"{found.version}.".startswith(f"{release}."):
        raise CouldNotCheck(f"of that series, only Slurm {found.version} can be fetched")
    return found


def find() -> Programs | None:
    """The programs that are at hand without fetching any."""
    if _chosen:
        return _chosen[0]
    if named := os.environ.get(PREFIX_VARIABLE):
        return _complete(Path(named).absolute(), f"{PREFIX_VARIABLE}={named}")
    search = usual_folders()
    if srun := shutil.which("srun"):  # a build from source keeps its daemons beside its commands
        search.insert(0, str(Path(srun).parent.parent / "sbin"))
        paths = locate(search)
        if len(paths) == len(_REQUIRED):
            return Programs(paths)
    cached = cache.cache_folder()
    return _complete(cached, f"{cached} (delete it to fetch again)") if cached.is_dir() else None


@functools.cache
def provide() -> Programs:
    """The programs, fetched into the cache folder first if they are missing."""
    return find() or _fetched(None)


def at(prefix: Prefix) -> Programs:
    """Those of a build's `--prefix`, or of a folder of unpacked packages."""
    return _complete(Path(prefix).absolute(), os.fspath(prefix))


def usual_folders() -> list[str]:
    return [*os.get_exec_path(), *_DAEMON_FOLDERS]


def _fetched(series: str | None) -> Programs:
    from atf.sandbox.fetch import fetch

    return _complete(fetch(series=series), "what was fetched")


def _complete(prefix: Path, label: str) -> Programs:
    paths = locate([str(prefix / folder) for folder in ("usr/sbin", "usr/bin", "sbin", "bin")])
    if missing := [name for name in _REQUIRED if name not in {*paths, "munged"}]:
        raise CouldNotCheck(f"{label} lacks {', '.join(missing)}")
    if "munged" not in paths:  # MUNGE is a project of its own, and no part of a build of Slurm
        if not (munged := shutil.which("munged", path=os.pathsep.join(usual_folders()))):
            raise CouldNotCheck(f"munged is neither in {label} nor on PATH: install MUNGE")
        paths["munged"] = Path(munged).absolute()
    programs = Programs(paths, prefix)
    if programs.plugin_dir is None:
        raise CouldNotCheck(f"{label} lacks Slurm's MUNGE plugin, and a sandbox never runs without")
    return programs


def locate(folders: list[str], names: Iterable[str] = _REQUIRED) -> dict[str, Path]:
    search = os.pathsep.join(folders)
    found = {
        name: shutil.which(name, path=search) or shutil.which(f"{name}-wlm", path=search)
        for name in names
    }
    return {name: Path(path).absolute() for name, path in found.items() if path}


def _prepend(environment: dict[str, str], name: str, folders: list[Path]) -> None:
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
