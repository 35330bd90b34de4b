"""A private, real Slurm in a temporary folder."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.cluster.site import Site
from atf.cluster.workspace import Workspace
from atf.errors import CouldNotCheck
from atf.sandbox import files, network, programs
from atf.sandbox.control import Control
from atf.sandbox.keeper import Keeper
from atf.sandbox.programs import Prefix
from atf.slurm import queries
from atf.slurm.records import NodeRecord

_QUEUE_WAIT = 45


class Sandbox(Provider):
    """Runs munged, slurmctld and a slurmd per node as the current user, while in a `with` block.

    Nothing of it outlives the block, or this process, however that ends. `prefix` names the
    programs to run, as ATF_SLURM_PREFIX does.
    """

    path: Path
    """The folder with slurm.conf, gres.conf and `log/`."""
    keeper: Keeper
    control: Control

    def __init__(self, shape: Shape | None = None, *, prefix: Prefix | None = None) -> None:
        super().__init__(Site(queue_wait=_QUEUE_WAIT))
        self.shape = shape or Shape()
        self._prefix = prefix
        self._records: dict[str, NodeRecord] = {}
        self._idle_after_action: int | None = None

    @property
    def environment(self) -> dict[str, str]:
        """An environment in which Slurm's commands reach this sandbox."""
        return dict(self.slurm.environment)

    def look_at(self, nodes: Iterable[str], *, anew: bool = False) -> dict[str, NodeRecord]:
        # Nobody else submits here, so idle nodes stay idle until our next action.
        if (names := list(nodes)) and (anew or self._idle_after_action != self.slurm.actions):
            self._remember(queries.nodes(self.slurm))
        return {name: self._records[name] for name in names if name in self._records}

    def restart_controller(self, *flags: str, prefix: Prefix | None = None) -> None:
        """Stops slurmctld, which saves its state, and starts it again."""
        self.control.restart_controller(*flags, prefix=prefix)

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        used = programs.at(self._prefix) if self._prefix else programs.provide()
        ports = network.claim(
            len(self.shape.named_nodes()), cleanup, database=self.shape.has_database
        )
        self.path = Path(tempfile.mkdtemp(prefix="atf-sandbox-", dir=temporary_folder()))
        self.keeper = Keeper(self.path)
        cleanup.callback(self.keeper.close)
        files.write(self.path, self.shape, used, ports)
        self.workspace = Workspace(self.path, is_local=True)
        cleanup.callback(self.workspace.close)
        self.control = Control(self.path, self.shape, used, ports, self.keeper, self._forget)
        self.slurm = self.control.slurm
        self._remember(self.control.start())

    def _remember(self, records: dict[str, NodeRecord]) -> None:
        self._records = records
        is_idle = all(record.states == {"IDLE"} for record in records.values())
        self._idle_after_action = self.slurm.actions if is_idle else None

    def _forget(self) -> None:
        self._idle_after_action = None
        vars(self).pop("inventory", None)


def temporary_folder() -> str:
    """One that suits Slurm: a socket's path is short, and batch scripts are run from there."""
    candidates = (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
    for folder in map(os.path.realpath, candidates):
        usable = re.fullmatch(r"[\w/.-]{1,60}", folder, re.ASCII) and os.access(folder, os.W_OK)
        if usable and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise CouldNotCheck("set TMPDIR to a short, plain path in which you can write and run programs")
