"""var, std, norm, prod, argmin, any and all, their gradients, and `dtype=` for sum and mean."""

import functools
import math
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.full_size import PERIOD, repeated
from tests.helpers.support import BF16, BOOL, F16, F32, F64, close, each, exact, put_at, run, same, share, wide
from tests.ops.reduce.test_reductions import axis_choices, last_terms

NAMES = ["var", "std", "norm", "prod"]
INT8, INT64, UINT8 = map(np.dtype, [np.int8, np.int64, np.uint8])
# Each takes another way through the kernels: split or not, aligned or not, along rows or down columns.
SIZED = [
    ((70003,), None),
    ((21, 1024), 1),
    ((700, 7), 1),
    ((9001, 3), 0),
    ((5000, 16), 0),
    ((3, 2001), 0),
    ((20, 5, 130), (0, 2)),
]
# float16 compiles to the code of bfloat16 but for its conversions, and each dtype costs the emulator six builds.
dtypes = st.sampled_from([F32, BF16, F64, INT8, INT64, UINT8, BOOL])
floats = st.sampled_from([F32, BF16, F64])


def extended(x):
    """In a float with more range and precision than any that is being tested, where the machine has one."""
    return exact(x).astype(np.longdouble)


def count_of(x, axis):
    return x.size if axis is None else math.prod(x.shape[i] for i in np.atleast_1d(axis).astype(int))


def terms(name, x, axis):
    """Every rounding in a product is relative to the whole result, so it drifts four times as far as a sum may."""
    return count_of(x, axis) * (16 if name == "prod" else 1)


