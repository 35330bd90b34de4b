"""What a test asks for: `needs`, and the fixtures. PYTEST_DONT_REWRITE"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from atf.plugin.run import run_of

if TYPE_CHECKING:
    from atf.cluster.node import Node
    from atf.jobs.cluster import Cluster
    from atf.plugin.trial import Trial


def needs(**what: Any) -> pytest.MarkDecorator:
    """Marks a test with what it needs of a cluster. `atf.cluster.needs.Needs` has the arguments."""
    from atf.cluster.needs import Needs

    Needs(**what)
    return pytest.mark.atf_needs.with_args(**what)


@pytest.fixture
def _atf_cluster(request: pytest.FixtureRequest) -> Iterator[Trial]:
    from atf.plugin.trial import trial_of

    run_of(request.config).wake()
    trial = trial_of(request.node)
    trial.begin(wants_nodes=bool({"node", "nodes"} & set(request.fixturenames)))
    yield trial
    trial.end()


@pytest.fixture
def cluster(_atf_cluster: Trial) -> Cluster | None:
    """A Slurm cluster that meets the test's needs. Its jobs are ended and judged afterwards."""
    return _atf_cluster.cluster


@pytest.fixture
def nodes(_atf_cluster: Trial) -> list[Node]:
    """As many nodes as the test needs, each of which meets its needs."""
    return _atf_cluster.nodes


@pytest.fixture
def node(nodes: list[Node]) -> Node:
    """A node that meets the test's needs."""
    return nodes[0]


@pytest.fixture
def known_defect(_atf_cluster: Trial) -> Callable[..., None]:
    """`known_defect(id, shows=...)` goes before the assertion that the defect would fail.

    `shows` is whether its very symptom is there. Any other wrong result fails as usual.
    """
    return _atf_cluster.known_defect
