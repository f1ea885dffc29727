"""The sum of the ranks' terms, with the same bits on the host and on a GPU."""

import math
from collections.abc import Sequence

from cukern._base import compute_dtype
from cukern._cuda import CHUNK_BYTES, Axis, Grid, Kernel, ceil_div, layout
from cukern._dispatch import Array, placement, planned
from cukern._ops import memory
from cukern._ops.elementwise.cuda import Call
from cukern._ops.elementwise.primitive import run

_THREADS = 128
_ELEMENTS = "float16", "bfloat16", "float32"
KERNEL = Kernel("sum_terms", "kernels/dist/sum_terms.cu", element=_ELEMENTS)


@planned
def sum_in_order(*terms: Array, divisor: int = 1) -> Array:
    """Adds the terms from left to right, in their dtype. 16-bit floats are added in float32 and rounded once."""
    if len(terms) == 1 and divisor == 1:
        return memory.copy(terms[0])
    result = placement.empty(terms[0].shape, terms[0].dtype, placement.location(terms[0]))
    sum_into(result, terms, divisor)
    return result


def sum_into(result: Array, terms: Sequence[Array], divisor: int = 1) -> None:
    """The same for two or more terms, and a contiguous `result`. Floats may be divided before they are rounded."""
    shape, dtype, device = result.shape, result.dtype, placement.location(result)
    if device is not None and _in_one_pass(result, terms, divisor):
        return
    total, wide = terms[0], compute_dtype(dtype)
    steps = [("add", term) for term in terms[1:]] + [("divide", float(divisor))] * (divisor > 1)
    running = result if wide == dtype or len(steps) == 1 else placement.empty(shape, wide, device)
    for count, (op, operand) in enumerate(steps, 1):
        out = result if count == len(steps) else running
        total = run(Call(op, shape, wide, out.dtype), device, total, operand, out=out)


def _in_one_pass(result: Array, terms: Sequence[Array], divisor: int) -> bool:
    """Runs the kernel if it takes these terms. Their GPU must be current."""
    element, count = result.dtype.name, len(terms)
    axes = layout.merged(layout.axes_of(result.shape, *(x.strides for x in terms)))
    if element not in _ELEMENTS or count > KERNEL.params.length("terms") or not result.size or len(axes) not in (1, 2):
        return False
    *_, rows, row = Axis(1, (0,) * count), *axes
    skipped, *others = {x.data.ptr % CHUNK_BYTES for x in terms}
    if others or set(row.strides) != {result.itemsize} or math.gcd(*rows.strides) % CHUNK_BYTES:
        return False
    row_chunks = ceil_div(skipped + row.size * result.itemsize, CHUNK_BYTES)
    KERNEL.launch(
        Grid.covering(rows.size * row_chunks, _THREADS),
        element,
        result=result,
        rows=rows.size,
        columns=row.size,
        row_chunks=row_chunks,
        skipped_columns=skipped // result.itemsize,
        count=count,
        divisor=divisor,
        terms=[{"data": x, "row_stride": stride // CHUNK_BYTES} for x, stride in zip(terms, rows.strides, strict=True)],
    )
    return True
