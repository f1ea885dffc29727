"""The NumPy references mean what PyTorch's operators mean, on the CPU and in float64."""

import functools

import numpy as np
import pytest

import cukern as ck
from tests.helpers import catalogue
from tests.helpers.support import F64, each, normal, small, with_gradients
from tests.ops.elementwise import pointwise

torch = pytest.importorskip("torch")
F = torch.nn.functional
assert_close = functools.partial(ck.testing.assert_close, rtol=1e-12, atol=1e-13)


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.movedim(-1, 1), targets, **options)


def linear_int4(x, integers, bias):
    return F.linear(x, torch.tensor(ck.dequantize(catalogue.int4_weight(integers.numpy()), F64)), bias)


def swiglu_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def grouped_linear(x, weights, offsets):
    *groups, rest = x.tensor_split(offsets[1:])
    return torch.cat([*map(F.linear, groups, weights), rest.new_zeros(len(rest), weights.shape[1])])


def moe(x, experts, gates, gate_up, down):
    """Every expert sees every token, and those that it did not name get a gate of 0."""
    outputs = torch.stack([swiglu_mlp(x, *gate_up[e].chunk(2), down[e]) for e in range(len(down))], -2)
    return torch.einsum("...k,...ke,...ed->...d", gates, F.one_hot(experts, len(down)).to(x.dtype), outputs)


def rope(x):
    """As Hugging Face's Llama does it."""
    frequencies = 10000.0 ** -(torch.arange(0, x.shape[-1], 2, dtype=x.dtype) / x.shape[-1])
    angles = torch.outer(torch.arange(x.shape[1], dtype=x.dtype), frequencies).repeat(1, 2)[:, None]
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def interleaved_rope(x, positions):
    """As a product of complex numbers."""
    angles = positions[..., None, None] * 100.0 ** -(torch.arange(0, x.shape[-1], 2, dtype=x.dtype) / x.shape[-1])
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)).flatten(-2)


def attention(q, k, v, bias, mask):
    heads_first = (x.transpose(-3, -2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*heads_first, torch.where(mask, bias, -torch.inf), enable_gqa=True)
    return out.transpose(-3, -2)


def attention_varlen(q, k, v, q_offsets, kv_offsets):
    rows, keys = (torch.repeat_interleave(offsets.diff()) for offsets in (q_offsets, kv_offsets))
    return attention(q, k, v, q.new_zeros(()), rows[:, None] == keys)


def reduction(function):
    return lambda x: function(x, (0, -1), keepdim=True)


# Calls that are not torch's function of the same name with the same arguments.
COUNTERPARTS = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "softplus": F.softplus,
    "log_sigmoid": F.logsigmoid,
    "dropout": lambda x: x * torch.tensor(ck.random.uniform(3, tuple(x.shape), device="cpu") >= 0.25) / 0.75,
    "fused_elements": lambda x, w: torch.tanh(x * w) * 0.5,
    "fused_rows": lambda x, w: x.softmax(-1) @ w,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "power": torch.pow,
    **{name: reduction(getattr(torch, name)) for name in ("sum", "mean", "logsumexp")},
    "max": reduction(torch.amax),
    "min": reduction(torch.amin),
    **{name: reduction(functools.partial(getattr(torch, name), correction=0)) for name in ("var", "std")},
    "norm": lambda x: torch.linalg.vector_norm(x, dim=(0, -1), keepdim=True),
    "prod": lambda x: x.prod(0, keepdim=True).prod(-1, keepdim=True),
    "astype": lambda x: x.double(),
    "ascontiguousarray": lambda x: x.permute(2, 1, 0).contiguous(),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, eps=1e-6),
    "add_layer_norm": lambda x, other, weight, bias: F.layer_norm(x + other, weight.shape, weight, bias) * (x + other),
    "add_rms_norm": lambda x, other, weight: F.rms_norm(x + other, weight.shape, weight, eps=1e-6) * (x + other),
    "linear_cross_entropy": lambda x, weight, targets: cross_entropy(F.linear(x, weight), targets),
    "linear_losses_by_row": lambda x, weight, targets: cross_entropy(F.linear(x, weight), targets, reduction="none"),
    "cross_entropy": cross_entropy,
    "smoothed_sum": functools.partial(cross_entropy, label_smoothing=0.2, reduction="sum"),
    "losses_by_row": functools.partial(cross_entropy, ignore_index=3, reduction="none"),
    "embedding": F.embedding,
    "take_along_axis": lambda x, indices: x.gather(1, indices),
    "scatter_add": lambda x, indices, values: x.scatter_add(1, indices, values),
    "sort": lambda x: x.sort(1).values,
    "top_k": lambda x: x.topk(2).values,
    "cumsum": lambda x: x.cumsum(-1),
    "cumsum_of_columns": lambda x: x.cumsum(0),
    "reshape": lambda x: x.reshape(4, -1),
    "transpose": lambda x: x.permute(1, 2, 0),
    "swapaxes": lambda x: x.swapaxes(0, -1),
    "split": lambda x: x.tensor_split([1, 3], -1)[1],
    "slice": lambda x: x[1:2, ::2],
    "concatenate": lambda a, b: torch.cat([a, b, a], 1),
    "stack": lambda a, b: torch.stack([a, b], -2),
    "repeat": lambda x: x.repeat_interleave(3, 1),
    "broadcast_to": lambda x: x.expand(2, 3, 4),
    "expand_dims": lambda x: x.unsqueeze(1),
    "moveaxis": lambda x: x.movedim(0, -1),
    "flip": lambda x: x.flip(0, 2),
    "roll": lambda x: x.roll((1, -1), (1, 2)),
    "tile": lambda x: x.tile(2, 3),
    "pad": lambda x: F.pad(x, (1, 2) * 3, value=0.5),
    "take": lambda x, indices: x[:, :, indices],
    "einsum": functools.partial(torch.einsum, "bij,bkj->kib"),
    "einsum_diagonal": functools.partial(torch.einsum, "ii,i->"),
    "tril": lambda x: x.tril(1),
    "masked_fill": lambda x, mask: x.masked_fill(mask, -2.0),
    "linear": F.linear,
    "linear_int4": linear_int4,
    "gelu_mlp": lambda x, up, up_bias, *down: F.linear(F.gelu(F.linear(x, up, up_bias)), *down),
    "swiglu_mlp": swiglu_mlp,
    "grouped_linear": grouped_linear,
    "moe": moe,
    "rope": rope,
    "interleaved_rope": interleaved_rope,
    "attention": attention,
    "attention_qkv": lambda qkv: attention(*qkv.split([2, 1, 1], -2), qkv.new_zeros(()), torch.ones(3, 3, dtype=bool)),
    "attention_varlen": attention_varlen,
}


