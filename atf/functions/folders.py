"""A test's own working directory, and its module's folder."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple


class Folders(NamedTuple):
    """Tests mix plain names with `module_tmp_path`, so links show each folder's files in both."""

    module: Path
    test: Path

    def link(self) -> None:
        for here, there in (self, reversed(self)):
            for file in list(here.iterdir()):
                if not _leads_into(there, file):
                    with contextlib.suppress(FileExistsError):
                        (there / file.name).symlink_to(file)

    def part(self) -> None:
        """What the test made by a plain name is not for the next."""
        for file in list(self.module.iterdir()):
            if _leads_into(self.test, file):
                file.unlink()


def _leads_into(folder: Path, file: Path) -> bool:
    return file.is_symlink() and file.readlink() == folder / file.name
