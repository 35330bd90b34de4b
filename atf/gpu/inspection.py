"""Asks the cards behind a test's tasks, and enters their answers into its history."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from atf.cluster.node import Node
from atf.errors import CouldNotCheck, NotApplicable, Wrong
from atf.gpu import amd, asking
from atf.gpu.asking import NoProbe, together
from atf.jobs import devices
from atf.jobs.devices import Devices, Waiting, finish, output_of
from atf.rules.cards import mps, promises, risks
from atf.rules.cards.look import Look, Sight, granted_uuids
from atf.rules.observations import Card
from atf.rules.violation import Rule
from atf.slurm.gres import total

if TYPE_CHECKING:
    from atf.jobs.cluster import Cluster
    from atf.jobs.job_or_step import JobOrStep
    from atf.jobs.task import Task

# A probe is charged 46 MiB by a cgroup, and counts 140 where Slurm adds up resident sizes.
MEGABYTES_PER_PROBE, MEGABYTES_OF_THE_REST = 160, 96

_T = TypeVar("_T")
# What a neighbour can do to a share of a card: take all memory, or keep MPS for another user.
_CROWDED = re.compile("OUT_OF_MEMORY|not answer|MPS_|UNAVAILABLE")
_SOCKETS = "grep -H . /sys/devices/system/cpu/cpu[0-9]*/topology/physical_package_id"
# The driver frees the memory of the job before a moment after its processes have ended.
_FREEING_SECONDS = 2


def binds_to_sockets(node: Node) -> bool:
    """Whether Slurm knows the sockets of the node's GPUs, and pins tasks to their CPUs."""
    pins = "affinity" in (plugins := node.config.get("taskplugin", "")) or (
        "cgroup" in plugins and node.has_setting("ConstrainCores", "yes")
    )
    return pins and node.sockets > 1 and any(item.sockets for item in node.record.gres)


def probes_at_once(megabytes: int) -> int | None:
    """How many fit into a job's memory. None where Slurm does not count memory."""
    room = (megabytes - MEGABYTES_OF_THE_REST) // MEGABYTES_PER_PROBE
    return max(1, room) if megabytes else None


class Cards:
    """The cards as one test sees them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._observed = cluster.history.observed
        self.looks: list[Look] = []
        self._folder = cluster.provider.workspace.path

    def check(self, *holders: JobOrStep, reach: bool = False, sockets: bool = False) -> list[Look]:
        """Raises Wrong unless all tasks of these jobs or steps have the cards they were granted.

        Returns nothing for a task whose cards cannot be asked, and has the verdict say so.
        """
        __tracebackhide__ = True
        works = [
            self.ask(holder, task, task.devices, reach=reach, sockets=sockets)
            for holder in holders
            for task in holder.tasks
        ]
        looks = list(filter(None, finish(together(works))))
        if violations := promises.violations(looks):
            for each in violations:
                self._observed.blamed.add(each.holds[0].node.name)
                if len(each.gpus) == 1:
                    self._observed.is_right[each.holds[0].node.name, each.gpus[0]] = False
            raise Wrong("\n".join(dict.fromkeys(each.text for each in violations)))
        return looks

    def require(self, node: Node) -> None:
        """Skips the test if the node is known to have no card that could be asked."""
        if why := devices.why_not_asked(self._cluster, node):
            raise NotApplicable(why)

    def may_ask(self, node: Node) -> bool:
        """False once the node is known to have no card to ask. Wrong, if site.toml wants one."""
        return not devices.why_not_asked(self._cluster, node)

    def ask(
        self,
        holder: JobOrStep,
        task: Task,
        gpus: tuple[int, ...],
        *,
        reach: bool = False,
        sockets: bool = False,
    ) -> Waiting[Look | None]:
        """`gpus` are those that the task has by Slurm's account."""
        survey = yield from devices.survey(task)
        hold = next(hold for hold in holder.holds if hold.node is task.node)
        node = hold.node
        if not self.may_ask(node):
            return None
        self._learn_types(node, gpus)
        who = str(holder) if len(holder.tasks) == 1 else f"task {task.rank} of {holder}"
        look = Look(who, hold, task, gpus, None, Sight(), devices.demands(self._cluster, node))
        try:
            if survey.devices is Devices.NVIDIA:
                look = yield from self._ask_nvidia(look, task, reach=reach)
            elif sight := (yield from amd.look(task, reach=reach)):
                granted = granted_uuids(task, gpus, survey.minors, sight)
                look = replace(look, granted=granted, sight=sight)
                _add(self._observed.warnings, risks.stacked_variables(look))
            else:
                survey.devices = Devices.NO_ROCM
        except NoProbe:
            survey.devices = Devices.NO_PROBE
        if not self.may_ask(node):
            return None
        if sockets and not any(promises.of_one(look)):
            look = replace(look, socket_of=(yield from _sockets(task, look)))
            if not look.socket_of:
                _add(self._observed.remarks, ["some jobs cannot see which socket a card is on"])
        self._enter(look, reach=reach)
        return look

    def _ask_nvidia(self, look: Look, task: Task, *, reach: bool) -> Waiting[Look]:
        minors, begun = (yield from devices.survey(task)).minors, time.monotonic()
        while True:
            sight = yield from asking.before_cuda(task, self._folder, reach=reach)
            look = replace(look, granted=granted_uuids(task, look.gpus, minors, sight), sight=sight)
            if not any(promises.leftovers(look)) or time.monotonic() - begun > _FREEING_SECONDS:
                break
            yield from _pause(_FREEING_SECONDS / 4)
        if not sight.has_computed:
            return look
        count, granted = len(look.gpus), look.granted or ()
        # A client of a second user would make the daemon hold up the first user's new ones.
        in_use = self._cluster.provider.last_seen[look.node.name].gres_used
        is_beside_mps = look.is_whole and sight.has_daemon and total(in_use, "mps") > 0
        is_in_the_way = is_beside_mps and not mps.has_roots_server(look)
        if is_in_the_way:
            remark = "beside MPS jobs, it was not asked whether their daemon limits a whole GPU"
            _add(self._observed.remarks, [remark])
        sight = yield from asking.through_cuda(
            task, self._folder, sight, count, granted, reach=reach, mps=not is_in_the_way
        )
        return replace(look, sight=sight)

    def _learn_types(self, node: Node, gpus: tuple[int, ...]) -> None:
        if not all(map(node.is_type_known, gpus)):
            in_use = self._cluster.provider.look_at([node.name], anew=True)[node.name].gres_used
            for item in in_use:
                if item.name == "gpu" and item.type:
                    node.learn_types(dict.fromkeys(item.indices, item.type))

    def _enter(self, look: Look, *, reach: bool) -> None:
        node, sight, faults = look.node, look.sight, list(promises.of_one(look))
        troubles = "; ".join(filter(None, (sight.failure, *(card.fault for card in sight.cards))))
        may_be_crowded = (sight.has_daemon or not look.is_whole) and _CROWDED.search(troubles)
        is_explained = any(promises.told_by_cards(look)) or any(promises.leftovers(look))
        if may_be_crowded and not is_explained and self._cluster.group.visitors([node.name]):
            raise CouldNotCheck(
                f"{look.who} shares {node} with other people's jobs, and {troubles}"
            )
        self.looks.append(look)
        _add(self._observed.warnings, risks.warnings(look))
        _add(self._observed.remarks, risks.remarks(look))
        if not any(each.rule is Rule.GRANTED_CARD for each in faults):
            for seen in map(look.whole, sight.cards):
                gpus = look.gpus_behind(seen.uuid)
                gpu = gpus[0] if len(gpus) == 1 else None
                card = Card(node.name, gpu, seen.uuid, seen.name, seen.megabytes, sight.driver)
                _add(self._observed.cards, [card])
        if not faults:
            _add(self._observed.remarks, _gaps(look, reach=reach))


