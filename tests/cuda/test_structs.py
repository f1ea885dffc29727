import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern._cuda.structs import F32, I32, I64, Struct, divisor

INNER = Struct(wide=I64, narrow=I32)
OUTER = Struct(scale=F32, inner=INNER)


def test_python_numbers_take_their_declared_width_and_padding():
    assert OUTER.pack(scale=0.5, inner=INNER.pack(wide=-1, narrow=2)) == struct.pack("<f4xqi4x", 0.5, -1, 2)


@pytest.mark.parametrize("narrow", [2**31, -(2**31) - 1, 0.5, None])
def test_a_value_that_does_not_fit_is_refused(narrow):
    with pytest.raises(struct.error):
        INNER.pack(wide=0, narrow=narrow)


def test_fields_out_of_order_are_refused():
    with pytest.raises(TypeError, match="expected the fields"):
        INNER.pack(narrow=1, wide=2)


@given(st.integers(1, 300) | st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_divides_exactly(value, n):
    _, multiplier, shift = struct.unpack("<III", divisor(value))
    top = (2**31 - 1) // value * value
    for each in (n, top, top - 1, 2**31 - 1):
        assert ((each * multiplier >> 32) + each) % 2**32 >> shift == each // value
