"""What changed between two reports: by check, and by node, GPU and card."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

from atf.report import words
from atf.report.model import Card, Check, Mark, Node, Outcome, Report, Shape, Verdict
from atf.report.text import one_line
from atf.slurm import hostlist

_JUDGED = (Outcome.RIGHT, Outcome.WRONG, Outcome.KNOWN_DEFECT)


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


@dataclass
class Change:
    group: Group
    old: str = ""
    new: str = ""
    why: str = ""
    check: str | None = None
    setting: str | None = None
    node: str | None = None
    gpus: list[int] = field(default_factory=list)


def compare(old: Report | None, new: Report) -> list[Change]:
    """Without an old report, all that is amiss is new."""
    changes = [Change(Group.PROBLEM, why=one_line(problem, 400)) for problem in new.problems]
    if new.verdict is Verdict.NOTHING_CHECKED:
        why = one_line(f"nothing was checked: {words.grounds(new)}", 200)
        changes.append(Change(Group.PROBLEM, why=why))
    if old is None:
        changes += (Change(Group.PROBLEM, why=one_line(why, 400)) for why in _unchecked(new))
        changes += _checks(Report("", ""), new)
        changes += _nodes(Report("", ""), new)
        return [change for change in changes if change.group is not Group.OTHER]
    changes += [*_checks(old, new), *_nodes(old, new), *_settings(old, new)]
    fresh = (warning for warning in new.warnings if warning not in old.warnings)
    return changes + [Change(Group.OTHER, why=one_line(f"warning: {w}", 400)) for w in fresh]


def _unchecked(report: Report) -> list[str]:
    return [reason for reason, _ in words.reasons(report, Outcome.COULD_NOT_CHECK)]


def _checks(old: Report, new: Report) -> Iterator[Change]:
    before, after = ({check.id: check for check in report.checks} for report in (old, new))
    for check_id in {**before, **after}:
        was, now = before.get(check_id), after.get(check_id)
        if _found_all_busy(new, now) or (_found_all_busy(old, was) and _state(now) == "right"):
            continue
        if group := _group(was, now):
            why = one_line(words.gist(now), 160) if now else ""
            if group is Group.STILL_WRONG and (nodes := _newly_named(was, now, old, new)):
                group, why = Group.REGRESSION, f"now also about {hostlist.compress(nodes)}"
            yield Change(group, _state(was), _state(now), why, check=check_id)


def _newly_named(was: Check | None, now: Check | None, old: Report, new: Report) -> list[str]:
    """A check of all nodes that stays wrong must not hide one more node."""
    if not (
        was and now and old.site and new.site and (now.visits_every_node or now.is_of_site_toml)
    ):
        return []
    nodes = {node.name: node for node in (*old.site.nodes, *new.site.nodes)}
    fresh = hostlist.named_in(now.message) - hostlist.named_in(was.message)
    return [name for name, node in nodes.items() if name in fresh and not node.acknowledged]


def _found_all_busy(report: Report, check: Check | None) -> bool:
    if not (check and check.visits_every_node and check.outcome is Outcome.NOT_APPLICABLE):
        return False
    return bool(report.site and any(words.marked(report.site, Mark.BUSY).values()))


def _state(check: Check | None) -> str:
    return check.outcome.value if check else "absent"


def _group(was: Check | None, now: Check | None) -> Group | None:
    had_result = was is not None and was.outcome in _JUDGED
    if now is None or now.outcome not in _JUDGED:
        if had_result:
            return Group.LOST
        return None if _state(was) == _state(now) else Group.OTHER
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
    # A twin has fewer nodes than its site, and a test cluster has others.
    is_same = old.site and (old.kind, old.site.cluster_name) == (new.kind, new.site.cluster_name)
    for name in {**before, **after} if is_same else after:
        was, now = before.get(name), after.get(name)
        is_acknowledged = (now or before[name]).acknowledged
        states = _gpu_states(was), _gpu_states(now)
        alike: dict[tuple[Group, str, str], list[int]] = {}
        for gpu in {**states[0], **states[1]} if is_same else states[1]:
            pair = states[0].get(gpu, "absent"), states[1].get(gpu, "absent")
            if group := _gpu_group(*pair, visits=old.visited_every_node and new.visited_every_node):
                if is_acknowledged and group is Group.STILL_WRONG:
                    continue
                alike.setdefault((Group.OTHER if is_acknowledged else group, *pair), []).append(gpu)
        for (group, was_state, now_state), gpus in alike.items():
            why = one_line(now.unusable, 160) if now and now.unusable else ""
            yield Change(group, was_state, now_state, why, node=name, gpus=gpus)
        if was and now and is_same and not now.unusable:
            unseen = {(name, gpu) for gpu, state in states[0].items() if state in ("busy", "out")}
            remembered = [p.card for p in old.past if p.card and (p.node, p.gpu) in unseen]
            yield from _cards([*was.cards, *remembered], now, visits=new.visited_every_node)


def _gpu_states(node: Node | None) -> dict[int, str]:
    if node is None:
        return {}
    return {gpu.index: "out" if node.unusable else gpu.mark.value for gpu in node.gpus}


def _gpu_group(was: str, now: str, *, visits: bool) -> Group | None:
    """`visits` if both runs went to every node. Otherwise it is chance which GPUs were checked."""
    bad = ("wrong", "out")
    if now in bad:
        return Group.STILL_WRONG if was in bad else Group.REGRESSION
    if now == "absent":
        return Group.REGRESSION
    if was == "out" or (was in ("wrong", "in doubt") and now == "right" and visits):
        return Group.FIXED
    return Group.LOST if visits and was == "right" and now in ("not checked", "in doubt") else None


def _cards(known: list[Card], node: Node, *, visits: bool) -> Iterator[Change]:
    old, new = ({card.uuid: card for card in reversed(cards)} for cards in (known, node.cards))
    arrivals = [card for card in node.cards if card.uuid not in old]
    busy = {gpu.index for gpu in node.gpus if gpu.mark is Mark.BUSY}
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


def _settings(old: Report, new: Report) -> Iterator[Change]:
    if not (old.site and new.site):
        return
    before, after = old.site.settings, new.site.settings
    for name in {**before, **after}:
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
        node.name: f"{node.gres or 'no GRES'}, {node.cpus} CPUs"
        + f", Slurm {node.slurm_version or 'unknown'}" * with_versions
        for node in shape.nodes
    }
