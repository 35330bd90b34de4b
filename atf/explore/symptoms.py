"""Tells violations apart, and knows each known defect by its own symptom.

A sign must be as narrow as what was seen: whatever it takes in by mistake is never reported.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from atf.cluster.node import Node, spread
from atf.defects import DEFECTS, Defect
from atf.explore.events import Event
from atf.rules.history import Hold
from atf.rules.holds import Violation
from atf.slurm.gres import percentage, total
from atf.slurm.version import Version


@dataclass(frozen=True)
class Symptom:
    """Violations with equal symptoms count as one finding."""

    name: str
    defect: Defect | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Case:
    """A violation that is about some job or step."""

    violation: Violation
    ended: Sequence[Hold]

    @property
    def rule(self) -> str:
        return self.violation.rule

    @property
    def hold(self) -> Hold:
        """The one that came last."""
        return max(self.violation.holds, key=lambda hold: hold.start)

    @property
    def node(self) -> Node:
        return self.hold.node

    @property
    def is_job(self) -> bool:
        return self.hold.job is None

    def taken(self, gpu: int) -> int:
        return sum(hold.allocation.shares.get(gpu, 0) for hold in self.violation.holds)


def symptom_of(event: Event, version: Version) -> Symptom:
    """It is a known defect only if known defects explain every rule that the event broke."""
    cases = [Case(violation, event.ended) for violation in event.violations]
    known = [_defect_of(case, version) for case in cases]
    if all(known) and known[0]:
        return Symptom(known[0].id, known[0])
    case = cases[known.index(None)]
    words = case.rule.split()
    if case.violation.holds:
        asked = case.hold.request.shares
        kind = case.hold.allocation.kind or (asked.name if asked else "gpu")
        words = [kind, "job" if case.is_job else "step", *words]
    return Symptom("-".join(words))


def _defect_of(case: Case, version: Version) -> Defect | None:
    shown = (DEFECTS[name] for name, sign in SIGNS.items() if case.violation.holds and sign(case))
    return next((defect for defect in shown if defect.affects(version)), None)


def _is_granted_whole_though_shared(case: Case) -> bool:
    given = case.hold.allocation
    return case.rule == "whole and shared" and case.is_job and bool(given.gpus) and not given.kind


def _shared_gpu_granted_whole(case: Case) -> bool:
    return _is_granted_whole_though_shared(case) and not case.node.gpu_types


def _first_sharer_frees_gpu(case: Case) -> bool:
    """All who share the GPU now were there when another sharer of it left."""
    sharers = [hold for hold in case.violation.holds if hold is not case.hold]
    return _is_granted_whole_though_shared(case) and any(
        gone.node is case.node
        and all(
            hold.start < (gone.end or 0) and hold.allocation.devices == gone.allocation.devices
            for hold in sharers
        )
        for gone in case.ended
    )


def _share_of_gpu_held_whole(case: Case) -> bool:
    given = case.hold.allocation
    is_share = case.rule == "whole and shared" and case.is_job and not given.gpus
    return is_share and all(_is_remote(case.hold, gpu) for gpu in given.shares)


def _step_loses_gpu_of_other_socket(case: Case) -> bool:
    return case.node.is_given_by_socket and _overlap_step_loses_remote_gpu(case)


def _overlap_step_loses_remote_gpu(case: Case) -> bool:
    hold = case.hold
    if case.rule != "grant" or case.is_job or not hold.request.has("overlap"):
        return False
    if hold.request.options.get("gres") == "none":
        return False
    held, seen = set(hold.allocation.gpus), set(hold.views[0].devices)
    asked = total(hold.request.per_node + hold.request.per_job, "gpu") or len(held)
    lacks = len(held & seen) == len(seen) < asked <= len(held)
    return lacks and sum(_is_remote(hold, gpu) for gpu in held - seen) >= asked - len(seen)


def _overlap_step_short_of_gpus(case: Case) -> bool:
    """It has one GPU of its first node, and all that the job has on the others."""
    first, *others = case.violation.holds
    if case.rule != "grant" or not (others and _is_overlapping_total(case)):
        return False
    seen = [len(hold.views[0].devices) for hold in (first, *others)]
    due = [1, *(len(hold.allocation.gpus) for hold in others)]
    return seen == due and sum(seen) < total(first.request.per_job, "gpu")


def _overlap_step_gpus_refused(case: Case) -> bool:
    request = case.hold.request
    nodes, asked = int(request.options.get("nodes", 1)), total(request.per_job, "gpu")
    is_few = 1 < nodes <= asked < len(case.hold.allocation.gpus)
    return case.rule == "refused" and _is_overlapping_total(case) and is_few


def _is_overlapping_total(case: Case) -> bool:
    return not case.is_job and case.hold.request.has("overlap") and case.hold.request.has("gpus")


def _is_remote(hold: Hold, gpu: int) -> bool:
    """Whether the job has none of the cores that gres.conf names for this GPU."""
    cores = {cpu // hold.node.threads for cpu in hold.allocation.cpus}
    near = hold.node.gpus[gpu].cores if gpu < len(hold.node.gpus) else ()
    return bool(near) and cores.isdisjoint(near)


def _even_split(node: Node) -> Sequence[int]:
    """What the controller takes the counts of untyped GPUs for. Empty if that is what they are."""
    split = spread(sum(node.shares), len(node.gpus))
    return () if node.gpu_types or tuple(split) == node.shares else split


def _overfilled(case: Case) -> list[int]:
    """The counts of GPUs that are over capacity, though not by the even split."""
    split, counts, held = _even_split(case.node), case.node.shares, case.hold.allocation.shares
    if not (split and case.is_job and max(held, default=0) < len(split)):
        return []
    if case.rule != "over capacity" and not _percentage_follows_grant(case):
        return []
    over = [gpu for gpu in held if counts[gpu] < case.taken(gpu)]
    fits_split = all(case.taken(gpu) <= split[gpu] for gpu in over)
    return [counts[gpu] for gpu in over if fits_split]


def _percentage_follows_grant(case: Case) -> bool:
    """Whether the complaint is of a percentage that only tells what was granted."""
    held = case.hold.allocation.shares
    if not held or "percentage" not in case.violation.text:
        return False
    capacity = case.node.shares[min(held)]
    due = percentage(sum(held.values()), capacity) if capacity else 0
    return all(view.percentage == due for view in case.hold.views)


def _share_exceeds_gpu(case: Case) -> bool:
    return any(_overfilled(case))


def _share_on_gpu_without_shares(case: Case) -> bool:
    return 0 in _overfilled(case)


def _share_of_larger_gpu_refused(case: Case) -> bool:
    asked, split = case.hold.request.shares, _even_split(case.node)
    is_beyond_split = asked is not None and bool(split) and asked.count > max(split)
    return case.rule == "refused" and case.is_job and is_beyond_split


def _exclusive_share_never_starts(case: Case) -> bool:
    request = case.hold.request
    is_exclusive = request.has("exclusive") or case.node.is_given_whole
    is_exposed = is_exclusive and request.shares is not None and len(case.node.gpus) > 1
    return case.rule == "refused" and case.is_job and is_exposed


def _split_share_over_100_percent(case: Case) -> bool:
    is_split = all(len(view.devices) > 1 for view in case.hold.views)
    is_allowed = case.node.has_setting("SelectTypeParameters", "MULTIPLE_SHARING_GRES_PJ")
    return case.rule == "percentage over 100" and is_split and is_allowed


def _restart_forgets_shared_gpu(case: Case) -> bool:
    node = case.node
    is_plain = not (node.gpu_types or any(gpu.cores for gpu in node.gpus))
    return case.rule == "forgotten" and f"lost {node.sharing} " in case.violation.text and is_plain


def _one_node_job_short_of_gpus(case: Case) -> bool:
    hold, node = case.hold, case.node
    is_on_one_node = case.is_job and hold.request.options.get("nodes") == "1"
    has_all = len(hold.allocation.gpus) == len(node.gpus) < total(hold.request.per_job, "gpu")
    return case.rule == "grant" and is_on_one_node and has_all and not node.gpu_types


SIGNS: dict[str, Callable[[Case], bool]] = {
    "shared-gpu-granted-whole": _shared_gpu_granted_whole,
    "first-sharer-frees-gpu": _first_sharer_frees_gpu,
    "share-of-gpu-held-whole": _share_of_gpu_held_whole,
    "restart-forgets-shared-gpu": _restart_forgets_shared_gpu,
    "one-node-job-short-of-gpus": _one_node_job_short_of_gpus,
    "share-exceeds-gpu": _share_exceeds_gpu,
    "share-on-gpu-without-shares": _share_on_gpu_without_shares,
    "share-of-larger-gpu-refused": _share_of_larger_gpu_refused,
    "exclusive-share-never-starts": _exclusive_share_never_starts,
    "split-share-over-100-percent": _split_share_over_100_percent,
    "step-loses-gpu-of-other-socket": _step_loses_gpu_of_other_socket,
    "overlap-step-loses-remote-gpu": _overlap_step_loses_remote_gpu,
    "overlap-step-short-of-gpus": _overlap_step_short_of_gpus,
    "overlap-step-gpus-refused": _overlap_step_gpus_refused,
}
