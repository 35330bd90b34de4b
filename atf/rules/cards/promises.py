"""What is wrong with a task's cards."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from atf.rules.cards import mps, names
from atf.rules.cards.look import EXCLUSIVE_PROCESS, PROHIBITED, Look, Process, Seen, State
from atf.rules.violation import Rule, Violation
from atf.slurm.gres import parse_ranges

CONFINING = "TaskPlugin=task/cgroup in slurm.conf and ConstrainDevices=yes in cgroup.conf"

_MIB = 2**20
# On an H100 an idle MPS server holds 74 MiB, and a process that only computes a little over 500.
_UNEXPLAINED, _OF_A_SERVICE = 256 * _MIB, 1024 * _MIB


@dataclass(frozen=True)
class CardViolation(Violation):
    complaint: str = ""
    """Its text, without the node and GPU."""


def violations(looks: Sequence[Look]) -> list[Violation]:
    return [*(each for look in looks for each in of_one(look)), *twins(looks)]


def of_one(look: Look) -> Iterator[CardViolation]:
    if look.gpus:
        yield from sickness(look)
        yield from _other_cards(look)
        yield from _wrong_types(look)
        yield from leftovers(look)
        yield from _unmet_demands(look)
        # A daemon is the node's affair, and says nothing against a card.
        yield from (_broken(Rule.MPS, look, text, ()) for text in mps.faults(look))
    yield from _trespassing(look)
    yield from _far_from_its_cards(look)


def _broken(
    rule: Rule, look: Look, complaint: str, gpus: tuple[int, ...] | None = None
) -> CardViolation:
    gpus = look.gpus if gpus is None else gpus
    place = f"{look.node} GPU {','.join(map(str, gpus))}" if gpus else look.node
    text = f"{place}: {complaint}"
    return CardViolation(rule, text, (look.hold,), view=look.view, gpus=gpus, complaint=complaint)


def sickness(look: Look) -> Iterator[CardViolation]:
    """Why its cards cannot serve."""
    sight = look.sight
    if sight.failure:
        yield _broken(Rule.CARD, look, f"the node has NVIDIA device files, but {sight.failure}")
    for card in sight.cards:
        if card.fault:
            text = f"{card} does not compute: {card.fault}"
            yield _broken(Rule.CARD, look, text, look.gpus_behind(card.uuid))
    yield from told_by_cards(look)


def told_by_cards(look: Look) -> Iterator[CardViolation]:
    """What its cards say of themselves, which no neighbour's job can be the cause of."""
    for state in look.states:
        for text in _ailments(look, state):
            yield _broken(Rule.CARD, look, f"{state} {text}", look.gpus_behind(state.uuid))


def _ailments(look: Look, state: State) -> Iterator[str]:
    reset = "Drain the node and reset the card (nvidia-smi -r)."
    if state.has_remapping_failed:
        yield "has failed to remap a row of its memory, and must be replaced"
    elif state.is_remapping_pending:
        yield f"has a bad row of memory, whose remapping is pending. {reset}"
    if count := state.uncorrected_errors:
        yield f"has had {count} uncorrected ECC error{'s' * (count > 1)} since its reset. {reset}"
    if state.compute_mode == PROHIBITED:
        yield f"is in compute mode {PROHIBITED}. Set it with nvidia-smi -c DEFAULT."
    is_shard = look.hold.allocation.kind == "shard" and look.node.shares[look.gpus[0]] > 1
    is_client = any(card.is_mps_client for card in look.sight.cards)
    if state.compute_mode == EXCLUSIVE_PROCESS and is_shard and not is_client:
        yield (
            f"is in compute mode {EXCLUSIVE_PROCESS}, so only one of its shard jobs can compute "
            "at a time. Set it with nvidia-smi -c DEFAULT."
        )


def _other_cards(look: Look) -> Iterator[CardViolation]:
    """Where the cards are not those that Slurm granted."""
    sight, count = look.sight, len(look.gpus)
    if sight.failure:
        return
    if sight.on_node is not None and sight.on_node < len(look.node.gpus):
        text = f"Slurm counts {len(look.node.gpus)} GPUs, but the kernel has {sight.on_node}"
        yield _broken(Rule.GRANTED_CARD, look, text, ())
    # Most drivers show a process one MIG slice only, and then no whole card.
    has_slice = any(card.is_slice for card in sight.cards)
    if len(sight.cards) > count or (len(sight.cards) < count and not has_slice):
        shown = f"{len(sight.cards)}{': ' * bool(sight.cards)}{', '.join(look.uuids)}"
        text = f"{look.who} was granted {count} GPU{'s' * (count != 1)}, but the driver shows it "
        yield _broken(Rule.GRANTED_CARD, look, text + shown + _why_other(look))
    elif look.granted and not set(look.uuids) <= set(look.granted):
        text = f"{look.who} was granted {', '.join(look.granted)}, but the driver gives it "
        yield _broken(Rule.GRANTED_CARD, look, text + ", ".join(look.uuids) + _why_other(look))


def _why_other(look: Look) -> str:
    sight = look.sight
    gone = set(look.granted or ()) - {state.uuid for state in sight.states or ()}
    if sight.states is not None and any(uuid.startswith("MIG-") for uuid in gone):
        return ". That slice is gone: restart slurmd, which detects slices only when it starts."
    if any(card.is_mps_client for card in sight.cards) or (sight.outside_mps and not sight.cards):
        return (
            f". The MPS daemon in {sight.pipes} numbers its own GPUs from 0: it must serve the "
            "job's GPU, and CUDA_VISIBLE_DEVICES must count as it does."
        )
    if len(sight.cards) != len(look.gpus):
        return ""
    if not sight.has_computed:
        return ". ROCm numbers the cards in another order than gres.conf: set AutoDetect=rsmi."
    return (
        ". CUDA numbers the cards in another order than Slurm: give jobs CUDA_DEVICE_ORDER="
        "PCI_BUS_ID and set AutoDetect=nvml, or confine them with ConstrainDevices=yes."
    )


