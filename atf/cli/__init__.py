"""The `atf` command. Each subcommand is the `command` of the module named after it."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from atf.errors import AtfError

_EVERYDAY = ("test", "nightly", "why", "try", "doctor", "compare", "expect", "clean")


class _CouldNotRun(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    """Imports only the subcommand that was asked for, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name for name in names if not name.startswith("_"))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        width = max(map(len, names))
        for title, section in {
            "Everyday commands": [name for name in _EVERYDAY if name in names],
            "More commands": [name for name in names if name not in _EVERYDAY],
        }.items():
            commands = ((name.ljust(width), self.get_command(ctx, name)) for name in section)
            with formatter.section(title):
                formatter.write_dl([(n, c.get_short_help_str(66)) for n, c in commands if c])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AtfError as error:
            raise _CouldNotRun(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="slurm-atf")
def main() -> None:
    """Check that Slurm hands out GPUs and their shares correctly.

    Begin with `atf test -m smoke`, as an ordinary user on a login node.
    """
