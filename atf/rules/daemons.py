"""Slurm's daemons keep running, and find nothing wrong with their own counts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from atf.rules.violation import Rule, Violation

# Slurm also logs a user's bad request and a slow connection as errors. These are about itself.
_ABOUT_ITSELF = re.compile(
    r"underflow|(under|over)[- ]?allocated|mis-?count|bitmap (overlap|size)"
    r"|size mismatch|should never happen|not progressing|Assertion .* failed|bad node_offset"
    r"|gres_bit_\S* (is )?NULL|allocation error|[Ii]nvalid allocation|Invalid cpu_|has no bits set"
)


def violations(crashes: Mapping[str, str], errors: Iterable[tuple[str, str]]) -> list[Violation]:
    """Both are a daemon's name and its words. A complaint is told once, whatever its numbers."""
    found = {
        name: Violation(Rule.CRASH, f"the daemon {name} ended. {words}", ())
        for name, words in crashes.items()
    }
    for name, said in errors:
        if _ABOUT_ITSELF.search(said):
            kind = re.sub(r"\d+", "N", said)
            text = f"the log of {name} has the error: {said}"
            found.setdefault(kind, Violation(Rule.COMPLAINT, text, (), answer=kind))
    return list(found.values())
