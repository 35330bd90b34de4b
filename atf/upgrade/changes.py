"""Differences in what two releases made of the same requests, grouped by their likely cause."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

from atf.upgrade.verdict import Answer

_PARTS = {
    r"[\d+]+ GPUs": "get another number of GPUs",
    r"[\d+]+ shares": "get another number of shares",
    r"[\d+]+ CPUs": "get another number of CPUs",
    r"[\d+]+ MB": "get another amount of memory",
    r"tasks that see .*": "show their tasks another number of GPUs",
}


def describe(answer: Answer, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Both map a command line to what Slurm did with it, in words."""
    effects = {typed: _effect(old[typed], new[typed]) for typed in old if typed in new}
    if not effects:
        answer.left_open("no request could be tried on both releases")
        return
    for effect in filter(None, dict.fromkeys(effects.values())):
        for options, members in _causes(effects, effect):
            first = min(members, key=len)
            who = "Some requests" + f" with {' and '.join(options)}" * bool(options)
            answer.details.append(
                f"{who} {effect} ({len(members)} of those tried): `{first}` {new[first]}, where today it "
                f"{old[first]}."
            )
    changed = sum(map(bool, effects.values()))
    answer.summary = f"{changed or 'None'} of {len(effects)} requests came out differently."


def _effect(old: str, new: str) -> str:
    if old == new:
        return ""
    if not old.startswith("gets"):
        return "now run" if new.startswith("gets") else "fail in another way"
    if not new.startswith("gets"):
        return "no longer run"
    parts = (effect for part, effect in _PARTS.items() if _part(part, old) != _part(part, new))
    return next(parts, "come out differently")


def _part(pattern: str, words: str) -> list[str]:
    return re.findall(rf"(?:gets|,) ({pattern})", words)


def _causes(effects: Mapping[str, str], effect: str) -> Iterator[tuple[list[str], list[str]]]:
    """The one or two options that best tell these requests from the unchanged ones, in turn."""
    left = [typed for typed in effects if effects[typed] == effect]
    same = [_options(typed) for typed in effects if not effects[typed]]
    while left:
        combinations = (
            frozenset(chosen)
            for size in (1, 2)
            for typed in left
            for chosen in itertools.combinations(sorted(_options(typed)), size)
        )
        members = {it: [typed for typed in left if it <= _options(typed)] for it in combinations}
        if len(left) > len(same):  # most requests: no option is the cause
            members = {}
        score = {it: len(members[it]) - sum(it <= each for each in same) for it in members}
        best = max(score, key=score.__getitem__, default=frozenset[str]())
        taken = members.get(best, left)
        yield sorted(best), taken
        left = [typed for typed in left if typed not in taken]


def _options(typed: str) -> set[str]:
    """Without their numbers, as in `--gres=mps` and `--gpu-bind=closest`."""
    return set(re.findall(r"--[\w-]+(?:=[a-z][a-z_-]*(?=[:\s']|$))?", typed))
