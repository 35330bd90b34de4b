"""What fails nothing, but the verdict should say: warnings, and what was not seen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from atf.rules.cards import mps, promises
from atf.rules.cards.look import Look
from atf.slurm import hostlist

_ROCR = "ROCR_VISIBLE_DEVICES"
_READ_BY_HIP = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_TRAITS: dict[str, Callable[[Look], object]] = {
    "model": lambda look: look.sight.cards[0].name,
    "memory": lambda look: (
        (megabytes := look.whole(look.sight.cards[0]).megabytes) and f"{megabytes / 1024:.0f} GiB"
    ),
    "driver": lambda look: look.sight.driver,
    "compute mode": lambda look: look.states and look.states[0].compute_mode,
    "widest PCIe link": lambda look: look.states and (n := look.states[0].most_lanes) and f"x{n}",
}


def warnings(look: Look) -> Iterator[str]:
    if promises.trespass(look) and not look.must_be_confined:
        yield (
            f"jobs are not confined: by ignoring {look.view.device_variable}, a job can reach "
            f"cards that it was not granted. Set {promises.CONFINING}."
        )
    if not (look.demands and look.demands.mps_multiuser) and (text := mps.one_user_at_a_time(look)):
        yield text
    for state in look.states:
        if state.lanes and state.most_lanes and state.lanes < state.most_lanes:
            yield (
                f"{look.node} GPU {','.join(map(str, look.gpus_behind(state.uuid)))} has a PCIe "
                f"link of x{state.lanes}, where the card can do x{state.most_lanes}. Unless its "
                "slot is that narrow, reseat the card."
            )


def stacked_variables(look: Look) -> Iterator[str]:
    """On AMD's cards. Under confinement both variables count from 0, and no harm is done."""
    env, node = look.view.env, look.node
    second = next((name for name in _READ_BY_HIP if env.get(name)), None)
    if env.get(_ROCR) and second and len(node.gpus) > 1 and not node.confines_devices:
        yield (
            f"jobs have both {_ROCR} and {second}, and the two stack: HIP applies the second to "
            "the cards that the first has left, so a job of GPU 1 finds none. Set "
            "Flags=amd_gpu_env or AutoDetect=rsmi in gres.conf."
        )


def remarks(look: Look) -> Iterator[str]:
    if mps.is_client(look) and look.sight.is_multiuser:
        yield f"MPS serves several users at once (-multiuser-server): {mps.PRICE}"


def odd_ones(looks: Sequence[Look]) -> Iterator[str]:
    """The cards that differ from most that Slurm calls the same, on nodes that are alike."""
    groups: dict[object, list[Look]] = defaultdict(list)
    for look in looks:
        if len(look.gpus) == len(look.sight.cards) == 1:
            node = look.node
            alike = frozenset(Counter(gpu.type for gpu in node.gpus).items())
            groups[alike, node.cpus, node.gpus[look.gpus[0]].type].append(look)
    for group in groups.values():
        for what, trait in _TRAITS.items():
            values = list(map(trait, group))
            counts = Counter(filter(None, values)).most_common()
            for value, _ in counts[1:]:
                odd = [look for look, its in zip(group, values, strict=True) if its == value]
                yield (
                    f"odd one out: {_places(odd, group)} has the {what} {value}, where "
                    f"{counts[0][1]} of {len(group)} like GPUs have {counts[0][0]}"
                )


def _places(odd: Sequence[Look], group: Sequence[Look]) -> str:
    """Whole nodes by name, and single cards by node and index."""
    in_part = {look.node for look in set(group) - set(odd)}
    whole = list(dict.fromkeys(look.node.name for look in odd if look.node not in in_part))
    single = [f"{look.node} GPU {look.gpus[0]}" for look in odd if look.node in in_part]
    return ", ".join([hostlist.compress(whole)] * bool(whole) + single)
