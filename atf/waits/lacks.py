"""What a node lacks for a job, in words."""

from __future__ import annotations

from atf.cluster.fit import Amount, Lack, Resource, Room


def when_idle(lack: Lack) -> str:
    """Reads on from the node's name. For a lack of `Room.idle`."""
    what = _what(lack) + " on one GPU" * (lack.resource is Resource.SHARES)
    has = f"has {lack.has.number} {what}"
    if lack.has.setting:
        has = f"gives a job at most {lack.has.number} {what} ({lack.has.setting})"
    return f"{has}, and the job needs {_amount(lack.needs)}"


def at_present(lack: Lack, room: Room) -> str:
    """Reads on from the node's name. For a lack of `Room.free`."""
    has, needs = max(0, lack.has.number), f"and the job needs {_amount(lack.needs)}"
    if lack.resource is Resource.NEAR_CPUS:
        return f"its free cores are on the wrong socket: {has} free CPUs are near its idle GPUs"
    if lack.resource is Resource.SHARES and lack.has.setting:
        return f"only one GPU of a node serves MPS at a time. It has {has} shares left, {needs}"
    if lack.resource is Resource.SHARES:
        return f"has at most {has} free {_what(lack)} on a GPU, {needs}"
    free = f"{has} MB of free memory"
    if lack.resource is not Resource.MEMORY:
        free = f"{has} free {_what(lack)}"
    if lack.has.setting:
        free += f" within the partition's {lack.has.setting}"
    idle = room.has("gpu").number * (lack.resource is not Resource.GPUS)
    return f"has {f'{idle} idle GPUs, but ' * bool(idle)}{free}, {needs}"


def _what(lack: Lack) -> str:
    if not lack.gres:
        return lack.resource.value
    name, type_ = lack.gres
    return " ".join(filter(None, (type_, "GPUs" if name == "gpu" else name)))


def _amount(amount: Amount) -> str:
    return f"{amount.number} ({amount.setting})" if amount.setting else str(amount.number)
