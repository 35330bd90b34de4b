"""The verdict by subject, with which a run ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.report import words
from atf.report.model import Check, Mark, Outcome, Report, Verdict, tally
from atf.report.text import one_line

Line = tuple[str, str]
"""Text and its colour, which may be empty."""

_MOST_LISTED = 5
_WIDTH = 160
_COLOURS = {Verdict.PASSED: "green", Verdict.FAILED: "red"}


def details(report: Report) -> Iterator[Line]:
    yield from _table(report)
    wrong: dict[str, list[Check]] = {}
    for check in report.having(Outcome.WRONG):
        wrong.setdefault(words.gist(check), []).append(check)
    failures = [
        f"{one_line(gist, _WIDTH - 60)} ({first.name}{f' and {len(rest)} more' * bool(rest)})"
        for gist, (first, *rest) in wrong.items()
    ]
    yield from _list("Wrong", failures, "red")
    yield from _list("Could not check", _reasons(report, Outcome.COULD_NOT_CHECK), "yellow")
    yield from _list("Not applicable", _reasons(report, Outcome.NOT_APPLICABLE))
    if report.defects:
        yield f"Known defects met: {', '.join(defect.id for defect in report.defects)}", ""
    if site := report.site:
        unusable = [f"{node.name} is {node.unusable}" for node in site.nodes if node.unusable]
        yield from _list("Nodes that take no jobs", unusable, "yellow")
        yield f"GPUs: {words.coverage(site)}", ""
        if bad := words.gpus(words.marked(site, Mark.WRONG)):
            yield one_line(f"Wrong GPUs: {bad}", 3 * _WIDTH), "red"
    yield from _list("The run is not complete", report.problems, "yellow")


def conclusion(report: Report) -> Line:
    verdict = report.verdict
    word = verdict.value if verdict is Verdict.NOTHING_CHECKED else verdict.value.upper()
    line = one_line(f"atf: {word}: {words.grounds(report)}", 3 * _WIDTH)
    return line, _COLOURS.get(verdict, "yellow")


def _table(report: Report) -> Iterator[Line]:
    subjects, overall = words.subjects(report), tally(report.checks)
    if not subjects:
        return
    columns = [each for each in Outcome if overall[each] or each in (Outcome.RIGHT, Outcome.WRONG)]
    width = max(map(len, ["subject", *subjects]))
    yield "  ".join(["subject".ljust(width), *(each.value for each in columns)]), ""
    for subject, checks in subjects.items():
        counts = tally(checks)
        cells = (str(counts[each] or "-").rjust(len(each.value)) for each in columns)
        verdict = Report("", "", checks=checks).verdict
        colour = "" if verdict is Verdict.NOTHING_CHECKED else _COLOURS.get(verdict, "yellow")
        yield "  ".join([subject.ljust(width), *cells]), colour


def _reasons(report: Report, outcome: Outcome) -> list[str]:
    return [f"{number} x {reason}" for reason, number in words.reasons(report, outcome)]


def _list(title: str, entries: Sequence[str], colour: str = "") -> Iterator[Line]:
    if entries:
        yield f"{title}:", colour
    for entry in entries[:_MOST_LISTED]:
        yield f"  {one_line(entry, _WIDTH + 40)}", ""
    if entries[_MOST_LISTED:]:
        yield f"  and {len(entries) - _MOST_LISTED} more", ""
