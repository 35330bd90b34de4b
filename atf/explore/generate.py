"""Generates layouts and sequences of moves. The same seed gives the same ones."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from atf.cluster.shape import NodeShape
from atf.errors import BadInput
from atf.explore import combinations, crowds
from atf.explore.layout import Generated, Given, Layout, gres_of
from atf.explore.moves import CHOICES, Move
from atf.explore.operations import RESTARTS, Operation, Verb
from atf.slurm import releases
from atf.slurm.gres import parse_gres, total
from atf.slurm.version import Version

_SEQUENCES_PER_LAYOUT = 12
_SITES_PER_DEAL = 2
_FLEETS_PER_DEAL, _CROWDS_PER_LAYOUT = 6, 4
_QUICK: dict[Verb, float] = {
    Verb.ALLOCATE: 9,
    Verb.CANCEL: 5,
    Verb.START_STEP: 3,
    Verb.END_STEP: 1,
    Verb.RACE: 0.5,
}
# Slurm makes each of these wait for one to four seconds, so only some sequences have them.
_SLOW = {
    Verb.SUBMIT: 1,
    Verb.UPDATE: 1,
    Verb.REQUEUE: 2,
    Verb.SUSPEND: 2,
    **dict.fromkeys(RESTARTS, 0.4),
}
# Slower still, so one round of each deal has them, and no other.
_CONTESTED: dict[Verb, float] = {
    Verb.ALLOCATE: 7,
    Verb.SUBMIT: 2,
    Verb.START_STEP: 1,
    Verb.CANCEL: 1,
    Verb.PREEMPT: 3,
    Verb.QUEUE: 2,
    Verb.RESERVE: 2,
    Verb.MEND: 2,
}
_CONTESTED_SEQUENCES = 2
_PREEMPT_MODES = ("CANCEL", "REQUEUE", "SUSPEND,GANG")
_SHARES = {"mps": (100, 300, 200, 24, 50), "shard": (4, 8, 2, 3, 1)}
_MOST_GPUS = 4


class Round(NamedTuple):
    """Sequences that are run one after the other on one sandbox."""

    layout: Layout
    sequences: Sequence[Sequence[Move | Operation]]


class Family(NamedTuple):
    """The traits that choose the path through Slurm's GRES code."""

    is_typed: bool
    kind: str | None
    is_uneven: bool


FAMILIES = [
    Family(is_typed, kind, is_uneven)
    for is_typed in (False, True)
    for kind in (None, *_SHARES)
    for is_uneven in ((False, True) if kind else (False,))
]


@dataclass(frozen=True)
class Details:
    """All else about a layout. It suits any family."""

    gpus: int
    nodes: int
    of_first_type: int
    sizes: list[int]
    oddity: str
    sockets: list[int] | None
    flag: str
    select: str
    select_shared: str

    def layout(self, family: Family, gres: str | None, version: Version) -> Generated:
        """With the GRES that the user chose, or else one of this family."""
        if gres:
            return replace(self.with_gres(gres, version), keeps_gres=True)
        return self.of_family(family, version)

    def of_family(self, family: Family, version: Version) -> Generated:
        gpus = max(self.gpus, 1 + family.is_uneven)
        types = [("a" if gpu < self.of_first_type else "b") for gpu in range(gpus)]
        sizes = [_SHARES[family.kind][size] for size in self.sizes[:gpus]] if family.kind else [0]
        split: list[int] = []
        if family.is_uneven:
            split = [sizes[0], 0, *sizes[2:]] if self.oddity == "none on one" else sizes
            random.Random(repr(self)).shuffle(split)
        count = sum(split) or sizes[0] * gpus + (self.oddity == "remainder")
        gres = gres_of(types if family.is_typed else [None] * gpus, family.kind, count)
        return replace(self.with_gres(gres, version), split=tuple(split))

    def with_gres(self, gres: str, version: Version) -> Generated:
        plain = Generated(gres)
        sockets = itertools.islice(itertools.cycle(self.sockets or ()), len(plain.types))
        tuned = plain.kind and self.select_shared and releases.supports(version, self.select_shared)
        return replace(
            plain,
            nodes=self.nodes,
            sockets=tuple(sockets),
            flag=self.flag if plain.kind else "",
            select=(self.select, self.select_shared) if tuned else (self.select,),
        )


