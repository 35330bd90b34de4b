"""The kinds of finding: their table in the docs, and the ids that stored JSON holds."""

from atf.doctor import catalog
from tests.harness import ROOT

RELEASED = """
autodetect-unavailable bad-gres cores-out-of-range cores-part-socket cores-some-sockets
cores-syntax count-and-files duplicate-file duplicate-line duplicate-node env-flags file-keys
file-missing file-not-device gpu-order gres-rejected line-ignored links mixed-files mixed-types
mps-and-shard name-case no-file no-gpu-line no-gpu-variables node-out node-silent not-applied
not-declared not-in-grestypes select-type share-count share-file share-gap shares-without-gpu
syntax too-few-files too-new type-mismatch unknown-flag unknown-node unused-gpus
"""


def test_released_ids_stay_and_none_is_given_twice():
    ids = [kind.id for kind in catalog.kinds()]
    assert set(RELEASED.split()) - set(ids) == set()
    assert len(ids) == len(set(ids))


def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs/doctor.md").read_text()
    assert "| `syntax` |" in page
    assert page == catalog.with_table(page), "run: python -m atf.doctor.catalog docs/doctor.md"
