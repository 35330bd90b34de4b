"""Jobs start under the old Slurm, and the new one takes over on its saved state."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from atf.cluster.node import Node
from atf.cluster.polling import ticks
from atf.cluster.shape import Shape
from atf.defects import find
from atf.errors import CouldNotCheck, Wrong
from atf.jobs.cluster import Cluster
from atf.jobs.job import Job
from atf.sandbox.provider import Sandbox
from atf.sandbox.twin import require_accepted
from atf.slurm.gres import Allocation
from atf.upgrade.verdict import Answer

_FORGETTING = find("restart-forgets-shared-gpu")
_PATIENCE = 60


@dataclass
class _Pair:
    """A job that runs on a node, and one that waits there for all of its GPUs."""

    node: Node
    request: str
    holder: Job
    held: Allocation
    waiter: Job | None

    @property
    def subject(self) -> str:
        return f"a job of --gres={self.request} on a node with {self.node.record.fields['Gres']}"


class _Fault(NamedTuple):
    pair: _Pair
    text: str
    is_given_twice: bool = False


def rehearse(answer: Answer, twin: Shape, old: Path, new: Path, accepted: Collection[str]) -> None:
    """`accepted` are known defects that the site has on both releases, and lives with."""
    with Sandbox(twin, prefix=old) as sandbox:
        require_accepted(sandbox.slurm)
        cluster = Cluster(sandbox)  # its jobs end with the sandbox, whatever becomes of Slurm
        pairs = _start(cluster)
        waiting = sum(bool(pair.waiter) for pair in pairs)
        faults = []
        try:
            for pair, fault, is_given_twice in _upgrade(sandbox, pairs, new):
                if pair.held.shares and is_given_twice and _FORGETTING.id in accepted:
                    answer.conditions = [f"no {pair.held.kind} job runs when the controller stops"]
                    fault += f" Any restart does that (known defect {_FORGETTING.id}). "
                    answer.details.append(fault + _FORGETTING.workaround)
                else:
                    advice = f" Let {pair.held.kind} jobs end first." * bool(pair.held.shares)
                    faults.append(fault + advice)
        except Wrong as error:
            faults.append(str(error))
    answer.details[:0], answer.is_against = faults, bool(faults)
    answer.summary = "No."
    if not faults:
        answer.summary = (
            f"{'Those of whole GPUs do' if answer.conditions else 'Yes'}. The controller and then "
            f"the nodes were upgraded under {len(pairs)} running and {waiting} waiting. The former "
            "kept their GPUs, and the latter got them afterwards."
        )


def _start(cluster: Cluster) -> list[_Pair]:
    """A twin has two nodes of each kind. The second is for shares."""
    nodes, pairs = list(cluster.nodes.values()), []
    for whole, shared in zip(nodes[::2], nodes[1::2], strict=True):
        requests = [(whole, "gpu:1")]
        if shared.sharing and not shared.is_given_whole:
            requests.append((shared, f"{shared.sharing}:1"))
        for node, request in requests:
            job = _submit(cluster, node, request).started()
            pairs.append(_Pair(node, request, job, job.allocation, None))
    for pair in pairs:
        pair.waiter = _submit(cluster, pair.node, f"gpu:{len(pair.node.gpus)}")
    for pair in _overtaken(pairs):  # the old release's own fault, and none of the upgrade's
        _drop_waiter(pair)
    return pairs


def _upgrade(sandbox: Sandbox, pairs: list[_Pair], new: Path) -> Iterator[_Fault]:
    try:
        sandbox.control.restart_controller(prefix=new)
        sandbox.control.wait_until_registered()
    except CouldNotCheck as error:
        if sandbox.keeper.has_ended("slurmctld"):
            said = " ".join(str(error).splitlines()[-1].split())
            raise Wrong(f"The new controller does not start on the old state: {said}") from None
        raise
    yield from _losses(pairs, "controller")
    for name in sandbox.shape.named_nodes():
        sandbox.control.restart_node(name, prefix=new)
    sandbox.control.use_commands(new)
    require_accepted(sandbox.slurm)
    yield from _losses(pairs, "nodes")
    for pair in pairs:
        pair.holder.release()
    for pair in pairs:
        if used := _still_used(sandbox, pair):
            yield _Fault(pair, f"After {pair.subject} has ended, its node shows GresUsed={used}.")
        elif pair.waiter and len(pair.waiter.started().allocation.gpus) != len(pair.node.gpus):
            yield _Fault(pair, f"The job behind {pair.subject} got other GPUs than it asked for.")


def _still_used(sandbox: Sandbox, pair: _Pair) -> str | None:
    """What a node that has no job left keeps counting as in use."""
    for _ in ticks(_PATIENCE / 12, first=0.1, longest=0.5):
        record = sandbox.look_at([pair.node.name], anew=True)[pair.node.name]
        if not record.gres_in_use or (pair.waiter and pair.waiter.state != "PENDING"):
            return None
    is_idle = "IDLE" in record.states and "COMPLETING" not in record.states
    return record.fields["GresUsed"] if is_idle else None


def _losses(pairs: list[_Pair], upgraded: str) -> Iterator[_Fault]:
    when = f"After the upgrade of the {upgraded}"
    for pair in pairs:
        record = pair.holder.find_record()
        now = record.allocations.get(pair.node.name) if record else None
        if not (record and record.state == "RUNNING" and now):
            raise Wrong(f"{when}, {pair.subject} is {record.state if record else 'gone'}.")
        if (now.gpus, now.shares) != (pair.held.gpus, pair.held.shares):
            raise Wrong(f"{when}, {pair.subject} has GPUs {now.devices}, not {pair.held.devices}.")
    for pair in _overtaken(pairs):
        _drop_waiter(pair)
        text = f"{when}, the GPU of {pair.subject} was also given to another job."
        yield _Fault(pair, text, is_given_twice=True)


def _overtaken(pairs: list[_Pair]) -> list[_Pair]:
    """Those whose waiter starts, once the scheduler has looked at each again."""
    looks: dict[int, set[str]] = {at: set() for at, pair in enumerate(pairs) if pair.waiter}
    started = []
    for _ in ticks(_PATIENCE, first=0.2, longest=0.4):
        for at in list(looks):
            waiter = pairs[at].waiter
            record = waiter.find_record() if waiter else None
            if not record or record.state not in ("PENDING", "RUNNING"):
                state = record.state if record else "gone"
                raise Wrong(f"The job that waited behind {pairs[at].subject} is {state}.")
            looks[at].add(record.fields.get("LastSchedEval", ""))
            started += [pairs[at]] * (record.state == "RUNNING")
            if record.state == "RUNNING" or len(looks[at]) > 1:
                del looks[at]
        if not looks:
            return started
    raise CouldNotCheck("the scheduler did not look at the waiting jobs")


def _submit(cluster: Cluster, node: Node, gres: str) -> Job:
    # Named, the CPUs take the place of a default that might not fit all the GPUs.
    return cluster.sbatch(gres=gres, node=node, cpus_per_task=1)


def _drop_waiter(pair: _Pair) -> None:
    if pair.waiter:
        pair.waiter.cancel()
    pair.waiter = None
