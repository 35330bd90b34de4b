"""A private, real Slurm in a temporary folder."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from atf.cluster.inventory import Inventory
from atf.cluster.node import Node
from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.cluster.site import Site
from atf.cluster.survey import survey
from atf.cluster.workspace import Workspace
from atf.errors import CouldNotCheck
from atf.sandbox import files, network, programs
from atf.sandbox.control import Control
from atf.sandbox.keeper import Keeper
from atf.sandbox.logs import CrashedAtStart, Logs
from atf.sandbox.programs import Prefix

_QUEUE_WAIT = 45


class Sandbox(Provider):
    """Runs munged, slurmctld and a slurmd per node as the current user, while in a `with` block.

    Nothing of it outlives the block, or this process, however that ends. `prefix` names the
    programs to run, as ATF_SLURM_PREFIX does.
    """

    path: Path
    """The folder with slurm.conf, gres.conf and `log/`."""
    keeper: Keeper
    logs: Logs
    control: Control
    _STAYS_IDLE = float("inf")

    def __init__(self, shape: Shape | None = None, *, prefix: Prefix | None = None) -> None:
        super().__init__(Site(queue_wait=_QUEUE_WAIT))
        self.shape = shape or Shape()
        self._prefix = prefix
        self._known_nodes: Mapping[str, Node] = {}

    @property
    def environment(self) -> dict[str, str]:
        """An environment in which Slurm's commands reach this sandbox."""
        return dict(self.slurm.environment)

    @cached_property
    def inventory(self) -> Inventory:
        """Read anew after a restart. Its nodes stay the same objects, since jobs refer to them."""
        found = super().inventory
        nodes = {name: self._known_nodes.get(name, node) for name, node in found.nodes.items()}
        return replace(found, nodes=nodes)

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        used = programs.at(self._prefix) if self._prefix else programs.provide()
        self.path = Path(tempfile.mkdtemp(prefix="atf-sandbox-", dir=temporary_folder()))
        claims = cleanup.enter_context(contextlib.ExitStack())  # which outlast the daemons
        self.keeper = Keeper(self.path)
        cleanup.callback(self.keeper.close)
        ports = self._claim_ports(claims)
        self.logs = Logs(self.path / "log", list(self.shape.named_nodes()), self.keeper)
        files.write(self.path, self.shape, used, ports)
        self.workspace = Workspace(self.path, is_local=True)
        cleanup.callback(self.workspace.close)
        self.control = Control(self.path, self.shape, used, ports, self.keeper, self._forget)
        self.slurm = self.control.slurm
        try:
            self.remember(self.control.start())
        except CouldNotCheck as error:
            if self.logs.has_a_fatal_signal():
                raise CrashedAtStart(str(error)) from None
            error.words = "\n".join(said for _, said in self.logs.new_errors())
            raise

    def _claim_ports(self, claims: contextlib.ExitStack) -> network.Network:
        namespace = None
        if network.own_address() != network.LOOPBACK:
            from atf.sandbox import loopback

            (self.path / "log").mkdir()
            namespace = loopback.start(self.keeper, self.path)
        count, has_database = len(self.shape.named_nodes()), self.shape.has_database
        return network.claim(count, claims, database=has_database, loopback=namespace)

    def _survey(self) -> Inventory:
        return survey(self.slurm, self.site)

    def _forget(self) -> None:
        self.remember({})
        if earlier := vars(self).pop("inventory", None):
            self._known_nodes = earlier.nodes


def temporary_folder() -> str:
    """One that suits Slurm: a socket's path is short, and batch scripts are run from there."""
    candidates = (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
    for folder in map(os.path.realpath, candidates):
        usable = re.fullmatch(r"[\w/.-]{1,60}", folder, re.ASCII) and os.access(folder, os.W_OK)
        if usable and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise CouldNotCheck("set TMPDIR to a short, plain path in which you can write and run programs")