def reference(name, x, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name == "norm":
            return np.sqrt(np.sum(extended(x) ** 2, **options))
        return getattr(np, name)(extended(x), **options)


def check(name, result, x, axis=None, **options):
    __tracebackhide__ = True
    if name == "prod" and not support.is_float(x.dtype):
        return same(result, np.prod(x, axis, **options))
    dtype = x.dtype if support.is_float(x.dtype) else F64
    return close(result, reference(name, x.astype(dtype), axis=axis, **options), dtype, terms=terms(name, x, axis))


def product_of_others(x, axis):
    reduced = list(range(x.ndim)) if axis is None else [int(i) for i in np.atleast_1d(axis)]
    ends = list(range(-len(reduced), 0))
    moved = np.moveaxis(extended(x), reduced, ends)
    rows = np.pad(moved.reshape(-1, count_of(x, axis)), ((0, 0), (1, 1)), constant_values=1)
    others = np.cumprod(rows, 1)[:, :-2] * np.cumprod(rows[:, ::-1], 1)[:, ::-1][:, 2:]
    return np.moveaxis(others.reshape(moved.shape), ends, reduced)


@np.errstate(all="ignore")
def check_gradient(name, dx, dy, x, axis, **options):
    __tracebackhide__ = True
    if not x.size:
        return same(dx, x)
    count, result = count_of(x, axis), reference(name, x, axis=axis, keepdims=True, **options)
    dy, size = extended(dy).reshape(result.shape), None
    if name == "prod":
        expected = dy * product_of_others(x, axis)
    elif name == "norm":
        expected = np.where(result == 0, 0, dy * extended(x) / result)
    else:
        shifted = extended(x) - extended(x).mean(axis, keepdims=True)
        deviations, divisor = shifted - shifted.mean(axis, keepdims=True), count - options.get("ddof", 0)
        factor = 2 * dy / divisor if name == "var" else np.where(result == 0, 0, dy / result / divisor)
        expected = factor * deviations
        size = wide(abs(factor) * (abs(deviations) + deviations.std(axis, keepdims=True)))
    return close(dx, expected, x.dtype, size, terms=terms(name, x, axis))


def differentiated(place, name, x, axis=None, data=None, **options):
    """Checks a result and its gradient, and returns them."""
    dy = support.normal(1, x.dtype, np.zeros(x.shape).sum(axis).shape)
    function = support.with_gradients(functools.partial(getattr(ck, name), axis=axis, **options))
    result, dx = run(place, function, dy, x, data=data, twice=bool(data))
    check(name, result, x, axis, **options)
    check_gradient(name, dx, dy, x, axis, **options)
    return result, dx


def sample(name, dtype, shape, axis):
    """The result owes much to each term if it is a product, and otherwise to the last one."""
    x = support.normal(0, F64, shape)
    if name == "prod":
        return (np.sign(x) * np.exp(support.normal(2, F64, shape) / 40)).astype(dtype)
    last_terms(x, axis)[...] = count_of(x, axis) ** 0.5
    return (x + 3 * (name != "norm")).astype(dtype)


@each("name", NAMES)
@share(0.5)
@given(data=st.data(), dtype=dtypes, shape=support.shapes(), keepdims=st.booleans())
def test_any_axes_of_any_view(place, name, data, dtype, shape, keepdims):
    x, axis = data.draw(support.arrays(dtype, shape)), data.draw(axis_choices(len(shape), several=True))
    options = {"ddof": data.draw(st.sampled_from([0, 1, 2.5]))} if name in ("var", "std") else {}
    result = run(place, functools.partial(getattr(ck, name), axis=axis, keepdims=keepdims, **options), x, data=data)
    check(name, result, x, axis, keepdims=keepdims, **options)


@pytest.mark.sampled(1)
@each("name", NAMES)
@share(0.3)
@given(data=st.data(), dtype=floats, seed=support.seeds, shape=support.shapes(limit=200))
def test_gradients(place, name, data, dtype, seed, shape):
    values = ["normal"] if name == "prod" else support.FINITE
    x = data.draw(support.arrays(dtype, shape, values) | st.just(support.small(seed, dtype, shape)))
    axis = data.draw(axis_choices(len(shape), several=True))
    options = {"ddof": data.draw(st.integers(0, 1))} if name in ("var", "std") and count_of(x, axis) > 1 else {}
    differentiated(place, name, x, axis, data, **options)


@each("name", ["argmin", "any", "all"])
@share(0.5)
@given(data=st.data(), dtype=dtypes, shape=support.shapes(), keepdims=st.booleans())
def test_argmin_any_and_all(place, name, data, dtype, shape, keepdims):
    x, axis = data.draw(support.arrays(dtype, shape)), data.draw(axis_choices(len(shape), name != "argmin"))
    function = functools.partial(getattr(ck, name), axis=axis, keepdims=keepdims)
    if name == "argmin" and not count_of(x, axis):
        with pytest.raises(ValueError, match=r"\bx\b"):
            function(place.put(x))
    else:
        same(run(place, function, x, data=data), getattr(np, name)(exact(x), axis, keepdims=keepdims))


@each(("shape", "axis"), [((70003,), None), ((9001, 3), 0)])
def test_the_last_element_decides(place, shape, axis):
    x = np.full(shape, -0.0, BF16)
    for value in (0, -1e-40, np.nan):
        x.flat[-1] = value
        for name, each_x in (
            ("argmin", x),
            ("any", x),
            ("all", wide(x) == 0),
            ("all", (1e-30 * (wide(x) == 0)).astype(BF16)),
        ):
            same(getattr(ck, name)(place.put(each_x), axis), getattr(np, name)(exact(each_x), axis))


@each(("shape", "axis"), SIZED)
@each(("name", "dtype"), [("var", BF16), ("std", F32), ("norm", BF16), ("prod", BF16), ("prod", F64)])
def test_large_inputs_and_their_gradients(place, shape, axis, name, dtype):
    x = sample(name, dtype, shape, axis)
    differentiated(place, name, x, axis)
    check(name, getattr(ck, name)(put_at(place, x, 3), axis), x, axis)


@each(("shape", "axis"), SIZED)
@each(("dtype", "offset"), [(F32, 4e6), (F64, 1e15)])
def test_a_large_offset_cancels_nothing(place, shape, axis, dtype, offset):
    noise = support.small(0, dtype, shape) / 4
    one_outlier = np.zeros(shape, dtype)
    one_outlier.flat[0] = 0.25
    for deviations in (noise, one_outlier):
        dy = support.normal(1, dtype, noise.sum(axis).shape)
        result, dx = run(place, support.with_gradients(lambda x: ck.var(x, axis)), dy, deviations + offset, twice=False)
        check("var", result, deviations, axis)
        check_gradient("var", dx, dy, deviations, axis)


@each("name", ["var", "std", "norm"])
@each("axis", [0, 1])
def test_the_gradient_is_zero_where_the_result_is(place, name, axis):
    x = np.full((37, 300), 0 if name == "norm" else 0.1, F32)
    for zeros in differentiated(place, name, x, axis):
        assert not zeros.any()


@each(("dtype", "scales"), [(F32, (1e36, 1e-30, 1e-42)), (BF16, (1e36, 1e-39)), (F64, (1e300, 1e-300, 1e-320))])
@each("axis", [0, 1])
def test_a_norm_neither_overflows_nor_underflows(place, dtype, scales, axis):
    for scale in scales:
        x = (support.normal(0, F64, (40, 300)) * scale).astype(dtype)
        result, _ = differentiated(place, "norm", x, axis)
        np.testing.assert_allclose(wide(result), wide(reference("norm", x, axis=axis)), rtol=1e-2)
    x = np.array([[np.inf, 1, 0], [np.inf, np.nan, 0], [1e-30, 1e30, 0]], dtype)
    check("norm", ck.norm(place.put(x), 1), x, 1)


@each(("dtype", "exponent"), [(F32, 100), (BF16, 100), (F64, 1000)])
def test_partial_products_may_be_out_of_range(place, dtype, exponent):
    x = np.tile(np.array([2.0**exponent, -(2.0**-exponent)], dtype), 4000)
    same(ck.prod(place.put(x)), 1, dtype)
    same(ck.prod(place.put(np.stack([x] * 3, 1)), 0), [1, 1, 1], dtype)
    same(ck.prod(place.put(x.reshape(-1, 2)), 0), [np.inf, 0], dtype)
    for pair in (x[[0, 2]], x[[1, 3]]):  # The product is out of range, and its gradient is not.
        same(ck.grad(ck.prod)(place.put(pair)), pair)


@each("axis", [0, 1])
def test_the_gradient_of_a_product_with_zeros(place, axis):
    rows = np.array([[2, 3, 4], [2, 0, 4], [0, 3, -0.0], [0, 0, 0]], F32)
    x = rows if axis else rows.T.copy()
    result, dx = differentiated(place, "prod", x, axis)
    assert np.count_nonzero(dx) == 4
    assert np.signbit(result).tolist() == [False, False, True, False]


def test_float16_results_may_exceed_its_range_on_the_way(place):
    x = np.tile(np.array([6e4, -6e4], F16), 50)
    differentiated(place, "std", x)
    differentiated(place, "norm", x)


def test_a_variance_that_overflows_is_infinite(place):
    same(ck.var(place.put(np.tile(np.array([1e30, -1e30, 0], F32), 99))), np.inf, F32)


def test_empty_axes(place):
    x = place.put(np.zeros((2, 0), F32))
    for name, value in {"var": np.nan, "std": np.nan, "norm": 0, "prod": 1, "any": False, "all": True}.items():
        same(getattr(ck, name)(x, 1), [value, value], BOOL if isinstance(value, bool) else F32)


@each("name", ["sum", "mean"])
@share(0.5)
@given(data=st.data(), source=dtypes, dtype=support.dtypes, shape=support.shapes(empty=False), seed=support.seeds)
def test_dtype(place, name, data, source, dtype, shape, seed):
    """The terms are small whole numbers, so that it does not matter how precisely they are added."""
    x, axis = np.asarray(abs(support.small(seed, source, shape))), data.draw(axis_choices(len(shape), several=True))
    result = run(place, functools.partial(getattr(ck, name), axis=axis, dtype=dtype), x, data=data)
    close(result, getattr(np, name)(exact(x), axis, F64 if support.is_float(dtype) else dtype), dtype)


@each("axis", [0, 1])
def test_dtype_widens_the_sum_and_not_the_input(place, axis):
    x = np.moveaxis(np.array([[2.0**30, 1, 1, 1, -(2.0**30), 1, 1, 1] * 99] * 9), 1, axis).astype(F32, order="C")
    same(ck.sum(place.put(x), axis, dtype=F64), [6 * 99] * 9, F64)
    ones = place.put(np.ones((257, 257), BF16))
    result, dx = support.with_gradients(lambda x: ck.mean(x, axis, dtype=F32))(place.put(np.ones(257, F32)), ones)
    same(result, np.ones(257, F32))
    same(dx, np.full((257, 257), 1 / 257), BF16)
    same(ck.sum(ones, axis, dtype="float32"), np.full(257, 257, F32))
    assert [call.op for call in ck.explain(ck.sum, ones, axis, dtype=F32).calls] == ["sum"]
    same(ck.sum(place.put(np.array([1.5, -2.5, 100, 100])), dtype=INT8), -57, INT8)


@each("name", NAMES)
def test_against_torch(name):
    torch = pytest.importorskip("torch")
    x = np.array([[1.0, -2, 4], [3, 3, 3], [0, 0, 0], [2, 0, 5]])
    leaf, options = torch.tensor(x, requires_grad=True), {"ddof": 1} if name in ("var", "std") else {}
    expected = getattr(leaf, name)(dim=1)
    expected.sum().backward()
    result, dx = support.with_gradients(lambda x: getattr(ck, name)(x, 1, **options))(np.ones(4), x)
    close(result, expected.detach().numpy(), F64)
    close(dx, leaf.grad.numpy(), F64, 1)


@each("name", NAMES)
@each("corrupt", CORRUPTIONS)
def test_the_oracle_catches_a_wrong_region(name, corrupt):
    x, dy = sample(name, BF16, (70, 515), 1), support.normal(1, BF16, 70)
    results = support.with_gradients(lambda x: getattr(ck, name)(x, 1))(dy, x)

    def check_both(results):
        check(name, results[0], x, 1)
        check_gradient(name, results[1], dy, x, 1)

    assert_caught(check_both, results, map(corrupt, results))


@pytest.mark.gpu
@each("dtype", [BF16, F16])
def test_more_than_2_to_the_31_elements(cupy, dtype):
    copies = 2**18 // PERIOD + 1
    rows = sample("var", dtype, (PERIOD, 8192), 1)
    x = repeated(cupy, rows, copies * PERIOD)
    for name in ("var", "norm", "argmin"):
        expected = np.argmin(wide(rows), 1) if name == "argmin" else reference(name, rows, axis=1)
        close(getattr(ck, name)(x, 1)[-PERIOD:], expected, INT64 if name == "argmin" else dtype, terms=8192)
    for axis in (0, None):
        close(ck.std(x, axis), reference("std", rows, axis=axis), dtype, terms=len(x))
    signs = np.where(wide(rows) < 3, -1, 1).astype(dtype)
    same(ck.prod(repeated(cupy, signs, copies * PERIOD), 0), wide(signs).prod(0) ** copies, dtype)
