"""Judges each test's history once its body has passed, and deals with known defects."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator

import pytest

from atf import defects
from atf.errors import AtfError, CouldNotCheck, Wrong
from atf.jobs.cluster import Cluster
from atf.plugin.fixtures import CLUSTER, NODES, WENT_WELL, needs_of
from atf.plugin.session import clusters_of
from atf.rules.holds import Violation, judge

VIOLATIONS = pytest.StashKey[list[Violation]]()
_UNSEEN_DEFECTS = pytest.StashKey[list[defects.Defect]]()


@pytest.fixture
def known_defect(request: pytest.FixtureRequest, _atf_cluster: Cluster) -> Callable[..., None]:
    """`known_defect(id, shows=...)` goes before the assertion that the defect would fail.

    `shows` is whether its very symptom is there. Any other wrong result fails as usual.
    """

    def known_defect(defect_id: str, *, shows: bool) -> None:
        __tracebackhide__ = True
        defect, version = defects.find(defect_id), _atf_cluster.version
        if shows and defect.affects(version):
            raise defects.KnownDefect(defect)
        # Only the test's own sandbox is sure to be exposed. A site may differ, or be patched.
        if defect.is_certain_on(version) and clusters_of(request.config).builds_shapes:
            request.node.stash.setdefault(_UNSEEN_DEFECTS, []).append(defect)

    return known_defect


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    cluster = item.stash.get(CLUSTER, None)
    if cluster is None:
        return (yield)
    try:
        yield
        cluster._roster.finish()
    except AssertionError as error:
        item.stash[VIOLATIONS] = judge(cluster.history.holds)
        if not isinstance(error, defects.KnownDefect) and (excuse := _excuse(item, cluster)):
            raise CouldNotCheck(f"{excuse}, so this proves nothing: {error}") from error
        raise
    item.stash[VIOLATIONS] = violations = judge(cluster.history.holds)
    if violations:
        raise Wrong("\n".join(dict.fromkeys(map(str, violations))))
    for defect in item.stash.get(_UNSEEN_DEFECTS, []):
        raise Wrong(
            f"Slurm {cluster.version} is listed with the known defect {defect.id}, but does not "
            "show it. If this release fixes it, record that in atf/defects/."
        )
    item.stash[WENT_WELL] = True
    return None


def _excuse(item: pytest.Item, cluster: Cluster) -> str | None:
    """What, other than Slurm's handling of GPUs, may have made the test fail."""
    roster = cluster._roster
    with contextlib.suppress(AtfError):
        if disturbance := roster.disturbance():
            return disturbance
        relies_on_idle_nodes = needs_of(item).wants_idle_nodes and not item.stash[VIOLATIONS]
        if relies_on_idle_nodes and clusters_of(item.config).is_attached:
            nodes = [node.name for node in item.stash[NODES]]
            if visitors := roster.visitors(nodes, lately=True):
                return f"job {visitors[0]}, which is not this test's, came to {', '.join(nodes)}"
    return None
