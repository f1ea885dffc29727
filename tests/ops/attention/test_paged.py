"""Keys and values in pages give what they give side by side."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import kv_caches
from tests.helpers.support import BF16, F16, F32, F64, INTEGERS, each, share
from tests.ops.attention import variants
from tests.ops.attention.gpu import on_hopper
from tests.ops.attention.variants import EVERYTHING, EVERYWHERE, SMALL, Layout, Variant

PLAIN = Variant(BF16, 64, **EVERYWHERE)
PAGE_SIZES = [1, 3, 8, 16, 48, 128, 256]
PAIRS = [(140, 400), (0, 30), (1, 257), (200, 200), (9, 0), (70, 40)]


def lengths_of(arrays, options):
    if "kv_offsets" in options:
        return np.diff(options["kv_offsets"])
    return options.get("kv_lengths", np.full(len(arrays[1]), arrays[1].shape[1]))


def paged(arrays, options, page_size, dtype=np.int32):
    """The problem with shuffled pages. Spare pages and slots hold NaN, and spare entries of the table garbage."""
    (q, k, v, *cotangents), lengths = arrays, lengths_of(arrays, options)
    if "kv_offsets" in options:
        padded = [np.full((len(lengths), max(*lengths, 1), *x.shape[1:]), np.nan, x.dtype) for x in (k, v)]
        for rows, x in zip(padded, (k, v), strict=True):
            for row, (start, end) in zip(rows, pairwise(options["kv_offsets"]), strict=True):
                row[: end - start] = x[start:end]
        k, v = padded
    else:
        options = options | {"kv_lengths": lengths}
    k, v, table = kv_caches.paged(k, v, page_size, lengths, dtype=np.int64)
    table = np.pad(table, [(0, 0), (0, 1)], constant_values=-1)
    garbage = np.random.default_rng(0).choice([-1, 0, len(k), 2**31 - 1, -(2**31)], table.shape)
    return [q, k, v, *cotangents], options | {"page_table": np.where(table < 0, garbage, table).astype(dtype)}


def unpaged(gradient, like, table, lengths):
    """A pool's gradient, laid out as `like`. The slots that no sequence uses must have none."""
    result, is_used, start = np.zeros_like(like), np.zeros(gradient.shape[:2], bool), 0
    for sequence, length in enumerate(lengths):
        entry, slot = np.divmod(np.arange(length), gradient.shape[1])
        where = table[sequence, entry], slot
        (result[start:] if like.ndim == 3 else result[sequence])[:length] = gradient[where]
        is_used[where], start = True, start + length
    assert not gradient[~is_used].any()
    return result


def paged_forward(path, arrays, options, page_size):
    return variants.on_own_kernels(path, variants.forward, *paged(arrays, options, page_size))


def check_forward(path, arrays, options, page_size):
    results = paged_forward(path, arrays, options, page_size)
    variants.check(path, results, arrays, options)


@variants.each_variant(
    PLAIN,
    EVERYTHING._replace(on_gpu="hopper mma", emulated=""),
    Variant(BF16, 128, on_gpu="hopper mma"),
    Variant(F16, 256),
    Variant(F32, 64, on_gpu="mma"),
    Variant(F64, 32, on_gpu=""),
)
@share(0.15)
@example(layout=Layout(), page_size=16)
@example(layout=Layout(causal=True, is_ragged=True, kv_heads=1), page_size=128)
@given(layout=variants.layouts, page_size=st.sampled_from(PAGE_SIZES) | st.integers(1, 300))
def test_it_matches_the_definition(request, path, variant, layout, page_size):
    variants.skip_unless_sampled(request, path, variant)
    check_forward(path, *variants.problem(path, variant, layout), page_size)


@each("page_size", PAGE_SIZES)
def test_every_page_size(path, page_size):
    arrays, options = variants.problem(path, PLAIN, Layout(batches=3, group=1, q_len=140, kv_len=600))
    options["kv_lengths"] = np.array([arrays[1].shape[1] - 1, 0, 128])
    kv_caches.hide_unseen(*arrays[1:3], 0, options["kv_lengths"])
    check_forward(path, arrays, options, page_size)


@each("page_size", PAGE_SIZES)
def test_packed_queries(path, page_size):
    layout = Layout(kv_heads=1, causal=page_size != 16, window=(100, None) if page_size == 48 else None)
    check_forward(path, *variants.packed_problem(path, PLAIN, layout, PAIRS), page_size)


@on_hopper
@each("page_size", PAGE_SIZES)
def test_many_work_tiles_for_each_cta(path, page_size):
    arrays, options = variants.problem(path, Variant(BF16, 128), variants.MANY_WORK_TILES._replace(causal=True))
    results = paged_forward(path, arrays, options, page_size)
    variants.check_against_mma(path, results, variants.forward, arrays, options)


@each("page_size", [3, 64])
@each("is_packed", [False, True])
@variants.each_variant(PLAIN, EVERYTHING)
def test_gradients_reach_the_pools(path, variant, is_packed, page_size):
    layout = SMALL._replace(causal=True, is_ragged=True)
    arrays, options = (
        variants.packed_problem(path, variant, layout, PAIRS) if is_packed else variants.problem(path, variant, layout)
    )
    pools, with_table = paged(arrays, options, page_size)
    results = variants.both_passes(path, pools, with_table)
    for n in 1, 2:
        results[2 + n] = unpaged(results[2 + n], arrays[n], with_table["page_table"], lengths_of(arrays, options))
    variants.check(path, results, arrays, options)


