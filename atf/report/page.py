"""A report as one HTML page that needs no script and no other file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from atf.report import causes, past, words
from atf.report.model import (
    Card,
    Evidence,
    Gpu,
    Health,
    Hold,
    Mark,
    Node,
    Outcome,
    Report,
    Shape,
    tally,
)
from atf.report.text import one_line
from atf.slurm import hostlist

_MOST_BARS = 24
_MOST_NODES_UNFOLDED = 128
_MOST_GPUS_LISTED = 2048
_AMISS = (Mark.WRONG, Mark.IN_DOUBT, Mark.OUT)


def render(report: Report) -> str:
    failures = [*report.having(Outcome.WRONG), *report.having(Outcome.COULD_NOT_CHECK)]
    anchors = {check.id: f"failure-{number}" for number, check in enumerate(failures, 1)}
    # From a wrong GPU to the first check that says so.
    blame = {
        (check.shape, node, gpu): anchors[check.id]
        for check in reversed(failures)
        for evidence in [check.evidence or Evidence()]
        for node, gpus in [*evidence.gpus_in_doubt.items(), *evidence.wrong_gpus.items()]
        for gpu in gpus
    }
    shapes = sorted(report.shapes, key=_is_sound)
    return _template().render(
        report=report,
        failures=failures,
        anchors=anchors,
        blame=blame,
        shapes=shapes,
        shape_numbers={shape.id: number for number, shape in enumerate(shapes, 1)},
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        one_line=one_line,
        hostlist=hostlist.compress,
        css=lambda member: member.value.replace(" ", "-"),
    )
    environment.globals.update(
        words=words,
        causes=causes,
        last_right=past.last_right,
        rows=_rows,
        hardware=_hardware,
        health=_health,
        listed=_listed,
        tally=tally,
        Outcome=Outcome,
        Mark=Mark,
        lanes=_lanes,
        edges=_edges,
        is_sound=_is_sound,
        gpus_and_cards=_gpus_and_cards,
    )
    return environment.get_template("page.html")


def _is_sound(shape: Shape) -> bool:
    marks = {gpu.mark for node in shape.nodes for gpu in node.gpus}
    return not marks & {Mark.WRONG, Mark.IN_DOUBT}


def _rows(shape: Shape) -> list[tuple[list[str], Node, str]]:
    """The grid's rows: nodes, one that stands for them, and words in place of its cells, if any.

    On a large site like nodes share a row. Of sound ones only the counts must agree.
    """
    if len(shape.nodes) <= _MOST_NODES_UNFOLDED:
        return [([node.name], node, "") for node in shape.nodes]
    rows: dict[object, tuple[list[str], Node, str]] = {}
    for node in shape.nodes:
        marks = [gpu.mark for gpu in node.gpus]
        is_exact = len(set(marks)) < 2 or any(mark in _AMISS for mark in marks)
        counts = (f"{marks.count(each)} {each.value}" for each in words.MARKS if each in marks)
        text = "" if is_exact else ", ".join(counts)
        key = (node.gres, bool(node.unusable), text or tuple(marks))
        rows.setdefault(key, ([], node, text))[0].append(node.name)
    return sorted(rows.values(), key=lambda row: not any(g.mark in _AMISS for g in row[1].gpus))


def _listed(shape: Shape) -> list[Node]:
    """The nodes whose GPUs get a line each: all, or of a large site those that are wrong."""
    if sum(len(node.gpus) for node in shape.nodes) <= _MOST_GPUS_LISTED:
        return shape.nodes
    wrong = (node for node in shape.nodes if any(gpu.mark is Mark.WRONG for gpu in node.gpus))
    return list(itertools.islice(wrong, _MOST_NODES_UNFOLDED))


def _hardware(shape: Shape) -> list[tuple[str, Node]]:
    """Nodes that are alike, as a host list and one of them."""
    alike: dict[tuple[object, ...], list[Node]] = {}
    for node in shape.nodes:
        facts = (node.gres, node.cpus, node.sockets, node.megabytes, node.slurm_version)
        alike.setdefault((*facts, *(node.partitions or ())), []).append(node)
    return [(hostlist.compress([n.name for n in nodes]), nodes[0]) for nodes in alike.values()]


def _health(shape: Shape) -> list[tuple[str, Health]]:
    """What the site's health command said. Only a failure keeps its words."""
    alike: dict[tuple[object, ...], tuple[list[str], Health]] = {}
    for node in shape.nodes:
        if health := node.health:
            key = (health.command, health.exit_code, health.exit_code != 0 and health.output)
            alike.setdefault(key, ([], health))[0].append(node.name)
    return [(hostlist.compress(names), health) for names, health in alike.values()]


def _gpus_and_cards(node: Node) -> list[tuple[Gpu | None, Card | None]]:
    by_index = {card.gpu: card for card in node.cards}
    rows: list[tuple[Gpu | None, Card | None]] = [(g, by_index.get(g.index)) for g in node.gpus]
    return rows + [(None, card) for card in node.cards if all(card is not c for _, c in rows)]


def _lanes(evidence: Evidence) -> dict[tuple[str, int], list[Hold]]:
    """The holds by GPU. Where they are too many to draw, those of the wrong GPUs come first."""
    lanes: dict[tuple[str, int], list[Hold]] = {}
    holds = evidence.holds
    if len(holds) > _MOST_BARS:
        wrong = [hold for hold in holds if hold.gpu in evidence.wrong_gpus.get(hold.node, ())]
        holds = (wrong or holds)[:_MOST_BARS]
    for hold in sorted(holds, key=lambda hold: (len(hold.node), hold.node, hold.gpu, hold.start)):
        lanes.setdefault((hold.node, hold.gpu), []).append(hold)
    return lanes


def _edges(
    lanes: Mapping[tuple[str, int], Sequence[Hold]],
) -> tuple[dict[float, float], dict[float, float]]:
    """Where each moment lies, in percent from the left and from the right.

    Moments are evenly spaced: to scale, a step that was held for a millisecond would vanish.
    """
    holds = [hold for lane in lanes.values() for hold in lane]
    moments = sorted({moment for hold in holds for moment in (hold.start, hold.end)})
    left = {at: round(100 * rank / max(1, len(moments) - 1), 2) for rank, at in enumerate(moments)}
    return left, {at: round(100 - percent, 2) for at, percent in left.items()}
