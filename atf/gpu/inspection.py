"""Asks the cards behind a test's tasks, judges what they say, and records it for the report."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from atf.cluster.node import Node
from atf.conf.expectations import GpuCounts, Group, Names
from atf.errors import CouldNotCheck, NotApplicable, Wrong
from atf.gpu import asking, files, promises
from atf.gpu.asking import NoProbe, Waiting, finish, output_of, together
from atf.gpu.promises import Grant
from atf.rules.observations import Card

if TYPE_CHECKING:
    from atf.jobs.cluster import Cluster
    from atf.jobs.job_or_step import JobOrStep
    from atf.jobs.task import Task

_T = TypeVar("_T")
_NO_DEMANDS = Group(Names(), GpuCounts())
_NO_PROBE = "that have neither python3 nor nvidia-smi"
# What a neighbour can do to a share of a card: take all memory, or keep MPS for another user.
_CROWDED = re.compile("OUT_OF_MEMORY|not answer|MPS_|UNAVAILABLE")
_SOCKETS = "grep -H . /sys/devices/system/cpu/cpu[0-9]*/topology/physical_package_id"

# A run looks at each node's files once, so that stand-ins cost next to nothing.
_files: WeakKeyDictionary[Node, dict[str, int]] = WeakKeyDictionary()
_why_not: WeakKeyDictionary[Node, str | None] = WeakKeyDictionary()


def device_files(task: Task) -> Waiting[list[str]]:
    """The files of the GPUs of the task's node, also where gres.conf names none."""
    node = _node_of(task)
    if node not in _files:
        _files[node] = files.parse_survey((yield from output_of(task, files.survey_command(node))))
        _why_not[node] = files.why_no_card(node, _files[node])
    return list(_files[node])


def files_that_open(task: Task) -> Waiting[set[str]]:
    command = files.opening_command((yield from device_files(task)))
    return set((yield from output_of(task, command)).splitlines())


def binds_to_sockets(node: Node) -> bool:
    """Whether Slurm knows the sockets of the node's GPUs, and pins tasks to their CPUs."""
    pins = "affinity" in (plugins := node.config.get("taskplugin", "")) or (
        "cgroup" in plugins and node.has_setting("ConstrainCores", "yes")
    )
    return pins and node.sockets > 1 and any(item.sockets for item in node.record.gres)


