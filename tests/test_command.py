"""`atf test`, in whatever folder it is run."""

import re

import pytest

from atf import Sandbox
from tests import harness
from tests.harness import ATF

TEST = [*ATF, "test"]
LISTING = ["--collect-only", "-q", "test_mps.py::test_steps_under_sbatch_see_their_own_percentage"]


def test_help_is_ours_and_fits_a_screen(tmp_path):
    status, output = harness.run([*TEST, "--help"], tmp_path)
    lines = output.splitlines()

    assert (status, "--atf-every-node" in output, "--junit" in output) == (0, True, False)
    assert (len(lines) <= 34, max(map(len, lines)) < 80) == (True, True)


def test_everyday_commands_come_first(tmp_path):
    commands = re.findall(r"^  ([a-z]+)  ", harness.run([*ATF, "--help"], tmp_path)[1], re.M)

    assert (commands[:3], commands[-1]) == (["test", "nightly", "why"], "upgrade")


def test_project_in_the_current_folder_is_not_picked_up(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options\naddopts = '--unknown'")
    (tmp_path / "conftest.py").write_text("raise SystemExit('picked up')")

    status, output = harness.run([*TEST, *LISTING], tmp_path)

    assert (status, f"testsuite/{LISTING[-1]}" in output) == (0, True), output


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\naddopts = --unknown\natf_queue_wait = 5%"),
        ("setup.cfg", "[tool:pytest]\naddopts = --unknown --atf-queue-wait 5%"),
        ("pyproject.toml", "[tool.pytest.ini_options]\natf_queue_wait = '5%'"),
    ],
)
def test_atfs_own_settings_there_still_count(tmp_path, name, text):
    (tmp_path / name).write_text(text)

    status, output = harness.run([*TEST, *LISTING], tmp_path)

    assert (status, "takes a plain number, not '5%'" in output) == (4, True), output


OWN = """
def test_same(cluster, node, mine):
    '''A job waits.'''
    job = cluster.srun(gres="gpu:1", node=node).started()
    assert not job.has_run
"""


def test_own_tests_keep_their_files_and_a_fault_is_told_in_words(tmp_path):
    (tmp_path / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef mine(): pass")
    for name in ("test_a.py", "test_b.py"):
        (tmp_path / name).write_text(OWN)
    argv = [*TEST, "--atf-cluster=sandbox", "test_a.py", "test_b.py"]

    status, output = harness.run(argv, tmp_path)
    _, listing = harness.run([*argv, *LISTING], tmp_path)

    assert status == 1
    assert output[output.index("Wrong: ") :].splitlines()[:4] == [
        "Wrong: this did not hold: not job.has_run",
        "  Check:    test_same and 1 more",
        "  Promised: A job waits.",
        "  Where:    n2 GPU 0; nothing shows that the node is at fault",
    ]
    assert not re.search(r"AssertionError|FF|!!|\d failed", output)
    assert output.splitlines()[-1] == "atf: FAILED: 2 wrong"
    for end in ("test_a.py::test_same", "test_b.py::test_same", LISTING[-1]):
        assert any(line.endswith(end) for line in listing.splitlines()), listing


HEALTHY = """
import pytest
from atf import NotApplicable, defects

pytestmark = pytest.mark.atf

@pytest.mark.parametrize("number", range(500))
def test_it(number):
    if number % 3:
        raise NotApplicable(f"reason {number}")

@pytest.mark.parametrize("defect", [d for d in defects.every() if not d.harm])
def test_defect(cluster, defect):
    raise defects.KnownDefect(defect)
"""


def test_long_run_on_a_healthy_site_is_green_and_under_40_lines(tmp_path):
    (tmp_path / "test_it.py").write_text(HEALTHY)
    with Sandbox() as site:
        argv = ["env", "COLUMNS=80", *TEST, *harness.ATTACH, "test_it.py"]
        status, output = harness.run(argv, tmp_path, site.environment)

    assert (status, len(output.splitlines()) < 40) == (0, True), output
    assert "Known defects of this Slurm, which fail nothing:" in output
