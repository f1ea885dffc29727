"""Decoding on inputs whose results are known, on bad input, and under a gradient."""

import math
import re

import numpy as np
import pytest

import cukern as ck
from tests.helpers import kv_caches
from tests.ops.attention import oracle

BOTH_WARPS = pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])


@BOTH_WARPS
def test_more_splits_than_keys(place, dtype):
    q, k, v = oracle.normal(0, dtype, (1, 1, 2, 64), *[(1, 600, 1, 64)] * 2)
    one, eight = (kv_caches.decode(place, q, k, v, np.array([3]), splits=splits) for splits in (1, 8))
    assert kv_caches.same_bits(one, eight)
    kv_caches.check(eight, q, k, v, np.array([3]))


@pytest.mark.parametrize("lengths", [[1500, 1500], [1500, 1410], [1500, 1100], [1400, 1500, 1470, 1399], [0, 0]])
def test_lengths_that_are_nearly_equal_or_just_not(place, lengths):
    q, k, v = oracle.normal(0, ck.bfloat16, (len(lengths), 1, 2, 8), *[(len(lengths), 1500, 1, 8)] * 2)
    kv_caches.check(kv_caches.decode(place, q, k, v, np.array(lengths)), q, k, v, np.array(lengths))


@BOTH_WARPS
def test_queries_that_see_no_key(place, dtype):
    q, k, v = np.zeros((5, 1, 64), dtype), np.zeros((2, 1, 64), dtype), kv_caches.ramp(dtype, 2)
    out, lse = kv_caches.decode(place, q, k, v)
    assert out[:, 0, 0].tolist() == [0, 0, 0, 1, 1.5]
    ck.testing.assert_close(lse[0], np.array([-np.inf, -np.inf, -np.inf, 0, math.log(2)]))


@BOTH_WARPS
def test_unused_slots_of_a_page_hold_nan(place, dtype):
    k, v = np.full((2, 4, 16, 1, 64), np.nan, dtype)
    k[3], k[1, :3] = 0, 0
    v[3], v[1, :3] = np.split(kv_caches.ramp(dtype, 19), [16])
    out, lse = kv_caches.decode(place, np.zeros((1, 1, 64), dtype), k, v, np.array(19), page_table=np.array([3, 1, -1]))
    ck.testing.assert_close(out, np.full((1, 1, 64), 10.0))
    ck.testing.assert_close(lse, np.array([[2.944439]]))


@BOTH_WARPS
@pytest.mark.parametrize(("keys", "splits"), [(8, None), (8, 4), (256, 4)])
def test_one_query_sees_every_key_and_the_lse_is_a_natural_log(place, dtype, keys, splits):
    q, k = np.zeros((1, 1, 64), dtype), np.ones((keys, 1, 64), dtype)
    out, lse = kv_caches.decode(place, q, k, kv_caches.ramp(dtype, keys), splits=splits)
    ck.testing.assert_close(out, np.full((1, 1, 64), (keys + 1) / 2))
    ck.testing.assert_close(lse, np.array([[math.log(keys)]]))


@pytest.mark.parametrize(
    ("batches", "q_len", "heads", "pages"), [(0, 1, 2, 3), (2, 0, 2, 3), (2, 1, 0, 3), (2, 1, 2, 0)]
)
def test_empty_arrays(place, batches, q_len, heads, pages):
    q, pool = np.ones((batches, q_len, heads, 8), np.float16), np.ones((pages, 4, 1, 8), np.float16)
    out, lse = kv_caches.decode(place, q, pool, pool, page_table=np.zeros((batches, 0), np.int32))
    assert (out.shape, lse.shape) == (q.shape, (batches, heads, q_len))
    assert not out.any()
    assert (lse == -np.inf).all()


def ones(*shape):
    return np.ones(shape, np.float16)


