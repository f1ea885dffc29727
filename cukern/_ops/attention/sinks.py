"""The gradient of attention's sinks."""

import math
from functools import cache

from cukern._base import DType
from cukern._dispatch import Array, planned
from cukern._expr import graph
from cukern._expr.graph import Program
from cukern._ops import expression, memory
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.problem import Outputs


@planned
def gradient(device: int | None, sinks: Array, outputs: Outputs) -> Array:
    """The sum over all rows of exp(sink - LSE) * (dLSE - dO . O). Either of `dout` and `dlse` may be None."""
    out, lse, dout, dlse = outputs
    real, heads = lse.dtype, len(sinks)
    by_head = sinks[None, None, :, None]
    lse, dlse = _by_row(lse), 0.0 if dlse is None else _by_row(dlse)
    dots: Array = 0.0
    if dout is not None and out.size:
        operands = with_axes(out, 4), with_axes(dout, 4)
        call = expression.Call("attention_sinks", _dots(real), operands[0].shape, ((lse.shape, real),), by_rows=True)
        (dots,) = expression.run(call, device, *operands)
    program, keys = _terms(real)
    inputs = by_head, lse, dlse, dots
    call = expression.Call("attention_sinks", program, lse.shape, (((1, 1, heads, 1), real),))
    return memory.in_dtype(expression.run(call, device, *(inputs[k] for k in keys))[0][0, 0, :, 0], sinks.dtype)


def _by_row(x: Array) -> Array:
    return with_axes(x, 3).swapaxes(1, 2)[..., None]


@cache
def _dots(real: DType) -> Program:
    return graph.program([(graph.leaf(real, 0) * graph.leaf(real, 1)).reduce("add")])[0]


@cache
def _terms(real: DType) -> tuple[Program, list[int]]:
    sink, lse, dlse, dots = (graph.leaf(real, k) for k in range(4))
    share = (sink < lse).where((sink - lse).exp(), lse.isnan().where(lse, 1))  # a saturated sink may exceed the LSE
    return graph.program([lse.equal(-math.inf).where(0, share * (dlse - dots))])
