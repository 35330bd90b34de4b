"""A machine with fake GPUs, shared by all processes through the folder that FAKE_GPU names.

This directory stands in for NVIDIA's libraries and programs, so all of atf runs as it is.
`settings.json` describes the cards and their faults; `PID-CARD.use` is a context on a card.
"""

import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FAKE_GPU"])
MULTIPROCESSORS = 132
TOTAL = 16 << 30
CONTEXT = 300 << 20
FLOPS = 30e12


def setting(name, default=None):
    return json.loads((FOLDER / "settings.json").read_text()).get(name, default)


def uuid(card):
    return f"GPU-{card}{card}abcdef-0000-0000-0000-000000000000"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def publish(card, use):
    path = FOLDER / f"{os.getpid()}-{card}.use"
    if use is None:
        path.unlink()
    else:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"pid": os.getpid(), **use}))
        draft.rename(path)


def uses(card, *, dead_too=False):
    for path in FOLDER.glob(f"*-{card}.use"):
        try:
            use = json.loads(path.read_text())
        except FileNotFoundError:
            continue
        if dead_too or is_alive(use["pid"]):
            yield use


def used(card):
    return sum(use["memory"] for use in uses(card, dead_too=setting("leaks")))


def busy(card):
    return [use for use in uses(card) if use["busy_until"] > time.monotonic() - 0.05]


def mps_daemon():
    """What the daemon that this process reaches has written down, if it reaches one."""
    try:
        daemon = json.loads(Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control").read_text())
    except (KeyError, OSError, ValueError):
        return None
    return daemon if is_alive(daemon["pid"]) else None
