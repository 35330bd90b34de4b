"""The rules that weigh a request against other jobs and like requests, without Slurm."""

from dataclasses import replace

import pytest

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.topology import Fabric
from atf.explore import crowds
from atf.rules import alike, books, choice, daemons, fits, forecast, topology
from atf.rules.history import Hold, Refusal
from atf.slurm import hostlist
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord, NodeRecord

FIELDS = {"Gres": "gpu:a:2,mps:200", "CPUTot": "4", "CoresPerSocket": "4", "RealMemory": "1000"}


def cluster(count=4, select="CR_Core_Memory", weights=()):
    records = (
        NodeRecord({"NodeName": f"n{n + 1}", "Weight": str(weights[n] if weights else 1), **FIELDS})
        for n in range(count)
    )
    return [Node(record, {"selecttypeparameters": select}) for record in records]


NODES = cluster()


def job(nodes, asked="", gres="", cpus="0", memory=100, name="other"):
    given = Allocation.parse(gres, cpus, memory)
    return [Hold(name, node, Request.parse(asked), (), given) for node in nodes]


@pytest.mark.parametrize(
    ("asked", "beside", "is_due"),
    [
        ("gres=gpu:1", job(NODES, gres="gpu:a:1(IDX:0)"), True),
        ("gres=gpu:2", job(NODES, gres="gpu:a:1(IDX:0)"), False),
        ("gres=gpu:2", job(NODES, gres="mps:1(IDX:0)"), False),
        ("gres=mps:40", job(NODES, gres="mps:60(IDX:0)"), True),
        ("gres=mps:41", job(NODES, gres="mps:60(IDX:0)"), False),
        ("gpus=5", job(NODES[1:], gres="gpu:a:1(IDX:0)"), True),
        ("gpus=6", job(NODES[1:], gres="gpu:a:1(IDX:0)"), False),
        ("gres=gpu:1 cpus-per-task=2", job(NODES, cpus="0-2"), False),
        ("gres=gpu:1", job(NODES, memory=950), False),
        ("gres=gpu:1 exclusive", job(NODES[1:]), True),
        ("gres=gpu:1 exclusive exclude=n1", job(NODES[1:]), False),
        ("gres=gpu:1", job(NODES, "exclusive"), False),
    ],
)
def test_wait_is_wrong_only_if_the_job_fits_beside_the_others(asked, beside, is_due):
    refusal = Refusal("A", Request.parse(f"{asked} mem=100"), "busy", True, NODES, (), beside)

    assert bool(list(fits.violations(refusal))) == is_due


@pytest.mark.parametrize(
    ("fabric", "asked", "right", "wrong"),
    [
        (crowds.ISLANDS, "", "n[1,6]", "n[1,7]"),
        (crowds.TREE, "switches=1@10", "n[3-4]", "n[2-3]"),
        (crowds.BLOCKS, "", "n[3-4]", "n[2-3]"),
        (crowds.BLOCKS, "", "n[1,3-4]", "n[3-5]"),
        (crowds.BLOCKS, "segment=2", "n[1-2,7-8]", "n[1-3,5]"),
        (crowds.WIDE_BLOCKS, "segment=2 spread-segments", "n[1-2,7-8]", "n[1-4]"),
        (crowds.BLOCKS, "segment=1 consolidate-segments", "n[1-2]", "n[1,3]"),
        (crowds.RINGS, "", "n[1,3-4]", "n[1-2]"),
        (crowds.RINGS, "segment=2", "n[1,3,6,8]", "n[1-3,6]"),
    ],
)
def test_topology_allows_one_set_of_nodes_and_not_another(fabric, asked, right, wrong):
    request = Request.parse(asked)

    assert topology.objection(fabric, request, hostlist.expand(right)) is None
    assert topology.objection(fabric, request, hostlist.expand(wrong))


@pytest.mark.parametrize(
    ("nodes", "fabric", "asked", "right", "wrong"),
    [
        (cluster(weights=(2, 1, 2, 2)), Fabric(), "nodes=1", [1], [0]),
        (cluster(select="CR_Core_Memory,CR_LLN"), Fabric(), "nodes=1", [1], [3]),
        (NODES, crowds.TREE, "nodes=2", [0, 1], [1, 2]),
        (NODES, Fabric(), "nodes=1-3", [0, 1, 2], [0, 1]),
        (NODES, Fabric(), "nodes=1-3 use-min-nodes", [0], [0, 1]),
        (NODES, Fabric(), "nodes=1 exclude=n1", [1], [0]),
        (NODES, Fabric(), "nodes=2 nodelist=n3", [0, 2], [0, 1]),
    ],
)
def test_job_must_get_the_nodes_that_come_first(nodes, fabric, asked, right, wrong):
    def broken(places):
        holds = job([nodes[at] for at in places], f"gres=gpu:1 mem=100 {asked}")
        return list(choice.violations(holds, nodes, job(nodes[3:]), fabric))

    assert (len(broken(right)), len(broken(wrong))) == (0, 1)


