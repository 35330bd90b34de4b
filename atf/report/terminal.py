"""The verdict with which a run ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.cluster.kind import ClusterKind
from atf.report import words
from atf.report.model import NO_CARD, Mark, Outcome, Report, Shape, Verdict, tally
from atf.report.text import one_line

Line = tuple[str, str]
"""Text and its colour, which may be empty."""

_FEW = 2
_MOST_LISTED = 5
_MOST_DEFECTS = 16
_WIDTH = 640
_COLOURS = {Verdict.PASSED: "green", Verdict.FAILED: "red"}


def details(report: Report, *, is_brief: bool) -> Iterator[Line]:
    """The cause comes first. `is_brief` where pytest has shown no failure."""
    if report.verdict is Verdict.FAILED:
        from atf.report import causes

        yield from causes.lines(report, is_brief=is_brief)
    yield from _list("Could not check", _reasons(report, Outcome.COULD_NOT_CHECK), "yellow")
    yield from _list("The run is not complete", report.problems, "yellow")
    if not is_brief:
        yield from _table(report)
    skips = _reasons(report, Outcome.NOT_APPLICABLE)
    yield from _list("Not applicable", skips, most=_FEW if is_brief else _MOST_LISTED)
    if report.kind is ClusterKind.SANDBOX and report.defects:  # nobody has to live with a sandbox
        yield f"Known defects met: {', '.join(defect.id for defect in report.defects)}", ""
    else:
        lines = [f"{each.id}: {each.way_out}" for each in report.defects if each.is_accepted]
        most = _MOST_DEFECTS if is_brief else len(lines)
        yield from _list("Known defects of this Slurm, which fail nothing", lines, most=most)
    yield from _list("Warnings", report.warnings, "yellow")
    remarks = sorted(report.remarks, key=lambda remark: NO_CARD not in remark)
    for remark in words.shortened(remarks, 2 * _MOST_LISTED):
        yield one_line(f"Note: {remark}", _WIDTH), ""
    if report.site:
        yield from _hardware(report, report.site)


def conclusion(report: Report) -> Line:
    verdict, grounds = report.verdict, words.grounds(report)
    word = verdict.value if verdict is Verdict.NOTHING_CHECKED else verdict.value.upper()
    if verdict is not Report("", "", checks=report.checks).verdict:  # no check explains it
        from atf.report import causes

        grounds = f"{one_line(causes.cause(report), 200)}; checks: {grounds}"
    return one_line(f"atf: {word}: {grounds}", _WIDTH), _COLOURS.get(verdict, "yellow")


def _hardware(report: Report, site: Shape) -> Iterator[Line]:
    yield from _list("Cards", words.cards(site))
    if report.past:
        from atf.report.past import last_right

        yield from _list("Last right", last_right(report))
    yield f"GPUs: {words.coverage(site)}", ""
    lines = [
        f"{mark.value}: {places}"
        for mark in (Mark.WRONG, Mark.IN_DOUBT, *[Mark.NOT_SAMPLED] * report.visited_every_node)
        if (places := words.gpus(words.marked(site, mark)))
    ]
    for mark, reasons in words.passed_over(site).items():
        lines += [f"{mark.value}: {why}" for why in words.shortened(reasons, _MOST_LISTED)]
    yield from ((f"  {one_line(line, _WIDTH)}", "") for line in lines)


def _table(report: Report) -> Iterator[Line]:
    subjects, overall = words.subjects(report), tally(report.checks)
    if len(subjects) < 2:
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
    reasons = words.reasons(report, outcome)
    return [f"{reason} ({words.count(number, 'check')})" for reason, number in reasons]


def _list(
    title: str, entries: Sequence[str], colour: str = "", most: int = _MOST_LISTED
) -> Iterator[Line]:
    if entries:
        yield f"{title}:", colour
    for entry in words.shortened(entries, most):
        yield f"  {one_line(entry, _WIDTH)}", ""