def counterpart(name):
    return COUNTERPARTS.get(name) or getattr(torch, name)


def compare(ours, theirs, dy, *arguments):
    tensors = [torch.tensor(x, requires_grad=x.dtype == F64) for x in arguments]
    result = theirs(*tensors)
    gradients = torch.autograd.grad(result, [x for x in tensors if x.requires_grad], torch.tensor(dy))
    for got, expected in zip(with_gradients(ours)(dy, *arguments), [result, *gradients], strict=True):
        assert_close(got, expected.detach().numpy())


@each("name", catalogue.CALLS)
def test_results_and_gradients(name):
    function, arguments, dy = catalogue.call(name)
    compare(function, counterpart(name), dy, *arguments)


@each("region", [np.s_[1, :2, :2], np.s_[-1, -1, -1], np.s_[0, 0]])  # a tile, the tail, and the small values
@each("in_gradient", [False, True])
def test_the_comparison_fails_wrong_results(region, in_gradient):
    size, factor = np.ones(catalogue.X.shape), np.ones(catalogue.X.shape)
    size[0, 0], factor[region] = 1e-3, 1 + 1e-5

    def spoiled(x):
        right, constant = x * x, ck.stop_gradient(x * x)
        return right + ((right - constant) if in_gradient else constant) * (factor - 1)

    compare(lambda x: x * x, torch.square, catalogue.OTHER, catalogue.X * size)
    with pytest.raises(AssertionError):
        compare(spoiled, torch.square, catalogue.OTHER, catalogue.X * size)


@each("name", ["abs", "relu", "maximum", "minimum", "max", "min"])
def test_ties_and_kinks(name):
    function, arguments, dy = catalogue.call(name)
    compare(function, counterpart(name), dy, *(small(seed, F64, x.shape) for seed, x in enumerate(arguments)))


@each("name", ["softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "cross_entropy", "smoothed_sum"])
@each("special", [-np.inf, np.inf, np.nan, 1e4])
def test_rows_with_a_special_value(name, special):
    function, (x, *rest), _ = catalogue.call(name)
    x[0, 0, 1] = x[0, 1] = special
    assert_close(function(x, *rest), counterpart(name)(*map(torch.tensor, (x, *rest))).numpy(), rtol=1e-10)


@each("name", ["relu", "sigmoid", "silu", "rsqrt", "gelu_tanh"])
def test_activations_of_special_values(name):
    x = np.array([0.0, -0.0, 800, -800, np.inf, -np.inf, np.nan])
    assert_close(pointwise.operator(name)(x), counterpart(name)(torch.tensor(x)).numpy())


@each("padding", [0, -2])
def test_padding_idx(padding):
    _, arguments, dy = catalogue.call("embedding")
    compare(*(functools.partial(f, padding_idx=padding) for f in (ck.embedding, F.embedding)), dy, *arguments)


@each("name", ["Adam", "AdamW"])
@each("options", [{}, {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}])
@each("max_norm", [1.5, 100.0])
def test_clipping_and_optimizers(name, options, max_norm):
    params = [normal(seed, F64, shape) for seed, shape in enumerate([(3, 4), (5,), ()])]
    tensors = [torch.tensor(x, requires_grad=True) for x in params]
    ours, theirs = getattr(ck.optim, name)(params, **options), getattr(torch.optim, name)(tensors, **options)
    for step in range(5):
        grads = [normal(10 + step, F64, x.shape) for x in params]
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        norm = torch.nn.utils.clip_grad_norm_(tensors, max_norm)
        assert_close(ck.optim.clip_grad_norm(grads, max_norm), norm.numpy())
        ours.step(grads)
        theirs.step()
    for param, grad, tensor in zip(params, grads, tensors, strict=True):
        assert_close(grad, tensor.grad.numpy())
        assert_close(param, tensor.detach().numpy())
