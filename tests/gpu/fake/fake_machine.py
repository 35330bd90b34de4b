"""A machine with fake GPUs, shared by all processes through the folder that FAKE_GPU names.

This directory stands in for NVIDIA's libraries and programs, so all of atf runs as it is.
`settings.json` describes the cards and their faults; `PID-CARD.use` is a context on a card.
Settings under the name of a node hold for the jobs on that node.

A device is a card's number, or for its MIG slice S (setting `slices`) that number + 10 * (S + 1).
"""

import itertools
import json
import os
import re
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


def uuid(device):
    node, card = int(re.search(r"\d+$", NODE)[0]) - 1, device % 10
    kind = f"MIG-{card}{device // 10}" if device >= 10 else f"GPU-{card}{card}"
    return f"{kind}abcdef-0000-0000-0000-{node:012}"


def name(device):
    model = of_card("names", device, setting("model", "Fake H100"))
    return f"{model} MIG {of_card('slices', device)[device // 10 - 1]}" if device >= 10 else model


def of_card(name, device, default=None):
    return setting(name, {}).get(str(device % 10), default)


def slices(card):
    return [card + 10 * (index + 1) for index in range(len(of_card("slices", card, ())))]


def openable():
    """The devices that a cgroup leaves to this process. `confined` stands in for one."""
    devices = [each for card in range(setting("cards")) for each in slices(card) or [card]]
    if setting("confined"):
        own = os.environ.get("SLURM_STEP_GPUS", os.environ.get("SLURM_JOB_GPUS", "")).split(",")
        return [device for index, device in enumerate(devices) if str(index) in own]
    files = {d: f"/dev/nvidia{d}" for d in devices if setting("has_device_files")}
    barred = [
        d for d, file in files.items() if Path(file).exists() and not os.access(file, os.R_OK)
    ]
    return [device for device in devices if device not in barred]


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
        draft.write_text(json.dumps({"pid": os.getpid(), "uid": os.getuid(), "node": NODE, **use}))
        draft.rename(path)


def uses(card, *, dead_too=False):
    for path in FOLDER.glob(f"*-{card}.use"):
        try:
            use = json.loads(path.read_text())
        except FileNotFoundError:
            continue
        if use["node"] == NODE and (dead_too or is_alive(use["pid"])):
            yield use


def used(card):
    return sum(use["memory"] for use in uses(card, dead_too=setting("leaks")))


def busy(card):
    return [use for use in uses(card) if use["busy_until"] > time.monotonic() - 0.05]


def pipes():
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))


def mps_daemon():
    """What the daemon that this process reaches has written down, if it reaches one."""
    try:
        daemon = json.loads((pipes() / "control").read_text())
    except (OSError, ValueError):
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

    served = masked(list(range(setting("cards"))), daemon and daemon["devices"])
    if daemon and setting("mps_misplaced"):
        served = [(card + 1) % setting("cards") for card in served]
    cards = [device for card in served for device in openable() if device % 10 == card]
    if setting("misnumbered"):
        cards.reverse()
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting("confined") and not setting("slices"):  # Slurm does not know, and has not renumbered
        mask = None
    cards = masked(cards, setting("mask", mask))
    return [device for device in cards if device >= 10][:1] or cards


def cap(daemon):
    limit = os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
    return int(limit.partition("=")[2][:-1]) << 20 if limit and daemon else TOTAL
