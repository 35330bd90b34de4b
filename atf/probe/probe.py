"""Asks NVIDIA's driver what this process has: `probe.py SECONDS [--no-mps] QUESTION[=WORD]...`.

It runs on a node's own Python, from 3.6 on, with the standard library alone. Each question is put
by a process of its own, since a sick card hangs its caller. Each line of output is a JSON object
of answers by question. A later answer replaces an earlier one, which says how far a hung one came.
`QUESTION failed` says why there is none, and `killed` that a signal from outside ended the probe.
"""

import ctypes
import json
import os
import pwd
import resource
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
_COMPUTE_MODES = {0: "DEFAULT", 2: "PROHIBITED", 3: "EXCLUSIVE_PROCESS"}
_UNCORRECTED, _SINCE_RESET = 1, 0
_MEMORY_V2 = 2 << 24 | 40  # the version and the size of its structure
_MOST_SLICES = 8
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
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

    def numbers(self, count: int, function: str, *arguments: object) -> "list[Any]":
        """What a function of NVML writes to its last arguments. None where the card cannot say."""
        results = [c_uint64() for _ in range(count)]
        try:
            self(function, *arguments, *map(byref, results))
        except Failed:
            return [None] * count
        return [result.value for result in results]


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


def cards(count: str, *granted: str) -> "Iterator[object]":
    """The cards that it is shown. Each computes, unless it may be somebody else's."""
    cuda, devices = start_cuda()
    found = [describe(cuda, device) for device in devices]
    for index, card in enumerate(found if len(found) <= int(count) else []):
        if granted and card["uuid"] not in granted:
            continue
        card["fault"] = "it does not answer"
        yield found
        try:
            compute(cuda, devices[index])
            card["fault"] = None
        except Failed as failure:
            card["fault"] = str(failure)
    yield found
    if any(card["is_mps_client"] is not False for card in found):
        say("is_multiuser", is_multiuser())


def reach(*only: str) -> "Iterator[object]":
    """The cards that it finds by ignoring its variables and any MPS daemon. None is used."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if only:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(only)
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = NO_DAEMON
    cuda, devices = start_cuda()
    yield [describe(cuda, device) for device in devices]


def allocate(wanted: str) -> "Iterator[object]":
    """How many of these bytes the first card grants."""
    cuda, devices = start_cuda()
    enter(cuda, devices[0])
    granted = 0
    while granted < int(wanted) and optional(cuda.get, c_uint64, "cuMemAlloc_v2", c_size_t(_CHUNK)):
        granted += _CHUNK
    yield granted


def occupy(seconds: str) -> "Iterator[object]":
    """Holds some memory on each card, under the process id that it answers with."""
    cuda, devices = start_cuda()
    for device in devices:
        enter(cuda, device)
        cuda.get(c_uint64, "cuMemAlloc_v2", c_size_t(OCCUPIED))
    yield os.getpid()
    time.sleep(int(seconds))


def pipes() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"


def fields(path: str) -> "dict[str, str]":
    """A file of `name: value` lines, as /proc has them. Empty if it cannot be read."""
    pairs = (line.partition(":") for line in (optional(read, path) or "").splitlines())
    return {name: value.strip() for name, _, value in pairs}


def is_multiuser() -> "bool | None":
    """From the command line of the daemon or of its server. Under hidepid only ours shows."""
    daemon = optional(read, f"{pipes()}/nvidia-cuda-mps-control.pid")
    answers = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        if optional(read, f"/proc/{pid}/comm") == "nvidia-cuda-mps":
            words = (optional(read, f"/proc/{pid}/cmdline") or "").split("\0")
            is_ours = daemon in (None, pid, fields(f"/proc/{pid}/status").get("PPid"))
            if is_ours and words[0]:
                answers.add(any(word == "-M" or "-multiuser-server" in word for word in words))
    return answers.pop() if len(answers) == 1 else None


def host() -> "Iterator[object]":
    """What the node shows without a library."""
    folder = "/proc/driver/nvidia/gpus"
    found = [fields(f"{folder}/{bus}/information") for bus in optional(os.listdir, folder) or ()]
    yield {
        "driver": optional(read, "/sys/module/nvidia/version") or "",
        "cpus": sorted(os.sched_getaffinity(0)),
        "pipes": pipes(),
        "has_daemon": os.access(f"{pipes()}/control", os.F_OK),
        # The UUID of a card that nothing has opened yet is all question marks.
        "uuids": {
            card["Device Minor"]: card["GPU UUID"]
            for card in found
            if "Device Minor" in card and "?" not in card.get("GPU UUID", "?")
        },
    }


def states() -> "Iterator[object]":
    """What each card and MIG slice that it may open says of itself. This makes no context."""
    nvml = optional(Library, "libnvidia-ml.so.1")
    if not nvml:
        yield None
        return
    nvml("nvmlInit_v2")
    say("driver", optional(text_from, lambda t: nvml("nvmlSystemGetDriverVersion", t, len(t))))
    (count,) = nvml.numbers(1, "nvmlDeviceGetCount_v2")
    yield [each for index in range(count or 0) for each in optional(states_of, nvml, index) or ()]


def states_of(nvml: Library, index: int) -> "list[dict[str, Any]]":
    card = c_void_p()
    nvml("nvmlDeviceGetHandleByIndex_v2", index, byref(card))

    def number(what: str, *arguments: object) -> "Any":
        return nvml.numbers(1, f"nvmlDeviceGet{what}", card, *arguments)[0]

    _, _, is_pending, has_failed = nvml.numbers(4, "nvmlDeviceGetRemappedRows", card)
    is_partitioned = bool(nvml.numbers(2, "nvmlDeviceGetMigMode", card)[0])
    of_the_card = {
        "minor": number("MinorNumber"),
        "compute_mode": _COMPUTE_MODES.get(number("ComputeMode")),
        "is_remapping_pending": is_pending and bool(is_pending),
        "has_remapping_failed": has_failed and bool(has_failed),
        "uncorrected_errors": number("TotalEccErrors", _UNCORRECTED, _SINCE_RESET),
        "lanes": number("CurrPcieLinkWidth"),
        "most_lanes": number("MaxPcieLinkWidth"),
    }
    slices = (number("MigDeviceHandleByIndex", n) for n in range(_MOST_SLICES * is_partitioned))
    uses = (optional(use_of, nvml, c_void_p(each)) for each in slices if each)
    return [
        {**of_the_card, **use_of(nvml, card), "is_partitioned": is_partitioned},
        *({**of_the_card, **use, "is_slice": True} for use in uses if use),
    ]


def use_of(nvml: Library, card: c_void_p) -> "dict[str, Any]":
    # Only the second version, from driver 510, leaves out what the driver keeps for itself.
    new, old = (c_uint64 * 5)(_MEMORY_V2), (c_uint64 * 3)()
    optional(nvml, "nvmlDeviceGetMemoryInfo_v2", card, new)
    optional(nvml, "nvmlDeviceGetMemoryInfo", card, old)
    free, used = new[3:] if new[1] else old[1:] if old[0] else (None, None)
    processes = {}
    for kind in ("Graphics", "Compute", "MPSCompute"):
        count, rows = c_uint(1024), (c_uint64 * 3 * 1024)()  # a pid, its bytes, and its MIG slice
        optional(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v2", card, byref(count), rows)
        for pid, memory in ((row[0] % 2**32, row[1]) for row in rows if row[0] % 2**32):
            processes[pid] = {
                "pid": pid,
                "memory": memory if memory < 2**63 else None,
                "is_graphics": kind == "Graphics",
                **(optional(whose, pid) or {}),
            }
    return {
        "uuid": text_from(lambda text: nvml("nvmlDeviceGetUUID", card, text, len(text))),
        "name": text_from(lambda text: nvml("nvmlDeviceGetName", card, text, len(text))),
        "free": free,
        "used": used,
        "processes": list(processes.values()),
    }


def whose(pid: int) -> "dict[str, str]":
    """A process's program, user and job. Never its arguments, which may hold a secret."""
    uid = os.stat(f"/proc/{pid}").st_uid  # noqa: PTH116
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = f"user {uid}"
    name = read(f"/proc/{pid}/cmdline").split("\0")[0].split(" ")[0].split("/")[-1]
    return {"name": name, "user": user, "job": job_of(pid)}


