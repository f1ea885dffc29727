"""Long sequences, and values near the ends of what a dtype or an accumulator holds."""

import numpy as np
import pytest

import cukern as ck
from tests.ops.attention import oracle, strategies
from tests.ops.attention.gpu import on_tensor_cores


def times(x, factor):
    return (x.astype(np.float64) * factor).astype(x.dtype)


def gradients_of(path, q, k, v, dout, **options):
    placed = oracle.placed(path, options)
    out, pullback = ck.vjp(lambda *x: ck.attention(*x, **placed), *map(path.put, (q, k, v)))
    return ck.asnumpy(out), [ck.asnumpy(x) for x in pullback(path.put(dout))]


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("kind", ["full", "causal", "window", "bias"])
def test_many_tiles_of_rows_that_differ_in_size(path, kind, dtype):
    if path.name == "hopper" and dtype == np.float32:
        pytest.skip("the mma.sync kernels take float32")
    if path.is_emulated and (kind, dtype) not in (("causal", ck.bfloat16), ("window", np.float32)):
        pytest.skip("too slow for the emulator")
    tokens, heads, size = (1300, 2, 64) if path.name != "numpy" and not path.is_emulated else (330, 1, 8)
    q, k, v, dout = oracle.normal(0, dtype, *((1, tokens, count, size) for count in (heads, 1, 1, heads)))
    sizes = np.geomspace(1, 2**-6, tokens)[:, None, None]
    options = {
        "full": {},
        "causal": {"causal": True, "deterministic": True},
        "window": {"window": (tokens // 7, 20), "softcap": 5.0},
        "bias": {"causal": True, "bias": strategies.make_bias(1, (tokens, tokens), dtype)},
    }[kind]
    oracle.run_and_check_both(path, q, k, times(v, sizes[::-1]), times(dout, sizes), **options)


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (ck.bfloat16, 64, {}),
        (np.float16, 64, {"causal": True}),
        (ck.bfloat16, 128, {"deterministic": True}),
        (ck.bfloat16, 72, {"mask": np.arange(300) % 3 > 0}),
        (ck.bfloat16, 72, {"bias": np.float32(np.arange(300) % 3)}),
        (ck.bfloat16, 192, {}),
        (np.float32, 24, {}),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else None,
)
def test_huge_scores_give_all_of_a_rows_gradient_to_its_best_key(path, dtype, size, options):
    tokens = 40 if path.is_emulated else 300
    q, k, v, dout = oracle.normal(0, dtype, *[(1, tokens, 2, size)] * 4)
    q, k = times(q, 3000), times(k, 3000)
    options = {name: x[:tokens] if np.ndim(x) else x for name, x in options.items()}
    _, gradients = gradients_of(path, q, k, v, dout, **options)
    truth = oracle.Definition(q, k, v, np.float64, **{n: x for n, x in options.items() if n != "deterministic"})
    oracle.check_gradients_by_terms(gradients, truth, dout)
    exact = truth.gradients(dout, None)[2]
    assert np.linalg.norm(gradients[2] - exact) < 0.0025 * np.linalg.norm(exact)


@pytest.mark.parametrize("size", [2.0**11, 2.0**12, 2.0**15])
@pytest.mark.parametrize("form", ["batch", "bias", "packed"])
def test_equal_keys_share_a_huge_score(path, form, size):
    """The LSE rounds log 3 to 1, 2 and 0."""
    if path.is_tiled and form != "bias":
        pytest.skip("a documented limit: without a bias, the 16-bit tensor-core kernels do not sum such rows again")
    q, v, dout = (np.full((n, 1, 8), x, ck.bfloat16) for n, x in ((2, size), (6, 1), (2, 1)))
    k = np.full((6, 1, 8), size, ck.bfloat16)
    k[1::2] = 0
    call = {
        "batch": lambda *x: ck.attention(*x, scale=0.25),
        "bias": lambda *x: ck.attention(*x, scale=0.25, bias=path.put(np.zeros(6, np.float32))),
        "packed": lambda *x: ck.attention_varlen(*x, [0, 0, 2], [0, 0, 6], scale=0.25),
    }[form]
    dv = ck.vjp(call, *map(path.put, (q, k, v)))[1](path.put(dout))[2]
    ck.testing.assert_close(dv[:, 0, 0], np.array([2 / 3, 0] * 3))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("dout_scale", "v_scale"), [(12000, 1), (100, 120)])
