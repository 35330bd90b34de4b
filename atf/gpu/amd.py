"""AMD's cards, as the kernel's compute driver shows them. That takes no library and no Python."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from atf.jobs.devices import Waiting, output_of, readable_files, survey
from atf.jobs.task import Task
from atf.rules.cards.look import Seen, Sight, State
from atf.rules.view import View

_NODES = "/sys/class/kfd/kfd/topology/nodes"
# Under a device cgroup, the files of other jobs' GPUs cannot be read. Their folders still show.
_LISTING = f"""
LC_ALL=C grep -H . {_NODES}/*/properties /sys/module/amdgpu/version \\
    /sys/class/drm/renderD*/device/product_name \\
    /sys/class/drm/renderD*/device/mem_info_vram_total 2>&1
"""


@dataclass(frozen=True)
class _Gpu:
    minor: int
    seen: Seen


def look(task: Task, *, reach: bool) -> Waiting[Sight | None]:
    """None where the kernel knows no GPU that ROCm could use."""
    listing = yield from output_of(task, ["sh", "-c", _LISTING])
    minors, readable = (yield from survey(task)).minors, (yield from readable_files(task))
    barred = {minor for file, minor in minors.items() if file not in readable}
    return parse(listing, task, barred, reach=reach)


def parse(listing: str, view: View, barred: set[int], *, reach: bool) -> Sight | None:
    gpus = _gpus(listing)
    hidden = len(re.findall(r"/nodes/\d+/properties: Operation not permitted", listing))
    if not (gpus or hidden):
        return None
    # ROCm counts those that the process may open, in the kernel's order.
    usable = [gpu for gpu in gpus if gpu.minor not in barred]
    cards = [gpu.seen for gpu in usable]
    names = {name: card for index, card in enumerate(cards) for name in (str(index), card.uuid)}
    variable = view.device_variable
    shown = [names[name] for name in view.listed(variable) if name in names]
    driver = re.search(r"(?m)^/sys/module/amdgpu/version:(.+)", listing)
    return Sight(
        shown if variable in view.env and variable != view.index_variable else cards,
        reach=cards if reach else None,
        states=[State(gpu.seen.uuid, gpu.seen.name, gpu.minor) for gpu in usable],
        uuids={gpu.minor: gpu.seen.uuid for gpu in gpus},
        driver=driver[1] if driver else "",
        has_computed=False,
        on_node=len(gpus) + hidden,
    )


def _gpus(listing: str) -> list[_Gpu]:
    nodes: dict[int, dict[str, int]] = defaultdict(dict)
    for node, key, value in re.findall(r"(?m)/nodes/(\d+)/properties:(\w+) (\d+)$", listing):
        nodes[int(node)][key] = int(value)
    of_file = {
        (int(minor), key): value.strip()
        for minor, key, value in re.findall(
            r"(?m)^/sys/class/drm/renderD(\d+)/device/(\w+):(.*)", listing
        )
    }
    found = [nodes[number] for number in sorted(nodes) if nodes[number].get("simd_count")]
    ids = [each.get("unique_id") for each in found]
    gpus = []
    for each, unique in zip(found, ids, strict=True):
        minor = each.get("drm_render_minor", 0)
        # Older cards have no id, and the partitions of one card may share theirs.
        uuid = f"GPU-{unique:016x}" if unique and ids.count(unique) == 1 else f"renderD{minor}"
        name = of_file.get((minor, "product_name")) or f"AMD GPU {each.get('device_id', 0):04x}"
        memory = of_file.get((minor, "mem_info_vram_total"), "")
        gpus.append(_Gpu(minor, Seen(uuid, name, int(memory) >> 20 if memory.isdecimal() else 0)))
    return gpus
