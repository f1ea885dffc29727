"""The Hopper GEMM. Small integers make every sum exact, so that one wrong or missing term shows."""

import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import runtime
from cukern._dispatch import plans
from cukern._ops.gemm import few_waves, hopper, operands, thin, tiling
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, without_last
from tests.helpers.support import BF16, F16, F32, FLOATS, each, same, small

SIDES = st.integers(1, 700) | st.builds(
    int.__add__, st.sampled_from([8, 64, 128, 256, 512]), st.sampled_from([0, 0, -1, 1])
)
LAYOUTS = pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)


@pytest.fixture(autouse=True, scope="module")
def _no_thin_kernel():
    """So that small products test this kernel too."""
    with mock.patch.object(thin, "takes", return_value=False), mock.patch.object(plans, "cache", type(plans.cache)()):
        yield


def exact(a, b, bias=0):
    return (a.astype(np.float32) @ b.astype(np.float32) + np.asarray(bias, np.float32)).astype(a.dtype)


def laid_out(xp, x, by_columns):
    return xp.asarray(x.swapaxes(-1, -2).copy()).swapaxes(-1, -2) if by_columns else xp.asarray(x)


def force(monkeypatch, chosen):
    monkeypatch.setattr(few_waves, "best", lambda *_: chosen)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


@each("k", [8, 20000])
def test_a_wrong_region_and_a_lost_term_show_after_rounding(k):
    a, b = small(0, BF16, (20, k)), small(1, BF16, (k, 24))
    right, expected = ck.matmul(a, b), exact(a, b)
    for wrong in [ck.matmul(without_last(a), b), *(corrupt(right) for corrupt in CORRUPTIONS)]:
        assert_caught(lambda results: same(*results, expected), [right], [wrong])


@given(
    batches=st.integers(1, 40),
    sizes=st.tuples(*[st.integers(1, 300) | st.integers(1, 20000)] * 3),
    may_split=st.booleans(),
)
def test_a_tiling_covers_k_with_no_idle_split(batches, sizes, may_split):
    m, n, k = sizes
    chosen = tiling.Problem(132, batches, ((m, n),), k).best(may_split=may_split)
    steps = [chosen.k_tiles] * chosen.splits + ([chosen.stream_k.k_tiles] if chosen.stream_k else [])
    assert sum(steps[:-1]) * 64 < k <= sum(steps) * 64
    assert chosen.cluster == 1 or n >= chosen.block_n
    assert chosen.stream_k or chosen.k_tiles >= chosen.block_n // tiling.SUBTILE_N[chosen.block_n]
    assert chosen.partials == 1 or (may_split and 4 * chosen.partials * batches * m * n < 2**26)


@given(batches=st.integers(1, 40), sizes=st.tuples(*[st.integers(1, 300) | st.integers(1, 20000)] * 3))
def test_every_candidate_for_few_waves_covers_the_gemm_with_a_declared_variant(batches, sizes):
    m, n, k = sizes
    for chosen in few_waves.candidates(132, batches, m, n, k):
        variant = hopper.dense_variant("float16", chosen.block_m, chosen.block_n, axis=chosen.axis)
        assert variant in hopper.KERNEL.variants
        assert chosen.tiles == batches * math.ceil(m / chosen.work_m) * math.ceil(n / chosen.work_n)
        assert chosen.splits * chosen.ctas_along("k") * chosen.k_tiles * 64 >= k
        assert chosen.k_tiles * variant.subtile_n >= chosen.block_n or chosen.axis == "k"
        assert chosen.ctas_along("m") == 1 or n >= chosen.block_n
        assert chosen.ctas_along("n") == 1 or m >= chosen.block_m


@given(sms=st.integers(8, 144), sizes=st.tuples(st.integers(1, 3000), st.integers(1, 1500), st.integers(500, 40000)))
def test_stream_k_tails_go_only_to_idle_clusters_which_finish_in_time(sms, sizes):
    for chosen in tiling.Problem(sms, 1, (sizes[:2],), sizes[2]).candidates(may_split=True):
        if tails := chosen.stream_k:
            tiles = math.ceil(sizes[0] / (128 * chosen.cluster)) * math.ceil(sizes[1] / chosen.block_n)
            idle = sms // chosen.cluster - tiles * chosen.splits
            assert tiles == idle * tails.whole + tails.cut_tiles
            assert tails.cut_tiles * tails.cuts <= idle
            assert (tails.cuts - 1) * tails.cut_k_tiles < tails.k_tiles
            assert tails.whole * tails.k_tiles + bool(tails.cut_tiles) * tails.cut_k_tiles <= chosen.k_tiles + 1


