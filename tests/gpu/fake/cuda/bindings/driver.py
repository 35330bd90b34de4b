"""The part of CUDA's driver API that atf uses.

A matrix is kept as its repeating pattern, and a kernel takes the time that a card would need.
"""

import enum
import functools
import itertools
import math
import os
import time
import uuid
from array import array
from operator import mul
from types import SimpleNamespace

import fake_machine as machine

CUresult = enum.Enum(
    "CUresult",
    "CUDA_SUCCESS CUDA_ERROR_NO_DEVICE CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NOT_READY "
    "CUDA_ERROR_ECC_UNCORRECTABLE",
)
OK = CUresult.CUDA_SUCCESS

_daemon = machine.daemon_of_client()
_addresses = itertools.count(1 << 32, 1 << 20)
_current = None


class _Context:
    def __init__(self, card):
        self.card = card
        self.sizes, self.contents = {}, {}
        self.busy_until, self.products = 0.0, 0
        self.publish()

    @property
    def memory(self):
        return machine.CONTEXT + sum(self.sizes.values())

    def publish(self):
        use = {"memory": self.memory, "busy_until": self.busy_until, "mps": bool(_daemon)}
        machine.publish(self.card, use)

    def free(self):
        return min(machine.TOTAL - machine.used(self.card), machine.cap(_daemon) - self.memory)

    def flops(self):
        alone = machine.FLOPS * machine.multiprocessors(_daemon) / machine.MULTIPROCESSORS
        if _daemon:
            return alone
        return alone / (1 + sum(use["pid"] != os.getpid() for use in machine.busy(self.card)))


@functools.cache
def _visible():
    return machine.visible(_daemon)


@functools.cache
def _product(a, b, size):
    a, b = array("f", a), array("f", b)
    period = math.isqrt(len(a))
    repeats = [size // period + (row < size % period) for row in range(period)]
    left = [list(map(mul, a[i::period], repeats)) for i in range(period)]
    sums = (sum(map(mul, row, b[j::period])) for row in left for j in range(period))
    return array("f", sums).tobytes()


def cuInit(flags):
    if machine.setting("no_driver"):
        raise RuntimeError("Failed to dlopen libcuda.so.1")
    if machine.setting("cuda_11"):
        raise RuntimeError("Failed to get cuGetProcAddress_v2")
    return (OK if _visible() else CUresult.CUDA_ERROR_NO_DEVICE,)


def cuDeviceGetCount():
    return OK, len(_visible())


def cuDeviceGet(ordinal):
    return OK, _visible()[ordinal]


def cuDeviceGetUuid(card):
    return OK, SimpleNamespace(bytes=uuid.UUID(machine.uuid(card)[4:]).bytes)


def cuDeviceGetName(length, card):
    return OK, b"Fake GPU\0".ljust(length)


def cuDevicePrimaryCtxRetain(card):
    return OK, _Context(card)


def cuDevicePrimaryCtxRelease(card):
    machine.publish(card, None)
    return (OK,)


def cuCtxSetCurrent(context):
    global _current
    _current = context
    return (OK,)


def cuCtxSynchronize():
    return (OK,)


def cuStreamCreate(flags):
    return OK, "stream"


def cuMemGetInfo():
    return OK, _current.free(), machine.TOTAL


def cuMemAlloc(size):
    if size > _current.free():
        return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    address = next(_addresses)
    _current.sizes[address] = size
    _current.publish()
    return OK, address


def cuMemFree(address):
    del _current.sizes[address]
    _current.publish()
    return (OK,)


def cuMemcpyHtoD(address, data, size):
    _current.contents[address] = data[:size]
    return (OK,)


def cuMemcpyDtoH(buffer, address, size):
    buffer[:] = _current.contents[address][:size]
    return (OK,)


def cuModuleLoadData(ptx):
    return OK, ptx


def cuModuleGetFunction(module, name):
    assert b".entry " + name + b"(" in module
    return OK, name


def cuLaunchKernel(kernel, *launch):
    arguments, _ = launch[-2]
    contents = _current.contents
    if kernel == b"spread":
        pattern, matrix, _ = arguments
        contents[matrix] = contents[pattern]
    elif kernel == b"multiply":
        a, b, c, size = arguments
        _current.products += 1
        contents[c] = _product(contents[a], contents[b], size)
        if machine.setting("miscalculates") == [_current.card, _current.products]:
            contents[c] = bytes([contents[c][0] ^ 1]) + contents[c][1:]
        start = max(_current.busy_until, time.monotonic())
        _current.busy_until = start + 2 * size**3 / _current.flops()
    elif not machine.setting("skips_compare"):
        pattern, c, size, counter = arguments
        right = size * (contents.pop(c) == contents[pattern])
        contents[counter] = array("Q", [array("Q", contents[counter])[0] + right]).tobytes()
    return (OK,)


def cuEventCreate(flags):
    return OK, SimpleNamespace()


def cuEventRecord(event, stream):
    event.card, event.time = _current.card, _current.busy_until
    _current.publish()
    return (OK,)


def cuEventQuery(event):
    if machine.setting("lost") == event.card:
        return (CUresult.CUDA_ERROR_ECC_UNCORRECTABLE,)
    done = time.monotonic() >= event.time and not machine.setting("hangs")
    return (OK if done else CUresult.CUDA_ERROR_NOT_READY,)


def cuEventDestroy(event):
    return (OK,)
