"""Writes a finding into a folder that can be sent to Slurm's maintainers as it is."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from atf.errors import CouldNotCheck
from atf.explore import standalone
from atf.explore.events import Event
from atf.explore.findings import Finding
from atf.explore.operations import CONTESTS


def write(finding: Finding, parent: Path) -> Path:
    """Into a new folder under `parent`, which it returns. Earlier findings stay as they are."""
    about = "\n".join(_about(finding))
    files = {
        **finding.files,
        "repeat.sh": standalone.script(about, finding.timeline, finding.files),
        "timeline.txt": f"{about}\n\n{timeline(finding)}\n",
    }
    name = finding.symptom.name + ("" if finding.is_confirmed else "-unconfirmed")
    try:
        folder = _new_folder(parent, name)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
        (folder / "repeat.sh").chmod(0o755)
    except OSError as error:
        raise CouldNotCheck(f"cannot write in {parent}: {error.strerror}") from error
    return folder


def timeline(finding: Finding) -> str:
    return told(finding.timeline)


def told(events: Sequence[Event]) -> str:
    """Each operation with Slurm's answers, and with the rules that it broke."""
    unshown, lines = standalone.unshown_variables(events), []
    untold = list({str(each): each for event in events for each in event.violations}.values())
    for number, event in enumerate(events, 1):
        # A violation lasts, and is judged anew after every operation.
        wrong = [each for each in untold if str(each) in map(str, event.violations)]
        untold = [each for each in untold if each not in wrong]
        lines.append(f"{number:2}. {event.time - events[0].time:6.2f} s  {event.operation}")
        is_contest = event.operation.verb in CONTESTS
        answers = [
            *[f"in use: {event.used}"] * bool(event.used),
            *[f"not granted: {event.refusal}"] * bool(event.refusal),
            *[f"reserved: {','.join(event.reserved)}"] * bool(event.reserved),
            *[f"made way: {', '.join(event.jobs)}"] * bool(event.jobs and is_contest),
            *(f"job {name} has: {gres}" for name, gres in event.given.items()),
            *(f"a task sees: {line}" for line in event.told_without(unshown)),
            *(f"WRONG, {violation}" for violation in wrong),
        ]
        lines += [textwrap.indent(answer, " " * 16) for answer in answers]
    return "\n".join(lines)


def _about(finding: Finding) -> Iterator[str]:
    yield f"Slurm {finding.version}, on nodes {finding.layout}"
    yield from map(str, finding.violations)
    if defect := finding.symptom.defect:
        yield from textwrap.wrap(f"Like {defect.id}: {defect.description} {defect.way_out}", 98)
    if not finding.is_confirmed:
        yield "Unconfirmed: it was seen once, and did not repeat on a fresh cluster."


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError("unreachable")
