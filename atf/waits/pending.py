"""Why a job waits, node by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from atf.cluster import fit
from atf.cluster.limits import minutes
from atf.cluster.node import Node
from atf.slurm import hostlist
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord
from atf.waits import asked, lacks, stated
from atf.waits.cause import Cause, CauseKind, named, user_of
from atf.waits.reasons import BEHIND, HOPELESS, PER_USER, is_about_resources
from atf.waits.reservations import Reservations, has_flag, has_node, keeping

__all__ = ["BEHIND", "HOPELESS", "PER_USER", "Cause", "CauseKind", "Scene", "explain"]

RUNNING_STATES = ("RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")
_Held = tuple[JobRecord, Allocation]


@dataclass(frozen=True)
class Scene:
    """What else is known of the cluster. Whatever is left out only makes the causes vaguer."""

    jobs: Sequence[JobRecord] = ()
    partition: Mapping[str, str] = field(default_factory=dict)
    islands: Sequence[frozenset[str]] = ()
    """The nodes under each switch, or in each block."""
    now: datetime = field(default_factory=datetime.now)


def explain(
    job: JobRecord, nodes: Sequence[Node], reservations: Reservations, scene: Scene | None = None
) -> list[Cause]:
    """`nodes` are those of the job's partitions, as they are now. Idle GPUs are told first."""
    scene = scene or Scene()
    if cause := stated.cause(job, scene.partition):
        return [cause]
    nodes = sorted(asked.allowed_nodes(job, nodes), key=lambda node: -idle_gpus(node))
    wait = _Wait(job, asked.fewest_nodes(job, nodes), reservations, scene)
    if early := wait.is_early():
        return [early]
    alike: dict[Cause, list[Node]] = defaultdict(list)
    able = []
    for node in nodes:
        if obstacle := wait.obstacle(node):
            alike[obstacle].append(node)
        else:
            able.append(node.name)
    is_named_one_blocked = not set(able).issuperset(job.requested_nodes)
    if len(able) >= wait.count and not is_named_one_blocked:
        return [stated.unfit(job) or replace(wait.despite_room(tuple(able)), has_room=True)]
    causes = [
        replace(cause, nodes=tuple(map(str, group)), holders=tuple(wait.holders(cause, group)))
        for cause, group in alike.items()
    ]
    if able:
        more = f"needs {wait.count} nodes" if len(able) < wait.count else "names other nodes too"
        causes.append(Cause(CauseKind.BUSY, f"has room, but the job {more}", tuple(able)))
    features = job.fields.get("Features", "(null)")
    meeting = f" that meets --constraint={features}" * (features != "(null)")
    return causes or [Cause(CauseKind.UNFIT, f"its partition has no node for it{meeting}")]


def idle_gpus(node: Node) -> int:
    return fit.Room.free(node).has("gpu").number


