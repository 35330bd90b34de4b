"""`--atf-like=DIR`: every test runs on one twin of the site whose files are in DIR.

It is not in atf/sandbox, which the core imports.
"""

from __future__ import annotations

import pytest

from atf.errors import AtfError, BadInput
from atf.plugin.clusters import clusters_of
from atf.plugin.collect import is_check
from atf.plugin.options import path, setting

_ACCEPTED = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (folder := path(config, "like")):
        return
    from atf.sandbox.twin import twin_of

    if setting(config, "cluster") == "attach":
        raise pytest.UsageError("--atf-like builds a sandbox, so --atf-cluster cannot be attach")
    try:
        twin = twin_of(folder)
    except BadInput as error:
        raise pytest.UsageError(f"--atf-like: {error}") from None
    clusters_of(config).twin, clusters_of(config).left_out = twin.shape, list(twin.left_out)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [f"atf twin of: {path(config, 'like')}"] if clusters_of(config).twin else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Tests would pass a rejected node by, as long as another one suits them."""
    __tracebackhide__ = True
    config = item.config
    if not clusters_of(config).twin or _ACCEPTED in config.stash or not is_check(item):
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
    if (clusters := clusters_of(terminalreporter.config)).twin:
        terminalreporter.section("atf: left out of the twin", "-")
        for line in clusters.left_out:
            terminalreporter.write_line(line)
