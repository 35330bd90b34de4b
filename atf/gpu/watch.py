"""Sample what each card is doing, and for whom."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from atf.errors import CouldNotCheck
from atf.gpu import driver
from atf.gpu.filler import Filler
from atf.gpu.ledger import Ledger
from atf.gpu.ledger.claims import Claim, same_host, this_host
from atf.gpu.load import POLL_SECONDS
from atf.gpu.nvml import Card
from atf.gpu.processes import Process, processes_on
from atf.gpu.stop import Stop

YIELD_SECONDS = 0.1

_SSH_EVERY_SECONDS = 30.0


@dataclass(frozen=True)
class Sample:
    """`unaccounted` holds the ids of processes with no Slurm job and no claim by their user."""

    time: float
    gpu: int
    uuid: str
    name: str
    utilisation: int | None
    mean: float | None
    memory_used: int | None
    memory_total: int | None
    processes: list[Process]
    claims: list[Claim]
    unaccounted: list[int]
    filler: bool

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "claims": [claim.to_json() for claim in self.claims]}


class _Claims:
    """The live claims on this host's cards. After the first look, ssh holds up no sample."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._host = this_host()
        self._dead_elsewhere: set[Claim] = set()
        self._asked: float | None = None

    def current(self) -> list[Claim]:
        claims = [c for c in self._ledger.recorded() if same_host(c.gpu.host, self._host)]
        here = [claim for claim in claims if same_host(claim.controller, self._host)]
        elsewhere = [claim for claim in claims if claim not in here]
        if self._asked is None:
            self._asked = time.monotonic()
            self._ask(elsewhere)
        elif elsewhere and time.monotonic() - self._asked > _SSH_EVERY_SECONDS:
            self._asked = time.monotonic()
            threading.Thread(target=self._ask, args=[elsewhere], daemon=True).start()
        dead = self._ledger.prune(here) | self._dead_elsewhere
        return [claim for claim in claims if claim not in dead]

    def _ask(self, claims: Sequence[Claim]) -> None:
        self._dead_elsewhere = self._ledger.prune(claims)


class _Watched:
    def __init__(self, card: Card, window: int) -> None:
        self.card = card
        self.filler: Filler | None = None
        self._history: deque[int] = deque(maxlen=window)

    def sample(self, all_claims: Sequence[Claim]) -> Sample:
        card, utilisation = self.card, self.card.utilisation()
        if utilisation is not None:
            self._history.append(utilisation)
        mean = round(sum(self._history) / len(self._history), 1) if self._history else None
        processes = processes_on(card)
        claims = [claim for claim in all_claims if claim.gpu.number == card.index]
        claimants = {claim.user for claim in claims}
        work = self.filler.others(processes) if self.filler else processes
        unaccounted = [
            process.pid
            for process in work
            if not (process.is_service or process.job or process.user in claimants)
            and (process.user or not claims)  # a hidden process may well be the claimant's
        ]
        used, total = card.memory()
        return Sample(
            time=time.time(),
            gpu=card.index,
            uuid=card.uuid,
            name=card.name,
            utilisation=utilisation,
            mean=mean,
            memory_used=used,
            memory_total=total,
            processes=processes,
            claims=claims,
            unaccounted=unaccounted,
            filler=bool(self.filler and self.filler.load),
        )

    def keep_above(self, threshold: float, sample: Sample) -> None:
        if not self.filler:
            return
        if sample.claims or self.filler.others(sample.processes) or self.card.is_exclusive:
            self.filler.stop()
        elif not self.filler.load and sample.mean is not None and sample.mean < threshold:
            self.filler.start()


def watch(
    cards: Sequence[Card],
    ledger: Ledger,
    stop: Stop,
    *,
    interval: float,
    window: int,
    keep_above: float | None,
) -> Generator[list[Sample], None, None]:
    """Yields a sample of every card at each interval."""
    claims = _Claims(ledger)
    watched = [_Watched(card, window) for card in cards]
    with ExitStack() as undo:
        if keep_above is not None:
            for one in _give_fillers(watched):
                undo.callback(one.stop)
        stop.start()
        due = time.monotonic()
        while not stop:
            current = claims.current()
            samples = [one.sample(current) for one in watched]
            yield samples
            if keep_above is not None:
                for each, sample in zip(watched, samples, strict=True):
                    each.keep_above(keep_above, sample)
            due += interval * max(1, math.ceil((time.monotonic() - due) / interval))
            _fill_until(due, watched, stop)


def _give_fillers(watched: Sequence[_Watched]) -> list[Filler]:
    """Only cards that CUDA shows to this process are ours to load.

    On an exclusive card, the work that a filler should yield to would fail before it could be seen.
    """
    devices = {device.uuid: device for device in driver.visible_devices()}
    for one in watched:
        card = one.card
        if card.uuid in devices and card.utilisation() is not None and not card.is_exclusive:
            one.filler = Filler(devices[card.uuid])
    if fillers := [one.filler for one in watched if one.filler]:
        return fillers
    raise CouldNotCheck(
        "--keep-above: no GPU is visible to CUDA, reports its utilisation, and is in the default "
        "compute mode (in EXCLUSIVE_PROCESS, a filler would lock other work out)"
    )


def _fill_until(moment: float, watched: Sequence[_Watched], stop: Stop) -> None:
    next_look = 0.0
    while not stop and (now := time.monotonic()) < moment:
        look = now >= next_look
        if look:
            next_look = now + YIELD_SECONDS
        pause = math.inf
        for one in watched:
            if one.filler and one.filler.load:
                pause = POLL_SECONDS
                one.filler.load.saturate()
                if look and (one.filler.others(processes_on(one.card)) or one.card.is_exclusive):
                    one.filler.stop()
        stop.sleep_until(min(now + pause, moment))
