"""ck.dist.matmul_reduce_scatter: values, gradients, the choice of path and bad input."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import peers
from tests.dist.fused_gemm import expected_shares, make_fusing, operands
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, without_last
from tests.helpers.support import BF16, F16, F32, bits, each, put, same, share, small, wide, with_gradients

gemm_share = ck.dist.matmul_reduce_scatter
sides = st.sampled_from([1, 8, 64]) | st.integers(1, 150)


@pytest.fixture
def fusing(device, monkeypatch):
    return make_fusing(device, monkeypatch)


def check(place, pairs, axis, data=None):
    """Returns each rank's explanation."""
    placed = [[put(place, x, data) for x in pair] for pair in pairs]
    reports = ck.dist.run_local(lambda group: ck.explain(gemm_share, *placed[group.rank], group, axis=axis), len(pairs))
    for report, expected in zip(reports, expected_shares(pairs, axis), strict=True):
        same(support.fetch(place, report.result), expected)
        assert report.result.flags.c_contiguous
    assert bits(placed) == bits(pairs)
    return [str(report) for report in reports]


@share(0.3)
@given(data=st.data(), dtype=support.floats | st.just(np.dtype(np.int16)), seed=support.seeds, axis=support.axes(2))
def test_any_dtype_and_shape(place, data, dtype, seed, axis):
    m, n = (data.draw(st.integers(0, 20)) for _ in range(2))
    ks = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    check(place, operands(seed, dtype, m, n, ks), axis, data)


@each("size", [2, 3, 4, 8])
@share(0.1)
@given(data=st.data(), dtype=st.sampled_from([BF16, F16]), seed=support.seeds, m=sides, n=sides)
def test_fused(fusing, size, data, dtype, seed, m, n):
    pairs = operands(seed, dtype, m, n, [data.draw(sides) for _ in range(size)])
    for axis in (0, 1):
        assert all("fused" in report for report in check(fusing, pairs, axis, data))


@each("axis", [0, 1])
@each(("size", "m", "n"), [(8, 3, 5), (11, 100, 90), (3, 515, 777)])
def test_fused_with_empty_shares_many_ranks_and_many_tiles(fusing, size, m, n, axis):
    assert "fused" in check(fusing, operands(0, BF16, m, n, [200] * size), axis)[0]


@each("axis", [0, 1])
def test_a_rank_with_an_empty_operand_still_fills_its_slots(fusing, axis):
    assert all("fused" in report for report in check(fusing, operands(0, BF16, 19, 21, [8, 0, 8]), axis))


def test_a_wrong_region_and_one_ranks_lost_term_show_after_rounding():
    pairs = operands(0, BF16, 100, 90, [200] * 11)
    short = [*pairs[:-1], (without_last(pairs[-1][0]), pairs[-1][1])]
    right = ck.dist.run_local(lambda group: gemm_share(*pairs[group.rank], group), len(pairs))[0]
    expected = expected_shares(pairs, 0)[0]
    for wrong in [expected_shares(short, 0)[0], *(corrupt(right) for corrupt in CORRUPTIONS)]:
        assert_caught(lambda results: same(*results, expected), [right], [wrong])


def test_terms_are_summed_in_float32_in_rank_order(fusing):
    """In the first column 1 is lost beside 2^30, in the second it is not, and bfloat16 would lose the third's ones."""
    terms = [[1, 2**30, 256], [2**30, -(2**30), 1], [-(2**30), 0, 1], [0, 0, 1], [0, 1, 1]]
    pairs = [(np.ones((5, 1), BF16), np.array([row], BF16)) for row in terms]
    assert expected_shares(pairs, 0)[0].tolist() == [[0, 1, 260]]
    assert "fused" in check(fusing, pairs, 0)[0]


@each("axis", [0, 1])
@each("path", ["place", "fusing"])
def test_gradients(request, place, path, axis):
    if path == "fusing" and place.xp is not np:
        request.getfixturevalue(path)
    dtype = BF16 if path == "fusing" else F32
    pairs, dy = operands(0, dtype, 19, 26, [5, 16, 9]), small(1, dtype, (19, 26))

    def rank(group):
        arguments = np.array_split(dy, 3, axis)[group.rank], *pairs[group.rank]
        return with_gradients(functools.partial(gemm_share, group=group, axis=axis))(*map(place.put, arguments))

    for (y, da, db), (a, b), expected in zip(
        ck.dist.run_local(rank, 3), pairs, expected_shares(pairs, axis), strict=True
    ):
        same(y, expected)
        same(da, wide(dy) @ wide(b).T, dtype)
        same(db, wide(a).T @ wide(dy), dtype)


@pytest.mark.parametrize(
    ("dtype", "ks", "reason"),
    [
        (F32, [8, 8], "the dtype is float32"),
        (BF16, [8], "2 to 32 ranks"),
    ],
)
def test_all_ranks_give_the_same_reason_for_not_fusing(fusing, dtype, ks, reason):
    assert all(reason in report for report in check(fusing, operands(0, dtype, 9, 9, ks), 0))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("allocate", "cannot allocate its workspace"), ("reach", "cannot reach the others"), ("host", "several hosts")],
)
def test_one_rank_without_a_workspace_makes_all_take_the_other_path(fusing, monkeypatch, name, reason):
    real, chances = getattr(peers, name), [True, False]

    def failing_once(*arguments):
        if not (chances and chances.pop()):
            return real(*arguments)
        if name == "host":
            return "elsewhere"
        raise RuntimeError("planted")

    monkeypatch.setattr(peers, name, failing_once)
    assert all(reason in report for report in check(fusing, operands(0, BF16, 9, 9, [8] * 3), 0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"a": (5, 3)},
            ValueError,
            r"disagree on the shape of the product: rank 0 has \(4, 2\), and rank 1 has \(5, 2\)",
        ),
        ({"dtype": F16}, ValueError, "disagree on the dtype"),
        ({"axis": 1}, ValueError, "disagree on the axis"),
        ({"axis": 2}, ValueError, "axis is 2"),
        ({"axis": 0.0}, TypeError, "axis must be an integer"),
        ({"a": (4, 4)}, ValueError, r"must be \(M, K\) and \(K, N\)"),
        ({"a": (1, 4, 3)}, ValueError, r"a has shape \(1, 4, 3\)"),
    ],
)
def test_bad_input_raises_on_every_rank_and_leaves_the_group_usable(place, change, error, message):
    def call(group, a=(4, 3), dtype=BF16, axis=0):
        return gemm_share(place.put(np.ones(a, dtype)), place.put(np.ones((3, 2), dtype)), group, axis=axis)

    def rank(group):
        with pytest.raises(error, match=message):
            call(group, **(change if group.rank else {}))
        return call(group)

    for result in ck.dist.run_local(rank, 2):
        same(result, np.full((2, 2), 6), BF16)
