"""Knowing when to stop, at a moment of our own choosing."""

from __future__ import annotations

import math
import os
import select
import signal
import time
from contextlib import ExitStack


class Stop:
    """True after Ctrl-C, SIGTERM or a hang-up, or once `duration` has passed since `start`.

    A signal raises nothing, so it never cuts a launch or a clean-up in half.
    """

    def __init__(self, duration: float | None = None) -> None:
        self._duration = math.inf if duration is None else duration
        self._deadline = math.inf
        self._undo = ExitStack()

    def __enter__(self) -> Stop:
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._undo.callback(os.close, self._woken)
        self._undo.callback(os.close, self._wake)
        self._signalled = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._undo.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def __bool__(self) -> bool:
        return self._signalled or time.monotonic() >= self._deadline

    def start(self) -> None:
        self._deadline = time.monotonic() + self._duration

    def sleep_until(self, moment: float) -> None:
        """Returns early when it is time to stop, and after an hour at the latest."""
        seconds = min(moment, self._deadline) - time.monotonic()
        select.select([self._woken], [], [], min(max(0.0, seconds), 3600))

    def _on_signal(self, *_: object) -> None:
        if not self._signalled:
            self._signalled = True
            os.write(self._wake, b".")
