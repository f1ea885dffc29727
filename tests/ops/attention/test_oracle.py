"""The oracle's gradients against finite differences and torch, and that its bound can fail."""

import numpy as np
import pytest

import cukern as ck
from tests.ops.attention import oracle
from tests.ops.attention.strategies import make_mask

INPUTS = oracle.normal(0, np.float64, (2, 5, 4, 3), (2, 7, 2, 3), (2, 7, 2, 6), (4, 1, 7))
DOUT, DLSE = oracle.cotangents(1, INPUTS[0], INPUTS[2])
MASK = make_mask(2, (2, 1, 5, 7), "random")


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