Q, CACHE, POOL, TABLE = ones(2, 1, 4, 8), ones(2, 6, 2, 8), ones(5, 3, 2, 8), np.array([[0, 1], [2, 3]])
PAGED = {"k_cache": POOL, "v_cache": POOL, "page_table": TABLE}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": ones(4, 8)}, ValueError, "q has shape (4, 8); it must be (batch, tokens"),
        ({"q": Q.astype(int)}, TypeError, "q has dtype int64"),
        ({"q": ones(2, 1, 3, 8)}, ValueError, "k_cache has 2 heads, which must divide q's 3"),
        ({"q": ones(2, 1, 4, 9)}, ValueError, "k_cache has head size 8 and q has 9"),
        ({"k_cache": POOL}, ValueError, "with no page_table they must have the same batch axis"),
        ({"v_cache": ones(2, 5, 2, 8)}, ValueError, "v_cache has shape (2, 5, 2, 8) and k_cache has (2, 6, 2, 8)"),
        ({"splits": 0}, ValueError, "splits must be at least 1"),
        ({"splits": 2.0}, TypeError, "splits must be an integer"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"kv_lengths": [1, 2, 3]}, ValueError, "kv_lengths has shape (3,); it must be (2,)"),
        ({"kv_lengths": np.array([6, 7])}, ValueError, "kv_lengths[1] is 7; it must be from 0 to 6, the length of"),
        (PAGED | {"kv_lengths": [-1, 0]}, ValueError, "kv_lengths[0] is -1; it must be from 0 to 6, the keys that"),
        (PAGED | {"k_cache": POOL[0]}, ValueError, "with a page_table it must be (pages, page size"),
        (PAGED | {"k_cache": POOL[:, :0]}, ValueError, "with a page size of at least 1"),
        (PAGED | {"page_table": TABLE[0]}, ValueError, "page_table has shape (2,); it must be (2, entries)"),
        (PAGED | {"q": Q[0]}, ValueError, "page_table has shape (2, 2); it must be (entries,)"),
        (PAGED | {"page_table": TABLE / 1}, TypeError, "page_table has dtype float64; it must hold integers"),
        (PAGED | {"page_table": TABLE + 2}, IndexError, "page_table[1, 1] is 5; it must be from 0 to 4, a page of"),
        (PAGED | {"page_table": [[0, -1], [1, -1]], "kv_lengths": [3, 4]}, IndexError, "page_table[1, 1] is -1"),
        (PAGED | {"q": Q[0], "page_table": [0, 9]}, IndexError, "page_table[1] is 9"),
    ],
)
def test_bad_arguments(place, changes, error, message):
    arguments = {"q": Q, "k_cache": CACHE, "v_cache": CACHE} | changes
    with pytest.raises(error, match=re.escape(message)):
        ck.attention_decode(**{name: place.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()})


