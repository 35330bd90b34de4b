"""Reservations: GPUs that are set aside go to the reservation's jobs, and to no others."""

import getpass

import pytest

from atf import NodeShape, Shape, needs
from atf.cluster.shape import SLURMDBD
from atf.slurm import queries

from .support import edit, is_refused, scontrol

BOUND = ("Name=gpu File={dev}/gpu0 Cores=0-5", "Name=gpu File={dev}/gpu1 Cores=0-5")
# Only what is accounted can be reserved.
SITE = Shape(
    (
        NodeShape(1, "gpu:2"),
        NodeShape(1, "gpu:2", gres_conf=BOUND),
        NodeShape(1, "gpu:a:2"),
        NodeShape(1, "gpu:2", gres_conf=["Name=gpu File={dev}/gpu[0-1] Cores=0-5"]),
    ),
    {"AccountingStorageType": SLURMDBD, "AccountingStorageTRES": "gres/gpu,gres/gpu:a"},
)

pytestmark = needs(shape=SITE, features=("GRES in reservations",), sandbox="it makes reservations")


def granted(cluster, **where):
    """A job of one GPU, if it can start at once."""
    job = cluster.salloc(gres="gpu:1", immediate=True, **where)
    return None if is_refused(job, "busy|not available") else job


def reservation(node, tres):
    """For scontrol: sets one GPU and two cores of a node aside, from now on."""
    owner = ("ReservationName=mine", f"Users={getpass.getuser()}")
    amounts = (f"Nodes={node}", "CoreCnt=2", f"TRES={tres}")
    return "create", "reservation", *owner, "StartTime=now", "Duration=60", *amounts


@pytest.fixture
def reserve(cluster):
    """Makes a reservation, which ends with the test."""
    yield lambda node, tres="gres/gpu=1": scontrol(cluster, *reservation(node, tres))
    cluster.group.abandon()
    cluster.slurm.run(["scontrol", "delete", "ReservationName=mine"])


@pytest.mark.parametrize(
    ("name", "tres"),
    [
        pytest.param("n1", "gres/gpu=1", id="plain"),
        pytest.param("n2", "gres/gpu=1", id="cores"),
        pytest.param("n4", "gres/gpu=1", id="cores-on-one-line"),
        pytest.param("n3", "gres/gpu=1", id="typed"),
        pytest.param("n3", "gres/gpu:a=1", id="by-type"),
    ],
)
def test_reserved_gpu_goes_to_the_reservation_alone(cluster, reserve, name, tres, known_defect):
    """Of a node's two GPUs, jobs outside the reservation get one, and jobs inside it the other."""
    reserve(name, tres)
    outsiders = []
    while len(outsiders) < 2 and (job := granted(cluster, node=name)):
        outsiders.append(job)

    if "gpu:a" in tres:
        known_defect("typed-gpu-reservation-ignored", shows=len(outsiders) == 2)
    elif name in ("n3", "n4"):
        known_defect("gpu-reservation-blocks-others", shows=not outsiders)
    assert len(outsiders) == 1
    assert granted(cluster, reservation="mine"), "the reservation's own job does not start"


def test_reservation_keeps_its_gpu_through_a_restart(cluster, reserve):
    """The controller stays up, and a job in the reservation gets its GPU."""
    reserve("n2")
    cluster.provider.control.restart_all()

    assert granted(cluster, reservation="mine")


def test_reservation_keeps_its_gpu_when_a_node_is_added(cluster, reserve, known_defect):
    """A new node renumbers the others. The same GPU stays reserved."""
    reserve("n2")
    added = "NodeName=added State=FUTURE\n"
    edit(cluster, "slurm.conf", "NodeName=n1", f"{added}NodeName=n1")
    cluster.provider.control.restart_all()

    both = cluster.salloc(gres="gpu:2", immediate=True, node="n2")
    refused = is_refused(both, "busy")
    cluster.group.finish()
    edit(cluster, "slurm.conf", added, "")
    cluster.provider.control.restart_all()

    known_defect("added-node-moves-gpu-reservation", shows=not refused)
    assert refused


def test_gpus_that_jobs_are_using_cannot_be_reserved_for_now(cluster, reserve, known_defect):
    """A reservation that would begin at once is refused while a job has the GPUs."""
    assert granted(cluster, node="n2")
    assert granted(cluster, node="n2")

    result = cluster.slurm.run(["scontrol", *reservation("n2", "gres/gpu=1")])

    is_reserved = "mine" in queries.reservations(cluster.slurm)
    known_defect("reservation-takes-busy-gpus", shows=is_reserved)
    assert not is_reserved
    assert "Requested nodes are busy" in result.stdout + result.stderr
