"""One look at a task's cards: what Slurm granted, and what the driver showed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from atf.cluster.node import Node
from atf.probe import SERVICES
from atf.rules.history import Hold
from atf.rules.view import View

if TYPE_CHECKING:
    from atf.conf.expectations import Group

EXCLUSIVE_PROCESS, PROHIBITED = "EXCLUSIVE_PROCESS", "PROHIBITED"
_UUID_LENGTH = 40


@dataclass(frozen=True)
class Seen:
    """A card or MIG slice, as CUDA shows it. Without Python, only UUID and name are known."""

    uuid: str
    name: str
    megabytes: int = 0
    multiprocessors: int | None = None
    """As many as the task may use: under MPS, its share of them."""
    is_mps_client: bool | None = None
    near_cpus: str | None = None
    fault: str | None = None
    """Why it did not compute rightly."""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})"


@dataclass(frozen=True)
class Process:
    """A process on a card. Where /proc hides it, only its id and memory are known."""

    pid: int
    memory: int | None
    is_graphics: bool = False
    name: str = ""
    user: str = ""
    job: str = ""

    @property
    def is_service(self) -> bool:
        """Whether it serves others, as an MPS or X server does."""
        return self.is_graphics or self.name in SERVICES


@dataclass(frozen=True)
class State:
    """What a card or MIG slice says of itself through NVML. None where it does not say."""

    uuid: str
    name: str
    minor: int | None = None
    """The minor number of its device file. A slice has its card's."""
    is_slice: bool = False
    is_partitioned: bool = False
    used: int | None = None
    """Bytes, without those that the driver keeps for itself."""
    free: int | None = None
    processes: Sequence[Process] = ()
    compute_mode: str | None = None
    is_remapping_pending: bool | None = None
    has_remapping_failed: bool | None = None
    uncorrected_errors: int | None = None
    """Since the driver was loaded."""
    lanes: int | None = None
    most_lanes: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})"


@dataclass(frozen=True)
class Sight:
    """What the driver shows one task."""

    cards: Sequence[Seen] = ()
    outside_mps: Sequence[Seen] = ()
    """Its cards as they are without a daemon, where it may have reached one."""
    reach: Sequence[Seen] | None = None
    """What it finds by ignoring its variables and MPS, if that was asked."""
    states: Sequence[State] | None = None
    """All that it may open, in the order of the PCI bus. None without NVML."""
    uuids: Mapping[int, str] = field(default_factory=dict)
    """By the minor number of the device file."""
    is_multiuser: bool | None = None
    """Whether its MPS daemon serves several users at once. None where /proc does not show it."""
    failure: str | None = None
    nvml_failure: str | None = None
    driver: str = ""
    cpus: Sequence[int] = ()
    pipes: str = ""
    has_daemon: bool = False
    has_computed: bool = True
    on_node: int | None = None
    """How many GPUs the kernel has, where it tells also of those that the task cannot open."""


@dataclass(frozen=True, eq=False)
class Look:
    who: str
    hold: Hold
    view: View
    gpus: tuple[int, ...]
    granted: tuple[str, ...] | None
    """The UUIDs behind `gpus`, found without CUDA. None where nothing tells."""
    sight: Sight
    demands: Group | None = None
    socket_of: Mapping[int, int] | None = None
    """The socket of each CPU, by the kernel's numbers, if the task must be near its cards."""

    @property
    def node(self) -> Node:
        return self.hold.node

    @property
    def is_whole(self) -> bool:
        """Whether it was granted whole GPUs, and not a share of one."""
        return bool(self.gpus) and not self.hold.allocation.kind

    @property
    def uuids(self) -> list[str]:
        return [card.uuid for card in self.sight.cards]

    @property
    def states(self) -> list[State]:
        """Those of its own cards."""
        own = self.granted or (self.uuids if len(self.uuids) <= len(self.gpus) else ())
        return [state for state in self.sight.states or () if state.uuid in own]

    @property
    def is_measured(self) -> bool:
        """Whether it is known how many multiprocessors its cards have outside MPS."""
        counted = {card.uuid for card in self.sight.outside_mps if card.multiprocessors}
        return set(self.uuids) <= counted

    @property
    def must_be_confined(self) -> bool:
        return self.node.confines_devices or bool(self.demands and self.demands.confinement)

    def whole(self, card: Seen) -> Seen:
        """The card as it is outside MPS, whose daemon may cut down even a client of 100 percent."""
        return next((each for each in self.sight.outside_mps if each.uuid == card.uuid), card)

    def gpus_behind(self, uuid: str) -> tuple[int, ...]:
        """The GPU that is this card, or all that it may be."""
        if self.granted and uuid in self.granted and all(g.file for g in self.node.gpus):
            return (self.gpus[self.granted.index(uuid)],)
        return self.gpus


def granted_uuids(
    view: View, gpus: Sequence[int], minors: Mapping[str, int], sight: Sight
) -> tuple[str, ...] | None:
    """The cards that Slurm means by these GPUs. `minors` has the number of each device file."""
    node, named = view.node, view.listed(view.device_variable)
    assert node
    usable = [state for state in sight.states or () if not state.is_partitioned]
    sliced = {state.minor for state in sight.states or () if state.is_partitioned}
    numbers = [minors.get(node.gpus[index].file or "", -1) for index in gpus]
    if all(number in sight.uuids and number not in sliced for number in numbers):
        return tuple(sight.uuids[number] for number in numbers)
    # Before driver 470 a slice was named MIG-GPU-.../1/0, which CUDA does not repeat.
    is_named = len(named) == len(gpus) and all(len(name) == _UUID_LENGTH for name in named)
    if is_named and any(name.startswith("MIG-") for name in named):
        return tuple(named)
    if len(usable) == len(gpus) and (node.confines_devices or len(gpus) == len(node.gpus)):
        return tuple(state.uuid for state in usable)
    by_file = sorted(usable, key=lambda state: state.minor or 0)
    # NVML's plugin numbers by the bus, the one without a library by file, gres.conf type by type.
    orders = {"nvml": usable, "nvidia": by_file}
    is_plain = by_file == usable and (node.detection or len(node.gpu_types) < 2)
    order = orders.get(node.detection or "", usable if is_plain else None)
    if order and len(order) == len(node.gpus) and not sliced and sight.on_node is None:
        return tuple(order[index].uuid for index in gpus)
    return tuple(named) if is_named else None
