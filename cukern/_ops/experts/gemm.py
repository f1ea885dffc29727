"""Chooses the kernel for a grouped GEMM, and launches those that every GPU has.

The operands have one float dtype. `offsets` are contiguous int32 that start at 0 and rise to at most the rows.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cukern._base import FLOAT64, HALF_NAMES, call_log, compute_dtype, performance
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, broadcast_strides, ceil_div, round_up, runtime
from cukern._cuda.layout import is_column_major
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.experts import thin
from cukern._ops.gemm import hopper_grouped, long_k
from cukern._ops.reduce.primitive import sum_to

_MMA_BLOCK, _FLOAT64_BLOCK = 128, 64  # BLOCK_M and BLOCK_N
# Split-K fills the GPU with parts of at least _SHORTEST_SPLIT rows. A few parts would not pay for their sum.
_CTAS_PER_SM, _SHORTEST_SPLIT, _FEWEST_SPLITS = 2, 256, 4


class _Variant(NamedTuple):
    element: str
    a_major: str
    b_major: str


MMA = Kernel(
    "grouped_gemm_mma",
    "kernels/experts/gemm_mma.cu",
    [
        _Variant(element, *majors)
        for element in (*HALF_NAMES, "float32")
        for majors in (("K", "K"), ("K", "MN"), ("MN", "MN"))
    ],
    dynamic_shared_bytes=48 * 1024,
)
FMA = Kernel("grouped_gemm_float64", "kernels/experts/gemm_float64.cu")


def along_m(a: Array, b: Array, offsets: Array) -> Array:
    """result[rows of e] = a[rows of e] @ b[e]. The rows past the last offset may be left unwritten."""
    (m, k), (groups, _, n) = a.shape, b.shape
    if thin.takes(m, a, b.swapaxes(1, 2)):
        call_log.note("the thin kernel, because the groups have few rows")
        return thin.gemm(a, b.swapaxes(1, 2), offsets)
    if _is_for_hopper(a, n, k, groups):
        return hopper_grouped.gemm(a, b, offsets)
    return _portable((m, n), a, b.swapaxes(1, 2), offsets, 0)


def along_k(a: Array, b: Array, offsets: Array) -> Array:
    """result[e] = a[rows of e].T @ b[rows of e]."""
    shape = len(offsets) - 1, a.shape[1], b.shape[1]
    if (splits := _splits(a, *shape)) > 1:
        call_log.note("the portable kernel with split-K, because the groups are long")
        partials = _portable((shape[0] * splits, *shape[1:]), a.T, b.T, offsets, splits)
        by_group = partials.reshape(shape[0], splits, *shape[1:])
        return sum_to(by_group, (shape[0], 1, *shape[1:]), a.dtype).reshape(shape)
    if _is_for_hopper(a, *shape[1:], shape[0]):
        return hopper_grouped.weight_gradient(a, b, offsets)
    return _portable(shape, a.T, b.T, offsets, 1)


def _splits(rows: Array, groups: int, m: int, n: int) -> int:
    """Groups are cut along K if most SMs would be idle, or if their mean length is too much for one accumulator."""
    if not groups * m * n:
        return 1
    mean, tiles = len(rows) // groups, groups * ceil_div(m, _MMA_BLOCK) * ceil_div(n, _MMA_BLOCK)
    filling = min(_CTAS_PER_SM * runtime.current_gpu().multiprocessors // tiles, mean // _SHORTEST_SPLIT)
    splits = filling if filling >= _FEWEST_SPLITS else 1
    while long_k.is_too_long(rows.dtype, mean // splits):
        splits *= 2
    return splits


def weight_gradient(
    dy: Array, x: Array, offsets: Array, by_columns: bool, product: Callable[..., Array] = along_k
) -> Array:
    """dy[rows of e].T @ x[rows of e], in the major of the weights, so that it needs no transposed copy."""
    return product(x, dy, offsets).swapaxes(1, 2) if by_columns else product(dy, x, offsets)


def _is_for_hopper(rows: Array, n: int, k: int, groups: int) -> bool:
    if not len(rows) * n * k * groups:
        return False
    reason = hopper_grouped.unsupported_reason(runtime.current_gpu(), rows.dtype, len(rows), n, k, groups)
    call_log.note(f"the portable kernel, because {reason}" if reason else "the Hopper kernel")
    return not reason


def _portable(shape: tuple[int, ...], a: Array, b: Array, offsets: Array, splits: int) -> Array:
    """D = A B^T, grouped along M if `splits` is 0, and otherwise along K. Split-K leaves unrounded parts."""
    (m, k), n, groups, is_along_k = a.shape, shape[-1], len(offsets) - 1, splits > 0
    if not math.prod(shape) * groups:
        return runtime.empty(shape, a.dtype)
    variant: tuple[str, ...] = ()
    if a.dtype == FLOAT64:
        _warn_of_float64(m * n * k)
        kernel, block, threads, padded = FMA, _FLOAT64_BLOCK, 256, n
    else:
        b_is_mn_major = is_along_k or is_column_major(b)
        a, b = _in_chunks(a, is_along_k), _in_chunks(b, b_is_mn_major)
        variant = _Variant(a.dtype.name, *("MN" if each else "K" for each in (is_along_k, b_is_mn_major)))
        kernel, block, threads, padded = MMA, _MMA_BLOCK, 64 * a.itemsize, round_up(n, CHUNK_BYTES // a.itemsize)
    result = runtime.empty((*shape[:-1], padded), compute_dtype(a.dtype) if splits > 1 else a.dtype)
    slots = groups * splits * ceil_div(m, block) if is_along_k else m // block + groups
    group_stride, row_stride, _ = (0, *result.strides)[-3:]
    kernel.launch(
        Grid(slots * ceil_div(n, block), threads, pdl=True),
        variant,
        a=_operand(a),
        b=_operand(b),
        result={"data": result, "batch_stride": group_stride, "row_stride": row_stride, "head_stride": 0, "columns": n},
        schedule={"offsets": offsets, "groups": groups, "m": m, "n": n, "k": k, "slots": slots, "splits": splits},
    )
    return result if padded == n else memory.copy(result[..., :n])


def _warn_of_float64(multiply_adds: int) -> None:
    if multiply_adds >= performance.LARGE_MULTIPLY_ADDS:
        performance.warn_of_cliff(
            "a grouped GEMM in float64",
            "a grouped product in float64 does not use the tensor cores, and is several times slower than one in "
            "float32; cast the arguments with ck.astype",
        )


def _operand(x: Array) -> dict[str, Any]:
    group, mn, k = broadcast_strides(x, (1, 1, 1))
    return {"data": x, "group_stride": group, "mn_stride": mn, "k_stride": k}


def _in_chunks(x: Array, is_mn_major: bool) -> Array:
    """An (..., MN, K) operand that cp.async can read, or a copy that is padded with zeros."""
    if is_mn_major:
        return _in_chunks(x.swapaxes(-1, -2), False).swapaxes(-1, -2)
    if not x.size or memory.has_whole_chunks(x):
        return x
    call_log.note("an operand is copied first: its lines must be contiguous, aligned multiples of 16 bytes")
    return memory.zero_padded_copy(x, CHUNK_BYTES // x.itemsize)[..., : x.shape[-1]]
