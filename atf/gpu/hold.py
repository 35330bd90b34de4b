"""Hold the memory of some devices and keep them computing."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from atf.gpu.driver import Context, Device
from atf.gpu.errors import OutOfMemory
from atf.gpu.load import POLL_SECONDS, Load
from atf.gpu.sizes import GIB, MIB, show_size
from atf.gpu.stop import Stop

CHUNK = 100 * MIB
RETRIES = 5
RETRY_STEP = 256 * MIB
PULSE_SECONDS = 0.1

State = Literal["held", "computing", "sleeping", "pulsing", "released"]


@dataclass(frozen=True)
class Plan:
    fraction: float = 0.95
    reserve: int = 2 * GIB
    fill: bool = False
    margin: int = 110 * MIB
    matrix_size: int = 4096
    compute: float = 5.0
    sleep: float = 3.0
    pulse: bool = False
    interval: float = 2.0

    def phase(self, elapsed: float) -> tuple[State, float]:
        """What to do `elapsed` seconds in, and for how much longer."""
        if self.pulse:
            return "pulsing", PULSE_SECONDS - elapsed % PULSE_SECONDS
        into = elapsed % (self.compute + self.sleep)
        if into < self.compute:
            return "computing", self.compute - into
        return "sleeping", self.compute + self.sleep - into


@dataclass(frozen=True)
class Status:
    """`tflops` covers the time since the last status; `verified` counts all products so far."""

    time: float
    elapsed: float
    pid: int
    gpu: int
    uuid: str
    state: State
    memory_held: int
    memory_total: int
    verified: int
    tflops: float

    def __str__(self) -> str:
        return (
            f"{self.elapsed:6.1f} s  cuda:{self.gpu}  {self.state:<9}  "
            f"{show_size(self.memory_held)} of {show_size(self.memory_total)}  "
            f"{self.tflops:5.1f} TFLOPS  {self.verified} products verified"
        )


class _Holding:
    def __init__(self, context: Context, plan: Plan) -> None:
        self.load = Load(context, plan.matrix_size)
        _, self._total = context.memory()
        if plan.fill:
            ballast = _fill(context, plan.margin)
        else:
            wanted = int(plan.fraction * self._total) - plan.reserve
            ballast = _take(context, wanted - self.load.memory)
        self._held = self.load.memory + ballast
        self._reported = 0.0, 0

    def status(self, state: State, elapsed: float) -> Status:
        (then, before), done = self._reported, self.load.operations
        self._reported = elapsed, done
        device = self.load.context.device
        return Status(
            time=time.time(),
            elapsed=round(elapsed, 3),
            pid=os.getpid(),
            gpu=device.ordinal,
            uuid=device.uuid,
            state=state,
            memory_held=0 if state == "released" else self._held,
            memory_total=self._total,
            verified=self.load.verified,
            tflops=round((done - before) / max(elapsed - then, 1e-6) / 1e12, 4),
        )


def hold(devices: Sequence[Device], plan: Plan, stop: Stop) -> Generator[Status, None, None]:
    """Yields each device's status once it is held, at every interval, and once it is released."""
    with ExitStack() as contexts:
        holdings = []
        for device in devices:
            if stop:
                break
            holdings.append(_Holding(contexts.enter_context(Context(device)), plan))
            yield holdings[-1].status("held", 0.0)
        stop.start()
        began = time.monotonic()
        next_status, next_pulse = plan.interval, 0.0
        while not stop:
            elapsed = time.monotonic() - began
            state, remaining = plan.phase(elapsed)
            for holding in holdings:
                if state == "computing":
                    holding.load.saturate()
                elif state == "pulsing" and elapsed >= next_pulse:
                    holding.load.pulse()
                else:
                    holding.load.collect()
            next_pulse = elapsed + remaining
            if elapsed >= next_status:
                next_status = (elapsed // plan.interval + 1) * plan.interval
                yield from (holding.status(state, elapsed) for holding in holdings)
            if any(holding.load.is_busy for holding in holdings):
                remaining = min(remaining, POLL_SECONDS)
            stop.sleep_until(began + min(elapsed + remaining, next_status))
        for holding in holdings:
            holding.load.finish()
        elapsed = time.monotonic() - began
    yield from (holding.status("released", elapsed) for holding in holdings)


def _take(context: Context, wanted: int) -> int:
    for retry in range(RETRIES + 1):
        size = wanted - retry * RETRY_STEP
        if size <= 0:
            return 0
        with suppress(OutOfMemory):
            context.allocate(size)
            return size
    free, _ = context.memory()
    raise OutOfMemory(
        f"{context.device} has {show_size(free)} free, too little for {show_size(wanted)} or, "
        f"after {RETRIES} retries, {show_size(size)}: lower --fraction, or use --fill"
    )


def _fill(context: Context, margin: int) -> int:
    held = 0
    with suppress(OutOfMemory):
        while context.memory()[0] - CHUNK >= margin:
            context.allocate(CHUNK)
            held += CHUNK
    return held
