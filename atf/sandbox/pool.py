"""The sandboxes of one process, which tests of the same shape reuse."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from atf.cluster.provider import Provider
from atf.cluster.shape import Shape
from atf.cluster.site import Site
from atf.errors import CannotRun, CouldNotCheck, Wrong
from atf.sandbox.logs import CrashedAtStart
from atf.sandbox.provider import Sandbox
from atf.slurm.gres import parse_gres

_KEPT = 3


class Pool:
    def __init__(self, site: Site) -> None:
        self.plainest = Shape()
        """If this shape does not start, no other will."""
        self._site = site
        self._sandboxes: list[Sandbox] = []
        self._failed_starts: dict[str, CouldNotCheck] = {}

    def provide(self, shape: Shape) -> Sandbox:
        sandbox = next((each for each in self._sandboxes if each.shape == shape), None)
        if sandbox:
            self._sandboxes.remove(sandbox)
        elif len(self._sandboxes) >= _KEPT:
            self.discard(self._sandboxes[0])
        self._sandboxes.append(sandbox or self.start(shape))
        return self._sandboxes[-1]

    def start(self, shape: Shape) -> Sandbox:
        """A new sandbox, which the caller ends. No shape is tried again once it has failed."""
        if earlier := self._failed_starts.get(repr(shape)):
            raise earlier.with_traceback(None)
        sandbox = Sandbox(shape)
        sandbox.site = replace(
            sandbox.site, expect=self._site.expect, free_gpus=self._site.free_gpus
        )
        try:
            return sandbox.__enter__()
        except CrashedAtStart as error:
            raise Wrong(f"Slurm crashes as it starts: {error}") from None
        except CouldNotCheck as error:
            if shape == self.plainest:
                raise CannotRun(f"the sandbox does not start: {error}", words=error.words) from None
            self._failed_starts[repr(shape)] = error
            self.provide(self.plainest)
            raise

    def discard(self, provider: Provider) -> None:
        """Ends a sandbox, so that whatever a test did to it reaches no other."""
        if isinstance(provider, Sandbox) and provider in self._sandboxes:
            self._sandboxes.remove(provider)
            provider.__exit__()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._sandboxes:
                stack.push(self._sandboxes.pop())


def require_as_built(sandbox: Sandbox) -> None:
    """A test that skips must not hide that its sandbox has lost what it was given."""
    for name, built in sandbox.shape.named_nodes().items():
        if not (node := sandbox.inventory.nodes.get(name)):
            continue
        lacks = [f"{built.cpus} CPUs"] * (node.record.number("CPUTot") < built.cpus)
        lacks += ["a gres.conf"] * (node.gres_conf is None)
        for gres in parse_gres(built.gres):
            alike = (each for each in node.record.gres if each.name == gres.name)
            if sum(each.count for each in alike if gres.type in (None, each.type)) < gres.count:
                lacks.append(f"Gres={built.gres}")
        if lacks:
            raise CouldNotCheck(f"the sandbox's {name} was built with {lacks[0]}, and lacks it")
