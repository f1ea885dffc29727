"""Launches kernels/gemm/hopper.cu with the epilogues of kernels/gemm/swiglu.cuh.

With `offsets`, as in hopper_grouped.py, the weights have a first axis for the groups. `row_scales` is None for ones,
or a contiguous float32 array with one value for each row.
"""

from cukern._base import FLOAT32, DType
from cukern._cuda import CHUNK_BYTES, Gpu, ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops.gemm import hopper_grouped, operands
from cukern._ops.gemm.hopper import SWIGLU_BLOCK_N, WARP_ROWS


def unsupported_reason(gpu: Gpu, dtype: DType, rows: int, hidden: int, k: int, groups: int = 1) -> str | None:
    """Why these epilogues cannot take a layer from `k` columns to `hidden`, or None if they can."""
    if hidden * dtype.itemsize % CHUNK_BYTES:
        return "the hidden layer's rows are not a multiple of 16 bytes"
    return hopper_grouped.unsupported_reason(gpu, dtype, rows, 2 * hidden, k, groups)


def forward(
    x: Array, gate: Array, up: Array, offsets: Array | None = None, row_scales: Array | None = None, *, save: bool
) -> tuple[Array, Array | None]:
    """silu(x @ gate.T) * (x @ up.T) * row_scales[:, None], and with `save` an array that only `backward` can read."""
    rows, hidden = len(x), gate.shape[-2]
    of_gate, of_up = operands.by_lines(gate), operands.by_lines(up)
    result = runtime.empty((rows, hidden), x.dtype)
    fragments = rows // WARP_ROWS + of_gate.shape[2] + 2, ceil_div(hidden, 16), 2, 16 * WARP_ROWS
    saved = runtime.empty(fragments, x.dtype) if save else None
    up_map = hopper_grouped.half_tiles(of_up, SWIGLU_BLOCK_N)
    hopper_grouped.launch_along_m(
        x,
        of_gate,
        offsets,
        2 * hidden,
        SWIGLU_BLOCK_N,
        "Swiglu",
        output="tma",
        out=[result],
        array=result,
        saved=saved,
        gating={"up": up_map, "row_scales": row_scales, "scale_terms": None, "hidden": hidden},
    )
    return result, saved


def backward(
    dy: Array,
    down: Array,
    saved: Array,
    offsets: Array | None = None,
    row_scales: Array | None = None,
    *,
    wants_scales: bool = False,
) -> tuple[Array, Array | None]:
    """Takes dy @ down as the gradient of what `forward` gave for these offsets and scales.

    Returns the gradients of x @ gate.T and x @ up.T, side by side, and with `wants_scales` a float32 matrix whose rows
    add up to the gradient of `row_scales`.
    """
    rows, hidden = len(dy), down.shape[-1]
    result = runtime.empty((rows, 2 * hidden), dy.dtype)
    terms = runtime.empty((ceil_div(hidden, SWIGLU_BLOCK_N), rows), FLOAT32) if wants_scales else None
    hopper_grouped.launch_along_m(
        dy,
        operands.in_either_major(down),
        offsets,
        hidden,
        SWIGLU_BLOCK_N,
        "SwigluBackward",
        output="tma",
        out=[result[:, :hidden], result[:, hidden:]],
        array=result,
        saved=saved,
        gating={"up": None, "row_scales": row_scales, "scale_terms": terms, "hidden": hidden},
    )
    return result, terms
