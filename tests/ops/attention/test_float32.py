"""float32 on the tensor cores: each row against a naive float32 attention, and what splitting does to odd values."""

from pathlib import Path

import numpy as np
import pytest

import cukern as ck
from cukern._cli import demo
from cukern._ops.attention.cuda import starting_at
from tests.ops.attention import oracle

NAMES = "out", "dq", "dk", "dv"


def real_activations(tokens, heads):
    """They are stored in bfloat16, which TF32 holds exactly. So each gets random low bits."""
    with np.load(Path(demo.__file__).with_name("activations.npz")) as file:
        q, k, v = (file[name].view(ck.bfloat16).astype(np.float32)[:, :tokens] for name in "qkv")
    random = np.random.default_rng(0)
    inputs = q[:, :, : 3 * heads], k[:, :, :heads], v[:, :, :heads]
    return [x * np.float32(1 + random.uniform(-(2**-8), 2**-8, x.shape)) for x in inputs]


def both_passes(device, q, k, v, dout, **options):
    out, pullback = ck.vjp(lambda *x: ck.attention(*x, **options), *map(device.put, (q, k, v)))
    return [ck.asnumpy(x) for x in (out, *pullback(device.put(dout)))]


def row_checker(q, k, v, dout, **options):
    """Holds each row's error to 4 times the naive version's, or to one rounding of the row if that is more.

    A few roundings decide a row's error, and the naive version may be lucky in those. So it has the largest of its
    errors on problems that differ only in how they round: with q and v up to 0.1% smaller.
    """

    def results(q, v, real, **more):
        definition = oracle.Definition(q, k, v, real, **more, **options)
        return definition.results()[0], *definition.gradients(dout, None)

    exact, random = results(q, v, np.float64), np.random.default_rng(0)
    bounds = [2.0**-23 * np.linalg.norm(x, axis=3) for x in exact]
    for _ in range(16):
        twin = [x * np.float32(random.uniform(0.999, 1)) for x in (q, v)]
        pairs = zip(results(*twin, np.float32, store=np.float32), results(*twin, np.float64), bounds, strict=True)
        bounds = [np.maximum(bound, 4 * np.linalg.norm(naive - x, axis=3)) for naive, x, bound in pairs]

    def check(got):
        for name, x, wanted, bound in zip(NAMES, got, exact, bounds, strict=True):
            ratios = 4 * np.linalg.norm(x - wanted, axis=3)[bound > 0] / bound[bound > 0]
            assert ratios.max() <= 4, f"{name}: a row has {ratios.max():.1f} times the naive error"
            print(f"{name}: median {np.median(ratios):.2f}, worst {ratios.max():.2f} times the naive error")

    return check


@pytest.mark.device
@pytest.mark.parametrize("deterministic", [False, True])
def test_each_row_of_real_activations(device, deterministic):
    q, k, v = real_activations(*((130, 1) if device.is_emulated else (None, 3)))
    (dout,) = oracle.normal(1, np.float32, q.shape)
    row_checker(q, k, v, dout, causal=True)(
        both_passes(device, q, k, v, dout, causal=True, deterministic=deterministic)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 3])
def test_each_row_of_128k_keys(device, mean):
    """With a mean, all terms of P V have one sign, and truncation would add up."""
    q, k, v, dout = oracle.normal(0, np.float32, *((1, n, 1, 32) for n in (16, 2**17, 2**17, 16)))
    v += mean
    check = row_checker(q, k, v, dout)
    for backend in ("split_kv", "mma"):
        with starting_at(backend):
            check(both_passes(device, q, k, v, dout))


@pytest.mark.parametrize("position", range(4))
def test_one_row_with_fewer_bits_is_caught(position):
    q, k, v = real_activations(40, 1)
    (dout,) = oracle.normal(1, np.float32, q.shape)
    check, (out, pullback) = row_checker(q, k, v, dout), ck.vjp(ck.attention, q, k, v)
    results = [out, *pullback(dout)]
    check(results)
    results[position].view(np.uint32)[0, 30, 0] &= ~np.uint32(0x3FF)
    with pytest.raises(AssertionError, match=f"^{NAMES[position]}: a row"):
        check(results)


@pytest.mark.parametrize("backend", ["split_kv", "mma"])
@pytest.mark.device
def test_infinities_and_nan_reach_only_what_they_would_unsplit(device, backend):
    q, k, v = oracle.normal(0, np.float32, (3, 2, 16), *[(150, 2, 16)] * 2)
    q[..., 1], k[3, 0, 1], v[5, 0, 2], v[140, 0, 3] = 1, -np.inf, np.inf, -np.inf
    v.view(np.uint32)[9, 0, 4] = 0x7FFFFFFF  # the NaN that a GPU makes, which rounding carries over to -0
    with starting_at(backend):
        out = ck.asnumpy(ck.attention(*map(device.put, (q, k, v)), return_lse=True)[0])
    with np.errstate(invalid="ignore"):
        expected = ck.attention(q, k, v)
    assert np.isfinite(expected).sum() == expected.size - 9
    ck.testing.assert_close(out, expected, rtol=0, atol=2**-21)


@pytest.mark.sampled(1)
@pytest.mark.device
@pytest.mark.parametrize("q_len", [3, 40], ids=["split_kv", "mma"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_largest_float32_has_no_effect_where_it_is_hidden(device, q_len, deterministic):
    """np.nan_to_num leaves it in padding. Rounded to TF32, it would be infinite."""
    q, k, v, dout = oracle.normal(0, np.float32, *((1, n, 1, 32) for n in (q_len, 40, 40, q_len)))
    mask = (np.arange(q_len)[:, None] > 0) & (np.arange(40) > 0)
    expected = both_passes(device, q, k, v, dout, mask=device.put(mask), deterministic=deterministic)
    q[:, 0] = k[:, 0] = v[:, 0] = dout[:, 0] = np.finfo(np.float32).max
    got = both_passes(device, q, k, v, dout, mask=device.put(mask), deterministic=deterministic)
    for x, wanted in zip(got, expected, strict=True):
        ck.testing.assert_close(x, wanted, rtol=0, atol=2**-22 * oracle.largest(wanted))


@pytest.mark.device
@pytest.mark.parametrize("size", [1e4, 1e5])
def test_equal_keys_share_a_huge_score_that_the_tensor_cores_round(device, size):
    q, k, v = oracle.normal(0, np.float32, *[(1, 40, 1, 32)] * 3)
    q, k = (abs(x) * np.float32(size) for x in (q, k[:, :1].repeat(40, 1)))
    ck.testing.assert_close(both_passes(device, q, k, v, np.ones_like(v))[3], np.ones_like(v))


@pytest.mark.device
@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
def test_huge_scores_give_a_broadcast_bias_no_gradient_in_a_fixed_order_either(device, dtype):
    q, k, v = oracle.normal(0, np.float32, *[(1, 40, 1, 32)] * 3)
    inputs = [device.put(x.astype(dtype)) for x in (q * 1e5, k * 1e5, v)]
    loss = lambda bias: ck.attention(*inputs, bias=bias, deterministic=True).sum()  # noqa: E731
    assert abs(ck.asnumpy(ck.grad(loss)(device.put(np.zeros(40, np.float32))))).max() < 1e-4
