"""Fixtures that the acceptance tests share."""

import pytest

from atf import needs
from atf.plugin.session import prepare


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
def gpu_type(request, node):
    """What goes before a count to ask for any GPU, or for those of the node's commonest type."""
    types = [gpu.type for gpu in node.gpus]
    return "" if request.param == "untyped" else f"{max(node.gpu_types, key=types.count)}:"
