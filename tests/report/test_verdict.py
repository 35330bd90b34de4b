"""How a run ends. These tests are marked as checks, and need no cluster."""

import os
import re

import pytest

from atf.errors import BadInput
from atf.report import folder, metrics

MARKED = "import os, signal, pytest, atf\npytestmark = pytest.mark.atf\n"
THREE = MARKED + "def test_a(): pass\ndef test_b(): {}\ndef test_c(): pass\n"
serial_and_parallel = pytest.mark.parametrize("mode", ["-q", "-n1"])

EVERY_OUTCOME = f"""{MARKED}
from atf import defects

@pytest.fixture
def leaky():
    yield
    raise atf.CouldNotCheck("the clean-up failed")

def test_right(): pass
def test_wrong(): assert 50 == 5
def test_busy(): raise atf.CouldNotCheck("nodes are busy")
def test_clean_up(leaky): pass

@pytest.mark.xfail
def test_xfail_hides_no_outage(): raise atf.CouldNotCheck("nodes are busy")

@pytest.mark.parametrize("case", "ab")
def test_defect(case): raise defects.KnownDefect(defects.find("share-exceeds-gpu"))
"""
SKIPS = MARKED + (
    "@pytest.mark.parametrize('case', 'ab')\n"
    "def test_skip(case): raise atf.NotApplicable('no node with shards')\n"
)


