"""Every kind of finding. `python -m atf.doctor.catalog docs/doctor.md` rewrites their table."""

from __future__ import annotations

import importlib
import pkgutil
import re
import sys
from pathlib import Path

from atf import doctor
from atf.doctor.finding import FindingKind

_TABLE = re.compile(r"^\| Id \|.*\n(\|.*\n)+", re.MULTILINE)


def kinds() -> list[FindingKind]:
    names = (module.name for module in pkgutil.walk_packages(doctor.__path__, "atf.doctor."))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return sorted(
        {value for value in values if isinstance(value, FindingKind)}, key=lambda kind: kind.id
    )


def with_table(page: str) -> str:
    rows = "".join(f"| `{kind.id}` | {kind.summary} |\n" for kind in kinds())
    return _TABLE.sub(lambda _: f"| Id | Fault |\n|---|---|\n{rows}", page)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(with_table(page.read_text()))
