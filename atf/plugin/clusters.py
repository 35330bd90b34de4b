"""The clusters of one run, and their kind: the attached one, or sandboxes reused by shape."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property

import pytest

from atf.cluster import attached
from atf.cluster.kind import ClusterKind
from atf.cluster.needs import Needs
from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.cluster.site import Site, read_site
from atf.defects.acceptance import Acceptance
from atf.errors import AtfError, BadInput, CannotRun
from atf.plugin.options import path, refuse_empty, setting
from atf.plugin.run import leads_workers, run_of
from atf.sandbox import programs
from atf.sandbox.pool import Pool
from atf.slurm.version import Version

_CHOICES = ("auto", "sandbox", "attach")
_PROGRESS_SECONDS = 5


class Clusters:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        refuse_empty(config)
        self._choice = setting(config, "cluster") or "auto"
        if self._choice not in _CHOICES:
            raise BadInput(f"--atf-cluster is one of {', '.join(_CHOICES)}, not {self._choice!r}")
        if release := setting(config, "slurm"):
            if self._choice == "attach":
                raise BadInput("--atf-slurm is for a sandbox, so --atf-cluster cannot be attach")
            if not config.option.help:
                with self._uncaptured():
                    programs.choose(release)
        workdir = path(config, "workdir") or config.invocation_params.dir
        self.site = read_site(lambda name: setting(config, name), workdir, path(config, "expect"))
        is_smoke = re.match(r"[\s(]*smoke\b", config.getoption("markexpr") or "")
        if self.site.free_gpus or (is_smoke and not setting(config, "every_node")):
            self.site = replace(self.site, takes_what_is_free=True)
        self.acceptance = Acceptance(setting(config, "accept_defect"))
        self.sandboxes = Pool(self.site)
        self.twin: Shape | None = None
        """The one shape for all tests, set by the plugin that reads --atf-like."""
        self.left_out: list[str] = []
        """What the twin lacks of its site."""
        self._attached: Provider | None = None
        self._cleanup = contextlib.ExitStack()
        self._last_progress = 0.0

    @cached_property
    def kind(self) -> ClusterKind:
        if setting(self._config, "like"):
            return ClusterKind.TWIN
        if setting(self._config, "slurm"):
            return ClusterKind.SANDBOX
        attaches = attached.is_configured() if self._choice == "auto" else self._choice == "attach"
        return ClusterKind.ATTACHED if attaches else ClusterKind.SANDBOX

    @property
    def is_attached(self) -> bool:
        return self.kind is ClusterKind.ATTACHED

    @property
    def builds_shapes(self) -> bool:
        """Whether a sandbox is built as a test asks. If not, the cluster is what it is."""
        return self.kind is ClusterKind.SANDBOX

    @property
    def version(self) -> Version:
        return (self.given_cluster().inventory if self.is_attached else programs.provide()).version

    def describe(self) -> str:
        """The kind of cluster and its version, without starting, asking or fetching anything."""
        kind = f"atf cluster: {'attach' if self.is_attached else 'sandbox'}"
        try:
            if self.is_attached:
                return f"{kind}, Slurm {attached.client_version()}"
            found = programs.find()
        except AtfError as error:
            return f"{kind} ({error})"
        return f"{kind}, Slurm {found.version if found else 'to be fetched'}"

    def prepare(self) -> None:
        """Fetches Slurm now if a sandbox will need it, where its progress can be seen."""
        if self._config.option.help or self._config.option.collectonly or self.is_attached:
            return
        if _names_a_site(self.site) and self._choice == "auto" and self.builds_shapes:
            # A sandbox's pass would be taken for that cluster's.
            raise pytest.UsageError(
                "the --atf-* options speak of a cluster in service, but Slurm is not configured "
                "here. Run where it is, or give --atf-cluster=sandbox."
            )
        with self._uncaptured():
            try:
                programs.provide()
            except AtfError as error:
                raise pytest.UsageError(str(error)) from None

    def given_cluster(self) -> Provider:
        return self.provide(Needs(gpus=0))

    def provide(self, needs: Needs) -> Provider:
        if self.is_attached:
            return self._attached or self._attach()
        self.sandboxes.plainest = self.twin or self.sandboxes.plainest
        return self.sandboxes.provide(self.twin or needs.sandbox_shape())

    def close(self) -> None:
        with self._cleanup:
            self.sandboxes.close()

    def _attach(self) -> Provider:
        provider = attached.Attached(self.site)
        provider.progress = self._show_progress
        try:
            self._attached = self._cleanup.enter_context(provider)
        except AtfError as error:
            # Whoever has named anything of the cluster wants that cluster.
            any_will_do = self._choice == "auto" and not _names_a_site(self.site)
            hint = " (--atf-cluster=sandbox tests a private Slurm instead)" * any_will_do
            raise CannotRun(f"{error}{hint}", cure=error.cure) from None
        return provider

    def _show_progress(self, text: str) -> None:
        if time.monotonic() - self._last_progress >= _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            with self._uncaptured():
                os.write(2, f"\natf: {printable(text)}\n".encode())

    def _uncaptured(self) -> contextlib.AbstractContextManager[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _names_a_site(site: Site) -> bool:
    return bool(site.options() or site.nodes or site.expect or site.free_gpus or site.may_preempt)


_CLUSTERS = pytest.StashKey[Clusters]()


def clusters_of(config: pytest.Config) -> Clusters:
    if _CLUSTERS not in config.stash:
        try:
            config.stash[_CLUSTERS] = Clusters(config)
        except AtfError as error:
            raise pytest.UsageError(str(error)) from None
        config.add_cleanup(config.stash[_CLUSTERS].close)
    return config.stash[_CLUSTERS]


def pytest_configure(config: pytest.Config) -> None:
    if setting(config, "dry_run"):
        run_of(config).load("atf.plugin.dry_run")
    clusters, terminal = clusters_of(config), config.pluginmanager.get_plugin("terminalreporter")
    if run_of(config).workers and terminal and terminal.showheader:  # woken after the header
        terminal.write_line(clusters.describe())


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [clusters_of(config).describe()] if leads_workers(config) else []


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        try:
            clusters_of(session.config).close()
        except AtfError as error:
            os.write(2, f"\natf: jobs may be left; `atf clean` removes them: {error}\n".encode())
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
