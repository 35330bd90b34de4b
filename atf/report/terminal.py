"""The verdict by subject, with which a run ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from atf.cluster.kind import ClusterKind
from atf.report import words
from atf.report.model import NO_CARD, Check, Mark, Outcome, Report, Shape, Verdict, tally
from atf.report.text import one_line

Line = tuple[str, str]
"""Text and its colour, which may be empty."""

_FEW = 2
_MOST_LISTED = 5
_MOST_DEFECTS = 16
_WIDTH = 160
_COLOURS = {Verdict.PASSED: "green", Verdict.FAILED: "red"}


def details(report: Report, *, is_brief: bool) -> Iterator[Line]:
    """`is_brief` where pytest has shown no failure, so that each fault must be told here."""
    if not is_brief:
        yield from _table(report)
    yield from _faults(report, _MOST_LISTED * is_brief)
    yield from _list("Could not check", _reasons(report, Outcome.COULD_NOT_CHECK), "yellow")
    skips = _reasons(report, Outcome.NOT_APPLICABLE)
    yield from _list("Not applicable", skips, most=_FEW if is_brief else _MOST_LISTED)
    yield from _defects(report, _MOST_DEFECTS if is_brief else len(report.defects))
    yield from _list("Warnings", report.warnings, "yellow")
    if report.site:
        yield from _hardware(report, report.site)
    remarks = sorted(report.remarks, key=lambda remark: NO_CARD not in remark)
    for remark in _shortened(remarks, _MOST_LISTED):
        yield one_line(f"Note: {remark}", 3 * _WIDTH), ""
    yield from _list("The run is not complete", report.problems, "yellow")


def _faults(report: Report, most_in_full: int) -> Iterator[Line]:
    alike: dict[str, list[Check]] = {}
    for check in report.having(Outcome.WRONG):
        alike.setdefault(words.without_ids(_gist(check)), []).append(check)
    named = [
        (first, first.name + f" and {len(rest)} more" * bool(rest))
        for first, *rest in alike.values()
    ]
    for check, name in named[:most_in_full]:
        yield one_line(f"Wrong: {name}", _WIDTH), "red"
        defect = next((each for each in report.defects if each.id == check.defect), None)
        events = [f"{words.gist(check)}: {defect.description}"] if defect else words.happened(check)
        for title, lines in {
            "Promised": [check.promise],
            "Happened": _shortened(events, _MOST_LISTED),
            "Where": [words.place(check)],
            "Next": [words.advice(check, report)],
            "Details": [f"{check.evidence.rerun} -v" if check.evidence else ""],
        }.items():
            for number, line in enumerate(filter(None, lines)):
                yield f"  {'' if number else title + ':':<10}{one_line(line, 6 * _WIDTH)}", ""
    rest = named[most_in_full:]
    lines = [
        f"{one_line(_gist(check) if most_in_full else words.gist(check), _WIDTH - 60)} ({name})"
        for check, name in rest
    ]
    yield from _list("Also wrong" if most_in_full else "Wrong", lines, "red")


def _gist(check: Check) -> str:
    return words.gist(check) if check.defect else "; ".join(words.happened(check)[:1])


def _defects(report: Report, most: int) -> Iterator[Line]:
    if report.kind is ClusterKind.SANDBOX and report.defects:  # nobody has to live with a sandbox
        yield f"Known defects met: {', '.join(defect.id for defect in report.defects)}", ""
    else:
        lines = [f"{each.id}: {each.way_out}" for each in report.defects if each.is_accepted]
        yield from _list("Known defects of this Slurm, which fail nothing", lines, most=most)


def _hardware(report: Report, site: Shape) -> Iterator[Line]:
    unusable = [
        f"{node.name} is {node.unusable}"
        + f"; acknowledged: {node.acknowledged}" * bool(node.acknowledged)
        for node in sorted(site.nodes, key=lambda node: bool(node.acknowledged))
        if node.unusable
    ]
    yield from _list("Nodes that take no jobs", unusable, "yellow")
    yield from _list("Cards", words.cards(site))
    yield from _list("Last right", words.last_right(report))
    yield f"GPUs: {words.coverage(site)}", ""
    if bad := words.gpus(words.marked(site, Mark.WRONG)):
        yield one_line(f"Wrong GPUs: {bad}", 3 * _WIDTH), "red"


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


def _list(
    title: str, entries: Sequence[str], colour: str = "", most: int = _MOST_LISTED
) -> Iterator[Line]:
    if entries:
        yield f"{title}:", colour
    for entry in _shortened(entries, most):
        yield f"  {one_line(entry, 4 * _WIDTH)}", ""


def _shortened(entries: Sequence[str], most: int) -> Sequence[str]:
    if len(entries) <= most + 1:
        return entries
    return [*entries[:most], f"and {len(entries) - most} more"]
