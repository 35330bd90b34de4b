"""What a wrong check shows about each GPU. A GPU is wrong only on evidence about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from atf.report.grid import Marks, marks_found, seen_by
from atf.report.model import Blame, Check, Mark
from atf.rules.history import History, Hold
from atf.rules.observations import Place
from atf.rules.violation import Violation


def marks_of(
    check: Check, history: History, violations: Sequence[Violation], *, every_node: bool
) -> tuple[Marks, Blame]:
    """`every_node` if the check did the same on each node, so that they can be compared."""
    is_right, holds = dict(history.observed.is_right), history.holds
    marks = marks_found(check, history)
    if check.defect:
        return marks, Blame.SLURM

    # The test knows better than a rule which of a node's GPUs it is.
    named = {node for (node, _), right in is_right.items() if not right}
    suspects = {place for each in violations for place in _places(each) if place[0] not in named}
    if every_node:
        is_right.update(dict.fromkeys(suspects, False))
        # A complaint about a node as a whole leaves none of the GPUs used there right.
        whole = history.observed.blamed - {node for (node, _), ok in is_right.items() if not ok}
        used = {(h.node.name, gpu) for h in holds if h.node.name in whole for gpu in gpus_of(h)}
        refused = whole - {node for node, _ in used}
        suspects |= used | {place for place in marks if place[0] in refused}
    elif not (is_right or suspects):
        suspects = {(hold.node.name, gpu) for hold in holds for gpu in gpus_of(hold)}
    kinds = {
        hold.node.name: (tuple(gpu.type for gpu in hold.node.gpus), hold.node.sharing)
        for hold in holds
    }
    faulty = {place for place, right in is_right.items() if not right}
    common = _common_to_like_nodes(is_right, kinds)
    marks.update(dict.fromkeys(suspects | common, Mark.IN_DOUBT))
    marks.update(dict.fromkeys(faulty - common, Mark.WRONG))
    return marks, Blame.NODE if faulty - common else Blame.CLUSTER if common else Blame.UNKNOWN


def settle(checks: Sequence[Check], wrong_gpus: Mapping[str, Sequence[int]]) -> None:
    """A failure of unknown cause on GPUs that another check has shown to be wrong is theirs."""
    for evidence in (check.evidence for check in checks if check.evidence):
        shown = {
            node: wrong
            for node, gpus in evidence.gpus_in_doubt.items()
            if (wrong := [gpu for gpu in gpus if gpu in wrong_gpus.get(node, ())])
        }
        if shown and evidence.blame is Blame.UNKNOWN:
            evidence.wrong_gpus, evidence.blame = shown, Blame.NODE


def gpus_of(hold: Hold) -> set[int]:
    """Those that it held. For a step whose variables cannot tell, those of its job."""
    held = set(hold.allocation.devices)
    return held if hold.job is None else (seen_by(hold.views) & held) or held


def _common_to_like_nodes(
    is_right: Mapping[Place, bool], kinds: Mapping[str, object]
) -> set[Place]:
    """The faults that several like nodes show and none is free of: at one index, or at any."""
    groups: dict[tuple[object, int | None], list[Place]] = {}
    for node, gpu in is_right:
        for index in (gpu, None):
            groups.setdefault((kinds.get(node), index), []).append((node, gpu))
    return {
        place
        for places in groups.values()
        if len({node for node, _ in places}) > 1 and not any(is_right[each] for each in places)
        for place in places
    }


def _places(violation: Violation) -> set[Place]:
    places = []
    for hold in violation.holds:
        told = seen_by([violation.view]) if violation.view and hold.job else set()
        places.append({(hold.node.name, gpu) for gpu in (told & gpus_of(hold)) or gpus_of(hold)})
    # Rivals are at odds over what they have in common.
    return (set.intersection(*places) or set.union(*places)) if places else set()
