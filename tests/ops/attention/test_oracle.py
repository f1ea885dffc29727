"""The oracle's gradients against finite differences and torch, and that its bounds can fail."""

import functools

import numpy as np
import pytest

import cukern as ck
from tests.ops.attention import oracle
from tests.ops.attention.strategies import make_mask

INPUTS = oracle.normal(0, np.float64, (2, 5, 4, 3), (2, 7, 2, 3), (2, 7, 2, 6), (4, 1, 7))
DOUT, DLSE = oracle.cotangents(1, INPUTS[0], INPUTS[2])
MASK = make_mask(2, (2, 1, 5, 7), "random")
RESULTS = ["out", "dq", "dk", "dv", "dbias"]


@pytest.mark.parametrize("position", range(4))
def test_gradients_match_finite_differences(position):
    options = {"mask": MASK, "softcap": 2.0, "scale": 0.7, "window": (3, 1), "kv_lengths": [7, 3]}

    def define(step):
        q, k, v, bias = (x + step if i == position else x for i, x in enumerate(INPUTS))
        return oracle.Definition(q, k, v, np.float64, bias=bias, **options)

    def loss(step):
        out, lse = define(step).results()
        return (out * DOUT).sum() + (np.where(lse == -np.inf, 0, lse) * DLSE).sum()

    gradient = define(0).gradients(DOUT, DLSE)[position]
    for direction in oracle.normal(3, np.float64, *[gradient.shape] * 3):
        measured = (loss(1e-6 * direction) - loss(-1e-6 * direction)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(measured, rel=1e-6)


def test_results_and_gradients_match_torch():
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=True) for x in INPUTS]
    q, k, v = (x.transpose(1, 2) for x in tensors[:3])
    bias = tensors[3].masked_fill(~torch.tensor(MASK), -torch.inf)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(1, 2)
    lse = (q @ k.repeat_interleave(2, 1).mT / 3**0.5 + bias).logsumexp(3)
    gradients = torch.autograd.grad([out, lse], tensors, [torch.tensor(DOUT), torch.tensor(DLSE)])
    truth = oracle.Definition(*INPUTS[:3], np.float64, mask=MASK, bias=INPUTS[3])
    for ours, theirs in zip([*truth.results(), *truth.gradients(DOUT, DLSE)], [out, lse, *gradients], strict=True):
        ck.testing.assert_close(ours, theirs.detach().numpy(), rtol=1e-12)


@pytest.mark.parametrize(("dtype", "error"), [(ck.bfloat16, 0.05), (np.float16, 0.006), (np.float32, 5e-5)])
@pytest.mark.parametrize(("position", "name"), list(enumerate(["dq", "dk", "dv", "dbias"])))
def test_a_gradient_that_is_slightly_off_is_caught(dtype, error, position, name):
    q, k, v, dout, bias = oracle.normal(0, dtype, *[(1, 40, 1, 32)] * 4, (40, 40))
    out, lse = ck.attention(q, k, v, bias=bias, return_lse=True)
    gradients = list(ck.attention_backward(dout, q, k, v, out, lse, bias=bias, return_dbias=True))
    gradients[position] = (gradients[position].astype(np.float64) * (1 + error)).astype(dtype)
    with pytest.raises(AssertionError, match=f"^{name}: "):
        oracle.check_gradients(gradients, q, k, v, out, dout, bias=bias)


def spoiled(x, rows, factor):
    x = x.copy()
    x[:, rows] = (x[:, rows].astype(np.float64) * factor).astype(x.dtype)
    return x


@functools.cache
def causal_call(tokens, dtype):
    """Under a causal mask the first rows are far the largest, and would hide the others from any one bound."""
    q, k, v, dout = oracle.normal(0, dtype, *[(1, tokens, 1, 64)] * 4)
    out, lse = ck.attention(q, k, v, causal=True, return_lse=True)
    gradients = ck.attention_backward(dout, q, k, v, out, lse, causal=True)
    oracle.check(out, lse, q, k, v, causal=True)
    oracle.check_gradients(gradients, q, k, v, out, dout, causal=True)
    return (q, k, v), dout, out, lse, gradients


@pytest.mark.parametrize(
    ("dtype", "rows", "factor"),
    [
        (ck.bfloat16, slice(300, None), 1.05),
        (ck.bfloat16, slice(599, None), 1.03),
        (np.float16, slice(512, 528), 1.005),
    ],
)
def test_late_rows_of_a_causal_output_that_are_off_are_caught(dtype, rows, factor):
    inputs, _, out, lse, _ = causal_call(600, dtype)
    with pytest.raises(AssertionError):
        oracle.check(spoiled(out, rows, factor), lse, *inputs, causal=True)


@pytest.mark.parametrize(
    ("tokens", "name", "rows", "factor"),
    [
        (600, "dv", slice(-128, None), 1.25),
        (1000, "dv", slice(-16, None), 0),
        *((600, name, slice(-1, None), 1.05) for name in ("dq", "dk", "dv")),
        *((600, name, slice(384, 448), 1.03) for name in ("dq", "dk", "dv")),
    ],
)
def test_late_rows_of_a_causal_gradient_that_are_off_are_caught(tokens, name, rows, factor):
    inputs, dout, out, _, gradients = causal_call(tokens, ck.bfloat16)
    gradients = [
        spoiled(x, rows, factor) if n == name else x for n, x in zip(("dq", "dk", "dv"), gradients, strict=True)
    ]
    with pytest.raises(AssertionError, match=f"^{name}: "):
        oracle.check_gradients(gradients, *inputs, out, dout, causal=True)


@pytest.mark.parametrize(("dtype", "error"), [(ck.bfloat16, 0.05), (np.float16, 0.006), (np.float32, 1e-4)])
@pytest.mark.parametrize("name", RESULTS)
def test_a_sequence_of_small_values_is_held_to_its_own_size(dtype, error, name):
    q, k, v, dout, bias = oracle.normal(0, dtype, *[(2, 40, 1, 32)] * 4, (2, 1, 40, 40))
    v[1] *= dtype(1 / 16)
    dout[1] *= dtype(1 / 8)
    out, lse = ck.attention(q, k, v, bias=bias, return_lse=True)
    results = [out.copy(), *ck.attention_backward(dout, q, k, v, out, lse, bias=bias, return_dbias=True)]

    def check():
        oracle.check(results[0], lse, q, k, v, bias=bias)
        oracle.check_gradients(results[1:], q, k, v, out, dout, bias=bias)

    check()
    small = results[RESULTS.index(name)][1]
    small[...] = small.astype(np.float64) * (1 + error)
    with pytest.raises(AssertionError, match=f"^{name}: "):
        check()


def test_an_lse_is_held_to_its_own_rows_scores():
    q, k, v = oracle.normal(0, np.float16, *[(1, 40, 1, 32)] * 3)
    q[:, 0] *= 1000
    out, lse = ck.attention(q, k, v, return_lse=True)
    lse[..., -1] += 1e-3
    with pytest.raises(AssertionError, match=r"^lse: "):
        oracle.check(out, lse, q, k, v)
