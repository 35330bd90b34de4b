"""A private folder in which slurmctld and slurmd load what they are given, and end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from atf.cluster.polling import happens, ticks
from atf.cluster.shape import NodeShape, Shape
from atf.conf.conffile import Line, Place
from atf.conf.slurmconf import SlurmConf
from atf.doctor.loading import allowed, no_datagrams, plugins
from atf.errors import CouldNotCheck
from atf.sandbox import files, network
from atf.sandbox.control import start_munge
from atf.sandbox.keeper import Keeper
from atf.sandbox.programs import Programs
from atf.sandbox.provider import temporary_folder
from atf.slurm.commands import Slurm
from atf.slurm.releases import idle_cgroup_conf

LAST_KEY = "AtfStopsHere"
"""No Slurm has this key, so a daemon that reads it stops before it acts on any other."""
LAST_VALUE = "TreeWidth=0"
"""Slurm complains of this and goes on, but only once no other value has made it give up."""
NO_PLACE = Place(Path(), 0)
ANY_NODE = Line((("NodeName", "any"), ("NodeAddr", "127.0.0.1")), NO_PLACE)
ANY_PARTITION = Line((("PartitionName", allowed.STAND_IN),), NO_PLACE)

_THE_SITES = {"clustername", "debugflags", "grestypes", "selecttype", "selecttypeparameters"}
_TOPOLOGY = ("switchname", "blockname", "blocksizes")
_COMPLAINT = re.compile(r"(?:^|[:\]] )((?:error|fatal|warning): .*)", re.MULTILINE)
_RUNNING = "Running as primary controller"


@dataclass(frozen=True)
class Outcome:
    has_stopped: bool
    complaints: tuple[str, ...]


class Daemons:
    """Each method writes the files anew from the lines that it is given."""

    def __init__(self, programs: Programs, cleanup: contextlib.ExitStack) -> None:
        if os.uname().machine not in no_datagrams.SOCKET_CALLS:
            raise CouldNotCheck(f"atf cannot isolate Slurm's daemons on {os.uname().machine}")
        ports = network.claim(1, cleanup)
        self._folder = Path(tempfile.mkdtemp(prefix="atf-doctor-", dir=temporary_folder()))
        self._keeper = Keeper(self._folder)
        cleanup.callback(self._keeper.close)
        self._programs = programs.by_usual_names(self._folder)
        self._runs = itertools.count()
        # A sandbox's own settings keep the copy apart from the machine.
        files.write(self._folder, Shape((NodeShape(count=1, gres=""),)), programs, ports)
        own = SlurmConf.read(self._folder / "slurm.conf").settings
        self._own = {it.key: it.value for key, it in own.items() if key not in _THE_SITES}
        self._own |= {"PluginDir": self._link_plugins(), "SlurmdPort": str(ports.node_ports[0])}
        self._own["SlurmdSpoolDir"] = str(self._folder / "spool")
        base = {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
        }
        environment = {
            **self._programs.environment(base),
            "SLURM_CONF": str(self._folder / "slurm.conf"),
            "HWLOC_PLUGINS_PATH": str(self._folder / "no-plugins"),
        }
        self._slurm = Slurm(environment, on_start=self._keeper.watch)
        start_munge(self._keeper, self._folder, self._programs)

    def parse(self, lines: Sequence[Line]) -> Outcome:
        """What slurmctld says of the keys of slurm.conf."""
        key, _, value = LAST_VALUE.partition("=")
        self._write(lines, {**self._own, key: value, LAST_KEY: "1"})
        outcome = self._run("slurmctld", "-D")
        if not any(LAST_KEY in complaint for complaint in outcome.complaints):
            said = "; ".join(outcome.complaints)
            if "fatal: " not in said:
                raise CouldNotCheck(f"slurmctld did not read the files: {said}")
        return outcome

    def start_controller(self, lines: Sequence[Line], *, has_host: bool) -> Outcome:
        """Whether slurmctld comes up, on slurm.conf's lines and those of topology.conf."""
        own = {key: value for key, value in self._own.items() if has_host or key != "SlurmctldHost"}
        self._write(lines, own)
        shutil.rmtree(self._folder / "state")
        (self._folder / "state").mkdir()
        name = f"slurmctld-{next(self._runs)}"
        argv = self._muffled("slurmctld", "-D", "-c", "-v")
        self._keeper.start(name, argv, self._slurm.environment)
        log = self._folder / "log" / f"{name}.out"
        for _ in ticks(Keeper.PATIENCE):
            if self._keeper.has_ended(name):
                return self._outcome(True, log.read_text(errors="replace"))
            is_up = log.exists() and _RUNNING in log.read_text(errors="replace")
            if is_up and self._slurm.run([str(self._programs.paths["sinfo"]), "-s"]).ok:
                said = log.read_text(errors="replace")
                self._keeper.stop(name)
                if happens(lambda: self._keeper.has_ended(name), Keeper.PATIENCE):
                    return self._outcome(False, said)
        raise CouldNotCheck(
            f"slurmctld neither started nor stopped. {self._keeper.last_words(name)}"
        )

    def load_node(
        self, name: str, lines: Sequence[Line], cgroup: Sequence[Line], gres: Sequence[Line]
    ) -> Outcome:
        """Whether `slurmd -G`, which looks at the devices and ends, takes a node's files."""
        self._write(lines, self._own, cgroup, gres)
        return self._run("slurmd", "-G", "-N", name)

    @functools.cached_property
    def usual_complaints(self) -> set[str]:
        """What the daemons say even of the plainest files. Raises if they stop on those too."""
        lines = [Line((("ClusterName", "atf"),), NO_PLACE), ANY_NODE, ANY_PARTITION]
        outcomes = self.start_controller(lines, has_host=True), self.load_node("any", lines, [], [])
        for outcome in outcomes:
            if outcome.has_stopped:
                raise CouldNotCheck(
                    f"its daemons do not run here: {' '.join(outcome.complaints[-2:])}"
                )
        return {complaint for outcome in outcomes for complaint in outcome.complaints}

    def _with_stand_ins(self, lines: Iterable[Line]) -> Iterator[Line]:
        dev = self._folder / "dev"
        for line in lines:
            for name in re.findall(r"\{dev\}/(\w+)", _text([line])):
                if not (dev / name).is_symlink():
                    (dev / name).symlink_to(os.devnull)
            pairs = tuple((key, value.replace("{dev}", str(dev))) for key, value in line.pairs)
            yield dataclasses.replace(line, pairs=pairs)

    def _run(self, *argv: str) -> Outcome:
        result = self._slurm.run(self._muffled(*argv), cwd=self._folder)
        return self._outcome(not result.ok, result.stderr)

    def _outcome(self, has_stopped: bool, output: str) -> Outcome:
        output = output.replace(f"{self._folder}/", "")
        return Outcome(has_stopped, tuple(_COMPLAINT.findall(output)))

    def _muffled(self, program: str, *arguments: str) -> list[str]:
        path = str(self._programs.paths[program])
        return [sys.executable, "-I", "-S", no_datagrams.__file__, path, *arguments]

    def _write(
        self,
        lines: Sequence[Line],
        own: Mapping[str, str],
        cgroup: Sequence[Line] = (),
        gres: Sequence[Line] = (),
    ) -> None:
        """Our own settings come last, where they win."""
        idle = f"CgroupMountpoint={self._folder}/dev\n{idle_cgroup_conf(self._programs.version)}"
        ours = "".join(f"{key}={value}\n" for key, value in own.items())
        texts = {
            "slurm.conf": _text(line for line in lines if line.kind not in _TOPOLOGY) + ours,
            "topology.conf": _text(line for line in lines if line.kind in _TOPOLOGY),
            "cgroup.conf": _text(cgroup) + idle,
            "gres.conf": _text(self._with_stand_ins(gres)),
        }
        for name, text in texts.items():
            (self._folder / name).write_text(text)

    def _link_plugins(self) -> str:
        """Slurm opens every plugin of a kind when it misses one, so the site's must be absent."""
        folder = self._folder / "plugins"
        folder.mkdir()
        for path in plugins.folder_of(self._programs).glob("*.so"):
            kind, _, name = path.stem.partition("_")
            if name in allowed.PLUGINS.get(kind, (name,)):
                (folder / path.name).symlink_to(path)
        return str(folder)


def _text(lines: Iterable[Line]) -> str:
    return "".join(" ".join(f'{key}="{value}"' for key, value in it.pairs) + "\n" for it in lines)
