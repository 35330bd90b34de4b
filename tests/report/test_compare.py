"""`atf compare`."""

import copy
import itertools
import json

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.cluster.kind import ClusterKind
from atf.report import folder, past
from atf.report.model import Card, Check, Evidence, Gpu, Mark, Node, Outcome, Report, Shape


def invoke(*paths):
    return CliRunner().invoke(main, ["compare", *map(str, paths)], catch_exceptions=False)


@pytest.fixture
def compare(tmp_path):
    def compare(old, new, *options):
        folder.write(old, tmp_path / "old")
        folder.write(new, tmp_path / "new")
        return invoke(tmp_path / "old", tmp_path / "new/report.json", *options)

    return compare


def report_with(state):
    """A state is an outcome, and after a colon a defect."""
    checks = [Check("test_a.py::test_steady", "", Outcome.RIGHT)]
    if state != "absent":
        outcome, _, defect = state.partition(":")
        checks.append(Check("test_a.py::test_it", "", Outcome(outcome), defect=defect or None))
    return Report("0.1.0", "2026-01-01T00:00:00+00:00", checks=checks)


@pytest.mark.parametrize(
    ("old", "new", "heading", "status"),
    [
        ("right", "wrong", "Regressions", 1),
        ("right", "known defect:a", "Regressions", 1),
        ("absent", "wrong", "Regressions", 1),
        ("not applicable", "wrong", "Regressions", 1),
        ("known defect:a", "wrong", "Regressions", 1),
        ("known defect", "wrong", "Regressions", 1),
        ("known defect:a", "known defect:b", "Regressions", 1),
        ("right", "absent", "No longer checked", 1),
        ("right", "not applicable", "No longer checked", 1),
        ("right", "could not check", "No longer checked", 1),
        ("right", "not run", "No longer checked", 1),
        ("wrong", "absent", "No longer checked", 1),
        ("known defect:a", "not applicable", "No longer checked", 1),
        ("wrong", "right", "Fixed", 0),
        ("known defect:a", "right", "Fixed", 0),
        ("wrong", "wrong", "Still wrong", 0),
        ("wrong:a", "known defect:a", "Other changes", 0),
        ("absent", "right", "Other changes", 0),
    ],
)
def test_each_change_has_its_heading_and_status(compare, old, new, heading, status):
    result = compare(report_with(old), report_with(new))
    change = f"{old.partition(':')[0]} -> {new.partition(':')[0]}"
    assert f"{heading}:\n  test_a.py::test_it: {change}\n" in result.output
    assert (result.exit_code, "test_steady" in result.output) == (status, False)


@pytest.mark.parametrize("state", ["right", "not applicable", "known defect:a"])
def test_what_stays_the_same_is_not_listed(compare, state):
    result = compare(report_with(state), report_with(state))
    assert (result.exit_code, "test_it" in result.output) == (0, False)


def test_an_unfinished_or_empty_run_never_compares_well(compare):
    interrupted, empty = report_with("right"), Report("0.1.0", "")
    interrupted.problems.append("it was interrupted")
    assert compare(report_with("right"), interrupted).exit_code == 1
    assert compare(empty, empty).exit_code == 1


def test_a_further_bad_gpu_is_a_regression_though_the_same_checks_fail(compare, sample):
    new = copy.deepcopy(sample)
    assert compare(sample, new).exit_code == 0
    new.site.nodes[0].gpus[1].mark = Mark.WRONG
    new.site.settings["SelectTypeParameters"] = "CR_Core"
    result = compare(sample, new)
    assert "Regressions:\n  n1 GPU 1: right -> wrong" in result.output
    assert "SelectTypeParameters: CR_CPU -> CR_Core" in result.output
    assert result.exit_code == 1


def test_a_folder_without_a_report_is_no_verdict(tmp_path, sample_file):
    result = invoke(sample_file, tmp_path)
    assert result.exit_code == 2
    assert f"cannot read {tmp_path}/report.json: No such file" in result.output


def night(day, **nodes):
    """A visit to every node. Each is its GPUs' signs, or `out`; a digit is a card that is right."""
    marks = {"+": Mark.RIGHT, "x": Mark.WRONG, "b": Mark.BUSY, ".": Mark.NOT_SAMPLED}
    marks |= {"z": Mark.ASLEEP, "-": Mark.OUT_OF_REACH}
    site = Shape("site", "orion", "24.11.5", {}, [])
    for name, signs in nodes.items():
        node = Node(name, "gpu", 8, 1, 1000, [], "IDLE+DRAIN (Xid 79)" if signs == "out" else None)
        for index, sign in enumerate(".." if signs == "out" else signs):
            node.gpus.append(Gpu(index, None, 0, marks.get(sign, Mark.RIGHT)))
            node.cards += [Card(index, f"GPU-{sign}", "H200", 1000, "570")] * sign.isdigit()
        site.nodes.append(node)
    checks = [Check("testsuite/test_every_node.py::test_it", "", Outcome.RIGHT)]
    started = f"2026-01-{day:02}T00:00:00+00:00"
    return Report("0.1.0", started, ClusterKind.ATTACHED, shapes=[site], checks=checks)


