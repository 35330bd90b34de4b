"""What a task is told agrees with the controller's record."""

from __future__ import annotations

from collections.abc import Iterator

from atf.rules.held import is_bound, seen, shares, takes_all
from atf.rules.history import Hold
from atf.rules.view import View
from atf.rules.violation import About, Rule, Violation, broken
from atf.slurm.environment import DEVICE_VARIABLES
from atf.slurm.gres import percentage


def on_node(hold: Hold) -> Iterator[Violation]:
    for view in hold.views:
        for text in _devices(hold, view):
            yield broken(Rule.VARIABLES, hold, text, About.GPUS, view)
        for text in _percentage(hold, view):
            yield broken(Rule.VARIABLES, hold, text, About.PERCENTAGE, view)
        for text in _shards(hold, view):
            yield broken(Rule.VARIABLES, hold, text, About.SHARES, view)
        # Slurm does not say what the percentage is of shares on several GPUs.
        if (view.percentage or 0) > 100 and len(hold.allocation.shares) < 2:
            text = f"shows {view} a percentage of {view.percentage}"
            yield broken(Rule.PERCENTAGE_OVER_100, hold, text, About.PERCENTAGE, view)


def _devices(hold: Hold, view: View) -> Iterator[str]:
    expected = seen(hold) if hold.job else hold.allocation.devices
    # An exclusive job of shares has every GPU, though its record lacks those without shares.
    if takes_all(hold) and hold.allocation.kind and len(view.devices) == len(hold.node.gpus):
        expected = tuple(gpu.index for gpu in hold.node.gpus)
    # The tasks of an exclusive srun have only the GPUs that it also asked for.
    may_see_fewer = view.in_step and (is_bound(hold) or takes_all(hold))
    if not (set(view.devices) <= set(expected) if may_see_fewer else view.devices == expected):
        yield f"has GPUs {list(expected)}, but {view} sees {list(view.devices)}"
    elif view.devices:
        yield from _agreement(hold, view)


def _agreement(hold: Hold, view: View) -> Iterator[str]:
    if view.indices(view.index_variable) != view.devices:
        value = view.env.get(view.index_variable)
        yield f"shows {view} GPUs {list(view.devices)}, but {view.index_variable}={value}"
    if hold.allocation.kind == "mps" or view.device_variable not in DEVICE_VARIABLES:
        return
    expected = view.listed(view.device_variable)
    # Flags=env_uuid changes only the variables of CUDA and ROCR.
    alike = DEVICE_VARIABLES if all(map(str.isdecimal, expected)) else DEVICE_VARIABLES[:2]
    for name in (each for each in hold.node.device_variables if each in alike):
        if view.listed(name) != expected:
            yield f"shows {view} {name}={view.env.get(name)}; expected {','.join(expected)}"


def _percentage(hold: Hold, view: View) -> Iterator[str]:
    is_mps, held = hold.allocation.kind == "mps", shares(hold)
    if not (is_mps and view.devices):
        # A step that is given nothing keeps what its script had, which no program acts upon.
        if view.percentage is not None and not (hold.job and is_mps):
            yield f"has no MPS share, but {view} has a percentage of {view.percentage}"
    elif len(held) == 1 and (gpu := next(iter(held))) < len(hold.node.shares):
        count, capacity = held[gpu], hold.node.shares[gpu]
        expected = percentage(count, capacity) if capacity else None
        if view.percentage != expected:
            yield (
                f"has {count} of {capacity} shares, a percentage of {expected}, "
                f"but {view} has {view.percentage}"
            )


def _shards(hold: Hold, view: View) -> Iterator[str]:
    count = sum(shares(hold).values()) if hold.allocation.kind == "shard" else 0
    may_see_fewer = hold.request.binds_gpus or (view.in_step and takes_all(hold))
    if count and view.devices and not may_see_fewer and view.shards != count:
        yield f"has {count} shards, but {view} has SLURM_SHARDS_ON_NODE={view.shards}"
