"""`--atf-real-gpus`, and the cluster that a test marked `atf_real_gpus` gets."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress

import pytest

from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.errors import CouldNotCheck, NotApplicable
from atf.gpu.errors import DeviceFailed, NoGpu
from atf.plugin.clusters import Clusters, clusters_of
from atf.plugin.fixtures import needs
from atf.plugin.options import setting
from atf.plugin.run import is_worker
from atf.plugin.trial import needs_of, trial_of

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
                self._clusters.sandboxes.discard(sandbox)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Only marked tests get the real devices. All others keep their stand-ins."""
    for item in items:
        if isinstance(item, pytest.Function) and item.get_closest_marker(_MARKER):
            item.fixturenames = list(dict.fromkeys(["_atf_real_gpus", *item.fixturenames]))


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


@pytest.fixture
def _atf_real_gpus(request: pytest.FixtureRequest) -> Iterator[None]:
    item = request.node
    if not _needs_own_gpus(request.config):
        yield
        return
    loan: _Loan = request.getfixturevalue("_atf_loan")
    wanted = needs_of(item)
    shape = loan.shape("mps" if wanted.mps else "shard" if wanted.shard else None)
    item.add_marker(needs(shape=shape), append=False)
    yield
    loan.sandbox = trial_of(item).provider or loan.sandbox
    # The next turn may be another worker's, and a failure may have left the daemon in any state.
    if is_worker(request.config) or not trial_of(item).went_well:
        loan.give_back()


def _needs_own_gpus(config: pytest.Config) -> bool:
    """Whether a hardware test runs in a sandbox. Raises if it cannot run at all."""
    from atf.gpu import nvml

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
    return bool(setting(config, "real_gpus"))
