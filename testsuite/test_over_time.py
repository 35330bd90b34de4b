"""Over time: jobs keep their GPUs, and nobody else gets them, whatever is done to the daemons."""

import pytest

from atf import NodeShape, Shape, Wrong, needs
from atf.explore import commands
from atf.rules import counts
from atf.slurm import queries
from atf.slurm.records import JobRecord

from .support import (
    NO_STEP,
    NO_SUCH_NODE,
    case,
    devices_by_node,
    edit,
    is_refused,
    sandbox_of,
    scontrol,
    sockets_of,
    soon,
)

BOUND = ("Name=gpu File={dev}/gpu0 Cores=0-2", "Name=gpu File={dev}/gpu1 Cores=3-5")
ACTS = {
    "restart": lambda control: control.restart_controller(),
    "takeover": lambda control: control.restart_controller("-R"),
    "reconfigure": lambda control: control.reconfigure(),
    "nodes": lambda control: control.restart_all(),
}


def mixed_site(kind):
    """A node for each way in which the controller keeps count of devices."""
    nodes = (
        NodeShape(1, "gpu:2"),
        NodeShape(1, "gpu:a:1,gpu:b:1"),
        NodeShape(1, f"gpu:2,{kind}:8", sockets=2, gres_conf=(*BOUND, f"Name={kind} Count=8")),
        NodeShape(1, f"gpu:a:2,{kind}:8"),
    )
    return Shape(nodes)


def after(act, kind):
    return case(ACTS[act], id=f"{act}-{kind}", shape=mixed_site(kind), **{kind: True})


def perform(cluster, act):
    """Returns the nodes' records afterwards. Fails the test if a running job did not survive."""
    running = [job for job in cluster.group.jobs if job.has_run]
    act(cluster.provider.control)
    records = cluster.provider.control.wait_until_registered()
    if lost := [f"{job} is {job.state}" for job in running if job.state != "RUNNING"]:
        cluster.group.abandon()  # or their end would pass for a disturbance from outside
        raise Wrong(f"running jobs did not survive: {', '.join(lost)}")
    return records


@pytest.mark.parametrize(
    "act", [after("restart", "shard"), after("reconfigure", "shard"), after("nodes", "mps")]
)
@needs(sandbox="it restarts the daemons")
def test_jobs_keep_their_devices_and_others_wait_for_them(cluster, act):
    """Running jobs and steps outlive a restart. Only what was free before is free after it."""
    nodes = list(cluster.nodes.values())
    asked = [f"{node.sharing}:4" if node.sharing else "gpu:1" for node in nodes]
    jobs = [cluster.sbatch(gres=gres, node=node) for gres, node in zip(asked, nodes, strict=True)]
    for step in [job.step() for job in jobs]:
        step.started()
    before = queries.nodes(cluster.slurm)

    now = perform(cluster, act)

    assert [job.record.allocations for job in jobs] == [job.allocations for job in jobs]
    lost = counts.remembered([*before.values()], [*now.values()], cluster.history.holds)
    assert list(map(str, lost)) == []
    others = [cluster.salloc(gres="gpu:1", node=node).started() for node in nodes]
    heirs = [cluster.sbatch(gres=gres, node=node) for gres, node in zip(asked, nodes, strict=True)]
    assert [heir.is_waiting() for heir in heirs] == [True] * len(heirs)

    for job in jobs:
        job.release()
    assert [heir.devices for heir in heirs] == [job.devices for job in jobs]
    assert [other.state for other in others] == ["RUNNING"] * len(others)


@needs(shape=sandbox_of("gpu:a:1,gpu:b:1"), sandbox="it restarts the controller")
def test_step_that_outlives_a_restart_gives_its_gpus_back(cluster, node, known_defect):
    """The controller still knows a step's GPUs by their type, and frees them for the next step."""
    job = cluster.salloc(gres="gpu:a:1,gpu:b:1", node=node)
    first = job.step(gres="gpu:b:1").started()
    perform(cluster, ACTS["restart"])
    first.release()

    second = job.step(gres="gpu:b:1")
    waits = second.is_waiting()
    known_defect("restart-strands-typed-step", shows=waits)
    assert not waits


