"""Asks NVIDIA's driver what this process has: `probe.py SECONDS QUESTION[=NUMBER]...`.

It runs on a node's own Python, from 3.6 on, with the standard library alone. Each question is put
by a process of its own, since a sick card hangs its caller. Each line of output is a JSON object
of answers by question. A later answer replaces an earlier one, which says how far a hung one came.
"""

import ctypes
import json
import os
import signal
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

TYPE_CHECKING = False  # importing typing would take as long as all the rest
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

NO_DAEMON = "/nonexistent"
OCCUPIED = 192 << 20

_CHUNK = 64 << 20
_NO_DEVICE = 100
_MULTIPROCESSORS, _MPS_ENABLED = 16, 133
_BLOCKS, _THREADS = 64, 256
# values[i] = values[i] * values[i] + i. The driver compiles it for whatever card it has.
_KERNEL = b"""
.version 6.0
.target sm_30
.address_size 64
.visible .entry square(.param .u64 values) {
    .reg .u32 %block, %size, %i, %value;
    .reg .u64 %at;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %i, %tid.x;
    mad.lo.u32 %i, %block, %size, %i;
    ld.param.u64 %at, [values];
    mad.wide.u32 %at, %i, 4, %at;
    ld.global.u32 %value, [%at];
    mad.lo.u32 %value, %value, %value, %i;
    st.global.u32 [%at], %value;
    ret;
}"""


class Failed(Exception):
    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


class Library:
    def __init__(self, file: str) -> None:
        try:
            self._library = ctypes.CDLL(file)
        except OSError as error:
            raise Failed(f"the driver cannot be loaded: {error}") from None

    def __call__(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise Failed(f"the driver lacks {function}")
        status = getattr(self._library, function)(*arguments)
        if status:
            name = ctypes.c_char_p()
            if hasattr(self._library, "cuGetErrorName"):
                self._library.cuGetErrorName(status, byref(name))
            words = name.value.decode() if name.value else f"error {status}"
            raise Failed(f"{function} gives {words}", status)

    def get(self, kind: "Any", function: str, *arguments: object) -> "Any":
        """What a function of CUDA writes to its first argument."""
        result = kind()
        self(function, byref(result), *arguments)
        return result


def text_from(call: "Callable[[Any], None]") -> str:
    text = ctypes.create_string_buffer(256)
    call(text)
    return text.value.decode(errors="replace")


def optional(ask: "Callable[..., Any]", *arguments: object) -> "Any":
    try:
        return ask(*arguments)
    except (Failed, OSError):
        return None


def read(path: str) -> str:
    with open(path, errors="replace") as file:  # noqa: PTH123 (pathlib is slow to import)
        return file.read().strip()


def start_cuda() -> "tuple[Library, list[int]]":
    cuda = Library("libcuda.so.1")
    try:
        cuda("cuInit", 0)
    except Failed as failure:
        if failure.status != _NO_DEVICE:
            raise
        return cuda, []
    count = cuda.get(c_int, "cuDeviceGetCount").value
    return cuda, [cuda.get(c_int, "cuDeviceGet", ordinal).value for ordinal in range(count)]


def describe(cuda: Library, device: int) -> "dict[str, Any]":
    name = text_from(lambda text: cuda("cuDeviceGetName", text, len(text), device))
    bus = text_from(lambda text: cuda("cuDeviceGetPCIBusId", text, len(text), device)).lower()
    raw = ctypes.c_ubyte * 16  # only the second version, from CUDA 11.4, tells MIG slices apart
    identity = optional(cuda.get, raw, "cuDeviceGetUuid_v2", device)
    digits = bytes(identity or cuda.get(raw, "cuDeviceGetUuid", device)).hex()
    parts = [digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]]
    is_client = optional(cuda.get, c_int, "cuDeviceGetAttribute", _MPS_ENABLED, device)
    return {
        "uuid": "-".join(["MIG" if " MIG " in name else "GPU", *parts]),
        "name": name,
        "megabytes": cuda.get(c_size_t, "cuDeviceTotalMem_v2", device).value >> 20,
        "multiprocessors": cuda.get(c_int, "cuDeviceGetAttribute", _MULTIPROCESSORS, device).value,
        "is_mps_client": None if is_client is None else bool(is_client.value),  # from CUDA 12.3
        "near_cpus": optional(read, f"/sys/bus/pci/devices/{bus}/local_cpulist"),
    }


def enter(cuda: Library, device: int) -> None:
    cuda("cuCtxSetCurrent", cuda.get(c_void_p, "cuDevicePrimaryCtxRetain", device))


