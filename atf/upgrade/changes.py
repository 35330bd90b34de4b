"""Differences in what two releases made of the same requests, grouped by their likely cause."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

from atf.scripts.footprint import Footprint
from atf.scripts.trial import Fate
from atf.upgrade.verdict import Answer

_AMOUNTS = {"gpus": "GPUs", "shares": "shares", "cpus": "CPUs", "memory": "MB"}
_FATES = {
    Fate.REFUSED: "is refused",
    Fate.NEVER_STARTS: "never starts",
    Fate.STEP_DIES: "has its step die",
}


def describe(answer: Answer, old: Mapping[str, Footprint], new: Mapping[str, Footprint]) -> None:
    """Both are by the requests' command lines."""
    effects = {typed: _effect(old[typed], new[typed]) for typed in old if typed in new}
    ran = [typed for typed in effects if old[typed].fate is Fate.WORKS]
    # What no longer runs is never one example among others.
    stopped = {typed: effects.pop(typed) for typed in ran if new[typed].fate is not Fate.WORKS}
    unchanged = {typed: "" for typed in effects if not effects[typed]}
    for part in (stopped | unchanged, effects):
        for who, members in _groups(part, [typed for typed in ran if typed in part]):
            first = min(members, key=len)
            effect = " or ".join(dict.fromkeys(part[typed] for typed in [first, *members]))
            now, then = told(new[first], old[first]), told(old[first], new[first])
            more = f" (and {len(members) - 1} more)" * (len(members) > 1)
            answer.details.append(f"{who} {effect}: `{first}` {now}, where today it {then}{more}.")
    count = len(effects) + len(stopped)
    tally = f"{count - len(unchanged) or 'None'} of {count} requests came out differently."
    answer.summary = f"{answer.summary}\n{tally}".strip()
    answer.conditions += ["users change the requests that no longer run"] * bool(stopped)


def told(own: Footprint, other: Footprint) -> str:
    """What sets one apart from the other. It reads on from the job's name."""
    if own.fate is not Fate.WORKS:
        return _FATES[own.fate] + f" ({own.why.removesuffix('.')})" * bool(own.why)
    if other.fate is not Fate.WORKS:
        return "works"
    theirs = _parts(other)
    return f"gets {', '.join(part for part in _parts(own) if part not in theirs) or 'none'}"


def _parts(got: Footprint) -> list[str]:
    amounts = ((getattr(got, key), unit) for key, unit in _AMOUNTS.items())
    parts = [f"{'+'.join(map(str, counts))} {unit}" for counts, unit in amounts if any(counts)]
    parts += [f"GPUs of type {type_}" for type_ in got.gpu_types]
    for at, (gpus, cpus) in enumerate(zip(got.gpus_per_rank, got.cpus_per_rank, strict=True), 1):
        step = f" in step {at}" * (len(got.gpus_per_rank) > 1)
        parts.append(f"tasks that see {','.join(map(str, gpus))} GPUs{step}")
        parts.append(f"tasks of {' or '.join(map(str, sorted(set(cpus))))} CPUs{step}")
    return parts + [f"the warning {name}" for name in got.warnings]


def _effect(old: Footprint, new: Footprint) -> str:
    if old.fate is not Fate.WORKS:  # a request that fails in another way is no news to users
        return "now run" * (new.fate is Fate.WORKS)
    if new.fate is not Fate.WORKS:
        return "no longer run"
    for key, unit in _AMOUNTS.items():
        if change := sum(getattr(new, key)) - sum(getattr(old, key)):
            less, name = ("less", "memory") if key == "memory" else ("fewer", unit)
            return f"get {'more' if change > 0 else less} {name}"
    if any(getattr(old, key) != getattr(new, key) for key in _AMOUNTS):
        return "are spread differently over nodes"
    if old.gpus_per_rank != new.gpus_per_rank:
        return "show their tasks other GPUs"
    return "give their tasks other CPUs" * (old.cpus_per_rank != new.cpus_per_rank)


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
