"""Makes a release's Debian packages run on any Linux, with their own loader and C library."""

from __future__ import annotations

import re
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

import arpy

from atf.errors import CouldNotCheck
from atf.sandbox import cache
from atf.sandbox.debian import Archive

_NEEDLESS = re.compile(r"\./(usr/share/(doc|man|locale|lintian)|etc|var)/|.*/gconv/")


def unpack(series: str, names: Sequence[str], root: Path, target: Path) -> None:
    """Fills `root` with programs that will run once it has been renamed to `target`."""
    release = cache.DEBIAN_RELEASES[series]
    packages = Archive(release, target.with_name("packages")).download([*names, "patchelf"])
    version = next(each["Version"] for each in packages.values() if each["Package"] == "slurmd")
    if not version.startswith(f"{series}."):
        raise CouldNotCheck(f"Debian {release} has moved on from Slurm {series} to {version}")
    cache.say(f"unpacking {len(packages)} packages")
    for package in packages:
        _extract(package, root)
    _point_at_own_libraries(root, target)
    (root / cache.SELF_CONTAINED).touch()


def _extract(package: Path, root: Path) -> None:
    with arpy.Archive(str(package)) as outer:
        data = next(member for member in outer if member.header.name.startswith(b"data.tar"))
        with tarfile.open(fileobj=data, mode="r|*") as inner:
            inner.extraction_filter = lambda member, _: member  # Debian has signed for it
            # A link that leads out of the folder would mix in the machine's own files.
            own = (each for each in inner if not each.linkname.startswith("/"))
            inner.extractall(root, (each for each in own if not _NEEDLESS.match(each.name)))


def _point_at_own_libraries(root: Path, target: Path) -> None:
    """LD_LIBRARY_PATH will not do: it would give this C library to the programs of jobs too."""
    folders = cache.library_folders(root)
    loader = next(file for folder in folders for file in folder.glob("ld*.so.[0-9]"))
    patchelf = (root / "usr/bin/patchelf").rename(root / "patchelf")
    search = ":".join(map(str, folders))
    rpath = ":".join(str(target / folder.relative_to(root)) for folder in folders)

    def patch(*arguments: str | Path) -> None:
        argv = [loader, "--library-path", search, patchelf, *arguments]
        result = subprocess.run(argv, capture_output=True, text=True, timeout=120)
        if result.returncode:
            raise CouldNotCheck(f"patchelf failed: {result.stderr.strip()}")

    # A plugin with a search path of its own would be deaf to that of its program.
    patch("--remove-rpath", *_binaries(root, "usr/lib/*/slurm*/*.so*"))
    programs = _binaries(root, "usr/*bin/*")
    patch("--set-interpreter", target / loader.relative_to(root), *programs)
    patch("--force-rpath", "--set-rpath", rpath, *programs)


def _binaries(root: Path, pattern: str) -> list[Path]:
    files = (file for file in root.glob(pattern) if file.is_file() and not file.is_symlink())
    return [file for file in files if file.read_bytes().startswith(b"\x7fELF")]
