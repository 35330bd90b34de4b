"""Fixtures that the acceptance tests share."""

from collections import Counter, defaultdict
from itertools import chain, filterfalse

import pytest

from atf import NotApplicable, needs
from atf.plugin.clusters import clusters_of
from atf.plugin.run import run_of
from atf.plugin.trial import needs_of
from atf.suite import is_in_suite

pytest.register_assert_rewrite(f"{__package__}.share_checks")


def pytest_configure(config):
    # Before any parallel worker starts, so that Slurm is fetched once and in plain view.
    run_of(config).wake()
    clusters_of(config).prepare()


def is_of_suite(item):
    return is_in_suite(item.path)


def pytest_collection_modifyitems(config, items):
    """Each parallel worker starts its own sandboxes, so tests of one shape are kept together."""
    if hasattr(config, "workerinput"):
        by_shape = defaultdict(list)
        for item in filter(is_of_suite, items):
            by_shape[repr(needs_of(item).sandbox_shape())].append(item)
        items[:] = chain(*by_shape.values(), filterfalse(is_of_suite, items))


@pytest.fixture(params=["sbatch", "srun", "salloc"])
def launch(request, cluster):
    """Each of the three commands that submit a job."""
    return getattr(cluster, request.param)


@pytest.fixture(params=["sbatch", "salloc"])
def allocate(request, cluster):
    """Each of the two commands whose jobs launch steps."""
    return getattr(cluster, request.param)


@pytest.fixture(params=["untyped", pytest.param("typed", marks=needs(types=1))])
def typed(request, nodes):
    """What stands before a count of GPUs: nothing, or a type and a colon, as in `a100:`."""
    if request.param == "untyped":
        return ""
    wanted = needs_of(request.node).gpus
    counts = [Counter(gpu.type for gpu in node.gpus) for node in nodes]
    for name in nodes[0].gpu_types:
        if all(count[name] >= wanted for count in counts):
            return f"{name}:"
    raise NotApplicable(f"no node with {wanted} GPUs of one type")


def visits_every_node(request):
    """If not, it visits one node of each kind."""
    return request.node.get_closest_marker("atf_every_node") is not None


@pytest.fixture
def rounds(request, cluster):
    from .rounds import Rounds

    return Rounds(
        cluster, only_free=cluster.provider.site.free_gpus or not visits_every_node(request)
    )


@pytest.fixture
def records(request, cluster):
    """The GPU nodes to visit, and those that take no jobs, each with its state now."""
    from .visits import every_node, samples

    return every_node(cluster) if visits_every_node(request) else samples(cluster)


@pytest.fixture
def wanted(cluster, records, rounds):
    """How many GPUs to ask of each node that takes jobs. For a busy one it may be 0."""
    from .visits import counts

    return counts(cluster, records, rounds)