class _Wait:
    def __init__(self, job: JobRecord, count: int, reservations: Reservations, scene: Scene):
        self.count = count
        self._job, self._reservations, self._scene = job, reservations, scene
        self._request = asked.request_of(job)
        self._part = fit.even_part(self._request, count)
        self._own = job.fields.get("Reservation", "")
        length = minutes(job.fields.get("TimeLimit", ""))
        self._end = (scene.now + timedelta(minutes=length)).isoformat() if length else "never"
        self._held: dict[str, list[_Held]] = defaultdict(list)
        for other in scene.jobs:
            for name, has in other.allocations.items() if other.state in RUNNING_STATES else ():
                self._held[name].append((other, has))
        # From the largest to the smallest, so that a node is left with its own switch or block.
        by_size = sorted(scene.islands, key=len, reverse=True)
        self._island = {name: island for island in by_size for name in island}
        self._claims: dict[frozenset[str], JobRecord | None] = {}

    def is_early(self) -> Cause | None:
        own = self._reservations.get(self._own, {})
        if own.get("State") == "INACTIVE" and not has_flag(own, "FLEX"):
            return Cause(
                CauseKind.LATER, f"its reservation {self._own} begins at {own['StartTime']}"
            )
        if self._job.reason == "Reservation" and not own:
            return Cause(CauseKind.LATER, "its reservation has not begun, or is gone")
        return None

    def obstacle(self, node: Node) -> Cause | None:
        demand = fit.least(self._request, node, self._part)
        if never := fit.Room.idle(node).lacks(demand):
            return Cause(CauseKind.UNFIT, lacks.when_idle(never[0]))
        if node.record.trouble:
            return Cause(
                CauseKind.OUT, f"takes no jobs: it {node.record.trouble.partition(' ')[2]}"
            )
        return (
            self._reserved(node, "ACTIVE")
            or self._kept_apart(node)
            or self._busy(node, demand)
            or self._reserved(node, "INACTIVE")
        )

    def holders(self, cause: Cause, nodes: Sequence[Node]) -> Iterator[str]:
        for node in nodes if cause.kind is CauseKind.BUSY else ():
            for job, has in self._held.get(node.name, ()):
                parts = [f"GPU {','.join(map(str, has.gpus))}"] if has.gpus else []
                parts += [f"{count} {has.kind} of GPU {gpu}" for gpu, count in has.shares.items()]
                parts += [f"{len(has.cpus)} CPUs", *[f"{has.memory} MB"] * node.tracks_memory]
                how = {"": "", "node": " with --exclusive"}.get(
                    asked.exclusive(job), f" with --exclusive={asked.exclusive(job)}"
                )
                yield f"{named(job)} holds {', '.join(parts)} on {node}{how}"

    def despite_room(self, able: tuple[str, ...]) -> Cause:
        reason, islands = self._job.reason, self._scene.islands
        if self.count > 1 and islands and all(len(it & {*able}) < self.count for it in islands):
            text = f"has room, but no switch or block has {self.count} such nodes"
            return Cause(CauseKind.BUSY, text, able)
        if is_about_resources(reason) and reason != "Resources":
            return Cause(CauseKind.BUSY, "has room, but not where the topology needs it", able)
        if planned := self._planned(set(able)):
            start = planned[0].fields["StartTime"]
            gap = (datetime.fromisoformat(start) - self._scene.now) // timedelta(minutes=1)
            text = (
                f"has room, but backfill keeps it for {named(planned[0])}, which starts at {start}"
            )
            text += f". With a time limit below {gap} minutes, this job would fit before" * (
                gap > 1
            )
            return Cause(CauseKind.BUSY, text, able)
        if BEHIND.match(reason):
            ahead = (
                f"{named(other)} waits ahead of it, with reason {other.reason}"
                for other in self._ahead()
                if is_about_resources(other.reason) or BEHIND.match(other.reason)
            )
            text = "has room, but Slurm keeps it for jobs of higher priority"
            return Cause(CauseKind.BUSY, text, able, tuple(ahead))
        return Cause(
            CauseKind.UNKNOWN, f"seems to have room: cannot tell what {reason} is about", able
        )

    def _reserved(self, node: Node, state: str) -> Cause | None:
        job, own = self._job, self._reservations.get(self._own)
        if own and has_node(own, node.name):
            return None
        if own and not has_flag(own, "FLEX", "ANY_NODES"):
            return Cause(CauseKind.UNFIT, f"is not in the job's reservation {self._own}")
        account = job.fields.get("Account", "")
        for name, fields in keeping(node.name, self._reservations, user_of(job), account):
            # A reservation of some cores leaves the rest open.
            is_whole = "CoreIDs" not in fields or job.reason.startswith("ReqNodeNotAvail")
            if not is_whole or fields.get("State") != state:
                continue
            if state == "ACTIVE":
                text = f"is in reservation {name} until {fields['EndTime']}"
                return Cause(CauseKind.RESERVED, text, reservation=name)
            if self._scene.now.isoformat() < fields["StartTime"] < self._end:
                text = f"the job's time limit reaches into reservation {name}"
                return Cause(CauseKind.LATER, f"{text}, from {fields['StartTime']}")
        return None

    def _kept_apart(self, node: Node) -> Cause | None:
        """By the forms of --exclusive that leave a node, or its neighbours, looking free."""
        job, fields, own = self._job, node.record.fields, asked.exclusive(self._job)
        owner = fields.get("Owner", "N/A").partition("(")[0]
        if owner not in ("N/A", user_of(job)):
            return Cause(CauseKind.BUSY, f"takes only jobs of {owner} while one of theirs runs")
        if fields.get("MCS_label", "N/A") not in ("N/A", job.fields.get("MCS_label")):
            return Cause(CauseKind.BUSY, f"takes only jobs of MCS label {fields['MCS_label']} now")
        partition = self._scene.partition
        if own == "user" or "YES" in partition.get("ExclusiveUser", ""):
            users = {user_of(other) for other, _ in self._held.get(node.name, ())}
            is_unseen = node.record.number("CPUAlloc") and not users and owner == "N/A"
            if users - {user_of(job)} or is_unseen:
                return Cause(CauseKind.BUSY, "runs other users' jobs, which --exclusive=user bars")
        if other := self._claim(self._island.get(node.name, frozenset())):
            text = f"shares a switch or block with {named(other)}, which --exclusive=topo bars"
            return Cause(CauseKind.BUSY, text)
        return None

    def _claim(self, island: frozenset[str]) -> JobRecord | None:
        if island not in self._claims:
            partition = self._scene.partition
            wants_all = "topo" in (
                asked.exclusive(self._job),
                partition.get("Exclusive", "").lower(),
            )
            wants_all |= partition.get("ExclusiveTopo") == "YES"
            there = (other for name in sorted(island) for other, _ in self._held.get(name, ()))
            claims = (other for other in there if wants_all or asked.exclusive(other) == "topo")
            self._claims[island] = next(claims, None)
        return self._claims[island]

    def _busy(self, node: Node, demand: fit.Demand) -> Cause | None:
        here, partitions = self._held.get(node.name, []), self._job.fields.get("Partition", "")
        ours = (has for other, has in here if other.fields["Partition"] in partitions.split(","))
        room = fit.Room.free(node, [has for _, has in here], sum(len(has.cpus) for has in ours))
        if not (found := room.lacks(demand)):
            return None
        is_whole = self._request.options.get("exclusive") in ("", "topo")
        why = " (--exclusive)" * (is_whole and found[0].resource is fit.Resource.CPUS)
        return Cause(CauseKind.BUSY, lacks.at_present(found[0], room) + why)

    def _ahead(self) -> list[JobRecord]:
        def rank(job: JobRecord) -> tuple[int, int]:
            return -int(job.fields.get("Priority", 0)), int(job.id)

        partitions = set(self._job.fields.get("Partition", "").split(","))
        waiting = (job for job in self._scene.jobs if job.state == "PENDING")
        rivals = (job for job in waiting if partitions & {*job.fields["Partition"].split(",")})
        return sorted((job for job in rivals if rank(job) < rank(self._job)), key=rank)

    def _planned(self, able: set[str]) -> list[JobRecord]:
        """The jobs that backfill plans to start on these nodes before this one would end."""
        planned = (
            other
            for other in self._scene.jobs
            if other.state == "PENDING"
            and other.id != self._job.id
            and other.fields.get("StartTime", "")[:1].isdecimal()
            and other.fields["StartTime"] < min(self._end, self._job.fields.get("StartTime", "Z"))
            and able.intersection(hostlist.expand(other.fields.get("SchedNodeList", "")))
        )
        return sorted(planned, key=lambda other: other.fields["StartTime"])