def job_of(pid: int) -> str:
    """By its cgroup, or by the slurmstepd above it."""
    job = read(f"/proc/{pid}/cgroup").partition("/job_")[2].split("/")[0].split("\n")[0]
    while pid > 1 and not job.isdigit():
        title = optional(read, f"/proc/{pid}/cmdline") or ""
        job = title.partition("[")[2].partition(".")[0] if title.startswith("slurmstepd") else ""
        pid = int(fields(f"/proc/{pid}/status").get("PPid", 0))
    return job if job.isdigit() else ""


QUESTIONS: "dict[str, Any]" = {
    "outside_mps": reach,
    **{ask.__name__: ask for ask in (cards, reach, allocate, occupy, host, states)},
}


def say(key: str, answer: object) -> None:
    os.write(1, json.dumps({key: answer}).encode() + b"\n")
    os.close(os.dup(1))  # NFS shows other hosts what was written only after a close


def put(question: str) -> int:
    pid = os.fork()
    if pid:
        return pid
    name, *words = question.split("=")
    try:
        for answer in QUESTIONS[name](*words):
            say(name, answer)
    except Failed as failure:
        say(f"{name} failed", str(failure))
    sys.exit()


def main(seconds: str, *questions: str) -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # it would write to the user's home
    if questions[0] == "--no-mps":
        os.environ["CUDA_MPS_PIPE_DIRECTORY"], questions = NO_DAEMON, questions[1:]
    children = {put(question): question.partition("=")[0] for question in questions}

    def give_up(number: int, _: object) -> None:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        say("hung" if number == signal.SIGALRM else "killed", number)
        os._exit(1)  # a process that hangs in the driver may not even die

    signal.signal(signal.SIGALRM, give_up)
    signal.signal(signal.SIGTERM, give_up)
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    for pid in children:  # unreaped, each keeps its id, so no stranger is killed in its place
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for pid, name in children.items():
        status = os.waitpid(pid, 0)[1]
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) in _CRASHES:
            say(f"{name} failed", f"the driver crashed with signal {os.WTERMSIG(status)}")
        elif os.WIFSIGNALED(status):
            say("killed", os.WTERMSIG(status))
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        say("has_address_limit", True)
    say("done", True)


if __name__ == "__main__":
    main(*sys.argv[1:])