def details(chance: random.Random) -> Details:
    return Details(
        gpus=chance.choice([1, 2, 2, 3, _MOST_GPUS]),
        nodes=chance.choice([1, 1, 2]),
        of_first_type=chance.choice([_MOST_GPUS, 1, 2]),
        sizes=chance.sample(range(5), 5),
        oddity=chance.choice(["", "", "", "remainder", "none on one"]),
        sockets=chance.choice([None, chance.choices([0, 1], k=_MOST_GPUS)]),
        flag=chance.choice(["", "", "all_sharing", "one_sharing"]),
        select=chance.choice(["CR_CPU", "CR_CPU", "CR_Core_Memory", "CR_Core", "CR_Socket"]),
        select_shared=chance.choice(["", "", "LL_SHARED_GRES", "MULTIPLE_SHARING_GRES_PJ"]),
    )


def sequence(chance: random.Random, weights: dict[Verb, float] | None = None) -> list[Move]:
    weights = weights or (_QUICK | _SLOW if chance.randrange(12) == 0 else _QUICK)
    verbs = chance.choices(list(weights), list(weights.values()), k=chance.randint(8, 30))
    return [Move(verb, *chance.choices(range(CHOICES), k=4)) for verb in verbs]


def contested(chance: random.Random, version: Version, gres: str | None = None) -> Round:
    """A round in which jobs preempt, queue and have reservations, and nodes are mended."""
    # Most families have shares, and only nodes without them are mended.
    (family,) = chance.choices(FAMILIES, [1 if each.kind else 3 for each in FAMILIES])
    layout = details(chance).layout(family, gres, version)
    moves = [sequence(chance, _CONTESTED) for _ in range(_CONTESTED_SEQUENCES)]
    return Round(replace(layout, preempt=chance.choice(_PREEMPT_MODES)), moves)


def crowded(chance: random.Random, version: Version, gres: str | None = None) -> Round:
    """A round on several nodes that fill up. Its last scenario is disturbed at one point."""
    layout = crowds.fleet(chance, version, gres)
    crowd = crowds.Crowd(layout, version, chance)
    scenarios = [crowd.scenario(10 * layout.nodes) for _ in range(_CROWDS_PER_LAYOUT)]
    last = crowd.scenario(4 * layout.nodes)
    point = chance.randrange(4 * layout.nodes)
    return Round(
        layout, [*scenarios, crowds.disturbed(last, chance.choice(crowds.DISTURBANCES), [point])]
    )


def rounds(
    seed: int,
    version: Version,
    gres: str | None = None,
    fixed: Given | None = None,
    against: Path | None = None,
) -> Iterator[Round]:
    """Rounds without end. Left to chance a family might wait long, so each deal has all of them.

    `version` is the oldest that they are to run on.
    """
    chance, contests = random.Random(seed), random.Random(f"contests {seed}")
    fleets = random.Random(f"fleets {seed}")
    sites = [site for site in combinations.SITES.values() if site.suits(version)]
    while True:
        for family in chance.sample(FAMILIES, len(FAMILIES)):
            detail = details(chance)
            layout: Given | Generated = fixed or detail.layout(family, gres, version)
            moves = [sequence(chance) for _ in range(_SEQUENCES_PER_LAYOUT)]
            yield Round(replace(layout, against=against), moves)
        # A twin has its site's partitions, and releases may rightly pick other jobs to preempt.
        if not (fixed or against):
            yield contested(contests, version, gres)
            yield from (crowded(fleets, version, gres) for _ in range(_FLEETS_PER_DEAL))
        # Releases differ most in what they make of options that meet.
        for site in chance.sample(sites, len(sites) if against else _SITES_PER_DEAL):
            factors = combinations.ANYWHERE if fixed or gres else site.factors
            runs = combinations.pairs(factors, version, chance.getrandbits(32))
            where = layout if fixed or gres else Given(site.shape)
            yield Round(replace(where, against=against), [[run] for run in runs])


def checked_gres(text: str) -> str:
    """`text` as a node's `Gres=`. Raises BadInput if there would be nothing to search."""
    gres = ",".join(item.strip() for item in text.split(","))
    items = parse_gres(NodeShape(gres=gres).gres)
    if not total(items, "gpu"):
        raise BadInput(f"--gres {text!r} has no GPU: write it as gpu:2 or gpu:a:2,mps:200")
    return gres
