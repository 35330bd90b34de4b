"""The part of nvidia-ml-py that atf uses. A handle is a card's index."""

from types import SimpleNamespace

import fake_machine as machine

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_FUNCTION_NOT_FOUND = 13
NVML_ERROR_GPU_IS_LOST = 15
NVML_COMPUTEMODE_DEFAULT = 0
nvmlMemory_v2 = 0x02000028


class NVMLError(Exception):
    def __init__(self, value, text):
        super().__init__(text)
        self.value = value


def nvmlInit():
    if machine.setting("no_driver"):
        raise NVMLError(NVML_ERROR_LIBRARY_NOT_FOUND, "NVML Shared Library Not Found")
    from atf.gpu import nvml

    nvml.DEVICE_FOLDER = str(machine.FOLDER)  # only root could put our devices in /dev


def nvmlDeviceGetCount():
    return machine.setting("cards")


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(card):
    return machine.uuid(card)


def nvmlDeviceGetName(card):
    return "Fake GPU"


def nvmlDeviceGetMinorNumber(card):
    return machine.setting("minors", range(3))[card]


def nvmlDeviceGetMigMode(card):
    raise NVMLError(NVML_ERROR_NOT_SUPPORTED, "Not Supported")


def nvmlDeviceGetUtilizationRates(card):
    if machine.setting("lost") == card:
        raise NVMLError(NVML_ERROR_GPU_IS_LOST, "GPU is lost")
    if machine.setting("no_utilisation"):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED, "Not Supported")
    return SimpleNamespace(gpu=100 if machine.busy(card) else machine.setting("utilisation", 0))


def nvmlDeviceGetComputeMode(card):
    return machine.setting("compute_mode", 0)


def _lacks_in_cuda_11():
    if machine.setting("cuda_11"):
        raise NVMLError(NVML_ERROR_FUNCTION_NOT_FOUND, "Function Not Found")


def nvmlDeviceGetMemoryInfo(card, version=None):
    if version:
        _lacks_in_cuda_11()
    return SimpleNamespace(used=machine.used(card), total=machine.TOTAL)


def nvmlDeviceGetComputeRunningProcesses(card):
    _lacks_in_cuda_11()
    return _processes(machine.uses(card))


def nvmlDeviceGetComputeRunningProcesses_v2(card):
    return _processes(machine.uses(card))


def nvmlDeviceGetGraphicsRunningProcesses(card):
    return []


def nvmlDeviceGetMPSComputeRunningProcesses(card):
    return _processes(use for use in machine.uses(card) if use["mps"])


def _processes(uses):
    offset = 2**22 if machine.setting("in_container") else 0
    return [SimpleNamespace(pid=use["pid"] + offset, usedGpuMemory=use["memory"]) for use in uses]