@serial_and_parallel
def test_verdict_tells_all_outcomes_apart_by_subject(run_pytest, mode):
    run = run_pytest(mode, test_my_site=EVERY_OUTCOME, test_shard=SKIPS)
    heading, *lines = run.verdict_lines
    assert f"sandbox, Slurm {run.report.slurm_version} =" in heading
    assert lines == [
        "Wrong: this did not hold: 50 == 5",
        "  Check:    test_wrong",
        "  Next:     The cause is not known. The check's commands and jobs' records may show it.",
        "Could not check:",
        "  nodes are busy (2 checks)",
        "  the clean-up failed (1 check)",
        "subject  right  wrong  known defect  not applicable  could not check",
        "my site      1      1             2               -                3",
        "shard        -      -             -               2                -",
        "Not applicable:",
        "  no node with shards (2 checks)",
        "Known defects met: share-exceeds-gpu",
        f"Report: {run.folder}/report.html",
        "atf: FAILED: 1 right, 1 wrong, 2 known defect, 2 not applicable, 3 could not check",
    ]
    assert run.output.splitlines()[-1] == lines[-1]  # pytest would say that 4 have failed
    counts = [run.junit.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert (run.status, counts) == (1, ["9", "1", "3", "4"])
    # A user may write the two sides the other way round.
    assert run.checks["test_wrong"].evidence.expected is None


def test_a_good_run_is_green_and_leaves_out_what_was_deselected(run_pytest):
    run = run_pytest("-k", "not test_b", test_it=THREE.format("assert False"))
    assert (run.status, run.verdict_lines[-1]) == (0, "atf: PASSED: 2 right")
    assert sorted(run.files) == ["junit.xml", "report.html", "report.json"]
    assert run.report.options == ["-k 'not test_b'", "--atf-cluster=sandbox"]


@pytest.mark.parametrize(
    ("mode", "body", "outcomes", "problem"),
    [
        ("-q", "raise KeyboardInterrupt", ["not run", "not run"], "it was interrupted"),
        ("-n1", "raise KeyboardInterrupt", ["could not check", "not run"], "worker ended"),
        ("-q", "pytest.exit('enough', 0)", ["not run", "not run"], "stopped early: enough"),
        ("-x", "assert False", ["wrong", "not run"], "stopping after 1 failures"),
        ("-q", "raise atf.errors.CannotRun('gone')", ["could not check", "not run"], "gone"),
        ("-n1", "os._exit(0)", ["could not check", "right"], "worker ended"),
    ],
)
def test_a_run_that_is_cut_short_is_never_green(run_pytest, mode, body, outcomes, problem):
    run = run_pytest(mode, test_it=THREE.format(body))
    assert list(run.outcomes.values()) == ["right", *outcomes]
    assert problem in "\n".join(run.verdict_lines)
    assert not run.is_green_anywhere


@serial_and_parallel
def test_a_collection_error_is_never_green(run_pytest, mode):
    modules = {"test_it": THREE.format("pass"), "test_broken": "import absent"}
    run = run_pytest(mode, "--continue-on-collection-errors", **modules)
    assert run.verdict_lines[-1].startswith("atf: INCOMPLETE: test_broken.py could not be")
    assert run.report.problems == [
        "test_broken.py could not be collected: ModuleNotFoundError: No module named 'absent'"
    ]
    assert not run.is_green_anywhere


def test_a_killed_run_does_not_leave_an_earlier_report(run_pytest, tmp_path, sample_file):
    (tmp_path / "report.json").write_text(sample_file.read_text())
    (tmp_path / "notes").write_text("mine")
    killed = THREE.format("os.kill(os.getpid(), signal.SIGKILL)")
    run = run_pytest(f"--atf-report={tmp_path}", test_it=killed)
    run.folder = tmp_path
    assert (run.checks, run.files["notes"]) == ({}, "mine")
    assert not run.is_green_anywhere


@serial_and_parallel
def test_a_run_that_checks_nothing_fails_and_says_why(run_pytest, mode):
    run = run_pytest(mode, test_it=SKIPS)
    assert run.verdict_lines[-1] == "atf: nothing was checked: no node with shards"
    assert not run.is_green_anywhere


def test_other_projects_see_no_verdict(run_pytest):
    run = run_pytest("-q", report=False, test_it="def test_it(): assert 1 == 2")
    assert "atf" not in run.output
    assert "assert 1 == 2" in run.output


def test_listing_tests_leaves_no_old_report_that_looks_new(run_pytest, tmp_path, sample_file):
    (tmp_path / "report.json").write_text(sample_file.read_text())
    run = run_pytest("--collect-only", f"--atf-report={tmp_path}", test_it=THREE.format("pass"))
    run.folder = tmp_path
    assert (run.status, run.checks, run.report.verdict.value) == (0, {}, "incomplete")


@pytest.mark.parametrize(("body", "status"), [("assert 0", 1), ("raise atf.CouldNotCheck", 3)])
def test_detailed_status_tells_wrong_from_could_not_check(run_pytest, body, status):
    assert run_pytest("--atf-detailed-status", test_it=THREE.format(body)).status == status


def test_no_check_runs_where_python_drops_assertions(run_pytest):
    options, environment = ("--assert=plain", "--atf-cluster=sandbox"), {"PYTHONOPTIMIZE": "1"}
    run = run_pytest(
        *options, environment=os.environ | environment, test_it=THREE.format("assert 0")
    )
    assert "PYTHONOPTIMIZE" in "\n".join(run.verdict_lines)
    assert not run.is_green_anywhere


def test_listing_tests_gives_no_verdict_and_writes_no_report(run_pytest):
    run = run_pytest("--collect-only", test_it=THREE.format("pass"))
    assert (run.status, "verdict:" in run.output, run.folder.exists()) == (0, False, False)


@pytest.mark.parametrize(
    ("name", "complaint"), [("", "needs a folder"), ("test_it.py", "it is not a folder")]
)
def test_a_bad_folder_is_refused_before_any_test(run_pytest, name, complaint):
    run = run_pytest(f"--atf-report={name}", test_it=THREE.format("pass"))
    assert (run.status, complaint in run.output) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.parametrize("name", ["report.html", "report.json", "junit.xml", "atf.prom"])
def test_a_file_that_is_not_ours_is_left_alone(tmp_path, sample, name):
    (tmp_path / name).write_text("my own")
    write = folder.write if name != "atf.prom" else lambda it, at: metrics.write(it, at / name)
    with pytest.raises(BadInput, match=f"{name}.* is not atf's"):
        write(sample, tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "my own"}


def test_control_characters_are_spelled_out_in_full_output_too(run_pytest):
    body = r"print('\x1b]0;title\x07'); pytest.fail('\x1b[2J\x1b[8m')"
    run = run_pytest("-v", "--color=yes", test_it=THREE.format(body))
    assert not re.search("\x1b(]|.2J|.8m)|\x07", run.output)
    assert (r"\x1b]0;title\x07" in run.output, "\x1b[31m" in run.output) == (True, True)


def test_no_secret_or_unrelated_variable_is_recorded(run_pytest):
    quotes = f"""{MARKED}
import subprocess
def test_listing(): pytest.fail(subprocess.check_output("env", text=True))
def test_mapping(): pytest.fail(repr(dict(os.environ)))
def test_shortened(): assert "x" * 300 + os.environ["SLURM_JWT"] == ""
@pytest.mark.parametrize("token", [os.environ["SLURM_JWT"]])
def test_parameter(token): print(token); raise OSError(token)
"""
    planted = {"SLURM_JWT": "q7Zk" * 40, "HOLIDAY": "two weeks in Narvik", "SLURM_X": "related"}
    run = run_pytest("--atf-cluster=sandbox", environment=os.environ | planted, test_it=quotes)
    assert len(run.checks) == 4
    for text in run.files.values():
        assert [word in text for word in ("q7Zk", "Narvik", "SLURM_X=related")] == [0, 0, 1]
