"""docker/check, which is all of the GitHub Action but the upload."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.containers.engine import DOCKER_RUN

SITE = Path(__file__).with_name("site")


@pytest.fixture
def check(tmp_path):
    def check(folder, *tests):
        done = subprocess.run(
            [DOCKER_RUN.with_name("check"), folder, "", tmp_path / "results", *tests],
            env={**os.environ, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")},
            capture_output=True,
            text=True,
        )
        return done.returncode, (tmp_path / "summary").read_text()

    return check


def test_healthy_site_passes_and_keeps_its_report(check, tmp_path):
    status, summary = check(SITE, "-n", "2", "-m", "smoke")

    assert (status, summary.splitlines()[0]) == (0, "## GPU scheduling: passed"), summary
    assert "\n    atf: PASSED" in summary
    assert json.loads((tmp_path / "results/report.json").read_text())
    assert (tmp_path / "results/report.html").exists()


def test_doctors_error_fails_the_job_and_the_sites_text_stays_text(check, tmp_path):
    site = shutil.copytree(SITE, tmp_path / "a site's $HOME")
    (site / "gres.conf").write_text("Name=gpu Type=<b>a100 File=/dev/nvidia0\n")

    status, summary = check(site, "-m", "smoke")

    assert (status, summary.splitlines()[0]) == (1, "## GPU scheduling: FAILED"), summary
    assert "error" in summary.partition("### Doctor")[2].partition("### Suite")[0]
    assert {line[:4] for line in summary.splitlines() if "<b>" in line} == {"    "}


def test_missing_folder_is_no_verdict_and_no_old_one_stays(check, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/suite.txt").write_text("atf: PASSED\n")

    status, summary = check(tmp_path / "missing")

    assert (status, "COULD NOT BE CHECKED" in summary, "PASSED" in summary) == (125, True, False)