def _wrong_types(look: Look) -> Iterator[CardViolation]:
    cards, node = look.sight.cards, look.node
    is_own = look.granted is None or set(look.uuids) <= set(look.granted)
    if len(cards) != len(look.gpus) or not is_own:
        return
    known = [node.gpus[index] for index in look.gpus if node.is_type_known(index)]
    for name in dict.fromkeys(gpu.type for gpu in known):
        if name and all(names.contradicts(name, card.name) for card in cards):
            cure = "see Type= in gres.conf"
            if names.names_a_slice(name):
                cure = (
                    "the card is no longer partitioned as Slurm was told. Partition it again, or "
                    "change the type in slurm.conf, and restart slurmd."
                )
            gpus = tuple(gpu.index for gpu in known if gpu.type == name)
            text = f"Slurm calls it {name}, but it is {cards[0]}: {cure}"
            yield _broken(Rule.CARD, look, text, gpus)


def leftovers(look: Look) -> Iterator[CardViolation]:
    """A whole GPU comes to its job empty."""
    job = (look.hold.job or look.hold).holder
    for state in look.states if look.is_whole else ():
        others = [each for each in state.processes if each.job != job]
        services = [each for each in others if each.is_service]
        excused = sum(each.memory or 0 for each in state.processes if each.job == job)
        excused += sum(min(each.memory or 0, _OF_A_SERVICE) for each in services)
        used = state.used or 0
        if names.is_superchip(state.name):  # there, the host's file cache counts as used too
            used = sum(each.memory or 0 for each in state.processes)
        strangers = [each for each in others if each not in services]
        if used - excused > _UNEXPLAINED or any(each.name for each in strangers):
            users = "; ".join(map(_in_words, strangers or others)) or "no process that NVML shows"
            text = f"{state} is not empty: {used // _MIB:,} MiB are in use, by {users}"
            yield _broken(Rule.EMPTY_CARD, look, text, look.gpus_behind(state.uuid))


def _in_words(process: Process) -> str:
    memory = f" with {process.memory // _MIB:,} MiB" if process.memory else ""
    if not process.name:
        return f"process {process.pid}{memory}, which /proc does not show"
    job = f"job {process.job}" if process.job else "no job"
    return f"{process.name} (process {process.pid} of {process.user}, in {job}){memory}"


def _unmet_demands(look: Look) -> Iterator[CardViolation]:
    """What site.toml asks of the cards, and they are not."""
    if not (group := look.demands):
        return
    for card in look.sight.cards:
        if group.model and _words(group.model) not in _words(card.name):
            text = f"the model should be {group.model}, but it is {card}"
            yield _broken(Rule.CARD, look, text, look.gpus_behind(card.uuid))
    version = tuple(map(int, re.findall(r"\d+", look.sight.driver)))
    if group.min_driver and version and version < group.min_driver:
        least = ".".join(map(str, group.min_driver))
        text = f"the driver should be {least} or later, but it is {look.sight.driver}"
        yield _broken(Rule.CARD, look, text)


def _words(name: str) -> str:
    """As whole words, so that an A100 does not pass for an A10."""
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "


def trespass(look: Look) -> int:
    """How many cards that were not granted the task can open by ignoring its variables."""
    if look.sight.reach is None:
        return 0
    # CUDA shows a process one MIG slice only. NVML shows all that it may open.
    slices = (state for state in look.sight.states or () if state.is_slice)
    found: list[Seen | State] = [*(look.sight.cards if look.gpus else ()), *look.sight.reach]
    return max(0, len({card.uuid for card in (*found, *slices)}) - len(look.gpus))


def _trespassing(look: Look) -> Iterator[CardViolation]:
    if look.must_be_confined and (count := trespass(look)):
        text = (
            f"{look.who} should be confined, but by ignoring {look.view.device_variable} it can "
            f"open {count} card{'s' * (count > 1)} that it was not granted. Confinement takes "
            f"{CONFINING}, and every card's file in gres.conf."
        )
        yield _broken(Rule.CONFINEMENT, look, text, ())


def _far_from_its_cards(look: Look) -> Iterator[CardViolation]:
    if not (socket_of := look.socket_of):
        return
    own = sorted({socket_of[cpu] for cpu in look.sight.cpus})
    for card in look.sight.cards:
        near = sorted({socket_of[c] for c in parse_ranges(card.near_cpus or "") if c in socket_of})
        if near and not set(own) <= set(near):
            text = (
                f"under enforce-binding, {look.who} runs on socket {','.join(map(str, own))}, "
                f"but {card} is on socket {','.join(map(str, near))}: see Cores= in gres.conf"
            )
            yield _broken(Rule.BINDING, look, text, ())


def twins(looks: Sequence[Look]) -> Iterator[CardViolation]:
    """Tasks that were granted different GPUs of a node, and have a card in common."""
    by_card: dict[tuple[str, str], dict[tuple[int, ...], Look]] = defaultdict(dict)
    for look in looks:
        # One that is known to have another's card is wrong by itself, and the other is not.
        for uuid in (each for each in look.uuids if each in (look.granted or look.uuids)):
            by_card[look.node.name, uuid].setdefault(look.gpus, look)
    for (_, uuid), by_gpus in by_card.items():
        for gpus, look in by_gpus.items():
            if gpus and (other := next((o for o in by_gpus if o and not {*o} & {*gpus}), None)):
                text = f"it is the same card as GPU {','.join(map(str, other))}, {uuid}"
                yield _broken(Rule.GRANTED_CARD, look, text)
