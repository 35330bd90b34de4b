"""What a test asks for: `needs`, and the fixtures `cluster`, `node` and `nodes`."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest

import atf
from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.errors import NotApplicable
from atf.functions import context
from atf.jobs.cluster import Cluster
from atf.jobs.selection import choose_nodes, try_a_job
from atf.plugin.options import options_of
from atf.plugin.session import clusters_of, prepare
from atf.sandbox.provider import Sandbox

CLUSTER = pytest.StashKey[Cluster]()
"""On an item: the cluster that it was given."""
NODES = pytest.StashKey[list[Node]]()
"""On an item: the nodes that were chosen for its needs."""
WENT_WELL = pytest.StashKey[bool]()

_TEST_SECONDS = 180
_FUNCTION_API = re.compile(
    r"\b(module_tmp_path|require_(config|nodes|slurm|tty|auto|version)\w*|run_(command|job)\w*"
    r"|submit_job_sbatch)\b"
)


def needs(**what: Any) -> pytest.MarkDecorator:
    """Marks a test with what it needs of a cluster. `atf.cluster.needs.Needs` has the arguments."""
    Needs(**what)
    return pytest.mark.atf_needs.with_args(**what)


def needs_of(item: pytest.Item) -> Needs:
    layers = [marker.kwargs for marker in item.iter_markers("atf_needs")]
    return Needs.combine(layers)


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "atf: uses a Slurm cluster (set by itself)",
        "atf_needs(...): what a test needs of the cluster; write it as atf.needs(...)",
        "smoke: the seven quick checks of MPS",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    mark_as_ours(items)


def mark_as_ours(items: list[pytest.Item]) -> None:
    """Marks those that use a cluster, and limits their time."""
    for item in items:
        fixture = getattr(item, "fixturenames", ())
        if "_atf_cluster" in fixture or _uses_function_api(getattr(item, "module", None)):
            item.add_marker("atf")
            _limit_time(item)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("atf") for item in session.items):
        prepare(session.config)


@pytest.fixture(scope="module", autouse=True)
def _atf_module(request: pytest.FixtureRequest) -> Iterator[context.Module]:
    with context.in_module() as module:
        if _uses_function_api(getattr(request.node, "obj", None)):
            _ = module.tmp_path
        yield module


@pytest.fixture
def _atf_cluster(request: pytest.FixtureRequest, _atf_module: context.Module) -> Iterator[Cluster]:
    item, clusters = request.node, clusters_of(request.config)
    wanted = needs_of(item)
    if wanted.sandbox and not clusters.builds_shapes:
        raise NotApplicable(f"needs a sandbox of its own, for {wanted.sandbox}")
    wanted.require_version(clusters.version)
    provider = _atf_module.provider if _atf_module.is_running else clusters.provide(wanted)
    item.stash[CLUSTER] = cluster = Cluster(provider)
    if item.get_closest_marker("atf_needs") or {"node", "nodes"} & set(request.fixturenames):
        item.stash[NODES] = choose_nodes(provider, wanted)
    if not isinstance(provider, Sandbox):
        try_a_job(provider, next(iter(item.stash.get(NODES, [])), None))
    yield cluster
    cluster._roster.abandon()
    if not item.stash.get(WENT_WELL, False):
        clusters.discard(provider)


@pytest.fixture
def cluster(_atf_cluster: Cluster) -> Cluster:
    """A Slurm cluster that meets the test's needs. Its jobs are ended and judged afterwards."""
    return _atf_cluster


@pytest.fixture
def nodes(request: pytest.FixtureRequest, _atf_cluster: Cluster) -> list[Node]:
    """As many nodes as the test needs, each of which meets its needs."""
    chosen: list[Node] = request.node.stash[NODES]
    return chosen


@pytest.fixture
def node(nodes: list[Node]) -> Node:
    """A node that meets the test's needs."""
    return nodes[0]


@functools.cache
def _uses_function_api(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    imports_it = any(
        value is atf or (inspect.isfunction(value) and value.__module__.startswith("atf.functions"))
        for value in vars(module).values()
    )
    return imports_it and bool(_FUNCTION_API.search(inspect.getsource(module)))


def _limit_time(item: pytest.Item) -> None:
    """The last resort against a hang. Waiting in a site's queue must not count as one."""
    config = item.config
    if not config.pluginmanager.hasplugin("timeout") or item.get_closest_marker("timeout"):
        return
    if config.getoption("timeout") is None:
        queueing = 4 * options_of(config).site.queue_wait if clusters_of(config).is_attached else 0
        seconds = float(config.getini("timeout") or _TEST_SECONDS)
        # The other method, a thread, skips the clean-up and would leave jobs behind.
        item.add_marker(pytest.mark.timeout(seconds and seconds + queueing, method="signal"))
