"""`--atf-like=DIR`: every test runs on one twin of the site whose files are in DIR."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from atf.errors import AtfError, BadInput
from atf.plugin.options import options_of
from atf.plugin.session import SHAPE_FOR, clusters_of

if TYPE_CHECKING:
    from atf.sandbox.twin import Twin

TWIN: pytest.StashKey[Twin] = pytest.StashKey()
_ACCEPTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "test a sandbox twin of the site whose slurm.conf and gres.conf are in this folder"
    parser.getgroup("atf").addoption("--atf-like", metavar="DIR", help=text)


def site_folder(config: pytest.Config) -> Path | None:
    """The folder that the run rehearses, if it does."""
    typed = config.getoption("atf_like")
    if typed == "":  # as from an unset variable; it must not fall back to the real cluster
        raise pytest.UsageError("--atf-like needs a folder")
    return config.invocation_params.dir / Path(typed).expanduser() if typed else None


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (folder := site_folder(config)):
        return
    from atf.sandbox.twin import twin_of

    if options_of(config).cluster == "attach":
        raise pytest.UsageError("--atf-like builds a sandbox, so --atf-cluster cannot be attach")
    try:
        config.stash[TWIN] = twin = twin_of(folder)
    except BadInput as error:
        raise pytest.UsageError(f"--atf-like: {error}") from None
    config.stash[SHAPE_FOR] = lambda needs: twin.shape


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"atf twin of: {site_folder(config)}"] if TWIN in config.stash else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Tests would pass a rejected node by, as long as another one suits them."""
    __tracebackhide__ = True
    config = item.config
    if TWIN not in config.stash or _ACCEPTED in config.stash or not item.get_closest_marker("atf"):
        return
    from atf.sandbox.twin import require_accepted

    try:
        require_accepted(clusters_of(config).given_cluster().slurm)
    except AtfError as error:
        item.session.shouldfail = "atf: the twin does not come up on this Slurm"
        raise error.with_traceback(None) from None
    config.stash[_ACCEPTED] = True


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if twin := terminalreporter.config.stash.get(TWIN, None):
        terminalreporter.section("atf: left out of the twin", "-")
        for line in twin.left_out:
            terminalreporter.write_line(line)
