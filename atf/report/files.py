"""Writes a file in one step, and only over one that atf wrote."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

_HEAD_BYTES = 32_768


def is_foreign(file: Path, sign: bytes) -> bool:
    """Whether something is there that lacks the sign of ours near its start."""
    if not file.is_file():
        return file.exists()
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    return bool(head) and sign not in head


def replace(file: Path, pieces: Iterable[bytes], mode: int | None = None) -> None:
    """Raises OSError, and then leaves the file as it was."""
    draft = file.with_name(f".{file.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as stream:
            stream.writelines(pieces)
        if mode:
            draft.chmod(mode)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