@pytest.mark.parametrize(("dtype", "n", "cut_tiles"), [(BF16, 132, 4), (F16, 131, 3), (F32, 132, 0)], ids=str)
def test_each_tile_adds_up_its_own_partials(device, dtype, n, cut_tiles):
    parts, bias = small(0, F32, (4, 1, 260, 136)), small(1, dtype, n)
    tiles = np.add.outer(np.arange(260) // 128 * 3, np.arange(136) // 64)
    parts[2:, 0, tiles < 9 - cut_tiles] = np.nan  # Only cut tails have these
    result = device.put(np.zeros((260, n), dtype))
    chosen = tiling.Tiling(64, 1, 9, 1, 50, tiling.StreamK(k_tiles=9, whole=1, cut_tiles=cut_tiles, cuts=3))
    hopper.sum_splits(chosen, device.put(parts), device.put(bias), result)
    same(result, np.nansum(parts, 0)[0, :, :n] + bias.astype(F32), dtype)


@given(data=st.data())
def test_any_view_becomes_one_that_tma_can_read(device, data):
    batch, (m, k, n) = (
        data.draw(support.shapes(max_rank=3, limit=8).filter(all)),
        data.draw(st.tuples(*[st.sampled_from([1, 3, 8, 16])] * 3)),
    )
    host = [small(0, F16, (*data.draw(support.broadcastable(batch)), *matrix)) for matrix in ((m, k), (k, n))]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in host))
    left, right = operands.readable(*(data.draw(ck.testing.views(device.put(x))) for x in host), batch)
    for described, original, k_is_last in ((left, host[0], True), (right, host[1], False)):
        x = described.array
        assert x.data.ptr % 16 == 0
        seen = ck.asnumpy(device.xp.lib.stride_tricks.as_strided(x, described.shape, described.strides)).swapaxes(1, 2)
        seen = seen.swapaxes(2, 3) if described.is_mn_major == k_is_last else seen
        same(seen, np.broadcast_to(original, (*batch, *original.shape[-2:])).reshape(seen.shape))


@pytest.mark.hopper
@given(data=st.data(), dtype=st.sampled_from([F16, BF16]), sides=st.tuples(SIDES, SIDES, SIDES))
def test_gemms_around_tile_edges(cupy, data, dtype, sides):
    (m, k, n), transposed = sides, data.draw(st.tuples(st.booleans(), st.booleans()))
    batch = data.draw(st.sampled_from([(), (), (3,), (2, 3)]))
    host = [small(i, dtype, (*data.draw(support.broadcastable(batch)), *x)) for i, x in enumerate([(m, k), (k, n)])]
    report = ck.explain(ck.matmul, *(laid_out(cupy, *pair) for pair in zip(host, transposed, strict=True)))
    same(report.result, exact(*host), dtype)
    assert "gemm_hopper" in report.kernels


@pytest.mark.hopper
@LAYOUTS
@each("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("m", "n", "k", "block_n", "cluster", "is_split"),
    [
        (4000, 4088, 200, 256, 2, False),
        (2100, 5001, 100, 256, 2, False),
        (380, 22000, 328, 256, 1, False),
        (40000, 192, 130, 192, 2, False),
        (40000, 185, 300, 192, 1, False),
        (40000, 128, 520, 128, 2, False),
        (70, 46001, 8, 128, 1, False),
        (40000, 64, 520, 64, 2, False),
        (40000, 13, 520, 64, 1, False),
        (250, 263, 9000, 64, 2, True),
        (1, 1000, 20000, 128, 1, True),
        (768, 768, 16384, 128, 2, True),
    ],
)
def test_each_tiling_with_many_work_tiles_for_each_cta(
    cupy, monkeypatch, transposed, dtype, m, n, k, block_n, cluster, is_split
):
    force(monkeypatch, tiling.Problem(132, 1, ((m, n),), k).best(may_split=True))
    x, weight, bias = (small(i, dtype, shape) for i, shape in enumerate([(m, k), (n, k), 2 * n]))
    views = laid_out(cupy, x, transposed[0]), laid_out(cupy, weight, transposed[1]), cupy.asarray(bias)[1 : n + 1]
    report = ck.explain(ck.linear, *views)
    assert ck.asnumpy(report.result).tobytes() == (exact(x, weight.T, bias[1 : n + 1])).tobytes()
    (launch,) = (each for call in report.calls for each in call.launches if each.kernel == "gemm_hopper")
    assert (launch.variant["block_n"], launch.cluster) == (block_n, cluster)
    assert ("gemm_sum_splits" in report.kernels) == is_split


