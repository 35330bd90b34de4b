"""What changed between two reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from atf.report import words
from atf.report.model import Check, Mark, Outcome, Report, Shape, Verdict
from atf.report.text import one_line

_JUDGED = (Outcome.RIGHT, Outcome.WRONG, Outcome.KNOWN_DEFECT)


@dataclass
class Changes:
    regressions: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Checks that had a result, and have none now."""
    problems: list[str] = field(default_factory=list)
    """Why the new run vouches for less than it should."""
    fixed: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    cluster: list[str] = field(default_factory=list)
    still_wrong: list[str] = field(default_factory=list)

    @property
    def are_bad(self) -> bool:
        return bool(self.regressions or self.lost or self.problems)


def compare(old: Report, new: Report) -> Changes:
    changes = Changes(problems=[one_line(problem, 200) for problem in new.problems])
    if new.verdict is Verdict.NOTHING_CHECKED:
        changes.problems.append(one_line(f"nothing was checked: {words.grounds(new)}", 200))
    before, after = ({check.id: check for check in report.checks} for report in (old, new))
    for check_id in {**before, **after}:
        was, now = before.get(check_id), after.get(check_id)
        if (group := _group(changes, was, now)) is not None:
            why = one_line(words.gist(now), 160) if now else ""
            line = f"{check_id}: {_state(was)} -> {_state(now)}"
            group.append(f"{line}\n  {why}" if why else line)
    if old.site and new.site:
        changes.cluster = _cluster_changes(old.site, new.site)
        # A check that was wrong on one node can go wrong on another, and stay the same to look at.
        right, wrong = words.marked(old.site, Mark.RIGHT), words.marked(new.site, Mark.WRONG)
        gone_bad = {node: sorted({*wrong[node]} & {*right.get(node, ())}) for node in wrong}
        if gpus := words.gpus(gone_bad):
            changes.regressions.append(f"{gpus}: right -> wrong")
    return changes


def _state(check: Check | None) -> str:
    return check.outcome.value if check else "absent"


def _group(changes: Changes, was: Check | None, now: Check | None) -> list[str] | None:
    had_result = was is not None and was.outcome in _JUDGED
    if now is None or now.outcome not in _JUDGED:
        if had_result:
            return changes.lost
        return None if _state(was) == _state(now) else changes.others
    if was is None or not had_result:
        return changes.regressions if now.outcome is Outcome.WRONG else changes.others
    if now.outcome is Outcome.RIGHT:
        return None if was.outcome is Outcome.RIGHT else changes.fixed
    if was.outcome is Outcome.RIGHT:
        return changes.regressions
    if was.defect != now.defect or (was.outcome is not now.outcome and not now.defect):
        only_explained = was.outcome is Outcome.WRONG and not was.defect
        return changes.others if only_explained else changes.regressions
    if was.outcome is not now.outcome:  # the same defect, accepted in only one of the runs
        return changes.others
    return changes.still_wrong if now.outcome is Outcome.WRONG else None


def _cluster_changes(old: Shape, new: Shape) -> list[str]:
    before, after = _facts(old), _facts(new)
    return [
        one_line(f"{name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}", 300)
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]


def _facts(shape: Shape) -> dict[str, str]:
    nodes = {
        node.name: f"{node.gres or 'no GRES'}, {node.cpus} CPUs"
        + (f", {node.unusable}" if node.unusable else "")
        for node in shape.nodes
    }
    return {**shape.settings, **nodes}
