"""Where the programs that were fetched for sandboxes are kept."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

DEBIAN_RELEASES = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}
"""The series that can be fetched on any Linux, each with the release of Debian that has it."""
DEFAULT_SERIES = "24.11"
SELF_CONTAINED = "self-contained"
"""A file in a folder whose programs bring their own C library, and find it by themselves."""


class Bundle(NamedTuple):
    """Packages that are fetched together, into a folder of their own."""

    name: str
    suffix: str
    packages: tuple[str, ...]


SLURM = Bundle(
    "Slurm and MUNGE",
    "",
    ("slurmd", "slurmctld", "slurm-client", "slurm-wlm-basic-plugins", "munge", "patchelf"),
)
ACCOUNTING = Bundle(
    "MariaDB and slurmdbd",
    "-accounting",
    # slurmd tells the version, which slurmdbd will not without its configuration.
    (
        "mariadb-server-core",
        "slurmdbd",
        "slurmd",
        "slurm-wlm-basic-plugins",
        "slurm-wlm-mysql-plugin",
    ),
)


def cache_folder(bundle: Bundle = SLURM, series: str | None = None) -> Path:
    """Without a series, that of this system's own packages. Several systems may share one home."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    if series := or_default(series):
        # Its programs name their loader by its full path, so a copy of the cache needs its own.
        place = hashlib.sha256(os.fsencode(cache)).hexdigest()[:8]
        words = ["slurm", series, platform.machine(), place]
    else:
        try:
            release = platform.freedesktop_os_release()
        except OSError:
            release = {}
        words = [release.get("ID", "linux"), release.get("VERSION_ID", ""), platform.machine()]
    return cache / "slurm-atf" / ("-".join(filter(None, words)) + bundle.suffix)


def library_folders(root: Path) -> list[Path]:
    """Those of unpacked Debian packages."""
    patterns = ("usr/lib/*-linux-*/slurm*", "usr/lib/*-linux-*", "lib/*-linux-*", "usr/lib")
    return [folder for pattern in patterns for folder in root.glob(pattern)]


def say(text: str) -> None:
    print(f"atf: {text}", file=sys.stderr, flush=True)


def or_default(series: str | None) -> str | None:
    """None stands for this system's own packages, which only apt can fetch."""
    return series or (None if shutil.which("apt-get") else DEFAULT_SERIES)
