import contextlib
import math
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import InputError
from jaxrl.core.values import FRACTION, POSITIVE, read_value

KINDS = [int, float, bool, tuple[int, ...], float | None, Literal["a", "b"]]


@pytest.mark.parametrize(
    ("given_value", "kind", "expected"),
    [
        ("1e6", int, 1_000_000),
        ("1_000_000", int, 1_000_000),
        ("1.5M", int, 1_500_000),
        (" 20k ", int, 20_000),
        (1e6, int, 1_000_000),
        (np.int64(3), int, 3),
        ("3e-4", float, 0.0003),
        (1, float, 1.0),
        ("False", bool, False),
        ("64,64", tuple[int, ...], (64, 64)),
        ("[64, 32]", tuple[int, ...], (64, 32)),
        ("(64,)", tuple[int, ...], (64,)),
        ("", tuple[int, ...], ()),
        (64, tuple[int, ...], (64,)),
        ([8, 4], tuple[int, ...], (8, 4)),
        ("None", float | None, None),
        ("B", Literal["a", "b"], "b"),
    ],
)
def test_values_read_as_people_type_them(given_value, kind, expected):
    value = read_value("x", given_value, kind)
    assert value == expected
    assert type(value) is type(expected)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("1.5", int),
        (True, int),
        ("1e999999999", int),
        ("nan", float),
        (math.inf, float),
        ("1e39", float),
        ("0,99", float),
        (None, float),
        ("maybe", bool),
        ("64,,64", tuple[int, ...]),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_by_name(value, kind):
    with pytest.raises(InputError, match="width must be"):
        read_value("width", value, kind)


def test_ranges_keep_or_leave_their_ends():
    assert read_value("x", 0, float, FRACTION) == 0
    assert read_value("x", 1, float, FRACTION) == 1
    with pytest.raises(InputError, match="above 0"):
        read_value("x", 0, float, POSITIVE)


@given(st.integers(-(2**62), 2**62), st.floats(-1e30, 1e30), st.lists(st.integers(1, 999)))
def test_printed_values_read_back_exactly(integer, number, widths):
    assert read_value("x", f"{integer:_}", int) == integer
    assert read_value("x", repr(number), float) == number
    assert read_value("x", str(widths), tuple[int, ...]) == tuple(widths)


@given(st.text("0123456789_.,eEkM+-[]() naifs\n", max_size=12) | st.text(), st.sampled_from(KINDS))
def test_any_text_gives_a_stable_value_or_an_input_error(text, kind):
    with contextlib.suppress(InputError):
        value = read_value("x", text, kind)
        assert read_value("x", value, kind) == value
