"""`--atf-real-gpus`, and the cluster that a test marked `atf_real_gpus` gets."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import pytest

from atf.errors import CouldNotCheck, NotApplicable
from atf.gpu.errors import NoGpu, require_extra
from atf.plugin.fixtures import CLUSTER, needs, needs_of
from atf.plugin.session import clusters_of

_MARKER = "atf_real_gpus"


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "insist on the hardware tests; in a sandbox, run them on this machine's GPUs"
    parser.getgroup("atf").addoption("--atf-real-gpus", action="store_true", help=text)
    parser.addini("atf_real_gpus", text, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}: needs real GPUs, not a sandbox's stand-ins")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except NoGpu as error:
        if _insists(item.config):
            raise
        raise NotApplicable(str(error)) from None


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(autouse=True)
def _atf_real_gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    """Each such test has a sandbox, claims and an MPS daemon of its own; others keep stand-ins."""
    item, clusters = request.node, clusters_of(request.config)
    if not item.get_closest_marker(_MARKER):
        yield
        return
    require_extra()  # the nodes run this same installation
    if clusters.is_attached:
        yield
        return

    from atf.gpu import nvml
    from atf.gpu.shape import real_shape

    if not _insists(request.config):
        nvml.cards()
        raise NotApplicable("a sandbox's GPUs are stand-ins; --atf-real-gpus uses this machine's")
    if not clusters.builds_shapes:
        raise CouldNotCheck("a twin of a site has stand-in GPUs, which --atf-real-gpus cannot use")
    wanted = needs_of(item)
    with real_shape("mps" if wanted.mps else "shard" if wanted.shard else None) as shape:
        item.add_marker(needs(shape=shape), append=False)
        yield
        if CLUSTER in item.stash:
            clusters.discard(item.stash[CLUSTER].provider)  # before its GPUs are given up


def _insists(config: pytest.Config) -> bool:
    return bool(config.getoption("atf_real_gpus") or config.getini("atf_real_gpus"))
