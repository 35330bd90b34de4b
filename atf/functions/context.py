"""The state behind the function API, which has no object to keep it in. The plugin sets it up."""

from __future__ import annotations

import contextlib
import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from atf.cluster import sweep
from atf.cluster.provider import Provider
from atf.errors import BadInput
from atf.functions import leftovers, shims
from atf.functions.folders import Folders
from atf.functions.required import Requirements
from atf.functions.view import View
from atf.functions.watch import Watch
from atf.plugin.clusters import Clusters, clusters_of
from atf.plugin.run import RUNNING
from atf.plugin.trial import Trial, trial_of
from atf.sandbox.provider import Sandbox, temporary_folder


class Module:
    """One test module's folder, requirements and cluster. Each is made when first needed."""

    def __init__(self, session: Clusters, trial: Trial) -> None:
        self.session = session
        self.required = Requirements()
        self.trial = trial
        """The present test's, with its cluster and its history."""
        self.nodes: dict[str, dict[str, Any]] = {}
        self.cleanup = self._lasting = contextlib.ExitStack()
        """What is undone after the present test, or else after the module."""
        self._provider: Provider | None = None
        self._watch: Watch | None = None
        self._older_jobs: set[str] = set()
        self._folders: Folders | None = None
        self._environ = dict(os.environ)

    def close(self) -> None:
        self._lasting.close()

    @property
    def is_running(self) -> bool:
        return self._provider is not None

    @property
    def is_in_a_test(self) -> bool:
        return self._folders is not None

    @cached_property
    def tmp_path(self) -> Path:
        path = self._new_folder()
        self._lasting.callback(os.chdir, Path.cwd())
        os.chdir(path)
        return path

    @cached_property
    def view(self) -> View:
        return View(self._new_folder())

    @property
    def provider(self) -> Provider:
        """The cluster. A sandbox is started, or replaced if its requirements have changed."""
        _ = self.tmp_path
        if not self.session.builds_shapes:
            self._provider = self._provider or self._attach()
        elif self._provider is None or self.required.have_changed:
            self._provider = self._build()
        self.trial.provider = self._provider
        self.trial.history.version = self._provider.inventory.version
        return self._provider

    def look(self, *, is_last: bool = False) -> None:
        """Enters the jobs that the test's commands have started into its history."""
        if self._watch and self._watch.provider is self._provider:
            self._watch.look(self.trial)
            if is_last:
                self._watch.look_for_leaks(self.trial)

    def environment(self) -> dict[str, str]:
        """What a test's own commands get on top of the cluster's environment."""
        changed = {k: v for k, v in os.environ.items() if self._environ.get(k) != v}
        if self._provider:
            if not (self._watch and self._watch.provider is self._provider):
                self._watch = Watch(self._provider, self._new_folder())
            changed = {**self._watch.environment, **changed}
        if self.session.builds_shapes or isinstance(self.provider, Sandbox):
            return changed
        path = changed.get("PATH") or self.provider.slurm.environment.get("PATH", os.defpath)
        return {**changed, "PATH": f"{self._shims}{os.pathsep}{path}"}

    def begin_test(self) -> None:
        """After the module's own fixtures, whose files, jobs and processes stay."""
        self._older_jobs = leftovers.ids(self._provider) if self._provider else set()
        self._folders = Folders(self.tmp_path, self._new_folder())
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self._folders.part)
        os.chdir(self._folders.test)
        self.link_files()

    def end_test(self) -> None:
        cleanup, self.cleanup, self._folders = self.cleanup, self._lasting, None
        os.chdir(self.tmp_path)
        cleanup.close()
        if self._provider:
            leftovers.end(self._provider, self._older_jobs)

    def link_files(self) -> None:
        if self._folders:
            self._folders.link()

    def _new_folder(self) -> Path:
        if not self.session.builds_shapes:
            return self.session.given_cluster().workspace.new_folder()
        return Path(tempfile.mkdtemp(prefix="", dir=self._scratch))

    @cached_property
    def _scratch(self) -> str:
        where = temporary_folder()
        folder = tempfile.TemporaryDirectory("", "atf-module-", where, ignore_cleanup_errors=True)
        return self._lasting.enter_context(folder)

    def _attach(self) -> Provider:
        provider = self.session.given_cluster()
        self._lasting.callback(sweep.cancel_runs, provider.slurm, {provider.workspace.name})
        return provider

    def _build(self) -> Provider:
        shape = self.required.shape(self.view.files_made_early())
        if not (isinstance(sandbox := self._provider, Sandbox) and sandbox.shape == shape):
            if sandbox:
                self._provider = None
                sandbox.__exit__()
            sandbox, self._older_jobs = self.session.sandboxes.start(shape), set()
            self._lasting.push(sandbox)
            self.view.show(sandbox)
        self.required.have_changed = False
        return sandbox

    @property
    def _shims(self) -> Path:
        unsuitable = tuple(self.required.unsuitable(self.provider.inventory))
        return shims.write(self.provider, unsuitable)


_modules: dict[Clusters, Module] = {}


def begin_test(trial: Trial) -> Module:
    session = current_session()
    module = _modules.get(session) or _modules.setdefault(session, Module(session, trial))
    module.trial = trial
    if module.is_running:
        trial.provider = module.provider
    return module


def end_module() -> None:
    if module := _modules.pop(current_session(), None):
        module.close()


def link_files() -> None:
    """For waits, which also work outside pytest."""
    for module in _modules.values():
        module.link_files()


def current_session() -> Clusters:
    if not RUNNING:
        raise BadInput("this function works only under pytest, with atf's plugin loaded")
    RUNNING[-1].load("atf.functions.plugin")
    return clusters_of(RUNNING[-1].config)


def is_in_a_module() -> bool:
    """False while pytest imports one."""
    return bool(RUNNING) and "PYTEST_CURRENT_TEST" in os.environ


def current() -> Module:
    if module := RUNNING and _modules.get(current_session()):
        module.link_files()
        return module
    if not (is_in_a_module() and (item := RUNNING[-1].item)):
        raise BadInput("this name works only inside a test or a fixture of a test module")
    # A test that reaches atf through a helper module may be the first to load the plugin.
    return begin_test(trial_of(item))
