"""--atf-dry-run: prints the plan in place of running the checks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pytest

from atf.cluster.inventory import kinds
from atf.cluster.node import Node
from atf.cluster.plan.making import by_reason
from atf.cluster.provider import Provider
from atf.cluster.request import Request
from atf.errors import AtfError, NotApplicable
from atf.jobs import portions
from atf.plugin.clusters import clusters_of, printable
from atf.plugin.collect import is_check
from atf.plugin.trial import needs_of
from atf.slurm import hostlist


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    clusters, checks = clusters_of(session.config), list(filter(is_check, session.items))
    try:
        if session.testsfailed or not checks:
            raise AtfError("tests could not be collected" if checks else "no check is selected")
        if clusters.builds_shapes:
            lines = [f"The {len(checks)} checks would each get a private Slurm on this machine."]
        else:
            lines = list(_plan(clusters.given_cluster(), checks))
        lines.append("The run could go ahead. No job was started.")
    except AtfError as error:
        lines = [f"The run could not go ahead: {error} {error.cure}".strip()]
        session.testsfailed += 1
    terminal = session.config.pluginmanager.getplugin("terminalreporter")
    assert isinstance(terminal, pytest.TerminalReporter)
    terminal.section("atf plan")
    for line in lines:
        terminal.write_line(printable(line))
    return True


def _plan(provider: Provider, checks: Sequence[pytest.Item]) -> Iterator[str]:
    inventory = provider.inventory
    nodes = [node for node in inventory.nodes.values() if node.gpus]
    records = {node: node.record for node in nodes if not node.record.trouble}
    if not records:
        raise AtfError("no selected GPU node takes jobs.")
    visits = [check for check in checks if "wanted" in getattr(check, "fixturenames", ())]
    visits_all = any(check.get_closest_marker("atf_every_node") for check in visits)
    only_free = provider.site.free_gpus or not visits_all
    found = portions.portions(provider, records, only_free=only_free)
    visited = list(records) if visits_all else portions.samples(provider, kinds(records), records)
    counts = {node: found[node].gpus for node in visited if visits and found[node].gpus}

    yield f"Cluster {inventory.config.get('clustername')}, Slurm {inventory.version}."
    for kind in kinds(records):
        yield from _kind(provider, kind, counts)
    yield from (f"Note: {remark}." for remark in inventory.remarks)
    if provider.guard:
        yield "Jobs can preempt here, so each is held until its record shows that it cannot."
    elif provider.site.may_preempt:
        yield "With --atf-may-preempt, nothing keeps these jobs from preempting other people's."

    others = [check for check in checks if check not in visits and _starts_jobs(provider, check)]
    yield f"{len(checks)} checks, of which {len(others) + len(visits)} start jobs."
    yield _most_at_once(provider, list(records), others, counts)

    out = [f"{node.record.trouble}" for node in nodes if node.record.trouble]
    partly = {
        node.name: why
        for node in (visited if visits else ())
        for why in found[node].left_out.values()
        if found[node].gpus < len(node.gpus)
    }
    left_out = [*out, *by_reason({**inventory.left_out, **partly})]
    if unvisited := [node.name for node in records if visits and node not in visited]:
        left_out.append(
            f"{hostlist.compress(unvisited)} is not sampled; --atf-every-node visits all"
        )
    yield "Left out:" if left_out else "No GPU node is left out."
    yield from (f"  {line}" for line in left_out)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _kind(provider: Provider, kind: Sequence[Node], counts: dict[Node, int]) -> Iterator[str]:
    first, route = kind[0], provider.route_to(kind)
    names = hostlist.compress([node.name for node in kind])
    gres = ",".join(map(str, first.record.gres))
    asleep = ", asleep" * first.record.is_asleep
    yield f"{names} ({gres}{asleep}): through partition {route.partition}"
    by_count: dict[int, list[Node]] = {}
    for node in (node for node in kind if node in counts):
        by_count.setdefault(counts[node], []).append(node)
    for count, alike in by_count.items() or [(max(1, route.limits.least_gpus), [])]:
        request = provider.completed(Request.of(gres=f"gpu:{count}", node=(alike or kind)[0]))
        request = request.with_defaults(provider.job_options(request))
        shown = request.without("comment").without("nodelist")
        where = hostlist.compress([node.name for node in alike])
        yield f"  on each of {where}: sbatch {shown}" if alike else f"  such as: sbatch {shown}"


def _starts_jobs(provider: Provider, check: pytest.Item) -> bool:
    needs = needs_of(check)
    if needs.sandbox or check.get_closest_marker("atf_reads_only"):
        return False
    try:
        return bool(needs.candidates(provider.inventory))
    except NotApplicable:
        return False


def _most_at_once(
    provider: Provider, nodes: list[Node], checks: Sequence[pytest.Item], counts: dict[Node, int]
) -> str:
    """Checks run one after another, and each may fill the nodes that it needs."""
    widest = max((needs_of(check).nodes for check in checks), default=0)
    largest = sorted((len(node.gpus) for node in nodes), reverse=True)[:widest]
    gpus, width = max(sum(largest), sum(counts.values())), max(widest, len(counts))
    caps = [provider.route_to([node]).limits.gpus for node in nodes]
    if all(caps):
        gpus = min(gpus, sum({cap.setting: cap.number for cap in caps if cap}.values()))
    held = f"{_count(gpus, 'GPU')} on {_count(min(width, gpus), 'node')}"
    limit = f"a time limit of {provider.job_minutes} minutes"
    return f"The most that is held at once: {held}, by jobs with {limit}."
