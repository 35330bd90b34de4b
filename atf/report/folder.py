"""The three files of a report."""

from __future__ import annotations

import contextlib
from pathlib import Path

from atf.errors import BadInput
from atf.report import files, junit, page, stored
from atf.report.model import Report

PAGE_NAME = "report.html"
JUNIT_NAME = "junit.xml"

_SIGNS = {
    stored.FILE_NAME: stored.FORMAT.encode(),
    JUNIT_NAME: b'<testsuite name="slurm-atf"',
    PAGE_NAME: b"Slurm GPU acceptance report",
}


def write(report: Report, folder: Path, *, may_replace: Path | None = None) -> None:
    """Replaces each file in one step, and touches nothing else in the folder.

    `may_replace` is pytest's own JUnit file. If this fails, no earlier verdict stays there.
    """
    ours: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ours = [
            file
            for name, sign in _SIGNS.items()
            if (file := folder / name) == may_replace or not files.is_foreign(file, sign)
        ]
        if foreign := [name for name in _SIGNS if folder / name not in ours]:
            why = f"{foreign[0]} there is not atf's. Move it, or name another folder"
        else:
            files.replace(folder / stored.FILE_NAME, stored.encode(report))
            files.replace(folder / JUNIT_NAME, [junit.render(report).encode()])
            files.replace(folder / PAGE_NAME, [page.render(report).encode()])
            (folder / stored.SET_ASIDE_NAME).unlink(missing_ok=True)
            return
    except OSError as error:
        why = "it is not a folder" if isinstance(error, FileExistsError) else str(error.strerror)
    for file in ours:
        with contextlib.suppress(OSError):
            if file.name == stored.FILE_NAME:
                file.replace(folder / stored.SET_ASIDE_NAME)
            else:
                file.unlink()
    raise BadInput(f"cannot write the report in {folder}: {why}")


def remove(folder: Path) -> None:
    """The folder stays if anything else is in it."""
    for name in (*_SIGNS, stored.SET_ASIDE_NAME):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
