"""Calls with few queries, which ck.attention gives to the decoding kernels; and calls with very short sequences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.attention.decode import cuda as decode
from cukern._ops.attention.tiled import backward
from tests.conftest import Path
from tests.emulator import dry_hopper
from tests.ops.attention import oracle, strategies
from tests.ops.attention.decode.test_properties import is_internal
from tests.ops.attention.strategies import make_bias, make_mask

LIKE_MMA = Path("mma", None, is_emulated=True)  # for drawing what the tensor cores take


def run_and_check(device, q, k, v, **options):
    report = ck.explain(ck.attention, *map(device.put, (q, k, v)), **oracle.placed(device, options), return_lse=True)
    assert "decode_partial" in report.kernels
    oracle.check(*report.result, q, k, v, times=oracle.times_naive(LIKE_MMA, q.dtype), **options)
    return report


@pytest.mark.device
@given(data=st.data())
def test_every_option_in_both_passes(device, data):
    batches, q_len, capacity = (data.draw(st.integers(*ends)) for ends in ((1, 2), (1, 5), (6, 400)))
    q, k, v = data.draw(strategies.inputs(LIKE_MMA, 60, batches, q_len, capacity))
    options = data.draw(strategies.scalar_options(LIKE_MMA)) | {"causal": data.draw(st.booleans())}
    options |= data.draw(st.just({}) | strategies.masks_and_biases(LIKE_MMA, q, k))
    if data.draw(st.booleans()):
        options["kv_lengths"] = np.array([data.draw(st.integers(0, capacity)) for _ in q])
        for batch, length in enumerate(options["kv_lengths"]):
            k[batch, length:] = v[batch, length:] = np.nan
    out, lse = run_and_check(device, q, k, v, **options).result

    dout, _ = oracle.cotangents(0, q, v)
    arguments = oracle.placed(device, {"dout": dout, "q": q, "k": k, "v": v} | options)
    gradients = ck.attention_backward(**arguments, out=out, lse=lse, return_dbias="bias" in options)
    oracle.check_gradients(gradients, q, k, v, out, dout, times=oracle.times_naive(LIKE_MMA, q.dtype), **options)

    views = {name: data.draw(ck.testing.views(x)) for name, x in arguments.items() if name in ("q", "k", "v")}
    arguments.pop("dout")
    assert oracle.bits(ck.attention(**arguments | views, return_lse=True)[0]) == oracle.bits(out)


@pytest.mark.device
@pytest.mark.parametrize(
    "variant", [each for each in decode.PARTIAL.variants if each.k_format == "plain" and is_internal(each)], ids=str
)
def test_every_variant_that_only_attention_reaches(device, variant):
    dtype, size = np.dtype(variant.element), variant.head_size
    q, k, v = oracle.normal(0, dtype, (2, 3, 4, size), *[(2, 700, 2, size)] * 2)
    terms = {"mask": make_mask(1, (2, 4, 3, 700), "blocks"), "bias": make_bias(2, (1, 4, 1, 700), dtype, "random")}
    terms = terms if variant.masked else {}
    report = run_and_check(device, q, k, v, **terms, softcap=3.0, kv_lengths=np.array([700, 333]))
    defaults = variant._field_defaults
    assert variant._asdict() in [defaults | each.variant for call in report.calls for each in call.launches]


@pytest.mark.device
@pytest.mark.parametrize(("dtype", "size"), [(np.float64, 8), (ck.bfloat16, 20), (np.float32, 136)])
def test_without_tensor_cores_only_a_call_with_no_lse_is_split(device, dtype, size):
    q, k, v = oracle.normal(0, dtype, (1, 2, 2, size), *[(1, 600, 1, size)] * 2)
    options = {"mask": make_mask(1, (1, 2, 2, 600), "random"), "bias": make_bias(2, (600,), np.float32)}
    arguments = oracle.placed(device, {"q": q, "k": k, "v": v} | options)
    split, whole = (ck.explain(ck.attention, **arguments, return_lse=wanted) for wanted in (False, True))
    assert ("decode_partial" in split.kernels, "decode_partial" in whole.kernels) == (True, False)
    oracle.check(split.result, whole.result[1], q, k, v, **options)


@pytest.mark.device
@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
def test_the_backward_pass_reproduces_huge_scores(device, dtype):
    q, k, v, dout = oracle.normal(0, dtype, *((1, n, 2, 64) for n in (5, 600, 600, 5)))
    q, k = ((x.astype(np.float32) * 3000).astype(dtype) for x in (q, k))
    report = ck.explain(ck.vjp, ck.attention, *map(device.put, (q, k, v)))
    assert "decode_partial" in report.kernels
    oracle.check_gradients_by_terms(report.result[1](device.put(dout)), oracle.Definition(q, k, v, np.float64), dout)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("batches", "q_len", "keys", "heads", "kv_heads", "is_split"),
    [
        (1, 1, 2**20, 8, 8, True),
        (512, 1, 100, 32, 8, True),
        (256, 1, 500, 71, 1, True),
        (1, 100, 8192, 8, 8, True),
        (64, 100, 8192, 8, 8, False),
        (1, 100, 8192, 64, 8, False),
        (1, 1024, 1024, 1, 1, False),
        (8192, 4, 4, 8, 8, False),
    ],
)
def test_which_calls_an_h100_splits(batches, q_len, keys, heads, kv_heads, is_split):
    with dry_hopper.activate() as gpu:
        q, k = (gpu.cupy.empty((batches, *axes, 128), ck.bfloat16) for axes in ((q_len, heads), (keys, kv_heads)))
        assert ck.explain(ck.attention, q, k, k).kernels[0] == ("decode_partial" if is_split else "attention_hopper")


@pytest.mark.device
def test_without_an_lse_a_cache_in_any_layout_is_read_in_place(device):
    q, k = oracle.normal(0, np.float32, (1, 1, 2, 16), (16, 2, 600, 1))
    report = ck.explain(ck.attention, device.put(q), *[device.put(k).T] * 2)
    assert report.kernels[0] == "decode_partial"
    ck.testing.assert_close(report.result, ck.attention(q, k.T, k.T))


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
@pytest.mark.parametrize("tokens", [1, 4, 20, 64])
def test_the_scratch_of_short_sequences_is_in_proportion_to_them(tokens, dtype, monkeypatch):
    with dry_hopper.activate() as gpu:
        q = gpu.cupy.empty((8192, tokens, 8, 64), dtype)
        results, sizes, empty = ck.attention(q, q, q, return_lse=True), [], backward.runtime.empty
        monkeypatch.setattr(backward.runtime, "empty", lambda *x: sizes.append((new := empty(*x)).nbytes) or new)
        ck.explain(ck.attention_backward, q, q, q, q, *results)
    assert 3 * q.nbytes < sum(sizes) <= 16 * q.nbytes


def test_short_sequences_get_a_pass_for_dq(path, monkeypatch):
    monkeypatch.setattr(backward, "SMALL_SCRATCH_BYTES", 0)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    q, k, v, dout = oracle.normal(0, ck.bfloat16, *[(5, 4, 2, 64)] * 4)
    report = oracle.run_and_check_both(path, q, k, v, dout, causal=True)
    assert report.kernels.count(f"attention_{path.name}_backward") == {"numpy": 0, "portable": 3}.get(path.name, 2)