@needs(
    shape=Shape(
        (NodeShape(1, "gpu:2", sockets=2, gres_conf=BOUND, settings={"State": "IDLE"}),),
        {"SelectTypeParameters": "CR_Core"},
    ),
    sandbox="it restarts the controller",
)
def test_job_that_comes_right_after_a_restart_gets_its_gpu(cluster, node, known_defect):
    """A node of State=IDLE takes jobs before it has reported. They get their GPU and its cores."""
    cluster.provider.control.restart_controller()
    options = ["--gres=gpu:1", "--ntasks=3", "--gres-flags=enforce-binding"]
    cluster.history.note(argv := ["salloc", *options, "scontrol", "-d", "show", "job"])
    shown = cluster.slurm.run(argv)
    cluster.provider.control.wait_until_registered()
    assert shown.ok, shown.stderr
    given = JobRecord.parse_all(shown.stdout)[-1].allocations[node.name]
    gpus, sockets = given.gpus, sockets_of(given, node)

    # Only if it shows: on a slow machine the node may have been first.
    if not gpus:
        known_defect("early-job-gets-no-gpu", shows=True)
    if sockets == [0, 1]:
        known_defect("early-job-ignores-cores", shows=True)
    assert [*gpus] == sockets


@pytest.mark.parametrize(
    "exposed",
    [
        case(True, id="shares-without-a-type", shape=sandbox_of("gpu:a:2,mps:200")),
        case(
            False,
            id="type-in-gres-conf-only",
            shape=sandbox_of("gpu:2", "Name=gpu Type=a File={dev}/gpu[0-1]"),
        ),
    ],
)
@needs(sandbox="it restarts the controller as a backup would start")
def test_node_stays_in_service_through_a_takeover(cluster, node, exposed, known_defect):
    """A controller that takes the whole saved state, as a backup does, keeps its nodes."""
    trouble = perform(cluster, ACTS["takeover"])[node.name].trouble

    if exposed:
        known_defect("takeover-invalidates-node", shows="but not configured" in (trouble or ""))
    assert trouble is None
    assert cluster.srun(gres="gpu:2", node=node).devices == (0, 1)


ONE_IS_MISSING = NodeShape(1, "gpu:a:2,shard:8", gres_conf=["Name=gpu Type=a File={dev}/gpu0"])


@needs(
    shape=Shape((NodeShape(1, "gpu:a:2,shard:8"), ONE_IS_MISSING)),
    shard=True,
    sandbox="a faulty node that is mended",
)
def test_node_that_comes_back_from_being_invalid_has_all_its_devices(cluster, known_defect):
    """A node that lacked a GPU is mended and resumed. Then its shares are spread over both."""
    assert "count reported lower" in cluster.nodes["n2"].record.trouble
    edit(cluster, "gres.conf", "/gpu0\n", "/gpu[0-1]\n")
    cluster.provider.control.restart_node("n2")
    scontrol(cluster, "update", "NodeName=n2", "State=RESUME")

    show = ["srun", "--immediate", "--nodelist=n2", "--gres=shard:4", "printenv", "SLURM_STEP_GPUS"]
    assert soon(lambda: not queries.nodes(cluster.slurm)["n2"].trouble)
    first = cluster.salloc(gres="shard:4", node="n2").allocation.devices
    second = cluster.slurm.run(show).stdout.split()

    known_defect("mended-node-keeps-wrong-shares", shows=(first, second) == ((0,), ["0"]))
    assert (first, second) in (((0,), ["1"]), ((1,), ["0"]))


HALF_A_SOCKET = NodeShape(1, "gpu:2", gres_conf=["Name=gpu File={dev}/gpu[0-1] Cores=0-1"])


def beside_a_sound_node(faulty):
    return needs(
        shape=Shape((NodeShape(1, "gpu:2"), faulty)),
        features=("the rule that Cores= is whole sockets",),
        sandbox="a node whose Cores= is wrong",
    )


