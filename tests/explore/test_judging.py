"""Each promise can be broken, and a known defect's label is given to its own symptom alone."""

import itertools

import pytest

from atf.cluster.node import Node
from atf.cluster.request import Request
from atf.conf.gresconf import GresConf
from atf.explore.events import Event
from atf.explore.operations import Operation, Verb
from atf.explore.symptoms import symptom_of
from atf.judge import judge
from atf.rules import counts, fits, queue
from atf.rules.history import History, Hold, Refusal
from atf.rules.holds import violations
from atf.rules.view import View
from atf.slurm.gres import Allocation
from atf.slurm.records import JobRecord, NodeRecord
from atf.slurm.version import Version

OLD, NEW = Version(22, 5, 8), Version(26, 5, 5)
CLOCK = itertools.count()
UNEVEN = ["Name=mps File=/dev/g0 Count=100", "Name=mps File=/dev/g1 Count=300"]


def record(gres="", used=""):
    return NodeRecord(
        {"NodeName": "n1", "Gres": gres, "GresUsed": used, "CPUTot": "8", "CoresPerSocket": "8"}
    )


@pytest.fixture
def node_of(tmp_path):
    def node_of(gres, *lines):
        (tmp_path / "gres.conf").write_text("\n".join(lines))
        return Node(record(gres), {}, GresConf.read(tmp_path / "gres.conf"))

    return node_of


def job(node, asked, given, cpus="0", **options):
    request = Request.of(gres=asked, **options)
    return Hold("A", node, request, (), Allocation.parse(given, cpus), start=next(CLOCK))


def step(parent, devices, **options):
    names = (*parent.node.device_variables, "SLURM_STEP_GPUS")
    view = View(parent.node, 0, dict.fromkeys(names, devices), in_step=True)
    request = Request.of(**options)
    return Hold("A.1", parent.node, request, [view], parent.allocation, parent, next(CLOCK))


def name_of(broken, version, ended=()):
    event = Event(Operation(Verb.ALLOCATE), 0, violations=list(broken), ended=ended)
    return symptom_of(event, version).name


def refusal(node, **options):
    return list(fits.violations(Refusal("A", Request.of(**options), "busy", True, [node])))


@pytest.mark.parametrize(
    ("options", "is_due"),
    [
        ({"gres": "gpu:3"}, True),
        ({"gres": "gpu:4"}, False),
        ({"gres": "gpu:a:2,gpu:b:1"}, True),
        ({"gpus": "b:2"}, False),
        ({"gres": "mps:100"}, True),
        ({"gres": "mps:101"}, False),
        ({"gres": "shard:1"}, False),
        ({"gres": "gpu:1", "nodes": 2}, False),
        ({"gres": "gpu:1", "cpus": 9}, False),
    ],
)
def test_refusal_is_wrong_only_if_the_request_plainly_fits(node_of, options, is_due):
    assert bool(refusal(node_of("gpu:a:2,gpu:b:1,mps:300"), **options)) == is_due


@pytest.mark.parametrize(("cpus", "is_due"), [(2, True), (3, False)])
def test_refusal_beyond_a_limit_of_the_site_is_right(cpus, is_due):
    node = Node(record("gpu:2"), {"maxcpuspernode": "2"})
    assert bool(refusal(node, gres="gpu:1", cpus=cpus)) == is_due


def test_step_is_due_in_an_idle_job_only(node_of):
    parent = job(node_of("gpu:2"), "gpu:2", "gpu:2(IDX:0-1)")

    def is_due(gres, was_alone):
        asked = Refusal("A.2", Request.of(gres=gres, nodes=1), "it waits", was_alone, job=[parent])
        return bool(judge(History(refusals=[asked])).violations)

    assert is_due("gpu:2", True)
    assert not is_due("gpu:3", True)
    assert not is_due("gpu:2", False)


@pytest.mark.parametrize(
    ("devices", "gres", "is_wrong"),
    [("0,1", None, False), ("0", None, True), ("", "none", False), ("0", "none", True)],
)
def test_step_inherits_all_or_gets_none(node_of, devices, gres, is_wrong):
    parent = job(node_of("gpu:2"), "gpu:2", "gpu:2(IDX:0-1)")
    assert bool(violations([parent, step(parent, devices, gres=gres)])) == is_wrong