@pytest.mark.hopper
def test_many_small_matrices_go_to_cublas(cupy):
    a, b = small(0, BF16, (2000, 12, 20)), small(1, BF16, (2000, 9, 20)).swapaxes(1, 2)
    report = ck.explain(ck.matmul, cupy.asarray(a), laid_out(cupy, b, True))
    same(report.result, exact(a, b), BF16)
    assert not report.kernels


@pytest.mark.hopper
@each("tile", few_waves.TILES)
@pytest.mark.parametrize(("m", "n", "k"), [(203, 264, 1096), (1104, 4203, 200), (21, 24, 584)])
def test_every_tiling_for_few_waves(cupy, monkeypatch, tile, m, n, k):
    x, weight, bias = (small(i, BF16, shape) for i, shape in enumerate([(m, k), (n, k), n]))
    expected, placed_bias = exact(x, weight.T, bias).tobytes(), cupy.asarray(bias)
    layouts = [(laid_out(cupy, x, i > 1), laid_out(cupy, weight, i % 2)) for i in range(4)]
    for chosen in few_waves.candidates(132, 1, m, n, k):
        if (chosen.block_m, chosen.block_n) == tile:
            force(monkeypatch, chosen)
            assert all(ck.asnumpy(ck.linear(*pair, placed_bias)).tobytes() == expected for pair in layouts), chosen


@pytest.mark.hopper
def test_equal_rows_give_equal_bits_when_a_cluster_splits_k(cupy, monkeypatch):
    """Each CTA adds up different rows, and the last tiles overlap their neighbours."""
    row, weight = support.normal(0, F16, (1, 2048)), cupy.asarray(support.normal(1, F16, (2, 200, 2048)))
    x = cupy.asarray(np.tile(row, (2, 100, 1)))
    for chosen in few_waves.candidates(132, 2, 100, 200, 2048):
        if chosen.axis == "k":
            force(monkeypatch, chosen)
            result = ck.asnumpy(ck.matmul(x, weight.swapaxes(1, 2)))
            assert (result == result[:, :1]).all(), chosen
            assert np.allclose(result[:, 0], ck.asnumpy(weight).astype(F32) @ row[0].astype(F32), 2e-3, 1e-2), chosen


@pytest.mark.hopper
@each("sides", [(3072, 768, 8192), (2304, 768, 8192), (768, 768, 9000), (700, 3001, 9000), (380, 2500, 9001)])
def test_every_tiling_with_stream_k(cupy, monkeypatch, sides):
    m, n, k = sides
    x, weight, bias = (small(i, BF16, shape) for i, shape in enumerate([(m, k), (n, k), n]))
    expected, placed = exact(x, weight.T, bias), (laid_out(cupy, x, True), cupy.asarray(weight), cupy.asarray(bias))
    problem = tiling.Problem(runtime.current_gpu().multiprocessors, 1, ((m, n),), k)
    tilings = [chosen for chosen in problem.candidates(may_split=True) if chosen.stream_k]
    assert tilings
    for chosen in tilings:
        force(monkeypatch, chosen)
        assert ck.asnumpy(ck.linear(*placed)).tobytes() == expected.tobytes(), chosen


@pytest.mark.hopper
def test_gemms_under_pdl_wait_for_their_operands(cupy):
    orders = [np.random.default_rng(seed).permutation(2048) for seed in range(3)]
    shuffles = [cupy.asarray(np.eye(2048, dtype=F16)[:, order].copy()) for order in orders]
    for m in (8, 700):
        expected = small(0, F16, (m, 2048))
        start = cupy.asarray(expected)
        chain = ck.capture(lambda x: functools.reduce(ck.matmul, shuffles * 10, x))
        for order in orders * 10:
            expected = expected[:, order]
        for _ in range(3):  # replays have no host time between their kernels
            same(chain(start), expected)


