"""`atf compare`."""

import copy

import pytest
from click.testing import CliRunner

from atf.cli import main
from atf.report import folder
from atf.report.model import Check, Mark, Outcome, Report


def invoke(*paths):
    return CliRunner().invoke(main, ["compare", *map(str, paths)], catch_exceptions=False)


@pytest.fixture
def compare(tmp_path):
    def compare(old, new):
        folder.write(old, tmp_path / "old")
        folder.write(new, tmp_path / "new")
        return invoke(tmp_path / "old", tmp_path / "new/report.json")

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
