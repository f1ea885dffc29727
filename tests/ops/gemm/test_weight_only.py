"""16-bit activations times a quantised weight, held to float64 on the dequantised values."""

import dataclasses
import functools
import re
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._base import performance
from cukern._cuda import compiler, runtime
from cukern._dispatch.plans import planned
from cukern._ops.gemm import weight_only
from cukern._ops.gemm import weight_only_kernels as kernels
from tests.emulator import dry_hopper
from tests.helpers import corruptions, sass
from tests.helpers.support import (
    BF16,
    F16,
    F32,
    F64,
    bits,
    each,
    normal,
    same,
    seeds,
    share,
    skip_outside_sample,
    small,
    wide,
)
from tests.ops.gemm.weight_only_cases import check, random_weight

FORMATS = "int4", "int8", "e4m3", "e5m2"
# Each choice that changes the widening, with a block for each length of a group.
KINDS = [
    (BF16, "int4", (1, 128), None),
    (F16, "int4", (1, 32), "fractional"),
    (BF16, "int4", (3, 96), "whole"),
    (F16, "int8", (1, 10**6), None),
    (BF16, "int8", (16, 192), "fractional"),
    (BF16, "e4m3", (128, 128), None),
    (F16, "e5m2", (1, 64), None),
]


class Method(NamedTuple):
    """One kernel, with each of its tiles in turn, whatever the cost model would choose."""

    name: str
    device: object

    def tiles(self, x, weight):
        gpu = runtime.current_gpu()
        if self.name == "thin":
            return [None]
        return kernels.mma_tiles(gpu) if self.name == "mma" else kernels.hopper_tiles(gpu, x.dtype, weight)

    def rows(self, m):
        return {"thin": 1 + (m - 1) % 8, "mma": m, "wgmma": 9 * m}[self.name]

    def check(self, x, weight, bias=None, *, tile=0, splits=1, put=None):
        """Returns the result. A second call must give the same bits."""
        tiles, put = self.tiles(x, weight), put or self.device.put
        tile = tiles[tile % len(tiles)]
        arguments = [None if each is None else ck.tree.map(put, each) for each in (x, weight, bias)]
        result = ck.asnumpy(multiply(*arguments, tile, splits))
        check(result, x, weight, bias, rounds_weights=bool(tile) and kernels.scaled(weight, tile) == "weights")
        assert bits(multiply(*arguments, tile, splits)) == bits(result)
        return result


@planned
def multiply(x, weight, bias, tile, splits):
    gpu = runtime.current_gpu()
    return kernels.multiply(gpu, x, weight, bias, tile, splits) if tile else kernels.multiply_thin(gpu, x, weight, bias)


@pytest.fixture(
    params=[
        *(pytest.param(name, marks=pytest.mark.device) for name in ("thin", "mma")),
        pytest.param("wgmma", marks=pytest.mark.hopper),
    ]
)
def method(request, device):
    return Method(request.param, device)


def on(device, *arguments):
    return [None if x is None else ck.tree.map(device.put, x) for x in arguments]


def with_outliers(x):
    """Heavy terms at both ends of a row, where a wrong bound of a loop would lose them, and a quiet region."""
    x = corruptions.with_small_region(x, axes=[0])
    x[:, [0, -1]] *= x.dtype.type(50)
    return x


@pytest.mark.sampled(8)
@each("dtype", [BF16, F16])
@each("format", FORMATS)
def test_every_code_is_widened_exactly(device, method, dtype, format):
    """Row r has the byte r in one place, and zeros elsewhere. So it sees NaN and the infinities too."""
    values = np.full((256, 32), 0x88 if format == "int4" else 0, np.uint8)
    values[range(256), np.arange(256) * 7 % 32] = range(256)
    values = values.view(np.int8) if format == "int8" else values
    weight = ck.Quantized.from_parts(values, [[0.25]], format, block=(256, 64))
    x = np.resize([1, -2, 0.5], (3, weight.shape[1] + 1))[:, 1:].astype(dtype)
    with np.errstate(invalid="ignore"):
        expected = wide(x) @ ck.dequantize(weight, F64).T
    same(method.check(x, weight), expected, dtype)


@pytest.mark.sampled(7)
@each("kind", range(len(KINDS)))
@share(0.2)
@given(
    sides=st.tuples(st.integers(1, 40), st.integers(1, 140), st.integers(1, 36)),
    splits=st.integers(1, 3),
    has_bias=st.booleans(),
    seed=seeds,
    data=st.data(),
)
def test_any_edges_and_views(device, method, kind, sides, splits, has_bias, seed, data):
    (dtype, format, block, zeros), (m, n, k) = KINDS[kind], sides
    # Rows that end within a chunk are a variant of their own, which the thin kernel lacks.
    m, k = method.rows(m), 32 * k + 256 - (1 + seed % 15 if kind % 2 and method.name != "thin" else 0)
    x, bias = with_outliers(normal(seed, dtype, (m, k))), normal(seed, dtype, n) if has_bias else None
    weight = random_weight(seed, format, (n, k), block, zeros)
    if method.tiles(x, weight):
        method.check(
            x, weight, bias, tile=kind, splits=splits, put=lambda x: data.draw(ck.testing.views(device.put(x)))
        )


