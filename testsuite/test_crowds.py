"""Crowded clusters: what fits starts, in a place that it may have, however it is asked for.

The scenarios are generated, always the same, by `atf.explore.crowds`. The rules judge them.
"""

import random
from dataclasses import replace
from functools import partial

import pytest

from atf import defects, needs
from atf.cluster.request import Request
from atf.explore import crowds, spellings
from atf.explore.layout import Generated
from atf.explore.operations import Operation, Verb, Way, job_name
from atf.slurm import queries
from atf.slurm.version import Version

from .scenarios import operations, played
from .support import case, scontrol, soon

pytestmark = needs(sandbox="knowing every job on the cluster")

_FOUR = Generated("gpu:4", 4, cores=4, select=("CR_Core_Memory",))
_BOUND = replace(_FOUR, sockets=(0, 0, 1, 1))
_EIGHT = replace(_FOUR, nodes=8)
_SHARDS = replace(_FOUR, gres="gpu:a:2,shard:8", nodes=3, sockets=(0, 1))
FLEETS = {
    "flat": _FOUR,
    "bound": _BOUND,
    "types": replace(_BOUND, gres="gpu:a:2,gpu:b:2", sockets=(0, 1, 0, 1), threads=2),
    "packed": replace(_FOUR, threads=2, select=("CR_Core", "CR_CORE_DEFAULT_DIST_BLOCK")),
    "weights": replace(_FOUR, nodes=5, weights=(2, 3, 1, 2, 1), select=("CR_CPU_Memory",)),
    "least-loaded": replace(_FOUR, select=("CR_Core_Memory", "CR_LLN")),
    "busy-first": replace(_FOUR, scheduler="bf_busy_nodes"),
    "serial-last": replace(_FOUR, gres="gpu:a:4", scheduler="pack_serial_at_end"),
    "oversubscribed": replace(_BOUND, nodes=2, select=("CR_Core",), oversubscribes=True),
    "linked": replace(_BOUND, links=True, logs=True),
    "shards": _SHARDS,
    "logged-shards": replace(_SHARDS, nodes=2, logs=True),
    "mps": replace(_FOUR, gres="gpu:a:2,mps:200", nodes=3),
    "tree": replace(_EIGHT, fabric=crowds.TREE),
    "islands": replace(_EIGHT, fabric=crowds.ISLANDS, weights=(1, 2, 2, 1, 1, 1, 2, 1)),
    "blocks": replace(_EIGHT, fabric=crowds.BLOCKS),
    "wide-blocks": replace(_EIGHT, fabric=crowds.WIDE_BLOCKS, weights=(2, 1, 1, 2, 1, 1, 1, 2)),
    "rings": replace(_EIGHT, fabric=crowds.RINGS),
}


def on(layout, *values, id):
    return case(layout, *values, id=id, shape=layout.shape(), features=crowds.features(layout))


def is_sure(layout, version, verb, request):
    """Whether no release is known to get it wrong: a scenario ends at the first that does."""
    nodes, segment = request.number("nodes"), request.number("segment")
    is_plain = layout in (_FOUR, _BOUND, FLEETS["linked"])
    is_least_loaded = nodes == 1 and "CR_LLN" in layout.select
    mixes_uses = layout.kind and request.names_gres and not request.shares
    return not (
        request.has_flag("enforce-binding")
        or request.has("spread-job")
        or request.options.get("distribution") == "plane=2"
        # Totals, which Slurm has to share out among nodes.
        or (request.has("gpus") and (nodes < 2 or request.has("cpus-per-gpu", "mem-per-gpu")))
        or ((request.has("gpus") or (request.has("ntasks") and nodes != 1)) and not is_plain)
        or (request.has("nodelist") and nodes != 1 and request.has("ntasks", "gpus"))
        or (verb is Verb.FORECAST and (request.has("nodelist") or mixes_uses))
        or (verb is Verb.RUN and any(item.type for item in request.per_task))
        or (segment and (request.per_task or (layout.fabric.plugin == "ring" and nodes > segment)))
        or (mixes_uses and defects.find("first-sharer-frees-gpu").affects(version))
        or (is_least_loaded and defects.find("one-node-job-takes-first-node").affects(version))
        or (version < Version(23, 11) and request.has("nodelist") and nodes != 1)
        or (version < Version(22, 5) and (request.per_task or verb is Verb.FORECAST))
    )


