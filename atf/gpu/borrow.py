"""Taking cards of this machine with regard for others."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from atf.gpu import nvml
from atf.gpu.ledger import Ledger


@contextmanager
def borrow(uuids: Collection[str], ledger: Ledger) -> Iterator[dict[str, str]]:
    """Claims those of these cards that nobody has. Yields who has each of the others.

    A job that Slurm gave GPUs leaves the ledger alone: they are its own by Slurm's word, and a
    cgroup may have renumbered them.
    """
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
        yield {}
        return
    cards = {card.index: card.uuid for card in nvml.cards() if card.uuid in uuids}
    with ledger.borrow(cards) as taken:
        yield {
            cards[number]: f"GPU {number} is claimed by {claim.holder}"
            for number, claim in taken.items()
        }
