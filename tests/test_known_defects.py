"""Each defect's example prints what its record says, and the page follows the records."""

import pytest

from atf.defects import KnownDefect, every, find, is_harmful
from atf.defects.__main__ import page, run
from atf.defects.record import Example
from atf.errors import BadInput
from atf.judge import judge
from atf.rules.history import History
from atf.sandbox import programs
from atf.slurm.releases import supports
from atf.slurm.version import Version
from tests.harness import ROOT
from tests.test_rules import CONFINED, NODE, gpu, mps

EXAMPLES = {each.id: each for each in every() if isinstance(each.example, Example)}


def test_page_is_written_from_the_records():
    stale = "run: python -m atf.defects > docs/known-defects.md"
    assert (ROOT / "docs/known-defects.md").read_text() == page(), stale


def test_defect_without_commands_is_fixed_and_named_by_a_test():
    suite = "".join(path.read_text() for path in (ROOT / "testsuite").glob("*.py"))
    for defect in every():
        if defect.id not in EXAMPLES:
            assert defect.gone_by
            assert f"def {defect.example}(" in suite
            assert f'"{defect.id}"' in suite


@pytest.mark.parametrize("defect", EXAMPLES.values(), ids=EXAMPLES)
def test_example_shows_the_defect_exactly_where_it_is_listed(defect):
    version, example = programs.provide().version, defect.example
    if example.needs and not supports(version, example.needs):
        pytest.skip(f"Slurm {version} does not have {example.needs}")

    result = run(example)

    possible = {example.wrong} if defect.affects(version) else {example.right}
    if defect.affects(version) and not defect.is_certain_on(version):
        possible.add(example.right)
    assert (result.stdout.splitlines() or [""])[-1] in possible, result.stderr


@pytest.mark.parametrize(
    ("defect_id", "release", "affects", "certain"),
    [
        ("shared-gpu-granted-whole", "22.05.9", True, True),
        ("shared-gpu-granted-whole", "23.11.4", True, False),
        ("shared-gpu-granted-whole", "23.11.5", False, False),
        ("step-loses-gpu-of-other-socket", "22.05.8", False, False),
        ("enforce-binding-takes-whole-socket", "24.11.0", True, False),
        ("backfill-overlooks-sharing", "24.11.7", True, False),
        ("share-exceeds-gpu", "27.05.0", True, False),
    ],
)
def test_releases_that_a_defect_affects(defect_id, release, affects, certain):
    defect, version = find(defect_id), Version.parse(release)
    assert (defect.affects(version), defect.is_certain_on(version)) == (affects, certain)


def test_series_that_ends_without_a_defect_is_not_accused_of_it():
    defect, version = find("flags-hide-device-variables"), Version(26, 5, 3)
    assert (defect.affects(version), defect.is_expected_on(version)) == (True, False)
    assert defect.is_expected_on(Version(25, 11, 1))


def test_defect_excuses_its_own_symptom_and_no_other():
    history = History(holds=[mps(10), gpu(0, when=(1, 9)), gpu(1, shown="0")])

    def left_by(defect_id):
        return [each.rule for each in judge(history, KnownDefect(find(defect_id))).violations]

    assert left_by("shared-gpu-granted-whole") == ["variables"]
    assert left_by("links-ignored-per-node") == ["variables", "whole and shared"]


@pytest.mark.parametrize(
    ("defect_id", "node", "harms"),
    [
        ("shared-gpu-granted-whole", CONFINED, True),
        ("mps-and-shard-hide-devices", NODE, True),
        ("mps-and-shard-hide-devices", CONFINED, False),
        ("overlap-step-short-of-gpus", NODE, False),
    ],
)
def test_harm_depends_on_the_site(defect_id, node, harms):
    assert is_harmful(find(defect_id), [node]) == harms


def test_unknown_id_names_the_known_ones():
    with pytest.raises(BadInput, match=r"'typo'.*share-exceeds-gpu"):
        find("typo")
