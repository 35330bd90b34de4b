"""Finding the programs of a sandbox. The README's test command covers fetching them."""

import lzma
import shutil
from hashlib import sha256

import pysequoia
import pytest

from atf import CouldNotCheck
from atf.sandbox import apt, debian, fetch, programs

COMMANDS = "munged slurmctld slurmd slurmstepd salloc sbatch scancel scontrol sinfo squeue srun"


@pytest.mark.parametrize(
    ("present", "words"),
    [(COMMANDS.replace(" squeue", ""), "lacks squeue"), (COMMANDS, "lacks Slurm's MUNGE plugin")],
)
def test_incomplete_prefix_is_named(tmp_path, monkeypatch, present, words):
    (tmp_path / "bin").mkdir()
    for name in present.split():
        (tmp_path / "bin" / name).symlink_to("/bin/true")
    monkeypatch.setenv("ATF_SLURM_PREFIX", str(tmp_path))

    with pytest.raises(CouldNotCheck, match=words):
        programs.find()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """One package and its library, signed with a key that passes for Debian's."""
    folder, index = tmp_path / "mirror", ""
    (folder / "pool").mkdir(parents=True)
    for name, depends in (
        ("tool", "libone (>= 1) | libtwo, adduser"),
        ("libone", ""),
        ("adduser", ""),
    ):
        (folder / f"pool/{name}.deb").write_text(name)
        index += f"Package: {name}\nDepends: {depends}\nFilename: pool/{name}.deb\n"
        index += f"Size: {len(name)}\nSHA256: {sha256(name.encode()).hexdigest()}\n\n"
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    name, packed = "main/binary-amd64/Packages.xz", lzma.compress(index.encode())
    (file := folder / "dists/trixie" / name).parent.mkdir(parents=True)
    file.write_bytes(packed)
    key = pysequoia.Tsk.generate("archive@example.org")
    release = (
        f"Suite: x\nCodename: trixie\nSHA256:\n {sha256(packed).hexdigest()} {len(packed)} {name}\n"
    )
    signed = pysequoia.sign(key.signer(), release.encode(), mode=pysequoia.SignatureMode.CLEAR)
    (folder / "dists/trixie/InRelease").write_bytes(signed)
    (tmp_path / "keys.asc").write_text(str(key.extract_certificate()))
    monkeypatch.setattr(debian, "KEYS", tmp_path / "keys.asc")
    monkeypatch.setenv("ATF_DEBIAN_MIRROR", folder.as_uri())
    return folder


def download(cache):
    return sorted(file.read_text() for file in debian.Archive("trixie", cache).download(["tool"]))


def test_package_comes_with_its_libraries_and_a_copy_of_the_cache_needs_no_mirror(mirror, tmp_path):
    assert download(tmp_path / "cache") == ["libone", "tool"]

    shutil.rmtree(mirror)
    assert download(shutil.copytree(tmp_path / "cache", tmp_path / "copy")) == ["libone", "tool"]

    (tmp_path / "copy/trixie-amd64/tool.deb").write_text("evil")
    with pytest.raises(CouldNotCheck, match=r"cannot fetch .*tool\.deb.*ATF_DEBIAN_MIRROR"):
        download(tmp_path / "copy")


@pytest.mark.parametrize(
    ("file", "old", "words"),
    [
        ("pool/libone.deb", b"l", "libone.deb is not the file that Debian has signed for"),
        ("dists/trixie/main/binary-amd64/Packages.xz", b"Z", "Packages.xz is not the file"),
        ("dists/trixie/InRelease", b"Suite", "does not bear Debian's signature"),
    ],
)
def test_file_that_was_changed_on_the_mirror_is_refused(mirror, tmp_path, file, old, words):
    (mirror / file).write_bytes((mirror / file).read_bytes().replace(old, b"x" * len(old), 1))

    with pytest.raises(CouldNotCheck, match=words):
        download(tmp_path / "cache")


def test_machine_without_apt_or_a_mirror_is_told_what_to_set(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ATF_DEBIAN_MIRROR", raising=False)
    monkeypatch.setattr(debian, "_APT_SOURCES", tmp_path)

    with pytest.raises(CouldNotCheck, match="Set ATF_DEBIAN_MIRROR"):
        fetch.fetch()
    with pytest.raises(CouldNotCheck, match=r"only 22\.05, 24\.11, 26\.05 can be fetched"):
        programs.of_release("19.05")


def test_packages_are_asked_for_by_this_systems_names():
    wanted = ["mariadb-server-core", "slurm-wlm-mysql-plugin", "slurmdbd"]

    assert apt.as_named_here(wanted, [*wanted, "mariadb-server-core-10.5"]) == wanted
    assert apt.as_named_here(wanted, ["mariadb-server-core-10.6"]) == [
        "mariadb-server-core-10.6",
        "slurmdbd",
    ]
