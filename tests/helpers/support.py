"""What the operators' tests share: dtypes, inputs, a way to call, and a comparison with error bounds."""

import inspect
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

import cukern as ck

BOOL, F16, BF16, F32, F64 = map(np.dtype, [bool, np.float16, ck.bfloat16, np.float32, np.float64])
FLOATS = [F32, BF16, F16, F64]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (32, 64, 8, 16)]
DTYPES = [*FLOATS, *INTEGERS, BOOL]
FINITE = ["normal", "normal", "shifted", "very_negative"]
ANY_VALUES = [*FINITE, "mostly_neg_inf", "nonfinite"]

floats = st.sampled_from(FLOATS)
integers = st.sampled_from(INTEGERS)
dtypes = floats | st.sampled_from(DTYPES)
seeds = st.integers(0, 2**32 - 1)
_two_in_three = st.sampled_from([False, True, True])


def share(fraction):
    """Settings with a part of the profile's examples, so that --examples scales every property."""
    return settings(max_examples=max(2, round(settings().max_examples * fraction)))


def each(name, values):
    """Parametrises a test, with readable names for dtypes and shapes."""
    return pytest.mark.parametrize(
        name, values, ids=lambda x: x.__name__ if inspect.isfunction(x) else str(x).replace(" ", "")
    )


OUTSIDE_SAMPLE = "not in the sample of variants; --all-variants runs it"


def skip_outside_sample(request, is_sampled):
    """For a test with slow cases, of which chosen ones must run. If any would do, use the marker `sampled`."""
    if not (is_sampled or request.config.getoption("--all-variants", default=False)):
        pytest.skip(OUTSIDE_SAMPLE)


def is_float(dtype):
    return dtype in FLOATS


def working_dtype(dtype):
    return F64 if dtype == F64 else F32


def result_dtype(function, *operands):
    """The dtype that a NumPy function gives for arrays and Python scalars, with bfloat16 promoting as float16."""
    given = [x.dtype for x in operands if isinstance(x, np.ndarray)]
    stand_ins = [np.ones(1, F16 if x.dtype == BF16 else x.dtype) if isinstance(x, np.ndarray) else x for x in operands]
    with np.errstate(all="ignore"):
        dtype = function(*stand_ins).dtype
    if dtype == F16 and BF16 in given:
        return F32 if F16 in given else BF16
    return dtype


def float_dtype(dtype):
    """The dtype that a float function gives."""
    return dtype if is_float(dtype) else np.result_type(dtype, F16)


def wide(x):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(F64)


def exact(x):
    """`x` in a dtype that NumPy computes with, and with the same values."""
    return wide(x) if is_float(x.dtype) else x


@st.composite
def shapes(draw, min_rank=0, max_rank=6, limit=600, empty=True):
    shape = []
    for _ in range(draw(st.sampled_from(sorted(range(min_rank, max_rank + 1), key=lambda rank: abs(rank - 2))))):
        side = draw(st.sampled_from([3, 1, 2, 4, 5, 8, 17, 32]))
        shape.append(side if side * math.prod(shape) <= limit else 1)
    shape = list(draw(st.permutations(shape)))
    if empty and shape and draw(st.integers(0, 9)) == 7:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(shape)


@st.composite
def broadcastable(draw, shape, same_rank=False):
    """A shape that broadcasts to `shape`."""
    if draw(st.booleans()):
        return shape
    start = 0 if same_rank else draw(st.integers(0, len(shape)))
    return tuple(draw(st.sampled_from([side, 1])) for side in shape[start:])


def axes(rank):
    return st.integers(-rank, rank - 1)


def arrays(dtype, shape, values=ANY_VALUES):
    """Arrays of any dtype. Integers are small, so that they tie, or reach the ends of their range."""
    if is_float(dtype):
        return ck.testing.arrays(dtype, shape, values=values)
    return st.builds(lambda seed, whole: (whole_range if whole else small)(seed, dtype, shape), seeds, st.booleans())


def normal(seed, dtype, shape, centre=0.0):
    return np.asarray(np.random.default_rng(seed).normal(centre, 1, shape)).astype(dtype)


def positive(seed, dtype, shape):
    return np.asarray(np.random.default_rng(seed).uniform(0.25, 3, shape)).astype(dtype)


def small(seed, dtype, shape):
    """Whole numbers up to 3 in size. Their sums are exact in float32 in any order, so one lost term shows."""
    low, high = {"b": (0, 1), "u": (0, 3)}.get(np.dtype(dtype).kind, (-3, 3))
    return np.asarray(np.random.default_rng(seed).integers(low, high + 1, shape)).astype(dtype)


def with_heavy_ends(x, extra):
    """`x` plus `extra` at both ends of each row, where a wrong loop bound loses terms.

    One ordinary term of a long sum is within the sum's rounding error, so its loss would not show.
    """
    heavy = wide(x)
    heavy[..., [0, -1]] += extra
    return heavy.astype(x.dtype)


def whole_range(seed, dtype, shape):
    if dtype == BOOL:
        return small(seed, dtype, shape)
    random, info = np.random.default_rng(seed), np.iinfo(dtype)
    ends = random.choice(np.array([info.min, info.max, info.max - 1, 0], dtype), shape)
    return np.where(random.random(shape) < 0.2, ends, random.integers(info.min, info.max, shape, dtype, endpoint=True))


def indices(seed, dtype, shape, count, negative=False):
    """Valid indices into `count` places, as far as the dtype reaches."""
    info = np.iinfo(dtype)
    low = max(-count, info.min) if negative else 0
    return np.asarray(np.random.default_rng(seed).integers(low, max(min(count, info.max), 1), shape)).astype(dtype)


