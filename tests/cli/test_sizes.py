import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexamux.errors import NexaMuxError
from nexamux.sizes import Share, format_bytes, parse_budget


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("512MiB", 512 << 20),
        ("4 GB", 4 * 10**9),
        ("1.5g", 3 << 29),
        (" .5 Gi ", 1 << 29),
        ("700\N{NO-BREAK SPACE}mib", 700 << 20),
        ("1048576", 1 << 20),
        ("80%", Share(0.8)),
        ("12.5 %", Share(0.125)),
    ],
)
def test_sizes_parse_as_people_type_them(text, budget):
    assert parse_budget(text) == budget


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1g", "0g", "0%", "101%", "1,5g", "1e9", "nan", "4 gigs", "700"]
)
def test_what_is_not_a_size_is_quoted_back(text):
    with pytest.raises(NexaMuxError, match=repr(text)):
        parse_budget(text)


@given(st.integers(1, 1 << 42))
def test_a_size_that_was_rounded_up_is_enough_when_typed_back(count):
    assert count <= parse_budget(format_bytes(count, round_up=True)) <= count * 1.11
