"""What can go wrong with a real device."""

from importlib.util import find_spec

from atf.errors import CouldNotCheck, Wrong


class NoGpu(CouldNotCheck):
    """There is no driver, no device, or the `gpu` extra is not installed."""


class NoDevice(NoGpu):
    """The driver works, and shows this process no GPU."""


class OutOfMemory(CouldNotCheck):
    """The device cannot spare that much."""


class DeviceFailed(Wrong):
    """A device returned an error or a wrong result, or stopped answering."""


def require_extra() -> None:
    if not all(map(find_spec, ("pynvml", "cuda", "cuda.bindings"))):
        raise NoGpu("NVIDIA's Python packages are missing: install the extra, slurm-atf[gpu]")
