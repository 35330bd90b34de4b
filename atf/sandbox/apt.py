"""Fetches this system's own packages from its own mirrors, where it has apt."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from atf.errors import CouldNotCheck
from atf.sandbox.cache import library_folders, say

_DEADLINE = 900


def unpack(wanted: Sequence[str], root: Path) -> None:
    scratch = root.parent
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
    listing = subprocess.run(["apt-cache", *apt[1:], "pkgnames"], capture_output=True, text=True)
    wanted = as_named_here(wanted, listing.stdout.split())
    _run([*apt, "install", "-y", "--download-only", "--no-install-recommends", *wanted], scratch)
    # What is already installed was left out above, but the folder must be complete.
    _run([*apt, "download", *wanted], scratch / "archives")
    packages = sorted((scratch / "archives").glob("*.deb"))
    say(f"unpacking {len(packages)} packages")
    for package in packages:
        _run(["dpkg-deb", "--extract", str(package), str(root)], scratch)
    _drop_newer_c_library(root)
    if "patchelf" in wanted:
        _point_daemons_at_their_libraries(root)


def as_named_here(wanted: Sequence[str], known: Collection[str]) -> list[str]:
    """Ubuntu 22.04 has mariadb-server-core-10.6, and its MySQL plugin is among the basic ones."""
    names = []
    for name in wanted:
        numbered = (each for each in known if re.fullmatch(rf"{name}-[0-9.]+", each))
        if name in known or not name.endswith("-plugin"):
            names.append(name if name in known else next(numbered, name))
    return names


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
