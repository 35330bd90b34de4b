"""`atf compare`."""

import copy
import json

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.cluster.kind import ClusterKind
from atf.report import folder, past, words
from atf.report.model import Card, Check, Gpu, Mark, Node, Outcome, Report, Shape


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
    marks = {"+": Mark.RIGHT, "x": Mark.WRONG, "b": Mark.BUSY, ".": Mark.NOT_CHECKED}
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
        ("++", "+.", "No longer checked:\n  n1 GPU 1: right -> not checked", 3),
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
        (earlier := past.Earlier()).read([tmp_path / "last"])
        report.past = earlier.carried_on(report)
        folder.write(report, tmp_path / "last")
    return nights[-1]


def test_busy_gpus_age_from_night_to_night(tmp_path):
    last = carried_on(tmp_path, night(1, n1="++b"), night(5, n1="+bb"), night(9, n1="bbb"))
    assert words.last_right(last) == [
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
    assert words.last_right(last) == ["n1 GPU 0: 3 days ago"]
    (other := night(5, n1="b")).site.cluster_name = "vega"
    assert [each.last_right for each in carried_on(tmp_path, other).past] == [None]


def test_a_check_of_every_node_that_stays_wrong_alarms_on_one_more_node(compare):
    old, new = night(1, n1="+", n2="+"), night(2, n1="+", n2="+")
    for report, message in ((old, "n1: job 7 is no client"), (new, "n1: job 9 is no client")):
        report.checks[0].outcome, report.checks[0].message = Outcome.WRONG, message
    assert compare(old, new).exit_code == 0
    new.checks[0].message = "n[1-2]: job 9 is no client"
    result = compare(old, new)
    assert (result.exit_code, "now also about n2" in result.output) == (1, True)
