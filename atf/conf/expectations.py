"""site.toml: what a site says that its cluster has and allows. docs/site.md has the format."""

from __future__ import annotations

import contextlib
import difflib
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli

from atf.errors import BadInput
from atf.slurm import hostlist
from atf.slurm.gres import Gres, parse_gres
from atf.slurm.options import GRES_COUNTS, as_words, parse_options

FORMAT_VERSION = 1
MAX_BYTES = 2**20
MAX_NAMES = 2 * hostlist.MAX_NAMES
"""The most that the file's host lists may stand for, all together."""
UNTYPED = "untyped"
"""Stands for the type of GPUs that have none."""
ANY_TYPE = "*"
"""Stands for the type where the file gives a plain count."""

_PLACEMENT = ("partition", "account", "qos", "reservation", "nodelist")
_PROMISES = ("gpus", "cpus", "memory", "partition", "qos", "max_gpus")

Text = Annotated[str, msgspec.Meta(pattern=r"\S")]
Count = Annotated[int, msgspec.Meta(ge=0)]


# Values that the file spells in a way of its own. `_READERS` has the reader of each.
class Names(tuple[str, ...]): ...


class GpuCounts(dict[str, int]): ...


class DriverVersion(tuple[int, ...]): ...


class Megabytes(int): ...


class Options(dict[str, str]): ...


class Reasons(dict[str, str]): ...


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nodes that are alike. What is None is not compared."""

    names: Names
    gpus: GpuCounts
    mps: Count = 0
    shard: Count = 0
    partitions: Names | None = None
    real_cards: bool = False
    model: Text | None = None
    """Part of each card's name."""
    min_driver: DriverVersion | None = None
    confinement: bool = False
    mps_enforced: bool = False
    mps_multiuser: bool = False
    health: Text | None = None
    """A command that judges the cards, run inside the job."""
    health_seconds: Annotated[int, msgspec.Meta(ge=1)] = 60


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A job's request, and either the words that refuse it or what becomes of it."""

    request: Options
    name: str = ""
    refused: Text | None = None
    gpus: Count | None = None
    cpus: Count | None = None
    memory: Megabytes | None = None
    partition: Text | None = None
    qos: Text | None = None
    max_gpus: Count | None = None
    """The most that the user may hold in one such job."""

    def __post_init__(self) -> None:
        if bool(self.refused) == bool(self.promises):
            raise BadInput(f"give either refused, or any of {', '.join(_PROMISES)}")

    @property
    def promises(self) -> dict[str, Any]:
        return {name: value for name in _PROMISES if (value := getattr(self, name)) is not None}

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


class ExpectedScript(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A user's job script, and what `atf try` must find. What is None is not compared."""

    path: Path
    outcome: Literal["works", "refused", "never starts", "step dies"] = "works"
    nodes: Count | None = None
    gpus: Count | None = None
    shares: Count | None = None
    cpus: Count | None = None
    memory: Megabytes | None = None
    gpu_types: list[Text] | None = None
    ranks: list[Count] | None = None
    """For each step, as are the next two."""
    gpus_per_rank: list[list[Count]] | None = None
    cpus_per_rank: list[list[Count]] | None = None
    warnings: list[Text] | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1)]
    cluster: Text | None = None
    nodes: tuple[Group, ...] = ()
    out: Reasons | None = None
    policy: tuple[Policy, ...] = ()
    script: tuple[ExpectedScript, ...] = ()