@pytest.mark.parametrize(
    ("used", "given", "is_wrong"),
    [
        ("gpu:0,mps:0(0/100,0/100)", None, False),
        ("gpu:1", None, True),
        ("gpu:1(IDX:0)", "gpu:1(IDX:0)", False),
        ("gpu:1(IDX:1)", "gpu:1(IDX:0)", True),
        ("mps:10(10/100,0/100)", "mps:10(10/100,0/100)", False),
        ("mps:30(30/100,0/100)", "mps:10(10/100,0/100)", True),
    ],
)
def test_node_may_count_only_what_is_held(node_of, used, given, is_wrong):
    node = node_of("gpu:2,mps:200")
    holds = [job(node, None, given)] if given else []
    assert bool(list(counts.returned([record(used=used)], {"n1": node}, holds))) == is_wrong


def test_job_keeps_its_devices(node_of):
    hold = job(node_of("gpu:2"), "gpu:1", "gpu:1(IDX:0)")
    assert list(counts.kept([hold], {"n1": hold.allocation})) == []
    (moved,) = counts.kept([hold], {"n1": Allocation.parse("gpu:1(IDX:1)")})
    assert str(moved) == "not kept: job A on n1 had GPU 0, and now has GPU 1"


def test_double_grant_is_known_in_its_own_order_and_version_only(node_of):
    def holds(node, *order):
        given = {"mps:10": "mps:10(IDX:0)", "gpu:1": "gpu:1(IDX:0)"}
        return violations([job(node, asked, given[asked]) for asked in order])

    untyped, typed = node_of("gpu:1,mps:100"), node_of("gpu:a:1,mps:100")
    assert name_of(holds(untyped, "mps:10", "gpu:1"), OLD) == "shared-gpu-granted-whole"
    assert name_of(holds(untyped, "mps:10", "gpu:1"), NEW) == "gpu-job-whole-and-shared"
    assert name_of(holds(untyped, "gpu:1", "mps:10"), OLD) == "mps-job-whole-and-shared"
    assert name_of(holds(typed, "mps:10", "gpu:1"), OLD) == "gpu-job-whole-and-shared"

    gone, stays = (job(typed, "mps:10", "mps:10(IDX:0)") for _ in "ab")
    broken = violations([stays, job(typed, "gpu:1", "gpu:1(IDX:0)")])
    gone.end = stays.start + 0.5
    assert name_of(broken, OLD, [gone]) == "first-sharer-frees-gpu"
    gone.end = stays.start - 0.5
    assert name_of(broken, OLD, [gone]) == "gpu-job-whole-and-shared"


@pytest.mark.parametrize(
    ("gpus", "count", "name"),
    [
        ("gpu:2", 150, "share-exceeds-gpu"),
        ("gpu:2", 201, "mps-job-over-capacity"),
        ("gpu:a:2", 150, "mps-job-over-capacity"),
    ],
)
def test_overfilling_is_known_only_where_the_even_split_explains_it(node_of, gpus, count, name):
    type_ = "Type=a" * ("a" in gpus)
    node = node_of(f"{gpus},mps:400", f"Name=gpu {type_} File=/dev/g[0-1]", *UNEVEN)
    assert name_of(violations([job(node, f"mps:{count}", f"mps:{count}(IDX:0)")]), NEW) == name


def test_known_defect_does_not_cover_another_violation_beside_it(node_of):
    node = node_of("gpu:2,mps:400", "Name=gpu File=/dev/g[0-1]", *UNEVEN)
    assert name_of(violations([job(node, "mps:140", "mps:150(IDX:0)")]), NEW) == "mps-job-grant"


def test_refusals_are_told_apart(node_of):
    node = node_of("gpu:2,mps:400", "Name=gpu File=/dev/g[0-1]", *UNEVEN)
    assert name_of(refusal(node, gres="mps:201"), NEW) == "share-of-larger-gpu-refused"
    assert name_of(refusal(node, gres="mps:200"), NEW) == "mps-job-refused"
    assert refusal(node, gres="mps:1", exclusive=True) == []
    assert name_of(refusal(node, gres="gpu:1", exclusive=True), NEW) == "gpu-job-refused"


