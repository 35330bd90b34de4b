"""A node's GPU device files as a job finds them, which tell real cards from stand-ins."""

from __future__ import annotations

import enum
import re
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from atf.cluster.node import Node
from atf.cluster.polling import ticks
from atf.errors import CouldNotCheck, Wrong
from atf.slurm.commands import COMMAND_TIMEOUT
from atf.slurm.environment import DEVICE_VARIABLES

if TYPE_CHECKING:
    from atf.conf.expectations import Group
    from atf.jobs.cluster import Cluster
    from atf.jobs.task import Task

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
"""Work that yields whenever it waits for a node, so that one loop can serve many nodes."""

_NVIDIA, _DRM = 195, 226  # Linux's major numbers
_NVIDIA_FILES, _OTHER_FILES = "'/dev/nvidia[0-9]*'", "'/dev/dri/renderD*'"
# Where gres.conf names no files, they are those that AutoDetect finds, or is told to pretend to.
_STAT = """
pretended=${SLURM_CONF%/*}/fake_gpus.conf
if [ $# = 0 ] && [ -r "$pretended" ]; then
    while IFS='|' read -r type _ _ _ file _ || [ -n "$file" ]; do
        case $type in '#'* | '') ;; *) set -- "$@" "${file%%,*}" ;; esac
    done <"$pretended"
fi
for pattern in PATTERNS; do [ $# != 0 ] || { set -- $pattern; [ -e "$1" ] || shift; }; done
[ $# = 0 ] || exec stat -L -c '%t %T %n' -- "$@"
"""
# Asks for the right, and opens nothing: a render node of an unused partition never opens.
READABLE = 'for file; do if [ -r "$file" ]; then echo "$file"; fi; done'


class Devices(enum.Enum):
    """A value ends the words "no card was asked on nodes"."""

    NVIDIA = "NVIDIA's"
    DRM = "AMD's or Intel's"
    STAND_INS = "whose GPUs are stand-in devices"
    NONE = "where jobs find no device file of a GPU, and so no driver"
    NO_PROBE = "that have neither python3 nor nvidia-smi"
    NO_ROCM = "whose GPUs are not NVIDIA's, and unknown to AMD's compute driver"


@dataclass
class Survey:
    devices: Devices
    minors: Mapping[str, int]
    """Of each file that is there."""


_surveys: WeakKeyDictionary[Node, Survey] = WeakKeyDictionary()


def finish(work: Waiting[_T]) -> _T:
    for _ in ticks(float("inf")):
        try:
            next(work)
        except StopIteration as end:
            result: _T = end.value
            return result
    raise AssertionError("unreachable")


def output_of(task: Task, argv: Sequence[str]) -> Waiting[str]:
    command, deadline = task.spawn(argv), time.monotonic() + COMMAND_TIMEOUT
    while not command.has_ended:
        if time.monotonic() > deadline:
            raise CouldNotCheck(f"{task} ran no command in {COMMAND_TIMEOUT:.0f} s")
        yield
    return command.stdout


def survey(task: Task) -> Waiting[Survey]:
    """Of the task's node. A run looks once, so that stand-ins cost next to nothing."""
    node = task.node
    assert node, "salloc's shell runs on no node"
    if node not in _surveys:
        is_other = node.device_variables and DEVICE_VARIABLES[0] not in node.device_variables
        patterns = _OTHER_FILES if is_other else f"{_NVIDIA_FILES} {_OTHER_FILES}"
        argv = ["sh", "-c", _STAT.replace("PATTERNS", patterns), "sh", *_named(node)]
        _surveys[node] = parse_survey(node, (yield from output_of(task, argv)))
    return _surveys[node]


def parse_survey(node: Node, output: str) -> Survey:
    """What else the machine has does not count: cards beside stand-ins are not Slurm's to give."""
    rows = re.findall(r"(?m)^([0-9a-f]+) ([0-9a-f]+) (.+)$", output)
    majors = {int(major, 16) for major, _, _ in rows}
    minors = {file: int(minor, 16) for _, minor, file in rows}
    # A container may lack a card's file. That is a fault, and no reason to look away.
    if (
        _NVIDIA in majors
        or any(file.startswith("/dev/nvidia") for file in _named(node) if file not in minors)
        or any(file.startswith("/dev/nvidia-caps/") for file in minors)
    ):
        return Survey(Devices.NVIDIA, minors)
    others = Devices.DRM if _DRM in majors else Devices.STAND_INS if majors else Devices.NONE
    return Survey(others, minors)


def readable_files(task: Task) -> Waiting[set[str]]:
    """Those of its node's GPU files that no cgroup and no file mode keeps the task from."""
    files = (yield from survey(task)).minors
    return set((yield from output_of(task, ["sh", "-c", READABLE, "sh", *files])).splitlines())


def has_cards(node: Node) -> bool:
    """Whether a job has found cards there that can be asked."""
    return node in _surveys and _surveys[node].devices in (Devices.NVIDIA, Devices.DRM)


def demands(cluster: Cluster, node: Node) -> Group | None:
    expect = cluster.provider.site.expect
    return expect.group_of(node.name) if expect else None


def why_not_asked(cluster: Cluster, node: Node) -> str | None:
    """Once the node is known to have no card to ask. Raises Wrong if site.toml wants one."""
    if node not in _surveys or has_cards(node):
        return None
    why = f"no card was asked on nodes {_surveys[node].devices.value}"
    remarks = cluster.history.observed.remarks
    remarks += [why] * (why not in remarks)
    if group := demands(cluster, node):
        if any(
            (
                group.real_cards,
                group.model,
                group.min_driver,
                group.mps_enforced,
                group.mps_multiuser,
            )
        ):
            raise Wrong(f"{node} is expected to have real cards, but {why}")
        if group.confinement and not node.confines_devices:
            raise Wrong(f"{node} is expected to confine jobs, but lacks ConstrainDevices=yes")
    return why


def _named(node: Node) -> list[str]:
    lines = node.gres_lines("gpu") or ()
    return list(dict.fromkeys(f for line in lines for f in line.files or line.multiple_files[:1]))
