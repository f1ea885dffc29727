"""Masks and biases: every way to broadcast them, to lay them out, and to hide keys with them."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.attention import portable
from cukern.testing import assert_close
from tests.ops.attention import oracle
from tests.ops.attention.strategies import MASK_KINDS, make_bias, make_mask

# The axes that a mask or bias has in full, of batch, head, query and key.
PATTERNS = ["".join(axes) for axes in itertools.product("b1", "h1", "q1", "k1")]


def problem(path, dtype=ck.bfloat16):
    """q, k, v, dout and dlse, over more than one tile each way, and the shape of the scores."""
    q_len, kv_len, head_size = (210, 270, 64) if path.is_fast else (66, 70, 8)
    q, k, v = oracle.normal(0, dtype, (2, q_len, 2, head_size), *[(2, kv_len, 1, head_size)] * 2)
    return (q, k, v, *oracle.cotangents(1, q, v)), (2, 2, q_len, kv_len)


def shape_of(pattern, scores):
    return tuple(1 if axis == "1" else size for axis, size in zip(pattern, scores, strict=True))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_broadcast_of_a_mask(path, pattern):
    arrays, scores = problem(path)
    oracle.run_and_check_both(path, *arrays, mask=make_mask(1, shape_of(pattern, scores), "random"))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_broadcast_of_a_bias(path, pattern):
    arrays, scores = problem(path, np.float16)
    calls = list(itertools.product([np.float32, np.float16], [False, True]))
    for dtype, deterministic in calls if path.is_tiled else calls[:1]:
        bias = make_bias(2, shape_of(pattern, scores), dtype)
        oracle.run_and_check_both(path, *arrays, bias=bias, deterministic=deterministic)


@pytest.mark.parametrize("pattern", ["1111", "b11k", "1hq1", "11qk"])
def test_a_bias_whose_broadcast_axes_are_walked_by_one_cta(path, pattern, monkeypatch):
    """Otherwise only large problems make a CTA sum several tiles."""
    monkeypatch.setattr(portable, "BIAS_CTAS", 1)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    arrays, scores = problem(path)
    bias = make_bias(2, shape_of(pattern, scores), np.float32)
    oracle.run_and_check_both(path, *arrays, bias=bias, window=(40, 9), deterministic=True)


@pytest.mark.parametrize("kind", MASK_KINDS)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (30, 20), "kv_lengths": np.array([69, 3])}],
    ids=["", "causal", "window"],
)
def test_masks_under_other_ways_to_hide(path, kind, options):
    arrays, scores = problem(path)
    oracle.run_and_check_both(path, *arrays, mask=make_mask(3, scores, kind), **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_whole_tiles_that_a_mask_empties(path, head_size, deterministic):
    """The first and last rows and keys see nothing, and two islands lie between."""
    side = 200 if path.is_fast else 14
    islands = np.zeros((5, 5), bool)
    islands[1, 3] = islands[3, 1] = True
    q, k, v, dout = oracle.normal(0, ck.bfloat16, *[(1, 5 * side, 1, head_size)] * 4)
    mask = islands.repeat(side, 0).repeat(side, 1)
    oracle.run_and_check_both(path, q, k, v, dout, mask=mask, deterministic=deterministic)


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
def test_minus_infinity_in_a_bias_hides_a_key(path, dtype):
    arrays, scores = problem(path)
    oracle.run_and_check_both(path, *arrays, bias=make_bias(4, scores, dtype, "empty_rows"), softcap=2.0)


@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16, np.float32, np.float64])
def test_the_lowest_finite_bias_on_a_whole_row_hides_nothing(path, dtype):
    """It is how transformers writes a padding mask."""
    lowest = ml_dtypes.finfo(dtype).min
    q, k = np.zeros((2, 1, 64), ck.bfloat16), np.zeros((201, 1, 64), ck.bfloat16)
    v = k + np.arange(201).astype(ck.bfloat16)[:, None, None]
    bias = np.full((2, 201), lowest, dtype)
    bias[1, 7] = 0
    out, lse = map(ck.asnumpy, ck.attention(*map(path.put, (q, k, v)), bias=path.put(bias), return_lse=True))
    assert out.tolist() == [[[100] * 64], [[7] * 64]]
    assert -np.inf < lse[0, 0] < -65000
    assert_close(lse[0, 1], 0.0, atol=1e-6)


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
def test_the_lowest_finite_bias_serves_as_a_mask_in_both_passes(path, dtype):
    (q, k, v, dout, _), (*_, q_len, kv_len) = problem(path)
    mask = make_mask(5, (2, 1, q_len, kv_len), "random")
    mask[:, :, :3] = dout[:, :3] = 0  # padding, which no loss looks at
    bias = path.put(np.where(mask, 0, ml_dtypes.finfo(dtype).min).astype(dtype))
    out, pullback = ck.vjp(lambda *x: ck.attention(*x, bias=bias), *map(path.put, (q, k, v)))
    oracle.check_gradients(pullback(path.put(dout)), q, k, v, out, dout, mask=mask)


@pytest.mark.parametrize("options", [{}, {"causal": True, "deterministic": True}], ids=["", "causal"])
@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float16, np.float32, np.float64])
def test_a_row_whose_lse_cannot_hold_its_sum_has_the_gradients_of_an_average(path, dtype, options):
    (q, k, v, dout, dlse), scores = problem(path, dtype)
    bias = make_bias(5, scores, np.float32 if dtype == np.float16 else dtype)
    rows, lowest = [0, 1, 30, 65], ml_dtypes.finfo(bias.dtype).min
    bias[0, :, rows], bias[1, 1, rows], bias[1, 0, 7, ::3] = lowest, -1e30, 1e30
    dout[0, 1] = 0  # so that only dlse reaches it
    inputs = [path.put(x) for x in (q, k, v)]
    placed = options | {"bias": path.put(bias)}
    out, lse = ck.attention(*inputs, **placed, return_lse=True)
    gradients = ck.attention_backward(
        path.put(dout), *inputs, out, lse, dlse=path.put(dlse), **placed, return_dbias=True
    )
    # The usual bound would not do, since the naive version rebuilds P from the LSE too.
    truth = oracle.Definition(q, k, v, np.float64, bias=bias, causal=options.get("causal", False))
    oracle.check_gradients_by_terms(gradients, truth, dout, dlse)


def test_keys_in_parts_may_share_a_large_lse(path):
    """As in ring attention. Each part's rows of P then add up to less than 1, and must stay so."""
    q, k, v, dout = (path.put(np.full((n, 1, 64), x, ck.bfloat16)) for n, x in ((1, 0), (8, 0), (8, 1), (1, 1)))
    bias = path.put(np.float32([2**20]))
    out, lse = ck.attention(q, k, v, bias=bias, return_lse=True)
    dv = ck.attention_backward(dout, q, k[:2], v[:2], out, lse, bias=bias)[2]
    assert_close(dv, np.full((2, 1, 64), np.exp(-2.125)), rtol=0.01)  # ln 8, rounded as the LSE is


