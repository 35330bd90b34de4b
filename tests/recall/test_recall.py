"""The fixes to GRES scheduling in Slurm's changelog since 22.05, and which the suite catches.

fixes.csv is model-labelled. A bug that was reproduced has the `defect` whose record lists the
releases that show it or, if no series ends with it, the earlier release that it was `tried_on`.
`pytest -s tests/recall` prints the counts.
"""

import csv
from collections import Counter
from pathlib import Path

import pytest

from atf.defects import find
from atf.slurm.version import Version
from tests.harness import ROOT

CAUGHT = {
    "older": "by a check that was there before the bug was tried",
    "generated": "by the generated requests, as they were before the bug was tried",
    "written": "by a check that was written for it",
}
REPRODUCED = {**CAUGHT, "missed": "shown by hand, but by no check"}
OUTCOMES = {
    **REPRODUCED,
    "not seen": "tried on a release before the fix, which behaved",
    "out of reach": "takes real cards or confinement",
    "untried": "not tried",
}
FIXES = list(csv.DictReader(Path(__file__).with_name("fixes.csv").read_text().splitlines()))


def each_fix(outcomes):
    chosen = [fix for fix in FIXES if fix["outcome"] in outcomes]
    return pytest.mark.parametrize("fix", chosen, ids=lambda fix: fix["defect"] or fix["release"])


@each_fix(REPRODUCED)
def test_reproduced_bug_was_seen_before_its_fix(fix):
    if fix["defect"]:
        assert find(fix["defect"]).gone_by
    seen = find(fix["defect"]).seen_on[0] if fix["defect"] else Version.parse(fix["tried_on"])
    assert seen < Version.parse(fix["release"])


@each_fix(CAUGHT)
def test_caught_bug_has_its_check(fix):
    if fix["check"] == "test_combinations.py":
        assert not fix["defect"] or find(fix["defect"]).symptom
    else:
        modules = (path.read_text() for path in (ROOT / "testsuite").glob("*.py"))
        assert any(f"def {fix['check']}(" in text and fix["defect"] in text for text in modules)


def test_the_manual_gives_the_tables_counts():
    counts = Counter(fix["outcome"] for fix in FIXES)
    for outcome, meaning in OUTCOMES.items():
        print(f"{counts[outcome]:4} {outcome}: {meaning}")
    reproduced, caught = (sum(counts[each] for each in kind) for kind in (REPRODUCED, CAUGHT))
    blind = counts["older"] + counts["generated"]

    assert set(counts) <= set(OUTCOMES)
    row = f"| {len(FIXES)} | {reproduced} | {caught} | **{blind}**"
    assert row in (ROOT / "docs/measurements.md").read_text()
