"""The custom ops in `torch.ops.cukern`, with their fakes and their autograd, and the eager way past them.

`attention` is the op to call. Where a gradient is wanted it turns into `attention_forward`, which also makes the LSE.
No op is random: dropout follows from the `seed` tensor, so torch may repeat or reorder an op as it does any other.

Within this package a call is `inputs`, which are all of its tensors, and `scalars`. The schemas have another order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from cukern._cuda.layout import contiguous_strides
from cukern._dispatch import Shape
from cukern._torch import bodies, bridge, eager
from cukern._torch.bridge import Tensor, Tensors

# Exported programs call the ops by position, so a new argument goes last and has a default.
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? offsets, "
    "float? scale, float? softcap, SymInt? left, SymInt? right, Tensor? sinks=None, Tensor? seed=None, float dropout=0."
)
_BACKWARD_SCHEMA = f"Tensor dout, Tensor out, Tensor lse, bool wants_dbias, {_SCHEMA}, bool wants_dsinks=False"
_BIAS, _SINKS = 3, 6  # their positions among the inputs
_library = torch.library.Library("cukern", "DEF")


def call(signature: eager.Signature | None, inputs: Tensors, scalars: tuple[Any, ...]) -> Tensor:
    """The result of `attention`. With a signature from `eager`, it skips torch's dispatcher."""
    if signature is None:
        return attention(*_joined(inputs, scalars))
    body = bodies.attention_forward if signature[0] else bodies.attention
    return output(bridge.run(body, inputs, scalars, signature), inputs, scalars)


def output(results: list[Tensor], inputs: Tensors, scalars: tuple[Any, ...]) -> Tensor:
    """The output among the results of a plan. They include the LSE only if autograd is to record the call."""
    return results[0] if len(results) == 1 else _apply_attention(results, scalars, *inputs)


def _define(name: str, schema: str, results: str, kernel: Callable[..., Any], fake: Any) -> Any:
    _library.define(f"{name}({schema}) -> {results}", tags=torch.Tag.pt2_compliant_tag)
    torch.library.register_fake(f"cukern::{name}", fake, lib=_library)
    op = getattr(torch.ops.cukern, name).default
    _implement(op, kernel, "CPU")
    _implement(op, kernel, "CUDA")
    return op


def _implement(op: Any, kernel: Callable[..., Any], key: str) -> None:
    # An eager call from inside a compiled function would otherwise have the kernel traced.
    _library.impl(op, torch.compiler.disable(kernel), key)


def _joined(inputs: Tensors, scalars: tuple[Any, ...]) -> tuple[Any, ...]:
    """An op's arguments, in the order of its schema."""
    return *inputs[:6], *scalars[:4], *inputs[6:], *scalars[4:]


def _split(arguments: tuple[Any, ...]) -> tuple[Tensors, tuple[Any, ...]]:
    """The inverse of `_joined`. torch's dispatcher leaves out the last arguments if they equal their defaults."""
    sinks, seed, dropout = arguments[10:] + (None, None, 0.0)[len(arguments) - 10 :]
    return (*arguments[:6], sinks, seed), (*arguments[6:10], dropout)


def _split_backward(arguments: tuple[Any, ...]) -> tuple[Tensors, tuple[Any, ...], bool]:
    """The same, and `wants_dsinks`, for the arguments after `wants_dbias`."""
    return *_split(arguments[:13]), any(arguments[13:])


def _attention(*arguments: Any) -> Tensor:
    return bridge.run(bodies.attention, *_split(arguments))[0]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(bridge.run(bodies.attention_forward, *_split(arguments)))


def _backward(dout: Tensor, out: Tensor, lse: Tensor, wants_dbias: bool, *arguments: Any) -> list[Tensor]:
    inputs, scalars, wants_dsinks = _split_backward(arguments)
    # The setting is read here and not in the graph, so that a compiled function follows it too.
    scalars += wants_dbias, wants_dsinks, torch.are_deterministic_algorithms_enabled()
    return bridge.run(bodies.attention_backward, (dout, out, lse, *inputs), scalars)


