"""The state behind the function API, which has no object to keep it in. The plugin sets it up."""

from __future__ import annotations

import contextlib
import os
import tempfile
from functools import cached_property
from pathlib import Path

from atf.cluster import sweep
from atf.cluster.provider import Provider
from atf.errors import BadInput
from atf.functions import shims
from atf.functions.wishes import Wishes
from atf.plugin.clusters import Clusters, clusters_of
from atf.plugin.run import RUNNING
from atf.plugin.trial import Trial
from atf.sandbox.provider import Sandbox


class Module:
    """One test module's folder, requirements and cluster. Each is made when first needed."""

    def __init__(self, session: Clusters) -> None:
        self.session = session
        self.wishes = Wishes()
        self.trial: Trial | None = None
        """The present test's, which tells the report of its cluster and its commands."""
        self._cleanup = contextlib.ExitStack()
        self._environ = dict(os.environ)

    def close(self) -> None:
        self._cleanup.close()

    @property
    def commands(self) -> list[str]:
        """What the present test has run."""
        return self.trial.commands if self.trial else []

    @property
    def is_running(self) -> bool:
        return "provider" in vars(self)

    @cached_property
    def tmp_path(self) -> Path:
        if self.session.builds_shapes:
            folder = tempfile.TemporaryDirectory(prefix="atf-module-", ignore_cleanup_errors=True)
            path = Path(self._cleanup.enter_context(folder))
        else:
            path = self.session.given_cluster().workspace.new_folder()
        self._cleanup.callback(os.chdir, Path.cwd())
        os.chdir(path)
        return path

    @cached_property
    def provider(self) -> Provider:
        _ = self.tmp_path
        if self.session.builds_shapes:
            provider: Provider = self.session.sandboxes.start(self.wishes.shape())
            self._cleanup.push(provider)
        else:
            provider = self.session.given_cluster()
            self._cleanup.callback(sweep.cancel_runs, provider.slurm, {provider.workspace.name})
        if self.trial:
            self.trial.provider = provider
        return provider

    def environment(self) -> dict[str, str]:
        """What a test's own commands get on top of the cluster's environment."""
        changed = {k: v for k, v in os.environ.items() if self._environ.get(k) != v}
        if isinstance(self.provider, Sandbox):
            return changed
        path = changed.get("PATH") or self.provider.slurm.environment.get("PATH", os.defpath)
        return {**changed, "PATH": f"{self._shims}{os.pathsep}{path}"}

    @cached_property
    def _shims(self) -> Path:
        return shims.write(self.provider, self.wishes.unsuitable(self.provider.inventory))


_modules: dict[Clusters, Module] = {}


def begin_test(trial: Trial) -> Module:
    session = current_session()
    module = _modules.get(session) or _modules.setdefault(session, Module(session))
    module.trial = trial
    if module.is_running:
        trial.provider = module.provider
    return module


def end_module() -> None:
    if module := _modules.pop(current_session(), None):
        module.close()


def current_session() -> Clusters:
    if not RUNNING:
        raise BadInput("this function works only under pytest, with atf's plugin loaded")
    RUNNING[-1].wake()
    return clusters_of(RUNNING[-1].config)


def current() -> Module:
    if module := RUNNING and _modules.get(current_session()):
        return module
    if not (RUNNING and "PYTEST_CURRENT_TEST" in os.environ):
        raise BadInput("this name works only inside a test or a fixture of a test module")
    # A test that reaches atf through a helper module may be the first to wake the plugin.
    return _modules.setdefault(current_session(), Module(current_session()))
