"""What an administrator does to a sandbox: start, restart, reconfigure and upgrade its daemons."""

from __future__ import annotations

import functools
import os
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from atf.cluster.polling import happens, ticks
from atf.cluster.shape import Shape
from atf.errors import BadInput, CouldNotCheck
from atf.sandbox import files, programs
from atf.sandbox.keeper import Keeper
from atf.sandbox.network import Network, entering, is_listening
from atf.sandbox.programs import Prefix, Programs
from atf.slurm import queries
from atf.slurm.commands import Slurm, user_name
from atf.slurm.environment import CONNECTION, scrubbed
from atf.slurm.records import NodeRecord


def start_munge(keeper: Keeper, folder: Path, used: Programs, *more: str) -> None:
    """Starts a munged at `munge.socket` in the folder, and one with the same key for each name."""
    kinds = {"socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    argv = [used.paths["munged"], "--foreground", "--force", f"--key-file={folder}/munge.key"]
    stems = {"munged": "munge", **{name: name for name in more}}
    for name, stem in stems.items():
        own = [f"--{option}={folder}/{stem}.{suffix}" for option, suffix in kinds.items()]
        keeper.start(name, [*argv, *own], used.environment(os.environ))
    for name, stem in stems.items():
        keeper.wait_for(name, "start", (folder / f"{stem}.pid").exists)


class Control:
    """The daemons of the sandbox in `folder`. Each method returns once its change has taken effect.

    A `prefix` names another release's programs, as ATF_SLURM_PREFIX does. What was started from
    one stays with it. Slurm is upgraded in this order: controller, nodes, commands.
    """

    def __init__(
        self,
        folder: Path,
        shape: Shape,
        first: Programs,
        network: Network,
        keeper: Keeper,
        on_change: Callable[[], None],
    ) -> None:
        first = first.by_usual_names(folder)
        self._folder, self._shape, self._first = folder, shape, first
        self._network, self._keeper, self._on_change = network, keeper, on_change
        self._nodes = list(shape.named_nodes())
        self._programs = dict.fromkeys(["slurmctld", *self._nodes], first)
        # Most builds refuse a credential that their munged has seen, even for another node.
        self._munge = {node: f"munged-{at}" for at, node in enumerate(self._nodes[1:], 2)}
        self._inherited = {k: v for k, v in scrubbed(os.environ).items() if k not in CONNECTION}
        self.slurm = Slurm(self._for_commands(first), on_start=keeper.watch)

    def start(self) -> dict[str, NodeRecord]:
        """Starts all daemons for the first time, and returns the nodes as they registered."""
        accounting = None
        if self._shape.has_database:
            from atf.sandbox import database

            accounting = database.provide(self._first)
        start_munge(self._keeper, self._folder, self._first, *self._munge.values())
        if accounting:
            conf = {**self._inherited, "SLURM_CONF": str(self._folder / "slurm.conf")}
            accounting.start(self._keeper, self._folder, self._network, conf)
        self._start_controller()
        if self._shape.accounts:
            self._make_accounts()
        self._start_nodes(self._nodes)
        return self.wait_until_registered()

    def restart_controller(self, *flags: str, prefix: Prefix | None = None) -> None:
        """Stops slurmctld, which saves its state, and starts it again with these flags.

        The nodes report to it some seconds later: see `wait_until_registered`.
        """
        self._stop(["slurmctld"], prefix)
        self._start_controller(*flags)

    def restart_node(self, name: str, *flags: str, prefix: Prefix | None = None) -> None:
        """Stops a node's slurmd and starts it again. Its jobs go on."""
        if name not in self._nodes:
            raise BadInput(f"the sandbox has no node {name!r}")
        before = queries.nodes(self.slurm, [name])[name].fields["SlurmdStartTime"]
        self._stop([name], prefix)
        time.sleep(1.02 - time.time() % 1)  # the controller shows start times in whole seconds
        self._start_nodes([name], *flags)
        self._wait_for_nodes([name], lambda node: node.fields["SlurmdStartTime"] != before)

    def restart_all(self, *, clean: bool = False) -> None:
        """Restarts the controller and all nodes. `clean` drops their saved state."""
        self._stop(["slurmctld", *self._nodes], None)
        flags = ["-c"] if clean else []
        self._start_controller(*flags)
        self._start_nodes(self._nodes, *flags)
        self.wait_until_registered()

    def reconfigure(self) -> None:
        """Has all daemons read their files again, by `scontrol reconfigure`."""
        if not (result := self.slurm.run(["scontrol", "reconfigure"])).ok:
            self._keeper.check()
            raise CouldNotCheck(str(result))
        self._on_change()
        self.wait_until_registered()

    def use_commands(self, prefix: Prefix) -> None:
        """From now on, sbatch and the other commands are those of another release."""
        self.slurm.environment = self._for_commands(self._at(prefix))

    def wait_until_registered(self) -> dict[str, NodeRecord]:
        """Waits until each node has reported to this controller, and returns their records.

        A job that is launched before then may hang for a minute.
        """
        return self._wait_for_nodes(self._nodes, lambda node: True)

    def _at(self, prefix: Prefix) -> Programs:
        return programs.at(prefix).by_usual_names(self._folder)

    def _stop(self, names: list[str], prefix: Prefix | None) -> None:
        successor = self._at(prefix) if prefix else None
        for name in names:
            self._keeper.stop(name)
        for name in names:
            self._keeper.wait_for(name, "stop", functools.partial(self._keeper.has_ended, name))
            self._programs[name] = successor or self._programs[name]
        self._on_change()

    def _make_accounts(self) -> None:
        self.slurm.query("scontrol", "show", "config")  # by now it has told the database its TRES
        for line in self._shape.accounts:
            words = shlex.split(line.replace("{user}", user_name()))
            if not (result := self.slurm.run(["sacctmgr", "--immediate", *words])).ok:
                raise CouldNotCheck(str(result))
        # slurmdbd tells a running controller in its own time. A new one asks for everything.
        self.restart_controller()

    def _start_controller(self, *flags: str) -> None:
        self._start("slurmctld", "slurmctld", ["-D", *flags], {})
        address = self._network.address, self._network.controller_port
        self._keeper.wait_for("slurmctld", "start", lambda: is_listening(*address))

    def _start_nodes(self, names: list[str], *flags: str) -> None:
        pid_files = {name: self._folder / "spool" / f"{name}.pid" for name in names}
        for name, pid_file in pid_files.items():
            pid_file.unlink(missing_ok=True)
            used = self._programs[name]
            files.write_cgroup_conf(self._folder, used.version)
            stepd = used.paths["slurmstepd"]
            own = {**self._own_munge(name), **files.listening(self._shape, self._network)}
            self._start(name, "slurmd", ["-D", "-N", name, "-d", stepd, *flags], own)
        for name, pid_file in pid_files.items():  # cheaper to look for than to ask the controller
            self._keeper.wait_for(name, "start", pid_file.exists)
            if not self._network.loopback:
                # Jobs read their node's file, and their srun must not listen as slurmd does.
                self._environment(name, self._programs[name], self._own_munge(name))

    def _own_munge(self, node: str) -> dict[str, str]:
        name = self._munge.get(node)
        return {"AuthInfo": f"socket={self._folder}/{name}.socket"} if name else {}

    def _start(
        self, name: str, program: str, arguments: Iterable[object], own: Mapping[str, str]
    ) -> None:
        used = self._programs[name]
        environment = self._environment(name, used, own)
        # Or hwloc would load the machine's X11, OpenCL and GPU libraries into every slurmstepd.
        environment["HWLOC_PLUGINS_PATH"] = str(self._folder / "no-plugins")
        argv = [*entering(self._network), used.paths[program], *arguments]
        self._keeper.start(name, argv, environment)

    def _for_commands(self, used: Programs) -> dict[str, str]:
        environment = self._environment("commands", used)
        if loopback := self._network.loopback:
            inside = self._environment("srun", used, files.listening(self._shape, self._network))
            confs = environment["SLURM_CONF"], inside["SLURM_CONF"]
            wrappers = loopback.wrappers(self._folder / "bin", used, *confs)
            environment["PATH"] = f"{wrappers}{os.pathsep}{environment.get('PATH', os.defpath)}"
        return environment

    def _environment(
        self, reader: str, used: Programs, own: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """Writes the settings that are this reader's own, and returns where it finds them."""
        plugins = {"PluginDir": str(used.plugin_dir)} if used != self._first else {}
        conf = files.write_variant(self._folder, reader, {**(own or {}), **plugins})
        return {**used.environment(self._inherited), **self._shape.environment, "SLURM_CONF": conf}

    def _wait_for_nodes(
        self, names: list[str], is_new: Callable[[NodeRecord], bool]
    ) -> dict[str, NodeRecord]:
        silent: list[str] = []
        for _ in ticks(self._keeper.PATIENCE, first=0.01, longest=0.2):
            self._keeper.check()
            try:
                records = queries.nodes(self.slurm)
            except CouldNotCheck:
                # A dying controller drops its connections a moment before it is seen to end.
                happens(lambda: self._keeper.has_ended("slurmctld"), 5)
                self._keeper.check()
                raise
            known = (records[name] for name in names if name in records)
            silent = [node.name for node in known if not (node.has_registered and is_new(node))]
            if not silent:
                return records
        raise CouldNotCheck(
            f"node {silent[0]} did not register. {self._keeper.last_words(silent[0])}"
        )
