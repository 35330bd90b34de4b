"""Causes that take another user, a cgroup or a long time on real Slurm, from records."""

import pytest

from atf.cluster.node import Node
from atf.slurm.past import Run, StepEnd
from atf.slurm.records import JobRecord, NodeRecord
from atf.waits import ended, pending, reasons
from atf.waits.cause import CauseKind


def job(id="9", lines="", **fields):
    usual = {"JobState": "PENDING", "Reason": "Resources", "Partition": "p", "UserId": "ada(7)"}
    return JobRecord(lines, {"JobId": id, "TresPerNode": "gres/gpu:1", **usual, **fields})


def running(node, **fields):
    lines = f"\n     Nodes={node} CPU_IDs=0 Mem=10 GRES="
    return job("3", lines, JobState="RUNNING", UserId="bob(8)", **fields)


def node(name="n1", **fields):
    usual = {"State": "MIXED", "CPUTot": "4", "CoresPerSocket": "4", "RealMemory": "900"}
    return Node(NodeRecord({"NodeName": name, "Gres": "gpu:2", **usual, **fields}))


@pytest.mark.parametrize(
    ("waiting", "there", "other", "words"),
    [
        (job(), node(Owner="bob(8)"), running("n1", OverSubscribe="USER"), "only jobs of bob"),
        (job(OverSubscribe="USER"), node(), running("n1"), "which --exclusive=user bars"),
        (job(Exclusive="USER"), node(), running("n1"), "which --exclusive=user bars"),
        (job(), node(), running("n2", Exclusive="TOPO"), "block with job 3 of bob"),
        (job(Exclusive="TOPO"), node(), running("n2"), "block with job 3 of bob"),
    ],
)
def test_exclusive_jobs_that_leave_a_node_looking_free(waiting, there, other, words):
    scene = pending.Scene([other], islands=[frozenset({"n1", "n2"})])
    (cause,) = pending.explain(waiting, [there], {}, scene)
    assert (cause.kind, words in cause.text) == (CauseKind.BUSY, True), cause


@pytest.mark.parametrize(
    ("reason", "words", "is_hopeless"),
    [
        ("Job's_QOS_not_permitted_to_use_this_partition_(p_allows_a_not_b)", "admit QOS b", True),
        ("Job's account not permitted to use this partition", "admit account lab", True),
        ("uid_7_not_in_group_permitted_to_use_this_partition_(p).", "only the groups hpc", True),
        ("InvalidQOS", "cannot use QOS b", True),
        ("BadConstraints", "no set of nodes", True),
        ("JobHoldMaxRequeue", "requeued 5 times", True),
        ("MaxGRESRunMinsPerUser", "a limit", False),
        ("MaxPoweredUpNodes", "waking", False),
        ("BurstBufferStageIn", "burst buffer", False),
        ("No_suitable_topology_unit_found", "topology", False),
    ],
)
def test_reasons_that_have_nothing_to_do_with_busy_nodes(reason, words, is_hopeless):
    waiting = job(Reason=reason, QOS="b", Account="lab", Restarts="5")
    scene = pending.Scene(partition={"AllowGroups": "hpc"})
    (cause,) = pending.explain(waiting, [node()], {}, scene)
    assert (words in cause.text, bool(reasons.HOPELESS.fullmatch(reason))) == (True, is_hopeless)


@pytest.mark.parametrize(("users", "is_kept_out"), [("ada", False), ("bob", True), ("-ada", True)])
def test_a_magnetic_reservation_admits_only_its_users(users, is_kept_out):
    fields = {"Nodes": "n1", "State": "ACTIVE", "Flags": "MAGNETIC", "EndTime": "x", "Users": users}
    (cause,) = pending.explain(job(), [node()], {"r": fields})
    assert (cause.kind is CauseKind.RESERVED) == is_kept_out


@pytest.mark.parametrize(
    ("state", "steps", "words"),
    [
        ("TIMEOUT", [], "time limit of 02:00:00"),
        ("OUT_OF_MEMORY", [], "The job had 4G"),
        ("COMPLETED", [StepEnd("5.0", "OUT_OF_MEMORY", "3900M")], "step 5.0 ran out of memory"),
    ],
)
def test_ends_by_time_and_memory(state, steps, words):
    times = "2030-01-01T10:00:00", "2030-01-01T12:00:00"
    run = Run("5", state, 0, 0, ["n1"], *times, "02:00:00", "4G", steps=steps)
    later = ended.events_of([node(Reason="Prolog error [root@2030-01-01T13:00:00]").record])
    (cause,) = ended.explain(run, later)
    assert words in cause.text
