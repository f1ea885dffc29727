"""The elementwise operators' values, dtypes and gradients."""

import inspect
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, without_last
from tests.helpers.support import BF16, BOOL, F16, F32, F64, FLOATS, close, each, put, run, same, share, wide
from tests.ops.elementwise import pointwise
from tests.ops.elementwise.pointwise import (
    BINARY,
    COMPARISONS,
    DERIVATIVES,
    SATURATING,
    UNARY,
    check_gradients,
    operator,
)

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    2.0,
    3.0,
    1e-4,
    11.0,
    -17.0,
    60.0,
    -60.0,
    3e4,
    -3e4,
    np.inf,
    -np.inf,
    np.nan,
]
NO_BOOLS = ["negative", "subtract", "relu", "reciprocal", "sign"]


def dtypes_for(name):
    return support.dtypes.filter(lambda dtype: dtype != BOOL) if name in NO_BOOLS else support.dtypes


def defined(name, *operands):
    """Removes the integers for which NumPy has no result: reciprocals of 0 and negative exponents."""
    *rest, last = operands
    if isinstance(last, np.ndarray) and last.dtype.kind in "iu":
        if name == "reciprocal":
            last = np.where(last == 0, 1, last)
        elif name == "power":
            last = np.asarray(last & 63)
    return [*rest, last]


@each("name", UNARY)
@share(0.15)
@given(data=st.data())
def test_unary(place, name, data):
    (x,) = defined(name, data.draw(support.arrays(data.draw(dtypes_for(name)), data.draw(support.shapes()))))
    pointwise.check(name, run(place, operator(name), x, data=data), x)


