"""Packages from a mirror of Debian, each checked against the archive's signature, and kept."""

from __future__ import annotations

import hashlib
import lzma
import os
import platform
import re
import urllib.error
import urllib.request
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import pysequoia

from atf.errors import CouldNotCheck

MIRROR_VARIABLE = "ATF_DEBIAN_MIRROR"
KEYS = Path(__file__).with_name("debian-keys.asc")
_APT_SOURCES = Path("/etc/apt")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64el"}
_LARGEST_RELEASE_FILE = 4 << 20
_TIMEOUT = 60

Package = dict[str, str]


class _Gone(CouldNotCheck):
    """The mirror no longer has a file that the index lists."""


class Archive:
    """One release. The mirror is asked only for what `cache` lacks. What it has is checked too."""

    def __init__(self, release: str, cache: Path) -> None:
        self._release = release
        self._architecture = _ARCHITECTURES.get(platform.machine(), platform.machine())
        self._folder = cache / f"{release}-{self._architecture}"

    def download(self, names: Iterable[str]) -> dict[Path, Package]:
        """These packages, and the libraries that they need."""
        try:
            return self._download(list(names))
        except _Gone:  # Debian has replaced a package since the index was kept
            (self._folder / "InRelease").unlink()
            return self._download(list(names))

    def _download(self, names: list[str]) -> dict[Path, Package]:
        packages = with_libraries(names, self._index())
        with ThreadPoolExecutor(4) as pool:
            files = pool.map(lambda p: self._file(p["Filename"], p["SHA256"], p["Size"]), packages)
            return dict(zip(files, packages, strict=True))

    def _index(self) -> dict[str, str]:
        """Each package's paragraph, by its name."""
        kept, folder = self._folder / "InRelease", f"dists/{self._release}"
        is_kept = kept.exists()
        signed = (
            kept.read_bytes() if is_kept else _get(f"{folder}/InRelease", _LARGEST_RELEASE_FILE)
        )
        try:
            keys = pysequoia.Cert.split_file(str(KEYS))
            release = (pysequoia.verify(signed, lambda _: keys).bytes or b"").decode()
        except RuntimeError:
            where = kept if is_kept else f"the mirror's {folder}/InRelease"
            raise CouldNotCheck(f"{where} does not bear Debian's signature") from None
        name = f"main/binary-{self._architecture}/Packages.xz"
        listed = re.search(rf"^ (\w{{64}}) +(\d+) {name}$", release, re.MULTILINE)
        if not listed or f"\nCodename: {self._release}\n" not in release:
            raise CouldNotCheck(f"{folder}/InRelease has no {name} of {self._release}")
        if not is_kept:
            _keep(kept, signed)
        index = lzma.decompress(self._file(f"{folder}/{name}", *listed.groups()).read_bytes())
        paragraphs = index.decode().split("\n\n")
        return {text.partition("\n")[0].removeprefix("Package: "): text for text in paragraphs}

    def _file(self, path: str, digest: str, size: str) -> Path:
        kept = self._folder / Path(path).name
        if not (kept.exists() and hashlib.sha256(kept.read_bytes()).hexdigest() == digest):
            if hashlib.sha256(content := _get(path, int(size))).hexdigest() != digest:
                raise _Gone(f"the mirror's {path} is not the file that Debian has signed for")
            _keep(kept, content)
        return kept


def with_libraries(names: list[str], index: dict[str, str]) -> list[Package]:
    """What else a package depends on is for installing it, or for running it as a service."""
    if missing := [name for name in names if name not in index]:
        raise CouldNotCheck(f"this release of Debian has no package {missing[0]}")
    found: dict[str, Package] = {}
    wanted = list(names)
    while wanted:
        if (name := wanted.pop()) in found or name not in index:
            continue
        package = dict(re.findall(r"^([\w-]+): (.*)$", index[name], re.MULTILINE))
        if name in names or name.startswith("lib") or package.get("Section") == "libs":
            found[name] = package
            needs = f"{package.get('Depends', '')},{package.get('Pre-Depends', '')}"
            wanted += re.findall(r"(?:^|,)\s*([\w.+-]+)", needs)
    return list(found.values())


def mirror() -> str:
    """The one that is named, or else that of this machine's apt, if it is Debian's."""
    if named := os.environ.get(MIRROR_VARIABLE):
        return named.rstrip("/")
    for file in sorted(_APT_SOURCES.glob("sources.list*")) + sorted(_APT_SOURCES.glob("*.d/*")):
        text = file.read_text(errors="replace") if file.suffix in (".list", ".sources") else ""
        if found := re.search(r"^(?:deb|URIs:)\s[^#\n]*?(https?://\S+/debian)/?(\s|$)", text, re.M):
            return found[1]
    raise CouldNotCheck(
        f"Slurm is not here, and no mirror of Debian is known to fetch it from. Set "
        f"{MIRROR_VARIABLE} to the address of any, which usually ends in /debian. It need not be "
        "trusted: all is checked against Debian's signature."
    )


def _get(path: str, size: int) -> bytes:
    address = f"{mirror()}/{path}"
    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT) as answer:
            return bytes(answer.read(size))
    except (OSError, ValueError, HTTPException) as error:
        is_gone = isinstance(error, urllib.error.HTTPError) and error.code == 404
        kind = _Gone if is_gone and path.startswith("pool/") else CouldNotCheck
        raise kind(
            f"cannot fetch {re.sub('//[^/]*@', '//', address)}: {error}. Set {MIRROR_VARIABLE} "
            "to another mirror, or copy the cache from a machine that reaches one."
        ) from None


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name(f"{path.name}.part").write_bytes(content)
    path.with_name(f"{path.name}.part").replace(path)
