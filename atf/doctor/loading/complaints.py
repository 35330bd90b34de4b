"""From what a daemon says to the line that it means, and to a finding."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from atf.conf.conffile import Line
from atf.doctor.finding import SYNTAX, Finding, FindingKind
from atf.doctor.loading.allowed import STAND_IN
from atf.doctor.loading.daemons import LAST_KEY, LAST_VALUE, Outcome
from atf.doctor.settings import DUPLICATE_NODE, SELECT_TYPE
from atf.errors import CouldNotCheck
from atf.slurm.version import Version

STOPS = FindingKind(
    "daemon-stops", "slurmctld or slurmd stops on these files, for the reason quoted"
)
DEFUNCT = FindingKind("defunct", "a key or option that this release no longer acts on")
UNTRACKED = FindingKind(
    "tres-untracked", "a TRES that is billed or tracked in vain: slurmctld stops"
)

_UNREADABLE = r"unrecognized key|not a valid (number|option)"
_OBSOLETE = r"defunct|obsolete|no longer (supported|used)|deprecated|has (moved|been renamed)"
# What only follows another complaint, or comes of our own settings at the end of the file.
_NOISE = re.compile(
    rf"{LAST_KEY}|{LAST_VALUE}|Parse error in file|Unable to process|Could not open/read"
    r"|more than once|Ignoring (Control|Backup)|Node configuration differs"
)


class _Reading(NamedTuple):
    pattern: str
    kind: FindingKind
    fix: str
    key: str = ""
    """The key at fault, where Slurm names another or none."""


_READINGS = (
    _Reading(_UNREADABLE, SYNTAX, "Correct or remove it: see this release's manual of the file."),
    _Reading(r"been removed", STOPS, "Remove it, or write what Slurm names in its place."),
    _Reading(
        r"not built in",
        STOPS,
        "This build of Slurm lacks it. If yours has it, name that with --slurm-prefix.",
    ),
    _Reading(
        r"not a configured TRES",
        UNTRACKED,
        "Add that TRES to AccountingStorageTRES, which needs slurmdbd, or take it out here.",
    ),
    _Reading(
        r"slurmdbd is required",
        UNTRACKED,
        "Set AccountingStorageType=accounting_storage/slurmdbd, or remove AccountingStorageTRES.",
        "AccountingStorageTRES",
    ),
    _Reading(r"Invalid node names in partition", STOPS, "Define each node that Nodes= names."),
    _Reading(r"NodeAddr", STOPS, "Give as many addresses as names.", "NodeAddr"),
    _Reading(r"Duplicated Node", DUPLICATE_NODE, "Define each node once."),
    _Reading(r"select/cons_", SELECT_TYPE, "Set SelectType=select/cons_tres.", "SelectType"),
    _Reading(r"", STOPS, "Correct what Slurm names."),
)


class Suspect(NamedTuple):
    """One key of one line."""

    line: Line
    key: str

    def removed_from(self, lines: Iterable[Line]) -> list[Line]:
        """A line goes with its first key."""
        rest = tuple(pair for pair in self.line.pairs if pair[0] != self.key)
        left = [Line(rest, self.line.place)] if self.key != self.line.pairs[0][0] else []
        return [kept for it in lines for kept in (left if it.place == self.line.place else [it])]


def of_parsing(outcome: Outcome) -> str:
    """The first complaint that would have stopped a daemon which was only to parse."""
    everything = _worth_reading(outcome)
    for said in everything:
        if said.startswith("fatal: ") and STAND_IN not in said:
            return " ".join([*[it for it in everything if _explains(it, said)][:1], said])
        if re.search(_UNREADABLE, said):
            return said
    return ""


def of_giving_up(outcome: Outcome) -> str:
    """Why a daemon which was only to parse has not judged every value, if nothing else says so."""
    if of_parsing(outcome) or any(LAST_VALUE in said for said in outcome.complaints):
        return ""
    *earlier, last = _worth_reading(outcome) or ["it named no cause"]
    return " ".join([*[it for it in earlier if _explains(it, last)][-1:], last])


def of_stopping(outcome: Outcome) -> str:
    """The last words of a daemon that stopped."""
    if not outcome.has_stopped:
        return ""
    said = [it for it in _worth_reading(outcome) if not re.match(rf"warning|.*({_OBSOLETE})", it)]
    if not said:  # a crash, which may well come of what the copy lacks
        raise CouldNotCheck("a daemon ended without naming a cause")
    return " ".join(list(dict.fromkeys(said))[-2:])


def defunct(outcome: Outcome, lines: list[Line], version: Version) -> Iterable[Finding]:
    for said in _worth_reading(outcome):
        if re.search(_OBSOLETE, said) and not said.startswith("fatal: "):
            for suspect in suspects(said, lines)[:1]:
                cause = f"Slurm {version} starts, but passes over what {suspect.key} says here."
                fix = "Remove what Slurm names, before a later release stops on it."
                finding = DEFUNCT.warning(suspect.line.place, cause, fix)
                yield dataclasses.replace(finding, slurm_says=said)


def suspects(said: str, lines: list[Line]) -> list[Suspect]:
    """The keys that a complaint may be about, likeliest first. Few name a line themselves."""
    words = _words(said) | {_reading(said).key.lower()}
    scores = {}
    for line in lines:
        for key, value in line.pairs:
            is_named = key.lower() in words and key.lower() not in ("name", "nodename", "type")
            score = 3 * is_named + 2 * bool(_words(value) & words) + (value.lower() in said.lower())
            if score > 1:
                scores[Suspect(line, key)] = score + 3 * (key.lower() == _reading(said).key.lower())
    # Of two lines that contradict each other, Slurm stops at the later.
    return sorted(scores, key=scores.__getitem__)[::-1]


def follows_from(removed: Iterable[Suspect], said: str, culprit: Suspect | None) -> bool:
    """Whether a complaint may be of our making, since we took out a key that went with this one."""
    if re.search(_UNREADABLE, said) or not culprit:
        return False
    others = (it for it in removed if it.key.lower() != culprit.key.lower())
    return any(
        it.key.lower() in _words(said) or it.line.place == culprit.line.place for it in others
    )


def finding(said: str, suspect: Suspect | None, who: str) -> Finding:
    _, kind, fix, _ = _reading(said)
    cause = f"{who} stops on {f'{suspect.key}= in this line' if suspect else 'these files'}."
    found = kind.stopper(suspect.line.place if suspect else None, cause, fix)
    return dataclasses.replace(found, slurm_says=re.sub(rf"{STAND_IN}\d*", "...", said))


def _explains(error: str, fatal: str) -> bool:
    """Of a list that it refuses, Slurm names the member at fault in an error of its own."""
    members = _words(fatal.partition("invalid: ")[2])
    return error.startswith("error: ") and bool(members & _words(error))


def _worth_reading(outcome: Outcome) -> list[str]:
    return [said for said in outcome.complaints if not _NOISE.search(said)]


def _reading(said: str) -> _Reading:
    return next(reading for reading in _READINGS if re.search(reading.pattern, said))


def _words(text: str) -> set[str]:
    words = re.findall(r"[\w/]+(?:[.:-]\w+)*", text.lower())
    return {word for word in words if not re.fullmatch(rf"no|\d+|{STAND_IN}\d*", word)}
