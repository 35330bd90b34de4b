"""Which generated requests show which defect, and Slurm's very answer to each: `seen.csv`.

`python -m tests.explore.record` writes the rows of the release that it runs on.
"""

from __future__ import annotations

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from atf.slurm.version import Version

FILE = Path(__file__).with_suffix(".csv")


class Sighting(NamedTuple):
    defect: str
    site: str
    request: str
    answer: str
    """As `Case.answer` has it."""


@functools.cache
def sightings() -> dict[Sighting, list[Version]]:
    """Each with the releases on which it was seen."""
    with FILE.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {Sighting(*row): [*map(Version.parse, on.split())] for on, *row in rows}


def listed(site: str, request: str, version: Version, *, exactly: bool = False) -> dict[str, str]:
    """Defects by their answers: those seen in this release's series, or `exactly` on it."""
    parts = 3 if exactly else 2
    return {
        each.answer: each.defect
        for each, releases in sightings().items()
        if each.request == request
        and each.site == site
        and version[:parts] in (release[:parts] for release in releases)
    }
