"""Masks, biases, score functions and sinks in decoding, on each kind of warp."""

import re

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from tests.helpers import kv_caches
from tests.ops.attention import formulas, oracle
from tests.ops.attention.strategies import make_bias, make_mask

# The dtype and the head sizes that reach the tensor-core warp, the general one, and the kernels for latent attention.
EACH_KERNEL = pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(ck.bfloat16, (64, 64)), (np.float32, (20, 12)), (ck.bfloat16, (576, 512))],
    ids=["mma", "general", "latent"],
)
SCORES = 2, 4, 3, 320
LENGTHS = np.array([320, 131])


def inputs(dtype, sizes, seed=0):
    batches, heads, q_len, capacity = SCORES
    caches = [(batches, capacity, 2, size) for size in sizes]
    return oracle.normal(seed, dtype, (batches, q_len, heads, sizes[0]), *caches)


def placed(place, options):
    """With each formula as a function of arrays in that place."""
    return {
        name: x.write(ck, **oracle.placed(place, x.arrays)) if isinstance(x, formulas.Formula) else x
        for name, x in oracle.placed(place, options).items()
    }


def dense(options):
    mask = options.get("mask")
    return options | ({"mask": mask.dense_mask(formulas.grid(SCORES))} if isinstance(mask, formulas.Formula) else {})


