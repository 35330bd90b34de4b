"""Fetches a sandbox's programs into a cache folder, without root and without installing them."""

from __future__ import annotations

import fcntl
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from atf.errors import CouldNotCheck

_DEADLINE = 900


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


def cache_folder(bundle: Bundle = SLURM) -> Path:
    """Where this machine's programs go. Machines of several systems may share one home."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    system = [release.get("ID", "linux"), release.get("VERSION_ID"), platform.machine()]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "slurm-atf" / ("-".join(filter(None, system)) + bundle.suffix)


def library_folders(root: Path) -> list[Path]:
    """Those of unpacked Debian packages."""
    patterns = ("usr/lib/*-linux-*/slurm*", "usr/lib/*-linux-*", "lib/*-linux-*", "usr/lib")
    return [folder for pattern in patterns for folder in root.glob(pattern)]


def fetch(bundle: Bundle = SLURM) -> Path:
    """Fills the cache folder, whole or not at all, and returns it."""
    if (target := cache_folder(bundle)).is_dir():
        return target
    if not shutil.which("apt-get"):
        raise CouldNotCheck(
            f"programs are missing, and there is no apt-get to fetch them. Install {bundle.name} "
            "(no service need run), or use docker/run. conda-forge's Slurm will not do: it "
            "is built without MUNGE, and a sandbox never runs without authentication."
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = (target.parent / "lock").open("w")
    except OSError as error:
        raise CouldNotCheck(
            f"cannot keep {bundle.name} in {target.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.is_dir():
            _say(f"fetching {bundle.name} into {target}")
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                _from_debian(bundle.packages, Path(scratch), target)
    return target


def _from_debian(wanted: tuple[str, ...], scratch: Path, target: Path) -> None:
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    # Read after the machine's own settings: keeps its mirrors, drops hooks that need root.
    (scratch / "apt.conf").write_text(
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    apt = ["apt-get", "-q", "-c", str(scratch / "apt.conf")]
    for setting in (
        f"Dir::State::Lists={scratch / 'lists'}",
        f"Dir::Cache={scratch}",
        f"Dir::Cache::Archives={scratch / 'archives'}",
        "Debug::NoLocking=true",
        "APT::Sandbox::User=root",
        "Acquire::Retries=3",
    ):
        apt += ["-o", setting]
    # A third party's source that fails is no obstacle, as long as Slurm's packages are listed.
    _run([*apt, "update"], scratch, check=False)
    _run([*apt, "install", "-y", "--download-only", "--no-install-recommends", *wanted], scratch)
    # What is already installed was left out above, but the folder must be complete.
    _run([*apt, "download", *wanted], scratch / "archives")
    packages = sorted((scratch / "archives").glob("*.deb"))
    _say(f"unpacking {len(packages)} packages")
    for package in packages:
        _run(["dpkg-deb", "--extract", str(package), str(scratch / "root")], scratch)
    _drop_newer_c_library(scratch / "root")
    if "patchelf" in wanted:
        _point_daemons_at_their_libraries(scratch / "root")
    (scratch / "root").rename(target)


def _drop_newer_c_library(root: Path) -> None:
    """A C library works only with its own loader, which is the machine's."""
    for pattern in ("libc.so.*", "libm.so.*", "libresolv.so.*", "libpthread.so.*", "libdl.so.*"):
        for library in root.rglob(pattern):
            library.unlink()


def _point_daemons_at_their_libraries(root: Path) -> None:
    """To run a Prolog, a daemon starts a copy of itself without LD_LIBRARY_PATH."""
    folders = (f"$ORIGIN/../../{folder.relative_to(root)}" for folder in library_folders(root))
    patch = [str(root / "usr/bin/patchelf"), "--force-rpath", "--set-rpath", ":".join(folders)]
    for daemon in root.glob("usr/sbin/slurm*"):
        if not daemon.is_symlink() and daemon.read_bytes().startswith(b"\x7fELF"):
            _run([*patch, str(daemon)], root)


def _run(argv: list[str], cwd: Path, check: bool = True) -> None:
    name = Path(argv[0]).name
    try:
        result = subprocess.run(
            argv, cwd=cwd, stdin=subprocess.DEVNULL, stdout=2, timeout=_DEADLINE
        )
    except subprocess.TimeoutExpired:
        raise CouldNotCheck(
            f"could not fetch the packages: {name} hung for {_DEADLINE} s"
        ) from None
    if check and result.returncode:
        raise CouldNotCheck(f"could not fetch the packages: {name} failed, as it says above")


def _say(text: str) -> None:
    print(f"atf: {text}", file=sys.stderr, flush=True)
