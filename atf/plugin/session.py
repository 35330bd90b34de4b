"""The clusters of one pytest run: the attached one, or sandboxes that are reused by shape."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Generator
from functools import cached_property
from pathlib import Path

import pytest

from atf.cluster import attached
from atf.cluster.needs import Needs
from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.errors import AtfError, CannotRun
from atf.functions import context
from atf.plugin.options import options_of
from atf.sandbox import programs
from atf.sandbox.provider import Sandbox
from atf.slurm.version import Version

SHAPE_FOR = pytest.StashKey[Callable[[Needs], Shape]]()
"""Set by a plugin that decides the sandbox's shape itself. Tests then search it for their needs."""

_SANDBOXES_KEPT = 3
_PROGRESS_SECONDS = 5


class Clusters:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._options = options_of(config)
        self._attached: Provider | None = None
        self._sandboxes: list[Sandbox] = []
        self._last_progress = 0.0

    @cached_property
    def is_attached(self) -> bool:
        if self._options.cluster == "auto":
            return SHAPE_FOR not in self._config.stash and attached.is_configured()
        return self._options.cluster == "attach"

    @property
    def builds_shapes(self) -> bool:
        return not self.is_attached and SHAPE_FOR not in self._config.stash

    @property
    def version(self) -> Version:
        if self.is_attached:
            return self.given_cluster().inventory.version
        return programs.provide().version

    def describe(self) -> str:
        """The kind of cluster and its version, without starting, asking or fetching anything."""
        kind = "attach" if self.is_attached else "sandbox"
        try:
            if self.is_attached:
                return f"{kind}, Slurm {attached.client_version()}"
            found = programs.find()
        except AtfError as error:
            return f"{kind} ({error})"
        return f"{kind}, Slurm {found.version if found else 'to be fetched'}"

    def given_cluster(self) -> Provider:
        return self.provide(Needs(gpus=0))

    def provide(self, needs: Needs) -> Provider:
        if self.is_attached:
            return self._attached or self._attach()
        shape = self._config.stash.get(SHAPE_FOR, Needs.sandbox_shape)(needs)
        sandbox = next((each for each in self._sandboxes if each.shape == shape), None)
        if sandbox:
            self._sandboxes.remove(sandbox)
        elif len(self._sandboxes) >= _SANDBOXES_KEPT:
            self.discard(self._sandboxes[0])
        self._sandboxes.append(sandbox or Sandbox(shape).__enter__())
        return self._sandboxes[-1]

    def discard(self, provider: Provider) -> None:
        """Ends a sandbox, so that whatever a test did to it reaches no other."""
        if isinstance(provider, Sandbox) and provider in self._sandboxes:
            self._sandboxes.remove(provider)
            provider.__exit__()

    def close(self) -> None:
        providers: list[Provider | None] = [self._attached, *self._sandboxes]
        self._attached, self._sandboxes = None, []
        with contextlib.ExitStack() as stack:
            for provider in filter(None, providers):
                stack.callback(provider.__exit__)

    def _attach(self) -> Provider:
        provider = attached.Attached(self._options.site)
        provider.progress = self._show_progress
        try:
            self._attached = provider.__enter__()
        except AtfError as error:
            hint = " (--atf-cluster=sandbox tests a private Slurm instead)"
            raise CannotRun(f"{error}{hint * (self._options.cluster == 'auto')}") from None
        return provider

    def _show_progress(self, text: str) -> None:
        if time.monotonic() - self._last_progress < _PROGRESS_SECONDS:
            return
        self._last_progress = time.monotonic()
        with _uncaptured(self._config):
            os.write(2, f"\natf: {text}\n".encode())


_CLUSTERS = pytest.StashKey[Clusters]()


def clusters_of(config: pytest.Config) -> Clusters:
    if _CLUSTERS not in config.stash:
        config.stash[_CLUSTERS] = Clusters(config)
    return config.stash[_CLUSTERS]


def _uncaptured(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    capture = config.pluginmanager.get_plugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


def prepare(config: pytest.Config) -> None:
    """Fetches Slurm now if a sandbox will need it, where its progress can be seen."""
    if config.option.help or config.option.collectonly or clusters_of(config).is_attached:
        return
    options = options_of(config)
    names_a_site = options.site.options() or options.site.nodes
    if names_a_site and options.cluster == "auto" and clusters_of(config).builds_shapes:
        # A sandbox's pass would be taken for that cluster's.
        raise pytest.UsageError(
            "the --atf-* options name a partition, account, QOS, reservation or nodes, but Slurm "
            "is not configured here. Run where it is, or give --atf-cluster=sandbox."
        )
    with _uncaptured(config):
        try:
            programs.provide()
        except AtfError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(context.in_session(clusters_of(config)))
    stack.callback(clusters_of(config).close)


def pytest_report_header(config: pytest.Config) -> str:
    return f"atf cluster: {clusters_of(config).describe()}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Parallel workers take turns on an attached cluster and on real GPUs, which they share."""
    config = item.config
    is_worker = hasattr(config, "workerinput") and config.option.basetemp
    with contextlib.ExitStack() as stack:
        on_site = is_worker and item.get_closest_marker("atf") and clusters_of(config).is_attached
        if on_site or (is_worker and item.get_closest_marker("atf_real_gpus")):
            shared_folder = os.open(Path(config.option.basetemp).parent, os.O_RDONLY)
            stack.callback(os.close, shared_folder)
            fcntl.flock(shared_folder, fcntl.LOCK_EX)
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    try:
        clusters_of(session.config).close()
    except AtfError as error:
        os.write(2, f"\natf: jobs may be left; `atf clean` removes them later: {error}\n".encode())
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