def _gaps(look: Look, *, reach: bool) -> Iterable[str]:
    """What could not be seen must not pass for right. Raises where the check depends on it."""
    node, sight, group = look.node, look.sight, look.demands
    if reach and sight.reach is None:
        raise CouldNotCheck(f"the driver of {node} fails when it is asked about all its cards")
    if not look.gpus:
        return
    if sight.nvml_failure:
        raise CouldNotCheck(f"{look.who} cannot ask NVML on {node}: {sight.nvml_failure}")
    if group and group.min_driver and not sight.driver:
        raise CouldNotCheck(f"{look.who} cannot tell the version of {node}'s driver")
    if sight.on_node is not None:
        yield "AMD's cards were counted and identified from the kernel, and none computed"
    elif not sight.has_computed:
        yield "without python3, nvidia-smi only listed the cards"
    elif sight.states is None:
        yield "without libnvidia-ml.so.1, no card was asked whether it is empty and healthy"
    elif look.is_whole and any(state.used is None for state in look.states):
        yield "some cards do not tell jobs whether they are empty"
    if look.granted is None and sight.states is not None:
        yield (
            "it is unknown whether jobs got the very cards that they were granted: "
            "that takes File= in a gres.conf that can be read here"
        )
    if (
        reach
        and sight.states is None
        and any(card.is_slice for card in sight.cards)
        and sight.has_computed
    ):
        raise CouldNotCheck(f"without NVML, {look.who} cannot tell which MIG slices it can open")
    if look.view.percentage and not look.is_measured:
        gap = "no MPS percentage was measured where CUDA cannot be asked without the daemon"
        if group and group.mps_enforced:
            raise CouldNotCheck(f"{node} is expected to enforce MPS, but {gap}")
        yield gap
    if mps.is_client(look) and sight.is_multiuser is None and not mps.has_its_own_daemon(look):
        gap = "jobs cannot see in /proc whether the MPS daemon serves several users at once"
        if group and group.mps_multiuser:
            raise CouldNotCheck(f"site.toml demands mps_multiuser of {node}, but {gap}")
        yield gap


def _sockets(task: Task, look: Look) -> Waiting[dict[int, int]]:
    listing = yield from output_of(task, ["sh", "-c", _SOCKETS])
    socket_of = {int(c): int(s) for c, s in re.findall(r"cpu(\d+)/.*:(-?\d+)", listing)}
    cpus, cards = set(look.sight.cpus), look.sight.cards
    is_told = cpus and cpus <= set(socket_of) and all(card.near_cpus for card in cards)
    return socket_of if is_told else {}


def _pause(seconds: float) -> Waiting[None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        yield


def _add(items: list[_T], new: Iterable[_T]) -> None:
    for item in new:
        if item not in items:
            items.append(item)
