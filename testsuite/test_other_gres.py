"""Other GRES: those that are only counted, never used up, or only given on request."""

import pytest

from atf import NodeShape, Refused, Shape, needs
from atf.slurm import queries

from .support import INVALID_GRES, NO_STEP, NO_SUCH_NODE, OVERLAP, is_refused, sandbox_of

pytestmark = needs(
    gpus=0,
    shape=sandbox_of(
        "gpu:2,bandwidth:4K,licence:no_consume:1",
        "Name=gpu File={dev}/gpu[0-1]",
        "Name=bandwidth Count=4K Flags=CountOnly",
    ),
)


def counted(node):
    """A GRES of the node that is neither a GPU nor a share of one, and is used up."""
    return next((item for item in node.other_gres if item.count > 1 and not item.no_consume), None)


def never_used_up(node):
    return next((item for item in node.other_gres if item.no_consume), None)


def explicit(node):
    flagged = (
        item for item in node.record.gres if "explicit" in (node.gres_flags(item.name) or ())
    )
    return next(flagged, None)


with_counted = needs(having={"a counted GRES besides GPUs": counted})


@with_counted
@needs(jobs=3)
def test_counted_gres_is_used_up_and_comes_back(launch, cluster, node):
    """Jobs run until a GRES's count is used up, and the next waits for one of them."""
    gres = counted(node)
    most = launch(gres=f"{gres.name}:{gres.count - 1}", node=node)
    assert most.allocation.other == {gres.name: gres.count - 1}
    last = cluster.srun(gres=f"{gres.name}:1", node=node).started()

    extra = cluster.srun(gres=f"{gres.name}:1", node=node)
    assert extra.is_waiting()

    last.release()
    assert extra.allocation.other == {gres.name: 1}


@with_counted
def test_more_of_a_counted_gres_than_the_node_has_is_refused(launch, node):
    """The count is a limit for a single job too."""
    gres = counted(node)
    with pytest.raises(Refused, match=NO_SUCH_NODE):
        launch(gres=f"{gres.name}:{gres.count + 1}", node=node).started()


@with_counted
def test_step_of_more_of_a_counted_gres_than_its_job_is_refused(allocate, node):
    """A step stays within its job's count."""
    name = counted(node).name
    with pytest.raises(Refused, match=NO_STEP):
        allocate(gres=f"{name}:1", node=node).step(gres=f"{name}:2").started()


@needs(
    having={"a GRES of 1024 or more": lambda node: counted(node) and counted(node).count >= 1024}
)
def test_count_suffix_is_a_power_of_1024(launch, node):
    """1K of a GRES is 1024 of it."""
    name = counted(node).name

    assert launch(gres=f"{name}:1K", node=node).allocation.other == {name: 1024}


_POWERS = {"mega": "M", "giga": "G", "tera": "T", "peta": "P"}


@needs(
    shape=sandbox_of(
        ",".join(f"{name}:3{suffix}" for name, suffix in _POWERS.items()),
        *(f"Name={name} Count=3{suffix} Flags=CountOnly" for name, suffix in _POWERS.items()),
    ),
    sandbox="counts with each suffix",
)
def test_larger_suffixes_are_the_next_powers(cluster, node):
    """M, G, T and P count the same in the files, in the node's record and in a request."""
    job = cluster.salloc(gres=",".join(f"{name}:2{suffix}" for name, suffix in _POWERS.items()))

    units = {name: 1024**power for power, name in enumerate(_POWERS, 2)}
    assert {item.name: item.count / 3 for item in node.record.gres} == units
    assert {name: count / 2 for name, count in job.allocation.other.items()} == units


@needs(jobs=2, having={"a no_consume GRES": never_used_up})
def test_no_consume_gres_is_never_used_up(launch, cluster, node):
    """Any number of jobs can each have all of a no_consume GRES."""
    gres = never_used_up(node)
    options = {"gres": f"{gres.name}:{gres.count}", "node": node}
    jobs = [launch(**options).started(), cluster.srun(**options).started()]

    assert [job.state for job in jobs] == ["RUNNING", "RUNNING"]


