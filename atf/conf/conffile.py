"""The syntax that Slurm's configuration files share: `Key=value`, comments and includes."""

from __future__ import annotations

import codecs
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from atf.errors import BadInput
from atf.slurm import hostlist

MAX_BYTES = 32 * 2**20
"""The most text that a file and its includes may hold together."""
MAX_FILES = 1000
"""The most files that one file may include, directly or not."""
MAX_DEPTH = 50
MAX_NAMES = 1_000_000
"""The most names that all the lists of a file may stand for together."""

_LIST_KEYS = {"file", "files", "multiplefiles", "nodename"}
_BLANK = " \t\r\n\v\f"
_PAIR = re.compile(r'\s*([\w.]+)\s*[-*+/]?=\s*(?:"([^"]*)"(?=\s|$)|(\S+))', re.ASCII)
_INCLUDE = re.compile(r"include\s+(\S+)(.*)", re.ASCII | re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]|\\.?)*", re.DOTALL)
_LOOKALIKE = re.compile(r"[\xa0\u2000-\u200b\u202f\ufeff]|(?<==)[\u2018\u201c]")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


@dataclass(frozen=True, order=True)
class Place:
    """Where something stands in a file."""

    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class Malformed(BadInput):
    """A line that Slurm cannot use either, as against a file that is merely out of our reach."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(f"{place}: {problem}")
        self.place = place
        self.problem = problem


@dataclass(frozen=True)
class Line:
    """One logical line. Keys are as typed; Slurm ignores their case."""

    pairs: tuple[tuple[str, str], ...]
    place: Place

    @property
    def kind(self) -> str:
        """The first key, in lower case."""
        return self.pairs[0][0].lower()

    def require_single(self) -> None:
        """Only the lines that describe a node, a partition or a device take several keys."""
        if len(self.pairs) > 1:
            first, second = self.pairs[0][0], self.pairs[1][0]
            raise Malformed(self.place, f"{second}= cannot follow {first}= on one line")


def read(path: Path, *, cluster_name: str = "") -> list[Line]:
    """The lines of a file that say something, with its includes in their places."""
    return list(_Reader(path.parent, cluster_name).lines(path, ()))


def names(text: str, place: Place) -> list[str]:
    """Expand a bracket list, blaming `place` if it cannot be."""
    try:
        return hostlist.expand(text)
    except hostlist.TooManyNames as error:
        raise BadInput(f"{place}: {error}") from None
    except BadInput as error:
        raise Malformed(place, str(error)) from None


def printable(text: str) -> str:
    """A file's or a cluster's text must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Reader:
    def __init__(self, folder: Path, cluster_name: str) -> None:
        self._folder = folder
        self._cluster_name = cluster_name
        self._files = 0
        self._bytes = 0
        self._names = 0

    def lines(self, path: Path, includers: tuple[Place, ...]) -> Iterator[Line]:
        for number, text in _logical_lines(self._text(path, includers)):
            place = Place(path, number)
            if include := _INCLUDE.fullmatch(text):
                if include[2].strip(_BLANK):
                    raise Malformed(place, "Include takes one file name, without spaces")
                chain = (*includers, place)
                yield from self.lines(self._included(include[1], chain), chain)
            elif pairs := _pairs(text, place):
                for key, value in pairs:
                    self._take_note(key.lower(), value, place)
                yield Line(pairs, place)

    def _take_note(self, key: str, value: str, place: Place) -> None:
        if key == "clustername":
            self._cluster_name = value.lower()
        elif key in _LIST_KEYS:
            self._names += len(names(value, place))
            if self._names > MAX_NAMES:
                raise BadInput(f"{place}: the lists pass {MAX_NAMES:,} names, which is the limit")

    def _included(self, name: str, chain: tuple[Place, ...]) -> Path:
        path = self._folder / name.replace("%c", self._cluster_name)
        if "*" in name:
            raise Malformed(chain[-1], "Include takes no wildcard; name each file on its own line")
        if Path(name).is_absolute() and chain[-1].path.is_relative_to(self._folder):
            path = self._copy_of(path, chain[-1].path)
        if any(_same_file(path, place.path) for place in chain):
            loop = " -> ".join([*map(str, chain), str(path)])
            raise BadInput(f"the Include lines form a loop: {loop}")
        self._files += 1
        if self._files > MAX_FILES or len(chain) > MAX_DEPTH:
            limits = f"{MAX_FILES:,} files, {MAX_DEPTH} deep"
            raise BadInput(f"{chain[-1]}: too many Include lines; the limit is {limits}")
        return path

    def _copy_of(self, path: Path, includer: Path) -> Path:
        """In a copy of /etc/slurm, `Include /etc/slurm/nodes.conf` means the copy's file."""
        if path.is_relative_to(self._folder.absolute()):
            return path
        if _is_file(path) and not any(_is_file(above / "slurm.conf") for above in path.parents):
            return path
        copies = (self._folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
        return next((copy for copy in copies if _is_file(copy) and copy != includer), path)

    def _text(self, path: Path, includers: tuple[Place, ...]) -> str:
        subject = f"{path}, included at {includers[-1]}" if includers else str(path)
        try:
            # A pipe or a device could keep us waiting for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise BadInput(f"cannot read {subject}: it is not a regular file")
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise BadInput(f"cannot read {subject}: {error.strerror}") from None
        self._bytes += len(data)
        if self._bytes > MAX_BYTES:
            raise BadInput(f"cannot read {subject}: the limit is {MAX_BYTES >> 20} MiB in all")
        if b"\0" in data:
            raise Malformed(Place(path, 1), "this is not plain text; save it as UTF-8, not UTF-16")
        if data.startswith(codecs.BOM_UTF8):
            raise Malformed(
                Place(path, 1), "Slurm cannot read the byte-order mark; save the file without it"
            )
        if b"\r" in data.rstrip() and b"\n" not in data:
            raise Malformed(Place(path, 1), "the lines end in CR alone; Slurm needs LF or CRLF")
        return data.decode(errors="replace")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


def _same_file(one: Path, other: Path) -> bool:
    return _is_file(one) and one.samefile(other)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines without their comments, continued ones joined, each with its first line's number."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        if "#" in line:
            line = line[: _BEFORE_COMMENT.match(line).end()]  # type: ignore[union-attr]
        line = line.rstrip(_BLANK)
        if (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
        else:
            yield number - len(parts), _ESCAPE.sub(r"\1", "".join([*parts, line]))
            parts.clear()


def _pairs(text: str, place: Place) -> tuple[tuple[str, str], ...]:
    pairs = []
    position = 0
    while match := _PAIR.match(text, position):
        pairs.append((match[1], match[2] or match[3] or ""))
        position = match.end()
    if lookalike := _LOOKALIKE.search(text):
        raise Malformed(place, f"{lookalike[0]!a} looks like a space or a quote, but not to Slurm")
    if rest := text[position:].strip(_BLANK):
        if _INCLUDE.fullmatch(rest):
            raise Malformed(place, "Include must stand at the very start of its line")
        raise Malformed(place, f"expected Key=value, found {rest[:60]!a}")
    return tuple(pairs)
