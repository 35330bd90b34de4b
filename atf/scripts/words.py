"""What the shell makes of a word, as far as that follows from the script and Slurm's variables."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from atf.slurm.environment import DEVICE_VARIABLES, PERCENTAGE

UNKNOWN = "\0"
"""Stands for text that only running something would tell. No shell's word can hold it."""
_MOST_CHARACTERS = 2**16
_MOST_WORDS = 4096
_SET_BY_SLURM = ("SLURM_", "SLURMD_", "SRUN_", *DEVICE_VARIABLES, PERCENTAGE)
_ARITHMETIC: Mapping[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul,
    "/": lambda a, b: int(a / b), "%": lambda a, b: a - b * int(a / b),
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
COMPARISONS = {"-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">=", "-eq": "==", "-ne": "!="}

Value = str | list[str] | None
"""None is unset."""


@dataclass
class Variables:
    job: Mapping[str, str]
    """Slurm's own. One that is not here is unset."""
    inherited: Mapping[str, str] = field(default_factory=dict)
    """The submitter's. One that is not here may yet be set, as by a file that is sourced."""
    arguments: Sequence[str] = ()
    own: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    assumed: dict[str, str] = field(default_factory=dict)
    """Those that were taken to be unset, with the default that the script gives them."""
    missed: set[str] = field(default_factory=set)
    """Slurm's that the script used, and that this job does not have."""

    def copy(self) -> Variables:
        return replace(self, own=dict(self.own), exported=set(self.exported))

    def get(self, name: str) -> Value:
        if name in self.own:
            return self.own[name]
        if name in ("@", "*"):
            return list(self.arguments)
        if name.isdecimal() and 0 < int(name) <= len(self.arguments):
            return self.arguments[int(name) - 1]
        if name.startswith(_SET_BY_SLURM):
            return self.job.get(name)
        return self.inherited.get(name, UNKNOWN)

    def text(self, name: str) -> str:
        value = self.get(name)
        return (value[0] if value and isinstance(value, list) else value) or ""  # type: ignore[return-value]

    def set(self, name: str, value: Value) -> None:
        is_huge = (
            sum(map(len, value or "")) > _MOST_CHARACTERS or len(value or "") > _MOST_CHARACTERS
        )
        self.own[name] = UNKNOWN if is_huge else value

    @property
    def changes(self) -> dict[str, str | None]:
        """How a command's environment differs from the one that the script began with."""
        passed = self.exported | self.job.keys()
        return {
            name: value
            for name, value in self.own.items()
            if value is None or (name in passed and isinstance(value, str))
            if not isinstance(value, list)
        }


def source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def fields(nodes: Sequence[Node], variables: Variables) -> list[str]:
    """The arguments that these words become. Patterns of file names stay as they are."""
    found: list[str] = []
    for node in nodes:
        current: str | None = None
        for piece in _pieces(node, variables, is_quoted=False):
            if piece is not None:
                current = (current or "") + piece
            elif current is not None:
                found.append(current)
                current = None
        found += [] if current is None else [current]
    return found if len(found) <= _MOST_WORDS else [UNKNOWN]


def joined(node: Node | None, variables: Variables) -> str:
    """A word that is not split, as on the right of an assignment."""
    pieces = _pieces(node, variables, is_quoted=True) if node else ()
    return "".join(" " if piece is None else piece for piece in pieces)


def number(node: Node, variables: Variables) -> int | None:
    """The value of an arithmetic expression."""
    if node.type == "parenthesized_expression":
        return number(node.named_children[0], variables)
    if node.type == "binary_expression":
        left, sign, right = node.children
        return calculated(number(left, variables), source(sign), number(right, variables))
    text = joined(node, variables)
    if text.isidentifier():
        text = variables.text(text) or "0"
    return integer(text)


def integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*-?(0|[1-9][0-9]{0,17})\s*", text) else None


def calculated(left: int | None, sign: str, right: int | None) -> int | None:
    if left is None or right is None or sign not in _ARITHMETIC or (sign in "/%" and not right):
        return None
    return int(_ARITHMETIC[sign](left, right))


def _pieces(node: Node, variables: Variables, *, is_quoted: bool) -> Iterator[str | None]:
    """None stands where one argument ends and the next may begin."""
    text = source(node)
    match node.type:
        case "word" | "number" | "variable_name" | "test_operator" | "regex" | "extglob_pattern":
            yield UNKNOWN if text.isdecimal() and node.children else re.sub(r"\\(.)", r"\1", text)
        case "raw_string":
            yield text[1:-1]
        case "string":
            yield from _in_quotes(node, variables)
        case "concatenation" | "command_name":
            for child in node.children:
                yield from _pieces(child, variables, is_quoted=is_quoted)
        case "arithmetic_expansion" if len(node.named_children) == 1:
            value = number(node.named_children[0], variables)
            yield UNKNOWN if value is None else str(value)
        case "brace_expression" if not is_quoted:
            first, last = (integer(source(each)) for each in node.named_children)
            is_plain = first is not None and last is not None and 0 <= last - first < _MOST_WORDS
            for each in map(str, range(first or 0, (last or 0) + 1)) if is_plain else [UNKNOWN]:
                yield from (each, None)
        case "simple_expansion" | "expansion":
            for at, element in enumerate(_expanded(node, variables)):
                yield from [None] * bool(at)
                parts = [element] if is_quoted else re.split(r"(\s+)", element)
                for part in parts if is_quoted else filter(None, parts):
                    yield None if part.isspace() and not is_quoted else part
        case _:
            yield UNKNOWN if node.is_named else text


def _in_quotes(node: Node, variables: Variables) -> Iterator[str | None]:
    text, at = node.text or b"", 1
    expansions = [child for child in node.named_children if child.type != "string_content"]
    if not expansions:
        yield ""
    for child in [*expansions, None]:
        # The parser counts the blanks before an expansion as part of it.
        blanks = len(source(child)) - len(source(child).lstrip()) if child else 0
        end = child.start_byte - node.start_byte + blanks if child else len(text) - 1
        if literal := text[at:end].decode(errors="replace"):
            yield re.sub(r'\\(?:([$`"\\])|\n)', lambda match: match[1] or "", literal)
        if child:
            yield from _pieces(child, variables, is_quoted=True)
            at = child.end_byte - node.start_byte


def _expanded(node: Node, variables: Variables) -> list[str]:
    form = re.fullmatch(
        r"\$\{?(?P<count>#(?=\w))?(?P<name>\w+|[@*])(?:\[(?P<index>[@*]|\d{1,6})\])?"
        r"(?:(?P<colon>:?)(?P<sign>[-=?+]).*|(?P<cut>%%|##)(?P<pattern>\W\*|\*\W|\\\W\*))?\}?",
        source(node).strip(),
        re.DOTALL,
    )
    if not form:
        return [UNKNOWN]
    name, value = form["name"], variables.get(form["name"])
    values = [] if value is None else [value] if isinstance(value, str) else value
    if name not in "@*" and form["index"] not in ("@", "*"):
        index = int(form["index"] or 0)
        values = [UNKNOWN] if UNKNOWN in values[: index + 1] else values[index : index + 1]
    if form["count"]:
        return [str(len(values)) if form["index"] and UNKNOWN not in values else UNKNOWN]
    if form["cut"] and UNKNOWN not in "".join(values):
        mark = form["pattern"].strip("*")[-1:] or "*"
        if form["pattern"].endswith("*") == (form["cut"] == "%%"):
            return [it.split(mark)[0 if form["cut"] == "%%" else -1] for it in values]
    if form["cut"]:
        return [UNKNOWN]
    if form["sign"] in (None, "?"):
        variables.missed.update([name] * (value is None and name not in variables.own))
        return values
    is_assumed = value == UNKNOWN and name not in variables.own
    is_set = not is_assumed and (any(values) if form["colon"] else value is not None)
    if is_set != (form["sign"] == "+"):
        return values if is_set else []
    other = "".join(joined(child, variables) for child in node.named_children[1:])
    variables.assumed.update({name: other} if is_assumed else {})
    if form["sign"] == "=":
        variables.set(name, other)
    return [other]
