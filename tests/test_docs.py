"""The docs name only what exists."""

import re

import pytest

from tests.harness import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def test_contract_has_a_row_for_each_statement_and_its_tests_exist():
    page = (ROOT / "docs/contract.md").read_text()
    modules = list((ROOT / "testsuite").glob("*.py"))
    known = {module.name for module in modules}
    known |= {
        name for module in modules for name in re.findall(r"def (test_\w+)", module.read_text())
    }

    numbers = sorted(map(int, re.findall(r"^\| (\d+) \|", page, re.M)))
    assert numbers == list(range(1, len(numbers) + 1))
    assert set(re.findall(r"`(test_[\w.]+)`", page)) - known == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []
