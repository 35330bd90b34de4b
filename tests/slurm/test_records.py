"""One cluster's state, recorded on three versions of Slurm, reads the same."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atf import Allocation, Node
from atf.slurm.records import JobRecord, NodeRecord, StepRecord, parse_config, parse_fields


@pytest.fixture(params=["22.05.8", "24.11.5", "26.05.5"])
def recorded(request):
    return lambda name: (Path(__file__).parent / "recorded" / request.param / name).read_text()


def gres_of(allocation):
    return (
        allocation.gpus,
        allocation.kind,
        allocation.shares,
        allocation.gpu_types,
        allocation.other,
    )


def test_allocations(recorded):
    jobs = JobRecord.parse_all(recorded("jobs.txt"))

    assert [{node: gres_of(got) for node, got in job.allocations.items()} for job in jobs] == [
        {"n1": ((0,), None, {}, {}, {}), "n2": ((0,), None, {}, {}, {})},
        {"n1": ((), "mps", {1: 50}, {}, {})},
        {"n3": ((0, 1), None, {}, {0: "a100", 1: "a100"}, {"bandwidth": 1024})},
        {"n3": ((), "mps", {2: 150}, {}, {})},
        {},
    ]
    assert jobs[1].allocations["n1"].cpus == (1, 2)


def test_job_states(recorded):
    first, *_, last = JobRecord.parse_all(recorded("jobs.txt"))

    assert (first.id, first.state, first.nodes) == ("1", "RUNNING", ["n1", "n2"])
    assert (last.state, last.reason, last.nodes) == ("PENDING", "Resources", [])
    assert last.requested_nodes == ["n1"]


def test_nodes_without_gres_conf(recorded):
    plain, _, typed, drained = (Node(each) for each in NodeRecord.parse_all(recorded("nodes.txt")))

    assert ([gpu.type for gpu in plain.gpus], plain.shares) == ([None, None], (100, 100))
    assert [gpu.type for gpu in typed.gpus] == ["a100", "a100", "1g.10gb"]
    assert (typed.sharing, typed.shares) == ("mps", (100, 100, 300))
    assert (typed.cpus, typed.sockets, typed.threads, typed.cores) == (8, 2, 2, 4)
    assert typed.record.members("ActiveFeatures") == ["ib", "big"]
    assert [node.record.gres_in_use for node in (plain, typed, drained)] == [True, True, False]
    assert (plain.record.trouble, drained.sharing) == (None, None)
    assert drained.record.trouble.startswith("n4 is IDLE+DRAIN (fan 2: State=IDLE, see ticket")


def test_steps(recorded):
    steps = StepRecord.parse_all(recorded("steps.txt"))

    assert sorted(step.is_pending for step in steps) == [False, True]


@given(st.text(st.characters(exclude_categories=("Cc", "Cs", "Zl", "Zp"))))
def test_text_that_people_write_sets_no_field(text):
    record = f"JobId=7 JobName={text} JobState=X\n   JobState=RUNNING\n   WorkDir={text} Nice=9"

    assert set(fields := parse_fields(record)) == {"JobId", "JobName", "JobState", "WorkDir"}
    assert (fields["JobId"], fields["JobState"]) == ("7", "RUNNING")


def test_config():
    text = "Configuration data\nSelectType   = select/cons_tres\nProlog = (null)\n"

    assert parse_config(text) == {"selecttype": "select/cons_tres"}


def test_shards_on_several_gpus():
    assert Allocation.parse("shard:9(8/8,0/8,1/8)").shares == {0: 8, 2: 1}
