"""The shape of a sandbox on this machine's own GPUs."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from atf.cluster.shape import NodeShape, Shape
from atf.errors import CouldNotCheck, NotApplicable
from atf.gpu import mps, nvml
from atf.gpu.asking import PROBE, parse_answers, time_limit
from atf.gpu.borrow import borrow
from atf.gpu.errors import DeviceFailed, NoDevice
from atf.gpu.ledger import Ledger
from atf.gpu.nvml import Card
from atf.gpu.sizes import MIB
from atf.probe.probe import NO_DAEMON
from atf.slurm.environment import PERCENTAGE, PIPES

_SHARES = {"mps": 100, "shard": 4}
_SMALLEST_CAP = 1024


@contextmanager
def real_shape(sharing: str | None) -> Iterator[Shape]:
    """One node with the visible GPUs that nobody has claimed, shared by `mps`, `shard` or not.

    They are claimed, and for `mps` served by a private daemon, until the block ends.
    """
    machine = nvml.cards()
    cards = [card for card in machine if card.uuid in _visible() and not card.is_partitioned]
    if not cards:
        raise NotApplicable("the visible GPUs use MIG, and a sandbox takes whole cards only")
    with ExitStack() as undo:
        taken = undo.enter_context(borrow([card.uuid for card in cards], Ledger()))
        cards = [card for card in cards if card.uuid not in taken]
        if not cards:
            raise CouldNotCheck("; ".join(taken.values()))
        cards.sort(key=lambda card: (len(card.file), card.file))  # as Slurm numbers them
        prolog = [f'if [ -z "${PERCENTAGE}" ]; then :']
        if cards != machine[: len(cards)]:
            prolog += _name_by_uuid(cards)
        if sharing == "mps":
            pipes = undo.enter_context(mps.private_daemon([card.uuid for card in cards]))
            prolog += ["else", *_join_daemon(pipes, cards)]
        yield Shape(
            [_node(cards, sharing)],
            scripts={"TaskProlog": "\n".join([*prolog, "fi"])},
            # Other jobs must not find a daemon, least of all the machine's own.
            environment={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", PIPES: NO_DAEMON},
        )


@functools.cache
def _visible() -> Collection[str]:
    """Asked of another process, so that this one becomes nobody's MPS client."""
    argv = ["python3", "-IS", str(PROBE), str(time_limit()), "cards=0"]
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    environment = {**os.environ, "PATH": path, PIPES: NO_DAEMON}
    found = parse_answers(
        subprocess.run(argv, env=environment, capture_output=True, text=True).stdout
    )
    if "cards" not in found:
        raise DeviceFailed(
            f"on this machine, {found.get('cards failed', 'the driver does not answer')}"
        )
    if not found["cards"]:
        raise NoDevice("the NVIDIA driver shows no GPU; see CUDA_VISIBLE_DEVICES")
    return {card["uuid"] for card in found["cards"]}


def _node(cards: Sequence[Card], sharing: str | None) -> NodeShape:
    gres = f"gpu:{len(cards)}"
    lines = [f"Name=gpu File={card.file} Flags=nvidia_gpu_env" for card in cards]
    if sharing:
        count = _SHARES[sharing] * len(cards)
        gres += f",{sharing}:{count}"
        lines.append(f"Name={sharing} Count={count}")
    return NodeShape(count=1, gres=gres, cpus=max(6, len(cards)), gres_conf=lines)


def _name_by_uuid(cards: Sequence[Card]) -> list[str]:
    """Slurm counts only the sandbox's GPUs, but without a cgroup CUDA counts the machine's."""
    cases = " ".join(f"{index}) uuid={card.uuid};;" for index, card in enumerate(cards))
    return [
        "uuids= IFS=,",
        "for index in $CUDA_VISIBLE_DEVICES; do",
        f"    case $index in {cases} *) uuid=$index;; esac",
        "    uuids=${uuids:+$uuids,}$uuid",
        "done",
        'echo "export CUDA_VISIBLE_DEVICES=$uuids"',
    ]


def _join_daemon(pipes: Path, cards: Sequence[Card]) -> list[str]:
    """What a careful site does for an MPS job: name the daemon, and cap memory by the share."""
    memory = min(card.memory()[1] or 0 for card in cards) // MIB
    return [
        f"echo export {PIPES}={pipes}",
        f"cap=$(({memory} * {PERCENTAGE} / 100))",
        f"echo export {mps.CAP}=0=$((cap > {_SMALLEST_CAP} ? cap : {_SMALLEST_CAP}))M",
    ]
