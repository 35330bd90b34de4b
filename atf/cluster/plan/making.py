"""Makes the plan: an inventory with a route to each node that the run may use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from atf.cluster.inventory import Inventory, kinds
from atf.cluster.left_out import LeftOut, Obstacle
from atf.cluster.node import Node
from atf.cluster.plan.guard import CURES, Guard
from atf.cluster.plan.routing import Planner
from atf.cluster.route import Form
from atf.cluster.site import Site
from atf.cluster.survey import survey
from atf.errors import CannotRun
from atf.slurm import hostlist
from atf.slurm.commands import Slurm

ASLEEP = LeftOut(Obstacle.ASLEEP, "is powered down; --atf-nodes wakes the nodes that it names")


def make(slurm: Slurm, site: Site, run: str) -> tuple[Inventory, Guard | None]:
    """Raises CannotRun if it leaves the run no GPU, or not the nodes that were named."""
    planner = Planner(slurm, site, run)
    inventory = survey(slurm, site, planner.begin)
    shut = {
        n: why for n, why in inventory.left_out.items() if not inventory.outside[n].record.trouble
    }
    is_open = any(node.gpus and not node.record.trouble for node in inventory.nodes.values())
    if shut and (site.nodes or not is_open):
        cure = CURES if planner.harms else ""
        what = "no job can reach all of --atf-nodes" if is_open else "no job can reach a GPU"
        raise CannotRun(
            f"{what}{' harmlessly' * bool(cure)}. {'. '.join(by_reason(shut))}. {cure}".strip()
        )
    inventory = inventory if site.nodes else _let_sleep(inventory)
    avoided = [harm for harm, has_other_way in planner.harms.items() if has_other_way]
    remarks = (*inventory.remarks, *_remarks(inventory, site, avoided))
    return replace(inventory, remarks=remarks), planner.guard


def by_reason(left_out: Mapping[str, LeftOut]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, each in left_out.items():
        names.setdefault(each.why, []).append(name)
    return [f"{hostlist.compress(alike)} {why.rstrip('.')}" for why, alike in names.items()]


def _let_sleep(inventory: Inventory) -> Inventory:
    """Of a kind that is all asleep, the node that has been idle longest stays in the run."""
    asleep: dict[str, Node] = {}
    for kind in kinds(node for node in inventory.nodes.values() if not node.record.trouble):
        sleepers = [node for node in kind if node.record.is_asleep]
        if len(sleepers) == len(kind) and kind[0].is_gpu_node:
            sleepers.remove(min(sleepers, key=_readiness))
        asleep.update({node.name: node for node in sleepers})
    with_gpus = {name: node for name, node in asleep.items() if node.is_gpu_node}
    return replace(
        inventory,
        nodes={name: node for name, node in inventory.nodes.items() if name not in asleep},
        excluded=(*inventory.excluded, *asleep),
        outside={**inventory.outside, **with_gpus},
        left_out={**inventory.left_out, **dict.fromkeys(with_gpus, ASLEEP)},
    )


def _readiness(node: Node) -> tuple[bool, bool, str]:
    record = node.record
    last_busy = record.fields.get("LastBusyTime", "").replace("Unknown", "")
    return record.is_reserved, "POWERED_DOWN" not in record.states, last_busy


def _remarks(inventory: Inventory, site: Site, harms: list[str]) -> Iterator[str]:
    routes = dict.fromkeys(inventory.routes[n] for n in inventory.nodes if inventory.nodes[n].gpus)
    used = list(dict.fromkeys(route.partition for route in routes))
    qos = [name for route in routes if (name := dict(route.options).get("qos"))]
    way = f"partition {', '.join(used)}" + f" with QOS {', '.join(dict.fromkeys(qos))}" * bool(qos)
    default = [name for name, p in inventory.all_partitions.items() if p.get("Default") == "YES"]
    if harms and routes:
        yield f"{'; '.join(harms)}, so the jobs went to {way}"
    elif default and routes and not (site.partition or {*default} & {*used}):
        yield f"the default partition has no GPUs for you, so the jobs went to {way}"
    elif qos or (routes and not site.partition and used != default):
        yield f"the jobs went to {way}"
    for form in dict.fromkeys(route.form for route in routes if route.form != Form()):
        yield f"the site takes GPU jobs only as {form}, so the jobs asked in that form"
    for least in dict.fromkeys(route.limits.least for route in routes if route.limits.least):
        yield f"the jobs asked for at least the site's MinTRES={least}"