def test_a_bias_is_not_rounded_to_the_dtype_of_q(path):
    q = path.put(np.zeros((1, 1, 64), ck.bfloat16))
    out, lse = ck.attention(q, q, q, bias=path.put(np.float32([1000.5])), softcap=1.0, return_lse=True)
    assert out.dtype == ck.bfloat16
    assert_close(lse, [[1000.5]])


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_broadcast_view_is_read_like_what_it_repeats(path, name):
    (q, k, v, *_), scores = problem(path)
    shape = shape_of("b11k", scores)
    small = path.put(make_mask(6, shape, "random") if name == "mask" else make_bias(6, shape, np.float32))
    inputs = [path.put(x) for x in (q, k, v)]
    expanded = ck.attention(*inputs, **{name: path.xp.broadcast_to(small, scores)})
    assert oracle.bits(expanded) == oracle.bits(ck.attention(*inputs, **{name: small}))


def test_each_element_of_a_broadcast_view_of_a_bias_has_its_own_gradient(path):
    (q, k, v, dout, _), scores = problem(path)
    bias = path.xp.broadcast_to(path.put(make_bias(7, shape_of("1h1k", scores), np.float32)), scores)
    inputs, placed_dout = [path.put(x) for x in (q, k, v)], path.put(dout)
    out, lse = ck.attention(*inputs, bias=bias, return_lse=True)
    by_name = ck.attention_backward(placed_dout, *inputs, out, lse, bias=bias, return_dbias=True)
    by_tape = ck.vjp(lambda *x: ck.attention(*x[:3], bias=x[3]), *inputs, bias)[1](placed_dout)
    for gradients in (by_name, by_tape):
        oracle.check_gradients(gradients, q, k, v, out, dout, bias=ck.asnumpy(bias))


@pytest.mark.parametrize("start", [1, 3, 8])
def test_a_mask_and_a_bias_that_start_at_any_element(path, start):
    (q, k, v, dout, _), (*_, q_len, kv_len) = problem(path)
    wide = (1, 2, q_len, kv_len + 11)
    both = {"mask": make_mask(8, wide, "random"), "bias": make_bias(9, wide, ck.bfloat16)}
    views = {name: path.put(x)[..., start : start + kv_len] for name, x in both.items()}
    inputs = [path.put(x) for x in (q, k, v)]
    out, lse = ck.attention(*inputs, **views, return_lse=True)
    gradients = ck.attention_backward(path.put(dout), *inputs, out, lse, **views, return_dbias=True)
    on_host = {name: ck.asnumpy(x) for name, x in views.items()}
    oracle.check(out, lse, q, k, v, **on_host)
    oracle.check_gradients(gradients, q, k, v, out, dout, **on_host)


def test_lists_scalars_and_missing_axes(path):
    q, v = path.put(np.zeros((2, 2, 8), np.float16)), path.put(np.float16([1, 3]).repeat(16).reshape(2, 2, 8))

    def first_column(**options):
        return ck.asnumpy(ck.attention(q, q, v, **options))[..., 0].tolist()

    assert first_column(mask=[True, False]) == first_column(bias=[0, -np.inf]) == [[1, 1], [1, 1]]
    assert first_column(mask=[[True], [False]]) == [[2, 2], [0, 0]]
    assert first_column(mask=[[[True]], [[False]]]) == [[2, 0], [2, 0]]
    assert first_column(mask=True) == first_column(bias=3) == [[2, 2], [2, 2]]
    assert first_column(mask=False) == [[0, 0], [0, 0]]