@each("format", ["int4", "int8"])
def test_each_tile_goes_round_its_pipeline_and_sums_exactly(device, method, format):
    n, k = 40 if device.is_emulated else 4500, 4608
    weight = random_weight(0, format, (n, k), (1, 128))
    weight = dataclasses.replace(weight, scales=2.0 ** small(1, F32, weight.scales.shape).clip(-1, 1))
    widened, placed = ck.dequantize(weight, F32), ck.tree.map(device.put, weight)
    for tile in method.tiles(small(2, BF16, k), weight):
        x = small(2, BF16, (tile.block_m + 3 if tile else 8, k))
        same(multiply(device.put(x), placed, None, tile, 1), x.astype(F32) @ widened.T, BF16)


@pytest.mark.hopper
@each("format", ["int4", "int8"])
def test_with_an_odd_n_a_cta_passes_many_results_through_its_stages(device, format):
    weight = random_weight(0, format, (30_001, 384), (1, 128))
    weight = dataclasses.replace(weight, scales=2.0 ** small(1, F32, weight.scales.shape).clip(-1, 1))
    x, bias = small(2, BF16, (523, 384)), small(3, BF16, 30_001)
    expected = x.astype(F32) @ ck.dequantize(weight, F32).T + bias.astype(F32)
    for tile in Method("wgmma", device).tiles(x, weight):
        same(multiply(*on(device, x, weight, bias), tile, 1), expected, BF16)


@pytest.mark.device
def test_a_thin_cta_takes_many_tiles(device):
    n = 700 if device.is_emulated else 40_001
    Method("thin", device).check(normal(0, BF16, (3, 2304)), random_weight(1, "int4", (n, 2304), (1, 128)))


@each("format", ["int4", "e4m3"])
def test_zeros_outliers_nan_and_infinity_stay_in_their_rows(device, method, format):
    x, weight = normal(0, BF16, (7, 640)), normal(1, F32, (40, 640))
    weight[3], weight[4, 128:256], weight[5, 9], weight[6, 300], weight[7, 639] = 0, 0, 1e30, np.nan, np.inf
    weight[8] *= 1e-30
    x[1, 5], x[2, 600], x[3], x[4, 130] = np.nan, np.inf, 0, 24000
    weight = ck.quantize(weight, format, block=(1, 128))
    for tile in 0, 1:
        result = method.check(x, weight, tile=tile)
        assert np.isnan(result[:, 6:8]).all()
        assert not result[[0, 3, 4], 3].any()


def test_a_zero_point_may_lie_far_outside_the_codes(device, method):
    """As it does for a block whose values are nearly equal."""
    x, weight = normal(0, F16, (5, 64)), random_weight(1, "int4", (6, 64), (1, 32), "whole")
    weight.zeros[:, 0] = [-1e6, -300.5, 1e5, 15.25, np.nan, 1e-3]
    weight.scales[:3, 0] = 1e-6
    method.check(x, weight, tile=1)


@each("format", ["int4", "e4m3"])
def test_float16_takes_weights_of_any_size_that_it_holds(device, method, format):
    x, weight = (normal(0, F32, (5, 256)) / 100).astype(F16), normal(1, F32, (3, 256)) * [[1e4], [1], [2e-3]]
    method.check(x, ck.quantize(weight, format, block=(1, 32)), tile=1)


@each("corrupt", corruptions.CORRUPTIONS)
@each("rounds_weights", [False, True])
def test_the_oracle_notices_wrong_results(corrupt, rounds_weights):
    x, weight = with_outliers(normal(0, BF16, (40, 256))), random_weight(1, "int4", (50, 256), (1, 128))
    right = (wide(x) @ ck.dequantize(weight, F64).T).astype(BF16)
    short = (wide(corruptions.without_last(x)) @ ck.dequantize(weight, F64).T).astype(BF16)
    for wrong in corrupt(right), short:
        corruptions.assert_caught(lambda got: check(*got, x, weight, rounds_weights=rounds_weights), [right], [wrong])


@pytest.mark.device
@pytest.mark.parametrize(
    ("sides", "block", "is_fused"),
    [((3, 40, 256), (1, 128), True), ((3, 40, 250), (1, 250), True), ((3, 40, 256), (2, 48), False)],
    ids=str,
)
def test_linear_widens_first_only_what_the_kernels_cannot_take(device, sides, block, is_fused):
    m, n, k = sides
    x, weight, bias = normal(0, BF16, (m, k)), random_weight(1, "int4", (n, k), block), normal(2, BF16, n)
    report = ck.explain(ck.linear, *on(device, x, weight, bias))
    check(ck.asnumpy(report.result), x, weight, bias, rounds_weights=not is_fused)
    assert any("weight_only" in name for name in report.kernels) == is_fused