def _fake_head_major(like: Tensor, shape: Shape) -> Tensor:
    _, heads, tokens, size = shape
    return like.new_empty_strided(shape, (tokens * heads * size, size, heads * size, 1))


def _fake_contiguous(like: Tensor, shape: Shape, dtype: Any) -> Tensor:
    return like.new_empty_strided(shape, contiguous_strides(shape, 1), dtype=dtype)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return _fake_head_major(q, (*q.shape[:3], v.shape[3]))


def _fake_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return _fake_attention(q, *rest), _fake_contiguous(q, q.shape[:3], lse_dtype)


def _fake_backward(dout: Tensor, out: Tensor, lse: Tensor, wants_dbias: bool, *arguments: Any) -> list[Tensor]:
    inputs, _, wants_dsinks = _split_backward(arguments)
    others = [inputs[_BIAS]] * wants_dbias + [inputs[_SINKS]] * wants_dsinks
    return [_fake_head_major(x, x.shape) for x in inputs[:3]] + [_fake_contiguous(x, x.shape, x.dtype) for x in others]


attention = _define("attention", _SCHEMA, "Tensor", _attention, _fake_attention)
attention_forward = _define("attention_forward", _SCHEMA, "(Tensor out, Tensor lse)", _forward, _fake_forward)
attention_backward = _define("attention_backward", _BACKWARD_SCHEMA, "Tensor[]", _backward, _fake_backward)


def _below_autograd(op: Any, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


class Attention(torch.autograd.Function):  # type: ignore[misc]
    """Each pass decides for itself whether to skip the dispatcher, since a mode may be active in only one of them."""

    @staticmethod
    def forward(context: Any, results: list[Tensor] | None, scalars: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        out, lse = results or _below_autograd(attention_forward, _joined(inputs, scalars))
        context.scalars = scalars
        context.save_for_backward(out, lse, *inputs)
        return out

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = (dout, *context.saved_tensors), context.needs_input_grad[2:]
        wants_dbias, wants_dsinks = wanted[_BIAS], wanted[_SINKS]
        scalars = (*context.scalars, wants_dbias, wants_dsinks, torch.are_deterministic_algorithms_enabled())
        signature = eager.signature(tensors, *scalars)
        if signature is None or signature[0]:
            arguments = _joined(tensors[3:], context.scalars)
            gradients = attention_backward(*tensors[:3], wants_dbias, *arguments, wants_dsinks)
        else:
            gradients = bridge.run(bodies.attention_backward, tensors, scalars, signature)
        dbias, dsinks = gradients[3] if wants_dbias else None, gradients[-1] if wants_dsinks else None
        return None, None, *gradients[:3], dbias, None, None, dsinks, None


# Function.apply only adds support for torch.func to this, in Python, and a call with a signature needs none.
_apply_attention = super(torch.autograd.Function, Attention).apply


class AttentionBackward(torch.autograd.Function):  # type: ignore[misc]
    """With create_graph=True the gradients get a node, which raises only if it is differentiated."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_below_autograd(attention_backward, arguments))

    @staticmethod
    def backward(context: Any, *_: Tensor) -> None:
        raise NotImplementedError("cukern's attention has no double backward; torch's SDPBackend.MATH has one")


def _differentiate(op: Any, recorded: Callable[..., Any]) -> None:
    """torch.library.register_autograd would do the same, in over twice the host time."""

    def kernel(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                "cukern's attention has no forward-mode gradient; torch's SDPBackend.MATH has one"
            )
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return _below_autograd(op, arguments)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError("cukern's attention does not work under torch.func.grad; use torch.autograd")
        return recorded(*arguments)

    _implement(op, kernel, "Autograd")


def _has_tangent(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


def _recorded_attention(*arguments: Any) -> Tensor:
    inputs, scalars = _split(arguments)
    return Attention.apply(None, scalars, *inputs)


_differentiate(attention, _recorded_attention)
_differentiate(attention_backward, AttentionBackward.apply)
