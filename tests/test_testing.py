import sys

import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st

import cukern as ck
from cukern.testing import arrays, assert_close, float_dtypes, views

SHAPES = st.lists(st.integers(0, 4), max_size=4).map(tuple)
KINDS = ["normal", "shifted", "very_negative", "mostly_neg_inf", "nonfinite"]


@given(data=st.data(), x=arrays(float_dtypes(), SHAPES, values=KINDS))
def test_a_view_holds_the_same_values_in_the_same_place(place, data, x):
    view = data.draw(views(place.put(x)))
    assert isinstance(view, place.xp.ndarray)
    assert (view.shape, view.dtype) == (x.shape, x.dtype)
    assert ck.asnumpy(view).tobytes() == x.tobytes()


@pytest.mark.parametrize(
    "oddity",
    [
        lambda x: min(x.strides) < 0,
        lambda x: x.ctypes.data % 16,
        lambda x: 0 < x.strides[0] < x.strides[1],
        lambda x: x.strides[1] == 2 and x.strides[0] % 16 == 0 and not x.flags.c_contiguous,
    ],
)
def test_views_reach_each_kind_of_layout(oddity):
    assert oddity(find(views(np.ones((3, 8), ck.bfloat16)), oddity))


@pytest.mark.parametrize(
    ("kind", "holds"),
    [
        ("normal", lambda x: 0.5 < x.std() < 2),
        ("shifted", lambda x: x.min() > 3),
        ("very_negative", lambda x: x.max() < -10),
        ("mostly_neg_inf", lambda x: 0.5 < np.isneginf(x).mean() < 1),
        ("nonfinite", lambda x: np.isnan(x).any() and np.isposinf(x).any()),
    ],
)
@given(data=st.data())
def test_kinds_of_values(kind, holds, data):
    assert holds(data.draw(arrays(np.float32, (1000,), values=kind)))


def test_bad_arguments_and_a_missing_hypothesis(monkeypatch):
    with pytest.raises(ValueError, match="values must be one or more of"):
        arrays(np.float32, (1,), values="odd")
    with pytest.raises(TypeError, match="got int32"):
        find(arrays(np.int32, (1,)), lambda _: True)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match="pip install hypothesis"):
        float_dtypes()


def test_close_values_pass():
    special = [np.nan, np.inf, -np.inf, 0.1]
    assert_close(np.array(special, np.float16), special)
    assert_close(np.zeros((0, 3)), np.zeros((0, 3)))
    assert_close(1.05, 1.0, rtol=0.1)
    assert_close(np.array([True]), np.array([True]))


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([1.0], [[1.0]], "shapes differ"),
        ([[1.0, 2.0], [3.5, 4.1]], [[1.0, 2.0], [3.0, 4.0]], r"2 of 4 .* worst at \(1, 0\): got 3.5, expected 3.0"),
        ([np.nan], [1.0], "got nan"),
        ([1.0], [np.nan], "expected nan"),
        ([1e300], [np.inf], "expected inf"),
        ([-np.inf], [np.inf], "expected inf"),
        (np.zeros(3, ck.bfloat16), [1e-9] * 3, "3 of 3"),
        ([2**60], [2**60 + 1], "1 of 1"),
    ],
)
def test_different_values_fail(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)
