"""The fixes to GRES scheduling in Slurm's changelog, from 22.05.7 on, and which the suite catches.

fixes.csv is model-labelled. A fix is reproduced if it has a `defect`: that record's example or test
was run on the latest release of the series before the fix, and of one after it. `first_caught` is
what first showed it: the `released` suite, the `generated` requests, or a check `written` for it.
`pytest -s tests/recall` prints the counts.
"""

import csv
from collections import Counter
from pathlib import Path

import pytest

from atf.defects import DEFECTS
from atf.slurm.version import Version
from tests.harness import ROOT

FIXES = list(csv.DictReader(Path(__file__).with_name("fixes.csv").read_text().splitlines()))
REPRODUCED = [fix for fix in FIXES if fix["defect"]]


@pytest.mark.parametrize("fix", REPRODUCED, ids=lambda fix: fix["defect"])
def test_reproduced_fix_was_seen_before_its_release_and_has_a_check(fix):
    defect, suite = DEFECTS[fix["defect"]], ROOT / "testsuite"
    assert defect.seen_on[0] < Version.parse(fix["release"])
    assert defect.gone_by

    if fix["caught_by"] == "test_combinations.py":
        assert defect.symptom
    else:
        modules = (path.read_text() for path in suite.glob("*.py"))
        assert any(f"def {fix['caught_by']}(" in text and defect.id in text for text in modules)


def test_each_reproduced_fix_says_what_caught_it_first():
    first = Counter(fix["first_caught"] for fix in REPRODUCED)
    print(f"{len(FIXES)} listed, {len(REPRODUCED)} reproduced; first caught: {dict(first)}")

    assert set(first) <= {"released", "generated", "written"}
