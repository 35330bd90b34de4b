"""Pure rules: what the cards that a task sees must be, given what Slurm granted it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from atf.cluster.node import Node
from atf.conf.expectations import Group
from atf.gpu.asking import Seen, Sight
from atf.rules.observations import Card
from atf.slurm import hostlist
from atf.slurm.gres import parse_ranges

PAIR = 2
"""The hardware hands out multiprocessors in pairs."""

# A type is any word that a site likes. Only these parts of one claim something of a card's name.
_CLAIMS = (
    r"(?<![a-z])(?:g?[hb][1-38]00|a[18]00|[pv]100|h20|a(?:2|10|16|30|40)|l(?:4|20|40)|t4|p40?"
    r"|k[248]0|m[146]0)(?!\d)",
    r"(?<!\d)(?:[2-6][05]00|[1-5]0[5-9]0)(?!\d)",  # RTX A6000, RTX 4090
    r"\d+g\.\d+gb",  # a MIG profile
    r"(?<![\d.])\d+gb",
)
_GPUS_OF = {"gh200": ("h100", "h200"), "gb200": ("b200",), "gb300": ("b300",)}


@dataclass(frozen=True)
class Grant:
    """What Slurm gave one task, and what the driver then showed it."""

    who: str
    node: Node
    gpus: tuple[int, ...]
    percentage: int | None
    sight: Sight

    @property
    def uuids(self) -> list[str]:
        return [card.uuid for card in self.sight.cards]

    @property
    def is_measured(self) -> bool:
        """Whether it is known how many multiprocessors its cards have outside MPS."""
        counted = {card.uuid for card in self.sight.reach or () if card.multiprocessors}
        return set(self.uuids) <= counted

    def whole(self, card: Seen) -> Seen:
        """The card as it is outside MPS, whose daemon may cut down even a client of 100 percent."""
        return next((each for each in self.sight.reach or () if each.uuid == card.uuid), card)


def card_faults(grant: Grant) -> Iterator[str]:
    """What is wrong with the granted cards themselves."""
    sight = grant.sight
    yield from (f"{card} does not compute: {card.fault}" for card in sight.cards if card.fault)
    if sight.failure:
        yield f"the node has NVIDIA device files, but {sight.failure}"


def grant_faults(grant: Grant) -> Iterator[str]:
    """Where the cards are not those that Slurm speaks of."""
    cards, count = grant.sight.cards, len(grant.gpus)
    if grant.sight.failure:
        return
    # Most drivers show a process one MIG slice only, and then no whole card.
    has_slice = any(card.uuid.startswith("MIG-") for card in cards)
    if len(cards) > count or (len(cards) < count and not has_slice):
        yield (
            f"{grant.who} was granted {count} GPU{'s' * (count != 1)}, but the driver shows it "
            f"{len(cards)}{': ' * bool(cards)}{', '.join(grant.uuids)}"
        )
    elif len(cards) == count:
        for name in dict.fromkeys(grant.node.gpus[index].type or "" for index in grant.gpus):
            if all(contradicts(name, card.name) for card in cards):
                yield f"Slurm calls it {name}, but it is {cards[0]}: see Type= in gres.conf"


def contradicts(gres_type: str, card_name: str) -> bool:
    """Whether a type such as `a100_80gb` names another model than the card's name does."""
    said, real = (
        re.sub("nvidia|tesla|quadro|geforce|rtx|gtx", " ", text.lower())
        for text in (gres_type, card_name)
    )
    model, number, profile, memory = (
        (set(re.findall(claim, said)), set(re.findall(claim, real))) for claim in _CLAIMS
    )
    models = model[0] | number[0], model[1] | number[1]
    for superchip in models[1] & _GPUS_OF.keys():
        models[1].update(_GPUS_OF[superchip])
    # The name of a superchip counts its host's memory, and that of a slice its parent's.
    claims = [models, profile] if profile[1] or models[1] & _GPUS_OF.keys() else [models, memory]
    return any(ours and its and not ours & its for ours, its in claims)