def test_a_shared_page_gets_the_sum_of_its_gradients(path):
    (q, k, v, dout, dlse), options = variants.problem(path, PLAIN)
    k[1], v[1] = k[0], v[0]
    expected = variants.run_and_check(path, [q, k, v, dout, dlse], options)
    pools = [x[0].reshape(5, -1, *x.shape[2:]) for x in (k, v)]
    table = np.tile(np.arange(5), (2, 1))
    results = variants.both_passes(path, [q, *pools, dout, dlse], options | {"page_table": table})
    for got, parts in zip(results[3:], expected[3:], strict=True):
        ck.testing.assert_close(got.reshape(k.shape[1:]), parts.astype(F64).sum(0), axis=-1)


def test_without_lengths_every_entry_is_used(path):
    arrays, options = variants.problem(path, PLAIN)
    k, v, table = kv_caches.paged(*arrays[1:3], 10, lengths_of(arrays, options))
    variants.check(path, variants.forward(path, [arrays[0], k, v], {"page_table": table}), arrays, {})
    alone = variants.forward(path, [arrays[0][1], k, v], {"page_table": table[1]})
    variants.check(path, [x[None] for x in alone], [x[1:] for x in arrays], {})


def test_any_form_of_table_and_of_pool_gives_the_same_bits(path):
    (q, k, v, *_), options = paged(*variants.problem(path, PLAIN, SMALL._replace(is_ragged=True)), 16)
    expected, table = variants.forward(path, [q, k, v], options), options["page_table"]
    tables = [*(path.put(table.astype(dtype)) for dtype in INTEGERS), table, table.tolist()]
    tables += [path.put(table.T.copy()).T, path.put(table[:, ::-1].repeat(2, 1))[:, ::-2]]
    others = variants.public(path, options) | {"return_lse": True}
    for each_table in tables:
        results = ck.attention(*map(path.put, (q, k, v)), **others | {"page_table": each_table})
        variants.assert_same_bits(results, expected)
    both, by_heads = path.put(np.stack([k, v], 1)), [path.put(x.swapaxes(1, 2).copy()).swapaxes(1, 2) for x in (k, v)]
    for pools in (both[:, 0], both[:, 1]), by_heads, [path.put(x[::-1].copy())[::-1] for x in (k, v)]:
        variants.assert_same_bits(ck.attention(path.put(q), *pools, **others), expected)


@each("page_size", [3, 16])
def test_pages_before_the_window_may_be_gone(path, page_size):
    arrays, options = variants.problem(path, PLAIN, SMALL._replace(kv_len=600, causal=True, window=(60, 0)))
    (q, k, v, *_), lengths = arrays, arrays[1].shape[1] - np.array([0, 37])
    options["kv_lengths"] = lengths
    k, v = k.copy(), v.copy()
    firsts = [(length - q.shape[1] - options["window"][0]) // page_size * page_size for length in lengths]
    k, v, table = kv_caches.paged(k, v, page_size, lengths, firsts)
    assert (table[:, 0] == -1).all()
    variants.check(path, variants.forward(path, [q, k, v], options | {"page_table": table}), arrays, options)


@pytest.mark.parametrize("options", [{}, {"window": (3, 0)}, {"mask": lambda b, h, i, j: j <= i}])
def test_packed_queries_of_no_sequence(path, options):
    q, pool, table = (
        path.put(x) for x in (np.ones((5, 2, 64), BF16), np.ones((3, 16, 1, 64), BF16), np.zeros((0, 2), int))
    )
    out, lse = map(
        ck.asnumpy, ck.attention_varlen(q, pool, pool, [0], [0], page_table=table, **options, return_lse=True)
    )
    assert not out.any()
    assert lse.tolist() == [[-np.inf] * 5] * 2


def two_sequences(path, is_packed):
    pairs = [(40, 150), (75, 150)]
    arrays, options = variants.packed_problem(path, PLAIN, SMALL, pairs) if is_packed else variants.problem(path, PLAIN)
    return paged(arrays, options, 16, np.int64)


@each("bad", [-1, "count", 2**32 + 2])
@each("is_packed", [False, True])
def test_a_bad_page_raises_or_without_checks_makes_its_sequence_nan(path, is_packed, bad):
    arrays, options = two_sequences(path, is_packed)
    expected, table = variants.forward(path, arrays, options), options["page_table"].copy()
    table[1, 3] = len(arrays[1]) if bad == "count" else bad
    with pytest.raises(IndexError, match=re.escape(f"page_table[1, 3] is {table[1, 3]}")):
        variants.forward(path, arrays, options | {"page_table": table})
    with ck.checks(False):
        out, lse = variants.forward(path, arrays, options | {"page_table": table})
    rows = slice(*options["q_offsets"][1:]) if is_packed else 1
    expected[0][rows] = expected[1][(..., rows) if is_packed else rows] = np.nan
    np.testing.assert_array_equal(out.astype(F32), expected[0].astype(F32))
    np.testing.assert_array_equal(lse, expected[1])


@each("is_packed", [False, True])
def test_a_length_beyond_the_table_raises(path, is_packed):
    arrays, options = two_sequences(path, is_packed)
    with pytest.raises(ValueError, match="kv_offsets" if is_packed else "kv_lengths"):
        variants.forward(path, arrays, options | {"page_table": options["page_table"][:, :2]})
