"""moe and its gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.experts import routing
from tests.helpers import bounded, support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, with_small_region
from tests.helpers.support import BF16, F16, F32, F64, bits, each, run, same, share, wide, with_gradients
from tests.ops.experts import oracle
from tests.ops.experts.oracle import draw_mixture

BOTH = with_gradients(ck.moe)
SIDES = st.sampled_from([8, 3, 16, 1, 17, 0])


def check(results, arrays):
    assert [x.dtype for x in results] == [arrays[i].dtype for i in (0, 1, 3, 4, 5)]
    bounded.check(results, oracle.moe(*arrays))


@pytest.fixture
def always_sorted(monkeypatch):
    monkeypatch.setattr(routing, "_MOST_UNSORTED", 1)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


@share(0.4)
@given(
    data=st.data(),
    dtypes=st.tuples(support.floats, support.floats, support.integers),
    k=st.sampled_from([2, 1, 5, 0]),
    count=st.sampled_from([3, 1, 6]),
    sides=st.tuples(SIDES, SIDES),
    seed=support.seeds,
)
def test_against_a_loop(place, data, dtypes, k, count, sides, seed):
    leading = data.draw(support.shapes(max_rank=3, limit=12))
    arrays = draw_mixture(seed, dtypes[0], leading, k, count, *sides, dtypes[1])
    arrays[2] = arrays[2].astype(dtypes[2])
    check(run(place, BOTH, *arrays, data=data, twice=False), arrays)


@each("tokens", [3, 70])
@each("chosen", [[0, 0], [3, 3], [2, 1]])
def test_experts_with_every_token_or_none(place, tokens, chosen):
    arrays = draw_mixture(0, BF16, (tokens,), 2, 4, 16, 24)
    arrays[2][:] = chosen
    check(results := run(place, BOTH, *arrays), arrays)
    for gradient in results[3:]:
        assert not wide(np.delete(gradient, chosen, 0)).any()


@each("count", [5, 300])
def test_sorting_and_counting_give_a_stable_order(device, monkeypatch, count):
    experts = support.indices(0, np.int16, (70, 3), count + 2) - 1
    keys = np.where((experts >= 0) & (experts < count), experts, count).ravel()
    order = np.argsort(keys, kind="stable")
    rows = np.where(keys < count, np.argsort(order), -1).reshape(experts.shape)
    for most in (1, experts.size):
        monkeypatch.setattr(routing, "_MOST_UNSORTED", most)
        expected = np.searchsorted(keys[order], np.arange(count + 1)), order, rows
        for got, wanted in zip(routing.route(device.put(experts), count), expected, strict=True):
            same(got, wanted, np.int32)


@each("dtype", [F16, BF16])
def test_a_few_tokens_take_four_launches(device, dtype):
    arrays = draw_mixture(0, dtype, (2, 1), 3, 40, 136, 24)
    report = ck.explain(ck.moe, *map(device.put, arrays[1:]))
    assert report.kernels == ["moe_route", "grouped_gemm_thin", "grouped_gemm_thin", "moe_permute"]
    check(results := run(device, BOTH, *arrays, twice=False), arrays)
    assert bits(report.result) == bits(results[0])


@pytest.mark.gpu
@share(0.4)
@given(
    data=st.data(),
    dtype=st.sampled_from([BF16, F16, F32]),
    tokens=st.integers(1, 40) | st.integers(200, 900),
    k=st.integers(1, 6),
    count=st.sampled_from([1, 4, 11, 64]),
    sides=st.tuples(*[st.integers(1, 40).map((8).__mul__) | st.integers(1, 100)] * 2),
)
def test_many_tiles(device, data, dtype, tokens, k, count, sides):
    arrays = draw_mixture(0, dtype, (tokens,), k, count, *sides)
    arrays[2] = arrays[2] ** 2 // count  # uneven, and with empty experts
    check(run(device, BOTH, *arrays, data=data), arrays)
    assert bits(run(device, ck.moe, *arrays[1:])) == bits(run(device, BOTH, *arrays)[0])


@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(corrupt, dtype):
    dy, x, experts, gates, *weights = draw_mixture(0, dtype, (96,), 2, 3, 40, 48)
    dy, x, *weights = (with_small_region(each, (-1, -2), 2.0**-5) for each in (dy, x, *weights))
    arrays = dy, x, experts, gates, *weights
    results = BOTH(*arrays)
    assert_caught(lambda results: check(results, arrays), results, map(corrupt, results))


def test_the_oracle_catches_one_pair_that_goes_to_the_wrong_expert():
    arrays = draw_mixture(0, BF16, (200,), 2, 3, 40, 48)
    experts = arrays[2].copy()
    experts.flat[abs(arrays[3]).argmax()] += 1
    wrong = BOTH(*arrays[:2], experts % 3, *arrays[3:])
    assert_caught(lambda results: check(results, arrays), BOTH(*arrays), wrong)


@each("tokens", [4, 60])
@each("bad", [-1, 3, 2**32])
def test_a_bad_expert_raises_or_with_checks_off_spoils_only_its_token(place, tokens, bad):
    arrays = draw_mixture(0, BF16, (tokens,), 2, 3, 16, 8)
    arrays[2][2, 1] = bad
    with pytest.raises(IndexError, match=rf"experts\[2, 1\] is {bad}; it must be from 0 to 2"):
        ck.moe(*map(place.put, arrays[1:]))
    references = oracle.moe(*arrays)
    references[0].value[2] = references[1].value[2] = references[2].value[2, 1] = np.nan
    with ck.checks(False):
        bounded.check(run(place, BOTH, *arrays, twice=False), references)


@each("tokens", [4, 60])
def test_nan_stays_with_its_token_and_its_experts(place, tokens):
    dy, x, experts, _, gate_up, down = arrays = draw_mixture(0, BF16, (tokens,), 2, 4, 16, 8)
    experts %= 3
    experts[1] = 0
    expected = run(place, BOTH, *arrays, twice=False)
    dy[1], x[1], gate_up[3], down[3] = (np.nan,) * 4
    for got, wanted, at in zip(run(place, BOTH, *arrays, twice=False), expected, (1, 1, 1, 0, 0), strict=True):
        wanted[at] = np.nan
        same(got, wanted)


@each("wanted", [0, 2, 3, 4])
def test_one_gradient_alone_has_the_same_bits(place, wanted):
    dy, *arguments = map(place.put, draw_mixture(0, BF16, (2, 20), 2, 3, 16, 8))
    expected = BOTH(dy, *arguments)
    alone = with_gradients(lambda x: ck.moe(*arguments[:wanted], x, *arguments[wanted + 1 :]))
    assert bits(alone(dy, arguments[wanted])) == bits([expected[0], expected[max(wanted, 1)]])


@each("tokens", [2, 40])
def test_a_graph_follows_its_router(device, always_sorted, tokens):
    def layer(x, router, gate_up, down):
        scores, experts = ck.top_k(ck.linear(x, router), 2)
        return ck.moe(x, experts, ck.softmax(scores), gate_up, down)

    dy, x, _, _, *weights = map(device.put, draw_mixture(0, BF16, (tokens,), 2, 4, 16, 8))
    both, step = with_gradients(layer), ck.capture(with_gradients(ck.checkpoint(layer)))
    for router in (support.normal(0, BF16, (4, 16)), np.zeros((4, 16), BF16), support.normal(1, BF16, (4, 16))):
        arguments = dy, x, device.put(router), *weights
        assert bits(step(*arguments)) == bits(both(*arguments))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: np.ones((5, 9))}, ValueError, r"x has shape \(5, 9\) and gate_up \(3, 8, 6\)"),
        ({0: np.ones((5, 6), int)}, TypeError, "x has dtype int64"),
        ({1: np.zeros((4, 2), int)}, ValueError, r"experts has shape \(4, 2\) and x \(5, 6\)"),
        ({1: np.zeros(5, int)}, ValueError, r"experts has shape \(5,\)"),
        ({1: np.zeros((5, 2))}, TypeError, "experts has dtype float64"),
        ({2: np.ones((5, 3))}, ValueError, r"gates has shape \(5, 3\); it must be \(5, 2\)"),
        ({2: np.ones((5, 2), int)}, TypeError, "gates has dtype int64"),
        ({3: np.ones((3, 7, 6))}, ValueError, r"\(experts, 2 \* hidden, width\)"),
        ({4: np.ones((3, 4, 6))}, ValueError, r"down has shape \(3, 4, 6\); it must be \(3, 6, 4\)"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = dict(enumerate(draw_mixture(0, F64, (5,), 2, 3, 6, 4)[1:])) | changes
    with pytest.raises(error, match=message):
        ck.moe(*map(place.put, arguments.values()))


@pytest.mark.gpu
def test_one_array_of_pairs_by_width_is_alive_at_a_time(cupy):
    dy, *arguments = map(cupy.asarray, draw_mixture(0, BF16, (4096,), 8, 16, 1024, 64))
    pool = cupy.cuda.MemoryPool()
    peak = 0

    def allocate(size):
        nonlocal peak
        memory = pool.malloc(size)
        peak = max(peak, pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        BOTH(dy, *arguments)
    assert 8 * dy.nbytes < peak < 1.9 * 8 * dy.nbytes


@pytest.mark.huge
@each("dtype", [BF16, F32])
def test_rows_whose_offsets_do_not_fit_32_bits(cupy, dtype):
    arrays = draw_mixture(0, dtype, (37,), 8, 5, 2056, 16)
    tiled = [ck.tile(cupy.asarray(x), (3600, 1)) for x in arrays[:4]]
    assert tiled[2].size * 2056 > 2**31
    results = BOTH(*tiled, *map(cupy.asarray, arrays[4:]))
    for rows in (np.s_[:37], np.s_[-37:]):
        bounded.check([x[rows] for x in results[:3]], oracle.moe(*arrays)[:3])