@pytest.mark.parametrize(
    ("old", "new", "said", "status"),
    [
        ("++", "out", "Regressions:\n  n1 GPU 0,1: right -> out\n    IDLE+DRAIN (Xid 79)", 1),
        ("bb", "bx", "Regressions:\n  n1 GPU 1: busy -> wrong", 1),
        ("++", "+", "Regressions:\n  n1 GPU 1: right -> absent", 1),
        ("++", "+.", "No longer checked:\n  n1 GPU 1: right -> not sampled", 3),
        ("+.", "+.", "n1 GPU 1: not checked, though the run was to visit every GPU", 3),
        ("out", "x+", "Regressions:\n  n1 GPU 0: out -> wrong", 1),
        ("12", "z-", "", 0),
        ("x+", "b+", "", 0),
        ("12", "1+", "Regressions:\n  n1 GPU 1: GPU-2 -> absent\n    the card was lost", 1),
        ("12", "13", "cluster:\n  n1 GPU 1: GPU-2 -> GPU-3\n    the card was swapped", 0),
        ("out", "++", "Fixed:\n  n1 GPU 0,1: out -> right", 0),
        ("12", "1b", "", 0),
        ("bb", "12", "", 0),
        ("out", "out", "", 0),
        ("x+", "x+", "", 0),
    ],
)
def test_nodes_gpus_and_cards_are_compared(compare, old, new, said, status):
    result = compare(night(1, n1=old), night(2, n1=new), "--quiet", "--detailed-status")
    assert said in result.output
    assert (result.exit_code, bool(result.output)) == (status, bool(said))


def test_more_drained_nodes_alarm_unless_they_are_acknowledged(compare):
    monday, tuesday = night(1, n1="out", n2="++", n3="++"), night(2, n1="out", n2="out", n3="out")
    result = compare(monday, tuesday)
    assert "Regressions:\n  n[2-3] GPU 0,1: right -> out" in result.output
    assert (result.exit_code, "(4 GPUs lost)" in result.output) == (1, True)
    for node in tuesday.site.nodes:
        node.acknowledged = "new boards"
    assert compare(monday, tuesday).exit_code == 0


def test_json_is_as_in_its_sample(compare, sample_file):
    result = compare(night(1, n1="12", n2="++"), night(2, n1="13", n2="out"), "--json")
    expected = sample_file.with_name("comparison-v1.json").read_text()
    assert (result.exit_code, json.loads(result.output)) == (1, json.loads(expected))


@pytest.mark.parametrize(("state", "status"), [("+b", 0), ("out", 1)])
def test_on_the_first_night_every_fault_is_new(tmp_path, state, status):
    folder.write(night(1, n1=state), tmp_path / "new")
    result = invoke("--allow-missing", "--quiet", tmp_path / "none", tmp_path / "new")
    assert (result.exit_code, bool(result.output)) == (status, bool(status))


def carried_on(tmp_path, *nights):
    """Each night is given only the one before it."""
    for report in nights:
        (earlier := past.Earlier(report.started)).read([tmp_path / "last"])
        earlier.carry_on(report)
        report.faults += past.unresolved(report)
        folder.write(report, tmp_path / "last")
    return nights[-1]


def test_busy_gpus_age_from_night_to_night(tmp_path):
    last = carried_on(tmp_path, night(1, n1="++b"), night(5, n1="+bb"), night(9, n1="bbb"))
    assert past.last_right(last) == [
        "n1 GPU 2: never",
        "n1 GPU 1: 8 days ago",
        "n1 GPU 0: 4 days ago",
    ]
    assert past.overdue(last, past.parse_age("8 days")) == []
    assert past.overdue(last, past.parse_age("1w"))[0].startswith("n1 GPU 1,2: not seen right")
    last.site.nodes[0].acknowledged = "new board"
    assert past.overdue(last, past.parse_age("1h")) == []


def test_a_card_swapped_while_it_was_busy_is_noticed(compare, tmp_path):
    busy = carried_on(tmp_path, night(1, n1="12"), night(2, n1="1b"))
    assert "GPU-2 -> GPU-3" in compare(busy, night(3, n1="13")).output


def test_a_killed_run_keeps_the_ages_and_another_cluster_adds_none(tmp_path):
    killed = Report("0.1.0", "2026-01-02T00:00:00+00:00")
    last = carried_on(tmp_path, night(1, n1="+"), killed, night(4, n1="b"))
    assert past.last_right(last) == ["n1 GPU 0: 3 days ago"]
    (other := night(5, n1="b")).site.cluster_name = "vega"
    assert [each.last_right for each in carried_on(tmp_path, other).past] == [None]


