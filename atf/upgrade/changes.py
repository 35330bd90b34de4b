"""Differences in what two releases made of the same requests, grouped by their likely cause."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

from atf.upgrade.verdict import Answer

_AMOUNTS = {"GPUs": "GPUs", "shares": "shares", "CPUs": "CPUs", "MB": "memory"}


def describe(answer: Answer, old: Mapping[str, str], new: Mapping[str, str]) -> None:
    """Both map a command line to what Slurm did with it, in words."""
    effects = {typed: _effect(old[typed], new[typed]) for typed in old if typed in new}
    if not effects:
        answer.left_open("no request could be tried on both releases")
        return
    for who, members in _groups(effects, [it for it in effects if old[it].startswith("gets")]):
        first = min(members, key=len)
        effect = " or ".join(dict.fromkeys(effects[typed] for typed in [first, *members]))
        now, then = _difference(new[first], old[first]), _difference(old[first], new[first])
        more = f" (and {len(members) - 1} more)" * (len(members) > 1)
        answer.details.append(f"{who} {effect}: `{first}` {now}, where today it {then}{more}.")
    changed = sum(map(bool, effects.values()))
    answer.summary = f"{changed or 'None'} of {len(effects)} requests came out differently."


def _effect(old: str, new: str) -> str:
    if old == new:
        return ""
    if not old.startswith("gets"):
        return "now run" if new.startswith("gets") else "fail in another way"
    if not new.startswith("gets"):
        return "no longer run"
    for unit, name in _AMOUNTS.items():
        if change := sum(_amounts(new, unit)) - sum(_amounts(old, unit)):
            return f"get {'more' if change > 0 else 'less' if unit == 'MB' else 'fewer'} {name}"
    if any(_amounts(old, unit) != _amounts(new, unit) for unit in _AMOUNTS):
        return "are spread differently over nodes"
    return "show their tasks other GPUs"


def _amounts(words: str, unit: str) -> list[int]:
    """On each node."""
    match = re.search(rf"(?:gets|,) ([\d+]+) {unit}", words)
    return [int(number) for number in match[1].split("+")] if match else []


def _difference(words: str, other: str) -> str:
    if not (words.startswith("gets") and other.startswith("gets")):
        return words
    theirs = other.removeprefix("gets ").split(", ")
    own = (part for part in words.removeprefix("gets ").split(", ") if part not in theirs)
    return f"gets {', '.join(own) or 'none'}"


def _groups(effects: Mapping[str, str], ran: list[str]) -> Iterator[tuple[str, list[str]]]:
    """First by the options that mark the changed requests, then the rest by their effect."""
    left = [typed for typed in effects if effects[typed]]
    unchanged = [_options(typed) for typed in ran if not effects[typed]]
    exceptions = {
        cause: sum(cause <= options for options in unchanged)
        for size in (1, 2)
        for typed in left
        for cause in map(frozenset, itertools.combinations(sorted(_options(typed)), size))
    }
    while left and unchanged and exceptions:
        having = {it: [typed for typed in left if it <= _options(typed)] for it in exceptions}
        evidence = {it: len(having[it]) - exceptions[it] for it in exceptions}
        cause = max(evidence, key=evidence.__getitem__)
        if evidence[cause] < 2:  # one request shows no cause
            break
        who = "Most requests" if exceptions[cause] else "Requests"
        yield f"{who} with {' and '.join(sorted(cause))}", having[cause]
        left = [typed for typed in left if typed not in having[cause]]
    for effect in dict.fromkeys(effects[typed] for typed in left):
        members = [typed for typed in left if effects[typed] == effect]
        shared = sorted(set.intersection(*map(_options, members))) if len(members) > 1 else []
        yield "Some requests" + f" with {' and '.join(shared)}" * bool(shared), members


def _options(typed: str) -> set[str]:
    """Without their numbers, as in `--ntasks`, `--gres=mps` and `a type in --gpus`."""
    named = re.findall(r"--(?:gres|\w+-bind|gres-flags)=[a-z_-]+|--[\w-]+", typed)
    with_type = re.findall(r"(--gpus[\w-]*)=[\w.+-]+:|(--gres)=\w+:[\w.+-]+:", typed)
    return {*named, *(f"a type in {''.join(option)}" for option in with_type)}
