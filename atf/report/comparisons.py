"""Says "expected" and "seen" for the suite's assertions, which all read `seen == expected`."""

from __future__ import annotations

import pprint
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pytest

from atf.report.text import one_line

_HEADLINE = "seen == expected"
_MOST_DIFFERENCES = 8


@dataclass(frozen=True)
class Comparison:
    expected: str
    seen: str
    differences: list[str]


_LAST = pytest.StashKey[Comparison]()


def comparison_of(item: pytest.Item, error: BaseException | None) -> Comparison | None:
    """The two sides of the assertion that raised this error, if one of the suite's did."""
    is_ours = type(error) is AssertionError and f"assert {_HEADLINE}" in str(error)
    return item.stash.get(_LAST, None) if is_ours else None


def explain(item: pytest.Item, left: object, right: object) -> list[str]:
    expected, seen = (_show(side) for side in (right, left))
    differences = list(_differences(left, right, ""))[:_MOST_DIFFERENCES]
    item.stash[_LAST] = Comparison(expected, seen, differences)
    sides = [f"expected {one_line(expected, 240)}", f"seen     {one_line(seen, 240)}"]
    return [_HEADLINE, *sides, *differences]


def _differences(seen: object, expected: object, place: str) -> Iterator[str]:
    """In words: the parts that differ, of values that are built alike, or else the whole."""
    if isinstance(seen, Mapping) and isinstance(expected, Mapping) and set(seen) == set(expected):
        for key in expected:
            yield from _differences(seen[key], expected[key], f"{place} {key}")
    elif isinstance(seen, list) and isinstance(expected, list) and len(seen) == len(expected):
        for index, pair in enumerate(zip(seen, expected, strict=True)):
            yield from _differences(*pair, f"{place} item {index + 1}")
    elif seen != expected:
        due, found = _in_words(expected), _in_words(seen)
        if due == found:
            due, found = repr(expected), repr(seen)
        said = found if expected == [] and found else f"expected {due} / seen {found}"
        yield f"{place.strip()}: {said}" if place else said


def _in_words(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_in_words(each)}" for key, each in value.items()) or "none"
    if isinstance(value, list | tuple | set | frozenset):
        are_numbers = all(isinstance(each, int) for each in value)
        return ("," if are_numbers else "; ").join(map(_in_words, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value) or "nothing"


def _show(value: object) -> str:
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False)
