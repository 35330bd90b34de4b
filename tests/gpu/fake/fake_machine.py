"""A machine with fake GPUs, shared by all processes through the folder that FAKE_GPU names.

This directory stands in for NVIDIA's libraries and programs, so all of atf runs as it is.
`settings.json` describes the cards and their faults; `PID-CARD.use` is a context on a card.
Settings under the name of a node hold for the jobs on that node.
"""

import itertools
import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["FAKE_GPU"])
MULTIPROCESSORS = 132
TOTAL = 16 << 30
CONTEXT = 300 << 20
FLOPS = 30e12
NODE = os.environ.get("SLURMD_NODENAME", "n1")


def setting(name, default=None):
    settings = json.loads((FOLDER / "settings.json").read_text())
    return {**settings, **settings.get(NODE, {})}.get(name, default)


def uuid(card):
    return f"GPU-{card}{card}abcdef-0000-0000-0000-{int(NODE[1:]) - 1:012}"


def name(card):
    return setting("names", {}).get(str(card), "Fake H100")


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


def daemon_of_client():
    return None if setting("mps_unreachable") else mps_daemon()


def multiprocessors(daemon):
    percentage = int(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
    percentage = min(percentage, setting("mps_ceiling", 100)) if daemon else 100
    return MULTIPROCESSORS * percentage // 200 * 2


def visible(daemon):
    def masked(cards, mask):
        if mask is None:
            return cards
        names = {name: card for i, card in enumerate(cards) for name in (str(i), uuid(card))}
        return [names[name] for name in itertools.takewhile(names.__contains__, mask.split(","))]

    cards = masked(list(range(setting("cards"))), daemon and daemon["devices"])
    if setting("misnumbered"):
        cards.reverse()
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting("confined"):  # a cgroup shows the step's cards, whatever the variable says
        mask = os.environ.get("SLURM_STEP_GPUS", os.environ.get("SLURM_JOB_GPUS", ""))
    return masked(cards, setting("mask", mask))


def cap(daemon):
    limit = os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
    return int(limit.partition("=")[2][:-1]) << 20 if limit and daemon else TOTAL
