"""Limits: every GRES that a job would get counts against them, and nothing else does."""

import contextlib

import pytest

from atf import NodeShape, Shape, Wrong, needs
from atf.cluster.shape import SLURMDBD

NODES = NodeShape(
    gres="gpu:a:2,gpu:b:2,disk:fast:4,disk:slow:4,Tape:2",
    gres_conf=(
        "Name=gpu Type=a File={dev}/gpu[0-1]",
        "Name=gpu Type=b File={dev}/gpu[2-3]",
        "Name=disk Type=fast Count=4",
        "Name=disk Type=slow Count=4",
        "Name=Tape Count=2",
    ),
)
SETTINGS = {
    "AccountingStorageType": SLURMDBD,
    "AccountingStorageTRES": "gres/gpu,gres/disk,gres/Tape",
    "AccountingStorageEnforce": "associations,limits,qos",
}
LIMITS = {"two": "gres/gpu=2", "six": "gres/gpu=6", "disks": "gres/disk=5"}
ACCOUNTS = (
    *(f"add qos {name} MaxTRESPerJob={limit}" for name, limit in LIMITS.items()),
    "add account all",
    f"add user {{user}} Account=all QOS=normal,{','.join(LIMITS)} DefaultQOS=normal",
)
OVER_THE_LIMIT = "QOSMaxGRESPerJob"

pytestmark = needs(
    nodes=2, shape=Shape((NODES,), SETTINGS, accounts=ACCOUNTS), sandbox="it sets limits"
)


@pytest.mark.parametrize(
    "asked",
    [
        {"qos": "six", "gres": "gpu:1", "nodes": 2, "exclusive": True},
        {"qos": "two", "gres": "gpu:1", "exclusive": True},
        {"qos": "two", "gres": "gpu:a:2,gpu:b:1"},
        {"qos": "disks", "gres": "gpu:1,disk:fast:3,disk:slow:3"},
    ],
    ids=["exclusive-nodes", "exclusive-types", "types", "types-after-another-gres"],
)
def test_limit_counts_all_nodes_and_types_together(cluster, asked, known_defect):
    """A job that stays within a limit on each node and in each type, but not in all, is held."""
    job = cluster.sbatch(**asked)
    with contextlib.suppress(Wrong):
        job.pending_reason()

    if "exclusive" in asked or "disk" in asked["gres"]:
        known_defect("job-escapes-gres-limit", shows=job.record.state == "RUNNING")
    assert job.pending_reason() == OVER_THE_LIMIT


def test_gres_with_a_capital_is_among_its_nodes_tres(nodes, known_defect):
    """The database keeps names in lower case, and is told of such a GRES all the same."""
    tres = nodes[0].record.fields["CfgTRES"].lower()

    known_defect("capital-gres-not-counted", shows="gres/tape" not in tres)
    assert "gres/tape=2" in tres.split(",")


def test_job_within_its_limit_that_waits_for_room_says_so(cluster, nodes, known_defect):
    """Idle GPUs that a job cannot have, for want of CPUs beside them, do not count as its own."""
    cluster.salloc(cpus=nodes[0].cpus, node=nodes[0]).started()
    cluster.salloc(gres="gpu:3", node=nodes[1]).started()

    reason = cluster.sbatch(qos="two", gpus=2).pending_reason()

    known_defect("waiting-job-blames-limit", shows=reason == OVER_THE_LIMIT)
    assert reason == "Resources"
