"""Launches kernels/experts/gemm_thin.cu, for groups of a few rows. `weights` are (groups, N, K)."""

from cukern._base import HALF_NAMES, float_name
from cukern._cuda import CHUNK_BYTES, Kernel, ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops.gemm import thin
from cukern._ops.memory import has_whole_chunks

# With more rows in a group, the tiled kernels are faster. Hopper's takes over sooner.
_MOST_MEAN_ROWS, _MOST_MEAN_ROWS_ON_HOPPER = 16, 8
_WAVES = 8  # Many CTAs have no rows, and short ones even out the rest.
_MOST_GROUPS = 1024  # Each CTA goes through the offsets.

KERNEL = Kernel(
    "grouped_gemm_thin",
    "kernels/experts/gemm_thin.cu",
    element=HALF_NAMES,
    block_m=(8, 16),
    dynamic_shared_bytes=thin.KERNEL.dynamic_shared_bytes,
)


def takes(rows: int, x: Array, weights: Array) -> bool:
    """Whether this kernel can multiply `rows` rows that come from `x`, and is the fastest for them."""
    if not (rows and weights.size and float_name(x.dtype) in HALF_NAMES and len(weights) <= _MOST_GROUPS):
        return False
    most = _MOST_MEAN_ROWS_ON_HOPPER if runtime.current_gpu().capability == (9, 0) else _MOST_MEAN_ROWS
    return rows <= most * len(weights) and has_whole_chunks(x) and has_whole_chunks(weights)


def gemm(x: Array, weights: Array, offsets: Array) -> Array:
    result = runtime.empty((len(x), weights.shape[1]), x.dtype)
    _launch(len(x), x, weights, offsets, result=result, hidden=None, pair_of_row=None, top_k=1)
    return result


def swiglu(x: Array, gate_up: Array, offsets: Array, pair_of_row: Array, *, save: bool) -> tuple[Array, Array | None]:
    """The first layer of a mixture of experts, straight from the tokens: its result, and SwiGLU's input if saved."""
    rows, n = len(pair_of_row), gate_up.shape[1]
    hidden, saved = runtime.empty((rows, n // 2), x.dtype), runtime.empty((rows, n), x.dtype) if save else None
    _launch(rows, x, gate_up, offsets, result=saved, hidden=hidden, pair_of_row=pair_of_row, top_k=rows // len(x))
    return hidden, saved


def _launch(rows: int, x: Array, weights: Array, offsets: Array, **fields: Array) -> None:
    groups, n, k = weights.shape
    occupied = min(groups, rows)
    block_m = 8 if rows <= 4 * occupied else 16
    slots = (rows + (block_m - 1) * occupied) // block_m
    blocks = slots * ceil_div(n, thin.BLOCK_N)
    KERNEL.launch(
        thin.grid(runtime.current_gpu(), blocks, k, _WAVES),
        (x.dtype.name, block_m),
        a=x,
        b=weights,
        a_stride=x.strides[0] // CHUNK_BYTES,
        b_stride=weights.strides[1] // CHUNK_BYTES,
        group_stride=weights.strides[0] // CHUNK_BYTES,
        offsets=offsets,
        slots=slots,
        groups=groups,
        n=n,
        chunks=k * x.itemsize // CHUNK_BYTES,
        **fields,
    )