def test_a_check_of_every_node_that_stays_wrong_alarms_on_one_more_node(compare):
    old, new = night(1, n1="+", n2="+"), night(2, n1="+", n2="+")
    for report in (old, new):
        report.checks[0].outcome, report.checks[0].evidence = Outcome.WRONG, Evidence(blamed=["n1"])
    assert compare(old, new).exit_code == 0
    new.checks[0].evidence.blamed.append("n2")
    result = compare(old, new)
    assert (result.exit_code, "now also about n2" in result.output) == (1, True)


def test_what_could_not_be_checked_alarms_every_night(compare):
    old, new = report_with("could not check"), report_with("could not check")
    result = compare(old, new, "--quiet", "--detailed-status")
    assert (result.exit_code, "could not check" in result.output) == (3, True)


def with_wrong_check(report, gpu):
    check = report.checks[0]
    check.outcome, check.jobs = Outcome.WRONG, ["7"]
    check.evidence = Evidence(wrong_gpus={"n1": [gpu]}, blamed=["n1"])
    return report


def test_a_wrong_gpu_is_not_fixed_by_being_busy(compare, tmp_path):
    nights = [with_wrong_check(night(1, n1="x+"), 0), night(2, n1="b+"), night(3, n1="b+")]
    nights += [with_wrong_check(night(4, n1="x+"), 0), night(5, n1="++")]
    nights[-1].checks[0].jobs = nights[-1].site.nodes[0].gpus[0].jobs = ["9"]
    carried_on(tmp_path, *nights)

    results = [compare(old, new) for old, new in itertools.pairwise(nights)]

    assert [each.verdict.value for each in nights] == [*["failed"] * 4, "passed"]
    assert [(each.exit_code, "Fixed" in each.output) for each in results] == [
        *[(0, False)] * 3,
        (0, True),
    ]
    assert "n1 GPU 0 was wrong when it was last checked" in results[1].output


@pytest.mark.parametrize("meanwhile", [{"n1": "out"}, {}], ids=["shows fewer", "is not listed"])
def test_a_node_that_comes_back_with_fewer_gpus_is_a_regression(compare, tmp_path, meanwhile):
    away = night(2, n0="+", **meanwhile)
    for node in away.site.nodes[1:]:
        node.acknowledged = "new board"
    carried_on(tmp_path, night(1, n0="+", n1="+++"), away)

    result = compare(away, night(3, n0="+", n1="++"))

    assert (result.exit_code, "n1 GPU 2: out -> absent" in result.output) == (1, True)


def test_a_night_whose_clock_was_ahead_stops_no_gpu_from_ageing(tmp_path):
    folder.write(ahead := night(30, n1="+"), tmp_path / "last")
    (earlier := past.Earlier(night(2).started)).read([tmp_path / "last"])
    last = carried_on(tmp_path, ahead, night(2, n1="b"), night(10, n1="b"))

    assert "which is later than now" in earlier.ahead[0]
    assert past.overdue(last, past.parse_age("7d"))[0].startswith("n1 GPU 0: not seen right")


@pytest.mark.parametrize(
    ("part", "name", "value", "said"),
    [
        ("node", "cpus", 4, "n1: the number of CPUs: 8 -> 4"),
        ("node", "megabytes", 500, "n1: the memory: 1000 MB -> 500 MB"),
        ("node", "partitions", ["cpu"], "n1: the list of partitions: gpu -> cpu"),
        ("site", "limits", {"partition gpu": {}}, "MaxTime of partition gpu: 1-0 -> not set"),
        ("site", "limits", {}, "partition gpu: present -> absent"),
        ("site", "accounting", {"QOS a": {}}, "GrpTRES of QOS a: gres/gpu=4 -> not set"),
        ("site", "accounting", {"QOS a": {"GrpTRES": "gres/gpu=4"}, "account new": {}}, ""),
        ("site", "accounting", None, ""),
        ("site", "limits", None, ""),
    ],
)
def test_drift_is_a_regression_from_night_to_night_only(compare, part, name, value, said):
    old, new = night(1, n1="+"), night(2, n1="+")
    for site in (old.site, new.site):
        site.nodes[0].partitions, site.limits = ["gpu"], {"partition gpu": {"MaxTime": "1-0"}}
        site.accounting = {"QOS a": {"GrpTRES": "gres/gpu=4"}}
    setattr(new.site if part == "site" else new.site.nodes[0], name, value)

    meant = compare(old, new, "--quiet")
    old.is_nightly = new.is_nightly = True
    nightly = compare(old, new, "--quiet")

    assert (meant.exit_code, said in meant.output) == (0, True)
    assert (nightly.exit_code, bool(nightly.output)) == (int(bool(said)), bool(said))
