"""`--atf-like=DIR`: every test runs on one twin of the site whose files are in DIR.

It is not in atf/sandbox, which the plugin imports.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from atf.cluster.provider import Provider
from atf.errors import AtfError, BadInput, CannotRun, CouldNotCheck, NotApplicable, Wrong
from atf.plugin.clusters import Clusters, clusters_of
from atf.plugin.collect import is_check
from atf.plugin.options import path, setting

if TYPE_CHECKING:
    from atf.sandbox.twin_gaps import Gap

_GAPS: pytest.StashKey[list[Gap]] = pytest.StashKey()
_ACCEPTED = pytest.StashKey[bool]()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not (folder := path(config, "like")):
        return
    from atf.conf.siteconf import SiteConf
    from atf.sandbox.twin import likeness

    if setting(config, "cluster") == "attach":
        raise pytest.UsageError("--atf-like builds a sandbox, so --atf-cluster cannot be attach")
    try:
        site = SiteConf.read(folder)
        twin, gaps = likeness(site, with_database=site.slurm.has_database and _has_database())
    except BadInput as error:
        raise pytest.UsageError(f"--atf-like: {error}") from None
    config.stash[_GAPS] = gaps
    clusters_of(config).twin, clusters_of(config).left_out = twin, [gap.what for gap in gaps]


def _has_database() -> bool:
    """Whether a sandbox can have one without a download."""
    from atf.sandbox import cache, database, programs

    is_here = programs.locate(programs.usual_folders(), ["mariadbd"])
    with contextlib.suppress(AtfError):
        if (is_here or cache.cache_folder(cache.ACCOUNTING).is_dir()) and (
            found := programs.find()
        ):
            return bool(database.provide(found))
    return False


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A skip must not blame the site for what the twin lacks."""
    if call.excinfo and isinstance(error := call.excinfo.value, NotApplicable):
        gaps = item.config.stash.get(_GAPS, [])
        if gap := next((gap for gap in gaps if gap.may_cause(str(error))), None):
            what = gap.what.partition(": ")[0]
            error.args = (f"the twin cannot tell, since it leaves out {what}: {error}",)
    return (yield)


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
        require_accepted(_started(clusters_of(config)).slurm)
    except AtfError as error:
        item.session.shouldfail = "the twin does not come up on this Slurm"
        raise error.with_traceback(None) from None
    config.stash[_ACCEPTED] = True


def _started(clusters: Clusters) -> Provider:
    """If a plain sandbox starts here and the twin does not, the site's files are why."""
    from atf.sandbox.provider import Sandbox

    try:
        return clusters.given_cluster()
    except CannotRun as error:
        with contextlib.suppress(CouldNotCheck), Sandbox():
            raise Wrong(
                f"this Slurm does not start with the site's configuration: {error}",
                cure="Mend what the daemon's words name. `atf doctor --conf` reads the same files.",
            ) from None
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if (clusters := clusters_of(terminalreporter.config)).twin:
        terminalreporter.section("atf: left out of the twin", "-")
        for line in clusters.left_out:
            terminalreporter.write_line(line)
