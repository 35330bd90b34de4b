"""NVML: what the cards of this machine are doing. It only ever reads."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from atf.gpu.errors import DeviceFailed, NoDevice, NoGpu, require_extra

DEVICE_FOLDER = "/dev"

_PROCESS_LISTS = (
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlDeviceGetGraphicsRunningProcesses",
    "nvmlDeviceGetMPSComputeRunningProcesses",
)


@dataclass(frozen=True)
class Card:
    """A physical GPU, numbered as nvidia-smi numbers it."""

    index: int
    uuid: str
    name: str
    handle: object = field(repr=False, compare=False)

    @property
    def file(self) -> str:
        return f"{DEVICE_FOLDER}/nvidia{self._ask('nvmlDeviceGetMinorNumber')}"

    @property
    def is_partitioned(self) -> bool:
        """Whether MIG is on."""
        mode = self._ask("nvmlDeviceGetMigMode")
        return bool(mode and mode[0])

    @property
    def is_exclusive(self) -> bool:
        """Whether its compute mode lets in one process at most."""
        return self._ask("nvmlDeviceGetComputeMode") not in (None, _api().NVML_COMPUTEMODE_DEFAULT)

    def utilisation(self) -> int | None:
        """The percentage of time in which any kernel ran; None where the card cannot say."""
        rates = self._ask("nvmlDeviceGetUtilizationRates")
        return None if rates is None else int(rates.gpu)

    def memory(self) -> tuple[int, int] | tuple[None, None]:
        """Used and total bytes. What the driver keeps for itself does not count as used."""
        memory = self._ask("nvmlDeviceGetMemoryInfo", _api().nvmlMemory_v2)
        memory = memory or self._ask("nvmlDeviceGetMemoryInfo")  # before driver 510
        return (None, None) if memory is None else (memory.used, memory.total)

    def processes(self) -> dict[int, int | None]:
        """The bytes that each process uses, by its id."""
        return {
            process.pid: process.usedGpuMemory
            for function in _PROCESS_LISTS
            for process in self._listed(function) or ()
        }

    def _listed(self, function: str) -> Any:
        listed = self._ask(function)
        return self._ask(f"{function}_v2") if listed is None else listed  # before driver 510

    def _ask(self, function: str, *arguments: object) -> Any:
        nvml = _api()
        try:
            return getattr(nvml, function)(self.handle, *arguments)
        except nvml.NVMLError as error:
            if error.value in (
                nvml.NVML_ERROR_NOT_SUPPORTED,
                nvml.NVML_ERROR_NO_PERMISSION,
                nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            ):
                return None
            raise DeviceFailed(f"GPU {self.index} ({self.uuid}) failed: {error}") from None


def cards() -> list[Card]:
    """The cards that this process may open, whatever CUDA_VISIBLE_DEVICES says."""
    nvml = _api()
    found = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_NO_PERMISSION:
                continue
            raise DeviceFailed(f"GPU {index} failed: {error}") from None
        found.append(Card(index, uuid, name, handle))
    if not found:
        raise NoDevice("the NVIDIA driver shows no GPU")
    return found


@functools.cache
def _api() -> Any:
    require_extra()
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        ):
            raise NoGpu(f"no NVIDIA driver: {error}") from None
        raise DeviceFailed(f"the NVIDIA driver failed to start: {error}") from None
    return pynvml