@pytest.mark.parametrize(
    ("gpus", "minutes", "is_wrong"), [(1, 0, False), (1, 20, True), (2, 20, True), (2, 40, False)]
)
def test_forecast_is_for_when_the_gpus_are_free(gpus, minutes, is_wrong):
    asked, beside = (
        job(NODES[:1], f"gres=gpu:{gpus} mem=1"),
        job(NODES, "time=40", "gpu:a:1(IDX:0)"),
    )

    assert bool(list(forecast.violations(asked, minutes, NODES, beside, Fabric()))) == is_wrong


@pytest.mark.parametrize(("days", "is_wrong"), [(364, True), (365, False)])
def test_job_without_a_time_limit_is_planned_for_a_year(days, is_wrong):
    asked, beside = job(NODES[:1], "gres=gpu:2 mem=1"), job(NODES, gres="gpu:a:1(IDX:0)")

    found = forecast.violations(asked, days * 24 * 60, NODES, beside, Fabric())

    assert bool(list(found)) == is_wrong


@pytest.mark.parametrize(("select", "is_due"), [("CR_Core", True), ("CR_CPU", False)])
def test_step_is_due_the_second_thread_only_if_its_job_was_given_the_core(select, is_due):
    record = NodeRecord({"NodeName": "n1", **FIELDS, "CoresPerSocket": "2", "ThreadsPerCore": "2"})
    node = Node(record, {"selecttypeparameters": select})
    own = job([node], "gres=gpu:1", "gpu:a:1(IDX:0)", cpus="0-1")
    step = Request.parse("gres=gpu:1 ntasks=1 cpus-per-task=2")

    assert bool(list(fits.violations(Refusal("A.0", step, "waits", True, job=own)))) == is_due


@pytest.mark.parametrize(("shown", "is_wrong"), [("gpu:a:2", False), ("gpu:a:1", True), ("", True)])
def test_job_must_show_in_all_what_it_has_by_node(shown, is_wrong):
    record = JobRecord("", {"JobId": "1", "JOB_GRES": shown})
    holds = [replace(hold, record=record) for hold in job(NODES[:2], gres="gpu:a:1(IDX:0)")]

    assert bool(list(books.in_total(holds))) == is_wrong


def attempt(asked, gpus, beside=()):
    """On the first node. It is refused if it has no GPUs."""
    holds = job(NODES[:1], asked, f"gpu:a:{gpus}(IDX:0-{gpus - 1})") if gpus else []
    return alike.Attempt("A", Request.parse(f"nodes=1 {asked}"), NODES, beside, holds)


OTHER = job(NODES[1:2])


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        (attempt("gres=gpu:2", 2), attempt("gpus=a:2", 2), None),
        (attempt("gres=gpu:2", 2), attempt("gpus=a:2", 1), "unlike"),
        (attempt("gres=gpu:2 ntasks=2", 2), attempt("gpus-per-task=1 ntasks=2", 0), "unlike"),
        (attempt("gres=gpu:2", 2), attempt("gres=gpu:2", 0, OTHER), None),
        (attempt("gres=gpu:2", 2, OTHER), attempt("gres=gpu:2", 0), "less refused"),
        (attempt("gres=gpu:1", 0), attempt("gres=gpu:2", 2), "less refused"),
        (attempt("gres=gpu:1", 1), attempt("gres=gpu:2", 0), None),
        (attempt("gpus=1 exclude=n2", 1), attempt("gpus=1", 0), "less refused"),
        (
            attempt("gres=gpu:2 gres-flags=enforce-binding", 2),
            attempt("gres=gpu:1 gres-flags=enforce-binding", 0),
            None,
        ),
    ],
)
def test_like_requests_must_fare_alike(old, new, rule):
    assert [each.rule for each in alike.violations(new, [old])] == [rule] * bool(rule)


def test_jobs_have_their_own_cpus_and_memory():
    def broken(**second):
        found = books.within_nodes(job(NODES[:1], **second), job(NODES[:1], memory=600))
        return [each.about.value for each in found]

    assert broken(cpus="1", memory=400) == []
    assert broken(cpus="0-1", memory=401) == ["cpus", "memory"]


def test_node_must_show_what_its_jobs_hold():
    def broken(**shown):
        right = {"NodeName": "n1", "CPUAlloc": "1", "AllocMem": "100", "GresUsed": "gpu:a:1"}
        holds = job(NODES[:1], gres="gpu:a:1(IDX:0)")
        found = books.counted([NodeRecord(right | shown)], {"n1": NODES[0]}, holds)
        return [each.about.value for each in found]

    assert broken() == []
    assert broken(GresUsed="gpu:a:0", CPUAlloc="2", AllocMem="0") == ["gpus", "cpus", "memory"]


def test_only_errors_about_slurms_own_counts_are_complaints():
    errors = [("n1", f"job {n}: count underflow") for n in (1, 2)] + [("n1", "Invalid argument")]

    assert [each.answer for each in daemons.violations({}, errors)] == ["job N: count underflow"]
