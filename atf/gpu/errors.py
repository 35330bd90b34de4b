"""What can go wrong with a real device."""

from atf.errors import CouldNotCheck, Wrong


class NoGpu(CouldNotCheck):
    """There is no driver, no device, or the `gpu` extra is not installed."""

    @classmethod
    def for_lack_of(cls, package: str) -> "NoGpu":
        return cls(f"{package} is not installed: install slurm-atf with its extra, slurm-atf[gpu]")


class NoDevice(NoGpu):
    """The driver works, and shows this process no GPU."""


class OutOfMemory(CouldNotCheck):
    """The device cannot spare that much."""


class DeviceFailed(Wrong):
    """A device returned an error or a wrong result, or stopped answering."""