def test_a_scaled_loss_does_not_overflow_float16(path, dout_scale, v_scale, deterministic):
    seed, tokens = (2, 40) if path.is_emulated else (1, 300)
    q, k, v, dout = oracle.normal(seed, np.float16, *[(1, tokens, 2, 64)] * 4)
    v, dout = times(v, v_scale), times(dout, dout_scale)
    truth = oracle.Definition(q, k, v, np.float64, causal=True, bias=np.zeros((2, tokens, tokens)))
    *exact, dscores = truth.gradients(dout, None)
    assert abs(dscores).max() > np.finfo(np.float16).max

    out, gradients = gradients_of(path, q, k, v, dout, causal=True, deterministic=deterministic)
    for got, expected in zip(gradients, exact, strict=True):
        assert np.isfinite(got).all()
        assert np.linalg.norm(got - expected) < 2**-10 * np.linalg.norm(expected)
    oracle.check_each_gradient(gradients, truth, dout, None, out)


@pytest.mark.parametrize("dout_scale", [2**-9, 2**11])
def test_a_bias_and_a_softcap_under_a_scaled_loss(path, dout_scale):
    tokens = 40 if path.is_emulated else 200
    q, k, v, dout = oracle.normal(0, np.float16, *[(1, tokens, 2, 64)] * 4)
    dout, (bias,) = times(dout, dout_scale), oracle.normal(1, np.float32, (2, tokens, tokens))
    for options in {"softcap": 3.0}, {"bias": bias}, {"softcap": 3.0, "bias": bias}:
        oracle.run_and_check_both(path, q, k, v, dout, **options)


@on_tensor_cores
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("packed", [False, True])
def test_each_sequence_and_kv_head_keeps_float16s_range_for_itself(path, packed, size, deterministic):
    """One's scores' gradient would overflow, and the next one's underflow. Large keys keep dq's own bits."""
    q, k, v, dout = oracle.normal(
        0, np.float16, *((2, n, h, size) for n, h in [(300, 4), (900, 2), (900, 2), (300, 4)])
    )
    q, k = times(q, 1 / 64), times(k, 64)
    dout = times(dout, np.array([[2**-13] * 2 + [200] * 2, [200] * 2 + [2**-13] * 2])[:, None, :, None])

    def call(*inputs):
        if not packed:
            return ck.attention(*inputs, deterministic=deterministic)
        joined = (x.reshape(-1, *x.shape[2:]) for x in inputs)
        return ck.attention_varlen(*joined, [0, 300, 600], [0, 900, 1800], deterministic=deterministic).reshape(q.shape)

    dq = ck.asnumpy(ck.vjp(call, *map(path.put, (q, k, v)))[1](path.put(dout))[0])
    exact = oracle.Definition(q, k, v, np.float64).gradients(dout, None)[0]
    assert (np.linalg.norm(dq - exact, axis=3) < 2**-9 * np.linalg.norm(exact, axis=3)).all()


@pytest.mark.gpu
def test_the_mean_of_millions_of_values(cupy):
    """Tensor cores truncate as they add. The docs give this limit, and the two ways round it."""
    keys = 4_000_000
    q, k = (cupy.asarray(x) for x in oracle.normal(0, np.float16, (1, 1, 1, 64), (1, keys, 1, 64)))
    v = cupy.broadcast_to(cupy.ones(64, np.float16), k.shape)
    assert 1 - keys * 2**-27 <= ck.asnumpy(ck.attention(q, k, v)).min() <= 1
    parts = [ck.attention(q, k[:, i : i + 2**15], v[:, i : i + 2**15], return_lse=True) for i in range(0, keys, 2**15)]
    for out in ck.merge_attention(*zip(*parts, strict=True))[0], ck.attention_decode(q, k, v):
        ck.testing.assert_close(out, np.ones(q.shape), rtol=2**-11, atol=0)
