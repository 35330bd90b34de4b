"""Load for a card that has nothing else to do."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from atf.gpu.driver import Context, Device
from atf.gpu.errors import OutOfMemory
from atf.gpu.hold import Plan
from atf.gpu.load import Load
from atf.gpu.processes import Process


class Filler:
    """Runs inside the watcher, so it cannot outlive it. It makes no claim: that would keep away
    the very work that it is there to give way to.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._undo = ExitStack()
        self.load: Load | None = None

    def start(self) -> None:
        # If the memory is gone, somebody else has only just come.
        with suppress(OutOfMemory), ExitStack() as undo:
            self.load = Load(undo.enter_context(Context(self._device)), Plan.matrix_size)
            self._undo = undo.pop_all()

    def stop(self) -> None:
        load, self.load = self.load, None
        with self._undo:
            if load:
                load.finish()

    def others(self, processes: Sequence[Process]) -> list[Process]:
        """The processes that do work on the card, but for the filler itself."""
        work = [process for process in processes if not process.is_service]
        others = [process for process in work if process.pid != os.getpid()]
        # In a container NVML may know us by the host's id. Then a lone process is the filler.
        return [] if self.load and len(work) == 1 and work[0].name is None else others
