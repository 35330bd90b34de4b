"""What changed between two reports: by check, and by node, GPU and card."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from msgspec import Struct, field

from atf.report import causes, drift, past, words
from atf.report.model import Card, Check, Mark, Node, Outcome, Past, Report, Shape, Verdict
from atf.report.text import one_line
from atf.slurm import hostlist

_JUDGED = (Outcome.RIGHT, Outcome.WRONG, Outcome.KNOWN_DEFECT)
_PASSED_OVER = (Mark.BUSY.value, Mark.ASLEEP.value, Mark.OUT_OF_REACH.value)


class Group(str, enum.Enum):
    """In the order of the listing. The values are in the JSON."""

    CLUSTER = "cluster"
    FIXED = "fixed"
    OTHER = "other"
    STILL_WRONG = "still wrong"
    LOST = "no longer checked"
    REGRESSION = "regression"
    PROBLEM = "problem"
    """Why the new run vouches for less than it should."""


class Change(Struct):
    group: Group
    old: str = ""
    new: str = ""
    why: str = ""
    check: str | None = None
    setting: str | None = None
    node: str | None = None
    gpus: list[int] = field(default_factory=list)


def compare(old: Report | None, new: Report, *, accept: bool = False) -> list[Change]:
    """Without an old report, all that is amiss is new.

    With `accept`, what the site has lost or changed is no fault. What is wrong still is.
    """
    changes = [Change(Group.PROBLEM, why=one_line(why, 400)) for why in _problems(new)]
    before = old or Report("", "")
    changes += [*_faults(before, new, accept), *_checks(before, new), *_nodes(before, new)]
    if old is None:
        return [change for change in changes if change.group is not Group.OTHER]
    changes += _settings(old, new, is_watched=old.is_nightly and new.is_nightly and not accept)
    for change in changes if accept else ():
        if change.group is Group.LOST or (change.node and change.new in ("absent", "out")):
            change.group = Group.OTHER
    fresh = (warning for warning in new.warnings if warning not in old.warnings)
    return changes + [Change(Group.OTHER, why=one_line(f"warning: {w}", 400)) for w in fresh]


def _problems(report: Report) -> Iterator[str]:
    """These are told in every run: a gap is no smaller for being as old as yesterday."""
    gaps = [reason for reason, _ in words.reasons(report, Outcome.COULD_NOT_CHECK)]
    yield from (f"could not check: {gap}" for gap in gaps)
    yield from report.problems
    if report.verdict is Verdict.NOTHING_CHECKED:
        yield f"nothing was checked: {words.grounds(report)}"
    elif report.site and report.visited_every_node and not gaps:
        missed = words.gpus(words.marked(report.site, Mark.NOT_SAMPLED))
        if missed and not report.having(Outcome.NOT_RUN):
            yield f"{missed}: not checked, though the run was to visit every GPU"


def _faults(old: Report, new: Report, accept: bool) -> Iterator[Change]:
    before, after = (
        {(fault.key, node) for fault in report.faults for node in fault.nodes or [""]}
        for report in (old, new)
    )
    for fault in new.faults:
        is_known = all((fault.key, node) in before for node in fault.nodes or [""])
        if is_known or fault.key == past.UNRESOLVED:
            yield Change(Group.STILL_WRONG, why=causes.told(fault))
        else:
            yield Change(Group.REGRESSION, why=causes.told(fault))
    for fault in old.faults if new.site and not (new.problems or accept) else ():
        is_gone = not any((fault.key, node) in after for node in fault.nodes or [""])
        if is_gone and fault.key != past.UNRESOLVED:
            yield Change(Group.FIXED, why=f"no longer: {causes.told(fault)}")


def _checks(old: Report, new: Report) -> Iterator[Change]:
    were_wrong = {each.node for each in old.past if each.last_wrong}
    outs = (
        {n.name for n in it.site.nodes if n.unusable} if it.site else set() for it in (old, new)
    )
    stay_out = set.intersection(*outs)
    before, after = ({check.id: check for check in report.checks} for report in (old, new))
    for check_id in {**before, **after}:
        was, now = before.get(check_id), after.get(check_id)
        if _found_all_busy(new, now) or (_found_all_busy(old, was) and _state(now) == "right"):
            continue
        if not (group := _group(was, now)):
            continue
        why = one_line(causes.gist(now), 400) if now else ""
        if now and new.site and (now.visits_every_node or now.is_of_site_toml):
            known = _blamed(was) | (were_wrong if now.visits_every_node else set())
            known |= stay_out
            fresh = _blamed(now) - known
            fresh -= {node.name for node in new.site.nodes if node.acknowledged}
            # A check of all nodes that stays wrong must not hide one more node.
            if group is Group.STILL_WRONG and fresh and _blamed(was):
                group, why = Group.REGRESSION, f"now also about {hostlist.compress(sorted(fresh))}"
            elif group is Group.REGRESSION and _blamed(now) and _blamed(now) <= known:
                group = Group.STILL_WRONG
            elif group is Group.FIXED and (missed := _not_checked_again(was, now, new.site)):
                group, why = Group.STILL_WRONG, f"{hostlist.compress(missed)} was not checked again"
        yield Change(group, _state(was), _state(now), why, check=check_id)


def _blamed(check: Check | None) -> set[str]:
    evidence = check.evidence if check and check.outcome is Outcome.WRONG else None
    return {*evidence.blamed, *evidence.wrong_gpus} if evidence else set()


def _not_checked_again(was: Check | None, now: Check, site: Shape) -> list[str]:
    """The nodes at fault before, where this check has not had the very GPUs now."""
    if not (was and was.evidence and was.jobs):
        return []
    blamed, jobs, missed = _blamed(was), set(now.jobs), []
    for node in (node for node in site.nodes if node.name in blamed):
        had = {gpu.index for gpu in node.gpus if jobs.intersection(gpu.jobs)}
        if not (had and had.issuperset(was.evidence.wrong_gpus.get(node.name, ()))):
            missed.append(node.name)
    return missed


def _found_all_busy(report: Report, check: Check | None) -> bool:
    if not (check and check.outcome is Outcome.NOT_APPLICABLE and report.site):
        return False
    marks = (gpu.mark.value for node in report.site.nodes for gpu in node.gpus)
    return check.passed_over_gpus or (
        check.visits_every_node and any(mark in _PASSED_OVER for mark in marks)
    )


def _state(check: Check | None) -> str:
    return check.outcome.value if check else "absent"


def _group(was: Check | None, now: Check | None) -> Group | None:
    had_result = was is not None and was.outcome in _JUDGED
    if now is None or now.outcome not in _JUDGED:
        if had_result:
            return Group.LOST
        return None if _state(now) in (_state(was), Outcome.NOT_RUN.value) else Group.OTHER
    if was is None or not had_result:
        return Group.REGRESSION if now.outcome is Outcome.WRONG else Group.OTHER
    if now.outcome is Outcome.RIGHT:
        return None if was.outcome is Outcome.RIGHT else Group.FIXED
    if was.outcome is Outcome.RIGHT:
        return Group.REGRESSION
    if was.defect != now.defect or (was.outcome is not now.outcome and not now.defect):
        only_explained = was.outcome is Outcome.WRONG and not was.defect
        return Group.OTHER if only_explained else Group.REGRESSION
    if was.outcome is not now.outcome:  # the same defect, accepted in only one of the runs
        return Group.OTHER
    return Group.STILL_WRONG if now.outcome is Outcome.WRONG else None


def _nodes(old: Report, new: Report) -> Iterator[Change]:
    if not new.site:
        return
    before = {node.name: node for node in old.site.nodes} if old.site else {}
    after = {node.name: node for node in new.site.nodes}
    pasts: dict[str, list[Past]] = {}
    for each in old.past:
        pasts.setdefault(each.node, []).append(each)
    # A twin has fewer nodes than its site, and a test cluster has others.
    is_same = old.site and (old.kind, old.site.cluster_name) == (new.kind, new.site.cluster_name)
    has_visited = new.visited_every_node
    visits = old.visited_every_node and has_visited
    for name in {**before, **after} if is_same else after:
        was, now = before.get(name), after.get(name)
        # An entry of [out] that is left from an earlier outage excuses no new one.
        is_acknowledged = (now or before[name]).acknowledged and not (was and was.is_back)
        then, states = _gpu_states(was), _gpu_states(now)
        known = pasts.get(name, []) if is_same else []
        if now and not now.unusable and (not was or was.unusable):  # it may have hidden some
            then = {**{each.gpu: "out" for each in known}, **then}
        were_wrong = {each.gpu for each in known if each.last_wrong}
        alike: dict[tuple[Group, str, str], list[int]] = {}
        for gpu in {**then, **states} if is_same else states:
            pair = then.get(gpu, "absent"), states.get(gpu, "absent")
            was_state = "wrong" if gpu in were_wrong and pair[0] in _PASSED_OVER else pair[0]
            if group := _gpu_group(was_state, pair[1], visits=visits):
                if is_acknowledged and group is Group.STILL_WRONG:
                    continue
                alike.setdefault((Group.OTHER if is_acknowledged else group, *pair), []).append(gpu)
        for (group, was_state, now_state), gpus in alike.items():
            why = one_line(words.without_time(now.unusable), 160) if now and now.unusable else ""
            yield Change(group, was_state, now_state, why, node=name, gpus=gpus)
        if was and now and is_same and not now.unusable:
            unseen = {gpu for gpu, state in then.items() if state in (*_PASSED_OVER, "out")}
            remembered = [each.card for each in known if each.card and each.gpu in unseen]
            yield from _cards([*was.cards, *remembered], now, visits=has_visited)


def _gpu_states(node: Node | None) -> dict[int, str]:
    if node is None:
        return {}
    return {gpu.index: "out" if node.unusable else gpu.mark.value for gpu in node.gpus}


def _gpu_group(was: str, now: str, *, visits: bool) -> Group | None:
    """`visits` if both runs went to every node. Otherwise it is chance which GPUs were checked."""
    bad = ("wrong", "out")
    if now in bad:
        return Group.STILL_WRONG if was in (now, "wrong") else Group.REGRESSION
    if now == "absent":
        return Group.REGRESSION
    if was == "out" or (was in ("wrong", "in doubt") and now == "right" and visits):
        return Group.FIXED
    if was == "wrong" and visits:
        return Group.STILL_WRONG
    return Group.LOST if visits and was == "right" and now in ("not sampled", "in doubt") else None


def _cards(known: list[Card], node: Node, *, visits: bool) -> Iterator[Change]:
    old, new = ({card.uuid: card for card in reversed(cards)} for cards in (known, node.cards))
    arrivals = [card for card in node.cards if card.uuid not in old]
    busy = {gpu.index for gpu in node.gpus if gpu.mark.value in _PASSED_OVER}
    for card in reversed(old.values()):
        gpus = [] if card.gpu is None else [card.gpu]
        # A run that looked at some cards only cannot miss one, unless another has its place.
        could_see = visits and card.gpu not in busy and (card.gpu is not None or not busy)
        heirs = [each for each in arrivals if each.gpu == card.gpu and (gpus or could_see)]
        if same := new.get(card.uuid):
            if (was := _make(card)) != (now := _make(same)):
                yield Change(Group.CLUSTER, was, now, node=node.name, gpus=gpus)
        elif heirs:
            arrivals.remove(heir := heirs[0])
            why = f"the card was swapped: {card.model} for {heir.model}"
            yield Change(Group.CLUSTER, card.uuid, heir.uuid, why, node=node.name, gpus=gpus)
        elif could_see:
            group = Group.OTHER if node.acknowledged else Group.REGRESSION
            why = f"the card was lost: {card.model}"
            yield Change(group, card.uuid, "absent", why, node=node.name, gpus=gpus)


def _make(card: Card) -> str:
    return f"{card.model}, {card.megabytes} MB, driver {card.driver}"


def _settings(old: Report, new: Report, *, is_watched: bool) -> Iterator[Change]:
    """`is_watched` from night to night, where nobody has said that a change is meant."""
    if not (old.site and new.site):
        return
    # A run that had an accepted state to go by has told of its drift as faults.
    for each in () if new.accepted else drift.differences(old.site, new.site):
        group = Group.REGRESSION if is_watched else Group.CLUSTER
        yield Change(group, each.old, each.new, setting=each.setting, node=each.node)
    before, after = old.site.settings, new.site.settings
    for name in sorted((before.keys() ^ after.keys()) | {"Partitions"}):
        if (was := before.get(name, "absent")) != (now := after.get(name, "absent")):
            yield Change(Group.CLUSTER, was, now, setting=name)
    if old.slurm_version != new.slurm_version:
        yield Change(Group.CLUSTER, str(old.slurm_version), str(new.slurm_version), setting="Slurm")
    # The first format has no node's version.
    has_versions = all(any(n.slurm_version for n in site.nodes) for site in (old.site, new.site))
    before, after = _hardware(old.site, has_versions), _hardware(new.site, has_versions)
    for name in {**before, **after}:
        if (was := before.get(name, "absent")) != (now := after.get(name, "absent")):
            yield Change(Group.CLUSTER, was, now, node=name)


def _hardware(shape: Shape, with_versions: bool) -> dict[str, str]:
    return {
        node.name: (node.gres or "no GRES")
        + f", Slurm {node.slurm_version or 'unknown'}" * with_versions
        for node in shape.nodes
    }
