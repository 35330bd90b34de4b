"""The one loop that all waiting goes through."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator


def ticks(timeout: float, first: float = 0.002, longest: float = 0.02) -> Iterator[float]:
    """Yields the seconds gone by: at once, then after growing pauses, last after `timeout`."""
    begun, pause = time.monotonic(), first
    while True:
        waited = time.monotonic() - begun
        yield waited
        if waited >= timeout:
            return
        time.sleep(min(pause, timeout - waited))
        pause = min(pause * 1.5, longest)


def happens(condition: Callable[[], object], timeout: float) -> bool:
    """Whether a condition that is cheap to look at comes true in time."""
    return any(condition() for _ in ticks(timeout))


class Backoff:
    """Spaces out something costly, such as a query, inside a loop that runs more often."""

    def __init__(self, first: float, longest: float) -> None:
        self._pause, self._longest = first, longest
        self._next = time.monotonic() + first

    def is_due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._pause = min(self._pause * 1.5, self._longest)
        self._next = time.monotonic() + self._pause
        return True


class Patience:
    """How long to wait for busy nodes: in full at first, and briefly after a time-out.

    Otherwise a run on a full cluster would wait the whole time anew for each of its tests.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = self._full = seconds

    def lose(self) -> None:
        self.seconds = min(self._full, 1.0)

    def regain(self) -> None:
        self.seconds = self._full
