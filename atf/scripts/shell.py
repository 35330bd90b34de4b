"""Follows a script's text, without running any of it, to each srun and the options that it gets.

An ordinary command is taken to succeed. Where a condition cannot be known, both ways are followed,
and a variable on which they differ becomes unknown.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from atf.scripts import words
from atf.scripts.script import CannotTell
from atf.scripts.words import UNKNOWN, Variables, source

MOST_STEPS = 256
_MOST_COMMANDS = 200_000
_LANGUAGE = Language(tree_sitter_bash.language())
_SRUN = re.compile(r"(?<![\w.-])srun(?![\w.-])")
# Commands that run their arguments, each with a pattern for the words that are their own.
_PREFIXES = {
    "time": r"-\w+", "exec": r"-\w", "command": r"-p", "nohup": r"--", "nice": r"-?\w*\d+|-n",
    "stdbuf": r"-\S+", "timeout": r"-\S+|[\d.]+[smhd]?|[A-Z]+", "builtin": r"--",
}  # fmt: skip
_SHELLS = ("bash", "sh", "zsh", "dash")
_SETUP = re.compile(r"module|ml|source|\.|conda|mamba|micromamba|spack|pyenv|eval")
_ONLY_MENTION = ("echo", "printf", "which", "type", "command", "logger", "grep", "man", "pkill")
_READERS = ("read", "mapfile", "readarray", "getopts")


@dataclass(frozen=True)
class Call:
    """One command, as the shell would start it."""

    line: int
    words: Sequence[str]
    text: str
    changes: Mapping[str, str | None]
    """To the environment. None unsets a variable."""
    is_certain: bool = True
    is_background: bool = False
    missed: frozenset[str] = frozenset()
    """Variables of Slurm's that it names, and that the job does not have."""

    @property
    def name(self) -> str:
        return PurePath(self.words[0].replace(UNKNOWN, "?")).name


@dataclass
class Course:
    calls: list[Call] = field(default_factory=list)
    passed_over: list[Call] = field(default_factory=list)
    """`module`, `source` and their like."""
    assumed: dict[str, str] = field(default_factory=dict)
    cut_short: list[int] = field(default_factory=list)
    """The lines of srun that have a blank after their backslash."""


class _Leave(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, how: str) -> None:
        self.how = how


def follow(text: str, variables: Variables) -> Course:
    """Raises CannotTell if an srun is out of reach."""
    walk = _Walk(variables)
    try:
        walk.script(text)
    except RecursionError:
        raise CannotTell(walk.line, "the script nests too deeply") from None
    return walk.course


def follow_program(program: Sequence[str], variables: Variables) -> Course:
    """Through the `env` and `bash -c` that may stand before a task's own program."""
    walk = _Walk(variables)
    walk.call(list(program), "")
    return walk.course


