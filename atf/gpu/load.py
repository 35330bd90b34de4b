"""Matrix multiplications on one device, with every element of every result verified."""

from __future__ import annotations

import math
import random
import time
from array import array
from collections import deque
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass
from operator import mul

from atf.gpu import kernels
from atf.gpu.driver import Context
from atf.gpu.errors import DeviceFailed, OutOfMemory
from atf.gpu.kernels import PERIOD, THREADS, TILE
from atf.gpu.sizes import show_size

POLL_SECONDS = 0.004
HUNG_SECONDS = 120.0

# Two batches in flight leave the device no gap, and short ones let it stop quickly.
_BATCHES = 2
_BATCH_SECONDS = 0.02
_LARGEST_BATCH = 128

Pattern = list[list[int]]


def patterns(size: int) -> tuple[Pattern, Pattern, Pattern]:
    """Random patterns for a and b, and the one that transpose(a) @ b must then have.

    Sums stay whole numbers up to 2**24, which FP32 holds exactly in any order of adding.
    """
    largest = math.isqrt(2**24 // size)
    values = [value for value in range(-largest, largest + 1) if value]
    a, b = ([random.choices(values, k=PERIOD) for _ in range(PERIOD)] for _ in "ab")
    repeats = [len(range(row, size, PERIOD)) for row in range(PERIOD)]
    weighted = [list(map(mul, column, repeats)) for column in zip(*a, strict=True)]
    columns = list(zip(*b, strict=True))
    return a, b, [[sum(map(mul, left, right)) for right in columns] for left in weighted]


@dataclass
class _Counter:
    """Where the device counts the right rows of a batch, and what it must come to."""

    address: int
    due: int = 0


@dataclass
class _Batch:
    products: int
    counter: _Counter
    end: object


class Load:
    """Only `multiply_once` waits for the device, so one thread can drive many of these."""

    def __init__(self, context: Context, size: int) -> None:
        self.context = context
        self.size = math.ceil(size / TILE) * TILE
        self.memory = 3 * 4 * self.size**2
        self.verified = 0
        self._batch_size = 1
        self._last_progress = time.monotonic()
        self._in_flight: deque[_Batch] = deque()
        spread, self._multiply, self._compare = context.compile(
            kernels.ptx(), "spread", "multiply", "compare"
        )
        try:
            self._a, self._b, self._c = (
                c_uint64(context.allocate(self.memory // 3)) for _ in "abc"
            )
        except OutOfMemory:
            raise OutOfMemory(
                f"{context.device} has no room for three matrices of size {self.size} "
                f"({show_size(self.memory)})"
            ) from None
        self._idle_counters = [_Counter(context.upload(bytes(8))) for _ in range(_BATCHES)]
        a, b, self._expected = map(self._upload, patterns(self.size))
        for pattern, matrix in ((a, self._a), (b, self._b)):
            context.launch(spread, (self.size, 1), THREADS, pattern, matrix, c_uint32(self.size))

    @property
    def operations(self) -> int:
        """Floating-point operations in all verified products."""
        return self.verified * 2 * self.size**3

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def saturate(self) -> None:
        """Keeps the device busy, if called every POLL_SECONDS."""
        self.collect()
        while self._idle_counters:
            self._start(self._batch_size)

    def pulse(self) -> None:
        """Starts one product, unless the last is still running."""
        self.collect()
        if not self.is_busy:
            self._start(1)

    def multiply_once(self) -> None:
        self.pulse()
        self.finish()

    def finish(self) -> None:
        """Waits for what is in flight, and verifies it."""
        while self.is_busy:
            time.sleep(0.001)
            self.collect()

    def collect(self) -> None:
        """Verifies the batches that have ended."""
        now = time.monotonic()
        products = 0
        while self._in_flight and self.context.has_reached(self._in_flight[0].end):
            batch = self._in_flight.popleft()
            self._verify(batch)
            self._idle_counters.append(batch.counter)
            products += batch.products
        waited = now - self._last_progress
        if products:
            fitting = round(products * _BATCH_SECONDS / max(waited, 1e-6))
            self._batch_size = max(1, min(fitting, 2 * self._batch_size, _LARGEST_BATCH))
            self._last_progress = now
            self.verified += products
        elif self._in_flight and waited > HUNG_SECONDS:
            raise self._failure(f"has finished no product in {HUNG_SECONDS:g} s")

    def _start(self, products: int) -> None:
        if not self._in_flight:
            self._last_progress = time.monotonic()
        counter = self._idle_counters.pop()
        counter.due += products * self.size
        tiles, n, count = self.size // TILE, c_uint32(self.size), c_uint64(counter.address)
        launch = self.context.launch
        for _ in range(products):
            launch(self._multiply, (tiles, tiles), THREADS, self._a, self._b, self._c, n)
            launch(self._compare, (self.size, 1), THREADS, self._expected, self._c, n, count)
        self._in_flight.append(_Batch(products, counter, self.context.mark()))

    def _verify(self, batch: _Batch) -> None:
        right = int.from_bytes(self.context.download(batch.counter.address, 8), "little")
        if wrong := batch.counter.due - right:
            rows = batch.products * self.size
            raise self._failure(f"computed a wrong result in {wrong} of {rows} rows")

    def _upload(self, pattern: Pattern) -> c_uint64:
        values = array("f", (value for row in pattern for value in row))
        return c_uint64(self.context.upload(values.tobytes()))

    def _failure(self, what: str) -> DeviceFailed:
        return DeviceFailed(f"{self.context.device} ({self.context.device.uuid}) {what}")
