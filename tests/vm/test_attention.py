"""ATTENTION_PARTIAL and ATTENTION_REDUCE against the definition, in float64.

To compile few kernels, bfloat16 meets the tensor cores only with heads of up to 64, and float16 with larger ones.
"""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import programs
from tests.helpers.kv_caches import ramp
from tests.helpers.support import BF16, F16, F32, bits, each, put, same, seeds, share
from tests.ops.attention import oracle
from tests.ops.attention.decode.test_merge import check_merge, parts_of


def inputs(dtype, q_len=3, kv_len=70, heads=4, kv_heads=2, size=64, v_size=None, batch=2, seed=0):
    v_size = size if v_size is None else v_size
    shapes = (q_len, heads, size), (kv_len, kv_heads, size), (kv_len, kv_heads, v_size)
    return oracle.normal(seed, dtype, *((batch, *shape) for shape in shapes))


def unwritten(q, v, dtype=None):
    batch, q_len, heads, _ = q.shape
    out = np.full((batch, q_len, heads, v.shape[3]), np.nan, dtype or q.dtype)
    return out, np.full((batch, heads, q_len), np.nan, F32)


def add(program, place, q, k, v, *, dtype=None, data=None, call="attention", **options):
    """Adds the call, and returns its output and LSE."""
    out, lse, *arrays = (put(place, x, data) for x in (*unwritten(q, v, dtype), q, k, v))
    getattr(program, call)(out, *arrays, lse=lse, **options)
    return out, lse


def attend(place, *arrays, **options):
    results = add(program := ck.vm.Program(), place, *arrays, **options)
    program.run()
    return tuple(map(ck.asnumpy, results))


@pytest.mark.sampled(6)
@each("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "v_size", "on_tensor_cores"),
    [
        *[(BF16, 64, 64, True), (BF16, 8, 40, True), (F16, 80, 80, True), (F16, 128, 128, True)],
        *[(BF16, 256, 256, False), (F16, 33, 131, False), (F32, 64, 64, False), (F32, 1, 1, False)],
    ],
    ids=str,
)
def test_head_sizes(place, dtype, size, v_size, on_tensor_cores, causal):
    arrays = inputs(dtype, q_len=5, heads=4, kv_heads=1, size=size, v_size=v_size, batch=1)
    results = add(program := ck.vm.Program(), place, *arrays, causal=causal, splits=1 + causal)
    assert ("tensor_cores" in programs.listing(program)) == on_tensor_cores
    program.run()
    oracle.check(*results, *arrays, causal=causal)