@pytest.mark.device
@each("sides", [(0, 5, 64), (3, 0, 64), (3, 5, 0)])
def test_empty_axes(device, sides):
    m, n, k = sides
    x, weight, bias = normal(0, BF16, (m, k)), random_weight(1, "int4", (n, k), (1, 32)), normal(2, BF16, n)
    same(weight_only.gemm(*on(device, x, weight, bias)), np.broadcast_to(bias, (m, n)))


@pytest.mark.gpu
@each("m", [1, 16, 40, 64, 100, 300, 1100])
@each("kind", [0, 3, 5])
def test_a_layer(cupy, m, kind):
    dtype, format, block, zeros = KINDS[kind]
    x, bias = with_outliers(normal(0, dtype, (m, 2304))), normal(1, dtype, 4100)
    weight = random_weight(2, format, (4100, 2304), block, zeros)
    report = ck.explain(ck.linear, *ck.tree.map(cupy.asarray, (x, weight, bias)))
    is_fused = any("weight_only" in name for name in report.kernels)
    check(ck.asnumpy(report.result), x, weight, bias, rounds_weights=m > 16)
    assert is_fused or m > 64


@pytest.mark.gpu
@each("m", [8, 200])
def test_products_under_pdl_wait_for_their_operands(cupy, m):
    order = np.random.default_rng(0).permutation(2048)
    shuffle = ck.Quantized.from_parts(
        cupy.asarray(np.eye(2048, dtype=np.int8)[order]), [[1]], "int8", block=(2048, 2048)
    )
    chain, expected = ck.capture(lambda x: functools.reduce(ck.linear, [shuffle] * 30, x)), small(0, F16, (m, 2048))
    start = cupy.asarray(expected)
    for _ in range(30):
        expected = expected[:, order]
    for _ in range(3):  # replays have no host time between their kernels
        same(chain(start), expected)


@pytest.mark.gpu
@pytest.mark.huge
@each("m", [2, 64])
def test_a_weight_of_more_than_2_to_the_32_bytes(cupy, m):
    x, last = normal(0, BF16, (m, 8192)), random_weight(1, "int8", (40, 8192), (1, 128))
    values, scales = cupy.zeros((2**19 + 20, 8192), np.int8), cupy.ones((2**19 + 20, 64), F32)
    values[-40:], scales[-40:] = cupy.asarray(last.values), cupy.asarray(last.scales)
    result = ck.linear(cupy.asarray(x), ck.Quantized.from_parts(values, scales, "int8", block=(1, 128)))
    check(ck.asnumpy(result[:, -40:]), x, last)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [
        (1, 14336, 4096, ["thin"]),
        (16, 14336, 4096, ["mma"]),
        (64, 14336, 4096, ["hopper"]),
        (1024, 14336, 4096, ["hopper"]),
        (64, 4096, 14336, ["hopper", "gemm_sum_splits"]),
        (8192, 50257, 768, ["dequantize", "gemm_hopper"]),
    ],
)
def test_the_choice_on_an_h100_and_its_replay(m, n, k, expected):
    with dry_hopper.activate() as gpu:

        def record():
            gpu.restart()
            x, weight = gpu.cupy.empty((m, k), BF16), ck.quantize(gpu.cupy.empty((n, k), BF16), "int4")
            return gpu.record(lambda: ck.linear(x, weight))

        events = record()
        assert record() == events
    assert [event.name.removeprefix("gemm_weight_only_") for event in events[:-1]] == expected


@pytest.mark.emulator
def test_odd_blocks_warn_of_their_cliff(monkeypatch):
    monkeypatch.setattr(performance, "_reported", set())
    with dry_hopper.activate() as gpu:
        weight = ck.quantize(gpu.cupy.empty((4096, 4096), BF16), "int4", block=(1, 16))
        with pytest.warns(ck.PerformanceWarning, match="16 wide"):
            ck.linear(gpu.cupy.empty((1, 4096), BF16), weight)


@pytest.mark.compiler
@each("arch", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120a"])
def test_no_kernel_spills(request, arch):
    """Zero points and short groups need the most registers."""
    skip_outside_sample(request, arch == "sm_86")
    gpu = SimpleNamespace(shared_bytes=runtime.shared_bytes_of(compiler.arch_number(arch)))
    choices = "float16", "int4", True, 32
    builds = [(kernels.THIN, choices), *((kernels.MMA, (*choices, False, *tile)) for tile in kernels.mma_tiles(gpu))]
    for kernel, variant in builds:
        cubin = kernel.build(kernel.variants[0]._make(variant), arch)
        assert cubin.spilled_bytes == 0, variant
        assert re.search(r"HMMA\.16816", sass.disassemble(cubin.image))


@each("arch", [80, 86, 90, 120])
@each("format", FORMATS)
def test_every_mma_tile_fits_in_shared_memory(arch, format):
    room = runtime.shared_bytes_of(arch)
    for tile in kernels.mma_tiles(SimpleNamespace(shared_bytes=room)):
        assert tile.stages >= 2
        assert tile.shared_bytes(format) <= room
