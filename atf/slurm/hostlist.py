"""Slurm's bracket notation for names, as in `gpu[01-04]` and `/dev/nvidia[0-3]`."""

from __future__ import annotations

import itertools
import math
import re

from atf.errors import BadInput

MAX_NAMES = 65_536
"""The most names that one list may stand for. Slurm allows no more in one range."""

_NAME = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKET = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")

# The numbers of one range, and the width to which they are padded.
_Range = tuple[range, int]


class TooManyNames(BadInput):
    """The list may be sound, but it is past `MAX_NAMES`."""


def expand(text: str) -> list[str]:
    """The names that `text` stands for, in Slurm's order, repeats included."""
    if re.search(r"[\[\]]", _BRACKET.sub("", text)):
        raise _refusal(text, "its brackets do not pair up")
    names: list[str] = []
    for pattern in _NAME.findall(text):
        pieces = _BRACKET.split(pattern)
        brackets = [[_range(part, text) for part in body.split(",")] for body in pieces[1::2]]
        size = math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
        if len(names) + size > MAX_NAMES:
            why = f"it stands for more than {MAX_NAMES:,} names, which is the limit"
            raise _refusal(text, why, TooManyNames)
        names += _combine(pieces[::2], brackets)
    return names


def compress(names: list[str]) -> str:
    """A short text that expands to `names` again."""
    parts = []
    split = [_split_number(name) for name in names]
    for prefix, group in itertools.groupby(split, key=lambda pair: pair[0]):
        for numbered, members in itertools.groupby((digits for _, digits in group), key=bool):
            numbers = list(members)
            if numbered and len(numbers) > 1:
                parts.append(f"{prefix}[{_runs(numbers)}]")
            else:
                parts += [prefix + digits for digits in numbers]
    return ",".join(parts)


def _range(part: str, text: str) -> _Range:
    match = _RANGE.fullmatch(part)
    if not match:
        raise _refusal(text, f"{part!r} is not a number or a range such as 1-4")
    first, last = match[1], match[2] or match[1]
    if int(first) > int(last):
        raise _refusal(text, f"the range {part} runs backwards")
    return range(int(first), int(last) + 1), len(first)


def _combine(literals: list[str], brackets: list[list[_Range]]) -> list[str]:
    if not brackets:
        return literals
    *outer, inner = (
        [f"{literal}{number:0{width}}" for numbers, width in ranges for number in numbers]
        for literal, ranges in zip(literals, brackets, strict=False)
    )
    # The last bracket turns fastest, then the first, then the second, and so on.
    heads = ("".join(reversed(head)) for head in itertools.product(*reversed(outer)))
    return [head + tail + literals[-1] for head in heads for tail in inner]


def _split_number(name: str) -> tuple[str, str]:
    prefix = name[:-18] + name[-18:].rstrip("0123456789")
    return prefix, name[len(prefix) :]


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for digits in numbers:
        if runs and digits == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = digits
        else:
            runs.append([digits, digits])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def _refusal(text: str, why: str, kind: type[BadInput] = BadInput) -> BadInput:
    shown = text if len(text) <= 80 else text[:77] + "..."
    return kind(f"cannot read the list {shown!r}: {why}")