def compute(cuda: Library, device: int) -> None:
    enter(cuda, device)
    module = cuda.get(c_void_p, "cuModuleLoadData", _KERNEL)
    kernel = cuda.get(c_void_p, "cuModuleGetFunction", module, b"square")
    size = c_size_t(4 * _BLOCKS * _THREADS)
    values = (c_uint * (_BLOCKS * _THREADS)).from_buffer_copy(os.urandom(size.value))
    due = [(value * value + i) % 2**32 for i, value in enumerate(values)]
    address = cuda.get(c_uint64, "cuMemAlloc_v2", size)
    cuda("cuMemcpyHtoD_v2", address, values, size)
    arguments = (c_void_p * 1)(ctypes.addressof(address))
    cuda("cuLaunchKernel", kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
    cuda("cuCtxSynchronize")
    cuda("cuMemcpyDtoH_v2", values, address, size)
    wrong = sum(value != due[i] for i, value in enumerate(values))
    if wrong:
        raise Failed(f"{wrong} of {len(due)} results are wrong")


def cards(granted: int) -> "Iterator[object]":
    """The cards that it is shown. Each computes, unless there are more than are its own."""
    cuda, devices = start_cuda()
    found = [describe(cuda, device) for device in devices]
    for index, card in enumerate(found if len(found) <= granted else []):
        card["fault"] = "it does not answer"
        yield found
        try:
            compute(cuda, devices[index])
            card["fault"] = None
        except Failed as failure:
            card["fault"] = str(failure)
    yield found


def reach() -> "Iterator[object]":
    """The cards that it finds by ignoring its variables and any MPS daemon. None is used."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = NO_DAEMON
    cuda, devices = start_cuda()
    yield [describe(cuda, device) for device in devices]


def allocate(wanted: int) -> "Iterator[object]":
    """How many of these bytes the first card grants."""
    cuda, devices = start_cuda()
    enter(cuda, devices[0])
    granted = 0
    while granted < wanted and optional(cuda.get, c_uint64, "cuMemAlloc_v2", c_size_t(_CHUNK)):
        granted += _CHUNK
    yield granted


def occupy(seconds: int) -> "Iterator[object]":
    """Holds some memory on each card, under the process id that it answers with."""
    cuda, devices = start_cuda()
    for device in devices:
        enter(cuda, device)
        cuda.get(c_uint64, "cuMemAlloc_v2", c_size_t(OCCUPIED))
    yield os.getpid()
    time.sleep(seconds)


def host() -> "Iterator[object]":
    """The driver's version, the task's CPUs, and where it looks for an MPS daemon."""
    nvml = optional(start_nvml)
    version = nvml and optional(text_from, lambda t: nvml("nvmlSystemGetDriverVersion", t, len(t)))
    yield {
        "driver": version or optional(read, "/sys/module/nvidia/version") or "",
        "cpus": sorted(os.sched_getaffinity(0)),
        "pipes": os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps",
    }


def usage() -> "Iterator[object]":
    """Each whole card that NVML shows: its device file's number, its memory and its processes."""
    nvml, count = start_nvml(), c_uint()
    nvml("nvmlDeviceGetCount_v2", byref(count))
    yield list(filter(None, (optional(use_of, nvml, index) for index in range(count.value))))


def start_nvml() -> Library:
    nvml = Library("libnvidia-ml.so.1")
    nvml("nvmlInit_v2")
    return nvml


def use_of(nvml: Library, index: int) -> "dict[str, Any]":
    card, minor, mig, memory = c_void_p(), c_uint(), c_uint(), (c_uint64 * 3)()
    nvml("nvmlDeviceGetHandleByIndex_v2", index, byref(card))
    nvml("nvmlDeviceGetMinorNumber", card, byref(minor))
    optional(nvml, "nvmlDeviceGetMigMode", card, byref(mig), byref(c_uint()))
    optional(nvml, "nvmlDeviceGetMemoryInfo", card, memory)
    processes = {}
    for kind in ("Compute", "Graphics", "MPSCompute"):
        count, rows = c_uint(1024), (c_uint64 * 3 * 1024)()  # a pid, its bytes, and its MIG slice
        optional(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v2", card, byref(count), rows)
        for pid, used in ((row[0] % 2**32, row[1]) for row in rows if row[0] % 2**32):
            name = (optional(read, f"/proc/{pid}/cmdline") or "").split("\0")[0].split("/")[-1]
            processes[pid] = {"pid": pid, "memory": used if used < 2**63 else None, "name": name}
    return {
        "uuid": text_from(lambda text: nvml("nvmlDeviceGetUUID", card, text, len(text))),
        "minor": minor.value,
        "is_partitioned": bool(mig.value),
        "free": memory[1] if memory[0] else None,
        "used": memory[2] if memory[0] else None,
        "processes": list(processes.values()),
    }


QUESTIONS: "dict[str, Any]" = {
    ask.__name__: ask for ask in (cards, reach, allocate, occupy, host, usage)
}


def say(key: str, answer: object) -> None:
    os.write(1, json.dumps({key: answer}).encode() + b"\n")
    os.close(os.dup(1))  # NFS shows other hosts what was written only after a close


def put(question: str) -> int:
    pid = os.fork()
    if pid:
        return pid
    name, *numbers = question.split("=")
    try:
        for answer in QUESTIONS[name](*map(int, numbers)):
            say(name, answer)
    except Failed as failure:
        say("failed", str(failure))
    sys.exit()


def main(seconds: str, *questions: str) -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # it would write to the user's home
    children = {put(question) for question in questions}

    def give_up(*_: object) -> None:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        say("hung", True)
        os._exit(1)  # a process that hangs in the driver may not even die

    signal.signal(signal.SIGALRM, give_up)
    signal.signal(signal.SIGTERM, give_up)
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    for pid in children:  # unreaped, each keeps its id, so no stranger is killed in its place
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for status in (os.waitpid(pid, 0)[1] for pid in children):
        if os.WIFSIGNALED(status):
            say("failed", f"the driver crashed with signal {os.WTERMSIG(status)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
