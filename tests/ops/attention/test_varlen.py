"""Packed sequences: each must come out as it would alone."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._ops.attention import sequences
from tests.ops.attention import oracle, strategies
from tests.ops.attention.gpu import on_hopper


def both_passes(path, q, k, v, dout, dlse, q_offsets, kv_offsets, **options):
    """The output, LSE, dq, dk and dv, on the host."""

    def packed(*inputs):
        return ck.attention_varlen(*inputs, q_offsets, kv_offsets, **options, return_lse=True)

    results, pullback = ck.vjp(packed, *map(path.put, (q, k, v)))
    return [ck.asnumpy(x) for x in (*results, *pullback((path.put(dout), path.put(dlse))))]


@given(data=st.data())
def test_equals_a_loop_over_the_sequences(path, data):
    length = st.integers(0, 3) | strategies.lengths(path, 70)
    pairs = data.draw(st.lists(st.tuples(length, length) | length.map(lambda n: (n, n)), max_size=5))
    q_offsets, kv_offsets = np.cumsum([(0, 0), *pairs], axis=0).T
    tokens = (max(offsets[-1] + data.draw(st.sampled_from([0, 0, 1, 70])), 1) for offsets in (q_offsets, kv_offsets))
    (q,), (k,), (v,) = data.draw(strategies.inputs(path, 20, 1, *map(int, tokens)))
    dout, dlse = oracle.cotangents(data.draw(strategies.SEEDS), q, v)
    options = data.draw(strategies.scalar_options(path)) | {"causal": data.draw(st.booleans())}

    sequences = [
        (slice(*rows), slice(*keys)) for rows, keys in zip(*map(pairwise, (q_offsets, kv_offsets)), strict=True)
    ]
    spare_rows, spare_keys = slice(q_offsets[-1], None), slice(kv_offsets[-1], None)
    poisoned = [(spare_rows, spare_keys)]
    if len(sequences) > 1 and data.draw(st.booleans()):
        poisoned.append(sequences.pop(data.draw(st.integers(0, len(sequences) - 1))))
    for rows, keys in poisoned:
        q[rows] = dout[rows] = dlse[:, rows] = k[keys] = v[keys] = np.nan

    offsets = [path.put(x.astype(data.draw(strategies.INTEGER_DTYPES))) for x in (q_offsets, kv_offsets)]
    offsets = [data.draw(ck.testing.views(x)) for x in offsets]
    deterministic = data.draw(st.booleans())
    report = ck.explain(both_passes, path, q, k, v, dout, dlse, *offsets, deterministic=deterministic, **options)
    oracle.check_kernels(path, report)
    out, lse, dq, dk, dv = report.result
    for rows, keys in sequences:
        alone = q[None, rows], k[None, keys], v[None, keys]
        results = out[None, rows], lse[None, :, rows]
        if path.name == "hopper":
            oracle.check(*results, *alone, **options)
        else:  # these paths tile a sequence alike, packed or not
            looped = ck.attention(*map(path.put, alone), **options, return_lse=True)
            assert list(map(oracle.bits, results)) == list(map(oracle.bits, looped))
        gradients = dq[None, rows], dk[None, keys], dv[None, keys]
        cotangents, times = (dout[None, rows], dlse[None, :, rows]), oracle.times_naive(path, q.dtype)
        oracle.check_gradients(gradients, *alone, out[None, rows], *cotangents, times=times, **options)
    assert (lse[:, spare_rows] == -np.inf).all()
    for spare in (out[spare_rows], dq[spare_rows], dk[spare_keys], dv[spare_keys]):
        assert not spare.any()


def arrays(rows, keys):
    q, k, v = oracle.normal(0, ck.bfloat16, (rows, 2, 64), *[(keys, 1, 64)] * 2)
    return q, k, v, *oracle.cotangents(1, q, v)


def test_tokens_past_the_last_offset_get_zero_gradients(path):
    *_, dq, dk, dv = both_passes(path, *arrays(16, 16), [0, 4, 10], [0, 4, 10], max_q_len=6, max_kv_len=6)
    for gradient in (dq, dk, dv):
        assert gradient.any((1, 2)).tolist() == [True] * 10 + [False] * 6
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("rows", "keys"), [(0, 0), (0, 5), (5, 0), (5, 5)])
@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
def test_no_sequences_or_only_empty_ones(path, rows, keys, offsets):
    out, lse, *gradients = both_passes(path, *arrays(rows, keys), offsets, offsets)
    assert lse.tolist() == [[-np.inf] * rows] * 2
    assert not any(x.any() for x in (out, *gradients))


def test_more_sequences_than_a_block_has_threads(path):
    """Nearly all are empty. The others have one token, so each query's output is its own key's value."""
    q, k, v, dout, dlse = arrays(10, 10)
    offsets = np.arange(301) // 30
    out, _, _, _, dv = both_passes(path, q, k, v, dout, dlse, path.put(offsets), path.put(offsets))
    ck.testing.assert_close(out, v.repeat(2, 1), rtol=0)
    ck.testing.assert_close(dv, dout.astype(np.float64).sum(1, keepdims=True))


@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize("final_keys", [0, 900, 10**6])
@pytest.mark.parametrize("count", [0, 9, sequences.MAX_ORDERED - 1])
def test_the_order_has_each_work_tile_once_and_ends_with_the_shortest(device, count, final_keys, is_windowed):
    heads, block_m, random = 6, 16, np.random.default_rng(count)
    q_lens, kv_lens = random.integers(0, 1 + 2000 // (count + 1), (2, count)) * (random.random((2, count)) < 0.8)
    offsets = tuple(device.put(np.cumsum([0, *each])) for each in (q_lens, kv_lens))
    sizes = sequences.Extents(count, heads, int(q_lens.sum()) + 20, int(kv_lens.sum()), 0, None, offsets)
    capacity = heads * sizes.slots(sizes.rows, block_m)
    tiles = device.put(np.full((capacity, 4), -1, np.int32))
    order = {"tiles": tiles, "capacity": capacity, "heads": heads, "group": 2, "block_m": block_m}
    limits = {"section_keys": 200, "final_keys": final_keys, "final_tiles": 10, "is_windowed": is_windowed}
    sequences.of_extents(sizes, order | limits)

    row_tiles = -(-np.append(q_lens, 20) // block_m)
    expected = [(h, i, tile) for h in range(heads) for i, n in enumerate(row_tiles) for tile in range(n)]
    tiles = ck.asnumpy(tiles)
    assert (tiles[:, 3] == len(expected)).all()
    assert sorted(map(tuple, tiles[: len(expected), :3].tolist())) == expected
    _, sequence, tile, _ = tiles[: len(expected)].T
    keys = np.append(kv_lens, 0)[sequence]
    if final_keys == 10**6 or not is_windowed:
        assert (np.diff(keys - is_windowed * block_m * tile) <= 0).all()


@on_hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("empty_sequences", [0, sequences.MAX_ORDERED])
@pytest.mark.parametrize("head_size", [64, 128])
def test_enough_work_tiles_for_several_sections(path, head_size, empty_sequences, causal):
    """With too many sequences, the work tiles are not ordered."""
    offsets = np.cumsum([0, 300, 0, 5000, 1, 700, 129] + [0] * empty_sequences)
    inputs = list(map(path.put, oracle.normal(0, ck.bfloat16, *[(offsets[-1], 16, head_size)] * 3)))
    out = ck.attention_varlen(*inputs, offsets, offsets, causal=causal)
    for begin, end in pairwise(np.unique(offsets)):
        alone = ck.attention(*(x[None, begin:end] for x in inputs), causal=causal)
        assert oracle.bits(out[begin:end]) == oracle.bits(alone[0])


def test_a_narrow_offset_dtype_with_many_tokens(path):
    offsets = np.array([0, 100, 127])
    wide, narrow = (
        both_passes(path, *arrays(3, 300), [0, 1, 3], path.put(offsets.astype(dtype)), deterministic=True)
        for dtype in (np.int64, np.int8)
    )
    assert list(map(oracle.bits, narrow)) == list(map(oracle.bits, wide))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "bad",
    [[1, 4, 9], [0, 5, 4], [0, 4, 10], [0, -1, 9], [0, 2**32 + 4, 9], [0, -(2**63), 9], np.uint64([0, 4, 2**63 + 9])],
    ids=str,
)
def test_without_checks_a_bad_offset_makes_every_result_nan(path, side, bad):
    offsets = [path.put(np.array(bad if i == side else [0, 4, 9])) for i in range(2)]
    with ck.checks(False):
        results = both_passes(path, *arrays(9, 9), *offsets)
    assert all(np.isnan(x).all() for x in results)


BAD = [
    ({"q": np.ones((1, 9, 2, 8))}, ValueError, "q has shape (1, 9, 2, 8); it must be (tokens, heads, head size)"),
    ({"k": np.ones((7, 8))}, ValueError, "k has shape (7, 8); it must be (tokens, heads, head size)"),
    ({"v": np.ones((6, 1, 8))}, ValueError, "v has shape (6, 1, 8) and k has (7, 1, 8)"),
    (
        dict.fromkeys("kv", np.ones((7, 3, 8))),
        ValueError,
        "must divide q's 2; the layout is (tokens, heads, head size)",
    ),
    ({"q_offsets": [0.0, 4.0, 9.0]}, TypeError, "q_offsets has dtype float64; it must hold integers"),
    ({"q_offsets": None}, TypeError, "q_offsets must be an array or a list of real numbers, got None"),
    ({"q_offsets": []}, ValueError, "q_offsets has shape (0,); it must have one axis, of one more item than"),
    ({"kv_offsets": 7}, ValueError, "kv_offsets has shape ()"),
    ({"kv_offsets": [0, 7]}, ValueError, "kv_offsets has 2 items and q_offsets has 3"),
    ({"q_offsets": np.array([4, 5, 9])}, ValueError, "q_offsets[0] is 4; it must be 0"),
    ({"q_offsets": np.uint8([0, 5, 4])}, ValueError, "q_offsets[2] is 4; it must be at least 5, the offset before"),
    ({"q_offsets": [0, -1, 9]}, ValueError, "q_offsets[1] is -1; it must be from 0 to 9, the tokens of q"),
    ({"kv_offsets": np.array([0, 2, 8])}, ValueError, "kv_offsets[2] is 8; it must be from 0 to 7, the tokens of k"),
    ({"max_q_len": 4}, ValueError, "max_q_len is 4; it must be at least 5, the length of sequence 1"),
    ({"max_kv_len": 5}, ValueError, "max_kv_len is 5; it must be at least 6, the length of sequence 0"),
    ({"max_kv_len": -1}, ValueError, "max_kv_len must be at least 0, or None, got -1"),
    ({"max_q_len": 5.0}, TypeError, "max_q_len must be an integer, got 5.0"),
    ({"causal": None}, TypeError, "causal must be True or False"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_named_and_the_next_call_works(path, change, error, message):
    good = {"q": np.ones((9, 2, 8), np.float16), **dict.fromkeys("kv", np.ones((7, 1, 8), np.float16))}
    good |= {"q_offsets": [0, 4, 9], "kv_offsets": np.array([0, 6, 7])}
    with pytest.raises(error, match=re.escape(message)):
        ck.attention_varlen(**oracle.placed(path, good | change))
    assert (ck.asnumpy(ck.attention_varlen(**oracle.placed(path, good))) == 1).all()
