"""A private, real Slurm in a temporary folder."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from atf.cluster.polling import happens, ticks
from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.cluster.site import Site
from atf.cluster.workspace import Workspace
from atf.errors import CouldNotCheck
from atf.sandbox import files, network, programs
from atf.sandbox.keeper import Keeper
from atf.slurm import queries
from atf.slurm.commands import Slurm
from atf.slurm.environment import CONNECTION, scrubbed
from atf.slurm.records import NodeRecord

# slurmd waits 19 s for a device file that is missing before it says so.
_START_TIMEOUT = 60
_QUEUE_WAIT = 45


class Sandbox(Provider):
    """Runs munged, slurmctld and a slurmd per node as the current user, while in a `with` block.

    Nothing of it outlives the block, or this process, however that ends.
    """

    path: Path
    """The folder with slurm.conf, gres.conf and `log/`."""
    keeper: Keeper

    def __init__(self, shape: Shape | None = None) -> None:
        super().__init__(Site(queue_wait=_QUEUE_WAIT))
        self.shape = shape or Shape()
        self._records: dict[str, NodeRecord] = {}
        self._idle_after_action: int | None = None

    @property
    def environment(self) -> dict[str, str]:
        """An environment in which Slurm's commands reach this sandbox."""
        return dict(self.slurm.environment)

    def look_at(self, nodes: Iterable[str], *, anew: bool = False) -> dict[str, NodeRecord]:
        # Nobody else submits here, so idle nodes stay idle until our next action.
        if (names := list(nodes)) and (anew or self._idle_after_action != self.slurm.actions):
            self._records = queries.nodes(self.slurm)
            is_idle = all(record.states == {"IDLE"} for record in self._records.values())
            self._idle_after_action = self.slurm.actions if is_idle else None
        return {name: self._records[name] for name in names if name in self._records}

    def restart_controller(self) -> None:
        """Stops slurmctld, which saves its state, and starts it again."""
        self.keeper.stop("slurmctld")
        self._wait_for("slurmctld", "stop", lambda: self.keeper.has_ended("slurmctld"))
        self._start_controller()

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        self._programs = programs.provide()
        nodes = list(self.shape.named_nodes())
        self._network = network.claim(len(nodes), cleanup)
        self.path = Path(tempfile.mkdtemp(prefix="atf-sandbox-", dir=_temporary_folder()))
        self.keeper = Keeper(self.path)
        cleanup.callback(self.keeper.close)
        files.write(self.path, self.shape, self._programs, self._network)
        self.workspace = Workspace(self.path, is_local=True)
        cleanup.callback(self.workspace.close)

        inherited = {k: v for k, v in scrubbed(os.environ).items() if k not in CONNECTION}
        environment = self._programs.environment(inherited)
        environment.update(self.shape.environment, SLURM_CONF=str(self.path / "slurm.conf"))
        self.slurm = Slurm(environment, on_start=self.keeper.watch)

        self._start_munge()
        self._start_controller()
        stepd = self._by_its_name("slurmstepd")
        for node in nodes:
            self._start(node, "slurmd", "-D", "-N", node, "-d", stepd)
        for node in nodes:  # cheaper to look for than to ask the controller
            self._wait_for(node, "start", (self.path / "spool" / f"{node}.pid").exists)
        self._wait_for_nodes()
        files.let_srun_listen_anywhere(self.path)

    def _start(self, name: str, program: str, *arguments: object) -> None:
        # Or hwloc would load the machine's X11, OpenCL and GPU libraries into every slurmstepd.
        environment = {
            **self.slurm.environment,
            "HWLOC_PLUGINS_PATH": str(self.path / "no-plugins"),
        }
        self.keeper.start(name, [self._by_its_name(program), *arguments], environment)

    def _by_its_name(self, program: str) -> Path:
        """Slurm's daemons go by their own name: started as slurmctld-wlm, one ignores all GRES."""
        path, link = self._programs.paths[program], self.path / program
        if path.name == program:
            return path
        if not link.is_symlink():
            link.symlink_to(path)
        return link

    def _start_munge(self) -> None:
        kinds = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        files = [f"--{option}={self.path}/munge.{suffix}" for option, suffix in kinds.items()]
        self._start("munged", "munged", "--foreground", "--force", *files)
        self._wait_for("munged", "start", (self.path / "munge.pid").exists)

    def _start_controller(self) -> None:
        self._start("slurmctld", "slurmctld", "-D")
        address = self._network.address, self._network.controller_port
        self._wait_for("slurmctld", "start", lambda: network.is_listening(*address))

    def _wait_for_nodes(self) -> None:
        silent: list[str] = []
        for _ in ticks(_START_TIMEOUT, first=0.01, longest=0.2):
            self.keeper.check()
            try:
                records = self.look_at(self.shape.named_nodes(), anew=True).values()
            except CouldNotCheck:
                # A dying controller drops its connections a moment before it is seen to end.
                happens(lambda: self.keeper.has_ended("slurmctld"), 5)
                self.keeper.check()
                raise
            silent = [node.name for node in records if not node.has_registered]
            if not silent:
                return
        raise CouldNotCheck(
            f"node {silent[0]} did not register. {self.keeper.last_words(silent[0])}"
        )

    def _wait_for(self, name: str, action: str, is_done: Callable[[], bool]) -> None:
        def is_done_or_dead() -> bool:
            self.keeper.check()
            return is_done()

        if not happens(is_done_or_dead, _START_TIMEOUT):
            raise CouldNotCheck(f"{name} did not {action}. {self.keeper.last_words(name)}")


def _temporary_folder() -> str:
    """One that suits Slurm: a socket's path is short, and batch scripts are run from there."""
    candidates = (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")
    for folder in map(os.path.realpath, candidates):
        usable = re.fullmatch(r"[\w/.-]{1,60}", folder, re.ASCII) and os.access(folder, os.W_OK)
        if usable and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise CouldNotCheck("set TMPDIR to a short, plain path in which you can write and run programs")