@pytest.mark.parametrize("layout", [on(layout, id=name) for name, layout in FLEETS.items()])
def test_job_that_has_a_place_starts_in_a_right_one(cluster, layout):
    """Beside other jobs, it has what is due, on nodes that topology, Weight and load allow."""
    chance = random.Random(str(layout))
    may_ask = partial(is_sure, layout, cluster.version)
    crowd = crowds.Crowd(layout, cluster.version, chance, may_ask)

    events = played(cluster, [each for _ in range(2) for each in crowd.scenario(50)])

    jobs = [event for event in events if event.operation.verb is Verb.ALLOCATE]
    assert {bool(job.refusal) for job in jobs} == {True, False}


@pytest.mark.parametrize(
    "size", ["nodes=1 ntasks=2 cpus-per-task=2", "nodes=2 ntasks-per-node=2 cpus-per-task=1"]
)
@needs(shape=replace(_BOUND, gres="gpu:a:4", nodes=2).shape())
def test_each_option_for_the_same_gpus_gets_the_same(cluster, size):
    """--gres, --gpus and the options per node and per task agree, with the only type or without."""
    first = Request.parse(f"gres=gpu:2 mem-per-gpu=500 {size}")
    alike = [first, *spellings.equal(first, ["a"], cluster.version)]
    scenario = operations("allocate other gres=gpu:1 nodes=2 mem=100")
    for number, request in enumerate(alike):
        name = job_name(number)
        scenario += [Operation(Verb.ALLOCATE, name, request), Operation(Verb.CANCEL, name)]

    events = played(cluster, scenario)

    gpus = {len(given.gpus) for event in events[1:] for given in event.allocations}
    assert gpus == {2}


_WAYS = [
    (Verb.ALLOCATE, Way.OPTION),
    (Verb.ALLOCATE, Way.VARIABLE),
    (Verb.RUN, Way.OPTION),
    (Verb.RUN, Way.VARIABLE),
    (Verb.SUBMIT, Way.OPTION),
    (Verb.SUBMIT, Way.VARIABLE),
    (Verb.SUBMIT, Way.DIRECTIVE),
]


each_option = pytest.mark.parametrize(
    "asked",
    [
        "gres=gpu:2 ntasks=2 gres-flags=enforce-binding gpu-freq=low mem-per-gpu=300",
        "gpus=2 ntasks=2 cpus-per-gpu=2 mem=100",
        "gpus-per-node=2 ntasks=2 gpu-bind=single:1 mem=100",
        "gpus-per-task=1 ntasks=2 mem=100",
        "ntasks-per-gpu=2 ntasks=4 mem=100",
        case(
            "tres-per-task=gres/gpu:2 ntasks=2 tres-bind=gres/gpu:per_task:2 mem=100",
            id="tres-per-task",
            features=("--tres-bind",),
        ),
    ],
    ids=lambda asked: asked.partition("=")[0],
)


@each_option
@needs(shape=replace(_BOUND, gres="gpu:a:4", nodes=2).shape())
def test_request_gets_the_same_however_it_is_handed_in(cluster, asked):
    """By option, input variable or #SBATCH, and by salloc, srun or sbatch: one grant and record."""
    request, scenario = Request.parse(f"{asked} nodes=1"), []
    for number, (verb, way) in enumerate(_WAYS):
        name = job_name(number)
        scenario += [Operation(verb, name, request, way=way), Operation(Verb.CANCEL, name)]

    events = played(cluster, scenario)

    assert len([event for event in events if event.allocations]) == len(_WAYS)