@each("name", sorted(set(pointwise.FLOAT_FUNCTIONS) & set(UNARY)))
@each("dtype", [F16, BF16])
def test_every_16_bit_value(place, name, dtype):
    """The kernels' quick forms for 16 bits can be wrong at a few values, which drawing would seldom find."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    pointwise.check(name, run(place, operator(name), x), x)
    if name in SATURATING:
        x = x[abs(np.float32(x)) < 3e4]
        dy = np.ones_like(x)
        check_gradients(name, run(place, support.with_gradients(operator(name)), dy, x)[1:], dy, [x])


@each("name", BINARY)
@share(0.25)
@given(data=st.data())
def test_binary_with_broadcasting_and_promotion(place, name, data):
    shape, first = data.draw(support.shapes()), data.draw(dtypes_for(name))
    dtypes = first, data.draw(st.just(first) | support.dtypes)
    operands = [data.draw(support.arrays(dtype, data.draw(support.broadcastable(shape)))) for dtype in dtypes]
    operands = defined(name, *operands)
    pointwise.check(name, run(place, operator(name), *operands, data=data), *operands)


@each("name", BINARY)
@share(0.12)
@given(data=st.data(), scalar=st.sampled_from([0.1, 2, 3, 0, True, -1.7, 100, 1e-3, 1000.1]), first=st.booleans())
def test_python_scalars_are_weak(place, name, data, scalar, first):
    x = data.draw(support.arrays(data.draw(dtypes_for(name)), data.draw(support.shapes(max_rank=2))))
    operands = defined(name, *((scalar, x) if first else (x, scalar)))
    pointwise.check(name, run(place, operator(name), *operands, data=data), *operands)


@each("name", UNARY + BINARY)
def test_special_values_in_every_float_dtype(place, name):
    for dtype in FLOATS:
        values = np.array(SPECIAL).astype(dtype)
        operands = [values] if name in UNARY else [x.copy() for x in np.meshgrid(values, values)]
        pointwise.check(name, run(place, operator(name), *operands, twice=False), *operands)


@each("name", ["add", "less"])
def test_every_pair_of_dtypes(place, name):
    values = [
        support.normal(0, dtype, 9) if dtype in FLOATS else support.whole_range(0, dtype, 9) for dtype in support.DTYPES
    ]
    for a in values:
        for b in values:
            pointwise.check(name, operator(name)(place.put(a), place.put(b)[::-1]), a, b[::-1])


@given(data=st.data())
def test_where(place, data):
    shape = data.draw(support.shapes())
    cond, x, y = (
        data.draw(support.arrays(data.draw(dtypes), data.draw(support.broadcastable(shape))))
        for dtypes in (st.just(BOOL), support.floats, support.floats | support.dtypes)
    )
    x, y = data.draw(st.permutations([x, y]) | st.sampled_from([(y, y), (y, 2), (-np.inf, y)]))
    dtype = support.result_dtype(lambda a, b: np.where(True, a, b), x, y)
    expected = np.where(cond, *(np.asarray(side).astype(dtype) for side in (x, y)))
    same(run(place, ck.where, cond, x, y, data=data), expected)


@each("dtype", [F16, BF16])
def test_a_scalar_is_not_rounded_to_16_bits_in_arithmetic_but_is_in_comparisons(place, dtype):
    x = np.array([0.1, 0.5]).astype(dtype)
    same(ck.subtract(place.put(x), 0.1), x.astype(F32) - F32.type(0.1), dtype)
    same(ck.multiply(place.put(np.array([2.0**-10], dtype)), 2.0**20), [1024], dtype)
    same(ck.equal(place.put(x), 0.1), [True, False])


@each("name", COMPARISONS)
def test_integers_compare_exactly(place, name):
    signed, unsigned = np.array([-1, 2**63 - 1, 2**53 + 1]), np.array([2**64 - 1, 2**63, 2**53], np.uint64)
    narrow = np.array([0, 44, 255], np.uint8)
    pairs = [(signed, unsigned), (unsigned, signed), (narrow, 300), (-1, narrow), (signed, 2**53), (signed, 2**70)]
    for a, b in [*pairs, (unsigned, 2**64 - 2), (unsigned, -1)]:
        same(run(place, operator(name), a, b), getattr(np, name)(a, b))


def test_lists_and_numpy_scalars_have_numpys_dtypes(place):
    x = place.put(np.array([1, 2], F16))
    same(support.fetch(place, ck.add(x, [0.5, 0.25])), [1.5, 2.25], F64)
    same(ck.add([[1], [2]], place.put(np.array([1, 2], np.int8))), [[2, 3], [3, 4]], np.int64)
    same(ck.multiply(x, np.float32(2)), [2, 4], F32)
    same(ck.multiply(x, np.float64(2)), [2, 4], F64)


def test_scalars_alone_give_a_host_array():
    for result, expected in [(ck.add(1, 2), 3), (ck.exp(0.0), 1.0), (ck.less(1, 2.5), True), (ck.sum([1, 2]), 3)]:
        assert type(result) is np.ndarray
        same(result, expected)


@each("dtype", FLOATS)
def test_subnormals_survive(place, dtype):
    least = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    host = (least * np.arange(1, 17)).astype(dtype)
    x = place.put(host)
    same(ck.add(x, x), wide(host) * 2, dtype)
    same(ck.multiply(x, 3.0), wide(host) * 3, dtype)
    same(ck.divide(x, x), np.ones(16), dtype)
    same(ck.relu(x), host)
    same(ck.greater(x, 0), np.ones(16, bool))
    same(ck.astype(x, F64), wide(host))
    same(ck.sum(x), 136 * least, dtype)
    close(ck.sqrt(x), np.sqrt(wide(host)), dtype)
    close(ck.rsqrt(x), wide(host) ** -0.5, dtype)
    close(ck.log(x), np.log(wide(host)), dtype)


@given(data=st.data(), name=st.sampled_from(["add", "multiply", "less", "negative", "sigmoid"]))
def test_out_is_filled_and_returned(place, data, name):
    """`out` may be an odd view, of another dtype, and larger than the operands, which then broadcast to it."""
    shape, dtype = data.draw(support.shapes()), data.draw(support.floats)
    operands = [
        data.draw(support.arrays(dtype, data.draw(support.broadcastable(shape))))
        for _ in range(1 if name in UNARY else 2)
    ]
    plain = run(place, operator(name), *operands, twice=False)
    out_dtype = data.draw(st.sampled_from([plain.dtype, F64 if plain.dtype != F32 else F16]))
    out = put(place, np.ones(shape, out_dtype), data)
    assert operator(name)(*(put(place, x, data) for x in operands), out=out) is out
    expected = np.broadcast_to(wide(plain), shape)
    if out_dtype == plain.dtype or plain.dtype == BOOL:
        same(out, expected, out_dtype)
    else:
        finite = np.isfinite(expected)  # the wider `out` may or may not see the rounding to the operands' dtype
        close(ck.asnumpy(out)[finite], expected[finite], out_dtype, precision=dtype)


OVERLAPS = {
    "in place": lambda x: (x, x, x),
    "one ahead": lambda x: (x.reshape(-1)[:-1], x.reshape(-1)[1:], x.reshape(-1)[1:]),
    "one behind": lambda x: (x.reshape(-1)[1:], x.reshape(-1)[1:], x.reshape(-1)[:-1]),
    "reversed": lambda x: (x[::-1], x[:, ::-1], x),
    "transposed": lambda x: (x.transpose(), x, x),
    "its own first row": lambda x: (x, x[0], x),
    "its own first column": lambda x: (x[:, :1], x, x),
    "its own first element": lambda x: (x, x[0, 0, ...], x),
    "interleaved": lambda x: (x[:, 0::2], x[:, 1::2], x[:, 1::2]),
}


@each("overlap", OVERLAPS)
def test_out_may_overlap_the_inputs(place, overlap):
    host = support.normal(0, F32, (120, 120))
    x = put(place, host)
    for function, array in ((np.add, host), (ck.add, x)):
        a, b, out = OVERLAPS[overlap](array)
        function(a, b, out=out)
    same(x, host)


@each("name", DERIVATIVES)
@share(0.15)
@given(data=st.data(), seed=support.seeds)
def test_gradients(place, name, data, seed):
    shape, dtype = data.draw(support.shapes()), data.draw(support.floats)
    make = (
        support.positive
        if name in pointwise.POSITIVE_ONLY
        else data.draw(st.sampled_from([support.normal, support.small]))
    )
    operands = [make(seed, dtype, shape)]
    if name in BINARY:
        other = make(seed + 1, data.draw(st.just(dtype) | support.floats), data.draw(support.broadcastable(shape)))
        operands = data.draw(st.permutations([*operands, data.draw(st.sampled_from([other, other, 2, 0.75]))]))
    dy = support.normal(seed + 2, support.result_dtype(np.add, operands[0], operands[-1]), shape)
    result, *gradients = run(place, support.with_gradients(operator(name)), dy, *operands, data=data)
    pointwise.check(name, result, *operands)
    check_gradients(name, gradients, dy, operands)


@each("name", SATURATING)
@each("dtype", FLOATS)
def test_gradients_of_saturated_activations(place, name, dtype):
    x = np.array([-3e4, -1000, -100, -20, -6, 0, 6, 20, 100, 1000, 3e4]).astype(dtype)
    dy = np.ones_like(x)
    operands = [x, dy] if name == "swiglu" else [x]
    check_gradients(name, run(place, support.with_gradients(operator(name)), dy, *operands)[1:], dy, operands)


@pytest.mark.parametrize(
    ("base", "exponent", "by_base", "by_exponent"),
    [(0.0, 2.0, 0.0, 0.0), (0.0, 1.0, 1.0, 0.0), (0.0, 0.0, 0.0, 0.0), (2.0, 0.0, 0.0, np.log(2)), (-2, 3, 12, np.nan)],
)
def test_gradient_of_power_at_zero_and_below(place, base, exponent, by_base, by_exponent):
    operands = [np.array([value], F32) for value in (1, base, exponent)]
    _, *gradients = run(place, support.with_gradients(ck.power), *operands)
    close(np.concatenate(gradients), [by_base, by_exponent], F32)


@share(0.4)
@given(data=st.data(), dtype=support.floats, seed=support.seeds)
def test_gradient_of_where_selects_and_does_not_multiply(place, data, dtype, seed):
    shape = data.draw(support.shapes())
    cond = support.small(seed, BOOL, data.draw(support.broadcastable(shape)))
    operands = [data.draw(support.arrays(dtype, each)) for each in (shape, data.draw(support.broadcastable(shape)))]
    dy = data.draw(support.arrays(dtype, shape, ["normal", "nonfinite"]))
    _, *gradients = run(place, support.with_gradients(ck.where), dy, cond, *operands, data=data)
    for gradient, x, chosen in zip(gradients, operands, (cond, ~cond), strict=True):
        terms = np.where(chosen, wide(dy), 0)
        with np.errstate(invalid="ignore"):
            expected, size = (support.unbroadcast(t, x.shape) for t in (terms, abs(terms)))
        close(gradient, expected, dtype, size, terms=dy.size)


def test_log_sigmoid_does_not_underflow(place):
    value, gradient = run(place, ck.value_and_grad(lambda z: -ck.log_sigmoid(z)), np.array(-110, F32))
    same(value, 110, F32), same(gradient, -1, F32)


@each("name", ["sign", "floor", "ceil", "round", "floor_divide"])
def test_steps_have_a_gradient_of_zero(place, name):
    operands = [support.positive(seed, F32, 5) for seed in range(1 + (name in BINARY))]
    for gradient in run(place, support.with_gradients(operator(name)), np.ones(5, F32), *operands)[1:]:
        same(gradient, np.zeros(5, F32))


@each("name", pointwise.BITWISE)
@share(0.2)
@given(data=st.data(), dtype=support.integers | st.just(BOOL))
def test_bitwise(place, name, data, dtype):
    shape = data.draw(support.shapes())
    operands = [data.draw(support.arrays(dtype, shape)) for _ in range(1 + (name != "invert"))]
    same(run(place, operator(name), *operands, data=data), getattr(np, name)(*operands))
    with pytest.raises(TypeError, match=f"float32; ck.{name} takes integers"):
        operator(name)(*(place.put(x.astype(F32)) for x in operands))


@each("dtype", [np.int8, np.int32, np.int64, np.uint32, np.uint64])
def test_integer_division_at_the_ends_of_the_range(place, dtype):
    info = np.iinfo(dtype)
    a, b = (
        x.copy() for x in np.meshgrid(*[np.array([info.min, info.max, 0, 1, 7, *[-1, -7] * (info.min < 0)], dtype)] * 2)
    )
    for name in ("floor_divide", "remainder"):
        pointwise.check(name, run(place, operator(name), a, b), a, b)


@share(0.5)
@given(data=st.data(), dtype=support.dtypes)
def test_clip(place, data, dtype):
    shape = data.draw(support.shapes())
    x = data.draw(support.arrays(dtype, shape))
    bounds = support.broadcastable(shape).flatmap(lambda shape: support.arrays(dtype, shape))
    low, high = (data.draw(st.none() | bounds) for _ in range(2))
    expected = support.exact(x) if low is None else np.maximum(support.exact(x), support.exact(low))
    expected = expected if high is None else np.minimum(expected, support.exact(high))
    same(run(place, ck.clip, x, low, high, data=data), expected, dtype)


def test_clip_gives_x_the_gradient_at_a_bound_and_ignores_integers_out_of_range(place):
    x, ones = np.arange(5, dtype=F32), np.ones(5, F32)
    for bounds, expected in [
        ((ones, 3 * ones), [[0, 1, 1, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]),
        ((3 * ones, ones), [[0] * 5, [0] * 5, [1] * 5]),
        ((ones, None), [[0, 1, 1, 1, 1], [1, 0, 0, 0, 0]]),
        ((None, ones), [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]),
    ]:
        same(np.stack(run(place, support.with_gradients(ck.clip), ones, x, *bounds)[1:]), expected, F32)
    same(run(place, ck.clip, np.array([0, 200], np.uint8), -1, 300), [0, 200], np.uint8)


@each("decimals", [1, 3, -1, -2, 20])
def test_round_to_decimals(place, decimals):
    for x in (
        np.array([1234.5678, -0.25, 0.35, 15, 25, 1e300, np.inf, np.nan]),
        np.array([1250, -1350, 15, 7], np.int32),
    ):
        with np.errstate(all="ignore"):
            expected = np.where(abs(x) == 1e300, x, np.round(x, decimals))
        same(run(place, ck.round, x, decimals), expected)
    same(run(place, ck.round, np.array([0.5, 1e30], F32), 60), [0.5, 1e30], F32)


@pytest.mark.sampled(6)
@each("name", ["multiply", "divide", "swiglu", "where"])
@each("shape", [(40, 33), (33,), (40, 1), ()])
def test_a_large_call_sums_its_gradients_in_one_pass(device, specialised, name, shape):
    dy, *operands = (support.positive(seed, BF16, each) for seed, each in enumerate([(40, 33), (40, 33), shape]))
    mask = device.put(np.ones(33, bool))
    function = (lambda x, y: ck.where(mask, y, x)) if name == "where" else operator(name)
    report = ck.explain(ck.vjp(function, *map(device.put, operands))[1], device.put(dy))
    assert len([kernel for kernel in report.kernels if not kernel.startswith("reduce")]) == 1
    if name == "where":
        same(report.result[0], 0 * dy, BF16)
        close(report.result[1], support.unbroadcast(wide(dy), shape), BF16, terms=dy.size)
    else:
        check_gradients(name, report.result, dy, operands)


def test_a_boolean_exponent(place):
    for exponent in (True, np.True_):
        same(ck.power(place.put(np.array([2, 3])), exponent), [2, 3])


@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(corrupt, dtype):
    """The inputs reach far into the activations' tails, where values and slopes are tiny."""
    for name in DERIVATIVES:
        x = np.random.default_rng(0).uniform(0.25 if name in pointwise.POSITIVE_ONLY else -9, 9, (24, 24)).astype(dtype)
        x[-1] = 0.5
        operands = [x, support.positive(1, dtype, x.shape)][: 1 + (name in BINARY)]
        operands[-1][-1, -1] = 0.25  # so that maximum and minimum give both operands a gradient in the last elements
        dy = support.normal(2, dtype, x.shape)
        results = support.with_gradients(operator(name))(dy, *operands)

        def check(results, name=name, dy=dy, operands=operands):
            pointwise.check(name, results[0], *operands)
            check_gradients(name, results[1:], dy, operands)

        assert_caught(check, results, map(corrupt, results))


def test_the_oracle_catches_a_broadcast_sum_that_stops_early():
    dy, *operands = (support.normal(seed, BF16, shape) for seed, shape in enumerate([(600, 4), (600, 4), 4]))
    right, wrong = (support.with_gradients(ck.multiply)(each, *operands)[1:] for each in (dy, without_last(dy, 0)))
    assert_caught(lambda results: check_gradients("multiply", results, dy, operands), right, wrong)


@each(("name", "inputs"), [("exp", ["x"]), ("add", ["x", "y"])])
def test_a_function_made_from_a_row_is_an_ordinary_function(name, inputs):
    function = getattr(ck, name)
    assert list(inspect.signature(function).parameters) == [*inputs, "out"]
    assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(TypeError, match=rf"^{name}\(\) missing"):
        function()
