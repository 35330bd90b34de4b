"""Files in a folder that everybody can write to, and where nothing can be taken on trust."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from atf.errors import BadInput, CouldNotCheck

LARGEST_FILE = 4 << 20
LOCK_SECONDS = 30.0

# Not through a link, and not stuck on a planted FIFO.
_WARILY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC


class Folder:
    """Holds the directory open, so that it cannot be swapped once it has been checked."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        _refuse_planted_links(path.absolute())
        created = False
        if create:
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                created = True
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if created else 0))
        if created:
            os.fchmod(self._fd, 0o1777)  # like /tmp: anybody adds files, and removes only their own
        else:
            _refuse_planted_links(path.absolute())

    def close(self) -> None:
        os.close(self._fd)

    def names(self) -> list[str]:
        return sorted(os.listdir(self._fd))  # noqa: PTH208 (pathlib takes no descriptor)

    def read(self, name: str) -> tuple[bytes, int]:
        """A plain file's content, and the user id of its owner."""
        with self._open(name, os.O_RDONLY) as (fd, status), open(fd, "rb", closefd=False) as file:
            if status.st_size > LARGEST_FILE:
                raise BadInput(f"it is larger than {LARGEST_FILE >> 20} MiB")
            return file.read(LARGEST_FILE), status.st_uid

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """The kernel frees it when we die. Nobody else can open it, so nobody can sit on it."""
        self.require_own(name)
        with self._open(name, os.O_RDWR | os.O_CREAT) as (fd, status):
            self._require_own(name, status)
            deadline = time.monotonic() + LOCK_SECONDS
            while not _try_lock(fd):
                if time.monotonic() > deadline:
                    raise CouldNotCheck(f"{self.path / name} stayed locked for {LOCK_SECONDS:g} s")
                time.sleep(0.005)
            yield

    def replace(self, name: str, data: bytes, mode: int) -> None:
        """Readers see the old file or the new one. Call it under the lock that guards `name`."""
        self.require_own(name)
        prefix = f".{name}.draft-"
        for left_by_a_killed_writer in (old for old in self.names() if old.startswith(prefix)):
            with suppress(OSError):
                os.unlink(left_by_a_killed_writer, dir_fd=self._fd)
        draft = prefix + os.urandom(8).hex()
        with self._open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as (fd, _):
            os.fchmod(fd, mode)
            with open(fd, "wb", closefd=False) as file:
                file.write(data)
            os.fsync(fd)
        self.rename(draft, name)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def require_own(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._require_own(name, os.stat(name, dir_fd=self._fd, follow_symlinks=False))

    def _require_own(self, name: str, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
            kind = "a link" if stat.S_ISLNK(status.st_mode) else "not a plain file of yours"
            raise BadInput(
                f"{self.path / name} is {kind} (its owner is user {status.st_uid}): "
                "have it removed, or choose another folder with ATF_GPU_LEDGER"
            )

    @contextmanager
    def _open(self, name: str, flags: int) -> Iterator[tuple[int, os.stat_result]]:
        try:
            fd = os.open(name, flags | _WARILY, 0o600, dir_fd=self._fd)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise BadInput("it is a link") from None
            raise
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise BadInput("it is not a plain file")
            yield fd, status
        finally:
            os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _refuse_planted_links(path: Path) -> None:
    """A link counts as planted if it is a stranger's and lies where anybody may write."""
    for part in (path, *path.parents):
        with suppress(FileNotFoundError):
            status = part.lstat()
            if (
                stat.S_ISLNK(status.st_mode)
                and status.st_uid not in (0, os.geteuid())
                and part.parent.stat().st_mode & stat.S_IWOTH
            ):
                raise BadInput(f"{part} is a link that user {status.st_uid} made; not following it")
