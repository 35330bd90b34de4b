"""The three files of a report."""

from __future__ import annotations

from pathlib import Path

from atf.errors import BadInput
from atf.report import junit, page, stored
from atf.report.model import Report

PAGE_NAME = "report.html"


def write(report: Report, folder: Path) -> None:
    """Replaces each file in one step, and touches nothing else in the folder."""
    renderers = {stored.FILE_NAME: stored.dumps, "junit.xml": junit.render, PAGE_NAME: page.render}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, render in renderers.items():
            draft = folder / f".{name}.part"
            try:
                draft.write_text(render(report), encoding="utf-8")
                draft.replace(folder / name)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise BadInput(f"cannot write the report in {folder}: {why}") from None
