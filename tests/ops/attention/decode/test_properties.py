"""Decoding against the definition, on drawn shapes, dtypes, lengths, pages, views and options."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import runtime
from cukern._dispatch import plans
from cukern._ops.attention.decode import cuda, schedule
from tests.helpers import kv_caches
from tests.ops.attention import oracle

CAPACITIES = st.integers(0, 40) | st.sampled_from([63, 64, 65, 129, 257, 300, 400])


def is_internal(variant):
    return variant.masked or variant.k_format != "plain" or (variant.element == "float32" and variant.head_size > 0)


def each_variant(is_wanted):
    """Those with masks, and those for float32 on the tensor cores, are tested by way of ck.attention.

    test_quantized.py has those for 8-bit caches.
    """
    variants = [each for each in cuda.PARTIAL.variants if is_wanted(each) and not is_internal(each)]
    return pytest.mark.parametrize("variant", variants, ids=lambda v: f"{v.element}-{v.head_size}-{v.rows}")


@st.composite
def problems(draw):
    """The arrays, the lengths and the options. Half of them suit the tensor cores."""
    if draw(st.booleans()):
        dtype, sizes = draw(st.sampled_from([ck.bfloat16, np.float16])), st.sampled_from([8, 40, 64])
    else:
        dtype, sizes = draw(ck.testing.float_dtypes()), st.integers(0, 20) | st.sampled_from([65, 131])
    batches, kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 4, 7]))
    q_len, capacity, qk_dim = draw(st.sampled_from([1, 1, 2, 3])), draw(CAPACITIES), draw(sizes)
    v_dim = draw(st.just(qk_dim) | sizes)
    q = draw(ck.testing.arrays(dtype, (batches, q_len, kv_heads * group, qk_dim), values="normal"))
    k = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, qk_dim), values=["normal", "normal", "shifted"]))
    v = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, v_dim), values=["normal", "very_negative"]))
    lengths = draw(st.lists(st.just(capacity) | st.integers(0, capacity), min_size=batches, max_size=batches))
    options = {
        "splits": draw(st.sampled_from([None, None, 1, 2, 5, 1000])),
        "window": draw(st.none() | st.tuples(st.integers(0, 300), st.sampled_from([None, 0, 9]))),
        "scale": draw(st.none() | st.sampled_from([0.5, 0.0, -0.3])),
        "softcap": draw(st.sampled_from([None, None, None, 2.0, 30.0])),
    }
    return q, k, v, np.array(lengths, draw(st.sampled_from([np.int32, np.int64, np.uint16]))), options


@given(problems(), st.sampled_from([1, 3, 16, 100]), st.sampled_from([np.int32, np.int64, np.uint32, np.int16]))
def test_any_split_matches_the_definition_and_paged_equals_contiguous(place, problem, page_size, table_dtype):
    q, k, v, lengths, options = problem
    firsts = kv_caches.hide_unseen(k, v, q.shape[1], lengths, options["window"])
    contiguous = kv_caches.decode(place, q, k, v, lengths, **options)
    kv_caches.check(contiguous, q, k, v, lengths, **options)

    *pools, table = kv_caches.paged(k, v, page_size, lengths, firsts, table_dtype)
    paged = kv_caches.decode(place, q, *pools, lengths, page_table=table, **options)
    if options["splits"] or k.shape[1] % page_size == 0:
        assert kv_caches.same_bits(paged, contiguous)
    else:  # the capacity has a say in the automatic split
        kv_caches.check(paged, q, k, v, lengths, **options)


@given(data=st.data())
def test_views_are_read_where_they_lie_and_stay_unchanged(place, data):
    q, k, v, lengths, options = data.draw(problems().filter(lambda problem: problem[1].shape[1] < 130))
    *pools, table = kv_caches.paged(k, v, 5, lengths)
    arrays = [q, *pools, lengths, table] if data.draw(st.booleans()) else [q, k, v, lengths]
    views = [data.draw(ck.testing.views(place.put(x))) for x in arrays]
    results = ck.attention_decode(*views[:4], page_table=[*views, None][4], **options, return_lse=True)
    kv_caches.check(results, q, k, v, lengths, **options)
    assert kv_caches.same_bits(views, arrays)


@pytest.mark.sampled(4)
@each_variant(lambda variant: True)
def test_every_variant_with_scores_that_keep_rising_or_falling(device, variant):
    """Enough keys for the stages to be reused."""
    dtype, size = np.dtype(variant.element), variant.head_size or 20
    q, k, v = oracle.normal(0, dtype, (2, 7 if variant.rows == 32 else 2, 6, size), *[(2, 330, 1, size)] * 2)
    q[..., 0] = np.linspace(-1, 1, 6) * size**0.5
    k[..., 0] = 0.05 * np.arange(330)[:, None]
    lengths = np.array([330, 70])
    for splits in 1, 3:
        report = ck.explain(ck.attention_decode, *map(device.put, (q, k, v, lengths)), splits=splits, return_lse=True)
        assert cuda.Variant(**report.calls[0].launches[0].variant) == variant
        assert report.kernels == ["decode_partial", "decode_reduce"][:splits]
        kv_caches.check(report.result, q, k, v, lengths)


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
@pytest.mark.parametrize(
    "lengths", [[1500, 3], [0, 0, 900, 0], [*range(0, 70), 1200, 1, 700], [400] * 9, [0] * 40], ids=len
)
def test_a_ragged_batch_is_balanced(device, dtype, lengths):
    """Partitions hold many sequences and sequences cross many partitions, with either being the more numerous."""
    q, k, v = oracle.normal(1, dtype, (len(lengths), 1, 2, 8), *[(len(lengths), 1500, 1, 8)] * 2)
    lengths = np.array(lengths)
    report = ck.explain(ck.attention_decode, *map(device.put, (q, k, v, lengths)), return_lse=True)
    assert "balanced" in str(report)
    kv_caches.check(report.result, q, k, v, lengths)


@each_variant(lambda variant: variant.element != "bfloat16")
@pytest.mark.parametrize(("cluster", "length"), [(2, 300), (3, 700), (8, 70), (8, 1100), (4, 0)])
def test_a_cluster_shares_a_sequence_and_merges_it(device, monkeypatch, variant, cluster, length):
    if not runtime.current_gpu().has_clusters:
        pytest.skip("needs clusters")
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    monkeypatch.setattr(schedule, "choose", lambda room, sequences, *_: schedule.Schedule(1, sequences, 1, 1, cluster))
    dtype, size = np.dtype(variant.element), variant.head_size or 20
    q, k, v = oracle.normal(0, dtype, (2, 7 if variant.rows == 32 else 1, 3, size), *[(2, 1100, 1, size)] * 2)
    lengths = np.array([length, 5])
    *pools, table = kv_caches.paged(k, v, 16, lengths)
    table[1, 0] = -1
    with ck.checks(False):
        out, lse = kv_caches.decode(device, q, *pools, lengths, page_table=table)
    kv_caches.check((out[:1], lse[:1]), q[:1], k[:1], v[:1], lengths[:1])
    assert np.isnan(out[1, -1]).all()


@pytest.mark.parametrize(
    ("sequences", "keys", "is_ragged", "splits", "cluster"),
    [
        *((1, 200, False, 1, 1), (1, 1000, False, 1, 8), (1, 30000, False, 16, 1), (4, 1000, False, 1, 4)),
        *((4, 30000, False, 4, 1), (8, 30000, False, 1, 2), (8, 30000, True, 0, 1), (130, 999, False, 1, 1)),
        (135, 999, False, 0, 1),
    ],
)
def test_the_choice_of_split(sequences, keys, is_ragged, splits, cluster):
    chosen = schedule.choose(schedule.Occupancy(33, 16, largest_cluster=8), sequences, keys, is_ragged, None)
    assert (chosen.splits, chosen.cluster) == (splits, cluster)
    assert schedule.choose(schedule.Occupancy(33, 16, largest_cluster=1), sequences, keys, is_ragged, None).cluster == 1


def test_with_splits_a_sequence_has_the_same_bits_in_any_batch(device):
    q, k, v = oracle.normal(2, ck.bfloat16, (3, 2, 4, 16), *[(3, 700, 2, 16)] * 2)
    together = kv_caches.decode(device, q, k, v, np.array([700, 333, 5]), splits=9)
    alone = kv_caches.decode(device, q[1], k[1, :333], v[1, :333], splits=9)
    assert kv_caches.same_bits([x[1] for x in together], alone)


def test_hundreds_of_splits(device):
    q, k, v = oracle.normal(3, np.float16, (1, 1, 2, 8), *[(1, 300 * 64, 1, 8)] * 2)
    kv_caches.check(kv_caches.decode(device, q, k, v, splits=300), q, k, v)


def test_many_queries(place):
    q, k, v = oracle.normal(4, ck.bfloat16, (1, 100, 3, 8), *[(1, 90, 1, 8)] * 2)
    kv_caches.check(kv_caches.decode(place, q, k, v, splits=2), q, k, v)


@pytest.mark.parametrize(
    "dtypes", [(np.float32, ck.bfloat16, np.float16), (np.float16, np.float64, np.float32)], ids=["float32", "float64"]
)
def test_caches_of_other_dtypes_are_not_copied(place, dtypes):
    arrays = oracle.normal(5, np.float32, (2, 1, 2, 8), *[(2, 20, 1, 8)] * 2)
    arrays = [x.astype(dtype) for x, dtype in zip(arrays, dtypes, strict=True)]
    common = np.float64 if np.float64 in dtypes else np.float32
    report = ck.explain(ck.attention_decode, *map(place.put, arrays), return_lse=True)
    assert len(report.calls) == 1 + (dtypes[0] != common)
    kv_caches.check(report.result, *(x.astype(common) for x in arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("batches", [1, 5, 300])
def test_a_full_gpu_gives_the_same_right_bits_every_time(device, size, batches):
    capacity = 20_000 // batches + 300
    q, k, v = oracle.normal(0, ck.bfloat16, (batches, 1, 2, size), *[(batches, capacity, 1, size)] * 2)
    lengths = np.random.default_rng(0).integers(capacity // 8, capacity, batches)
    *arrays, table = map(device.put, (q, *kv_caches.paged(k, v, 16, lengths)))
    on_device = device.put(lengths)
    with ck.checks(False):  # so that the calls follow each other closely, and reuse the scratch
        results = [ck.attention_decode(*arrays, on_device, page_table=table, return_lse=True) for _ in range(20)]
    assert all(kv_caches.same_bits(each, results[0]) for each in results)
    wide = np.float32(q), np.float32(k), np.float32(v)
    exact = oracle.definition(*wide, np.float64, causal=True, kv_lengths=lengths)
    ck.testing.assert_close(results[0][0], exact[0])
    ck.testing.assert_close(results[0][1], exact[1])
    kv_caches.check(results[0], q, k, v, lengths)
