"""site.toml: what a site says that its cluster has and allows. docs/site.md has the format."""

from __future__ import annotations

import contextlib
import difflib
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from atf.errors import BadInput
from atf.slurm import hostlist
from atf.slurm.gres import Gres, parse_gres
from atf.slurm.options import GRES_COUNTS, as_words, parse_options

FORMAT_VERSION = 1
MAX_BYTES = 2**20
UNTYPED = "untyped"
"""Stands for the type of GPUs that have none."""

_PLACEMENT = ("partition", "account", "qos", "reservation", "nodelist")


@dataclass(frozen=True)
class Group:
    """Nodes that are alike. What is None is not compared."""

    names: tuple[str, ...]
    gpus: Mapping[str, int] | int
    """By type, or in all where any type will do."""
    mps: int = 0
    shard: int = 0
    partitions: frozenset[str] | None = None
    real_cards: bool = False
    model: str | None = None
    """Part of each card's name."""
    min_driver: tuple[int, ...] | None = None
    confinement: bool = False
    mps_enforced: bool = False


@dataclass(frozen=True)
class Policy:
    """A job's request, and either the words that refuse it or what it gets on all of its nodes."""

    request: Mapping[str, str]
    name: str = ""
    refused: str | None = None
    gpus: int | None = None
    cpus: int | None = None
    memory: int | None = None
    """Megabytes."""

    def __str__(self) -> str:
        return self.name or f"`{shlex.join(['sbatch', *as_words(self.request)])}`"

    def covers(self, options: Mapping[str, str]) -> bool:
        """Whether a job of these options has what sets this request apart from a plain job."""
        marks = {
            name: value
            for name, value in self.request.items()
            if name not in (*_PLACEMENT, *GRES_COUNTS) and value != "1"
        }
        if marks:
            return all(name in options and _reaches(options[name], v) for name, v in marks.items())
        ours, theirs = _gpus_asked(self.request), _gpus_asked(options)
        return all(theirs[kind] >= count for kind, count in ours.items()) if ours else not theirs


@dataclass(frozen=True)
class Expectations:
    path: Path
    cluster: str | None = None
    groups: tuple[Group, ...] = ()
    out: Mapping[str, str] = field(default_factory=dict)
    """The nodes that are known to take no jobs, each with the site's reason."""
    policies: tuple[Policy, ...] = ()

    def group_of(self, node: str) -> Group | None:
        return next((group for group in self.groups if node in group.names), None)

    def barring(self, options: Mapping[str, str], said: str) -> Policy | None:
        """The policy by which the site refuses a job of these options with these words."""
        refusals = (each for each in self.policies if each.refused and says(said, each.refused))
        return next((policy for policy in refusals if policy.covers(options)), None)


def gpus_by_type(gres: Iterable[Gres]) -> dict[str, int]:
    """A node's GPUs, as `Group.gpus` has them."""
    counts: Counter[str] = Counter()
    for item in gres:
        counts[(item.type or UNTYPED).lower()] += item.count * (item.name == "gpu")
    return dict(+counts)


def says(text: str, words: str) -> bool:
    return " ".join(words.lower().split()) in " ".join(text.lower().split())


def _reaches(value: str, least: str) -> bool:
    both_count = value.isdecimal() and least.isdecimal()
    return int(value) >= int(least) if both_count else least in ("", value)


def _gpus_asked(options: Mapping[str, str]) -> Counter[tuple[str, bool]]:
    """The counts by the GRES's name, and by whether a type is named."""
    asked: Counter[tuple[str, bool]] = Counter()
    for name in options.keys() & GRES_COUNTS:
        prefix = "gpu:" * name.startswith("gpus")
        with contextlib.suppress(BadInput):  # nonsense is for Slurm to refuse
            for item in parse_gres(",".join(prefix + each for each in options[name].split(","))):
                asked[item.name, bool(item.type)] += item.count
    return +asked


