"""gelu_mlp and its gradient, composed and in the Hopper GEMM's epilogues."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.gemm import hopper
from tests.helpers import support
from tests.helpers.bounded import Bounded, check
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, with_small_region, without_last
from tests.helpers.support import (
    BF16,
    F16,
    F32,
    F64,
    arithmetic_error,
    bits,
    each,
    run,
    same,
    share,
    wide,
    with_gradients,
)
from tests.ops.elementwise import pointwise

SIDES = st.sampled_from([3, 1, 8, 17, 0])
FORMS = each("approximate", [False, True])


def gelu_and_derivative(x, approximate):
    name = "gelu_tanh" if approximate else "gelu"
    return pointwise.FLOAT_FUNCTIONS[name](x), pointwise.DERIVATIVES[name](x)[0]


def reference(approximate, *arrays):
    """The result and all gradients. Whatever a composition of operators or an epilogue stores may be rounded."""
    dtype, leading = arrays[0].dtype, math.prod(arrays[0].shape[:-1])
    dy, x, up, up_bias, down, down_bias = (0.0 if each is None else wide(each) for each in arrays)
    x, dy = (each.reshape(leading, each.shape[-1]) for each in (x, dy))
    exact_x, exact_dy, ones = Bounded(x, 0 * x), Bounded(dy, 0 * dy), np.ones((leading, 1))

    before = exact_x.times(up.T, dtype, up_bias).rounded(dtype)
    low, middle, high = (
        np.array(gelu_and_derivative(before.value + side * before.error, approximate)) for side in (-1, 0, 1)
    )
    moved = np.maximum(abs(low - middle), abs(high - middle))
    hidden = Bounded(middle[0], moved[0] + arithmetic_error(abs(before.value), dtype)).rounded(dtype)
    derivative = Bounded(middle[1], moved[1] + arithmetic_error(2, dtype)).rounded(dtype)
    d_hidden = exact_dy.times(down, dtype).rounded(dtype)
    error = d_hidden.error * (abs(derivative.value) + derivative.error) + abs(d_hidden.value) * derivative.error
    d_before = Bounded(d_hidden.value * derivative.value, error).rounded(dtype)

    results = [
        hidden.times(down.T, dtype, down_bias),
        d_before.times(up, dtype),
        d_before.transposed().times(x, dtype),
        d_before.transposed().times(ones, dtype),
        hidden.transposed().times(dy, dtype).transposed(),
        exact_dy.transposed().times(ones, dtype),
    ]
    return [
        Bounded(*(each.reshape(like.shape) for each in result))
        for result, like in zip(results, arrays, strict=True)
        if like is not None
    ]


def draw(seed, dtype, leading, inputs, hidden, outputs, biased=(True, True)):
    """dy, then the arguments."""
    shapes = (*leading, outputs), (*leading, inputs), (hidden, inputs), (hidden,), (outputs, hidden), (outputs,)
    scales = 1, 1, max(inputs, 1) ** -0.5, biased[0], max(hidden, 1) ** -0.5, biased[1]
    return [
        (support.normal(seed + i, F32, shape) * scale).astype(dtype) if scale else None
        for i, (shape, scale) in enumerate(zip(shapes, scales, strict=True))
    ]


def both(approximate):
    return with_gradients(lambda *arguments: ck.gelu_mlp(*arguments, approximate=approximate))


def with_small_regions(arrays):
    return [None if x is None else with_small_region(x, factor=2.0**-5) for x in arrays]


@share(0.3)
@given(
    data=st.data(),
    dtype=support.floats,
    sides=st.tuples(SIDES, SIDES, SIDES),
    biased=st.tuples(st.booleans(), st.booleans()),
    approximate=st.booleans(),
    seed=support.seeds,
)
def test_against_the_formulas(place, data, dtype, sides, biased, approximate, seed):
    arrays = draw(seed, dtype, data.draw(support.shapes(max_rank=3, limit=20)), *sides, biased)
    arrays = with_small_regions(arrays) if data.draw(st.booleans()) else arrays
    check(run(place, both(approximate), *arrays, data=data), reference(approximate, *arrays), dtype)


@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(corrupt, dtype):
    arrays = with_small_regions(draw(0, dtype, (96,), 40, 264, 48))
    results, references = both(True)(*arrays), reference(True, *arrays)
    assert_caught(lambda results: check(results, references, dtype), results, map(corrupt, results))


def test_the_oracle_catches_a_sum_that_stops_early():
    dy, x, up, up_bias, down, down_bias = arrays = draw(0, BF16, (600,), 40, 560, 24)
    y, dx, *_ = both(True)(dy, x, up, up_bias, without_last(down), down_bias)
    _, _, *of_weights = both(True)(without_last(dy, 0), *arrays[1:])
    references = reference(True, *arrays)
    assert_caught(lambda results: check(results, references, BF16), both(True)(*arrays), [y, dx, *of_weights])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: np.ones((2, 9))}, ValueError, r"x has shape \(2, 9\) and up_weight \(4, 3\)"),
        ({2: np.ones(3)}, ValueError, r"up_bias has shape \(3,\); it must be \(4,\)"),
        ({3: np.ones((4, 5))}, ValueError, r"the hidden layer has shape \(2, 4\) and down_weight \(4, 5\)"),
        ({4: np.ones((1, 5))}, ValueError, r"down_bias has shape \(1, 5\); it must be \(5,\)"),
        ({3: None}, TypeError, "down_weight"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = dict(enumerate(draw(0, F64, (2,), 3, 4, 5)[1:])) | changes
    with pytest.raises(error, match=message):
        ck.gelu_mlp(*(support.put(place, x) for x in arguments.values()))


def test_weights_stored_as_inputs_by_outputs_get_gradients_in_that_order(place):
    _, x, up, _, down, _ = draw(0, F32, (2, 5), 3, 4, 6)
    x, *weights = map(place.put, (x, up.T.copy(), down.T.copy()))
    for layers in (lambda u, d: ck.gelu_mlp(x, u.T, None, d.T, None), lambda u, d: ck.matmul(ck.linear(x, u.T), d)):
        report = ck.explain(ck.grad(lambda pair, layers=layers: layers(*pair).sum()), weights)
        assert all(gradient.flags.c_contiguous for gradient in report.result)
        assert "copy" not in [call.op for call in report.calls]


@pytest.fixture
def always_fused(monkeypatch):
    monkeypatch.setattr(hopper, "is_fast_unsplit", lambda *_: True)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


def epilogues(report):
    launches = (each for call in report.calls for each in call.launches if each.kernel == "gemm_hopper")
    return [each.variant["epilogue"] for each in launches if "epilogue" in each.variant]


@pytest.mark.hopper
@share(0.25)
@given(
    data=st.data(),
    dtype=st.sampled_from([F16, BF16]),
    sides=st.tuples(st.integers(1, 600), st.integers(1, 800), st.integers(1, 70).map((8).__mul__), st.integers(1, 800)),
    biased=st.tuples(st.booleans(), st.booleans()),
    approximate=st.booleans(),
)
def test_the_epilogues_around_tile_edges(device, always_fused, data, dtype, sides, biased, approximate):
    arrays = draw(0, dtype, sides[:1], *sides[1:], biased)
    arrays = with_small_regions(arrays) if data.draw(st.booleans()) else arrays
    check(run(device, both(approximate), *arrays, data=data), reference(approximate, *arrays), dtype)


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "sides"), [(BF16, (2300, 768, 3072, 768)), (F16, (2100, 72, 4040, 136))], ids=str)
def test_many_work_tiles_for_each_cta_are_as_accurate_as_the_composition(cupy, dtype, sides):
    arrays = draw(0, dtype, sides[:1], *sides[1:])
    placed = list(map(cupy.asarray, arrays))
    report = ck.explain(both(True), *placed)
    assert epilogues(report) == ["Gelu<TanhForm>", "GeluBackward"]
    assert "map_elements" not in report.kernels
    composed = with_gradients(lambda x, a, b, c, d: ck.linear(ck.gelu(ck.linear(x, a, b), True), c, d))(*placed)
    references = reference(True, *arrays)
    check(report.result, references, dtype)
    for *results, (expected, _) in zip(report.result, composed, references, strict=True):
        ours, theirs = (abs(wide(ck.asnumpy(x)) - expected) for x in results)
        assert np.linalg.norm(ours) <= 1.25 * np.linalg.norm(theirs)
        assert ours.max() <= 2 * theirs.max()
    for _ in range(3):
        assert bits(both(True)(*placed)) == bits(report.result)


@pytest.mark.hopper
@FORMS
@each("dtype", [F16, BF16])
def test_every_finite_value_through_the_epilogues(cupy, always_fused, dtype, approximate):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 8)
    x = x[np.isfinite(wide(x)).all(1)]
    identity = cupy.asarray(np.eye(8, dtype=dtype))
    y, pullback = ck.vjp(
        lambda x: ck.gelu_mlp(x, identity, None, identity, None, approximate=approximate), cupy.asarray(x)
    )
    (dx,) = pullback(cupy.asarray(np.ones_like(x)))
    value, derivative = gelu_and_derivative(wide(x), approximate)
    info = ml_dtypes.finfo(dtype)
    # The derivative crosses 0, where it is a difference of terms of about 0.2.
    for got, expected, crossing in ((y, value, 0), (dx, derivative, 1e-5 * (abs(wide(x) + 0.75) < 0.1))):
        bound = 0.6 * float(info.eps) * abs(expected) + float(info.smallest_subnormal) + crossing
        assert (abs(wide(ck.asnumpy(got)) - expected) <= bound).all()


@pytest.mark.hopper
@each("wanted", range(5))
def test_one_gradient_alone_has_the_same_bits_and_no_needless_gemm(cupy, always_fused, wanted):
    dy, *arguments = map(cupy.asarray, draw(0, BF16, (3, 100), 40, 264, 24))
    expected = both(False)(dy, *arguments)
    alone = with_gradients(lambda x: ck.gelu_mlp(*arguments[:wanted], x, *arguments[wanted + 1 :]))
    report = ck.explain(alone, dy, arguments[wanted])
    assert bits(report.result) == bits([expected[0], expected[1 + wanted]])
    assert sum(map(report.kernels.count, ("gemm_hopper", "gemm_thin"))) == [4, 4, 3, 3, 2][wanted]


@pytest.mark.hopper
def test_nan_stays_in_its_row_and_a_graph_replays_the_epilogues(cupy, always_fused):
    dy, x, *weights = map(cupy.asarray, draw(0, BF16, (300,), 40, 264, 24))
    step = ck.capture(both(True))
    clean = step(dy, x, *weights)
    assert bits(clean) == bits(both(True)(dy, x, *weights))
    ck.fill(x[7, 3:4], math.nan)
    for got, expected in zip(step(dy, x, *weights)[:2], map(ck.asnumpy, clean), strict=False):
        expected[7] = np.nan
        same(got, expected)
