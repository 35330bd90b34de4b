"""Small clusters that fill up, so that each request meets what the others have left.

Some requests come twice, in another spelling or a size smaller, and some scenarios do, the second
time disturbed. `atf.rules.alike` compares the answers.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from atf import defects
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.explore import spellings
from atf.explore.commands import TIME_STEP
from atf.explore.layout import Generated
from atf.explore.operations import RESTARTS, Operation, Verb, Way, job_name
from atf.rules import fits
from atf.slurm.gres import parse_gres, total
from atf.slurm.releases import supports
from atf.slurm.version import Version

DISTURBANCES = (Verb.RESTART, Verb.RECONFIGURE, Verb.SUSPEND, Verb.REQUEUE)

_PAIRS = {"u1": ("n1", "n2"), "u2": ("n3", "n4"), "u3": ("n5", "n6"), "u4": ("n7", "n8")}
TREE = Fabric(
    "tree", _PAIRS, {"left": ("u1", "u2"), "right": ("u3", "u4"), "top": ("left", "right")}
)
ISLANDS = Fabric("tree", _PAIRS, {"left": ("u1", "u2", "u3")})
BLOCKS = Fabric("block", _PAIRS, sizes=(2, 4))
WIDE_BLOCKS = Fabric(
    "block", {"u1": ("n1", "n2", "n3", "n4"), "u2": ("n5", "n6", "n7", "n8")}, sizes=(4, 8)
)
RINGS = Fabric("ring", {"u1": ("n1", "n3", "n2", "n5", "n4"), "u2": ("n6", "n7", "n8")})

_FEATURES = {"block": "--segment", "ring": "topology/ring"}
_SHAPING = {
    "flat": ("", "", "use-min-nodes", "spread-job"),
    "tree": ("", "", "switches=1@10"),
    "block": (
        "",
        "segment=1",
        "segment=2",
        "segment=2 spread-segments",
        "segment=1 consolidate-segments",
    ),
    "ring": ("", "segment=1", "segment=2"),
}
_WAYS = (
    (Verb.ALLOCATE, Way.OPTION),
    (Verb.ALLOCATE, Way.VARIABLE),
    (Verb.RUN, Way.OPTION),
    (Verb.FORECAST, Way.OPTION),
)
_SPREAD = defects.find("spread-job-of-gpus-per-task")
_JOBS_PER_NODE = 2


def features(layout: Generated) -> tuple[str, ...]:
    """What a release must have for it."""
    wanted = (_FEATURES.get(layout.fabric.plugin), layout.kind == "shard" and "shards")
    return tuple(each for each in wanted if each)


def fleet(chance: random.Random, version: Version, gres: str | None = None) -> Generated:
    while True:
        fabric = chance.choice([Fabric()] * 4 + [TREE, ISLANDS, BLOCKS, WIDE_BLOCKS, RINGS])
        kinds = [
            "gpu:2",
            "gpu:4",
            "gpu:a:4",
            "gpu:a:2,gpu:b:2",
            "gpu:a:2,shard:8",
            "gpu:a:2,mps:200",
        ]
        plain = Generated(gres or chance.choice(kinds), cores=4, keeps_gres=bool(gres))
        nodes, gpus = 8 if fabric.units else chance.randint(2, 5), len(plain.types)
        unit = chance.choice(["CR_Core", "CR_Core_Memory", "CR_Core_Memory", "CR_CPU_Memory"])
        layout = replace(
            plain,
            nodes=nodes,
            threads=chance.choice([1, 1, 2]),
            sockets=chance.choice([(), tuple(gpu % 2 for gpu in range(gpus))]),
            select=(unit, *chance.choice([[], [], ["CR_LLN"], ["CR_CORE_DEFAULT_DIST_BLOCK"]])),
            weights=chance.choice([(), (), tuple(chance.choices([1, 2, 3], k=nodes))]),
            fabric=fabric,
            scheduler=chance.choice(["", "", "", "bf_busy_nodes", "pack_serial_at_end"]),
            oversubscribes=not chance.randrange(8),
            links=not chance.randrange(4),
            logs=not chance.randrange(8),
        )
        if all(supports(version, feature) for feature in features(layout)):
            return layout


class Crowd:
    """Makes scenarios for one layout, of requests that it `may_ask`."""

    def __init__(
        self,
        layout: Generated,
        version: Version,
        chance: random.Random,
        may_ask: Callable[[Verb, Request], bool] = lambda verb, request: True,
    ) -> None:
        self._layout, self._version, self._chance = layout, version, chance
        self._may_ask = may_ask
        self._jobs = 0

    def scenario(self, length: int) -> list[Operation]:
        """It ends the jobs that it began. The driver passes over what acts on a refused job."""
        operations: list[Operation] = []
        jobs: list[Operation] = []
        while len(operations) < length:
            is_full = len(jobs) > _JOBS_PER_NODE * self._layout.nodes
            move = self._chance.randrange(10) if jobs else 9
            if is_full or move == 0:
                operations.append(_end(jobs.pop(self._chance.randrange(len(jobs)))))
            elif move == 1:
                operations += self._steps(self._chance.choice(jobs), len(operations))
            elif move == 2 and _can_shrink(jobs[-1], operations):
                place = Request({"drop": str(self._chance.randrange(4))})
                operations.append(Operation(Verb.SHRINK, jobs[-1].name, place))
            else:
                jobs.append(self._job(self._request()))
                operations += [*self._rehearsal(jobs[-1].request), jobs[-1]]
        return [*operations, *map(_end, jobs)]

    def _job(self, request: Request) -> Operation:
        self._jobs += 1
        return Operation(Verb.ALLOCATE, job_name(self._jobs - 1), request)

    def _rehearsal(self, request: Request) -> list[Operation]:
        """Now and then, a like request first, which ends at once or is only asked about."""
        equal = spellings.equal(request, self._layout.types, self._version)
        like = self._chance.choice([request, *equal, *spellings.less(request)])
        verb, way = self._chance.choice(_WAYS)
        if self._chance.randrange(2) or not self._is_allowed(verb, like):
            return []
        job = replace(self._job(like), verb=verb, way=way)
        return [job, _end(job)] if verb is Verb.ALLOCATE else [job]

    def _is_allowed(self, verb: Verb, request: Request) -> bool:
        is_too_new = request.has("spread-segments", "consolidate-segments") and not supports(
            self._version, "--spread-segments"
        )
        crashes = request.has("spread-job") and request.per_task and _SPREAD.affects(self._version)
        return (
            fits.is_legal(request) and self._may_ask(verb, request) and not (is_too_new or crashes)
        )

    def _request(self) -> Request:
        while True:
            nodes = min(self._layout.nodes, self._chance.choice([1, 1, 1, 2, 2, 3, 4]))
            minutes = TIME_STEP * self._chance.randint(1, 4)
            words = (self._size(nodes), self._gpus(nodes), self._amounts(), self._extra(nodes))
            request = Request.parse(" ".join([*words, f"time={minutes}"]))
            if self._is_allowed(Verb.ALLOCATE, request):
                return request

    def _size(self, nodes: int) -> str:
        pick = self._chance.choice
        tasks = pick(
            ["", "ntasks-per-node=1", "ntasks-per-node=2", f"ntasks={nodes + pick([0, 1, 2])}"]
        )
        if not self._layout.fabric.units and not self._chance.randrange(6):
            return pick(
                [f"nodes={nodes}-{min(nodes + 2, self._layout.nodes)}", f"ntasks={nodes + 1}"]
            )
        if not self._chance.randrange(20):
            tasks = f"ntasks={2 * nodes} distribution=plane=2"
        return f"nodes={nodes} {tasks}"

    def _gpus(self, nodes: int) -> str:
        pick, layout = self._chance.choice, self._layout
        if layout.kind and self._chance.randrange(2):
            each = total(parse_gres(layout.gres), layout.kind) // len(layout.types)
            return f"gres={layout.kind}:{max(1, each * pick([1, 1, 2, 3]) // 4)}"
        type_ = pick([None, *layout.types])
        prefix, count = f"{type_}:" if type_ else "", pick([1, 1, 1, 2, 2, 3])
        forms = [
            f"gres=gpu:{prefix}{count}",
            f"gpus-per-node={prefix}{count}",
            f"gpus={prefix}{nodes + pick([0, 1, 2, nodes])}",
            f"gpus-per-task={prefix}{pick([1, 1, 2])}",
        ]
        return pick([*forms, *forms, ""])

    def _amounts(self) -> str:
        pick = self._chance.choice
        cpus = pick(["", "", "cpus-per-task=2", "cpus-per-task=3", "cpus-per-gpu=2"])
        memory = pick(
            ["mem=500", "mem=3000", "mem-per-cpu=400", "mem-per-cpu=1000", "mem-per-gpu=1500"]
        )
        return f"{cpus} {memory * self._layout.select[0].endswith('Memory')}"

    def _extra(self, nodes: int) -> str:
        pick, layout = self._chance.choice, self._layout
        node = f"n{self._chance.randint(1, layout.nodes)}"
        extras = ["exclusive", f"exclude={node}", "distribution=block:block", "distribution=cyclic"]
        extras += [f"nodelist={node}"] * (layout.fabric.plugin in ("flat", "tree"))
        extras += ["gres-flags=enforce-binding"] * 3 * bool(layout.sockets)
        return f"{pick([*extras, *[''] * 8])} {pick(_SHAPING[layout.fabric.plugin]) * (nodes > 1)}"

    def _steps(self, job: Operation, number: int) -> Iterator[Operation]:
        """A few in a row, so that they contend, and then one in the place of the first."""
        asked = job.request.per_node + job.request.per_job
        if not asked or job.request.has("exclusive", "cpus-per-gpu", "mem-per-gpu", "mem-per-cpu"):
            return
        gres = replace(asked[0], count=1 if asked[0].name == "gpu" else -(-asked[0].count // 2))
        # Each has a whole core: on 22.05, a step that waits for the rest of one is not listed.
        cpus = f"cpus-per-task={self._layout.threads}"
        memory = "mem=100" * job.request.has("mem")
        for index in range(number, number + 3):
            if index == number + 2:
                yield Operation(Verb.END_STEP, f"{job.name}.{number}")
            nodes = self._chance.choice([1, job.request.number("nodes") or 1])
            size = f"nodes={nodes} ntasks={nodes} ntasks-per-node=1 {cpus}"
            request = Request.parse(f"gres={gres} {size} exact {memory}")
            yield Operation(Verb.START_STEP, f"{job.name}.{index}", request)


def disturbed(
    scenario: Sequence[Operation], verb: Verb, points: Collection[int]
) -> list[Operation]:
    """The scenario, and then again with a disturbance after each operation at these points."""
    again: list[Operation] = []
    for point, first in enumerate(scenario):
        operation = replace(first, name=f"re{first.name}")
        is_due, is_new = point in points, operation.verb is Verb.ALLOCATE
        if is_due and verb is Verb.REQUEUE and is_new:
            again += [replace(operation, verb=Verb.SUBMIT), Operation(verb, operation.job)]
        elif is_due and verb is Verb.SUSPEND:
            again += [
                operation,
                Operation(verb, operation.job),
                Operation(Verb.RESUME, operation.job),
            ]
        else:
            again += [operation, *[Operation(verb)] * (is_due and verb in RESTARTS)]
    return [*scenario, *again]


def _end(job: Operation) -> Operation:
    return Operation(Verb.CANCEL, job.name)


def _can_shrink(job: Operation, earlier: Sequence[Operation]) -> bool:
    """Once only: without a database, 22.05 takes no further update of the job."""
    has_shrunk = any(each.verb is Verb.SHRINK and each.name == job.name for each in earlier)
    # A node that an exclusive job gives up is busy until the scheduler's next pass. A job of named
    # nodes meets a known defect, which no later refusal could be traced to.
    is_spared = job.request.has("exclusive", "nodelist")
    return job.request.number("nodes") > 1 and not (has_shrunk or is_spared)