def read(path: Path) -> Expectations:
    """Raises BadInput, naming the line or the key of a mistake."""
    import tomli

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise BadInput(f"the limit is {MAX_BYTES >> 20} MiB")
        return _expectations(path, tomli.loads(text))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: save it as UTF-8") from None
    except (BadInput, tomli.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from None


def _expectations(path: Path, data: dict[str, Any]) -> Expectations:
    if type(version := data.get("version")) is int and version > FORMAT_VERSION:
        raise BadInput(f"version = {version} is newer than this atf reads; upgrade slurm-atf")
    top = _table(data, _TOP, required=("version",))
    groups, policies = top.get("nodes", ()), top.get("policy", ())
    if not groups and not policies:
        raise BadInput("it has no [[nodes]] and no [[policy]]; `atf expect` writes a first file")
    for name, count in Counter(name for group in groups for name in group.names).most_common(1):
        if count > 1:
            raise BadInput(f"nodes: names: {name} is listed twice")
    return Expectations(path, top.get("cluster"), groups, top.get("out", {}), policies)


def _table(
    data: object, readers: Mapping[str, Callable[[Any], Any]], required: tuple[str, ...]
) -> dict[str, Any]:
    values = {}
    for key, value in _of(dict, "a table")(data).items():
        if key not in readers:
            near = difflib.get_close_matches(key.lower(), readers, 1)
            hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(readers)}"
            raise BadInput(f"there is no key {key!r}; {hint}")
        try:
            values[key] = readers[key](value)
        except BadInput as error:
            raise BadInput(f"{key}: {error}") from None
    if missing := [key for key in required if key not in values]:
        raise BadInput(f"the key {missing[0]} is missing")
    return values


def _of(kind: type, words: str, holds: Callable[[Any], object] = lambda _: True) -> Any:
    def checked(value: object) -> Any:
        if type(value) is not kind or not holds(value):
            raise BadInput(f"expected {words}, found {str(value)[:60]!r}")
        return value

    return checked


_text = _of(str, "text in quotes", str.strip)
_flag = _of(bool, "true or false")
_count = _of(int, "a whole number, without quotes", lambda number: number >= 0)


def _each(read_one: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(tables: object) -> tuple[Any, ...]:
        entries = []
        for number, table in enumerate(_of(list, "tables in [[double brackets]]")(tables), 1):
            try:
                entries.append(read_one(table))
            except BadInput as error:
                raise BadInput(f"entry {number}: {error}") from None
        return tuple(entries)

    return read_all


def _names(value: object) -> tuple[str, ...]:
    """A host list, or a list of such."""
    lists = value if isinstance(value, list) else [value]
    return tuple(name for each in lists for name in hostlist.expand(_text(each)))


def _gpus(value: object) -> Mapping[str, int] | int:
    if not isinstance(value, dict):
        return int(_of(int, "a count, or counts by type as in { a100 = 4 }")(value))
    by_type: dict[str, int] = {}
    for name, count in value.items():
        if isinstance(count, dict):  # TOML reads a bare 1g.10gb as a table within a table
            by_type.update({f"{name}.{rest}".lower(): _count(n) for rest, n in count.items()})
        else:
            by_type[name.lower()] = _count(count)
    return {name: count for name, count in by_type.items() if count}


def _driver(value: object) -> tuple[int, ...]:
    words = 'a version in quotes, as in "550.54"'
    text = str(value) if type(value) is int else value
    version = _of(str, words, re.compile(r"[0-9]{1,6}(\.[0-9]{1,6})*").fullmatch)(text)
    return tuple(map(int, version.split(".")))


def _megabytes(value: object) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,12}) ?(?:([MGT])i?B?)?", str(value), re.IGNORECASE)):
        raise BadInput(f'expected megabytes, or a size such as "32G", found {str(value)[:60]!r}')
    return int(match[1]) << 10 * "MGT".index((match[2] or "M").upper())


def _request(value: object) -> dict[str, str]:
    return parse_options(_of(str, "sbatch's options in quotes")(value).removeprefix("sbatch"))


def _out(value: object) -> dict[str, str]:
    reasons = _of(dict, 'a table of nodes and reasons, as in gpu07 = "new board"')(value)
    return {name: _text(reason) for names, reason in reasons.items() for name in _names(names)}


def _policy(data: object) -> Policy:
    values = _table(data, _POLICY, required=("request",))
    if ("refused" in values) == bool(values.keys() & {"gpus", "cpus", "memory"}):
        raise BadInput("give either refused, or any of gpus, cpus and memory")
    return Policy(**values)


_POLICY = {
    "name": _text,
    "request": _request,
    "refused": _text,
    "gpus": _count,
    "cpus": _count,
    "memory": _megabytes,
}
_GROUP = {
    "names": _names,
    "gpus": _gpus,
    "mps": _count,
    "shard": _count,
    "partitions": lambda value: frozenset(_names(value)),
    "real_cards": _flag,
    "model": _text,
    "min_driver": _driver,
    "confinement": _flag,
    "mps_enforced": _flag,
}
_TOP = {
    "version": _of(int, f"{FORMAT_VERSION}, without quotes", lambda number: number >= 1),
    "cluster": _text,
    "nodes": _each(lambda data: Group(**_table(data, _GROUP, required=("names", "gpus")))),
    "out": _out,
    "policy": _each(_policy),
}
