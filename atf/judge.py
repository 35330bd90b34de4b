"""The one judge, of checks, of the explorer and of the function API. It is pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from atf import defects
from atf.defects import Defect, KnownDefect
from atf.defects.case import Case
from atf.errors import CouldNotCheck, NotApplicable, Outcome, Wrong
from atf.rules import holds, resources
from atf.rules.history import History
from atf.rules.violation import Violation


@dataclass(frozen=True)
class Judgement:
    error: BaseException | None
    """What to raise: the caller's own error, unless the history says more."""
    violations: Sequence[Violation] = ()
    """Those that no known defect excuses."""
    defects: Sequence[Defect] = ()
    """The known defects that showed."""

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.error)


def outcome_of(error: BaseException | None) -> Outcome:
    """The first row that fits decides. A slip in a test's own code says nothing about Slurm."""
    meanings = {
        type(None): Outcome.RIGHT,
        NotApplicable: Outcome.NOT_APPLICABLE,
        CouldNotCheck: Outcome.COULD_NOT_CHECK,
        KnownDefect: Outcome.KNOWN_DEFECT,
        AssertionError: Outcome.WRONG,
        BaseException: Outcome.COULD_NOT_CHECK,
    }
    return next(outcome for kind, outcome in meanings.items() if isinstance(error, kind))


def judge(
    history: History, error: BaseException | None = None, listed: Mapping[str, str] | None = None
) -> Judgement:
    """`error` is how the test ended. A `KnownDefect` says that it met those defects.

    For a generated request, `listed` has the only answers that are excused, each with its defect.
    """
    named = error.defects if isinstance(error, KnownDefect) else ()
    met, wrong = dict.fromkeys(named), []
    for violation in _violations(history):
        if defect := _excuse(Case(violation, history.holds), history, named, listed):
            met[defect] = None
        else:
            wrong.append(violation)
    if outcome_of(error) in (Outcome.WRONG, Outcome.COULD_NOT_CHECK):
        return Judgement(error, wrong)
    complaints = [*_in_other_words(named, history), *(_told(each, history) for each in wrong)]
    if complaints:
        return Judgement(Wrong("\n".join(dict.fromkeys(complaints))), wrong, list(met))
    return Judgement(KnownDefect(*met) if met else error, (), list(met))


def _violations(history: History) -> Iterator[Violation]:
    yield from holds.violations(history.holds)
    yield from resources.violations(history.holds)
    for refusal in history.refusals:
        if refusal.was_alone:
            from atf.rules import fits  # only generated requests are judged so

            yield from fits.violations(refusal)
    if history.cards:
        from atf.rules import cards

        yield from cards.violations(history.cards)
    yield from history.violations


def _excuse(
    case: Case, history: History, named: Sequence[Defect], listed: Mapping[str, str] | None
) -> Defect | None:
    if listed is not None:
        return defects.find(listed[case.answer]) if listed and case.answer in listed else None
    if found := next((each for each in named if each.shows_in(case)), None):
        return found
    by_default = (each for each in defects.every() if each.by_default and case.violation.holds)
    seen = (each for each in by_default if each.was_seen_on(history.version))
    return next((each for each in seen if each.by_default and each.by_default(case)), None)


def _in_other_words(named: Sequence[Defect], history: History) -> Iterator[str]:
    """A test that puts a refusal down to a defect must have had that defect's words."""
    for refusal in history.refusals[-1:]:
        for defect in named:
            if defect.words and refusal.words not in defect.words:
                yield (
                    f"{refusal.holder} was not granted: {refusal.words}. That is not the known "
                    f"defect {defect.id}, where Slurm says: {' or '.join(defect.words)}"
                )


def _told(violation: Violation, history: History) -> str:
    like = defects.resembling(violation, history.holds, history.version)
    return f"{violation} (like known defect {like.id})" if like else str(violation)