@share(0.5)
@given(data=st.data())
def test_any_shape_view_and_split(place, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    dtype, size, v_size = pick((BF16, 64, 64), (F16, 128, 72), (F32, 16, 7), (BF16, 24, 8), (F16, 5, 130))
    kv_heads, q_len, kv_len = pick(2, 1), pick(3, 1, 7), pick(50, 1, 2, 16, 17, 150)
    heads, batch = kv_heads * pick(3, 1), pick(1, 2)
    q, k, v = inputs(dtype, q_len, kv_len, heads, kv_heads, size, v_size, batch, data.draw(seeds))
    k = data.draw(ck.testing.arrays(dtype, k.shape))
    options = {"causal": pick(True, False), "scale": pick(None, 0.3, -0.1, 0)}
    results = attend(place, q, k, v, data=data, splits=pick(None, 1, 2, 5), sm=pick(None, None, 1), **options)
    oracle.check(*results, q, k, v, **options)


@each("dtype", [BF16, F32])
def test_long_keys_are_split_to_fill_the_sms(place, dtype):
    arrays = inputs(dtype, q_len=1, kv_len=1100, heads=2, kv_heads=1, size=16, batch=1)
    results = add(program := ck.vm.Program(sms=4), place, *arrays)
    assert all("ATTENTION_PARTIAL" in programs.listing(program, sm=sm) for sm in range(4))
    program.run()
    oracle.check(*results, *arrays)


@each("splits", [1, 3])
def test_mixed_dtypes(place, splits):
    q, k, v = inputs(F32, size=16)
    arrays, program = (q, k.astype(BF16), v.astype(F16)), ck.vm.Program()
    full, *narrow = (add(program, place, *arrays, dtype=dtype, splits=splits) for dtype in (F32, BF16, F16))
    program.run()
    oracle.check(*full, *arrays)
    for out, _ in narrow:
        same(out, ck.asnumpy(full[0]), out.dtype)


def test_several_dtypes_and_head_sizes_in_one_program(place):
    kinds = (F16, 64), (BF16, 64), (F16, 128), (F32, 200), (F16, 16)
    problems, program = [inputs(dtype, kv_len=40, size=size, batch=1) for dtype, size in kinds], ck.vm.Program()
    results = [add(program, place, *arrays, causal=True) for arrays in problems]
    program.run()
    for result, arrays in zip(results, problems, strict=True):
        oracle.check(*result, *arrays, causal=True)


@each("dtype", [BF16, F32])
@each("splits", [1, 8])
def test_more_queries_than_keys(place, dtype, splits):
    q, k = np.zeros((1, 5, 1, 64), dtype), np.zeros((1, 2, 1, 64), dtype)
    out, lse = attend(place, q, k, ramp(dtype, 2)[None], causal=True, splits=splits)
    same(out[0, :, 0].T, [[0, 0, 0, 1, 1.5]] * 64, dtype)
    ck.testing.assert_close(lse.ravel(), np.array([-np.inf, -np.inf, -np.inf, 0, math.log(2)]))


@each("splits", [1, 8])
def test_one_causal_query_sees_all_keys_without_a_batch_axis(place, splits):
    q, out = (place.put(np.zeros((1, 1, 64), BF16)) for _ in range(2))
    v, lse, program = place.put(ramp(BF16, 8)), place.put(np.zeros((1, 1), F32)), ck.vm.Program()
    program.attention(out, q, v, v, causal=True, splits=splits, lse=lse)
    program.run()
    same(out, np.full(out.shape, 4.5), BF16)
    assert lse.item() == pytest.approx(math.log(8))


@each("dtype", [BF16, F32])
@each("empty", ["batch", "q_len", "kv_len", "heads", "size", "v_size"])
def test_empty_axes(place, dtype, empty):
    arrays = inputs(dtype, **{"kv_len": 20, "size": 8, "v_size": 8, empty: 0})
    program = ck.vm.Program()
    results = [add(program, place, *arrays, splits=splits) for splits in (None, 2)]
    program.run()
    for out, lse in results:
        exact, exact_lse = oracle.definition(*arrays, np.float64)
        if exact_lse.size:
            oracle.check(out, lse, *arrays)
        assert out.shape == exact.shape


@each("dtype", [BF16, F32])
@each("keys", [(0, 19), (3, 22), (17, 18), (5, 5), (21, 40)])
def test_nan_outside_the_keys_does_not_leak(place, dtype, keys):
    q, k, v = inputs(dtype, kv_len=40, size=16)
    seen = np.zeros(40, bool)
    seen[slice(*keys)] = True
    spoilt = (np.where(seen[:, None, None], x, dtype.type(np.nan)) for x in (k, v))
    results = attend(place, q, *spoilt, call="attention_partial", keys=keys, causal=True)
    oracle.check(*results, q, k, v, causal=True, mask=seen)


@share(0.1)
@given(cuts=st.lists(st.integers(0, 60), max_size=5), dtype=st.sampled_from([BF16, F32]), causal=st.booleans())
def test_any_split_of_the_keys_reduces_to_the_whole(place, cuts, dtype, causal):
    q, k, v = inputs(dtype, kv_len=60, size=16)
    spans, program = list(itertools.pairwise([0, *sorted(cuts), 60])), ck.vm.Program()
    outs, lses = (place.put(np.array([x] * len(spans))) for x in unwritten(q, v, F32))
    for i, keys in enumerate(spans):
        program.attention_partial(outs[i], *map(place.put, (q, k, v)), lse=lses[i], keys=keys, causal=causal)
    out, lse = map(place.put, unwritten(q, v))
    program.attention_reduce(out, outs, lses, lse=lse)
    program.run()
    oracle.check(out, lse, q, k, v, causal=causal)


def reduced(place, outs, lses, shape, dtype):
    out = place.put(np.full(shape, np.nan, dtype))
    lse, program = place.put(np.full((*shape[:-3], shape[-2], shape[-3]), np.nan, F32)), ck.vm.Program()
    program.attention_reduce(out, outs, lses, lse=lse)
    program.run()
    return out, lse


@share(0.2)
@given(data=st.data())
def test_partials_as_lists_stacks_and_views(place, data):
    dtype, v_size = data.draw(st.sampled_from([F32, BF16, F16])), data.draw(st.sampled_from([8, 3, 70]))
    q, k, v = inputs(np.float64, data.draw(st.integers(1, 9)), 30, 3, 3, 4, v_size, data.draw(st.integers(1, 2)))
    k = data.draw(ck.testing.arrays(np.float64, k.shape))
    outs, lses = parts_of(q, k, v, data.draw(st.lists(st.integers(0, 30), max_size=6)))
    outs, lses = [x.astype(np.float64).astype(dtype) for x in outs], [x.astype(F32) for x in lses]

    def handed_over(parts):
        return put(place, np.array(parts), data) if data.draw(st.booleans()) else [put(place, x, data) for x in parts]

    merged = reduced(place, handed_over(outs), handed_over(lses), outs[0].shape, dtype)
    check_merge(merged, outs, lses, oracle.definition(q, k, v, np.float64))


@each("count", [33, 700])
def test_hundreds_of_partials(place, count):
    q, k, v = inputs(np.float64, 2, count, 2, 2, 8, batch=1)
    outs, lses = (np.array(parts, F32) for parts in parts_of(q, k, v, range(1, count)))
    out, lse = reduced(place, place.put(outs[:, 0]), place.put(lses[:, 0]), outs.shape[2:], F32)
    check_merge((out[None], lse[None]), outs, lses, oracle.definition(q, k, v, np.float64))


def test_hundreds_of_splits(place):
    arrays = inputs(BF16, q_len=1, kv_len=2000, heads=1, kv_heads=1, size=8, batch=1)
    oracle.check(*attend(place, *arrays, splits=200), *arrays)


@each("filler", [0, np.nan])
def test_partials_that_saw_no_key(place, filler):
    def part(out, lse):
        return place.put(np.full((1, 1, 64), out, BF16)), place.put(np.full((1, 1), lse, F32))

    def merge(*parts):
        return reduced(place, *zip(*parts, strict=True), (1, 1, 64), BF16)

    empty = part(filler, -np.inf)
    assert bits(merged := merge(empty, empty)) == bits(part(0, -np.inf))
    assert bits(merge(merged, empty, part(3, 1))) == bits(part(3, 1))


@each("index", range(3))
def test_the_output_may_overlap_an_input(place, index):
    arrays = inputs(BF16, q_len=20, kv_len=20, heads=2, size=16)
    placed, lse = [put(place, x) for x in arrays], place.put(unwritten(*arrays[::2])[1])
    out, program = placed[index][::-1, ::-1], ck.vm.Program()
    program.attention(out, *placed, lse=lse, splits=1)
    program.run()
    oracle.check(out, lse, *arrays)


def test_a_reduction_into_one_of_its_partials(place):
    q, k, v = inputs(np.float64, 40, 30, 2, 2, 16, batch=1)
    outs, lses = (np.array(parts, F32) for parts in parts_of(q, k, v, [10, 20]))
    stacks, program = (put(place, outs), put(place, lses)), ck.vm.Program()
    out, lse = stacks[0][1, :, ::-1], stacks[1][0, :, ::-1]
    program.attention_reduce(out, *stacks, lse=lse)
    program.run()
    check_merge((out, lse), outs, lses, oracle.definition(q, k, v, np.float64))


@pytest.mark.hopper
@pytest.mark.huge
@each("q_dtype", [F16, F32])
def test_keys_past_2_to_the_32_elements(cupy, q_dtype):
    tokens = 2**22 + 16
    cache = cupy.empty((tokens, 8, 128), F16)
    cache[-16:] = cupy.asarray(ramp(F16, 16, 8, 128))
    q, out, program = cupy.zeros((1, 32, 128), q_dtype), cupy.empty((2, 1, 32, 128), F32), ck.vm.Program()
    program.attention_partial(out[0], q, cache, cache, keys=(tokens - 16, tokens))
    program.attention(out[1], q, cache[-16:], cache[-16:])
    program.run()
    assert (out == 8.5).all()


@pytest.mark.hopper
@each("dtype", [BF16, F32])
def test_attention_sees_a_cache_that_the_same_run_writes(cupy, dtype):
    arrays = oracle.normal(0, dtype, (2, 3, 8, 64), *[(2, 3000, 2, 64)] * 2)
    (q, k, v), program = map(cupy.asarray, arrays), ck.vm.Program()
    out, lse, cache = cupy.empty(q.shape, dtype), cupy.empty((2, 8, 3), F32), cupy.empty((2, *k.shape), dtype)
    program.copy(cache[0], k)
    program.copy(cache[1], v)
    program.attention(out, q, cache[0], cache[1], causal=True, lse=lse)
    program.zero(cache)
    program.run()
    oracle.check(out, lse, *arrays, causal=True)
