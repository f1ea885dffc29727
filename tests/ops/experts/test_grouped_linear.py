"""grouped_linear and its gradients, on every kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.bounded import check
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, with_small_region
from tests.helpers.support import BF16, F16, F32, F64, FLOATS, bits, each, run, same, share, wide, with_gradients
from tests.ops.experts import oracle
from tests.ops.experts.oracle import draw_groups

BOTH = with_gradients(ck.grouped_linear)
SIDES = st.sampled_from([8, 3, 24, 1, 17, 0])


def by_columns(dy, x, weights, offsets):
    """With weights that are stored as (groups, inputs, outputs)."""
    return BOTH(dy, x, ck.ascontiguousarray(weights.swapaxes(1, 2)).swapaxes(1, 2), offsets)


@share(0.5)
@given(
    data=st.data(),
    dtype=support.floats,
    index=support.integers,
    sizes=st.lists(st.sampled_from([0, 1, 2, 9, 20]), max_size=5),
    sides=st.tuples(SIDES, SIDES),
    spare=st.sampled_from([0, 3]),
    seed=support.seeds,
)
def test_against_a_loop(place, data, dtype, index, sizes, sides, spare, seed):
    *arrays, offsets = draw_groups(seed, dtype, sizes, *sides, spare)
    results = run(place, BOTH, *arrays, offsets.astype(index), data=data, twice=False)
    check(results, oracle.grouped_linear(*arrays, offsets), dtype)


@each("dtype", FLOATS)
@each("function", [BOTH, by_columns])
def test_groups_around_the_edges_of_tiles(device, dtype, function):
    arrays = draw_groups(0, dtype, [0, 129, 1, 0, 63], 136, 72, spare=5)
    check(run(device, function, *arrays, twice=False), oracle.grouped_linear(*arrays), dtype)


@each("sizes", [[0] * 33 + [1, 0, 9] + [0] * 40 + [2], [17, 0, 9, 1]])
@each("dtype", [F16, BF16])
def test_groups_of_a_few_rows_take_the_thin_kernel(device, dtype, sizes):
    dy, *arguments = draw_groups(0, dtype, sizes, 21, 264, spare=1)
    report = ck.explain(ck.grouped_linear, *map(device.put, arguments))
    assert "grouped_gemm_thin" in report.kernels
    check([report.result], oracle.grouped_linear(dy, *arguments)[:1], dtype)


@each("dtype", [F16, F32, F64])
def test_long_groups_are_split_for_the_gradient_of_small_weights(device, dtype):
    dy, x, weights, offsets = arrays = draw_groups(0, dtype, [1027], 5, 8, spare=2)
    _, pullback = ck.vjp(lambda w: ck.grouped_linear(device.put(x), w, device.put(offsets)), device.put(weights))
    report = ck.explain(pullback, device.put(dy))
    assert "split-K" in str(report)
    check(report.result, oracle.grouped_linear(*arrays)[2:], dtype)


@pytest.mark.gpu
@each("dtype", [F16, F32])
def test_a_long_sum_of_one_sign_keeps_its_low_bits(device, dtype):
    dy, x = (support.positive(seed, dtype, (2**20, 8)) / dtype.type(32) for seed in range(2))
    arrays = dy, x, np.ones((3, 8, 8), dtype), np.array([0, 0, 2**20 - 3, 2**20])
    *others, (exact, error) = oracle.grouped_linear(*arrays)
    # Tensor cores truncate as they add, which the docs allow to cost a 16-bit result a unit in its last place.
    truncation = 0 if dtype == F32 else 2 * support.rounding_error(exact, dtype)
    check(run(device, BOTH, *arrays), [*others, (exact, error + truncation)], dtype)


@pytest.mark.gpu
@share(0.5)
@given(
    data=st.data(),
    dtype=support.floats,
    sizes=st.lists(st.sampled_from([0, 1, 64, 128, 256]) | st.integers(0, 700), min_size=1, max_size=12),
    sides=st.tuples(*[st.integers(1, 70).map((8).__mul__) | st.integers(1, 300)] * 2),
    spare=st.sampled_from([0, 1, 200]),
    function=st.sampled_from([BOTH, by_columns]),
)
def test_many_tiles(device, data, dtype, sizes, sides, spare, function):
    arrays = draw_groups(0, dtype, sizes, *sides, spare)
    check(run(device, function, *arrays, data=data), oracle.grouped_linear(*arrays), dtype)


@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(corrupt, dtype):
    *arrays, offsets = draw_groups(0, dtype, [30, 50, 16], 40, 48)
    arrays = [*(with_small_region(x, (-1, -2)) for x in arrays), offsets]
    results, references = BOTH(*arrays), oracle.grouped_linear(*arrays)
    assert_caught(lambda results: check(results, references), results, map(corrupt, results))


def test_the_oracle_catches_a_row_in_the_wrong_group():
    *arrays, offsets = draw_groups(0, BF16, [300, 500], 24, 16)
    references, wrong = oracle.grouped_linear(*arrays, offsets), BOTH(*arrays, np.array([0, 301, 800]))
    assert_caught(lambda results: check(results, references), BOTH(*arrays, offsets), wrong)


@each("dtype", [BF16, F32, F64])
def test_nan_stays_in_its_group_and_unused_rows_and_weights_are_not_read(place, dtype):
    dy, x, weights, _ = arrays = draw_groups(0, dtype, [37, 0, 30, 5], 16, 24, spare=4)
    expected = run(place, BOTH, *arrays, twice=False)
    dy[37:67], x[37:67], dy[72:], x[72:], weights[1:3] = (np.nan,) * 5
    expected[0][37:67], expected[1][37:67], expected[2][2] = (np.nan,) * 3
    for got, wanted in zip(run(place, BOTH, *arrays, twice=False), expected, strict=True):
        same(got, wanted)


def test_infinity_and_the_largest_float32_act_as_in_numpy(place):
    x = np.array([[np.inf, 1], [np.finfo(F32).max, 0], [1, 1]], F32)
    result = run(place, ck.grouped_linear, x, np.array([[[0.5, 1], [-1, 2]]], F32), np.array([0, 3]))
    support.close(result, wide(x) @ [[0.5, -1], [1, 2]], F32)


BAD_OFFSETS = [
    ([1, 4, 70], r"offsets\[0\] is 1; it must be 0"),
    ([0, 9, 4], r"offsets\[2\] is 4; it must be at least 9"),
    ([0, -1, 70], r"offsets\[1\] is -1; it must be from 0 to 70, the rows of x"),
    ([0, 4, 71], r"offsets\[2\] is 71; it must be from 0 to 70"),
    ([0, 4, 2**32 + 5], r"offsets\[2\] is 4294967301"),
    (np.array([0, 4, 2**63], np.uint64), r"offsets\[2\] is 9223372036854775808"),
]


@pytest.mark.parametrize(("offsets", "message"), BAD_OFFSETS)
def test_bad_offsets_raise_or_with_checks_off_give_nan(place, offsets, message):
    arrays = [place.put(np.asarray(x)) for x in (*draw_groups(0, BF16, [4, 66], 9, 8)[:3], offsets)]
    with pytest.raises(ValueError, match=message):
        ck.grouped_linear(*arrays[1:])
    with ck.checks(False):
        assert all(np.isnan(wide(ck.asnumpy(x))).all() for x in BOTH(*arrays))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: np.ones((5, 9))}, ValueError, r"x has shape \(5, 9\) and weights \(2, 4, 3\)"),
        ({0: np.ones((1, 5, 3))}, ValueError, r"they must be \(rows, inputs\)"),
        ({1: np.ones((4, 3))}, ValueError, r"\(groups, outputs, inputs\)"),
        ({1: np.ones((2, 4, 3), int)}, TypeError, "weights has dtype int64"),
        ({2: np.array([2, 5])}, ValueError, r"offsets has shape \(2,\); it must be \(3,\)"),
        ({2: np.array([0.0, 2, 5])}, TypeError, "offsets has dtype float64"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = dict(enumerate(draw_groups(0, F64, [2, 3], 4, 3)[1:])) | changes
    with pytest.raises(error, match=message):
        ck.grouped_linear(*map(place.put, arguments.values()))


def test_offsets_may_be_on_the_host_and_dtypes_promote(place):
    dy, x, weights, offsets = draw_groups(0, F32, [2, 3], 4, 3)
    x = x.astype(BF16)
    for given_offsets in (offsets, offsets.tolist()):
        result = ck.grouped_linear(place.put(x), place.put(weights), given_offsets)
        check([result], oracle.grouped_linear(dy, x.astype(F32), weights, offsets)[:1], F32)


def test_a_gradient_has_the_major_of_the_weights(place):
    arrays = list(map(place.put, draw_groups(0, F32, [2, 3], 4, 8)))
    assert BOTH(*arrays)[2].flags.c_contiguous
    assert by_columns(*arrays)[2].swapaxes(1, 2).flags.c_contiguous


def test_a_graph_follows_new_offsets(device):
    arrays, step = list(map(device.put, draw_groups(0, BF16, [40, 40, 40], 16, 8)[:3])), ck.capture(BOTH)
    for offsets in ([0, 40, 80, 120], [0, 0, 120, 120], [0, 1, 1, 7]):
        placed = device.put(np.array(offsets))
        assert bits(step(*arrays, placed)) == bits(BOTH(*arrays, placed))
