"""What one task was told about its GPUs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.errors import NotApplicable, Wrong
from atf.slurm.environment import DEVICE_VARIABLES, PERCENTAGE, PIPES

_NUMBER = re.compile(r"0|[1-9][0-9]*")
_UUID = re.compile(r"(GPU|MIG)-[\w/-]+")
# Stands among the variables of a bound and confined task, though atf puts it there.
_READABLE = "GPUs whose files it can read"
_UNKNOWN = "unknown"
_MPS_INDEX = "the index of an MPS job's GPU in CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class View:
    """A task's variables. `node` is None for salloc's shell, which runs on the submit host."""

    node: Node | None
    rank: int
    env: Mapping[str, str]
    """Only the variables about GPUs and about the task's place in its job."""
    in_step: bool

    @property
    def devices(self) -> tuple[int, ...]:
        """The GPUs that the task sees, by their node-wide index, as the controller counts them."""
        name = self.device_variable
        seen = self.listed(name)
        by_uuid = any(map(_UUID.fullmatch, seen))
        if self._are_left_by_the_script:
            return ()
        if seen in ([], ["0"]) and self._may_have_a_daemon_for_its_gpu:
            return self.indices(self.index_variable)
        renumbered = self.node and self.node.confines_devices and name in DEVICE_VARIABLES
        renumbered = renumbered or (PERCENTAGE in self.env and self._lacks(_MPS_INDEX))
        if not seen or not (by_uuid or renumbered):
            return self.indices(name)
        if self.env.get(_READABLE) == _UNKNOWN:
            raise NotApplicable(f"only File= in gres.conf could tell which GPUs {self} is bound to")
        granted = self.indices(self.index_variable)
        numbers = [str(index) for index in (range(len(granted)) if renumbered else granted)]
        if not (_names_each_once(seen, numbers) if by_uuid else seen == numbers):
            wanted = f"{len(granted)} different devices" if by_uuid else ",".join(numbers)
            raise Wrong(
                f"{self} has {name}={self.env[name]}; expected {wanted or 'none'}, "
                f"for its GPUs {list(granted)}"
            )
        return granted

    @property
    def percentage(self) -> int | None:
        """CUDA_MPS_ACTIVE_THREAD_PERCENTAGE; None where it is not set."""
        return self._number(PERCENTAGE)

    @property
    def shards(self) -> int | None:
        """SLURM_SHARDS_ON_NODE; None where it is not set."""
        return self._number("SLURM_SHARDS_ON_NODE")

    @property
    def device_variable(self) -> str:
        """The variable that tells programs on this node which GPUs to use."""
        if self.node is None or PERCENTAGE in self.env:
            return DEVICE_VARIABLES[0]
        if self.node.is_of_any_vendor:
            return next(filter(self.env.__contains__, DEVICE_VARIABLES), DEVICE_VARIABLES[0])
        return (*self.node.device_variables, self.index_variable)[0]

    @property
    def index_variable(self) -> str:
        """The list of the task's GPUs that is never renumbered: Slurm's own, where that is true."""
        if self.env.get(_READABLE, _UNKNOWN) != _UNKNOWN:
            return _READABLE
        return "SLURM_STEP_GPUS" if self.in_step else "SLURM_JOB_GPUS"

    def listed(self, name: str) -> list[str]:
        value = self.env.get(name, "")
        return [] if value in ("", "NoDevFiles") else value.split(",")

    def indices(self, name: str) -> tuple[int, ...]:
        if not all(map(_NUMBER.fullmatch, self.listed(name))):
            raise Wrong(f"{self} has {name}={self.env[name]!r}, which is no list of devices")
        return tuple(sorted(map(int, self.listed(name))))

    def __str__(self) -> str:
        who = f"task {self.rank}" if self.in_step else "the script"
        return f"{who} on {self.node or 'the submit host'}"

    @property
    def _are_left_by_the_script(self) -> bool:
        is_given_none = self.in_step and "SLURM_STEP_GPUS" not in self.env
        return is_given_none and self._lacks("cleared variables in a step without GRES")

    @property
    def _may_have_a_daemon_for_its_gpu(self) -> bool:
        """Its clients know that GPU as 0, or need no variable. Only the card shows which it is."""
        if self.node is None or PERCENTAGE not in self.env:
            return False
        return PIPES in self.env or not {"prolog", "prolog[0]"}.isdisjoint(self.node.config)

    def _lacks(self, feature: str) -> bool:
        return self.node is not None and not self.node.supports(feature)

    def _number(self, name: str) -> int | None:
        if name not in self.env:
            return None
        if not _NUMBER.fullmatch(self.env[name]):
            raise Wrong(f"{self} has {name}={self.env[name]!r}, which is no whole number")
        return int(self.env[name])


def _names_each_once(seen: list[str], numbers: list[str]) -> bool:
    """MIG slices go by UUID, and whole GPUs beside them keep their numbers: `0,MIG-...`."""
    are_known = all(entry in numbers or _UUID.fullmatch(entry) for entry in seen)
    return are_known and len(set(seen)) == len(seen) == len(numbers)


def with_readable_gpus(report: Mapping[str, str], node: Node | None) -> dict[str, str]:
    """A task's variables, and its GPUs by their files if the gate was asked about those.

    Where devices are confined, Slurm tells each bound task that it has the first of its step's
    GPUs, even in SLURM_STEP_GPUS. Only the kernel knows which it has.
    """
    env = dict(report)
    readable = env.pop("readable", None)
    if readable is None or node is None or not node.confines_devices:
        return env
    index_of = {gpu.file: str(gpu.index) for gpu in node.gpus if gpu.file}
    if len(index_of) == len(node.gpus):
        env[_READABLE] = ",".join(index_of[f] for f in readable.splitlines() if f in index_of)
    elif len(node.gpus) > 1:
        env[_READABLE] = _UNKNOWN
    return env
