"""Fixtures that the acceptance tests share."""

from collections import Counter

import pytest

from atf import NotApplicable, needs
from atf.plugin.fixtures import needs_of
from atf.plugin.session import prepare

pytest.register_assert_rewrite(f"{__package__}.share_checks")


def pytest_configure(config):
    # Before the header is printed, so that it can name the version.
    prepare(config)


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
