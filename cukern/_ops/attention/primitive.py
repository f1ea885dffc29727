"""Dispatches attention's forward and backward passes, and joins them by the gradient rule.

Both passes take arrays in the caller's shapes, and make the views that they need inside their bodies. A launch plan
then keeps only those views' addresses, and a traced call adds no reshapes to the tape.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cukern._base import Pullback
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import memory
from cukern._ops.attention import cuda, pages, reference, sinks
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.functions import Bits
from cukern._ops.attention.problem import Gradients, Outputs, Problem

_FIELDS, _BIAS, _SINKS = len(Problem._fields), Problem._fields.index("bias"), Problem._fields.index("sinks")


def forward(device: int | None, problem: Problem, kv_heads: int | None = None) -> tuple[Array, Array]:
    """The output, and the LSE if the options ask for it. The problem's arrays may lack leading axes of size 1.

    With `kv_heads`, `problem.q` is the array of `attention_qkv`, and k and v are None.
    """
    primitive = _attention_and_lse if problem.options.return_lse else _attention
    is_traced, is_int8 = problem.is_traced, problem.options.int8
    if is_traced and not is_int8:  # the backward pass needs the LSE
        problem = problem._replace(options=problem.options._replace(return_lse=True))
    if problem.page_table is not None and (is_traced or is_int8 or device is None):
        problem = pages.unpaged(device, problem)
    out, lse = primitive(device, kv_heads, *_with_captured(problem, ()), *problem.captured)
    return out, lse


def _with_captured(problem: Problem, arrays: tuple[Array, ...]) -> Problem:
    return problem._replace(score_mod=problem.score_mod._replace(arrays=arrays)) if problem.score_mod else problem


def _assembled(fields: tuple[Any, ...]) -> Problem:
    """The primitive takes a problem's fields and then the score function's arrays, so that the tape sees them all."""
    return _with_captured(Problem(*fields[:_FIELDS]), fields[_FIELDS:])


def unpack(qkv: Array, kv_heads: int) -> tuple[Array, Array, Array]:
    """Views of q's heads, k's and v's, in an untraced array."""
    heads = qkv.shape[-2] - 2 * kv_heads
    return qkv[..., :heads, :], qkv[..., heads : heads + kv_heads, :], qkv[..., heads + kv_heads :, :]


def canonical(given: Problem, kv_heads: int | None = None) -> Problem:
    """The same problem with four axes in each of q, k, v, the mask and the bias."""
    inputs = given[:3] if kv_heads is None else unpack(with_axes(given.q, 4), kv_heads)
    q, k, v, mask, bias = (with_axes(x, 4) for x in (*inputs, given.mask, given.bias))
    return given._replace(q=q, k=k, v=v, mask=mask, bias=bias)


def _forward(body: Callable[[Problem], tuple[Array, Array]], kv_heads: int | None, *fields: Any) -> tuple[Array, Array]:
    given = _assembled(fields)
    out, lse = body(canonical(given, kv_heads))
    return with_axes(out, given.q.ndim), with_axes(lse, given.q.ndim - 1)


def _backward(
    body: Callable[..., None],
    given: Problem,
    outputs: Outputs,
    wants_dbias: bool,
    kv_heads: int | None = None,
    wants_captured: tuple[bool, ...] = (),
) -> Gradients:
    """The gradients, in the shapes of the given arrays. With `kv_heads`, dq is that of the whole of qkv."""
    device, (out, lse, dout, dlse) = placement.location(given.q), outputs
    if dout is None:  # only the LSE was used
        dout = memory.full(out.shape, 0, out.dtype, device)
    outputs = Outputs(with_axes(out, 4), with_axes(lse, 3), with_axes(dout, 4), with_axes(dlse, 3))
    dq, dk, dv = (None if x is None else placement.empty(x.shape, x.dtype, device) for x in given[:3])
    dbias = placement.empty(given.bias.shape, lse.dtype, device) if wants_dbias and given.bias is not None else None
    read = zip(given.captured, wants_captured, strict=False)
    captured = tuple(placement.empty(x.shape, lse.dtype, device) if wants else None for x, wants in read)
    views = canonical(given._replace(q=dq, k=dk, v=dv, bias=dbias), kv_heads)
    body(canonical(given, kv_heads), outputs, Gradients(views.q, views.k, views.v, views.bias, captured))
    return Gradients(dq, dk, dv, dbias, captured)


def _gradient(wanted: list[bool], result: tuple[Array, Array], kv_heads: int | None, *fields: Any) -> Pullback:
    def pullback(dy: Any) -> Sequence[Array | None]:
        (out, lse), (dout, dlse) = result, dy if isinstance(dy, list) else (dy, None)
        device, problem = placement.location(out), _assembled(fields)
        if problem.options.int8:  # the gradient is that of the call with no precision, and starts from its results
            problem = problem._replace(options=problem.options._replace(int8=False, return_lse=True))
            out, lse = forward(device, problem, kv_heads)
        outputs = Outputs(out, lse, dout, dlse)
        wants_captured = tuple(wanted[1 + _FIELDS :])
        dq, dk, dv, dbias, captured = backward(device, problem, outputs, wanted[1 + _BIAS], kv_heads, wants_captured)
        dsinks = sinks.gradient(device, problem.sinks, outputs) if wanted[1 + _SINKS] else None
        return None, dq, dk, dv, None, *Problem(dq, dk, dv, problem.options, bias=dbias, sinks=dsinks)[4:], *captured

    return pullback


_BODIES = partial(_forward, reference.forward), partial(_forward, cuda.forward)
_attention = Primitive("attention", *_BODIES, _gradient, late=(Bits,))
_attention_and_lse = Primitive("attention", *_BODIES, _gradient, results=2, late=(Bits,))
backward = Primitive(
    "attention_backward", partial(_backward, reference.backward), partial(_backward, cuda.backward), late=(Bits,)
)