@BOTH_WARPS
@pytest.mark.parametrize("splits", [None, 1, 3])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_unchecked_bad_values_spoil_only_their_own_sequence(place, dtype, splits, index_dtype):
    q, k, v = oracle.normal(1, dtype, (7, 2, 2, 8), *[(7, 320, 1, 8)] * 2)
    lengths = np.full(7, 300, index_dtype)
    *pools, table = kv_caches.paged(k, v, 16, lengths, dtype=index_dtype)
    far = np.iinfo(index_dtype).max // 2 + 1  # as an int64, its low half would be a page
    lengths[0], lengths[1], lengths[2] = -1, 321, far
    table[3, 0], table[4, 18], table[5, 7] = -1, len(pools[0]), far
    with ck.checks(False):
        results = kv_caches.decode(place, q, *pools, lengths, page_table=table, splits=splits)
    assert all(np.isnan(x[:6]).all() for x in results)
    kv_caches.check([x[6:] for x in results], q[6:], k[6:], v[6:], lengths[6:])


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.parametrize("is_paged", [False, True])
def test_gradients(place, is_paged, window):
    q, k, v = oracle.normal(2, np.float64, (2, 2, 2, 3), *[(2, 9, 1, 3)] * 2)
    lengths, table = np.array([9, 4]), None
    firsts = kv_caches.hide_unseen(k, v, 2, lengths, window)
    if is_paged:
        k, v, table = kv_caches.paged(k, v, 2, lengths, firsts)
        table[1, 0] = table[0, 3]  # a page that two sequences share
    douts = oracle.normal(3, np.float64, q.shape, (2, 2, 2))

    def call(*arrays, put=np.asarray):
        pages = None if table is None else put(table)
        return ck.attention_decode(*arrays, put(lengths), page_table=pages, window=window, softcap=3, return_lse=True)

    results, pullback = ck.vjp(lambda *arrays: call(*arrays, put=place.put), *map(place.put, (q, k, v)))
    for result, expected in zip(results, call(q, k, v), strict=True):
        ck.testing.assert_close(result, expected)
    for x, gradient in zip((q, k, v), pullback(tuple(map(place.put, douts))), strict=True):
        differences = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            original = x[index]
            for step in 1e-6, -1e-6:
                x[index] = original + step
                differences[index] += sum((y * dy).sum() for y, dy in zip(call(q, k, v), douts, strict=True)) / (
                    2 * step
                )
            x[index] = original
        ck.testing.assert_close(gradient, differences, rtol=0, atol=1e-7)


@pytest.mark.gpu
def test_a_graph_follows_lengths_and_pages_as_they_change(cupy):
    q, k, v = oracle.normal(1, np.float16, (3, 2, 4, 64), *[(3, 2048, 2, 64)] * 2)
    *arrays, table = map(cupy.asarray, (q, *kv_caches.paged(k, v, 16, [2048] * 3)))
    lengths = cupy.zeros(3, np.int32)

    def step():
        out, lse = ck.attention_decode(*arrays, lengths, page_table=table, return_lse=True)
        return ck.merge_attention([out], [lse])

    step()
    cupy.cuda.Device().synchronize()
    pool = cupy.cuda.MemoryPool()  # holds the graph's scratch
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        results = step()
        graph = stream.end_capture()
        for used in np.array([[2048, 0, 77], [5, 1000, 2000], [1, 1, 1]], np.int32):
            lengths.set(used)
            graph.launch(stream)
            kv_caches.check(results, q, k, v, used)
        table[1, 0] = -1
        graph.launch(stream)
        assert np.isnan(results[0].get()).all((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize("q_dtype", [ck.bfloat16, np.float32])
@pytest.mark.parametrize("pages", [131_100, 262_200])
def test_the_last_page_of_a_pool_past_32_bits(cupy, q_dtype, pages):
    pool = cupy.empty((pages, 16, 8, 128), ck.bfloat16)
    pool[-1] = cupy.asarray(kv_caches.ramp(ck.bfloat16, 16, 8, 128))
    q = cupy.asarray(np.zeros((1, 1, 32, 128), q_dtype))
    paged = ck.attention_decode(q, pool, pool, page_table=[[pages - 1]])
    tokens = pool.reshape(1, -1, 8, 128)
    for out in paged, ck.attention_decode(q, tokens, tokens, window=(15, 0)):
        assert (ck.asnumpy(out) == 8.5).all()


@pytest.mark.gpu
def test_a_sequence_of_more_than_2_to_the_32_keys(cupy):
    q, k, v = oracle.normal(2, np.float16, (1, 1, 2, 8), *[(1, 2**20, 1, 8)] * 2)
    table = cupy.broadcast_to(cupy.zeros((), np.int32), (1, 5000))
    arrays = map(cupy.asarray, (q, k, v))
    results = ck.attention_decode(*arrays, [2**32 + 900], page_table=table, window=(700, 0), return_lse=True)
    kv_caches.check(results, q, k[:, :900], v[:, :900], window=(700, 0))
