"""The Hopper GEMM on 8-bit floats. Small integers times powers of two make every sum exact, so a wrong scale shows."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import runtime
from cukern._ops.gemm import hopper_fp8
from tests.emulator import dry_hopper
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, without_last
from tests.helpers.support import BF16, F16, F32, F64, bits, close, each, normal, same, share, small, wide

DTYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
ROW = (1, 2**20)
BLOCKS = {"blocks": ((1, 128), (128, 128)), "column tiles": ((1, 128), (1, 128)), "rows": (ROW, ROW)}
# For M, N and K: the BLOCK_N, the cluster size, and whether K is split, on 132 SMs.
TILINGS = {
    (4000, 4088, 400): (256, 2, False),
    (2100, 5001, 100): (128, 2, False),
    (380, 22000, 656): (256, 2, False),
    (60, 33001, 1400): (256, 1, False),
    (40000, 128, 520): (128, 2, False),
    (30, 16000, 300): (128, 1, False),
    (40000, 13, 520): (64, 1, False),
    (100, 7100, 1030): (64, 2, False),
    (250, 263, 18000): (64, 2, True),
    (1, 1000, 20000): (128, 1, True),
    (768, 768, 32768): (128, 2, True),
}


def whole_numbers(seed, shape, block, format="e4m3"):
    counts = [math.ceil(side / step) for side, step in zip(shape, block, strict=True)]
    random = np.random.default_rng(seed)
    values = np.arange(-3, 4).astype(DTYPES[format])[random.integers(7, size=shape, dtype=np.uint8)]
    return ck.Quantized.from_parts(values, 2.0 ** random.integers(-2, 1, counts), format, block=block)


def multiply(cupy, a, b, bias=None, dtype=BF16):
    a, b = ck.tree.map(cupy.asarray, (a, b))
    result, gpu = runtime.empty((a.shape[0], b.shape[0]), dtype), runtime.current_gpu()
    assert hopper_fp8.unsupported_reason(gpu, a, b, dtype) is None
    hopper_fp8.gemm(gpu, a, b, None if bias is None else cupy.asarray(bias), result)
    return result


def product(a, b):
    return ck.dequantize(a, F64) @ ck.dequantize(b, F64).T


def check_promoted(got, a, b):
    """The tensor cores cut each of a K tile's sums to 13 fraction bits, a few times over."""
    size = abs(ck.dequantize(a, F64)) @ abs(ck.dequantize(b, F64)).T
    close(got, product(a, b), got.dtype, size, inherited=2.0**-10 * size)


def test_the_bound_notices_wrong_regions_and_a_lost_term():
    x, weight = (normal(seed, F32, (40, 130), centre=2) for seed in range(2))
    a, b = ck.quantize(x, "e4m3", block=(1, 128)), ck.quantize(weight, "e4m3", block=(128, 128))
    right, short = product(a, b).astype(F32), product(ck.quantize(without_last(x), "e4m3", block=(1, 128)), b)
    for wrong in [short.astype(F32), *(corrupt(right) for corrupt in CORRUPTIONS)]:
        assert_caught(lambda results: check_promoted(*results, a, b), [right], [wrong])


@pytest.mark.hopper
@each("scaling", BLOCKS)
@each("sides", TILINGS)
def test_each_tiling(cupy, scaling, sides):
    m, n, k = sides
    host = [whole_numbers(i, (lines, k), BLOCKS[scaling][i]) for i, lines in enumerate((m, n))]
    (a, b), bias = ck.tree.map(cupy.asarray, host), small(2, BF16, n)
    got, expected = multiply(cupy, a, b, bias), ck.astype(product(a, b) + cupy.asarray(wide(bias)), BF16)
    if bits(got) != bits(expected):  # Comparing values is slower, but says where they differ.
        same(got, ck.asnumpy(expected))


@pytest.mark.hopper
@each("formats", [("e4m3", "e5m2"), ("e5m2", "e4m3"), ("e5m2", "e5m2")])
def test_mixed_formats(cupy, formats):
    a, b = whole_numbers(0, (70, 300), (1, 128), formats[0]), whole_numbers(1, (90, 300), (128, 128), formats[1])
    same(multiply(cupy, a, b), product(a, b), BF16)


@pytest.mark.hopper
@share(0.5)
@given(
    data=st.data(),
    dtype=st.sampled_from([BF16, F16, F32]),
    sides=st.tuples(*[st.integers(1, 400) | st.sampled_from([63, 64, 65, 128, 129, 256])] * 3),
    blocks=st.tuples(*[st.tuples(st.sampled_from([1, 3, 64, 128, 256]), st.sampled_from([128, 256, 1000]))] * 2),
    has_bias=st.booleans(),
)
def test_any_blocks_and_views(cupy, data, dtype, sides, blocks, has_bias):
    m, n, k = sides
    a, b = whole_numbers(0, (m, k), blocks[0]), whole_numbers(1, (n, k), blocks[1])
    bias = small(2, dtype, n) if has_bias else None
    views = ck.tree.map(lambda x: data.draw(ck.testing.views(cupy.asarray(x))), (a, b))
    same(multiply(cupy, *views, bias, dtype), product(a, b) + (wide(bias) if has_bias else 0), dtype)


@pytest.mark.hopper
@each("scaling", BLOCKS)
@each("centre", [0, 3])
def test_promotion_keeps_a_long_sum_accurate(cupy, scaling, centre):
    shapes = (130, 32768), (200, 32768)
    a, b = (ck.quantize(normal(i, F32, shapes[i], centre), "e4m3", block=BLOCKS[scaling][i]) for i in range(2))
    check_promoted(multiply(cupy, a, b, dtype=F32), a, b)


@pytest.mark.hopper
@each("scaling", BLOCKS)
def test_a_nan_scale_reaches_only_its_own_lines(cupy, scaling):
    a, b = (whole_numbers(i, (300, 300), BLOCKS[scaling][i]) for i in range(2))
    a.scales[-1, -1] = b.scales[1, 0] = np.nan
    same(multiply(cupy, a, b), product(a, b), BF16)


@pytest.mark.emulator
@each("sides", TILINGS)
def test_each_tiling_is_chosen_and_copies_nothing(sides):
    m, n, k = sides
    with dry_hopper.activate() as gpu:
        a, b = (
            ck.quantize(gpu.cupy.empty((lines, k), BF16), "e4m3", block=BLOCKS["blocks"][i])
            for i, lines in enumerate((m, n))
        )
        *launches, _ = gpu.record(lambda: multiply(gpu.cupy, a, b))
    block_n, cluster, is_split = TILINGS[sides]
    assert [each.name for each in launches] == ["gemm_hopper", "gemm_sum_splits"][: 1 + is_split]
    variant = launches[0].options["variant"]
    assert (variant["CK_BLOCK_N"], variant["CK_SCALING"], launches[0].options["cluster"]) == (
        block_n,
        "by_blocks",
        cluster,
    )


@pytest.mark.emulator
def test_what_the_kernel_cannot_take_is_named():
    a = whole_numbers(0, (4, 256), (1, 128))
    with dry_hopper.activate():
        gpu = runtime.current_gpu()
        assert "multiple of 128" in hopper_fp8.unsupported_reason(gpu, a, whole_numbers(0, (4, 256), (1, 64)), BF16)
        assert "8-bit floats" in hopper_fp8.unsupported_reason(gpu, a, dataclasses.replace(a, format="int8"), BF16)
        assert "float64" in hopper_fp8.unsupported_reason(gpu, a, a, F64)
