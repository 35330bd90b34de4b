"""The answers to an upgrade's four questions, and what follows from them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from atf.doctor import text
from atf.doctor.finding import Finding

_COLOURS = {"Go": "green", "No-go": "red", "Could not check": "yellow"}


@dataclass
class Answer:
    question: str
    summary: str = ""
    is_against: bool = False
    is_open: bool = False
    """Whether it could not be answered in full."""
    details: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """What must be done on the day, for a go to hold."""
    left_out: list[str] = field(default_factory=list)

    def left_open(self, why: object) -> Answer:
        self.summary, self.is_open = f"Could not check: {why}", True
        return self

    def lines(self, number: int) -> Iterator[tuple[str, str]]:
        """Each with its colour or none."""
        colour = "red" if self.is_against else "yellow" if self.is_open else ""
        yield f"{number}. {self.question}", ""
        yield from ((text.wrapped("   ", line), colour) for line in self.summary.splitlines())
        yield from ((text.wrapped("   - ", detail), "") for detail in self.details)
        yield "", ""
        for line, colour in text.findings(self.findings):
            yield textwrap.indent(line, "   "), colour


def conclusion(answers: list[Answer]) -> Iterator[tuple[str, str]]:
    if left_out := [line for it in answers for line in it.left_out]:
        yield "The last two were tried on a twin, which leaves out:", ""
        yield from ((text.wrapped("   - ", line), "") for line in left_out)
        yield "", ""
    word = list(_COLOURS)[exit_code(answers)]
    against = [str(number) for number, it in enumerate(answers, 1) if it.is_against]
    open_ = [str(number) for number, it in enumerate(answers, 1) if it.is_open]
    conditions = [condition for it in answers for condition in it.conditions]
    if numbers := against or open_:
        yield f"{word}: see {', '.join(numbers)}.", _COLOURS[word]
    else:
        yield (
            text.wrapped("", f"{word}{', if ' * bool(conditions)}{', and '.join(conditions)}."),
            _COLOURS[word],
        )


def exit_code(answers: list[Answer]) -> int:
    return 1 if any(it.is_against for it in answers) else 2 * any(it.is_open for it in answers)
