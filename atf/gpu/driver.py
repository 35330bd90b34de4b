"""CUDA's driver API: the devices that this process may compute on."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from atf.errors import BadInput
from atf.gpu.errors import DeviceFailed, NoDevice, NoGpu, OutOfMemory, require_extra

_DRAIN_SECONDS = 10.0


@dataclass(frozen=True)
class Device:
    ordinal: int
    uuid: str
    name: str

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"


def visible_devices() -> list[Device]:
    """What CUDA_VISIBLE_DEVICES, the cgroup and any MPS daemon leave to this process."""
    devices = []
    for ordinal in range(_call("cuDeviceGetCount")):
        handle = _call("cuDeviceGet", ordinal)
        identity = uuid.UUID(bytes=bytes(_call("cuDeviceGetUuid", handle).bytes))
        name = _call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode()
        devices.append(Device(ordinal, f"GPU-{identity}", name))
    return devices


def select(devices: Sequence[Device], text: str) -> list[Device]:
    """The devices named by `0,1`, `cuda:0,cuda:1` or UUIDs, of which a unique start is enough."""
    chosen = []
    for word in re.findall(r"[^,\s]+", text) or [text]:
        matches = [device for device in devices if _is_called(device, word.lower())]
        if len(matches) != 1:
            valid = ", ".join(f"{device.ordinal} ({device.uuid})" for device in devices)
            fault = "names several GPUs" if matches else "is not a visible GPU"
            raise BadInput(f"{word!r} {fault}; choose from {valid}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _is_called(device: Device, word: str) -> bool:
    digits = device.uuid.removeprefix("GPU-")
    if word.startswith(("gpu-", "mig-")):
        return len(word) > 4 and digits.startswith(word[4:])
    return word in (str(device.ordinal), str(device), digits)


class Context:
    """One device in use, with one stream of work. Closing it frees all that it allocated."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._handle = _call("cuDeviceGet", device.ordinal)
        self._context = _call("cuDevicePrimaryCtxRetain", self._handle, on=device)
        self._stream = self._call("cuStreamCreate", 1)  # non-blocking: a read won't wait for it

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *exception: object) -> None:
        # An MPS client that leaves with work in flight can take its neighbours down.
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(DeviceFailed):
            last = self.mark()
            while not self.has_reached(last):
                if time.monotonic() > deadline:
                    return  # releasing would wait as well; the end of the process frees it
                time.sleep(0.001)
        _api().cuDevicePrimaryCtxRelease(self._handle)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = self._call("cuMemGetInfo")
        return free, total

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def upload(self, data: bytes) -> int:
        address = self.allocate(len(data))
        self._call("cuMemcpyHtoD", address, data, len(data))
        self._call("cuCtxSynchronize")
        return address

    def download(self, address: int, size: int) -> bytes:
        data = bytearray(size)
        self._call("cuMemcpyDtoH", data, address, size)
        return bytes(data)

    def compile(self, ptx: str, *names: str) -> list[object]:
        module = self._call("cuModuleLoadData", ptx.encode() + b"\0")
        return [self._call("cuModuleGetFunction", module, name.encode()) for name in names]

    def launch(
        self,
        kernel: object,
        grid: tuple[int, int],
        threads: int,
        *arguments: ctypes.c_uint32 | ctypes.c_uint64,
    ) -> None:
        packed = tuple(arg.value for arg in arguments), tuple(type(arg) for arg in arguments)
        self._call("cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, 0, self._stream, packed, 0)

    def mark(self) -> object:
        """A point in the stream, after all that was launched so far."""
        event = self._call("cuEventCreate", 2)  # without timing
        self._call("cuEventRecord", event, self._stream)
        return event

    def has_reached(self, mark: object) -> bool:
        """Never waits. Once it has answered True, the mark is spent."""
        (status,) = _api().cuEventQuery(mark)
        if status.name == "CUDA_ERROR_NOT_READY":
            return False
        _check(status, "cuEventQuery", self.device)
        self._call("cuEventDestroy", mark)
        return True

    def _call(self, function: str, *arguments: object) -> Any:
        _call("cuCtxSetCurrent", self._context, on=self.device)
        return _call(function, *arguments, on=self.device)


@functools.cache
def _api() -> Any:
    require_extra()
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        if "cuGetProcAddress" in str(error):
            raise NoGpu(
                "the NVIDIA driver is for CUDA 11 or older, which this cuda-bindings cannot use: "
                "install cuda-bindings==12.8.0, or driver 525 or later"
            ) from None
        raise NoGpu(f"no NVIDIA driver: libcuda.so.1 cannot be loaded ({error})") from None
    if status.name == "CUDA_ERROR_NO_DEVICE":
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = "" if mask is None else f" with CUDA_VISIBLE_DEVICES={mask!r}"
        raise NoDevice(f"the NVIDIA driver shows no GPU{cause}")
    if status.name == "CUDA_ERROR_STUB_LIBRARY":
        raise NoGpu("no NVIDIA driver: libcuda.so.1 is the toolkit's stub")
    _check(status, "cuInit", None)
    return driver


def _call(function: str, *arguments: object, on: Device | None = None) -> Any:
    status, *results = getattr(_api(), function)(*arguments)
    _check(status, function, on)
    return results[0] if len(results) == 1 else results


def _check(status: Any, function: str, device: Device | None) -> None:
    if status.name == "CUDA_SUCCESS":
        return
    who = f"{device} ({device.uuid})" if device else "the NVIDIA driver"
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemory(f"{who} is out of memory in {function}")
    raise DeviceFailed(f"{who} failed in {function}: {status.name}")
