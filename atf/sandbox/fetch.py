"""Fetches a sandbox's programs into the cache, without root and without installing them."""

from __future__ import annotations

import fcntl
import tempfile
from pathlib import Path

from atf.errors import CouldNotCheck
from atf.sandbox.cache import DEBIAN_RELEASES, SLURM, Bundle, cache_folder, or_default, say


def fetch(bundle: Bundle = SLURM, series: str | None = None) -> Path:
    """Fills the cache folder, whole or not at all, and returns it."""
    if (target := cache_folder(bundle, series)).is_dir():
        return target
    if series and series not in DEBIAN_RELEASES:
        raise CouldNotCheck(
            f"Slurm {series} is not installed here, and only {', '.join(DEBIAN_RELEASES)} can be "
            "fetched. Build it, and name the folder of its --prefix."
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (target.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.is_dir():
                _fill(target, bundle, or_default(series))
    except OSError as error:
        raise CouldNotCheck(
            f"cannot keep {bundle.name} in {target.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from error
    return target


def _fill(target: Path, bundle: Bundle, series: str | None) -> None:
    say(f"fetching {bundle.name} into {target}")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        root = Path(scratch, "root")
        if series:
            from atf.sandbox import portable

            portable.unpack(series, bundle.packages, root, target)
        else:
            from atf.sandbox import apt

            apt.unpack(bundle.packages, root)
        root.rename(target)
