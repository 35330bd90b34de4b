"""Chooses the nodes that a test runs on, and makes sure once that the site lets jobs run there."""

from __future__ import annotations

from atf.cluster.needs import Needs
from atf.cluster.node import Node
from atf.cluster.polling import ticks
from atf.cluster.provider import Provider
from atf.errors import CannotRun, CouldNotCheck, Forbidden, Refused
from atf.jobs.cluster import Cluster
from atf.jobs.holder import WorkFolderUnseen
from atf.jobs.roster import Roster
from atf.slurm import hostlist
from atf.slurm.gres import total
from atf.slurm.records import NodeRecord

# On a large cluster these few usually do, which spares the controller a list of all.
_FIRST_LOOK = 16


def choose_nodes(provider: Provider, needs: Needs) -> list[Node]:
    """The least busy nodes that meet the needs. Waits for idle ones if the test wants those."""
    # From the end, since Slurm left to itself takes the first: a job there was placed as asked.
    candidates = needs.candidates(provider.inventory)[::-1]
    patience = provider.idle_patience
    if len(candidates) > _FIRST_LOOK:
        idle, _, _ = _sort_out(provider, candidates[:_FIRST_LOOK])
        if len(idle) >= needs.nodes:
            return idle[: needs.nodes][::-1]
    for waited in ticks(patience.seconds, first=0.2, longest=5):
        idle, busy, troubles = _sort_out(provider, candidates)
        if len(idle) + len(busy) < needs.nodes:
            raise CouldNotCheck(f"the nodes that suit take no jobs: {'; '.join(troubles[:8])}")
        if len(idle) >= needs.nodes:
            patience.regain()
        if len(idle) >= needs.nodes or not needs.wants_idle_nodes:
            return (idle + busy)[: needs.nodes][::-1]
        names = hostlist.compress([node.name for node in reversed(busy)])
        provider.progress(
            f"waiting for idle nodes among {names} ({waited:.0f} of {patience.seconds:.0f} s)"
        )
    patience.lose()
    raise CouldNotCheck(
        f"this test needs nodes to itself, and {names} stayed busy. "
        "Wait longer with --atf-queue-wait, or reserve nodes and give --atf-reservation."
    )


def try_a_job(provider: Provider, node: Node | None) -> None:
    """Finds a missing account or a work folder that the nodes cannot see, before any check."""
    if provider.has_run_a_job:
        return
    try:
        try:
            _run_job(provider, node, gres=None)
        except (Forbidden, Refused):  # some sites insist that jobs use a GPU
            _run_job(provider, node, gres="gpu:1")
    except (Forbidden, Refused, WorkFolderUnseen) as error:
        raise CannotRun(f"a first small job did not run: {error}") from None


def _run_job(provider: Provider, node: Node | None, gres: str | None) -> None:
    with Cluster(provider) as cluster:
        cluster.srun(node=node, gres=gres).started()


def _sort_out(provider: Provider, nodes: list[Node]) -> tuple[list[Node], list[Node], list[str]]:
    """The idle nodes, the busy ones from least to most, and what ails the rest."""
    records = provider.look_at(node.name for node in nodes)
    troubles = [record.trouble for record in records.values() if record.trouble]
    up = [node for node in nodes if node.name in records and not records[node.name].trouble]
    up.sort(key=lambda node: "POWERED_DOWN" in records[node.name].states)
    taken = set(Roster(provider).used_by_others(records.values()))
    busy = [node for node in up if node.name in taken]
    busy.sort(key=lambda node: _load(records[node.name]))
    return [node for node in up if node.name not in taken], busy, troubles


def _load(record: NodeRecord) -> tuple[bool, int, int]:
    """Least for a node that has a free CPU and the most free GPUs."""
    free_cpus = record.number("CPUTot") - record.number("CPUAlloc")
    return not free_cpus, total(record.gres_used, "gpu") - total(record.gres, "gpu"), -free_cpus
