"""Slurm's release numbers."""

from __future__ import annotations

import re
from typing import NamedTuple

from atf.errors import BadInput


class Version(NamedTuple):
    """A release such as 24.11.5. Compares with plain tuples: `version >= (23, 11)`."""

    year: int
    month: int
    patch: int = 0

    @classmethod
    def parse(cls, text: str) -> Version:
        """Finds the version in `text`, as in `slurm-wlm 24.11.5` or `24.11`."""
        match = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
        if not match:
            raise BadInput(f"{text.strip()!r} is not a Slurm version such as 24.11 or 24.11.5")
        return cls(*(int(number) for number in match.groups("0")))

    def __str__(self) -> str:
        return f"{self.year}.{self.month:02}.{self.patch}"
