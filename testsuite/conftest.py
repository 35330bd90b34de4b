"""Fixtures that the acceptance tests share."""

from collections import Counter, defaultdict
from itertools import chain, filterfalse

import pytest

from atf import CouldNotCheck, NotApplicable, needs
from atf.cluster.left_out import LeftOut, Obstacle
from atf.plugin.clusters import clusters_of
from atf.plugin.run import run_of
from atf.plugin.trial import needs_of
from atf.suite import is_in_suite

from .rounds import Rounds, free_gpus, trouble_of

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


@pytest.fixture
def rounds(cluster):
    return Rounds(cluster)


@pytest.fixture
def records(cluster):
    """The selected nodes that have GPUs, or should have, with their state now."""
    nodes = [node for node in cluster.nodes.values() if node.is_gpu_node]
    if not nodes:
        raise NotApplicable("no node with GPUs among those selected")
    now = cluster.provider.look_at(node.name for node in nodes)
    expect = cluster.provider.site.expect
    records = {}
    for node in nodes:
        if expect and node.name in expect.out and trouble_of(node, now[node.name]):
            remark = f"{node} was not checked: it is known to be out ({expect.out[node.name]})"
            cluster.history.observed.remarks.append(remark)
        else:
            records[node] = now[node.name]
    if not records:
        raise NotApplicable("all selected GPU nodes are known to be out")
    return records


@pytest.fixture
def wanted(cluster, records, rounds):
    """How many GPUs to ask of each node that takes jobs. For a busy one it may be 0."""
    site, counts = cluster.provider.site, {}
    usable = {node: record for node, record in records.items() if not trouble_of(node, record)}
    if not usable:
        raise CouldNotCheck("no selected GPU node takes jobs")
    for node, record in usable.items():
        is_reserved = record.is_reserved and not site.reservation
        if site.free_gpus:
            counts[node] = 0 if is_reserved else free_gpus(node, record)
            rounds.pass_over(node, LeftOut(Obstacle.BUSY, "has other people's jobs"))
        elif is_reserved:
            rounds.could_not_check(node, "reserved; to run inside, give --atf-reservation=NAME")
        else:
            counts[node] = len(node.gpus)
    return counts
