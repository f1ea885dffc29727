"""attention_qkv on every path, against the definition."""

import functools

import numpy as np
import pytest

import cukern as ck
from tests.ops.attention import oracle

OPTIONS = {
    "causal": {"causal": True},
    "deterministic": {"window": (9, 2), "softcap": 5.0, "scale": 0.2, "deterministic": True},
    "lengths": {"kv_lengths": np.array([13, 0])},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(2, 2, 64), (4, 1, 40), (4, 2, 256)])
def test_both_passes_match_the_definition(path, name, heads, kv_heads, head_size):
    tokens = 150 if path.is_fast else 17
    (qkv,) = oracle.normal(0, ck.bfloat16, (2, tokens, heads + 2 * kv_heads, head_size))
    cuts, options = [heads, heads + kv_heads], dict(OPTIONS[name])
    q, k, v = np.split(qkv, cuts, 2)
    dout, dlse = oracle.cotangents(1, q, v)
    attend = functools.partial(ck.attention_qkv, kv_heads=kv_heads, return_lse=True, **oracle.placed(path, options))
    (out, lse), pullback = ck.vjp(attend, path.put(qkv))
    report = ck.explain(pullback, (path.put(dout), path.put(dlse)))

    options.pop("deterministic", None)
    oracle.check(out, lse, q, k, v, **options)
    oracle.check_gradients(np.split(ck.asnumpy(report.result[0]), cuts, 2), q, k, v, out, dout, dlse, **options)
    oracle.check_kernels(path, report)
    if heads == kv_heads and name != "lengths":
        assert all("attention" in kernel for kernel in report.kernels), "something was copied"


@pytest.mark.parametrize("traced", [(0,), (1,), (0, 1)])
def test_a_view_with_no_batch_axis_and_a_bias(path, traced):
    qkv, bias = map(path.put, oracle.normal(0, np.float16, (6, 24, 16), (2, 24, 24)))
    mask = path.put(np.tri(24, dtype=bool))

    def gradients(attend):
        def loss(qkv, bias):
            out = attend(ck.swapaxes(qkv, 0, 1), mask=mask, bias=bias, deterministic=True)
            return ck.sum(ck.multiply(out, out))

        return list(map(oracle.bits, ck.grad(loss, traced)(qkv, bias)))

    assert gradients(ck.attention_qkv) == gradients(lambda x, **options: ck.attention(*ck.split(x, 3, 1), **options))


@pytest.mark.parametrize("shape", [(0, 3, 6, 8), (2, 0, 6, 8), (2, 3, 0, 8)])
def test_empty_axes(path, shape):
    out, pullback = ck.vjp(ck.attention_qkv, path.put(np.ones(shape, np.float16)))
    assert (out.shape, pullback(out)[0].shape) == ((*shape[:2], shape[2] // 3, 8), shape)
