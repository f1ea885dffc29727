"""The hypothesis strategies of ck.testing."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cukern._base import DType, float_name, ml_dtypes
from cukern._cuda.layout import inverse_order
from cukern._dispatch import Array, placement

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_VALUE_KINDS = ("normal", "shifted", "very_negative", "mostly_neg_inf", "nonfinite")
_GAPS = (0, 8, 1, 3)  # in elements; 8 keeps 16-byte alignment


def _strategies() -> Any:
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError("ck.testing's strategies need hypothesis: pip install hypothesis") from error
    return strategies


def float_dtypes() -> "SearchStrategy[DType]":
    """A strategy for float16, bfloat16, float32 and float64.

    >>> from hypothesis import find
    >>> find(ck.testing.float_dtypes(), lambda dtype: dtype.itemsize == 4)
    dtype('float32')
    """
    types = np.float16, ml_dtypes().bfloat16, np.float32, np.float64
    strategy: SearchStrategy[DType] = _strategies().sampled_from([np.dtype(each) for each in types])
    return strategy


def arrays(dtype: Any, shape: Any, *, values: str | Sequence[str] = _VALUE_KINDS[:3]) -> "SearchStrategy[Array]":
    """A strategy for NumPy arrays of a float dtype, bfloat16 too. `dtype` and `shape` may be strategies.

    Hypothesis draws a seed, not each element, so large arrays are quick. Each array has one kind of `values`:
    "normal"; "shifted", the same around 10 or 1000; "very_negative", around -20 or -1000; "mostly_neg_inf"; or
    "nonfinite", with some NaN and infinities.

    >>> from hypothesis import find
    >>> find(ck.testing.arrays(ck.bfloat16, (2, 3)), lambda x: x.max() < -5).shape
    (2, 3)
    """
    st = _strategies()
    kinds = [values] if isinstance(values, str) else list(values)
    if not kinds or not set(kinds) <= set(_VALUE_KINDS):
        raise ValueError(f"values must be one or more of {_VALUE_KINDS}, got {values!r}")
    recipes = _kinds_and_seeds(tuple(kinds))
    if not isinstance(dtype, st.SearchStrategy) and not isinstance(shape, st.SearchStrategy):
        return recipes.map(lambda recipe: _random_array(dtype, shape, *recipe))
    dtypes, shapes = (x if isinstance(x, st.SearchStrategy) else st.just(x) for x in (dtype, shape))
    strategy: SearchStrategy[Array] = st.builds(
        lambda dtype, shape, recipe: _random_array(dtype, shape, *recipe), dtypes, shapes, recipes
    )
    return strategy


@functools.cache  # building and validating a strategy takes several times as long as drawing from it
def _kinds_and_seeds(kinds: tuple[str, ...]) -> "SearchStrategy[tuple[str, int]]":
    st = _strategies()
    strategy: SearchStrategy[tuple[str, int]] = st.tuples(st.sampled_from(kinds), st.integers(0, 2**32 - 1))
    return strategy


def _random_array(dtype: Any, shape: tuple[int, ...], kind: str, seed: int) -> Array:
    if not float_name(np.dtype(dtype)):
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {np.dtype(dtype)}")
    random = np.random.default_rng(seed)
    x = random.standard_normal(shape)
    if kind == "shifted":
        x += random.choice([10, 1000])
    elif kind == "very_negative":
        x -= random.choice([20, 1000])
    elif kind == "mostly_neg_inf":
        x[random.random(shape) < 0.9] = -np.inf
    elif kind == "nonfinite":
        x = np.where(random.random(shape) < 0.1, random.choice([np.nan, np.inf, -np.inf], shape), x)
    return x.astype(dtype)


def views(x: Array) -> "SearchStrategy[Array]":
    """A strategy for arrays that equal `x`, on its device, but have unusual memory layouts.

    Their axes are permuted, stepped, reversed or padded, and they start at any element. All bits are set in the
    gaps, so a stray read gives NaN. Half of them keep the last axis contiguous and their strides aligned.

    >>> from hypothesis import find
    >>> view = find(ck.testing.views(np.arange(3.0)), lambda x: x.strides[0] < 0)
    >>> view, view.flags.c_contiguous
    (array([0., 1., 2.]), False)
    """
    device, host = placement.device_of(x), placement.asnumpy(x)
    return _layouts(host.ndim).map(lambda layout: _lay_out(host, device, *layout))


@functools.cache
def _layouts(ndim: int) -> "SearchStrategy[Any]":
    st = _strategies()

    def layouts(aligned: bool) -> Any:
        fixed = 1 if aligned and ndim else 0
        free = ndim - fixed
        order = st.permutations(range(free)).map(lambda axes: [*axes, *range(free, ndim)])
        steps = st.tuples(*[st.sampled_from([1, 2] if aligned else [1, -1, 2])] * free, *[st.just(1)] * fixed)
        gaps = st.sampled_from(_GAPS[:2] if aligned else _GAPS)
        return st.tuples(order, steps, gaps, gaps)

    strategy: SearchStrategy[Any] = st.one_of(layouts(aligned=True), layouts(aligned=False))
    return strategy


def _lay_out(
    x: Array, device: int | None, order: list[int], steps: tuple[int, ...], padding: int, offset: int
) -> Array:
    extents = [size * abs(step) for size, step in zip(x.shape, steps, strict=True)]
    stored = [extents[axis] + (padding if axis == order[-1] else 0) for axis in order]

    def view_of(buffer: Array) -> Array:
        box = buffer[offset:].reshape(stored).transpose(inverse_order(order))
        return box[(*map(slice, extents), ...)][(*(slice(None, None, step) for step in steps), ...)]

    buffer = np.full((offset + math.prod(stored)) * x.itemsize, 0xFF, np.uint8).view(x.dtype)
    view_of(buffer)[...] = x
    return view_of(placement.move(buffer, device))