@pytest.mark.parametrize("asked", [False, True], ids=["unasked", "asked"])
@needs(
    alone=True,
    features=("Flags=explicit",),
    shape=sandbox_of("fpga:2", "Name=fpga File={dev}/fpga[0-1] Flags=explicit"),
    having={"a GRES with Flags=explicit": explicit},
)
def test_exclusive_job_gets_explicit_gres_only_on_request(launch, node, asked):
    """--exclusive leaves out a GRES with Flags=explicit, unless the job names it."""
    name = explicit(node).name
    job = launch(exclusive=True, gres=f"{name}:1" if asked else None, node=node)

    has_it = job.allocation.gpus if name == "gpu" else job.allocation.other.get(name)
    assert bool(has_it) == asked


def test_unknown_gres_is_refused(launch, node):
    """A GRES that is not in GresTypes is refused at submission."""
    with pytest.raises(Refused, match=INVALID_GRES):
        launch(gres="no_such_gres:1", node=node).started()


@pytest.mark.parametrize("gres", ["fpga:1", "disk:fast:1", "Tape:1"])
@needs(
    shape=sandbox_of(
        "fpga:2,disk:fast:2,Tape:2",
        "Name=fpga File={dev}/fpga[0-1]",
        "Name=disk Type=fast Count=2",
        "Name=Tape Count=2",
    ),
    sandbox="GRES with a file, with a type, and with a capital",
)
@OVERLAP
def test_other_gres_is_shown_as_used_and_comes_back(cluster, node, gres):
    """The node counts it while a job has it, steps that overlap share it, and arrays run on."""
    name = gres.partition(":")[0].lower()

    def used():
        items = queries.nodes(cluster.slurm)[node.name].gres_used
        return sum(item.count for item in items if item.name.lower() == name)

    jobs = cluster.array(3, gres=gres, node=node)
    for step in [jobs[0].step(gres=gres, overlap=True) for _ in "ab"]:
        step.started()
    jobs[1].started()
    assert (used(), jobs[2].has_run) == (2, False)

    for job in jobs:
        job.release()
    assert used() == 0


@needs(
    shape=Shape((NodeShape(1, "gpu:2"), NodeShape(1, "disk:2", gres_conf=["Name=disk Count=2"]))),
    sandbox="nodes with different kinds of GRES",
)
def test_node_shows_the_use_of_its_own_gres_only(cluster, known_defect):
    """GresUsed names no GRES that only other nodes have."""
    used = queries.nodes(cluster.slurm)["n1"].fields["GresUsed"]

    known_defect("node-lists-foreign-gres", shows=used == "gpu:0,disk:0")
    assert used == "gpu:0"


def updated(cluster, gres):
    """What the node has after an administrator has tried to give it this."""
    cluster.history.note(argv := ["scontrol", "update", "NodeName=live1", f"Gres={gres}"])
    cluster.slurm.run(argv)
    return {item.name: item.count for item in queries.nodes(cluster.slurm)["live1"].gres}


def changing(gres):
    """Sandboxes are reused by shape, so each of these tests has another."""
    lines = ("Name=gpu File={dev}/gpu[0-1]", "Name=bandwidth Count=8 Flags=CountOnly")
    return needs(shape=sandbox_of(gres, *lines, prefix="live"), sandbox="it changes a node's GRES")


@changing("gpu:2,bandwidth:8")
def test_count_without_files_can_be_changed_on_a_running_node(cluster):
    """After `scontrol update`, jobs can have the new count and no more."""
    assert updated(cluster, "gpu:2,bandwidth:3") == {"gpu": 2, "bandwidth": 3}

    assert cluster.salloc(gres="gpu:1,bandwidth:3").allocation.other == {"bandwidth": 3}
    assert is_refused(cluster.salloc(gres="bandwidth:4"), NO_SUCH_NODE)


@changing("bandwidth:8,gpu:2")
def test_count_of_gpus_can_be_changed_to_zero_only(cluster):
    """Any other count takes a restart. Without GPUs, the node is given no GPU job."""
    assert updated(cluster, "bandwidth:8,gpu:1") == {"gpu": 2, "bandwidth": 8}
    assert updated(cluster, "bandwidth:8,gpu:0").get("gpu", 0) == 0

    assert is_refused(cluster.salloc(gres="gpu:1"), f"{NO_SUCH_NODE}|{INVALID_GRES}")
