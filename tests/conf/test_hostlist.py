import pytest
from hypothesis import given
from hypothesis import strategies as st

from atf.errors import BadInput
from atf.slurm.hostlist import MAX_NAMES, compress, expand

NUMBERS = ["", "0", "1", "8", "9", "10", "08", "09", "010", "99", "100"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("b,a,,b c", "b a b c"),
        ("n[08-10,3]", "n08 n09 n10 n3"),
        ("n[9-010]", "n9 n10"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a[1-2]b[3-4]c[5]", "a1b3c5 a2b3c5 a1b4c5 a2b4c5"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("/dev/nvidia[0,2],/dev/kfd", "/dev/nvidia0 /dev/nvidia2 /dev/kfd"),
    ],
)
def test_expand(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize("text", ["n[1", "n1]", "n[[1]]", "n[]", "n[a-b]", "n[3-1]", "n[1,]"])
def test_malformed_lists_are_refused(text):
    with pytest.raises(BadInput, match="cannot read the list"):
        expand(text)


def test_the_limit_itself_is_allowed():
    assert len(expand(f"n[1-{MAX_NAMES}]")) == MAX_NAMES


@pytest.mark.parametrize(
    "text", [f"n[0-{MAX_NAMES}]", f"n[1-{'9' * 18}]", "n[0-9]" * 50, "a[1-40000],b[1-40000]"]
)
def test_past_the_limit_is_refused(text):
    with pytest.raises(BadInput, match="more than 65,536 names"):
        expand(text)


@given(st.lists(st.builds(str.__add__, st.sampled_from(["a", "b1x"]), st.sampled_from(NUMBERS))))
def test_compress_loses_nothing(names):
    assert expand(compress(names)) == names


def test_compress_makes_ranges():
    assert compress(["n08", "n09", "n10", "n12", "login"]) == "n[08-10,12],login"
