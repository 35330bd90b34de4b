"""The examples in docs/known-defects.md print what the page and the data say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from atf.defects import DEFECTS, find
from atf.errors import BadInput
from atf.sandbox import programs
from atf.slurm.version import Version

PAGE = (Path(__file__).parent.parent / "docs/known-defects.md").read_text()
SECTIONS = dict(re.findall(r"^### (\S+)\n(.*?```)\n(?=\n|\Z)", PAGE, re.S | re.M))
# Older versions lack the flag, reconfigure without a restart, or are documented to behave so.
MEANINGLESS_BEFORE = {
    "restart-forgets-shared-gpu": (24, 11),
    "split-share-over-100-percent": (23, 11),
    "flags-hide-device-variables": (23, 2),
    "single-task-binding-ignored": (23, 11),
}


def test_page_and_data_list_the_same_defects_and_releases():
    assert set(SECTIONS) == set(DEFECTS)
    for defect in DEFECTS.values():
        releases = {*defect.seen_on, defect.fixed_in, defect.gone_by} - {None}
        assert set(re.findall(r"\d\d\.\d\d\.\d+", SECTIONS[defect.id])) == releases, defect.id


@pytest.mark.parametrize("defect", DEFECTS.values(), ids=DEFECTS)
def test_example_shows_the_defect_exactly_where_it_is_listed(defect, tmp_path):
    version = programs.provide().version
    if version < MEANINGLESS_BEFORE.get(defect.id, ()):
        pytest.skip(f"the example does not apply to Slurm {version}")
    script = SECTIONS[defect.id].partition("```sh\n")[2].removesuffix("```")
    right, wrong = (re.search(rf"^# {mark}: (.*)$", script, re.M)[1] for mark in ("right", "wrong"))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    result = subprocess.run(
        ["sh", "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=100
    )

    possible = {wrong} if defect.affects(version) else {right}
    if defect.affects(version) and not defect.is_certain_on(version):
        possible.add(right)
    assert (result.stdout.splitlines() or [""])[-1] in possible, result.stderr


@pytest.mark.parametrize(
    ("defect_id", "release", "affects", "certain"),
    [
        ("shared-gpu-granted-whole", "22.05.9", True, True),
        ("shared-gpu-granted-whole", "23.11.4", True, False),
        ("shared-gpu-granted-whole", "23.11.5", False, False),
        ("step-loses-gpu-of-other-socket", "22.05.8", False, False),
        ("share-exceeds-gpu", "27.05.0", True, False),
    ],
)
def test_releases_that_a_defect_affects(defect_id, release, affects, certain):
    defect, version = find(defect_id), Version.parse(release)
    assert (defect.affects(version), defect.is_certain_on(version)) == (affects, certain)


def test_unknown_id_names_the_known_ones():
    with pytest.raises(BadInput, match=r"'typo'.*share-exceeds-gpu"):
        find("typo")