@pytest.mark.parametrize(
    ("gres", "before", "after", "name"),
    [
        ("gpu:1,mps:100", "mps:10", "mps:0", "restart-forgets-shared-gpu"),
        ("gpu:a:1,mps:100", "mps:10", "mps:0", "mps-job-forgotten"),
        ("gpu:1,mps:100", "gpu:1", "gpu:0", "mps-job-forgotten"),
    ],
)
def test_what_a_restart_forgets(node_of, gres, before, after, name):
    holds = [job(node_of(gres), "mps:10", "mps:10(IDX:0)")]
    assert list(counts.remembered([record(used=before)], [record(used=before)], holds)) == []
    broken = counts.remembered([record(used=before)], [record(used=after)], holds)
    assert name_of(broken, NEW) == name


@pytest.mark.parametrize(
    ("cpus", "sees", "overlap", "name"),
    [
        ("0", "0", True, "overlap-step-loses-remote-gpu"),
        ("0", "1", True, "gpu-step-grant"),
        ("0,4", "0", True, "gpu-step-grant"),
        ("0", "0", False, "gpu-step-grant"),
    ],
)
def test_lost_gpu_is_known_only_if_it_is_the_remote_one(node_of, cpus, sees, overlap, name):
    node = node_of("gpu:2", "Name=gpu File=/dev/g0 Cores=0-3", "Name=gpu File=/dev/g1 Cores=4-7")
    parent = job(node, "gpu:2", "gpu:2(IDX:0-1)", cpus)
    assert (
        name_of(violations([parent, step(parent, sees, gres="gpu:2", overlap=overlap)]), OLD)
        == name
    )


def test_step_of_an_exclusive_job_inherits_the_shares_that_were_asked_for(node_of):
    parent = job(node_of("gpu:1,shard:3"), "shard:1", "shard:3(3/3)", exclusive=True)

    def rules_broken(shards):
        child = step(parent, "0")
        child.views[0].env["SLURM_SHARDS_ON_NODE"] = shards
        return [violation.rule for violation in violations([parent, child])]

    assert (rules_broken("1"), rules_broken("2")) == ([], ["variables"])


def queued(state, start="Unknown", end="Unknown"):
    times = {"StartTime": start, "EndTime": end}
    on_a_day = {key: f"2026-01-05T{at}" if ":" in at else at for key, at in times.items()}
    return JobRecord("", {"JobState": state, **on_a_day})


def test_later_of_two_like_jobs_must_not_start_alone(node_of):
    waiter = job(node_of("gpu:1"), "gpu:1", "")
    pairs = itertools.product(("PENDING", "RUNNING"), repeat=2)

    wrong = [pair for pair in pairs if list(queue.in_order(waiter, *map(queued, pair)))]

    assert wrong == [("PENDING", "RUNNING")]


@pytest.mark.parametrize(
    ("start", "is_wrong"), [("10:00:00", True), ("10:20:00", False), ("Unknown", False)]
)
def test_waiting_job_is_not_expected_before_any_job_ends(node_of, start, is_wrong):
    node = node_of("gpu:1,shard:4")
    holder, running = job(node, "gpu:1", "gpu:1(IDX:0)"), [queued("RUNNING", end="10:20:59")]

    for asked, name in (("shard:1", "backfill-overlooks-sharing"), ("gpu:1", "gpu-job-plan")):
        waiter, record = job(node, asked, ""), queued("PENDING", start)
        found = list(queue.planned(waiter, record, running, [holder]))
        assert [name_of([each], Version(24, 11, 5)) for each in found] == [name] * is_wrong


def test_reserved_nodes_go_to_the_reservation_which_gets_no_others(node_of):
    node = node_of("gpu:1")
    jobs = [job(node, "gpu:1", "gpu:1(IDX:0)", reservation=name) for name in (None, "mine")]

    assert [each.holds for each in queue.reserved(jobs, ["n1"])] == [(jobs[0],)]
    assert [each.holds for each in queue.reserved(jobs, ["n2"])] == [(jobs[1],)]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"gres": "shard:1", "partition": "urgent"}, "preemption-overlooks-sharing"),
        ({"gres": "gpu:b:1", "partition": "urgent"}, "preemption-overlooks-sharing"),
        ({"gres": "gpu:1", "partition": "urgent"}, "gpu-job-refused"),
        ({"gres": "gpu:b:1"}, "gpu-job-refused"),
    ],
)
def test_job_that_preempts_in_vain_is_known_only_where_shares_have_a_part(options, name):
    node = Node(record("gpu:a:1,gpu:b:1,shard:2"), {"preempttype": "preempt/partition_prio"})

    assert name_of(refusal(node, **options), Version(24, 11, 5)) == name
