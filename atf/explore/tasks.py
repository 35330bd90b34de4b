"""The files through which tasks tell their variables and hear when to end."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from atf.cluster.node import Node
from atf.errors import CouldNotCheck
from atf.explore.commands import RECORD_FILE, SCRIPTS
from atf.rules.view import View
from atf.slurm.commands import Slurm
from atf.slurm.records import JobRecord


class Tasks:
    """Those of a step, or the script of a batch job, go by its name."""

    def __init__(self, folder: Path, slurm: Slurm) -> None:
        self.folder = folder
        # By a process of its own: a file cannot be run while another thread's fork holds it open.
        for name, text in SCRIPTS.items():
            write = ["sh", "-c", 'cat >"$0" && chmod +x "$0"', name]
            if not (result := slurm.run(write, input=text, cwd=folder)).ok:
                raise CouldNotCheck(str(result))

    def take_record(self) -> JobRecord | None:
        """What the last run has kept of its job, if it came so far."""
        path = self.folder / RECORD_FILE
        text = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)
        return next(iter(JobRecord.parse_all(text)), None)

    def prepare(self, name: str) -> Path:
        """Returns an empty file for what srun has to say."""
        (self.folder / f"{name}.hold").unlink(missing_ok=True)
        os.mkfifo(self.folder / f"{name}.hold")
        for suffix in ("told", "log"):
            (self.folder / f"{name}.{suffix}").write_text("")
        return self.folder / f"{name}.log"

    def told(self, name: str) -> list[str]:
        """A line for each task that has begun."""
        return sorted((self.folder / f"{name}.told").read_text().split("\n")[:-1])

    def release(self, name: str) -> None:
        with os.fdopen(os.open(self.folder / f"{name}.hold", os.O_RDWR), "w") as pipe:
            pipe.write("\n" * len(self.told(name)))


def variables(line: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in line.split())}


def views_by_node(
    told: Sequence[str], nodes: Mapping[str, Node], *, in_step: bool
) -> dict[str, list[View]]:
    views: dict[str, list[View]] = {}
    for rank, env in enumerate(map(variables, told)):
        node = env["SLURMD_NODENAME"]
        views.setdefault(node, []).append(View(nodes[node], rank, env, in_step))
    return views
