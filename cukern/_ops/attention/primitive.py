"""Dispatches attention's two passes, and joins them by the gradient rule."""

from collections.abc import Sequence
from typing import Any

from cukern import _arrays
from cukern._arrays import Array
from cukern._ops import memory
from cukern._ops.attention import cuda, reference
from cukern._ops.attention.problem import Outputs, Problem
from cukern._primitive import Primitive
from cukern._tape import Pullback, Traced

_untraced = Primitive("attention", reference.forward, cuda.forward)
backward = Primitive("attention_backward", reference.backward, cuda.backward)


def _gradient(wanted: list[bool], result: tuple[Array, Array], *fields: Any) -> Pullback:
    problem, (out, lse), wants_dbias = Problem(*fields), result, wanted[-1]

    def pullback(cotangents: Sequence[Array | None]) -> tuple[Array | None, ...]:
        device, (dout, dlse) = _arrays.location(out), cotangents
        if dout is None:
            dout = memory.full(out.shape, 0, out.dtype, device)
        dq, dk, dv, dbias = backward(device, problem, Outputs(out, lse, dout, dlse), wants_dbias)
        return dq, dk, dv, None, None, None, None, dbias

    return pullback


# It takes a problem's fields, because the tape looks for traced arrays among the arguments themselves.
_traced = Primitive(
    "attention",
    lambda *fields: reference.forward(Problem(*fields)),
    lambda *fields: cuda.forward(Problem(*fields)),
    _gradient,
    results=2,
)


def forward(device: int | None, problem: Problem) -> tuple[Array, Array]:
    """The output, and the LSE if the options ask for it."""
    q, k, v, options, _, _, _, bias = problem
    if isinstance(q, Traced) or isinstance(k, Traced) or isinstance(v, Traced) or isinstance(bias, Traced):
        # The backward pass needs the LSE.
        out, lse = _traced(device, *problem._replace(options=options._replace(return_lse=True)))
    else:
        out, lse = _untraced(device, problem)
    return out, lse
