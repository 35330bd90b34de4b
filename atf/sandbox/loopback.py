"""Keeps a sandbox to loopback on a host whose name leads elsewhere.

Slurm listens on every address, or on that of the host's name. So all that listens is run in a UTS
namespace in which the host is `localhost`. As a script, this file makes and holds that namespace.
"""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atf.sandbox.keeper import Keeper
    from atf.sandbox.programs import Programs

_NEW_UTS, _NEW_USER = 0x04000000, 0x10000000
_NAME = "localhost"
_LISTENING_COMMANDS = ("srun", "salloc")
_WRAPPER = """#!/bin/sh
[ "$SLURM_CONF" = {outside} ] || exec {real} "$@"
SLURM_CONF={inside} exec {enter} {real} "$@"
"""
_is_allowed = True


@dataclass(frozen=True)
class Loopback:
    enter: tuple[str, ...]
    """The command that runs another in the namespace."""

    def wrappers(self, folder: Path, used: Programs, outside: str, inside: str) -> Path:
        """A folder for PATH. Given one slurm.conf, its commands run inside with the other."""
        folder.mkdir(exist_ok=True)
        words = {"enter": shlex.join(self.enter), "outside": outside, "inside": inside}
        for name in _LISTENING_COMMANDS:
            real = shlex.quote(str(used.paths[name]))
            (folder / name).write_text(_WRAPPER.format(real=real, **words))
            (folder / name).chmod(0o700)
        return folder


def start(keeper: Keeper, folder: Path) -> Loopback | None:
    """None where the system allows no such namespace, as in most containers."""
    global _is_allowed
    if not (_is_allowed and (nsenter := shutil.which("nsenter"))):
        return None
    said = folder / "namespace"
    keeper.start("namespace", [sys.executable, "-I", "-S", __file__, said], os.environ)
    keeper.wait_for("namespace", "start", said.exists)
    if not (pid := said.read_text()):
        _is_allowed = False
        return None
    as_user = ("--user", "--preserve-credentials") if os.getuid() else ()
    return Loopback((nsenter, f"--target={pid}", "--uts", *as_user))


def _make() -> bool:
    user, group = os.getuid(), os.getgid()
    # Only root needs no user namespace for this, and its slurmd could not work in one.
    if ctypes.CDLL(None).unshare(_NEW_UTS | (_NEW_USER if user else 0)):
        return False
    try:
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        socket.sethostname(_NAME)
        return socket.gethostbyname(_NAME) == "127.0.0.1"
    except OSError:
        return False


if __name__ == "__main__":
    draft = Path(f"{sys.argv[1]}.new")
    draft.write_text(str(os.getpid()) if _make() else "")
    draft.replace(sys.argv[1])
    signal.pause()
