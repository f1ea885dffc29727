"""Sinks: one more logit in each row's softmax, which has no value."""

import numpy as np
import pytest
from hypothesis import example, given

import cukern as ck
from tests.helpers.support import BF16, F16, F32, F64, FLOATS, each, same, share
from tests.ops.attention import oracle, variants
from tests.ops.attention.variants import SINKS, Layout, Variant


@variants.each_variant(
    SINKS,
    Variant(F16, 128, sinks=True),
    Variant(BF16, 256, sinks=True),
    Variant(F32, 64, sinks=True, on_gpu="mma"),
    Variant(F64, 32, sinks=True, on_gpu=""),
)
@share(0.15)
@example(layout=Layout())
@given(layout=variants.layouts)
def test_both_passes_match_the_definition(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    variants.run_and_check(path, *variants.problem(path, variant, layout))


@each("dtype", FLOATS)
def test_any_float_dtype(path, dtype):
    arrays, options = variants.problem(path, SINKS)
    variants.run_and_check(path, arrays, options | {"sinks": options["sinks"].astype(dtype)})


def test_a_sink_is_not_scaled_or_capped_and_may_be_a_view(request, path):
    variant = SINKS._replace(softcap=1.0, on_gpu="hopper mma", emulated="mma")
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant)
    options["scale"] = 0.01
    view = path.put(options["sinks"][::-1].repeat(3))[::-3]
    variants.check(path, variants.forward(path, arrays, options | {"sinks": view}), arrays, options)


def test_a_row_with_no_key_has_its_sink_for_an_lse(path):
    """One sequence has no keys, and the other's first rows, which fill whole tiles, lie before its keys."""
    arrays, options = variants.problem(path, SINKS, Layout(kv_heads=1, q_len=420, kv_len=90, causal=True))
    options["kv_lengths"] = np.array([0, 9])
    out, lse, *_ = variants.run_and_check(path, arrays, options)
    assert not out[0].any()
    assert not out[1, :-9].any()
    ck.testing.assert_close(lse[..., :-9], np.broadcast_to(options["sinks"][:, None], lse[..., :-9].shape))


def test_no_keys_at_all(path):
    (q, k, v, dout, dlse), options = variants.problem(path, SINKS)
    out, lse, dq, _, _, dsinks = variants.both_passes(path, [q, k[:, :0], v[:, :0], dout, dlse], options)
    assert not out.any()
    assert not dq.any()
    ck.testing.assert_close(lse, np.broadcast_to(options["sinks"][:, None], lse.shape))
    ck.testing.assert_close(dsinks, dlse.sum((0, 2), F64), atol=1e-4)


@each("low", [-np.inf, -1e30])
def test_a_very_low_sink_is_as_none_unless_the_row_is_empty(path, low):
    arrays, options = variants.problem(path, SINKS)
    options["sinks"][0], options["kv_lengths"] = low, np.array([0, 40])
    out, lse, *gradients = variants.both_passes(path, arrays, options)
    ck.testing.assert_close(lse[0, 0], np.full(lse.shape[2], low))
    ck.testing.assert_close(gradients[3][0], 0.0 if low == -np.inf else arrays[4][0, 0].sum(dtype=F64), atol=1e-4)
    options["sinks"][0] = lse[0, 0] = -np.inf
    gradients[3][0] = 0
    variants.check(path, [out, lse, *gradients], arrays, options)


@pytest.mark.parametrize(("huge", "dtype"), [(200, F32), (12345.678, F32), (1e30, F32), (3e38, F32), (1e300, F64)])
def test_a_huge_sink_takes_all_of_the_weight(path, huge, dtype):
    arrays, options = variants.problem(path, SINKS)
    options["sinks"] = np.full(2, huge, dtype)
    out, lse, dq, dk, dv, dsinks = variants.both_passes(path, arrays, options)
    assert not any(x.any() for x in (out, dq, dk, dv))
    ck.testing.assert_close(lse, np.full(lse.shape, min(huge, float(np.finfo(F32).max))))
    ck.testing.assert_close(dsinks.astype(F32), arrays[4].sum((0, 2), F64), atol=1e-3)


def test_nan_in_one_sink_stays_in_its_head(path):
    arrays, options = variants.problem(path, SINKS)
    expected = variants.forward(path, arrays, options)
    options["sinks"][1] = np.nan
    out, lse = variants.forward(path, arrays, options)
    same(out[:, :, 0], expected[0][:, :, 0])
    assert np.isnan(out[:, :, 1]).all()
    assert np.isnan(lse[:, 1]).all()


@each("result", [0, 1])
def test_a_gradient_from_the_output_or_the_lse_alone(path, result):
    (q, k, v, dout, dlse), options = variants.problem(path, SINKS)

    def attend(q, k, v, sinks):
        return ck.attention(q, k, v, sinks=sinks, return_lse=True)[result]

    inputs = [path.put(x) for x in (q, k, v, options["sinks"])]
    gradients = ck.vjp(attend, *inputs)[1](path.put((dout, dlse)[result]))
    cotangents = (np.zeros_like(dout), dlse) if result else (dout, None)
    out = ck.attention(*inputs[:3], sinks=inputs[3])
    oracle.check_gradients(gradients, q, k, v, out, *cotangents, sinks=options["sinks"])
