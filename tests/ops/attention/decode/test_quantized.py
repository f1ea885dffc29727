"""Decoding from 8-bit caches, against the definition in float64 on the dequantised values."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._base import performance
from cukern._cuda import runtime
from cukern._dispatch import plans
from cukern._ops.attention.decode import cuda, schedule
from tests.helpers import kv_caches
from tests.helpers.support import bits, each, skip_outside_sample
from tests.ops.attention import formulas, oracle
from tests.ops.attention.decode import test_terms
from tests.ops.attention.rounding import Rounding
from tests.ops.attention.strategies import make_bias, make_mask

# Formats and head sizes that reach the tensor cores, and the general warp. Each compiles a kernel of its own.
MMA, MMA_FLOAT8, GENERAL = (("int8", "int8"), 64), (("e4m3", "e4m3"), 128), (("e4m3", "int8"), 20)
EACH_KERNEL = pytest.mark.parametrize(("formats", "size"), [MMA, MMA_FLOAT8, GENERAL], ids=["int8", "e4m3", "general"])


def floats(q_shape, capacity, kv_heads=1, dtype=ck.bfloat16, v_size=None):
    """q, and float32 keys and values whose tokens differ in size, so that a wrong scale shows."""
    random, (batches, _, _, size) = np.random.default_rng(0), q_shape
    shapes = [(batches, capacity, kv_heads, columns) for columns in (size, v_size or size)]
    k, v = (np.float32(random.normal(size=shape) * random.uniform(0.3, 2, (*shape[:3], 1))) for shape in shapes)
    return random.normal(size=q_shape).astype(dtype), k, v


def quantized(formats, *caches):
    return [x if format is None else ck.quantize(x, format) for x, format in zip(caches, formats, strict=True)]


def stale(cache):
    """With NaN for the codes too, wherever the scale is."""
    if isinstance(cache, ck.Quantized):
        cache.values[np.isnan(cache.scales[..., 0])] = 127
    return cache


def put(place, x):
    return ck.tree.map(place.put, x)


def decode(place, *arrays, **options):
    options = test_terms.placed(place, options)
    return tuple(map(ck.asnumpy, ck.attention_decode(*put(place, arrays), **options, return_lse=True)))


def exact(cache):
    return ck.dequantize(cache, np.float64) if isinstance(cache, ck.Quantized) else np.float64(cache)


def check(results, q, k, v, lengths=None, *, splits=None, **options):
    """Holds each element to what rounding can do to its own terms. NaN must stand exactly where the truth has it."""
    truth = oracle.Definition(q, exact(k), exact(v), np.float64, causal=True, kv_lengths=lengths, **options)
    assert results[0].dtype == q.dtype
    with np.errstate(all="ignore"):
        rounding = Rounding(truth, q.dtype)
        bounds = rounding.of_output(), rounding.of_lse()
    for name, got, expected, bound in zip(("out", "lse"), results, truth.results(), bounds, strict=True):
        got = np.float64(ck.asnumpy(got))
        np.testing.assert_array_equal(np.isnan(got), np.isnan(expected), name)
        np.testing.assert_array_equal(np.isinf(got), np.isinf(expected), name)
        oracle.assert_within(name, got, expected, bound)


@each("fault", ["key scale", "value scale", "columns", "last key", "nan"])
def test_the_oracle_fails_a_spoilt_result(fault):
    q, k, v = floats((1, 1, 4, 64), 100)
    k, v = quantized(("int8", "int8"), k, v)
    check(ck.attention_decode(q, k, v, return_lse=True), q, k, v)
    spoilt_k, spoilt_v = ck.tree.map(np.copy, (k, v))
    if fault == "columns":
        spoilt_v.values[..., [1, 2]] = v.values[..., [2, 1]]
    elif fault != "last key":
        (spoilt_k if fault == "key scale" else spoilt_v).scales[:, 16:32] *= np.nan if fault == "nan" else 1.1
    with pytest.raises(AssertionError):
        check(ck.attention_decode(q, spoilt_k, spoilt_v, 100 - (fault == "last key"), return_lse=True), q, k, v)


@given(data=st.data())
def test_any_call_matches_the_definition_and_paged_equals_contiguous(place, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    formats, sizes = one_of((MMA[0], (16, 48, 64)), (MMA_FLOAT8[0], (80, 128)), (GENERAL[0], (1, 7, 40, 131)))
    dtype = one_of(ck.bfloat16, np.float16, *[np.float32] * (formats == GENERAL[0]))
    batches, kv_heads, q_len, capacity = one_of(1, 2, 3), one_of(1, 2), one_of(1, 1, 2), one_of(0, 1, 17, 64, 129, 400)
    q_shape = batches, q_len, kv_heads * one_of(1, 3, 7), one_of(*sizes)
    q, k, v = floats(q_shape, capacity, kv_heads, dtype, one_of(*sizes))
    lengths = np.array([data.draw(st.just(capacity) | st.integers(0, capacity)) for _ in q])
    options = {
        "splits": one_of(None, 1, 2, 1000),
        "window": one_of(None, None, (0, 0), (70, 0)),
        "scale": one_of(None, 0.0, -0.3),
        "softcap": one_of(None, None, 2.0),
    }
    firsts = kv_caches.hide_unseen(k, v, q_len, lengths, options["window"])
    caches = [stale(x) for x in quantized(formats, k, v)]
    contiguous = decode(place, q, *caches, lengths, **options)
    check(contiguous, q, *caches, lengths, **options)

    *pools, table = kv_caches.paged(k, v, one_of(1, 3, 16, 100), lengths, firsts)
    paged = decode(place, q, *map(stale, quantized(formats, *pools)), lengths, page_table=table, **options)
    check(paged, q, *caches, lengths, **options)
    assert not options["splits"] or bits(paged) == bits(contiguous)


@pytest.mark.parametrize(
    "variant",
    [each for each in cuda.PARTIAL.variants if each.k_format != "plain"],
    ids=lambda v: f"{v.k_format}-{v.head_size}-{v.rows}" + "-masked" * v.masked,
)
def test_every_variant_with_scores_that_keep_rising_or_falling(request, device, variant):
    """Enough keys for the stages to be reused."""
    skip_outside_sample(request, not device.is_emulated or variant[1:3] == (128, 32))
    size = variant.head_size or 20
    q, k, v = floats((2, {32: 7, 16: 2}.get(variant.rows, 1), 6, size), 460)
    q[..., 0] = np.linspace(-1, 1, 6) * size**0.5
    k[..., 0] = 0.05 * np.arange(460)[:, None]
    arrays = q, *quantized((variant.k_format, variant.v_format), k, v), np.array([460, 70])
    terms = {"bias": make_bias(0, (460,), np.float32, "random")} if variant.masked else {}
    for splits in 1, 3:
        options = put(device, terms) | {"splits": splits, "return_lse": True}
        report = ck.explain(ck.attention_decode, *put(device, arrays), **options)
        assert cuda.Variant(**report.calls[0].launches[0].variant) == variant
        check(report.result, *arrays, **terms)


@pytest.mark.parametrize(
    ("formats", "dtype", "size"),
    [(("e5m2", "e4m3"), np.float16, 64), (("e5m2", None), np.float64, 9), (("int8", "int8"), ck.bfloat16, 576)],
    ids=["e5m2", "half plain", "latent"],
)
def test_other_formats_and_sizes(request, place, formats, dtype, size):
    skip_outside_sample(request, not place.is_emulated)
    q, k, v = floats((1, 2, 3, size), 70, dtype=dtype)
    caches = quantized(formats, k, v)
    check(decode(place, q, *caches), q, *caches)


@each("format", ["int8", "e4m3"])
def test_every_code_is_read_exactly(place, format):
    """With one key, the output is its value, and the LSE its score."""
    size = 64 if format == "int8" else 128
    codes = np.repeat(np.arange(256, dtype=np.uint8), size).reshape(256, 1, 1, size)
    expected = np.float32(codes.view(np.int8 if format == "int8" else ml_dtypes.float8_e4m3fn))
    cache = ck.Quantized.from_parts(
        codes.view(np.int8 if format == "int8" else np.uint8), np.ones((256, 1, 1, 1)), format, block=(1, size)
    )
    zeros, q = ck.quantize(np.zeros(codes.shape), format), np.ones(codes.shape, np.float16)
    np.testing.assert_array_equal(np.float32(decode(place, q, zeros, cache)[0]), expected)
    np.testing.assert_array_equal(decode(place, q, cache, zeros, scale=1 / size)[1], expected[..., 0])


@EACH_KERNEL
@each("case", ["zeros", "outliers", "hidden outlier", "tiny values", "huge values", "tiny q", "huge q", "negative"])
def test_extreme_sizes(place, formats, size, case):
    q, k, v = floats((2, 2, 3, size), 200)
    if case == "zeros":
        k[:, 10:90] = v[0, :130] = v[1] = q[0, 0] = 0
    elif case == "outliers":
        k[..., 3] *= 40
        v[:, ::37] *= 1e4
    elif case == "hidden outlier":  # Its weight is 0 in the first head, whose other values must keep their precision.
        q[..., 0], q[:, :, 0, 0], k[:, 21, :, 0] = 0, 10, -300
        v[:, 21] = 1e20
    elif case.endswith("values"):
        v *= 1e-30 if case == "tiny values" else 1e30
    elif case.endswith("q"):
        factor = 2.0**-80 if case == "tiny q" else 2.0**80
        q, k = (np.float32(q) * factor).astype(q.dtype), k / factor
    caches = quantized(formats, k, v)
    if case == "negative":
        for cache in caches:
            cache.scales[:, ::3] *= -1
    for splits in 1, 2:
        check(decode(place, q, *caches, splits=splits), q, *caches)


@EACH_KERNEL
@each("bad", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_only_the_rows_that_see_it(place, formats, size, bad):
    q, k, v = floats((3, 1, 4, size), 100, kv_heads=2)
    k[0, 40, 0, 5] = v[1, 99, 1, 0] = bad
    q[2, 0, 1, 3] = np.nan
    caches = quantized(formats, k, v)
    results = decode(place, q, *caches)
    assert np.isnan(np.float32(results[0])).all(3).ravel().nonzero()[0].tolist() == [0, 1, 6, 7, 9]
    check(results, q, *caches)


@pytest.mark.parametrize(("formats", "size"), [MMA, GENERAL], ids=["mma", "general"])
def test_masks_biases_functions_and_sinks(request, place, formats, size):
    skip_outside_sample(request, not place.is_emulated or size == 64)
    (batches, heads, q_len, capacity), lengths = (scores := test_terms.SCORES), test_terms.LENGTHS
    q, k, v = floats((batches, q_len, heads, size), capacity, kv_heads=2)
    kv_caches.hide_unseen(k, v, q_len, lengths)
    caches = [stale(x) for x in quantized(formats, k, v)]
    terms = {"mask": test_terms.chosen_pages(1), "score_mod": formulas.relative(2, scores, q.dtype), "softcap": 4.0}
    terms |= {"bias": make_bias(2, scores[1:], np.float32, "random"), "sinks": np.float32([0.5, -1, 3, 2])}
    for options in terms | {"splits": 1}, {"mask": make_mask(1, scores, "random")}:
        check(decode(place, q, *caches, lengths, **options), q, *caches, lengths, **test_terms.dense(options))


@given(data=st.data())
def test_views_are_read_where_they_lie_and_stay_unchanged(place, data):
    q, k, v = floats((2, 1, 2, 16), 40, kv_heads=2)
    caches = quantized(MMA[0], k, v)
    views = ck.tree.map(lambda x: data.draw(ck.testing.views(place.put(x))), caches)
    report = ck.explain(ck.attention_decode, place.put(q), *views, return_lse=True)
    assert len(report.calls) == 1
    check(report.result, q, *caches)
    assert bits(ck.tree.leaves(views)) == bits(ck.tree.leaves(caches))


def test_without_a_batch_axis(place):
    q, k, v = floats((1, 2, 2, 64), 30)
    alone = decode(place, q[0], *quantized(MMA[0], k[0], v[0]))
    check([x[None] for x in alone], q, *quantized(MMA[0], k, v))


@EACH_KERNEL
def test_a_bad_page_raises_or_spoils_only_its_sequence(place, formats, size):
    q, k, v = floats((2, 1, 2, size), 64)
    *pools, table = kv_caches.paged(k, v, 16, [64, 64])
    table[1, 2] = 10**6
    with pytest.raises(IndexError, match=r"page_table\[1, 2\] is 1000000"):
        decode(place, q, *quantized(formats, *pools), page_table=table)
    with ck.checks(False):
        out, lse = decode(place, q, *quantized(formats, *pools), page_table=table)
    check((out[:1], lse[:1]), q[:1], *quantized(formats, k[:1], v[:1]))
    assert np.isnan(out[1]).all()


def test_a_cluster_shares_a_sequence(device, monkeypatch):
    if not runtime.current_gpu().has_clusters:
        pytest.skip("needs clusters")
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    monkeypatch.setattr(schedule, "choose", lambda room, sequences, *_: schedule.Schedule(1, sequences, 1, 1, 3))
    q, k, v = floats((2, 1, 3, 128), 1100)
    arrays = q, *quantized(MMA_FLOAT8[0], k, v), np.array([1100, 5])
    check(decode(device, *arrays), *arrays)


@pytest.mark.gpu
@each("format", ["int8", "e4m3"])
@each("dtype", [ck.bfloat16, np.float16])
def test_128k_keys_with_values_that_have_a_mean(device, format, dtype):
    q, k, v = floats((1, 1, 4, 128), 2**17, dtype=dtype)
    q[:, :, 0] = 0  # all keys weigh the same
    caches = quantized((format, format), k, v + 3)
    scores = np.float64(q[0, 0]) @ exact(caches[0])[0, :, 0].T * 128**-0.5
    expected = np.exp(scores) / np.exp(scores).sum(1, keepdims=True) @ exact(caches[1])[0, :, 0]
    for splits in None, 1:
        out, _ = decode(device, q, *caches, splits=splits)
        np.testing.assert_allclose(np.float64(out[0, 0]), expected, rtol=float(ml_dtypes.finfo(dtype).eps))


@each("is_paged", [False, True])
def test_q_has_the_gradient_of_the_dequantised_call(place, is_paged):
    (q, k, v), lengths = floats((2, 1, 2, 8), 20, dtype=np.float32), np.array([20, 7])
    kv_caches.hide_unseen(k, v, 1, lengths)
    *pools, table = kv_caches.paged(k, v, 4, lengths)
    caches = put(place, quantized(GENERAL[0], *(pools if is_paged else (k, v))))
    options = {"kv_lengths": place.put(lengths), "page_table": place.put(table) if is_paged else None}
    dq = ck.grad(lambda q: ck.sum(ck.attention_decode(q, *caches, **options)))(place.put(q))
    truth = oracle.Definition(q, *map(exact, quantized(GENERAL[0], k, v)), np.float64, causal=True, kv_lengths=lengths)
    ck.testing.assert_close(dq, truth.gradients(np.ones(q.shape), None)[0], axis=-1)


@pytest.mark.parametrize(
    ("formats", "dtype", "size", "cause"),
    [
        (("int8", None), ck.bfloat16, 64, "only one cache is quantised"),
        (GENERAL[0], np.float32, 64, "q is float32"),
        (GENERAL[0], ck.bfloat16, 40, "not multiples of 16"),
        (GENERAL[0], None, 64, "widens a copy"),
    ],
)
@pytest.mark.filterwarnings("error::cukern.PerformanceWarning")
def test_a_large_call_off_the_fast_path_warns(device, monkeypatch, formats, dtype, size, cause):
    monkeypatch.setattr(performance, "LARGE_ELEMENTS", 100)
    monkeypatch.setattr(performance, "_reported", set())
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    q, k, v = floats((1, 1, 1, size), 10, dtype=dtype or ck.bfloat16)
    q, k, v = put(device, (q, *quantized(formats, k, v.astype(q.dtype))))
    function = ck.attention_decode if dtype else ck.grad(lambda q, *caches: ck.sum(ck.attention_decode(q, *caches)))
    with pytest.raises(ck.PerformanceWarning, match=cause):
        function(q, k, v)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ck.quantize(x, "int4"), "v_cache has the format 'int4'"),
        (lambda x: ck.quantize(x, "int8", block=(1, 8)), r"v_cache has the block \(1, 8\)"),
        (lambda x: ck.quantize(x, "e4m3", block=(2, 16)), r"v_cache has the block \(2, 16\)"),
        (lambda x: dataclasses.replace(q := ck.quantize(x, "int8"), zeros=q.scales), "v_cache has zeros"),
        (
            lambda x: dataclasses.replace(q := ck.quantize(x, "int8"), scales=q.scales[:, 1:]),
            "v_cache.scales has shape",
        ),
        (lambda x: ck.quantize(x[:, 1:], "int8"), "v_cache has shape"),
        (lambda x: ck.quantize(x[..., :0], "int8"), "a head size of at least 1"),
    ],
)
def test_other_caches_are_refused_by_name(place, make, message):
    q, k, v = floats((1, 1, 2, 16), 4, kv_heads=2)
    with pytest.raises(ValueError, match=message):
        decode(place, q, ck.quantize(k, "int8"), make(v))