@beside_a_sound_node(HALF_A_SOCKET)
def test_controller_outlives_a_job_that_is_tried_on_an_invalid_node(cluster):
    """A job that fits no sound node is tried on the others too, and is refused."""
    cluster.history.note(argv := ["sbatch", "--gpus=5", "--wrap=true"])

    assert NO_SUCH_NODE in cluster.slurm.run(argv).stderr


@beside_a_sound_node(
    NodeShape(
        1,
        "gpu:2",
        sockets=2,
        gres_conf=["Name=gpu File={dev}/gpu0 Cores=0-1", BOUND[1]],
        settings={"RestrictedCoresPerGPU": "1"},
    )
)
def test_restricted_cores_do_not_make_a_faulty_node_valid(cluster, known_defect):
    """A node whose Cores= is wrong takes no jobs, whatever else is set for it."""
    states = cluster.nodes["n2"].record.states

    known_defect("restricted-cores-hide-invalid-node", shows=states == {"IDLE"})
    assert "INVALID_REG" in states


@beside_a_sound_node(HALF_A_SOCKET)
def test_invalid_node_stays_invalid_until_it_is_mended(cluster, known_defect):
    """A node whose Cores= is wrong does not look sound just because slurmd starts again."""
    cluster.provider.control.restart_node("n2")

    states = queries.nodes(cluster.slurm)["n2"].states
    known_defect("invalid-node-looks-mended", shows=states == {"IDLE", "DRAIN"})
    assert "INVALID_REG" in states


# Sandboxes are reused by shape, so one whose files are edited has a shape of its own.
@needs(shape=sandbox_of("gpu:a:2", prefix="retyped"), sandbox="it changes a node's type of GPU")
def test_new_type_takes_effect_with_a_restart(cluster, node, known_defect):
    """Once both files name another type, jobs can ask for that one, and no longer for the old."""
    edit(cluster, "slurm.conf", "gpu:a:2", "gpu:b:2")
    edit(cluster, "gres.conf", "Type=a", "Type=b")

    record = perform(cluster, ACTS["nodes"])[node.name]

    known_defect("new-gpu-type-ignored", shows=record.fields["Gres"] == "gpu:a:2")
    assert (record.trouble, record.fields["Gres"]) == (None, "gpu:b:2")
    ask = ["srun", "--immediate", "printenv", "SLURM_STEP_GPUS"]
    assert cluster.slurm.run([*ask[:2], "--gres=gpu:b:2", *ask[2:]]).stdout == "0,1\n"
    assert not cluster.slurm.run([*ask[:2], "--gres=gpu:a:1", *ask[2:]]).ok


@needs(shape=sandbox_of("gpu:2", prefix="shrunk"), sandbox="it takes a GPU from a node")
def test_new_count_takes_effect_with_a_restart(cluster, node):
    """Once both files name a GPU fewer, the node is in service with those that are left."""
    edit(cluster, "slurm.conf", "gpu:2", "gpu:1")
    edit(cluster, "gres.conf", "gpu[0-1]", "gpu0")

    record = perform(cluster, ACTS["nodes"])[node.name]

    assert (record.trouble, record.fields["Gres"]) == (None, "gpu:1")


@needs(shape=sandbox_of("gpu:2", count=3), sandbox="it takes a node from a running job")
def test_steps_keep_their_gpus_when_their_job_shrinks(cluster, known_defect):
    """A step on the nodes that are left goes on holding its GPUs, and gives them back."""
    job = cluster.salloc(gres="gpu:2", nodes=3, ntasks_per_node=2)
    asked = {"gres": "gpu:1", "cpus": 1, "nodes": 2, "nodelist": "n1,n3"}
    first = job.step(**asked).started()

    cluster.history.note(argv := commands.shrink(job.id, ["n1", "n3"]))
    assert cluster.slurm.run(argv, cwd=cluster.provider.path).ok  # it leaves two scripts there

    job.step(**asked).started()
    first.release()
    third = job.step(**asked)

    is_held_off = is_refused(third, NO_STEP) or third.is_waiting()
    known_defect("shrinking-strands-gpus-of-step", shows=is_held_off)
    assert devices_by_node(third.tasks) == devices_by_node(first.tasks)
