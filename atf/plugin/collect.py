"""Which tests run, which of them are checks of a cluster, and how long those may take."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from atf.plugin.clusters import clusters_of
from atf.plugin.options import setting
from atf.suite import is_in_suite, suite_folder

_TEST_SECONDS = 180
# These options alone decide whether the tests with their marker run, whatever else is selected.
# Otherwise `-m smoke --atf-every-node` would pass without having visited a node.
_MODULES = {
    "atf_every_node": ["test_every_node.py"],
    "atf_expect": ["test_expected.py", "test_scripts.py"],
}
_SAMPLES = "test_each_kind.py"


def is_check(item: pytest.Item) -> bool:
    return item.get_closest_marker("atf") is not None


def _asked_for(config: pytest.Config) -> list[str]:
    site = clusters_of(config).site
    every_node = site.free_gpus or setting(config, "every_node")
    return ["atf_every_node"] * every_node + ["atf_expect"] * bool(site.expect)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    config = session.config
    named = [(config.invocation_params.dir / each.partition("::")[0]) for each in config.args]
    for module in (suite_folder() / name for each in _asked_for(config) for name in _MODULES[each]):
        if not any(module.is_relative_to(path.resolve()) for path in named):
            config.args.append(str(module))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    asked_for, spares_users = _asked_for(config), clusters_of(config).site.free_gpus
    selectable: list[pytest.Item] = []
    forced: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if "atf" in markers or "_atf_cluster" in getattr(item, "fixturenames", ()):
            item.add_marker("atf")
            _limit_time(item)
        may_delay = is_in_suite(item.path) and not markers & {"atf_reads_only", "atf_every_node"}
        is_covered = item.path == suite_folder() / _SAMPLES and "atf_every_node" in asked_for
        if (spares_users and may_delay) or is_covered:
            dropped.append(item)
        elif own := markers & _MODULES.keys():
            (forced if own.issubset(asked_for) else dropped).append(item)
        else:
            selectable.append(item)
    items[:] = selectable
    yield
    items += forced
    if dropped:
        config.hook.pytest_deselected(items=dropped)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(is_check, session.items)):
        clusters_of(session.config).prepare()


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    is_loud = config.getoption("verbose") >= 0 or config.getoption("atf_command")
    is_shown = is_loud and any(map(is_check, items))
    return [clusters_of(config).describe()] if is_shown else []


def _limit_time(item: pytest.Item) -> None:
    """The last resort against a hang. Waiting in a site's queue must not count as one."""
    config, clusters = item.config, clusters_of(item.config)
    if not config.pluginmanager.hasplugin("timeout") or item.get_closest_marker("timeout"):
        return
    if config.getoption("timeout") is None:
        queueing = 4 * clusters.site.queue_wait if clusters.is_attached else 0
        seconds = float(config.getini("timeout") or _TEST_SECONDS)
        # The other method, a thread, skips the clean-up and would leave jobs behind.
        item.add_marker(pytest.mark.timeout(seconds and seconds + queueing, method="signal"))