def chosen_pages(seed):
    """Each head sees a few runs of 24 keys, which shift with the query. So some tiles are empty, and some partly."""

    def write(xp, is_chosen):
        return lambda b, h, i, j: is_chosen[b, h, (i + j) // 24]

    is_chosen = np.random.default_rng(seed).random((*SCORES[:2], 14)) < 0.25
    is_chosen[1, 2:] = False
    return formulas.Formula(write, {"is_chosen": is_chosen})


def decode_and_check(place, q, k, v, **options):
    """With NaN wherever no query looks. Paged caches must give the same bits."""
    firsts = kv_caches.hide_unseen(k, v, q.shape[1], LENGTHS, options.get("window"))
    results = kv_caches.decode(place, q, k, v, LENGTHS, **placed(place, options))
    kv_caches.check(results, q, k, v, LENGTHS, **dense(options))
    *pools, table = kv_caches.paged(k, v, 10, LENGTHS, firsts)
    paged = kv_caches.decode(place, q, *pools, LENGTHS, page_table=table, **placed(place, options))
    assert kv_caches.same_bits(paged, results)
    return results


@EACH_KERNEL
@pytest.mark.parametrize(("shape", "splits"), [(SCORES, None), ((2, 1, 1, 320), 3), ((4, 3, 1), 1)])
def test_masks_and_biases_broadcast(place, dtype, sizes, shape, splits):
    terms = {"mask": make_mask(1, shape, "random"), "bias": make_bias(2, shape[-3:], dtype, "random")}
    decode_and_check(place, *inputs(dtype, sizes), **terms, splits=splits, softcap=3.0)


@EACH_KERNEL
@pytest.mark.parametrize("options", [{}, {"splits": 1}, {"splits": 4, "window": (200, 0)}], ids=str)
def test_functions_equal_their_dense_mask_and_bias(place, dtype, sizes, options):
    arrays, mask = inputs(dtype, sizes), chosen_pages(1)
    score_mod = formulas.relative(2, SCORES, dtype)
    results = decode_and_check(place, *arrays, mask=mask, score_mod=score_mod, **options)
    _, h, i, j = formulas.grid(SCORES)
    terms = dense({"mask": mask, "bias": score_mod.arrays["table"][h, i - j]})
    for got, expected in zip(results, decode_and_check(place, *arrays, **terms, **options), strict=True):
        ck.testing.assert_close(got, expected)
    assert not results[0][1, :, 2:].any()


@EACH_KERNEL
def test_every_term_at_once(place, dtype, sizes):
    terms = {"mask": make_mask(1, SCORES, "random"), "bias": make_bias(2, SCORES[1:], np.float64, "random")}
    terms |= {"score_mod": formulas.by_token(3, SCORES, dtype), "sinks": np.array([0.5, -1, 3, 2], np.float16)}
    decode_and_check(place, *inputs(dtype, sizes), **terms, softcap=4.0, scale=0.1)


def test_a_block_mask_equals_its_function(place):
    q, k, v = inputs(ck.bfloat16, (64, 64))
    terms = placed(place, {"mask": chosen_pages(1), "score_mod": formulas.relative(2, SCORES, q.dtype)})
    blocks = ck.block_mask(terms["mask"], SCORES)
    results = (kv_caches.decode(place, q, k, v, LENGTHS, **terms | {"mask": x}) for x in (terms["mask"], blocks))
    assert kv_caches.same_bits(*results)


@pytest.mark.parametrize(("dtype", "sizes"), [(ck.bfloat16, (64, 64)), (np.float32, (20, 12))])
def test_tiles_that_a_mask_function_empties_are_not_read(device, dtype, sizes):
    q, k, v = inputs(dtype, sizes)
    options = {"mask": chosen_pages(1), "score_mod": formulas.relative(2, SCORES, dtype)}
    options["mask"].arrays["is_chosen"][:, :, 3:9] = False
    spoilt = k.copy(), v.copy()
    spoilt[0][:, 80:208] = spoilt[1][:, 80:208] = np.nan
    results = kv_caches.decode(device, q, *spoilt, LENGTHS, **placed(device, options))
    kv_caches.check(results, q, k, v, LENGTHS, **dense(options))


@EACH_KERNEL
@pytest.mark.parametrize("splits", [None, 1, 2, 5])
@pytest.mark.parametrize("lengths", [None, np.array([0, 131])], ids=["equal", "ragged"])
def test_a_sink_counts_once_however_the_keys_are_split(place, dtype, sizes, splits, lengths):
    q, k, v = inputs(dtype, sizes)
    sinks = np.array([6, -np.inf, -2, 200], np.float32)
    out, lse = results = kv_caches.decode(place, q, k, v, lengths, sinks=place.put(sinks), splits=splits)
    kv_caches.check(results, q, k, v, lengths, sinks=sinks)
    if lengths is not None:
        assert not out[0].any()
        assert (sinks == lse[0].T).all()


def test_one_plan_serves_new_sinks_arrays_and_numbers(device, monkeypatch):
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    kept = []
    for seed in range(2):
        q, k, v = inputs(ck.bfloat16, (64, 64), seed)
        score_mod = formulas.hiding(seed, SCORES, q.dtype).holding(low=-2.0 - seed)
        options = {"score_mod": score_mod, "sinks": oracle.normal(seed, np.float32, (4,))[0]}
        kept.append((arrays := [device.put(x) for x in (q, k, v)], terms := placed(device, options)))
        kv_caches.check(ck.attention_decode(*arrays, **terms, return_lse=True), q, k, v, **options)
    assert [plan is not None for plan, _ in plans.cache.values()] == [True]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_paged", [False, True])
def test_gradients_reach_the_bias_the_sinks_and_a_functions_array(place, is_paged):
    q, k, v = inputs(np.float64, (3, 3))
    score_mod, table = formulas.alibi(0, SCORES, q.dtype), None
    bias, sinks, dout = oracle.normal(1, q.dtype, (4, 1, 320), (4,), q.shape)
    options = {"mask": make_mask(2, SCORES, "random"), "window": (150, 0)}
    caches = k, v
    if is_paged:
        *caches, table = kv_caches.paged(k, v, 10, LENGTHS)

    def call(q, bias, sinks, slopes):
        terms = oracle.placed(place, options | {"kv_lengths": LENGTHS, "page_table": table})
        terms |= {"bias": bias, "sinks": sinks, "score_mod": score_mod.write(ck, slopes)}
        return ck.attention_decode(q, *map(place.put, caches), **terms)

    arrays = [place.put(x) for x in (q, bias, sinks, score_mod.arrays["slopes"])]
    out, pullback = ck.vjp(call, *arrays)
    terms = {"bias": bias, "sinks": sinks, "score_mod": score_mod, "causal": True, "kv_lengths": LENGTHS}
    truth = oracle.Definition(q, k, v, np.float64, **options, **terms)
    dq, _, _, *others = truth.gradients(dout, None)
    for got, expected in zip((out, *pullback(place.put(dout))), (truth.results()[0], dq, *others), strict=True):
        ck.testing.assert_close(got, expected, rtol=1e-9, atol=1e-11)

    only_slopes = ck.vjp(lambda slopes: call(*arrays[:3], slopes), arrays[3])[1](place.put(dout))
    ck.testing.assert_close(only_slopes[0], others[-1], rtol=1e-9, atol=1e-11)


def test_without_a_batch_axis(place):
    q, k, v = inputs(np.float32, (20, 12))
    terms = {"mask": make_mask(1, SCORES[1:], "random"), "bias": make_bias(2, (320,), np.float32)}
    results = kv_caches.decode(place, q[0], k[0], v[0], **oracle.placed(place, terms))
    kv_caches.check([x[None] for x in results], q[:1], k[:1], v[:1], **terms)


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ({"mask": np.ones(10, bool)}, ValueError, "(2, 4, 3, 320)"),
        ({"mask": np.ones(320)}, TypeError, "mask has dtype float64; it must be bool"),
        ({"bias": np.ones((3, 1, 1))}, ValueError, "bias has shape (3, 1, 1)"),
        ({"sinks": np.ones(2)}, ValueError, "sinks has shape (2,)"),
        ({"score_mod": lambda score: score}, TypeError, "score_mod"),
        ({"score_mod": formulas.relative(0, (2, 4, 3, 200), np.float32)}, IndexError, "must be in range"),
    ],
)
def test_bad_terms_beside_a_page_table(place, terms, error, message):
    q, k, v = inputs(ck.bfloat16, (64, 64))
    *pools, table = kv_caches.paged(k, v, 10, LENGTHS)
    with pytest.raises(error, match=re.escape(message)):
        kv_caches.decode(place, q, *pools, LENGTHS, page_table=table, **placed(place, terms))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_splits_the_keys_of_a_call_with_functions_sinks_and_pages(device, causal):
    q, k, v = inputs(ck.bfloat16, (64, 64))
    options = {"mask": chosen_pages(1), "score_mod": formulas.relative(2, SCORES, q.dtype), "causal": causal}
    options |= {"sinks": np.array([0.5, -1, 3, 2], np.float32), "kv_lengths": LENGTHS}
    *pools, table = kv_caches.paged(k, v, 10, LENGTHS)
    arguments = placed(device, {"q": q, "k": pools[0], "v": pools[1], "page_table": table} | options)
    report = ck.explain(ck.attention, **arguments, return_lse=True)
    assert "decode_partial" in report.kernels
    oracle.check(*report.result, q, k, v, **dense(options))
