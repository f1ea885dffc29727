"""The Hopper GEMM's grouped schedules, and the SwiGLU epilogues that run on them."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import runtime
from cukern._ops.gemm import hopper_grouped, hopper_swiglu
from tests.emulator import dry_hopper
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.support import BF16, F16, F32, bits, close, each, normal, positive, same, share, small, wide

EDGES = [0, 0, 1, 15, 16, 17, 63, 64, 65, 127, 128, 129, 192, 193, 255, 256, 257, 320, 321, 449]
# The sizes of the groups. The first and the last are the rows before and after them.
SIZES = {
    "edges": [70, *EDGES, 300],
    "long": [0, 3100, 0, 5400, 2200, 0],
    "one has all": [0, 0, 0, 1500, 0, 0],
    "none has any": [0, 0, 0, 400],
    "hundreds": [0, *np.random.default_rng(0).integers(0, 3, 700) * 9, 5],
    "one row": [0, 0, 1, 0],
}


def offsets_of(sizes):
    return np.cumsum(sizes[:-1]).astype(np.int32)


def groups(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets)]


def by_groups(a, b, offsets):
    """Exact for small integers."""
    result = np.zeros((len(a), b.shape[-1]), F32)
    for rows, matrix in zip(groups(offsets), b, strict=True):
        result[rows] = a[rows].astype(F32) @ matrix.astype(F32)
    return result


def summed_by_groups(a, b, offsets):
    return np.stack([a[rows].astype(F32).T @ b[rows].astype(F32) for rows in groups(offsets)])


def with_stray_nan(x, offsets):
    x[: offsets[0]] = x[offsets[-1] :] = np.nan
    return x


def check_all_three(cupy, sizes, n, k, dtype, view=lambda x: x):
    offsets = offsets_of(sizes)
    x, dy = (with_stray_nan(small(i, dtype, (sum(sizes), side)), offsets) for i, side in enumerate((k, n)))
    weights = small(2, dtype, (len(offsets) - 1, n, k))
    on_gpu = cupy.asarray(offsets)
    for launcher, reference, *operands in [
        (hopper_grouped.gemm, by_groups, x, weights.swapaxes(1, 2)),
        (hopper_grouped.gemm, by_groups, dy, weights),
        (hopper_grouped.weight_gradient, summed_by_groups, dy, x),
    ]:
        placed = [
            view(cupy.asarray(each) if each.flags.c_contiguous else cupy.asarray(weights).swapaxes(1, 2))
            for each in operands
        ]
        got, expected = launcher(*placed, on_gpu), reference(*operands, offsets).astype(dtype)
        if bits(got) != bits(expected):  # Comparing values is slower, but says where they differ.
            same(got, expected)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [
        *((name, 136, 72) for name in SIZES),
        ("edges", 1280, 520),
        ("edges", 1001, 43),
        ("long", 1536, 760),
        ("long", 264, 1100),
        ("one has all", 4096, 1024),
    ],
)
def test_products_and_gradients(cupy, sizes, n, k):
    check_all_three(cupy, SIZES[sizes], n, k, BF16)


@pytest.mark.hopper
@share(0.5)
@given(
    data=st.data(),
    dtype=st.sampled_from([BF16, F16]),
    sizes=st.lists(st.sampled_from(EDGES), min_size=3, max_size=8).filter(sum),
    sides=st.tuples(st.integers(1, 300), st.integers(1, 300)),
)
def test_any_groups_and_views(cupy, data, dtype, sizes, sides):
    check_all_three(cupy, sizes, *sides, dtype, lambda x: data.draw(ck.testing.views(x)))


@pytest.mark.hopper
@each("bad", [np.nan, np.inf])
def test_a_bad_group_spoils_no_other(cupy, bad):
    offsets = offsets_of([0, 70, 3, 200, 0, 65, 0])
    x, dy, weights = small(0, BF16, (338, 264)), small(1, BF16, (338, 136)), small(2, BF16, (5, 264, 136))
    expected, expected_gradient = by_groups(x, weights, offsets), summed_by_groups(dy, x, offsets)
    x[70:73] = dy[70:73] = weights[1] = weights[3] = bad
    x, dy, weights, offsets = map(cupy.asarray, (x, dy, weights, offsets))
    result, gradient = hopper_grouped.gemm(x, weights, offsets), hopper_grouped.weight_gradient(dy, x, offsets)
    same(np.delete(ck.asnumpy(result), slice(70, 73), 0), np.delete(expected, slice(70, 73), 0), BF16)
    same(np.delete(ck.asnumpy(gradient), 1, 0), np.delete(expected_gradient, 1, 0), BF16)


@pytest.mark.hopper
def test_the_same_bits_whichever_cluster_draws_a_tile(cupy):
    offsets = cupy.asarray(offsets_of(SIZES["long"]))
    x, weights = cupy.asarray(normal(0, BF16, (10700, 512))), cupy.asarray(normal(1, BF16, (4, 512, 1024)))
    runs = [[hopper_grouped.gemm(x, weights, offsets), hopper_grouped.weight_gradient(x, x, offsets)] for _ in range(5)]
    assert all(bits(run) == bits(runs[0]) for run in runs)


class GatedLayer:
    """Inputs whose products are exact, and in float64 each result with the size that its error is relative to."""

    def __init__(self, sizes, hidden, k, dtype, *, has_scales):
        self.offsets, rows = offsets_of(sizes), sum(sizes)
        self.x, self.dy = (with_stray_nan(small(i, dtype, (rows, k)), self.offsets) for i in range(2))
        self.gate_up = (small(2, F32, (len(sizes) - 2, 2 * hidden, k)) / 16).astype(dtype)
        self.down = (small(3, F32, (len(sizes) - 2, k, hidden)) / 16).astype(dtype)
        self.row_scales = with_stray_nan(positive(4, F32, rows), self.offsets) if has_scales else None

        scales = np.nan_to_num(wide(self.row_scales))[:, None] if has_scales else 1
        gate, up = np.hsplit(wide(by_groups(self.x, self.gate_up.swapaxes(1, 2), self.offsets).astype(dtype)), 2)
        term = wide(by_groups(self.dy, self.down, self.offsets).astype(dtype))
        sigmoid = 1 / (1 + np.exp(-gate))
        silu, d_silu = gate * sigmoid, scales * term * up
        result, d_up, d_scales = scales * silu * up, scales * term * silu, term * silu * up
        # The exponential's error grows with its argument.
        growth = 1 + abs(gate)
        self.expected = [
            (result, growth * abs(result)),
            (
                np.hstack([d_silu * (sigmoid + silu * (1 - sigmoid)), d_up]),
                np.hstack([growth * abs(d_silu) * (sigmoid + abs(silu)), growth * abs(d_up)]),
            ),
            (d_scales.sum(1), (growth * abs(d_scales)).sum(1)),
        ]

    def check(self, results):
        for got, (expected, size) in zip(results, self.expected, strict=True):
            close(got, expected, got.dtype, size)


def test_the_gated_bounds_notice_wrong_regions():
    layer = GatedLayer([0, 30, 20, 0], 40, 24, BF16, has_scales=True)
    right = [value.astype(dtype) for (value, _), dtype in zip(layer.expected, (BF16, BF16, F32), strict=True)]
    for corrupt in CORRUPTIONS:
        assert_caught(layer.check, right, list(map(corrupt, right)))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "hidden", "k", "dtype"),
    [
        *((name, 136, 72, BF16) for name in SIZES),
        ("edges", 776, 300, BF16),
        ("edges", 8, 1500, F16),
        ("long", 1024, 1400, BF16),
        ("dense", 1000, 520, BF16),
        ("dense", 520, 64, F16),
    ],
    ids=str,
)
def test_swiglu_and_its_gradients(cupy, sizes, hidden, k, dtype):
    is_dense = sizes == "dense"
    layer = GatedLayer([0, 4500, 0] if is_dense else SIZES[sizes], hidden, k, dtype, has_scales=not is_dense)
    x, dy, gate_up, down = map(cupy.asarray, (layer.x, layer.dy, layer.gate_up, layer.down))
    grouping = () if is_dense else (cupy.asarray(layer.offsets), cupy.asarray(layer.row_scales))
    gate_up, down = (gate_up[0], down[0]) if is_dense else (gate_up, down)
    gate, up = gate_up[..., :hidden, :], gate_up[..., hidden:, :]
    result, saved = hopper_swiglu.forward(x, gate, up, *grouping, save=True)
    d_gate_up, terms = hopper_swiglu.backward(dy, down, saved, *grouping, wants_scales=True)
    layer.check([result, d_gate_up, ck.asnumpy(terms).sum(0)])
    assert bits(hopper_swiglu.forward(x, gate, up, *grouping, save=False)[0]) == bits(result)
    assert bits(hopper_swiglu.backward(dy, down, saved, *grouping)[0]) == bits(d_gate_up)


@pytest.mark.emulator
@pytest.mark.parametrize(("rows", "count", "block_n", "cluster"), [(65536, 128, 256, 2), (8, 128, 128, 1)])
def test_each_product_is_one_launch_with_no_copy(rows, count, block_n, cluster):
    with dry_hopper.activate() as gpu:
        x, dy, weights = (gpu.cupy.empty(shape, BF16) for shape in [(rows, 2048), (rows, 1536), (count, 1536, 2048)])
        offsets = gpu.cupy.empty(count + 1, np.int32)
        assert hopper_grouped.unsupported_reason(runtime.current_gpu(), BF16, rows, 1536, 2048, count) is None

        def call():
            hopper_grouped.gemm(x, weights.swapaxes(1, 2), offsets)
            hopper_grouped.gemm(dy, weights, offsets)
            hopper_grouped.weight_gradient(dy, x, offsets)
            _, saved = hopper_swiglu.forward(x, weights[:, :768], weights[:, 768:], offsets, save=True)
            hopper_swiglu.backward(dy, weights[..., :768], saved, offsets, wants_scales=True)

        call()  # The first call makes the stream's counter.
        launches = gpu.record(call)
    assert [each.name for each in launches] == ["gemm_hopper"] * 5
    assert (launches[0].options["variant"]["CK_BLOCK_N"], launches[0].options["cluster"]) == (block_n, cluster)
