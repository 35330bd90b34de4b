"""GRES strings, in the spellings of all versions."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atf import BadInput
from atf.slurm.gres import Gres, parse_gres, parse_ranges, percentage


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(null)", []),
        ("gpu", [Gres("gpu")]),
        ("gpu:a100", [Gres("gpu", "a100")]),
        ("gres:gpu:2", [Gres("gpu", count=2)]),
        ("gres/gpu=2", [Gres("gpu", count=2)]),
        ("gpu:1g.10gb:7", [Gres("gpu", "1g.10gb", 7)]),
        ("gpu:2080:4", [Gres("gpu", "2080", 4)]),
        ("gpu:(null):0(IDX:N/A)", [Gres("gpu", count=0)]),
        ("gpu:a:0(IDX:)", [Gres("gpu", "a", 0)]),
        ("gpu:3(IDX:0,2-3),nic:1", [Gres("gpu", count=3, indices=(0, 2, 3)), Gres("nic")]),
        ("gpu:4(S:0,2)", [Gres("gpu", count=4, sockets=(0, 2))]),
        ("shard:3(3/4,-/4)", [Gres("shard", count=3, shares=((3, 4), (0, 4)))]),
        ("bw:no_consume:4G", [Gres("bw", count=4 * 1024**3, no_consume=True)]),
        ("bw:fast(CNT:2K)", [Gres("bw", "fast", 2048)]),
    ],
)
def test_spellings(text, expected):
    assert parse_gres(text) == expected


@pytest.mark.parametrize(
    "text", ["gpu:", "gpu::2", "gpu:2,", "gpu:a:b:2", "gpu:2(", "gpu:-1", "g p:1"]
)
def test_nonsense_is_named(text):
    with pytest.raises(BadInput, match="cannot read the GRES"):
        parse_gres(text)


words = st.builds(str.__add__, st.sampled_from("abc"), st.text("abz019_.", max_size=8))
indices = st.sets(st.integers(0, 63)).map(lambda numbers: tuple(sorted(numbers)))
items = st.builds(Gres, words, st.none() | words, st.integers(0, 10**9), indices)


@given(st.lists(items, min_size=1), st.sampled_from(["", "gres:", "gres/"]))
def test_what_is_written_reads_back(gres, prefix):
    def written(item):
        indices = ",".join(map(str, item.indices)) or "N/A"
        return f"{prefix}{item.name}:{item.type or '(null)'}:{item.count}(IDX:{indices})"

    assert parse_gres(",".join(map(written, gres))) == gres


@given(st.text("gpu:,()-/=IDXS012K "))
def test_any_text_is_read_or_refused_clearly(text):
    with contextlib.suppress(BadInput):
        assert all(item.name and item.count >= 0 for item in parse_gres(text))


def test_ranges():
    assert parse_ranges("1,3-5") == [1, 3, 4, 5]
    with pytest.raises(BadInput, match="'5-3'"):
        parse_ranges("5-3")


@pytest.mark.parametrize(("shares", "of", "expected"), [(5, 24, 20), (200, 1300, 15), (1, 320, 1)])
def test_percentage(shares, of, expected):
    assert percentage(shares, of) == expected