class _Walk:
    def __init__(self, variables: Variables) -> None:
        self.course = Course(assumed=variables.assumed)
        self.line = 0
        self._variables = variables
        self._functions: dict[str, Node] = {}
        self._is_certain, self._is_background, self._is_nested = True, False, False
        self._commands = self._steps = 0

    def script(self, text: str) -> None:
        # The parser would take a backslash and a blank at a line's end for a continued line.
        text = re.sub(r"(?m)(?<= )\\[ \t]+$", "' '", text)
        self._until("exit", lambda: self._run(Parser(_LANGUAGE).parse(text.encode()).root_node))

    def call(self, argv: list[str], text: str) -> bool | None:
        """Whether the command succeeds, if that is known."""
        argv = self._unwrapped(argv)
        if not argv:
            return True
        state = self._is_certain, self._is_background, frozenset(self._variables.missed)
        call = Call(self.line, argv, text, self._variables.changes, *state)
        name, rest = call.name, argv[1:]
        if name in self._functions:
            self._call_function(self._functions[name], rest)
        elif name in ("exit", "return", "break", "continue"):
            raise _Leave(name)
        elif name in ("true", "false", ":"):
            return name != "false"
        elif name in _SHELLS and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[-2]):
            self._apart(lambda: self._nested(rest[-1]))
        elif name == "eval" and _SRUN.search(" ".join(rest)):
            self._nested(" ".join(rest))
        elif name in _READERS:
            self._forget([word for word in rest if word.isidentifier()])
        elif name == "shift":
            self._variables.arguments = self._variables.arguments[1:]
        elif _SETUP.fullmatch(name):
            self.course.passed_over.append(call)
        elif name != "srun" and name not in _ONLY_MENTION and self._hides_srun(argv, text):
            raise CannotTell(self.line, f"another command starts its srun: {text}")
        else:
            self._add(call)
        return None

    def _add(self, call: Call) -> None:
        self.course.calls.append(call)
        self._steps += call.name == "srun"
        if self._steps > MOST_STEPS:
            raise CannotTell(self.line, f"the script has more than {MOST_STEPS} steps")
        if call.name == "srun" and call.words[-1] == " ":
            self.course.cut_short.append(self.line)

    def _hides_srun(self, argv: list[str], text: str) -> bool:
        if argv[0] == UNKNOWN and re.search(r"srun|launch", text.split()[0] if text else "", re.I):
            return True
        return any(_SRUN.match(word) or word.endswith("/srun") for word in argv[1:])

    def _unwrapped(self, argv: list[str]) -> list[str]:
        while argv and (name := PurePath(argv[0].replace(UNKNOWN, "?")).name) in (
            *_PREFIXES,
            "env",
        ):
            if argv[:2] == ["command", "-v"]:
                break
            argv = argv[1:]
            while name != "env" and argv and re.fullmatch(_PREFIXES[name], argv[0]):
                argv = argv[1:]
            while name == "env" and argv:
                setting = re.match(r"(?:-u|--unset=?)(\w*)$|(\w+)=(.*)", argv[0], re.DOTALL)
                if not setting:
                    break
                is_split = setting[1] == "" and len(argv) > 1
                variable = argv[1] if is_split else setting[1] or setting[2]
                self._variables.set(variable, setting[3])
                self._variables.exported.add(variable)
                argv = argv[1 + is_split :]
        return argv

    def _run(self, node: Node) -> bool | None:
        self._commands += 1
        if self._commands > _MOST_COMMANDS:
            raise CannotTell(self.line, "the script goes on for too long to follow")
        if not self._is_nested:
            self.line = node.start_point.row + 1
        is_broken = node.type == "ERROR" or any(child.is_missing for child in node.children)
        if is_broken or (node.type == "command" and node.has_error):
            self._unreadable(node)
            return None
        # The methods named `_on_...` are found by the parser's name for the node.
        handler: Callable[[Node], bool | None] | None = getattr(self, f"_on_{node.type}", None)
        return handler(node) if handler else self._block(node.children)

    def _unreadable(self, node: Node) -> None:
        if _SRUN.search(re.sub(r"(?m)^\s*#.*", "", source(node))):
            raise CannotTell(self.line, "the shell's syntax cannot be read from here on")
        self._forget(re.findall(r"(\w+)\+?=", source(node)))

    def _block(self, nodes: Sequence[Node]) -> bool | None:
        status, outer = None, self._is_background
        for node in nodes:
            if node.is_named and node.type != "comment":
                is_sent = node.next_sibling is not None and node.next_sibling.type == "&"
                self._is_background = outer or is_sent
                try:
                    status = self._run(node)
                finally:
                    self._is_background = outer
        return status

    def _on_redirected_statement(self, node: Node) -> bool | None:
        body = node.child_by_field_name("body")
        # The parser takes the arguments that follow a redirection for more of its targets.
        redirects = node.children_by_field_name("redirect")
        more = [it for each in redirects for it in each.children_by_field_name("destination")[1:]]
        if body and body.type == "command" and not body.has_error:
            return self._on_command(body, more)
        return self._run(body) if body else None

    def _on_command(self, node: Node, more: Sequence[Node] = ()) -> bool | None:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        self._substitutions(node)
        self._variables.missed.clear()
        argv = words.fields([*parts, *more], self._variables)
        outer = self._variables
        settings = [child for child in node.children if child.type == "variable_assignment"]
        if settings or "env" in argv[:3]:  # they hold for this command alone
            self._variables = outer.copy()
        try:
            for setting in settings:
                self._variables.exported.add(self._assign(setting))
            return self.call(argv, " ".join(source(node).replace("\\\n", " ").split()))
        finally:
            self._variables = outer

    def _substitutions(self, node: Node) -> None:
        """Follows `$(srun ...)`, which starts a step like any other."""
        for child in node.named_children:
            if not _SRUN.search(source(child)):
                continue
            if child.type in ("command_substitution", "process_substitution"):
                self._on_subshell(child)
            else:
                self._substitutions(child)

    def _on_variable_assignment(self, node: Node) -> bool:
        self._substitutions(node)
        self._assign(node)
        return True

    def _assign(self, node: Node) -> str:
        variables, value = self._variables, node.child_by_field_name("value")
        name, is_element, _ = source(node.children[0]).partition("[")
        before = variables.get(name) if node.children[1].type == "+=" else None
        if is_element:
            variables.set(name, UNKNOWN)
        elif value and value.type == "array":
            items = [item for item in value.named_children if item.type != "comment"]
            earlier = [before] if isinstance(before, str) else before or []
            variables.set(name, [*earlier, *words.fields(items, variables)])
        else:
            variables.set(
                name, variables.text(name) * bool(before) + words.joined(value, variables)
            )
        return name

    def _on_declaration_command(self, node: Node) -> bool:
        self._substitutions(node)
        flags = [source(child) for child in node.named_children if child.type == "word"]
        for child in node.named_children:
            if child.type == "variable_assignment":
                name = self._assign(child)
            else:
                name, has_value, value = words.joined(child, self._variables).partition("=")
                if has_value:
                    self._variables.set(name, value)
            if "-x" in flags or (node.children[0].type == "export" and "-n" not in flags):
                self._variables.exported.add(name)
        return True

    def _on_unset_command(self, node: Node) -> bool:
        for name in words.fields(node.named_children, self._variables):
            if UNKNOWN in name and "SLURM" in source(node):
                raise CannotTell(
                    self.line, f"which of Slurm's variables this unsets: {source(node)}"
                )
            self._variables.set(name, None)
        return True

    def _on_function_definition(self, node: Node) -> bool:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        self._functions.update({source(name): body} if name and body else {})
        return True

    def _call_function(self, body: Node, arguments: list[str]) -> None:
        variables, outer = self._variables, self._variables.arguments
        hidden = re.findall(r"\blocal\s+(?:-\w+\s+)*(\w+)", source(body))
        before = {name: variables.get(name) for name in hidden}
        variables.arguments = arguments
        self._until("return", lambda: self._run(body))
        self._variables.arguments = outer
        self._variables.own.update(before)

    def _on_subshell(self, node: Node) -> None:
        self._apart(lambda: self._block(node.children))

    def _on_pipeline(self, node: Node) -> None:
        for child in node.named_children:
            self._apart(lambda child=child: self._run(child))  # type: ignore[misc]

    def _on_negated_command(self, node: Node) -> bool | None:
        status = self._block(node.children)
        return None if status is None else not status

    def _on_list(self, node: Node) -> bool | None:
        left, right = node.named_children[0], node.named_children[-1]
        status, is_and = self._run(left), any(child.type == "&&" for child in node.children)
        if status is None and not re.match(r"\[|test\b|!|\(\(|grep\b|command -v", source(left)):
            status = True
        if status is None:
            self._either(lambda: self._run(right), lambda: None)
            return None
        return self._run(right) if status == is_and else status

    def _on_if_statement(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        self._branch([node, *clauses])

    def _branch(self, clauses: Sequence[Node]) -> None:
        if not clauses:
            return
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((at for at, child in enumerate(parts) if child.type == "then"), 0)
        status = self._block(parts[:then]) if then else True
        ways = (lambda: self._block(parts[then:]), lambda: self._branch(clauses[1:]))
        if status is None:
            self._either(*ways)
        else:
            ways[not status]()

    def _on_case_statement(self, node: Node) -> None:
        value = words.joined(node.child_by_field_name("value"), self._variables)
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            body = [child for child in item.children if child not in patterns]
            if UNKNOWN in value:
                self._either(lambda body=body: self._block(body), lambda: None)  # type: ignore[misc]
            elif any(fnmatch.fnmatch(value, words.joined(it, self._variables)) for it in patterns):
                self._block(body)
                return

    def _on_test_command(self, node: Node) -> bool | None:
        return self._holds(node.named_children[0]) if len(node.named_children) == 1 else None

    def _holds(self, node: Node) -> bool | None:
        signs = [source(sign) for sign in node.children_by_field_name("operator")]
        texts = [words.joined(child, self._variables) for child in node.children]
        if node.type == "unary_expression" and signs in (["-z"], ["-n"]):
            return None if UNKNOWN in texts[-1] else bool(texts[-1]) == (signs == ["-n"])
        if node.type != "binary_expression" or len(texts) != 3 or UNKNOWN in "".join(texts):
            return None
        left, sign, right = texts
        if sign in ("=", "==", "!="):
            return fnmatch.fnmatch(left, right) == (sign != "!=")
        sign = words.COMPARISONS.get(sign, "")
        result = words.calculated(words.integer(left), sign, words.integer(right))
        return None if result is None else bool(result)

    def _on_for_statement(self, node: Node) -> None:
        name = source(node.children[1])
        values = words.fields(node.children_by_field_name("value"), self._variables)
        is_known = not re.search(rf"[{UNKNOWN}*?{{]", "".join(values)) and " in " in source(node)
        self._loop(node, name, values if is_known else None)

    def _on_c_style_for_statement(self, node: Node) -> None:
        start, test, update = map(node.child_by_field_name, ("initializer", "condition", "update"))
        if not (start and start.type == "variable_assignment" and test and update):
            return self._loop(node, "", None)
        name, value = source(start.children[0]), start.child_by_field_name("value")
        first = words.number(value, self._variables) if value else None
        bound = re.match(rf"{name}\s*<(=?)", source(test))
        last = words.number(test.children[-1], self._variables) if bound else None
        if not bound or first is None or last is None or source(update).strip("+") != name:
            return self._loop(node, name, None)
        numbers = range(first, min(last + bool(bound[1]), first + MOST_STEPS + 1))
        return self._loop(node, name, list(map(str, numbers)))

    def _on_while_statement(self, node: Node) -> None:
        self._block(node.children_by_field_name("condition"))
        self._loop(node, "", None)

    def _loop(self, node: Node, name: str, values: Sequence[str] | None) -> None:
        """Of a loop whose rounds cannot be known, one is followed."""
        body = node.child_by_field_name("body") or node.children[-1]

        def once(value: str) -> None:
            self._variables.set(name, value)
            self._until("continue", lambda: self._run(body))

        if values is None:
            self._forget(re.findall(r"(\w+)(?:\+=|\+\+|=\$\(\()", source(body)))
            self._either(lambda: self._until("break", lambda: once(UNKNOWN)), lambda: None)
        else:
            self._until("break", lambda: list(map(once, values)))

    def _on_compound_statement(self, node: Node) -> bool | None:
        if node.children[0].type != "((":
            return self._block(node.children)
        result = words.number(node.named_children[0], self._variables)
        self._forget(re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))", source(node)))
        return None if result is None else bool(result)

    def _either(self, *ways: Callable[[], object]) -> None:
        before, was_certain = self._variables, self._is_certain
        self._is_certain, ends = False, []
        for way in ways:
            self._variables = before.copy()
            try:
                way()
                ends.append(self._variables)
            except _Leave:
                continue
        self._variables, self._is_certain = before, was_certain
        for name in {name for end in ends for name in end.own}:
            values = [end.get(name) for end in ends]
            before.own[name] = values[0] if values.count(values[0]) == len(ends) else UNKNOWN
        before.exported.update(*(end.exported for end in ends))

    def _apart(self, action: Callable[[], object]) -> None:
        outer = self._variables
        self._variables = outer.copy()
        try:
            self._until("exit", action)
        finally:
            self._variables = outer

    def _nested(self, text: str) -> None:
        outer, self._is_nested = self._is_nested, True
        try:
            self.script(text.replace(UNKNOWN, "$(?)"))
        finally:
            self._is_nested = outer

    def _until(self, how: str, action: Callable[[], object]) -> None:
        try:
            action()
        except _Leave as leave:
            if how not in (leave.how, "exit"):
                raise

    def _forget(self, names: Sequence[str]) -> None:
        self._variables.own.update(dict.fromkeys(names, UNKNOWN))
