"""`atf test`: pytest on the acceptance suite that comes with atf, from any folder."""

from __future__ import annotations

import configparser
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import tomli

from atf.errors import BadInput
from atf.plugin.options import OPTIONS, flag
from atf.sandbox.cache import cache_folder
from atf.suite import is_in_suite, suite_folder

# In pytest's order, each with the tables or sections that it reads there.
_INI_FILES = {
    "pytest.toml": ("pytest",),
    ".pytest.toml": ("pytest",),
    "pytest.ini": ("pytest",),
    ".pytest.ini": ("pytest",),
    "pyproject.toml": ("tool.pytest.ini_options", "tool.pytest"),
    "tox.ini": ("pytest",),
    "setup.cfg": ("tool:pytest",),
}
TAKES_A_VALUE = {
    *("--ignore", "--deselect", "--rootdir", "--confcutdir", "--basetemp", "-c", "-k", "-m"),
    *("-n", "-o", "-p"),
    *(flag(name) for name, (takes, _) in OPTIONS.items() if takes),
}
_BRIEF = ("-q", "--tb=no", "-rN", "--disable-warnings", "-oconsole_output_style=classic")
# `python -m` would let any file of the current folder stand in for a module.
_PYTEST = "import sys; sys.path[0] = sys.argv.pop(1); import pytest; sys.exit(pytest.main())"


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [("-m smoke", "the quick acceptance only; -k WORDS selects by name")]
        rows += [("-v", "show each test, and each failure in full")]
        rows += [
            (f"{flag(name)}={takes.rstrip('.')}".rstrip("="), text)
            for name, (takes, text) in OPTIONS.items()
        ]
        formatter.write("\n")
        for option, text in rows:
            formatter.write(f"{option:<25}{text}\n")


@click.command(
    "test",
    cls=_Command,
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
)
@click.argument("arguments", metavar="[TESTS]", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(context: click.Context, arguments: tuple[str, ...]) -> None:
    """Run the acceptance suite, or these tests. Also takes pytest's options."""
    if "-h" in arguments:  # click would find it inside any word, such as -kshard
        click.echo(context.get_help())
        return
    os.execv(sys.executable, pytest_command(arguments))


def pytest_command(arguments: Sequence[str]) -> list[str]:
    suite, here = suite_folder(), Path.cwd()
    resolved, tests = [], []
    for before, argument in zip(("", *arguments), arguments, strict=False):
        test = None if before in TAKES_A_VALUE else _as_test(argument, suite)
        resolved.append(test or argument)
        tests += [Path(test.partition("::")[0]).resolve()] if test else []
    own = [path for path in tests if not is_in_suite(path)]
    argv = [sys.executable, "-c", _PYTEST, str(here) if own else sys.path[0]]
    argv += ["-p", "atf.plugin", "--atf-command", "--import-mode=importlib"]
    argv += ["-o", f"cache_dir={cache_folder().with_name('pytest')}"]
    argv += ["-ra"] if _wants_detail(arguments) else _BRIEF
    # A test's id has its file only if that lies below the root.
    argv.append(f"--rootdir={os.path.commonpath([suite.parent, *own])}")
    if any(path.is_relative_to(here) for path in own):
        ini = next((name for name in _INI_FILES if Path(name).is_file()), os.devnull)
        argv += ["-c", ini, f"--confcutdir={here}"]
    else:
        folders = (path if path.is_dir() else path.parent for path in own)
        argv += ["-c", os.devnull, f"--confcutdir={next(folders, suite)}"]
        argv += [] if any(each.startswith("-c") for each in arguments) else _own_settings()
    os.environ.pop("PYTHONOPTIMIZE", None)
    return [*argv, *resolved, *([] if tests else [str(suite)])]


def value_of(name: str, arguments: Sequence[str]) -> str | None:
    """What an option is set to, here or in the folder's pytest file."""
    words, found = [*_own_settings(), *arguments], None
    for word, after in zip(words, [*words[1:], ""], strict=True):
        key, _, value = word.partition("=")
        if key in (flag(name), f"atf_{name}"):
            found = after if word in TAKES_A_VALUE else value
    return found


def _wants_detail(arguments: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-[xsl]*v+[xsl]*|--verbose|--co|--collect-only", a) for a in arguments)


def _as_test(argument: str, suite: Path) -> str | None:
    """The argument, if it names tests: the user's own, or else a module of the suite."""
    path, separator, test = argument.partition("::")
    if not path or path.startswith("-"):
        return None
    for candidate in (Path(path), suite / path, suite.parent / path):
        is_module = candidate.suffix == ".py" and candidate.is_file()
        if is_module or (candidate.is_dir() and any(candidate.rglob("test_*.py"))):
            return f"{candidate}{separator}{test}"
    return argument if path.endswith(".py") else None  # for pytest to say that it is missing


def _own_settings() -> list[str]:
    """atf's settings, and nothing else, from the folder's pytest file. They may limit the run."""
    for name, sections in _INI_FILES.items():
        try:
            text = Path(name).read_text("utf-8-sig", "replace") if Path(name).is_file() else ""
            if not re.search(r"^\s*atf_\w+\s*[=:]|--atf-", text, re.MULTILINE):
                continue
            settings = next(filter(None, (_section(name, text, each) for each in sections)), {})
            added = settings.get("addopts", [])
            words = shlex.split(added) if isinstance(added, str) else added
        except (OSError, ValueError, configparser.Error) as error:
            raise BadInput(f"cannot read atf's settings in {name}: {error}") from None
        pairs = zip(("", *words), words, strict=False)
        argv = [
            word
            for before, word in pairs
            if word.startswith("--atf-")
            or (before.startswith("--atf-") and before in TAKES_A_VALUE)
        ]
        for key, value in settings.items():
            if key.startswith("atf_"):
                lines = value if isinstance(value, list) else [value]
                argv += ["-o", f"{key}=" + "\n".join(map(str, lines))]
        return argv
    return []


def _section(name: str, text: str, section: str) -> Mapping[str, Any]:
    if name.endswith(".toml"):
        table = tomli.loads(text)
        for key in section.split("."):
            table = table.get(key, {})
        return table
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return dict(parser[section]) if parser.has_section(section) else {}