@each_option
@needs(shape=replace(_BOUND, gres="gpu:a:4", nodes=2).shape())
def test_request_is_kept_whole_while_it_waits(cluster, asked, known_defect):
    """Each element of an array that waits through a reconfiguration gets what a single job gets."""
    options = Request.parse(f"{asked} nodes=1").options
    single = cluster.sbatch(**options)
    elements = cluster.array(2, hold=True, **options)
    due = amounts(single)
    single.release()
    queries.queue(cluster.slurm)  # which avoids the known defect new-array-crashes-reconfiguration

    cluster.provider.control.reconfigure()
    scontrol(cluster, "release", elements[0].id.partition("_")[0])

    soon(lambda: elements[1].state == "RUNNING" or elements[1].record.reason == "BadConstraints")
    # In 23.11 and 24.05, the reconfiguration cures these two.
    if "ntasks-per-gpu" in options and cluster.version >= (24, 11):
        fields = elements[1].record.fields
        is_cut = (fields["Reason"], fields["NumTasks"]) == ("BadConstraints", "2")
        known_defect("held-ntasks-per-gpu-never-starts", shows=is_cut)
    given = [amounts(each) for each in elements]
    if "ntasks-per-gpu" in options and cluster.version < (23, 11):
        known_defect("held-ntasks-per-gpu-loses-tasks", shows=given == [(*due[:3], [1, 1])] * 2)
    assert given == [due, due]


def amounts(job):
    given = job.allocation
    return (
        len(given.gpus),
        len(given.cpus),
        given.memory,
        sorted(len(t.devices) for t in job.work()),
    )


# Each job finds the cluster as the operations before it have left it.
_WHOLE_GPUS = """
allocate A gres=gpu:3 nodes=2 ntasks-per-node=2 mem=3000
start_step A.1 gres=gpu:2 nodes=2 ntasks=2 cpus-per-task=1 mem=100 exact
start_step A.2 gres=gpu:2 nodes=1 ntasks=1 cpus-per-task=1 mem=100 exact
end_step A.1
shrink A
allocate B gres=gpu:2 nodes=2 mem=100
allocate C gres=gpu:4 nodes=1 mem=6000
cancel A
allocate D gres=gpu:4 nodes=1 mem=8000
cancel C
cancel D
"""
_SHARED_GPUS = """
allocate A gres=shard:3 nodes=1 nodelist=n1 ntasks=2 mem=500
allocate B gres=gpu:1 nodes=1 nodelist=n1 mem=500
allocate C gres=shard:2 nodes=1 nodelist=n1 mem=500
cancel B
allocate D gres=shard:4 nodes=1 nodelist=n1 mem=500
cancel A
allocate E gres=gpu:1 nodes=1 nodelist=n1 mem=500
cancel D
cancel E
"""


@pytest.mark.parametrize("disturbance", crowds.DISTURBANCES, ids=lambda verb: verb.name.lower())
@pytest.mark.parametrize(
    ("layout", "text"),
    [
        on(replace(_BOUND, nodes=2), _WHOLE_GPUS, id="gpus"),
        on(replace(_SHARDS, nodes=1), _SHARED_GPUS, id="shards"),
    ],
)
def test_disturbed_run_ends_like_an_undisturbed_one(cluster, layout, text, disturbance):
    """A restart, reconfiguration, suspension or requeue along the way changes no later answer."""
    scenario = operations(text)
    # After a restart, the nodes take five seconds to report.
    points = range(1, len(scenario) - 2, 3 if disturbance is Verb.RESTART else 1)

    events = played(cluster, crowds.disturbed(scenario, disturbance, points))

    assert disturbance in {event.operation.verb for event in events}
    refused = [event.operation.name for event in events if event.refusal]
    assert len(refused) == 2 * len({name.removeprefix("re") for name in refused}) > 0
