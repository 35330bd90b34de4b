"""`atf test`: pytest on the acceptance suite that comes with atf, from any folder."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from atf.sandbox.fetch import cache_folder
from atf.suite import suite_folder

_INI_FILES = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")
_TAKES_A_PATH = ("--ignore", "--deselect", "--atf-like", "--atf-workdir", "--atf-report", "-k")


@click.command("test", context_settings={"ignore_unknown_options": True, "help_option_names": []})
@click.argument("arguments", metavar="[PYTEST ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Run the acceptance suite. Takes pytest's arguments, as in `atf test test_mps.py -m smoke`."""
    suite = suite_folder()
    resolved, names_tests = [], False
    for before, argument in zip(("", *arguments), arguments, strict=False):
        test = None if before in _TAKES_A_PATH else _as_test(argument, suite)
        resolved.append(test or argument)
        names_tests = names_tests or bool(test)
    # The user's own settings count, wherever the suite lies.
    ini = next((name for name in _INI_FILES if Path(name).is_file()), os.devnull)
    argv = [
        *(sys.executable, "-m", "pytest", "-ra", "-c", ini, "--import-mode=importlib"),
        *(f"--rootdir={suite.parent}", f"--confcutdir={Path.cwd()}"),
        *("-o", f"cache_dir={cache_folder().with_name('pytest')}"),
        *resolved,
        *([] if names_tests else [str(suite)]),
    ]
    os.execv(sys.executable, argv)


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
