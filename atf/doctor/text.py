"""Findings as people read them."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from atf.conf.conffile import printable
from atf.doctor.finding import Diagnosis, Finding
from atf.slurm import hostlist

_WIDTH = 100
_MOST_OF_A_KIND = 10


def report(diagnosis: Diagnosis, *, with_defects: bool = False) -> Iterator[tuple[str, str]]:
    """The lines of the whole report, each with its colour or none."""
    version = f", for Slurm {diagnosis.version}" if diagnosis.version else ""
    yield printable(f"Checked {diagnosis.subject}{version}"), ""
    yield "", ""
    yield from findings(diagnosis.findings)
    if with_defects:
        yield from findings(diagnosis.defects)
    elif number := len({finding.defect for finding in diagnosis.defects}):
        yield f"known defects of this Slurm that its users can meet: {number}; see --defects", ""
    for label, texts in (
        ("could not check", diagnosis.unchecked),
        ("unread", diagnosis.unread),
        ("note", diagnosis.notes),
    ):
        for text in texts:
            yield wrapped(f"{label}: ", text), ""
    tally = Counter(finding.severity for finding in diagnosis.findings)
    figures = ", ".join(
        f"{tally[severity]} {severity}{'' if tally[severity] == 1 else 's'}"
        for severity in ("error", "warning")
    )
    verdict, colour = {
        "healthy": ("Healthy", "green"),
        "errors": ("Errors found", "red"),
        "could-not-check": ("Could not check", "yellow"),
    }[diagnosis.verdict]
    if diagnosis.verdict == "healthy" and (diagnosis.unread or diagnosis.findings):
        verdict += " as far as read (see unread)" if diagnosis.unread else ", with warnings"
        colour = "yellow"
    yield f"{verdict}: {figures}.", colour


def findings(found: Iterable[Finding]) -> Iterator[tuple[str, str]]:
    """A paragraph for each finding, up to ten of a kind."""
    seen: Counter[tuple[str, str]] = Counter()
    for finding in found:
        kind = finding.severity, finding.id
        seen[kind] += 1
        if seen[kind] > _MOST_OF_A_KIND:
            continue
        where = f"{finding.place}: " if finding.place else ""
        colour = "red" if finding.severity == "error" else "yellow"
        yield printable(f"{where}{finding.severity}: {finding.id}"), colour
        nodes = hostlist.compress(list(finding.nodes))
        if len(nodes) > 2 * _WIDTH:
            nodes = f"{nodes[: 2 * _WIDTH]}... ({len(finding.nodes)} in all)"
        details = {
            "also": _also(finding),
            "nodes": nodes,
            "cause": finding.cause,
            "slurm": finding.slurm_says,
            "fix": finding.fix,
        }
        for label, text in details.items():
            if text:
                yield wrapped(f"  {label + ':':7}", text), ""
        yield "", ""
    for (severity, id), number in seen.items():
        if number > _MOST_OF_A_KIND:
            more = number - _MOST_OF_A_KIND
            yield f"{severity}: {more} more of {id}; `atf doctor --json` lists them all", ""


def _also(finding: Finding) -> str:
    places, more = finding.more_places[:3], len(finding.more_places[3:])
    named = ", ".join(f"{place.path.name}:{place.line}" for place in places)
    return named + f" and {more} more lines" * bool(more)


def wrapped(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
