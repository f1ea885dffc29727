"""Small inputs with known results, one for each kind of fault."""

import math
import tracemalloc

import numpy as np
import pytest

import cukern as ck
from cukern.testing import assert_close
from tests.ops.attention import oracle, strategies


def zeros(tokens, head_size=64, dtype=ck.bfloat16):
    return np.zeros((1, tokens, 1, head_size), dtype)


def ramp(tokens, head_size=64, dtype=ck.bfloat16):
    """Row j holds j + 1, so with equal scores the output is the mean of the visible rows' numbers."""
    return (zeros(tokens, head_size, np.float32) + np.arange(1, tokens + 1)[:, None, None]).astype(dtype)


def rows(path, q, k, v, **options):
    """The output's first column, once the others are seen to equal it, and the LSE."""
    out, lse = map(ck.asnumpy, ck.attention(*map(path.put, (q, k, v)), **options, return_lse=True))
    assert_close(out, out[..., :1].repeat(out.shape[-1], -1), rtol=0)
    return out[..., 0].ravel(), lse.ravel()


def test_queries_that_see_no_key(path):
    out, lse = rows(path, zeros(5), zeros(2), ramp(2), causal=True)
    assert out.tolist() == [0, 0, 0, 1, 1.5]
    assert_close(lse, [-np.inf, -np.inf, -np.inf, 0, math.log(2)])


def test_whole_tiles_that_see_no_key(path):
    out, lse = rows(path, zeros(900), zeros(2), ramp(2), causal=True)
    assert out.tolist() == [0] * 898 + [1, 1.5]
    assert (lse[:898] == -np.inf).all()


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_what_lies_past_a_length_has_no_effect(path, head_size, filler):
    k, v = zeros(400, head_size), ramp(400, head_size)
    k[:, 19:] = v[:, 19:] = filler
    out, lse = rows(path, zeros(1, head_size), k, v, kv_lengths=[19])
    assert out.tolist() == [10]
    assert_close(lse, [2.944439])
    k[:] = v[:] = filler
    out, lse = rows(path, zeros(1, head_size), k, v, kv_lengths=0)
    assert (out.tolist(), lse.tolist()) == ([0], [-np.inf])


def test_causal_aligns_to_the_bottom_right_and_lse_is_a_natural_log(path):
    out, lse = rows(path, zeros(1), zeros(8), ramp(8), causal=True)
    assert out.tolist() == [4.5]
    assert_close(lse, [2.079442])


def test_a_window_is_inclusive_and_follows_each_sequences_length(path):
    assert rows(path, zeros(2), zeros(9), ramp(9), window=(2, 0), kv_lengths=[6])[0].tolist() == [4, 5]
    assert rows(path, zeros(3), zeros(3), ramp(3), window=(0, None))[0].tolist() == [2, 2.5, 3]
    assert rows(path, zeros(3), zeros(3), ramp(3), window=(10**30, 1))[0].tolist() == [1.5, 2, 2]


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_narrow_window_around_tile_edges(path, head_size):
    for tokens in (127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 384, 385, 700):
        v = (ramp(tokens, head_size, np.float32) % 2).astype(ck.bfloat16)
        out, _ = rows(path, zeros(tokens, head_size), zeros(tokens, head_size), v, causal=True, window=(31, None))
        assert (out[31:] == 0.5).all()


@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16])
@pytest.mark.parametrize("size", [30, 300, 60000])
def test_huge_scores_pick_the_best_key(path, dtype, size):
    """At 60000 the scores are 4e10, and one rounding of a scaled score would overflow the exponential."""
    q, k = zeros(2, dtype=dtype), zeros(500, dtype=dtype)
    q[:, 0], q[:, 1] = size, -size
    k[:], k[:, 3], k[:, 200] = size * 0.75, size, size * 0.5
    assert rows(path, q, k, ramp(500, dtype=dtype))[0].tolist() == [4, 201]


def test_keys_of_minus_infinity_are_not_seen(path):
    q, k = zeros(1), zeros(600)
    q[..., 0], k[..., 0] = 1, -np.inf
    assert rows(path, q, k, ramp(600))[0].tolist() == [0]
    k[:, [199, 201]] = -1000 / 64
    assert rows(path, q, k, ramp(600))[0].tolist() == [201]


@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
def test_nan_reaches_the_rows_that_use_it_and_no_other_head(path, poisoned):
    inputs = dict(zip("qkv", oracle.normal(0, ck.bfloat16, *[(1, 300, 2, 64)] * 3), strict=True))
    inputs[poisoned][0, 5, 1, 7] = np.nan
    expected = np.zeros((1, 300, 2, 64), bool)
    expected[0, 5 if poisoned == "q" else slice(None), 1, 7 if poisoned == "v" else slice(None)] = True
    out = ck.asnumpy(ck.attention(*map(path.put, inputs.values())))
    assert (np.isnan(out) == expected).all()


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("side", ["q", "kv"])
def test_broadcast_inputs(path, axis, side):
    shape = (2, 150, 2, 64)
    inputs = [path.put(x) for x in oracle.normal(0, ck.bfloat16, shape, shape, shape)]
    for i in [0] if side == "q" else [1, 2]:
        inputs[i] = path.xp.broadcast_to(inputs[i][(slice(None),) * axis + (slice(1),)], shape)
    oracle.check(*ck.attention(*inputs, causal=True, return_lse=True), *map(ck.asnumpy, inputs), causal=True)


@pytest.mark.parametrize(("q_shape", "k_shape", "v_dim"), strategies.EMPTY_SHAPES)
def test_empty_axes(path, q_shape, k_shape, v_dim):
    q, k, v = (path.put(np.zeros(shape, ck.bfloat16)) for shape in (q_shape, k_shape, (*k_shape[:3], v_dim)))
    out, lse = ck.attention(q, k, v, return_lse=True)
    batches, q_len, heads, _ = q_shape
    assert_close(out, np.zeros((batches, q_len, heads, v_dim)))
    assert_close(lse, np.full((batches, heads, q_len), math.log(k_shape[1]) if k_shape[1] else -np.inf))


def test_float32_keeps_all_its_bits_and_its_subnormals(path):
    q = zeros(1, 4, np.float32)
    for value in np.float32([1 + 2**-23, 2**-140]):
        assert rows(path, q, q, q + value)[0].tolist() == [value]


def test_the_numpy_path_holds_no_score_matrix():
    q = np.ones((16384, 1, 8), np.float32)
    tracemalloc.start()
    out = ck.attention(q, q, q, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(out, q)
    assert peak < 16 * 2**20  # the matrix would take 1 GiB