def bits(x):
    if isinstance(x, list | tuple):
        return list(map(bits, x))
    return ck.asnumpy(x).tobytes()


def put(place, x, data=None):
    """A copy of an array on `place`: an odd view if hypothesis's `data` is given. Anything else stays as it is."""
    if not isinstance(x, np.ndarray):
        return x
    placed = place.put(x.copy())
    return data.draw(ck.testing.views(placed)) if data and data.draw(_two_in_three) else placed


def put_at(place, x, offset):
    """A contiguous copy of `x` on `place` that starts `offset` elements into its allocation."""
    buffer = np.concatenate([np.zeros(offset, x.dtype), x.reshape(-1)])
    return place.put(buffer)[offset:].reshape(x.shape)


def fetch(place, result):
    if isinstance(result, list | tuple):
        return [fetch(place, x) for x in result]
    assert isinstance(result, place.xp.ndarray), f"got a {type(result).__name__} on {place.name}"
    return ck.asnumpy(result).copy()


def run(place, function, *arguments, data=None, twice=True):
    """`function`'s result on `place`, on the host. It must leave its inputs alone and give the same bits twice."""
    placed = [put(place, x, data) for x in arguments]
    result = fetch(place, function(*placed))
    if twice:
        assert bits(function(*placed)) == bits(result), "a second call gave other bits"
    for i, (x, original) in enumerate(zip(placed, arguments, strict=True)):
        assert not isinstance(original, np.ndarray) or bits(x) == bits(original), f"argument {i} was changed"
    return result


def with_gradients(function):
    """Makes f(*args) into g(dy, *args), which gives f's result and then the gradient of each float array."""

    def both(dy, *arguments):
        chosen = [i for i, x in enumerate(arguments) if hasattr(x, "dtype") and is_float(x.dtype)]

        def of_floats(*values):
            replaced = dict(zip(chosen, values, strict=True))
            return function(*(replaced.get(i, x) for i, x in enumerate(arguments)))

        result, pullback = ck.vjp(of_floats, *(arguments[i] for i in chosen))
        return [result, *pullback(dy)]

    return both


def unbroadcast(x, shape):
    """`x` summed over the axes along which `shape` was broadcast."""
    x = np.sum(x, tuple(range(np.ndim(x) - len(shape))))
    return np.sum(x, tuple(i for i, side in enumerate(shape) if side == 1), keepdims=True)


def same(actual, expected, dtype=None):
    """Asserts equal shapes, dtypes and values, NaN included. `expected` is first rounded to `dtype`, if given."""
    __tracebackhide__ = True
    actual, expected = ck.asnumpy(actual), np.asarray(expected)
    with np.errstate(all="ignore"):
        expected = expected if dtype is None else expected.astype(dtype)
    assert actual.dtype == expected.dtype, f"got dtype {actual.dtype}, expected {expected.dtype}"
    np.testing.assert_array_equal(exact(actual), exact(expected), strict=True)


def agree(actual, expected):
    """Asserts that two computations of one array are close, in each row by that row's own size."""
    __tracebackhide__ = True
    ck.testing.assert_close(actual, expected, axis=-1 if np.ndim(expected) else None)


def rounding_error(x, dtype):
    """The most that rounding to `dtype` moves a value of this size."""
    info = ml_dtypes.finfo(dtype)
    return np.maximum(float(info.eps) * abs(x), float(info.smallest_subnormal)) / 2


def arithmetic_error(size, dtype, terms=0):
    """A few epsilons of `size` in the dtype that `dtype` computes in, and a random walk's drift over `terms`."""
    fine = np.finfo(working_dtype(dtype))
    return (8 + terms**0.5 / 2) * (float(fine.eps) * size + float(fine.tiny))


def close(actual, expected, dtype, size=None, *, terms=0, precision=None, inherited=0.0):
    """Asserts that `actual` is one rounding to `dtype` of a value that is a few epsilons of `size` from `expected`.

    `size` is the magnitude that errors are relative to: |expected| by default, and for a sum the sum of its terms'
    magnitudes. The epsilon is that of `precision`, by default float32 or float64. A sum of `terms` numbers gets
    the drift of a random walk as well. `inherited` bounds the error that comes from values which were rounded on the
    way. Integers, infinities and NaN must match exactly.
    """
    __tracebackhide__ = True
    if not is_float(dtype):
        return same(actual, expected, dtype)
    actual, expected = ck.asnumpy(actual), wide(expected)
    assert actual.dtype == dtype, f"got dtype {actual.dtype}, expected {dtype}"
    assert actual.shape == expected.shape, f"got shape {actual.shape}, expected {expected.shape}"
    with np.errstate(all="ignore"):
        size = abs(expected) if size is None else size
        slack = arithmetic_error(size, precision or dtype, terms) + inherited
        if precision in (F16, BF16):
            coarse = ml_dtypes.finfo(precision)
            slack = slack + 2 * float(coarse.eps) * (size + float(coarse.tiny))
        slack = np.where(np.isfinite(slack) & np.isfinite(expected), slack, 0)
        got, low, high = wide(actual), *(wide(np.asarray(expected + d).astype(dtype)) for d in (-slack, slack))
        wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(expected)))
        if wrong.any():
            excess = np.where(wrong, np.nan_to_num(abs(got - expected) / slack, nan=np.inf), -1)
            at = tuple(map(int, np.unravel_index(excess.argmax(), got.shape)))
            raise AssertionError(
                f"{wrong.sum()} of {wrong.size} {dtype} elements are wrong; worst at {at}: got {got[at]}, "
                f"expected {expected[at]} within {slack[at]:.3g} before rounding"
            )
    return None
