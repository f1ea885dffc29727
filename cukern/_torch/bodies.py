"""What the custom ops compute, as functions of arrays for `bridge.run`.

q, k and v are (batch, heads, tokens, size), and so are the results, which have the heads after the tokens in memory.
`left` and `right` are the window of ck.attention. `offsets` cuts a batch of one into sequences, and comes with no mask
or bias. `seed` has no axes, and is read on the device. The public functions will not do here, since none of them takes
offsets in the backward pass.
"""

from typing import Any

from cukern._base import float_name
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention import arguments, primitive
from cukern._ops.attention.problem import Problem
from cukern._ops.attention.sinks import gradient as gradient_of_sinks


def attention(device: int | None, *inputs: Any) -> list[Array]:
    out, _ = primitive.forward(device, _problem(device, *inputs))
    return [_head_major(out)]


def attention_forward(device: int | None, *inputs: Any) -> list[Array]:
    out, lse = primitive.forward(device, _problem(device, *inputs, return_lse=True))
    return [_head_major(out), memory.contiguous(lse)]


def attention_backward(device: int | None, dout: Array, out: Array, lse: Array, *rest: Any) -> list[Array]:
    *inputs, wants_dbias, wants_dsinks, deterministic = rest
    bias, sinks = inputs[3], inputs[6]
    if (wants_dbias and bias is None) or (wants_dsinks and sinks is None):
        raise ValueError("wants_dbias needs a bias, and wants_dsinks needs sinks")
    problem = _problem(device, *inputs, return_lse=True, deterministic=deterministic)
    outputs = arguments.outputs(device, problem.q, problem.v, _swapped(out), lse, _swapped(dout), None)
    gradients = primitive.backward(device, problem, outputs, wants_dbias)
    results = [_head_major(dx) for dx in gradients[:3]]
    if wants_dbias:
        results.append(memory.contiguous(memory.in_dtype(gradients.dbias, bias.dtype)))
    if wants_dsinks:
        results.append(gradient_of_sinks(device, sinks, outputs))
    return results


def _swapped(x: Array) -> Array:
    return x.transpose(0, 2, 1, 3)


def _head_major(x: Array) -> Array:
    return _swapped(memory.contiguous(x))


def _problem(device: int | None, *inputs: Any, return_lse: bool = False, deterministic: bool = False) -> Problem:
    """It checks the operands too, since anyone can call an op."""
    q, k, v, bias, mask, offsets, sinks, seed, scale, softcap, left, right, dropout = inputs
    q, k, v = _swapped(q), _swapped(k), _swapped(v)
    arguments.check_shapes(q.shape, k.shape, v.shape)
    if not (q.dtype == k.dtype == v.dtype and float_name(q.dtype)):
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype}, {v.dtype}; they must have one float dtype")
    parsed = arguments.options(q.shape[-1], q.dtype, False, scale, (left, right), softcap, return_lse, deterministic)
    if offsets is None:
        problem = arguments.batch(device, q, k, v, parsed, None, mask, bias)
    elif len(q) != 1 or mask is not None or bias is not None:
        raise ValueError("offsets must come with a batch of one, and no mask or bias")
    else:
        checked = arguments.offsets(device, offsets, offsets, q.shape[1], k.shape[1], None, None)
        problem = Problem(q, k, v, parsed, offsets=checked)
    return arguments.with_terms(device, problem, sinks=sinks, dropout=dropout, seed=seed)
