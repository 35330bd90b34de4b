"""The state behind the function API, which has no object to keep it in. The plugin sets it up."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Protocol

from atf.cluster import sweep
from atf.cluster.provider import Provider
from atf.errors import BadInput
from atf.functions import shims
from atf.functions.wishes import Wishes
from atf.sandbox.provider import Sandbox
from atf.slurm.version import Version


class Session(Protocol):
    """What the function API needs of a pytest run."""

    @property
    def builds_shapes(self) -> bool:
        """Whether a sandbox is built as a module asks. If not, the cluster is what it is."""

    @property
    def version(self) -> Version: ...

    def given_cluster(self) -> Provider: ...


class Module:
    """One test module's folder, requirements and cluster. Each is made when first needed."""

    def __init__(self, session: Session, cleanup: contextlib.ExitStack) -> None:
        self.session = session
        self.wishes = Wishes()
        self.commands: list[str] = []
        """What the present test has run, for its report."""
        self._cleanup = cleanup
        self._environ = dict(os.environ)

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
            return self._cleanup.enter_context(Sandbox(self.wishes.shape()))
        provider = self.session.given_cluster()
        self._cleanup.callback(sweep.cancel_runs, provider.slurm, {provider.workspace.name})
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


_sessions: list[Session] = []
_modules: list[Module] = []


@contextlib.contextmanager
def in_session(session: Session) -> Iterator[None]:
    _sessions.append(session)
    try:
        yield
    finally:
        _sessions.pop()


@contextlib.contextmanager
def in_module() -> Iterator[Module]:
    with contextlib.ExitStack() as cleanup:
        _modules.append(Module(current_session(), cleanup))
        cleanup.callback(_modules.pop)
        yield _modules[-1]


def current_session() -> Session:
    if not _sessions:
        raise BadInput("this function works only under pytest, with atf's plugin loaded")
    return _sessions[-1]


def current() -> Module:
    if not _modules:
        raise BadInput("this name works only inside a test or a fixture of a test module")
    return _modules[-1]