@pytest.mark.hopper
@LAYOUTS
@each("axis", [0, 1])
@each("count", [1, 3, 11])
def test_shares_go_to_their_own_arrays_and_no_further(cupy, transposed, axis, count):
    a, b = small(0, BF16, (1500, 136)), small(1, BF16, (136, 1200))
    expected = exact(a, b)
    parts = [(part[0] // 8 * 8, part[-1] + 1) for part in np.array_split(np.arange(expected.shape[axis]), count)][::-1]
    wanted = [expected.take(range(*part), axis) for part in parts]
    rooms = [cupy.asarray(np.full((len(x) + 1, x.shape[1] // 8 * 8 + 16), 99, BF16)) for x in wanted]
    shares = [(int(part[0]), room[: len(x), : x.shape[1]]) for part, room, x in zip(parts, rooms, wanted, strict=True)]
    views = laid_out(cupy, a, transposed[0]), laid_out(cupy, b, transposed[1])
    hopper.gemm_shares(*views, axis, shares)
    for room, x in zip(map(ck.asnumpy, rooms), wanted, strict=True):
        same(room[: len(x), : x.shape[1]], x)
        assert (room[-1] == 99).all()
        assert (room[:, x.shape[1] // 8 * 8 + 8 :] == 99).all()


@pytest.mark.hopper
def test_gradients_need_no_copies_and_repeat_bit_for_bit(cupy):
    shapes = (4096, 768), (3072, 768), (3072,), (4096, 3072)
    *inputs, dy = (cupy.asarray(support.normal(i, BF16, shape)) for i, shape in enumerate(shapes))

    def run():
        out, pullback = ck.vjp(ck.linear, *inputs)
        return out, *pullback(dy)

    report = ck.explain(run)
    assert report.kernels.count("gemm_hopper") == 3
    assert "copied" not in repr(report)
    for _ in range(50):
        assert all((x.view(np.uint16) == y.view(np.uint16)).all() for x, y in zip(run(), report.result, strict=True))


@pytest.mark.hopper
def test_nan_beside_a_view_stays_out(cupy):
    room = cupy.asarray(np.full((2, 300, 304), np.nan, F16))
    a, b = room[0, 8:108, 16:49], room[1, 8:41, 8:208]
    ck.fill(a, 2), ck.fill(b, 3)
    same(ck.matmul(a, b), np.full((100, 200), 198), F16)


@pytest.mark.hopper
@pytest.mark.huge
@each("n", [65536, 65537])
def test_a_result_of_more_than_2_to_the_32_elements(cupy, n):
    a, b = small(0, BF16, (65600, 8)), small(1, BF16, (8, n))
    result = ck.matmul(cupy.asarray(a), cupy.asarray(b))
    for row in (0, 32768, 65536, 65599):
        same(result[row], exact(a[row], b), BF16)


@pytest.mark.hopper
def test_other_gpus_get_cublas(cupy, monkeypatch):
    ampere = dataclasses.replace(runtime.current_gpu(), capability=(8, 0))
    monkeypatch.setattr(
        hopper, "unsupported_reason", lambda gpu, *rest, real=hopper.unsupported_reason: real(ampere, *rest)
    )
    x, weight, bias = (small(i, BF16, shape) for i, shape in enumerate([(70, 33), (50, 33), 50]))
    report = ck.explain(ck.linear, *map(cupy.asarray, (x, weight, bias)))
    same(report.result, exact(x, weight.T, bias), BF16)
    assert "cuBLAS multiplies, because" in repr(report)


@pytest.mark.gpu
@each("k", [33, 9000])
@each("dtype", [*FLOATS, np.dtype(np.int32)])
def test_every_dtype_can_be_captured_in_a_graph(cupy, dtype, k):
    host = [small(i, dtype, shape) for i, shape in enumerate([(70, k), (50, k), 50])]
    x, weight, bias = map(cupy.asarray, host)
    ck.linear(x, weight, bias)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        result = ck.linear(x, weight, bias)
        graph = stream.end_capture()
        ck.negative(x, out=x)
        graph.launch()
        same(result, exact(-host[0], host[1].T, host[2]), dtype)