def mps_faults(grant: Grant) -> Iterator[str]:
    if grant.percentage is None or len(grant.sight.cards) != 1:
        return
    (card,) = grant.sight.cards
    own = card.multiprocessors
    whole = grant.whole(card).multiprocessors if grant.is_measured else None
    can_use = f"it can use {own} of {whole} multiprocessors" if whole else "it has the whole card"
    is_off = own and whole and abs(own - whole * grant.percentage / 100) > PAIR
    if card.is_mps_client is False or (card.is_mps_client is None and is_off and own == whole):
        yield (
            f"{grant.who} is no MPS client: it reaches no daemon in {grant.sight.pipes}, so "
            f"nothing enforces its {grant.percentage} percent, and {can_use}. "
            "Slurm does not start nvidia-cuda-mps-control: the Prolog must, "
            "and jobs need the same CUDA_MPS_PIPE_DIRECTORY as the daemon."
        )
    elif is_off:
        yield (
            f"{grant.who} has {grant.percentage} percent of its GPU, but {can_use}. "
            "Start the MPS daemon without CUDA_MPS_ACTIVE_THREAD_PERCENTAGE, which is its ceiling."
        )


def unmet_demands(grant: Grant, group: Group) -> Iterator[str]:
    """What site.toml asks of the cards, and they are not."""
    for card in grant.sight.cards:
        if group.model and _plain(group.model) not in _plain(card.name):
            yield f"the model should be {group.model}, but it is {card}"
    version = tuple(map(int, re.findall(r"\d+", grant.sight.driver)))
    if group.min_driver and version and version < group.min_driver:
        least = ".".join(map(str, group.min_driver))
        yield f"the driver should be {least} or later, but it is {grant.sight.driver}"


def _plain(name: str) -> str:
    """As whole words, so that an A100 does not pass for an A10."""
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "


def trespass(grant: Grant) -> int:
    """How many cards that were not granted the task can open by ignoring its variables."""
    own = grant.uuids if grant.gpus else []
    return max(0, len({*own, *(card.uuid for card in grant.sight.reach or ())}) - len(grant.gpus))


def twins(grants: Sequence[Grant]) -> Iterator[tuple[Grant, Grant, str]]:
    """Pairs of tasks that were granted different GPUs of a node, and have this card in common."""
    for index, one in enumerate(grants):
        for other in grants[:index]:
            if one.node is other.node and not set(one.gpus) & set(other.gpus):
                yield from ((other, one, uuid) for uuid in one.uuids if uuid in other.uuids)


def socket_faults(grant: Grant, socket_of: Mapping[int, int]) -> Iterator[str]:
    """`socket_of` has the socket of each CPU, by the kernel's numbers."""
    own = sorted({socket_of[cpu] for cpu in grant.sight.cpus})
    for card in grant.sight.cards:
        near = sorted({socket_of[c] for c in parse_ranges(card.near_cpus or "") if c in socket_of})
        if near and not set(own) <= set(near):
            yield (
                f"under enforce-binding, {grant.who} runs on socket {','.join(map(str, own))}, "
                f"but {card} is on socket {','.join(map(str, near))}: see Cores= in gres.conf"
            )


def odd_ones(cards: Iterable[Card], nodes: Mapping[str, Node]) -> Iterator[str]:
    """The cards that differ from most that Slurm calls the same, on nodes that are alike."""
    groups: dict[object, list[Card]] = defaultdict(list)
    for card in cards:
        if card.gpu is not None:
            node = nodes[card.node]
            types = tuple(gpu.type for gpu in node.gpus)
            groups[types, node.cpus, types[card.gpu]].append(card)
    for group in groups.values():
        for what, values in (
            ("model", [card.model for card in group]),
            ("memory", [card.megabytes and f"{card.megabytes / 1024:.0f} GiB" for card in group]),
            ("driver", [card.driver for card in group]),
        ):
            counts = Counter(filter(None, values)).most_common()
            for value, _ in counts[1:]:
                odd = [card for card, its in zip(group, values, strict=True) if its == value]
                yield (
                    f"odd one out: {_places(odd, group)} has the {what} {value}, where "
                    f"{counts[0][1]} of {len(group)} like GPUs have {counts[0][0]}"
                )


def _places(odd: Sequence[Card], group: Sequence[Card]) -> str:
    """Whole nodes by name, and single cards by node and index."""
    in_part = {card.node for card in group if card not in odd}
    whole = list(dict.fromkeys(card.node for card in odd if card.node not in in_part))
    single = [f"{card.node} GPU {card.gpu}" for card in odd if card.node in in_part]
    return ", ".join([hostlist.compress(whole)] * bool(whole) + single)
