"""Tests against the containers of docker/. They need a Docker engine, so they run only when
this folder or a file in it is named: `pytest tests/containers`."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.containers.engine import DOCKER_RUN, Run

HERE = Path(__file__).parent
# A test may have to build its image first.
TIME_LIMIT = 900


def pytest_ignore_collect(config):
    named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return None if any(path.resolve().is_relative_to(HERE.resolve()) for path in named) else True


def pytest_itemcollected(item):
    if not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(TIME_LIMIT))


@pytest.fixture
def docker_run(tmp_path):
    """Runs docker/run to its end. The results go to tmp_path/"results"."""

    def run(*args, **options):
        command = [DOCKER_RUN, "--results", tmp_path / "results", *args]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
        )

    return run


@pytest.fixture
def start_run(tmp_path_factory):
    """Starts docker/run and returns while it runs."""
    with ExitStack() as stack:
        yield lambda *args: stack.enter_context(Run(tmp_path_factory.mktemp("run"), *args))
