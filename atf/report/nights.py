"""The folder of `atf nightly`. Nothing in it depends on the clock being right."""

from __future__ import annotations

import contextlib
import datetime
import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from atf.errors import BadInput, CouldNotCheck
from atf.report import files, folder, stored

KEPT = 30
"""How many nights' reports."""
LOG_NAME = "output.txt"

_NIGHT = re.compile(r"\d{4}-\d\d-\d\d-\d{6}(-\d+)?")
_CHUNK = 2**20


class Overlap(CouldNotCheck):
    """An earlier night has not ended. Its files are its own."""


class Nights:
    def __init__(self, path: Path) -> None:
        self.site_file = path / "site.toml"
        self.metrics_file = path / "atf.prom"
        self.accepted_file = path / "accepted.json"
        """The report of the night whose hardware, defaults and limits are the accepted ones."""
        self.last = path / "last"
        self._last_whole = path / "last-whole"
        """Of a night that saw the cluster to its end. After an outage, that is what to go by."""
        self._path, self._reports = path, path / "reports"

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """The lock lasts as long as any process has its descriptor."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self._path / ".lock", os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise BadInput(f"cannot write in {self._path}: {why}") from None
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Overlap(f"another atf nightly is still at work in {self._path}") from None
            except OSError as error:
                raise BadInput(f"cannot lock {self._path}: {error.strerror}") from None
            yield lock
        finally:
            os.close(lock)

    def readable(self) -> tuple[list[Path], list[str]]:
        """The nights to go by, the one to compare with first, and what is amiss with them."""
        found, troubles = [], []
        links = [link for link in (self._last_whole, self.last) if os.path.lexists(link)]
        for night in dict.fromkeys(link.resolve() for link in links):
            try:
                stored.load(night)
                found.append(night)
            except BadInput as error:
                troubles.append(f"an earlier night is lost: {error}")
        if not found and self.accepted_file.exists():
            found.append(self.accepted_file)
            troubles = troubles or [f"{self.last} is gone, and with it the GPUs' ages"]
        return found, troubles

    def new_folder(self) -> Path:
        name = datetime.datetime.now().strftime("%Y-%m-%d-%H%M%S")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        night = next(self._reports / each for each in names if not (self._reports / each).exists())
        night.mkdir(parents=True)
        (night / LOG_NAME).touch()  # by which `prune` knows it for one of ours
        return night

    def keep_log(self, night: Path, output: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the output itself tells of that
            (night / LOG_NAME).write_text(output, encoding="utf-8")

    def accept(self, night: Path) -> None:
        with (night / stored.FILE_NAME).open("rb") as report:
            files.replace(self.accepted_file, iter(lambda: report.read(_CHUNK), b""))

    def advance(self, night: Path, *, is_whole: bool) -> None:
        for link in [self.last, self._last_whole][: 1 + is_whole]:
            if os.path.lexists(link) and not link.is_symlink():
                raise BadInput(f"{link} is not atf's link. Move it, or name another folder.")
            draft = link.with_name(f".{link.name}.part")
            draft.unlink(missing_ok=True)
            draft.symlink_to(night.relative_to(self._path))
            draft.replace(link)

    def prune(self) -> None:
        """Leaves room for one more. It removes only files that atf wrote."""
        found = (log.parent for log in self._reports.glob(f"*/{LOG_NAME}"))
        nights = [each for each in found if _NIGHT.fullmatch(each.name) and not each.is_symlink()]
        in_use = {self.last.resolve(), self._last_whole.resolve()}
        for night in sorted(nights)[: 1 - KEPT]:
            if night.resolve() not in in_use:
                (night / LOG_NAME).unlink(missing_ok=True)
                folder.remove(night)