class Cards:
    """The cards as one test sees them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._observed = cluster.history.observed

    def check(self, *holders: JobOrStep, reach: bool = False, sockets: bool = False) -> list[Grant]:
        """Raises Wrong unless all tasks of these jobs or steps have the cards they were granted.

        Returns nothing for a task whose cards cannot be asked, and has the verdict say so.
        """
        __tracebackhide__ = True
        asked = [(holder, task) for holder in holders for task in holder.tasks]
        works = [self.ask(str(holder), task, task.devices, reach=reach) for holder, task in asked]
        found = zip(asked, finish(together(works)), strict=True)
        grants = [(task, grant) for (_, task), grant in found if grant]
        faults = []
        for task, grant in grants:
            texts, of_the_gpu = list(promises.mps_faults(grant)), self.gpu_faults(grant)
            if of_the_gpu and len(grant.gpus) == 1 and not texts:
                self._observed.is_right[grant.node.name, grant.gpus[0]] = False
            texts += of_the_gpu
            texts += self.reach_faults(grant) if reach else []
            texts += finish(self.socket_faults(task, grant)) if sockets else []
            where = (
                f"{grant.node} GPU {','.join(map(str, grant.gpus))}" if grant.gpus else grant.node
            )
            faults += [f"{where}: {text}" for text in texts]
        faults += [
            f"{one.node}: {one.who} and {other.who} have different GPUs, but the same card {uuid}"
            for one, other, uuid in promises.twins([grant for _, grant in grants])
        ]
        if faults:
            raise Wrong("\n".join(faults))
        return [grant for _, grant in grants]

    def require(self, node: Node) -> None:
        """Skips the test if the node is known to have no card that could be asked."""
        if not self.may_ask(node):
            raise NotApplicable(_not_asked(node))

    def may_ask(self, node: Node) -> bool:
        """False once the node is known to have no card to ask. Wrong, if site.toml wants one."""
        if not _why_not.get(node):
            return True
        _add(self._observed.remarks, _not_asked(node))
        group = self._demands(node)
        if group.real_cards or group.model or group.min_driver or group.mps_enforced:
            raise Wrong(f"{node} is expected to have real cards, but {_not_asked(node)}")
        if group.confinement and not node.confines_devices:
            raise Wrong(f"{node} is expected to confine jobs, but lacks ConstrainDevices=yes")
        return False

    def ask(
        self, who: str, task: Task, gpus: tuple[int, ...], *, reach: bool = False
    ) -> Waiting[Grant | None]:
        node = _node_of(task)
        yield from device_files(task)
        if not self.may_ask(node):
            return None
        folder, reach = self._cluster.provider.workspace.path, reach or bool(task.percentage)
        try:
            sight = yield from asking.look(task, folder, len(gpus), reach=reach)
        except NoProbe:
            _why_not[node] = _NO_PROBE
            self.may_ask(node)
            return None
        grant = Grant(who, node, gpus, task.percentage, sight)
        self._record(grant)
        if troubles := "; ".join(promises.card_faults(grant)):
            may_be_crowded = (task.percentage or task.shards) and _CROWDED.search(troubles)
            if may_be_crowded and self._cluster.group.visitors([node.name]):
                raise CouldNotCheck(f"{who} shares {node} with other people's jobs, and {troubles}")
        elif gpus and not any(promises.mps_faults(grant)):
            self._note_gaps(grant, reach=reach)
        return grant

    def gpu_faults(self, grant: Grant) -> list[str]:
        """Evidence about the granted GPUs themselves."""
        if not grant.gpus:
            return []
        return [
            *promises.card_faults(grant),
            *promises.grant_faults(grant),
            *promises.unmet_demands(grant, self._demands(grant.node)),
        ]

    def reach_faults(self, grant: Grant) -> Iterator[str]:
        """Reaching other cards is wrong where confinement is promised, and a risk elsewhere."""
        node = grant.node
        if not (count := promises.trespass(grant)):
            return
        cure = "TaskPlugin=task/cgroup in slurm.conf and ConstrainDevices=yes in cgroup.conf"
        if node.confines_devices or self._demands(node).confinement:
            yield (
                f"{grant.who} should be confined, but by ignoring CUDA_VISIBLE_DEVICES it can open "
                f"{count} card{'s' * (count > 1)} that it was not granted. Confinement takes "
                f"{cure}, and every card's file in gres.conf."
            )
        else:
            _add(
                self._observed.warnings,
                "jobs are not confined: by ignoring CUDA_VISIBLE_DEVICES, a job can reach cards "
                f"that it was not granted. Set {cure}.",
            )

    def socket_faults(self, task: Task, grant: Grant) -> Waiting[list[str]]:
        listing = yield from output_of(task, ["sh", "-c", _SOCKETS])
        socket_of = {int(c): int(s) for c, s in re.findall(r"cpu(\d+)/.*:(-?\d+)", listing)}
        sight = grant.sight
        if (
            sight.cpus
            and set(sight.cpus) <= set(socket_of)
            and all(c.near_cpus for c in sight.cards)
        ):
            return list(promises.socket_faults(grant, socket_of))
        raise NotApplicable(f"jobs on {grant.node} cannot see which socket a card is on")

    def _demands(self, node: Node) -> Group:
        expect = self._cluster.provider.site.expect
        return (expect and expect.group_of(node.name)) or _NO_DEMANDS

    def _note_gaps(self, grant: Grant, *, reach: bool) -> None:
        """What could not be seen must not pass for right."""
        node, sight, group = grant.node, grant.sight, self._demands(grant.node)
        if reach and sight.reach is None:
            raise CouldNotCheck(f"the driver of {node} fails when it is asked about all its cards")
        if group.min_driver and not sight.driver:
            raise CouldNotCheck(f"{grant.who} cannot tell the version of {node}'s driver")
        if not sight.has_computed:
            _add(self._observed.remarks, "without python3, nvidia-smi only listed the cards")
        if grant.percentage and not grant.is_measured:
            gap = "no MPS percentage was measured on MIG slices or on nodes without python3"
            if group.mps_enforced:
                raise CouldNotCheck(f"{node} is expected to enforce MPS, but {gap}")
            _add(self._observed.remarks, gap)

    def _record(self, grant: Grant) -> None:
        sight = grant.sight
        if len(sight.cards) > len(grant.gpus):
            return
        # CUDA's order of several cards need not be Slurm's.
        gpu = grant.gpus[0] if len(grant.gpus) == 1 else None
        for seen in map(grant.whole, sight.cards):
            card = Card(grant.node.name, gpu, seen.uuid, seen.name, seen.megabytes, sight.driver)
            _add(self._observed.cards, card)


def _node_of(task: Task) -> Node:
    assert task.node, "salloc's shell runs on no node"
    return task.node


def _not_asked(node: Node) -> str:
    return f"no card was asked on nodes {_why_not[node]}"


def _add(items: list[_T], item: _T) -> None:
    if item not in items:
        items.append(item)
