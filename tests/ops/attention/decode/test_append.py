"""append_kv, against NumPy's assignment and ck.quantize on the host."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.support import FLOATS, bits, each
from tests.ops.attention.decode.test_quantized import MMA, check, floats, put, quantized

FORMATS = [None, "int8", "e4m3", "e5m2"]


def stored(x, format, dtype=np.float32):
    with np.errstate(over="ignore"):
        return x.astype(dtype) if format is None else ck.quantize(x, format)


def assert_same(got, expected):
    """The same bits, but for those of a NaN."""
    for a, b in zip(ck.tree.leaves(got), ck.tree.leaves(expected), strict=True):
        support.same(a, b)


def assigned(cache, where, tokens):
    cache = ck.tree.map(np.copy, cache)
    tokens = stored(tokens, getattr(cache, "format", None), getattr(cache, "dtype", None))
    for target, source in zip(ck.tree.leaves(cache), ck.tree.leaves(tokens), strict=True):
        target[where] = source
    return cache


@given(data=st.data())
def test_tokens_land_in_their_slots_and_nothing_else_changes(place, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    random = np.random.default_rng(data.draw(support.seeds))
    batches, count, heads, page_size, entries = one_of(2, 1, 3, 0), one_of(1, 5, 0), one_of(3, 1, 0), one_of(3, 16), 2
    positions = np.array([random.permutation(entries * page_size)[:count] for _ in range(max(batches, 1))])
    positions = one_of(positions[:batches], positions[0], positions[:1]).astype(one_of(np.int64, np.int32, np.uint8))
    keys, sequences = np.broadcast_to(positions, (batches, count)), np.arange(batches)[:, None]
    pool, where, table = (batches, entries * page_size), (sequences, keys), None
    if one_of(False, True):
        pool = batches * entries + 1, page_size
        table = random.permutation(pool[0])[1:].reshape(batches, entries).astype(one_of(np.int32, np.int64, np.int16))
        where = table[sequences, keys // page_size], keys % page_size
    caches, tokens = [], []
    for _ in "kv":
        size, dtype = one_of(64, 8, 128, 576, 1, 13), one_of(*FLOATS)
        caches.append(stored(random.normal(size=(*pool, heads, size)), one_of(*FORMATS), one_of(dtype, dtype, *FLOATS)))
        tokens.append(data.draw(support.arrays(dtype, (batches, count, heads, size))))

    def placed(x):
        y = support.put(place, x, data)
        return place.put(x.copy()) if isinstance(x, np.ndarray) and 0 in y.strides else y

    targets, inputs = ck.tree.map(placed, caches), [support.put(place, x, data) for x in (*tokens, positions, table)]
    assert ck.append_kv(*targets, *inputs[:3], page_table=inputs[3]) is None
    assert_same(targets, [assigned(cache, where, x) for cache, x in zip(caches, tokens, strict=True)])
    assert bits(inputs[:3]) == bits([*tokens, positions])


@each("format", FORMATS[1:])
@each("dtype", [ck.bfloat16, np.float32])
def test_special_tokens_get_the_bits_of_quantize(place, format, dtype):
    x = support.normal(0, np.float32, (1, 8, 1, 64))
    x[0, 0], x[0, 1, 0, 7], x[0, 2, 0, 63], x[0, 3, 0, 20] = 0, np.nan, -np.inf, 3e38
    x[0, 4] *= 1e-40
    x[0, 5, 0] = [127, *np.arange(63) - 30.5]  # ties
    x = place.put(x.astype(dtype))
    caches = [ck.quantize(place.put(np.ones(x.shape)), format) for _ in "kv"]
    ck.append_kv(*caches, x, x, np.arange(8))
    for expected in ck.quantize(x, format), ck.quantize(ck.asnumpy(x), format):
        assert bits(ck.tree.leaves(caches[1])) == bits(ck.tree.leaves(expected))


def test_a_long_prompt_gives_each_thread_several_vectors(device):
    x, order = support.normal(0, ck.bfloat16, (1, 2048, 8, 40)), np.random.default_rng(0).permutation(2048)
    caches = [stored(np.zeros(x.shape), format, x.dtype) for format in ("int8", None)]
    targets = put(device, caches)
    ck.append_kv(*targets, *put(device, (x, x, order)))
    assert_same(targets, [assigned(cache, (0, order), x[0]) for cache in caches])


@each("format", [None, "int8"])
def test_it_is_one_launch(device, format):
    x = support.normal(0, np.float32, (2, 4, 2, 64))
    arrays = put(device, (stored(x, format, ck.bfloat16), stored(x, format), x[:, :1], x[:, 1:2], np.array([3])))
    with ck.checks(False):
        assert ck.explain(ck.append_kv, *arrays).kernels == ["append_kv"]


@each("table", [None, [1, 0]])
def test_without_a_batch_axis(place, table):
    shape = (4, 1, 2) if table is None else (2, 2, 1, 2)
    k_cache, v_cache = put(place, (np.zeros(shape), ck.quantize(np.zeros(shape), "int8")))
    ck.append_kv(k_cache, v_cache, [[[1, 2]]], [[[127, 3]]], [3], page_table=table)
    expected = np.zeros((2, 4, 2))
    expected[:, 3 if table is None else 1] = [1, 2], [127, 3]
    support.same(k_cache, expected[0].reshape(shape))
    support.same(ck.dequantize(v_cache, np.float64), expected[1].reshape(shape))


def test_tokens_may_come_from_the_caches(place):
    x = support.normal(0, np.float32, (2, 1, 300, 2, 8))
    k_cache, v_cache = place.put(x.copy())
    ck.append_kv(k_cache, v_cache, v_cache[:, :-1], k_cache[:, :-1], place.put(np.arange(1, 300)))
    x[:, :, 1:] = x[::-1, :, :-1].copy()
    assert_same([k_cache, v_cache], list(x))


@each("format", [None, "e4m3"])
@each("is_listed", [False, True])
@pytest.mark.parametrize(
    ("position", "entry", "message"),
    [
        (-1, None, r"positions\[1, 0\] is -1; it must be from 0 to 3"),
        (4, None, r"positions\[1, 0\] is 4; it must be from 0 to 3, a key that k_cache"),
        (2**40, 0, r"positions\[1, 0\] is 1099511627776; it must be from 0 to 7, a key that a row of page_table"),
        (5, -1, r"page_table\[1, 1\] is -1; it must be from 0 to 1"),
        (5, 2, r"page_table\[1, 1\] is 2"),
    ],
)
def test_a_bad_slot_raises_with_nothing_written_or_is_skipped(place, format, is_listed, position, entry, message):
    before, x = stored(support.normal(0, np.float32, (2, 4, 1, 8)), format), support.normal(1, np.float32, (2, 1, 1, 8))
    caches, convert = (
        [put(place, ck.tree.map(np.copy, before)) for _ in "kv"],
        np.ndarray.tolist if is_listed else place.put,
    )
    table = None if entry is None else convert(np.array([[0, -7], [-7, entry]]))  # entries not in use may hold anything
    arguments = *caches, place.put(x), place.put(x), convert(np.array([[2], [position]]))
    for _ in range(2):  # the second call replays a plan
        with pytest.raises(IndexError, match=message):
            ck.append_kv(*arguments, page_table=table)
    assert_same(caches, [before] * 2)
    with ck.checks(False):
        ck.append_kv(*arguments, page_table=table)
    assert_same(caches, [assigned(before, (0, 2), x[0, 0])] * 2)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": zeros(2, 8)}, ValueError, "k has shape"),
        ({"k": zeros(3, 1, 2, 8)}, ValueError, "same batch axis"),
        ({"k": zeros(2, 1, 1, 8)}, ValueError, r"k has shape .* must be \(2, 1, 2, 8\)"),
        ({"v": zeros(2, 2, 2, 8)}, ValueError, r"v has shape .* must be \(2, 1, 2, 8\)"),
        ({"v_cache": zeros(2, 5, 2, 8)}, ValueError, "v_cache has shape"),
        ({"v_cache": zeros(2, 4, 2, 8, dtype=np.int8)}, TypeError, "v_cache has dtype int8"),
        ({"v_cache": 1.0}, TypeError, "v_cache must be an array"),
        ({"v_cache": ck.quantize(zeros(2, 4, 2, 8), "int4")}, ValueError, "v_cache has the format 'int4'"),
        ({"v_cache": ck.quantize(zeros(2, 4, 2, 8), "int8", block=(2, 8))}, ValueError, "v_cache has the block"),
        ({"v": ck.quantize(zeros(2, 1, 2, 8), "int8")}, TypeError, "v is a ck.Quantized"),
        ({"positions": zeros(2, dtype=int)}, ValueError, r"positions has shape \(2,\); it must be \(1,\) or \(2, 1\)"),
        ({"positions": zeros(1)}, TypeError, "positions has dtype float32"),
        ({"page_table": zeros(3, 1, dtype=int)}, ValueError, "page_table has shape"),
        ({"page_table": zeros(2, 1, dtype=int), "k_cache": zeros(4, 2, 8)}, ValueError, "with a page_table"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = {"k_cache": zeros(2, 4, 2, 8), "v_cache": zeros(2, 4, 2, 8), "positions": zeros(1, dtype=int)}
    arguments |= {"k": zeros(2, 1, 2, 8) + 1, "v": zeros(2, 1, 2, 8)} | changes
    arguments = ck.tree.map(lambda x: support.put(place, x), arguments)
    with pytest.raises(error, match=message):
        ck.append_kv(**arguments)
    assert not ck.asnumpy(arguments["k_cache"]).any()


@each("format", [None, "int8"])
def test_one_array_as_both_caches_needs_one_array_as_k_and_v(place, format):
    before = stored(zeros(1, 2, 1, 8), format)
    cache, other = (put(place, ck.tree.map(np.copy, before)) for _ in "kv")
    k, v = (place.put(support.normal(seed, np.float32, (1, 1, 1, 8))) for seed in range(2))
    position = place.put(np.array([1]))
    # This caches a launch plan for the same shapes, which must not let the next call skip the check.
    ck.append_kv(other, put(place, ck.tree.map(np.copy, before)), k, v, position)
    with pytest.raises(ValueError, match="k_cache and v_cache are the same array"):
        ck.append_kv(cache, cache, k, v, position)
    assert_same([cache], [before])
    ck.append_kv(cache, cache, k, k, position)
    assert_same([cache], [ck.tree.map(ck.asnumpy, other)])


def test_shared_scales_and_dropped_gradients_are_refused(place):
    x = place.put(zeros(1, 4, 2, 8))
    cache = ck.quantize(x, "int8")
    shared = dataclasses.replace(cache, scales=place.xp.broadcast_to(cache.scales[:, :1], cache.scales.shape))
    with pytest.raises(ValueError, match=r"v_cache\.scales is (a broadcast view|read-only)"):
        ck.append_kv(cache, shared, x, x, np.arange(4))
    with pytest.raises(TypeError, match="k is being differentiated"):
        ck.grad(lambda k: ck.append_kv(cache, cache, k, x, np.arange(4)))(x)


@each("is_paged", [False, True])
@each("formats", [MMA[0], (None, None)])
def test_a_captured_step_appends_and_decodes(place, is_paged, formats):
    q, k, v = floats((2, 1, 4, 64), 12, kv_heads=2)
    k, v, table = (
        k.astype(q.dtype),
        v.astype(q.dtype),
        place.put(np.array([[5, 0, 3], [1, 4, 2]])) if is_paged else None,
    )
    shape = (6, 4, 2, 64) if is_paged else k.shape
    caches = put(place, quantized(formats, *(np.full(shape, np.nan, q.dtype) for _ in "kv")))
    ck.append_kv(*caches, place.put(k[:, :3]), place.put(v[:, :3]), np.arange(3), page_table=table)

    @ck.capture
    def step(q, k, v, positions):
        ck.append_kv(*caches, k, v, positions, page_table=table)
        return ck.attention_decode(q, *caches, ck.add(positions[:, 0], 1), page_table=table, return_lse=True)

    for i in range(6):
        positions = np.array([[3 + i], [i]])
        tokens = [x[[[0], [1]], positions] for x in (k, v)]
        check(step(*put(place, (q, *tokens, positions))), q, *quantized(formats, k, v), positions[:, 0] + 1)


@pytest.mark.gpu
def test_slots_past_4_gib(device):
    def cache():
        values = device.xp.zeros((2**15 + 8, 128, 8, 128), np.int8)
        return ck.Quantized.from_parts(
            values, device.xp.zeros((*values.shape[:3], 1), np.float32), "int8", block=(1, 128)
        )

    caches, table = (cache(), cache()), np.array([[2**15 + 7]])
    q, k, v = floats((1, 1, 8, 128), 100, kv_heads=8)
    ck.append_kv(*caches, device.put(k), device.put(v), np.arange(100), page_table=table)
    results = ck.attention_decode(device.put(q), *caches, 100, page_table=table, return_lse=True)
    check(results, q, *quantized(MMA[0], k, v))
