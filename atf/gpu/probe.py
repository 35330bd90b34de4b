"""The program that a job runs to tell what it really has: `probe VERB [ARGUMENT...]`.

It prints one line of JSON, with an `answer` or an `error`. `inside.Inside` is the other end.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from atf.errors import AtfError, BadInput, CouldNotCheck, NotApplicable
from atf.gpu import driver, mps, nvml, python_module
from atf.gpu.errors import DeviceFailed, NoDevice, NoGpu, OutOfMemory
from atf.gpu.load import Load
from atf.gpu.processes import processes_on
from atf.gpu.sizes import MIB, parse_size, show_size

CAP = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
NO_DAEMON = "/nonexistent"

_ERRORS = {kind.__name__: kind for kind in (DeviceFailed, NoDevice, NoGpu, NotApplicable)}
_CHUNK = 64 * MIB


def command(verb: str, *arguments: str) -> list[str]:
    return [*python_module("atf.gpu.probe"), verb, *arguments]


def answer(stdout: str, stderr: str, where: str) -> Any:
    """What a probe printed. Raises what it raised."""
    try:
        report = json.loads(stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = (stderr.strip().splitlines() or ["it said nothing"])[-1]
        raise CouldNotCheck(f"the GPU probe failed {where}: {last_words}") from None
    if "error" in report:
        raise _ERRORS.get(report["error"], CouldNotCheck)(f"{where}, {report['message']}")
    return report["answer"]


def _whole(*uuids: str) -> dict[str, int]:
    """The multiprocessors of these GPUs, or of all visible ones, as counted outside MPS.

    A client of 100 percent would not do: the daemon's own ceiling cuts that down too.
    """
    os.environ[mps.PIPES] = NO_DAEMON
    if uuids:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    return {device.uuid: device.multiprocessors for device in driver.visible_devices()}


def _compute() -> list[str]:
    devices = driver.visible_devices()
    for device in devices:
        with driver.Context(device) as context:
            Load(context, 1024).multiply_once()
    return [device.uuid for device in devices]


def _client() -> dict[str, object]:
    device = driver.visible_devices()[0]
    with driver.Context(device):
        is_client, multiprocessors = device.is_mps_client, device.multiprocessors
        if is_client is None:
            is_client = any(os.getpid() in card.mps_clients() for card in nvml.cards())
    return {
        "is_mps_client": is_client,
        "multiprocessors": multiprocessors,
        "uuid": device.uuid,
        "pipes": str(mps.pipes_in_use()),
    }


def _cards(*files: str) -> dict[str, object]:
    cards = nvml.cards()
    if any(card.is_partitioned for card in cards):
        raise NotApplicable("MIG is on, and the hardware tests know whole cards only")
    by_number = {_device_number(card.file): card.uuid for card in cards}
    return {
        "files": {file: by_number.get(_device_number(file)) for file in files},
        "cards": [
            {
                "uuid": card.uuid,
                "memory_used": card.memory()[0],
                "processes": [asdict(process) for process in processes_on(card)],
            }
            for card in cards
        ],
    }


def _device_number(file: str) -> int | str:
    return Path(file).stat().st_rdev if Path(file).exists() else file


def _cap() -> dict[str, int]:
    """Allocates until it is refused, or has passed the cap."""
    device = driver.visible_devices()[0]
    cap = _cap_of(device)
    (card,) = (card for card in nvml.cards() if card.uuid == device.uuid)
    with driver.Context(device) as context:
        used, total = card.memory()
        if used is None or total is None or total - used < cap + 16 * _CHUNK:
            raise CouldNotCheck(f"the GPU has too little free to exceed a cap of {show_size(cap)}")
        granted = 0
        try:
            while granted <= cap:
                context.allocate(_CHUNK)
                granted += _CHUNK
        except OutOfMemory:
            pass
    return {"cap": cap, "granted": granted}


def _cap_of(device: driver.Device) -> int:
    """From the job's variable, as in `0=1G,1=512M`, or else from the daemon's default."""
    index = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    caps = dict(entry.strip().partition("=")[::2] for entry in os.environ.get(CAP, "").split(","))
    by_uuid = [name for name in caps if name.startswith("GPU-") and device.uuid.startswith(name)]
    text = next((caps[name] for name in (*by_uuid, "0", index) if name in caps), None)
    text = text or mps.ask(mps.pipes_in_use(), f"get_default_device_pinned_mem_limit {index}")
    try:
        cap = parse_size(text or "0", MIB)
    except BadInput as error:
        raise CouldNotCheck(f"the memory cap cannot be read: {error}") from None
    if not cap:
        raise NotApplicable(f"MPS jobs have no memory cap: neither {CAP} nor the daemon sets one")
    return cap


def _hold(*arguments: str) -> None:
    from atf.cli import main

    def flush() -> None:
        while True:
            time.sleep(0.1)
            os.close(os.dup(1))  # NFS shows other hosts what was written only after a close

    threading.Thread(target=flush, daemon=True).start()
    main(["gpu", "hold", *arguments], prog_name="atf")


_VERBS: dict[str, Callable[..., object]] = {
    "cap": _cap,
    "cards": _cards,
    "client": _client,
    "compute": _compute,
    "hold": _hold,
    "whole": _whole,
}

if __name__ == "__main__":
    try:
        print(json.dumps({"answer": _VERBS[sys.argv[1]](*sys.argv[2:])}))
    except AtfError as failure:
        print(json.dumps({"error": type(failure).__name__, "message": str(failure)}))