@dataclass(frozen=True)
class Expectations:
    path: Path
    cluster: str | None = None
    groups: tuple[Group, ...] = ()
    out: Mapping[str, str] = field(default_factory=dict)
    """The nodes that are known to take no jobs, each with the site's reason."""
    policies: tuple[Policy, ...] = ()
    scripts: tuple[ExpectedScript, ...] = ()

    @cached_property
    def _groups_by_node(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.names}

    def group_of(self, node: str) -> Group | None:
        return self._groups_by_node.get(node)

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
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: {_in_plain_words(str(error))}") from None
    except (BadInput, tomli.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from None


def _expectations(path: Path, data: dict[str, Any]) -> Expectations:
    if type(version := data.get("version")) is int and version > FORMAT_VERSION:
        raise BadInput(f"version = {version} is newer than this atf reads; upgrade slurm-atf")
    names = 0

    def read_value(kind: type, value: object) -> object:
        nonlocal names
        try:
            if kind is Path:
                return path.parent / Path(msgspec.convert(value, Text)).expanduser()
            found = kind(_READERS[kind](value))
        except msgspec.ValidationError as error:  # which would be passed on without its place
            raise BadInput(str(error).partition(" - at `$")[0]) from None
        if (names := names + (len(found) if kind in (Names, Reasons) else 0)) > MAX_NAMES:
            raise BadInput(_TOO_MANY_NAMES)
        return found

    file = msgspec.convert(data, _File, dec_hook=read_value)
    if not (file.nodes or file.policy or file.script):
        raise BadInput("it has no [[nodes]], [[policy]] or [[script]]; `atf expect` writes a file")
    for name, count in Counter(name for group in file.nodes for name in group.names).most_common(1):
        if count > 1:
            raise BadInput(f"nodes: names: {name} is listed twice")
    return Expectations(path, file.cluster, file.nodes, file.out or {}, file.policy, file.script)


_TOO_MANY_NAMES = f"the host lists stand for more than {MAX_NAMES:,} names, which is the limit"
_TABLES = {"": _File, "nodes": Group, "policy": Policy, "script": ExpectedScript}
_PLAIN = {
    r"Object missing required field `(.*)`": r"the key \1 is missing",
    r"Expected `int[^,]*": "expected a whole number from 0 up, without quotes",
    r"Expected `str[^,]*": "expected text in quotes",
    r"Expected `bool[^,]*": "expected true or false",
    r"Expected `array[^,]*": "expected a list, or tables in [[double brackets]]",
    r"Invalid enum value": "there is no outcome",
    r"Expected `object`": "expected a table",
    r", got `\w+`": "",
}


def _in_plain_words(complaint: str) -> str:
    """msgspec's "Expected `int`, got `str` - at `$.nodes[0].mps`", for one who has typed TOML."""
    text, _, place = complaint.partition(" - at `$")
    steps = re.findall(r"\w+", place)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", text, re.DOTALL):
        keys = _TABLES[steps[0] if steps else ""].__struct_fields__
        near = difflib.get_close_matches(unknown[1].lower(), keys, 1)
        hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(keys)}"
        text = f"there is no key {unknown[1]!r}; {hint}"
    for theirs, ours in _PLAIN.items():
        text = re.sub(theirs, ours, text)
    return ": ".join([*(f"entry {int(at) + 1}" if at.isdecimal() else at for at in steps), text])


def _spelt(value: object, pattern: str, words: str) -> re.Match[str]:
    match = re.fullmatch(pattern, str(value), re.IGNORECASE | re.DOTALL)
    if not match or type(value) not in (str, int):
        raise BadInput(f"expected {words}, found {str(value)[:60]!r}")
    return match


def _names(value: object) -> list[str]:
    """A host list, or a list of such."""
    lists = msgspec.convert(value if isinstance(value, list) else [value], list[Text])
    return hostlist.expand(",".join(lists))


def _gpus(value: object) -> dict[str, int]:
    if not isinstance(value, dict):
        value = {ANY_TYPE: int(_spelt(value, "[0-9]+", "a count, or as in { a100 = 4 }")[0])}
    by_type: dict[str, int] = {}
    for name, count in value.items():
        # TOML reads a bare 1g.10gb as a table within a table.
        inner = count if isinstance(count, dict) else {"": count}
        for rest, number in inner.items():
            by_type[f"{name}.{rest}".rstrip(".").lower()] = msgspec.convert(number, Count)
    return {name: count for name, count in by_type.items() if count}


def _driver(value: object) -> Iterable[int]:
    version = _spelt(value, r"[0-9]{1,6}(\.[0-9]{1,6})*", 'a version in quotes, as in "550.54"')
    return map(int, version[0].split("."))


def _megabytes(value: object) -> int:
    size = _spelt(value, r"([0-9]{1,12}) ?(?:([MGT])i?B?)?", 'megabytes, or a size such as "32G"')
    return int(size[1]) << 10 * "MGT".index((size[2] or "M").upper())


def _request(value: object) -> dict[str, str]:
    return parse_options(_spelt(value, "(?:sbatch)?(.*)", "sbatch's options in quotes")[1])


def _out(value: object) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for names, reason in msgspec.convert(value, dict[str, Any]).items():
        reasons.update(dict.fromkeys(hostlist.expand(names), msgspec.convert(reason, Text)))
        if len(reasons) > MAX_NAMES:
            raise BadInput(_TOO_MANY_NAMES)
    return reasons


_READERS: dict[type, Callable[[Any], Any]] = {
    Names: _names,
    GpuCounts: _gpus,
    DriverVersion: _driver,
    Megabytes: _megabytes,
    Options: _request,
    Reasons: _out,
}
