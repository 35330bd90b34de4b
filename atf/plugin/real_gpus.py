"""`--atf-real-gpus`, and the cluster that a test marked `atf_real_gpus` gets."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress

import pytest

from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.errors import CouldNotCheck, NotApplicable
from atf.gpu.errors import DeviceFailed, NoGpu, require_extra
from atf.plugin.fixtures import CLUSTER, WENT_WELL, needs, needs_of
from atf.plugin.session import Clusters, clusters_of

_MARKER = "atf_real_gpus"


class _Loan:
    """This machine's GPUs and the sandbox on them, kept while tests share them in the same way."""

    def __init__(self, clusters: Clusters) -> None:
        self.sandbox: Provider | None = None
        self._clusters = clusters
        self._shapes: dict[str | None, Shape] = {}
        self._undo = ExitStack()

    def shape(self, sharing: str | None) -> Shape:
        from atf.gpu.shape import real_shape

        if sharing not in self._shapes:
            self.give_back()
            self._shapes[sharing] = self._undo.enter_context(real_shape(sharing))
        return self._shapes[sharing]

    def give_back(self) -> None:
        sandbox, self.sandbox, self._shapes = self.sandbox, None, {}
        with self._undo:
            if sandbox:
                self._clusters.discard(sandbox)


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


@pytest.fixture(scope="module")
def _atf_loan(request: pytest.FixtureRequest) -> Iterator[_Loan]:
    loan = _Loan(clusters_of(request.config))
    yield loan
    loan.give_back()


@pytest.fixture(autouse=True)
def _atf_real_gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    """Only marked tests get the real devices. All others keep their stand-ins."""
    item = request.node
    if not item.get_closest_marker(_MARKER) or not _needs_own_gpus(request.config):
        yield
        return
    loan: _Loan = request.getfixturevalue("_atf_loan")
    wanted = needs_of(item)
    shape = loan.shape("mps" if wanted.mps else "shard" if wanted.shard else None)
    item.add_marker(needs(shape=shape), append=False)
    yield
    if CLUSTER in item.stash:
        loan.sandbox = item.stash[CLUSTER].provider
    # The next turn may be another worker's, and a failure may have left the daemon in any state.
    if hasattr(request.config, "workerinput") or not item.stash.get(WENT_WELL, False):
        loan.give_back()


def _needs_own_gpus(config: pytest.Config) -> bool:
    """Whether a hardware test runs in a sandbox. Raises if it cannot run at all."""
    from atf.gpu import nvml

    require_extra()  # an attached cluster's nodes run this same installation
    if clusters_of(config).is_attached:
        return False
    if not _insists(config):
        with suppress(DeviceFailed):  # this run is not about this machine's cards
            nvml.cards()  # to give the lack of a driver as the reason, where it is one
        raise NotApplicable("a sandbox's GPUs are stand-ins; --atf-real-gpus uses this machine's")
    if not clusters_of(config).builds_shapes:
        raise CouldNotCheck("a twin of a site has stand-in GPUs, which --atf-real-gpus cannot use")
    return True


def _insists(config: pytest.Config) -> bool:
    return bool(config.getoption("atf_real_gpus") or config.getini("atf_real_gpus"))
