"""Each release's programs from atf's Docker images, where this machine lacks them."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from atf.errors import BadInput, CouldNotCheck

_BUILD = Path(__file__).parents[2] / "docker/build"
# Slurm, MUNGE and what they load. The C library must stay that of the system that runs them.
_PACK = r"""
set -e
programs=$(ls /usr/sbin/slurm* /usr/sbin/munged /usr/bin/s[a-z]* | grep -E "/(slurm|munged|$1)")
plugins=$(ls -d /usr/lib/*/slurm-wlm)
libraries=$(ldd $programs "$plugins"/auth_munge.so "$plugins"/libslurmfull.so 2>/dev/null |
    awk '$3 ~ /^\// { print $3 }' | grep -Ev '/lib(c|m|resolv|pthread|dl)\.so|slurm-wlm' |
    sed 's,^/lib/,/usr/lib/,' | sort -u)
tar --create --dereference --hard-dereference $programs $plugins $libraries 2>/dev/null
"""
_COMMANDS = "sacct|salloc|sbatch|scancel|scontrol|sinfo|squeue|srun"
_RUN = (
    "docker", "run", "--rm", "--init", "--network=none", "--security-opt=no-new-privileges",
    "--user=tester", "--ulimit=nofile=8192", "--tmpfs=/tmp:exec,mode=1777",
    "--tmpfs=/root:mode=755",  # or nothing mounted below it could be read
)  # fmt: skip


def provide(series: str) -> str:
    """The id of a release's image, built first if need be. Raises CouldNotCheck without one."""
    lack = f"Slurm {series} is not installed here, and"
    if not (_BUILD.is_file() and shutil.which("docker")):
        raise CouldNotCheck(f"{lack} its image takes Docker and a checkout; name its prefix")
    if series not in _output([str(_BUILD), "--list"]).split():
        raise CouldNotCheck(f"{lack} atf has no image of it; name its prefix")
    return _output([str(_BUILD), series]).strip()


def unpack(image: str, folder: Path) -> Path:
    """Makes a prefix of an image's programs, for a system that is at least as new."""
    packed = subprocess.run(
        [*_RUN, image, "sh", "-c", _PACK, "sh", _COMMANDS], stdout=subprocess.PIPE
    )
    unpacked = subprocess.run(["tar", "--extract", "-C", str(folder)], input=packed.stdout)
    if packed.returncode or unpacked.returncode:
        raise CouldNotCheck(f"cannot copy Slurm out of the image {image}")
    folder.chmod(0o755)
    return folder


def run(image: str, shown: Iterable[Path], arguments: Iterable[str]) -> int:
    """Runs atf in an image without a network. It can read those `shown`, by their paths."""
    mounts = []
    for folder in shown:
        if ":" in str(folder):
            raise BadInput(f"Docker cannot mount a path with a colon: {folder}")
        mounts.append(f"--volume={folder}:{folder}:ro")
    status = subprocess.run([*_RUN, *mounts, image, "atf", *arguments]).returncode
    return status if status in (0, 1) else 2


def _output(argv: list[str]) -> str:
    result = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise CouldNotCheck(f"`{' '.join(argv)}` failed")
    return result.stdout
