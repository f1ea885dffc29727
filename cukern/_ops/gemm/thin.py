"""Launches kernels/gemm/thin.cu, for a GEMM with a small M, such as a few tokens times a layer's weight."""

import math
from typing import Any

from cukern._base import HALF_NAMES
from cukern._cuda import CHUNK_BYTES, Gpu, Grid, Kernel, broadcast_strides, ceil_div, hopper_only, power_of_two
from cukern._cuda.layout import power_of_two_within
from cukern._dispatch import Array
from cukern._ops import memory

BLOCK_N, _WARP_K, _MAX_WARPS = 16, 128, 16  # as in thin.cuh
_WARPS_PER_SM = 16  # that its registers allow
# Rough times, in units of what a CTA takes for one element of K: to start a CTA, and for the wgmma kernel to finish a
# small GEMM. For M <= 16 that kernel takes longer, and one more unit for every _ELEMENTS_READ elements of B.
_CTA_START, _SMALL_GEMM, _ONE_TILE_GEMM, _ELEMENTS_READ = 256, 5500, 8500, 1400

KERNEL = Kernel(
    "gemm_thin",
    "kernels/gemm/thin.cu",
    element=HALF_NAMES,
    block_m=(8, 16),
    dynamic_shared_bytes=_MAX_WARPS * 16 * (BLOCK_N + 4) * 4,
    runs_on=hopper_only,
)


def is_faster(multiprocessors: int, m: int, n: int, k: int) -> bool:
    """Whether this kernel beats the wgmma one, by a model fitted on an H200."""
    m_tiles = ceil_div(m, 16)
    waves = ceil_div(m_tiles * ceil_div(n, BLOCK_N), multiprocessors)
    other = _SMALL_GEMM if m_tiles > 1 else _ONE_TILE_GEMM + n * k // _ELEMENTS_READ
    return waves * (k + _CTA_START) <= other


def takes(gpu: Gpu, a: Array, b: Array) -> bool:
    """Whether this kernel can multiply 16-bit operands with no empty axis, and is the faster one for them."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    is_batched = math.prod(a.shape[:-2] + b.shape[:-2]) > 1
    is_readable = memory.has_whole_chunks(a) and memory.has_whole_chunks(b.swapaxes(-1, -2))
    return not is_batched and is_readable and is_faster(gpu.multiprocessors, m, n, k)


def gemm(gpu: Gpu, a: Array, b: Array, bias: Array | None, result: Array) -> None:
    """Sets the contiguous `result` to a @ b + bias."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    block_m = 8 if m <= 8 else 16
    m_tiles = ceil_div(m, block_m)
    KERNEL.launch(
        grid(gpu, m_tiles * ceil_div(n, BLOCK_N), k),
        (a.dtype.name, block_m),
        a=_operand(a, -2),
        b=_operand(b, -1),
        result=result,
        bias=None if bias is None else memory.contiguous(bias),
        chunks=k * a.itemsize // CHUNK_BYTES,
        m_tiles=m_tiles,
    )


def grid(gpu: Gpu, blocks: int, k: int, waves: int = 1) -> Grid:
    """The grid of a kernel built on thin.cuh. Each CTA splits K over enough warps to fill the GPU `waves` times."""
    fitting = power_of_two_within(max(waves * gpu.multiprocessors * _WARPS_PER_SM // blocks, 2))
    warps = min(power_of_two(ceil_div(k, _WARP_K), _MAX_WARPS), fitting)
    return Grid(blocks, 32 * warps, shared_bytes=KERNEL.dynamic_shared_bytes * warps // _MAX_WARPS, pdl=True)


def _operand(x: Array, axis: int) -> dict[str, Any]:
    """The kernel's struct Operand. `axis` is that of M or N."""
    return {"data": x, "stride": broadcast_strides(x)[axis] // CHUNK_BYTES, "count": x.shape[axis]}
