"""The forms of ck.linear with fewer bits, against float64 on the dequantised values."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from tests.emulator import dry_hopper
from tests.helpers import support
from tests.helpers.corruptions import assert_caught, one_tile, tail, without_last
from tests.helpers.support import BF16, F16, F32, F64, bits, close, each, normal, same, share, wide, with_gradients

ROW_BLOCK, WEIGHT_BLOCK = (1, 128), (128, 128)
sizes = st.sampled_from([1, 5, 16, 72, 130, 256, 0])
batches = st.sampled_from([(7,), (), (1,), (2, 3), (140,), (0,)])
blocks = st.sampled_from([None, ROW_BLOCK, WEIGHT_BLOCK, (1, 32), (3, 7), (2, 256)])
float8s = st.sampled_from(["e4m3", "e5m2"])


def check_product(place, result, a, b, bias, dtype):
    """`result` must be a @ b.T + bias, for operands in float64.

    A GPU may round each operand to 16 bits, or cut the terms of a sum to 14. Those errors add up as a random walk.
    """
    __tracebackhide__ = True
    bias = 0 if bias is None else wide(bias)
    walk = 0 if place.xp is np else 2**-6 * np.sqrt(a**2 @ b.T**2)
    close(result, a @ b.T + bias, dtype, abs(a) @ abs(b.T) + abs(bias), terms=a.shape[-1], inherited=walk)


def restored(x, block):
    return ck.dequantize(ck.quantize(x, "e4m3", block=block), F64)


def rows(x):
    return x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])


def check_bias_gradient(result, dy):
    close(result, wide(rows(dy)).sum(0), dy.dtype, abs(wide(rows(dy))).sum(0), terms=len(rows(dy)))


def layer(seed, dtype, batch, n, k):
    """dy, x, the weight and the bias. Each 128 columns have a size of their own, so that a wrong scale shows."""
    arrays = (normal(seed + i, F64, shape) for i, shape in enumerate([(*batch, n), (*batch, k), (n, k), (n,)]))
    return [(x * 1.7 ** -(np.arange(x.shape[-1]) // 128)).astype(dtype) for x in arrays]


def moved(place, q, data=None):
    return ck.tree.map(lambda part: support.put(place, part, data), q)


def in_fp8(x, weight, bias=None):
    return ck.linear(x, weight, bias, precision="fp8")


def test_a_quantised_weight(place):
    @share(0.5)
    @given(st.data(), support.seeds, support.floats, batches, sizes, sizes, blocks)
    def check(data, seed, dtype, batch, n, k, block):
        dy, x, weight, bias = layer(seed, dtype, batch, n, k)
        q = ck.quantize(weight, data.draw(st.sampled_from(["int4", "int8", "e4m3", "e5m2"])), block=block)
        placed = moved(place, q, data)
        function = with_gradients(lambda x, bias: ck.linear(x, placed, bias))
        y, dx, dbias = support.run(place, function, dy, x, bias, data=data)
        check_product(place, y, wide(x), ck.dequantize(q, F64), bias, dtype)
        check_product(place, dx, wide(dy), ck.dequantize(q, F64).T, None, dtype)
        check_bias_gradient(dbias, dy)

    check()


def test_both_operands_quantised(place):
    @share(0.5)
    @given(st.data(), support.seeds, support.floats, batches.filter(len), sizes, sizes)
    def check(data, seed, dtype, batch, n, k):
        dy, x, weight, bias = layer(seed, dtype, batch, n, k)
        qs = [ck.quantize(each, data.draw(float8s), block=data.draw(blocks)) for each in (x, weight)]
        placed = moved(place, qs, data)
        function = with_gradients(lambda bias: ck.linear(*placed, bias, out_dtype=dtype))
        y, dbias = support.run(place, function, dy, bias, data=data)
        check_product(place, y, *(ck.dequantize(q, F64) for q in qs), bias, dtype)
        check_bias_gradient(dbias, dy)

    check()


def check_fp8(place, results, dy, x, weight, bias):
    (y, dx, dweight, dbias), dtype, square = results, x.dtype, restored(weight, WEIGHT_BLOCK)
    assert (y.shape, dx.shape) == (dy.shape, x.shape)
    check_product(place, rows(y), restored(rows(x), ROW_BLOCK), square, bias, dtype)
    check_product(place, rows(dx), restored(rows(dy), ROW_BLOCK), square.T, None, dtype)
    check_product(place, dweight, restored(rows(dy).T, ROW_BLOCK), restored(rows(x).T, ROW_BLOCK), None, dtype)
    check_bias_gradient(dbias, dy)


def test_fp8_quantises_all_three_products_along_their_sums(place):
    @share(0.5)
    @given(st.data(), support.seeds, support.floats, batches, sizes, sizes)
    def check(data, seed, dtype, batch, n, k):
        arrays = layer(seed, dtype, batch, n, k)
        check_fp8(place, support.run(place, with_gradients(in_fp8), *arrays, data=data), *arrays)

    check()


def test_the_oracle_notices_wrong_results_and_unquantised_ones(place):
    dy, x, weight, bias = arrays = layer(0, BF16, (140,), 136, 264)
    results = support.run(place, with_gradients(in_fp8), *arrays, twice=False)
    short = with_gradients(in_fp8)(without_last(dy, 0), without_last(x), weight, bias)
    unquantised = [*with_gradients(ck.linear)(*arrays)[:3], None]
    for wrong in map(one_tile, results), map(tail, results), short, unquantised:
        assert_caught(lambda results: check_fp8(place, results, *arrays), results, list(wrong))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(2048, 1536, 768), (1001, 515, 1290)])
def test_fp8_on_a_large_layer(device, m, n, k):
    arrays = layer(0, BF16, (m,), n, k)
    check_fp8(device, support.run(device, with_gradients(in_fp8), *arrays), *arrays)


def test_fp8_is_the_product_of_what_quantize_gives(place):
    _, x, weight, bias = map(place.put, layer(0, BF16, (9,), 136, 264))
    operands = ck.quantize(x, "e4m3", block=ROW_BLOCK), ck.quantize(weight, "e4m3", block=WEIGHT_BLOCK)
    same(in_fp8(x, weight, bias), ck.asnumpy(ck.linear(*operands, bias)))


def test_one_gradient_alone_has_the_same_bits(place):
    dy, x, weight, _ = map(place.put, layer(0, BF16, (2, 9), 40, 136))
    _, dx, dweight = with_gradients(in_fp8)(dy, x, weight)
    assert bits(with_gradients(lambda x: in_fp8(x, weight))(dy, x)[1]) == bits(dx)
    assert bits(with_gradients(lambda weight: in_fp8(x, weight))(dy, weight)[1]) == bits(dweight)


def test_dtypes_promote_and_each_gradient_has_that_of_its_array(place):
    dy, x, weight, _ = layer(0, F32, (3,), 8, 16)
    results = support.run(place, with_gradients(in_fp8), dy, x.astype(BF16), weight)
    assert [each.dtype for each in results] == [F32, BF16, F32]


@each("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_row(place, bad):
    _, x, weight, _ = layer(0, BF16, (5,), 16, 200)
    x[2, 150], x[3] = bad, 0
    y = wide(support.run(place, in_fp8, x, weight))
    assert np.isnan(y).sum(1).tolist() == [0, 0, 16, 0, 0]
    assert not y[3].any()


def test_operands_beyond_float16_may_have_a_product_in_it(place):
    qx, qweight = (ck.quantize(place.put(np.full((2, 16), value, F32)), "e4m3") for value in (2.0**20, 2.0**-30))
    same(ck.linear(qx, qweight, out_dtype=F16), np.full((2, 2), 2.0**-6), F16)


def test_checkpoint_capture_and_evaluate_keep_the_bits(place):
    def loss(weight, x, q):
        return ck.sum(ck.tanh(ck.linear(ck.tanh(in_fp8(x, weight)), q)))

    captured = ck.capture(ck.value_and_grad(loss))
    for seed in range(2):
        _, x, weight, _ = map(place.put, layer(seed, BF16, (6,), 32, 24))
        arguments = weight, x, ck.quantize(place.put(normal(seed, BF16, (8, 32))), "int4")
        wanted = bits(ck.value_and_grad(loss)(*arguments))
        assert bits(ck.value_and_grad(ck.checkpoint(loss))(*arguments)) == bits(captured(*arguments)) == wanted
        assert bits(ck.evaluate(loss)(*arguments)) == wanted[0]


BAD_CALLS = [
    (lambda x, q: ck.linear(x, x, precision="int8"), ValueError, "precision must be 'fp8' or None, got 'int8'"),
    (lambda x, q: ck.linear(x, q, precision="fp8"), ValueError, "quantises plain arrays"),
    (lambda x, q: ck.linear(x, q.values, precision="fp8"), TypeError, "weight has dtype uint8"),
    (lambda x, q: ck.linear(x, x.T, precision="fp8"), ValueError, r"x has shape \(4, 8\) and weight \(8, 4\)"),
    (lambda x, q: ck.linear(x, x, out_dtype=F32), ValueError, "out_dtype is only for a quantised x"),
    (lambda x, q: ck.linear(x, q, out_dtype=F32), ValueError, "out_dtype is only for a quantised x"),
    (lambda x, q: ck.linear(q, q, out_dtype=np.int32), TypeError, "the result has dtype int32"),
    (lambda x, q: ck.linear(q, x), TypeError, "weight is not quantised"),
    (lambda x, q: ck.linear(ck.quantize(x, "int8"), q), TypeError, "x is int8"),
    (lambda x, q: ck.linear(x.T, q), ValueError, r"x has shape \(8, 4\) and weight \(4, 8\)"),
    (lambda x, q: ck.linear(x, ck.quantize(x[None], "int8")), ValueError, r"weight \(1, 4, 8\)"),
    (lambda x, q: ck.linear(x, q, x[0]), ValueError, "bias has shape"),
    (lambda x, q: ck.linear(x, q, q), TypeError, "bias is a ck.Quantized"),
    (lambda x, q: ck.linear(q.values, q), TypeError, "x has dtype uint8"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_is_named(place, call, error, message):
    x = place.put(normal(0, BF16, (4, 8)))
    with pytest.raises(error, match=message):
        call(x, ck.quantize(x, "e4m3"))


@pytest.mark.emulator
def test_on_hopper_a_training_step_reads_each_array_once_and_replays():
    with dry_hopper.activate() as gpu:

        def record(call):
            gpu.restart()
            arrays = [gpu.cupy.empty(shape, BF16) for shape in [(2, 2048, 3072), (2, 2048, 768), (3072, 768)]]
            return gpu.record(lambda: call(with_gradients(in_fp8), *arrays))

        first, second = (record(lambda f, *arrays: f(*arrays)) for _ in range(2))
        assert first == second == record(lambda *arguments: ck.explain(*arguments).result)
        names = [event.name for event in first]
        assert names.count("quantize_tiles") == 3
        assert not {"dequantize", "map_elements", "cublas"} & set(names)
        assert all(plan for plan, _ in plans.cache.values())


@pytest.mark.emulator
def test_a_large_call_that_widens_warns():
    with dry_hopper.activate() as gpu, warnings.catch_warnings():
        warnings.simplefilter("error", ck.PerformanceWarning)
        x = gpu.cupy.empty((2048, 2048), BF16)
        for blocks in itertools.product([None, ROW_BLOCK, WEIGHT_BLOCK], repeat=2):
            ck.linear(*(ck.quantize(x, "e4m3", block=block) for block in blocks))
        q = ck.quantize(x, "e4m3", block=(1, 32))
        with pytest.raises(ck.PerformanceWarning, match="a multiple of 128 wide"):
            ck.linear(q, q)
        with pytest.raises(ck.PerformanceWarning, match="cast x and bias"):
            ck.linear(gpu.cupy.empty((1, 2048), F32), q)
