"""ck.quantize and ck.dequantize: NumPy against the formats' definitions and torch, and the kernels against its bits."""

import dataclasses
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.quantized import cuda
from tests.helpers import support
from tests.helpers.corruptions import assert_caught, one_tile, tail
from tests.helpers.support import BF16, F16, F32, F64, each, normal, same, share, wide

FORMATS = ["e4m3", "e5m2", "int8", "int4"]
FLOAT8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
BLOCKS = [None, (1, 128), (128, 128), (1, 32), (1, 24), (1, 1), (1, 5), (3, 7), (128, 1), (16, 64), (2**40, 2**70)]


def float8_values(format):
    """The value of each of the 256 codes, from the definition."""
    fraction_bits, bias = (3, 7) if format == "e4m3" else (2, 15)
    exponent, fraction = np.divmod(np.arange(128), 2**fraction_bits)
    values = (fraction / 2**fraction_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[127 if format == "e4m3" else 124 :] = np.nan if format == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    return np.concatenate([values, -values])


def levels(format):
    if format in FLOAT8:
        return np.unique((values := float8_values(format))[np.isfinite(values)])
    return np.arange(-127.0, 128) if format == "int8" else np.arange(-7.0, 8)


def check_is_nearest(restored, x, format, block):
    """In each block, every value must be at the nearest of the levels that end at the block's largest magnitude."""
    x, (height, width), grid = wide(x.astype(F32)), block, levels(format)
    assert restored.shape == x.shape
    for top, left in itertools.product(range(0, x.shape[-2], height), range(0, x.shape[-1], width)):
        where = ..., slice(top, top + height), slice(left, left + width)
        amax = abs(x[where]).max((-2, -1), keepdims=True)
        scale = np.where(np.isfinite(amax), np.maximum(amax / grid[-1], 2.0**-126), np.nan)
        wanted, got = x[where] / scale, restored[where] / scale
        assert (np.isnan(restored[where]) == np.isnan(scale)).all()
        least, off_level = (abs(y[..., None] - grid).min(-1) for y in (wanted, got))
        assert not (abs(got - wanted) > least + 1e-6 * abs(wanted)).any()
        assert not (off_level > 1e-6 * abs(got)).any()


def awkward(seed, dtype, shape):
    """Rows of very different sizes, with regions of zeros, outliers, and now and then NaN and infinity."""
    random = np.random.default_rng(seed)
    reach = 5 if dtype == F16 else random.choice([3, 42])
    x = random.normal(size=shape) * 10 ** random.uniform(-reach, min(reach - 2, 32), (*shape[:-1], 1))
    x[..., : shape[-2] // 3, : shape[-1] * 2 // 3] = 0
    largest = abs(x).max(initial=0)
    for value in (4 * largest, -4 * largest, np.nan, np.inf, -np.inf)[: random.choice([2, 5]) if x.size else 0]:
        x.flat[random.integers(x.size)] = value
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def same_parts(got, wanted):
    assert (got.shape, got.format, got.block) == (wanted.shape, wanted.format, wanted.block)
    same(got.values, wanted.values)
    same(got.scales, wanted.scales)


sides = st.sampled_from([1, 3, 8, 17, 40, 128, 129, 136, 256, 0])
shapes = st.builds(lambda batch, *last: batch + last, st.sampled_from([(), (), (2,), (3, 2), (0,)]), sides, sides)
formats, blocks = st.sampled_from(FORMATS), st.sampled_from(BLOCKS)


@share(0.5)
@given(support.seeds, support.floats, shapes, formats, blocks)
def test_values_round_to_the_nearest_level_of_their_block(seed, dtype, shape, format, block):
    x = awkward(seed, dtype, (*shape[:-2], min(shape[-2], 17), shape[-1]))
    q = ck.quantize(x, format, block=block)
    assert (q.shape, q.format) == (x.shape, format)
    assert q.block == (block or (1, 128 if format == "int4" else max(shape[-1], 1)))
    with np.errstate(invalid="ignore"):
        check_is_nearest(ck.dequantize(q, F64), x, format, q.block)


@each("format", FORMATS)
def test_the_oracle_notices_wrong_values(format):
    x = normal(0, F32, (40, 100))
    right = ck.dequantize(ck.quantize(x, format, block=(8, 32)), F64)
    for wrong in one_tile(right, 1.01), tail(right), ck.dequantize(ck.quantize(x, format, block=(8, 64)), F64):
        assert_caught(lambda results: check_is_nearest(results[0], x, format, (8, 32)), [right], [wrong])


def around_every_tie(format):
    """A row whose scale is 1: every level, every midpoint between two, and the floats on either side of those."""
    grid = levels(format).astype(F32)
    ties = (grid[1:] + grid[:-1]) / 2
    return np.concatenate([grid, ties, np.nextafter(ties, F32.type(1e9)), np.nextafter(ties, F32.type(-1e9))])[None]


@each("format", FLOAT8)
def test_the_codes_are_those_of_torch(place, format):
    torch = pytest.importorskip("torch")
    x = around_every_tie(format)
    theirs = torch.from_numpy(x).to(torch.float8_e4m3fn if format == "e4m3" else torch.float8_e5m2)
    same(ck.quantize(place.put(x), format).values, theirs.view(torch.uint8).numpy())


@each("format", ["int8", "int4"])
def test_integers_round_ties_to_even(place, format):
    x = around_every_tie(format)
    same(ck.dequantize(ck.quantize(place.put(x), format, block=x.shape), F32), np.rint(x))


@each("format", FLOAT8)
@each("columns", [256, 1])
def test_every_code_has_its_defined_value(place, format, columns):
    codes = place.put(np.arange(256, dtype=np.uint8).reshape(-1, columns))
    q = ck.Quantized.from_parts(codes, [[1.0]], format, block=(256, 256))
    same(ck.dequantize(q, F32), float8_values(format).reshape(-1, columns), F32)


@each("format", FORMATS)
@each("dtype", [F32, BF16])
def test_the_ends_of_the_range_stay_finite(place, format, dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.array([[info.max, -info.max], [info.tiny, info.smallest_subnormal], [0, -0.0]], dtype)
    restored = ck.asnumpy(ck.dequantize(ck.quantize(place.put(x), format), dtype))
    np.testing.assert_allclose(wide(restored), wide(x), rtol=2e-7, atol=float(info.tiny) / 2)


@each("block", BLOCKS)
def test_the_kernels_give_numpys_bits(device, block):
    @share(0.25 if device.is_emulated else 1)
    @given(st.data(), support.seeds, support.floats, shapes, formats)
    def check(data, seed, dtype, shape, format):
        x = awkward(seed, dtype, shape)
        placed = support.put(device, x, data)
        same_parts(ck.quantize(placed, format, block=block), ck.quantize(x, format, block=block))
        same(placed, x)

    check()


@each("format", FORMATS)
@pytest.mark.parametrize(
    ("shape", "block", "kernel"),
    [
        ((2, 130, 264), (1, 128), "quantize_tiles"),
        ((2, 130, 261), (128, 128), "quantize_tiles"),
        ((5, 300), (1, 64), "quantize_rows"),
        ((2, 3000), (1, 3000), "quantize_rows"),
        ((2, 40008), (1, 40008), "quantize_rows"),
        ((1, 2**17 + 9), (1, 2**18), "quantize_any_block"),
        ((2, 21, 45), (5, 3), "quantize_any_block"),
    ],
    ids=str,
)
def test_each_kernel_with_each_format(device, format, shape, block, kernel):
    for x in normal(0, BF16, shape), awkward(1, BF16, shape):
        report = ck.explain(ck.quantize, device.put(x), format, block=block)
        assert kernel in str(report)
        same_parts(report.result, ck.quantize(x, format, block=block))


@each("block", [(1, 128), (128, 128)])
def test_one_read_quantises_a_matrix_and_its_transpose(device, block):
    @given(st.data(), support.seeds, support.floats, sides, sides, st.sampled_from([True, False]))
    def check(data, seed, dtype, rows, columns, wants_plain):
        x = awkward(seed, dtype, (rows, columns))
        plain, transposed = cuda.quantize_both_ways(support.put(device, x, data), block, wants_plain, True)
        same_parts(transposed, ck.quantize(x.T, "e4m3", block=block))
        assert (plain is not None) == wants_plain
        if wants_plain:
            same_parts(plain, ck.quantize(x, "e4m3", block=block))

    check()


def test_parts_stand_for_value_minus_zero_times_scale(place):
    @given(st.data(), support.seeds, support.floats, shapes, formats, blocks, st.booleans())
    def check(data, seed, dtype, shape, format, block, has_zeros):
        codes = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        codes = codes.view(np.int8) if format == "int8" else codes
        values = float8_values(format)[codes] if format in FLOAT8 else wide(codes)
        if format == "int4":
            values = np.stack([codes % 16, codes // 16], -1).reshape(*shape[:-1], 2 * shape[-1])
        block = block or (1, max(values.shape[-1], 1))
        down, across = (np.arange(n) // min(size, 2**30) for n, size in zip(values.shape[-2:], block, strict=True))
        scales = normal(seed, F32, (*shape[:-2], len(set(down)), len(set(across))))
        zeros = support.small(seed, F32, scales.shape) + 5.5 if has_zeros and format not in FLOAT8 else None
        zero = 8 * (format == "int4") if zeros is None else zeros[..., down[:, None], across]
        parts = [support.put(place, x, data) for x in (codes, scales, zeros)]
        q = ck.Quantized.from_parts(*parts[:2], format, block=block, zeros=parts[2])
        with np.errstate(all="ignore"):
            exact = (wide(values) - zero) * scales[..., down[:, None], across]
            same(ck.dequantize(q, dtype), exact.astype(support.working_dtype(dtype)), dtype)

    check()


def test_parts_may_have_other_dtypes():
    values = np.array([[1.5, -448]], FLOAT8["e4m3"])
    q = ck.Quantized.from_parts(values, np.full((1, 1), 2, BF16), "e4m3", block=(1, 2))
    assert np.shares_memory(q.values, values)
    same(ck.dequantize(q, F32), [[3, -896]], F32)
    q = ck.Quantized.from_parts(np.array([[0x21]], np.uint8), [[1]], "int4", block=(1, 2), zeros=[[3]])
    same(ck.dequantize(q, F32), [[-2, -1]], F32)


def test_it_is_a_tree_of_plain_arrays(place):
    x = normal(0, F32, (3, 4, 9))
    q = ck.quantize(x, "int4", block=(2, 4))
    assert q.nbytes == sum(leaf.nbytes for leaf in ck.tree.leaves(q)) == 3 * (4 * 5 + 4 * 2 * 3)
    moved = ck.tree.map(place.put, {"weight": pickle.loads(pickle.dumps(q))})["weight"]
    same(ck.dequantize(moved, F32), ck.dequantize(q, F32))
    same(ck.dequantize(ck.tree.map(lambda part: part[1], moved), F32), ck.dequantize(q, F32)[1])
    same(ck.evaluate(ck.dequantize)(moved, F32), ck.dequantize(q, F32))


def test_a_plan_takes_and_gives_one_and_tells_its_settings_apart(device):
    plans.cache.clear()
    for seed, (format, block) in itertools.product(range(2), [("e4m3", (1, 16)), ("e5m2", (1, 16)), ("e5m2", (1, 24))]):
        x = normal(seed, BF16, (4, 32))
        q = ck.quantize(device.put(x), format, block=block)
        same(ck.dequantize(q, BF16), ck.dequantize(ck.quantize(x, format, block=block), BF16))
    assert len(plans.cache) == 6
    assert all(plan for plan, _ in plans.cache.values())


def test_a_captured_function_takes_and_gives_one(device):
    recordings = []

    @ck.capture
    def requantize(q):
        recordings.append(q.format)
        return ck.quantize(ck.dequantize(q, BF16), "e4m3", block=(1, 8))

    for seed in range(3):
        q = ck.quantize(device.put(normal(seed, BF16, (5, 27))), "int4", block=(1, 16))
        wanted = ck.quantize(ck.dequantize(ck.tree.map(ck.asnumpy, q), BF16), "e4m3", block=(1, 8))
        same_parts(requantize(q), wanted)
    assert len(recordings) == 1


def parts(q, **changes):
    return ck.Quantized.from_parts(
        **{"values": q.values, "scales": q.scales, "format": "e4m3", "block": q.block} | changes
    )


BAD_CALLS = [
    (lambda x, q: ck.quantize(x, "fp8"), ValueError, "format must be 'e4m3', .* got 'fp8'"),
    (lambda x, q: ck.quantize(x, "int8", block=128), ValueError, "block is 128; it must be two positive sizes"),
    (lambda x, q: ck.quantize(x, "int8", block=(0, 4)), ValueError, "two positive sizes"),
    (lambda x, q: ck.quantize(x, "int8", block=(1, 4.0)), TypeError, "each item of block must be an integer"),
    (lambda x, q: ck.quantize(x[0], "int8"), ValueError, r"x has shape \(8,\); it must have at least two axes"),
    (lambda x, q: ck.quantize(q.values, "int8"), TypeError, "x has dtype uint8"),
    (lambda x, q: ck.vjp(lambda x: ck.quantize(x, "int8"), x), TypeError, "would drop its gradient"),
    (lambda x, q: ck.dequantize(x, F32), TypeError, "q must be a ck.Quantized"),
    (lambda x, q: ck.dequantize(q, np.int32), TypeError, "dtype is int32"),
    (lambda x, q: ck.dequantize(ck.tree.map(lambda part: part[:, :1], q), F32), ValueError, "q.values has shape"),
    (lambda x, q: ck.dequantize(dataclasses.replace(q, scales=q.scales[:1]), F32), ValueError, "q.scales has shape"),
    (lambda x, q: parts(q, values=x), TypeError, "values has dtype float32; for e4m3 it must be uint8"),
    (lambda x, q: parts(q, values=[[1]]), TypeError, "values must be an array"),
    (lambda x, q: parts(q, values=q.values[0]), ValueError, "at least two axes"),
    (lambda x, q: parts(q, block=(1, 4)), ValueError, r"scales has shape \(4, 1\); it must be \(4, 2\)"),
    (lambda x, q: parts(q, zeros=q.scales), ValueError, "e4m3 has no zero points"),
    (lambda x, q: parts(q, format="int4", block=(1, 16), zeros=x), ValueError, "zeros has shape"),
    (lambda x, q: ck.quantize(q, "int8"), TypeError, "x is a ck.Quantized.* widen it with ck.dequantize"),
    (lambda x, q: ck.matmul(x.T, q), TypeError, "b is a ck.Quantized"),
    (lambda x, q: ck.add(x, q), TypeError, "is a ck.Quantized"),
    (lambda x, q: ck.sum(q), TypeError, "x is a ck.Quantized"),
    (lambda x, q: ck.embedding([0], q), TypeError, "is a ck.Quantized"),
    (lambda x, q: ck.asnumpy(q), TypeError, "x is a ck.Quantized"),
    (lambda x, q: np.asarray(q), TypeError, "an operand is a ck.Quantized"),
    (lambda x, q: np.sum(q), TypeError, "an operand is a ck.Quantized"),
    (lambda x, q: np.concatenate([q, q]), TypeError, "an operand is a ck.Quantized"),
    (lambda x, q: np.ones((3, 4)) @ q, TypeError, "an operand is a ck.Quantized"),
    (lambda x, q: ck.fuse(lambda x, q: x * q)(x, q), TypeError, "an operand in f is a ck.Quantized"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input_is_named(place, call, error, message):
    x = place.put(normal(0, F32, (4, 8)))
    with pytest.raises(error, match=message):
        call(x, ck.quantize(x, "e4m3"))


def test_parts_in_two_places_are_refused(device):
    q = ck.quantize(normal(0, F32, (4, 8)), "e4m3")
    with pytest.raises(TypeError, match=r"q\.scales is on the host but q\.values is on GPU"):
        ck.dequantize(dataclasses.replace(q, values=device.put(q.values)), F32)


@pytest.mark.huge
@each("block", [None, (1, 128), (128, 128), (64, 64)])
def test_offsets_past_32_bits(cupy, block):
    x = normal(0, BF16, (128, 4096))
    copies = 2**32 // x.size + 1
    q = ck.quantize(cupy.broadcast_to(cupy.asarray(x), (copies, *x.shape)), "int8", block=block)
    restored, wanted = ck.dequantize(q, BF16), ck.dequantize(ck.quantize(x, "int8", block=block), BF16)
    for copy in 0, copies // 2, copies - 1:
        same(restored[copy], wanted)
