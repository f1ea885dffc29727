"""Launches the kernels of kernels/gemm/weight_only/, which widen a quantised weight in registers."""

import math
from typing import Any, NamedTuple

from cukern._base import FLOAT32, call_log
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, Gpu, Grid, Kernel, TensorMap, ceil_div, hopper_only, runtime
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.gemm import hopper, tiling
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FLOAT8_NAMES, FORMATS

_SHORTEST_GROUP = 32
_WARP_BYTES = 64  # of each row of weights, that a warp of mma.cu takes from a stage
HOPPER_BLOCK_N, HOPPER_X_K, _HOPPER_THREADS = 128, 128, 384  # as in hopper.cu


class MmaTile(NamedTuple):
    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    stages: int
    resident_ctas: int  # on each SM

    def block_k(self, format: str) -> int:
        return self.warps_k * _WARP_BYTES * FORMATS[format].per_byte

    def shared_bytes(self, format: str) -> int:
        stage = self.warps_k * _WARP_BYTES * self.block_n + 2 * self.block_m * self.block_k(format)
        return max(self.stages * stage, 4 * self.warps_k * self.block_m * (self.block_n + 8))


class MmaVariant(NamedTuple):
    element: str
    format: str
    has_zeros: bool
    group_k: int
    is_ragged: bool  # whether a row ends within a chunk
    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    stages: int
    resident_ctas: int


class HopperTile(NamedTuple):
    block_m: int
    x_stages: int
    weight_stages: int
    ping_pong: bool


class HopperVariant(NamedTuple):
    element: str
    format: str
    has_zeros: bool
    group_k: int
    block_m: int
    x_stages: int
    weight_stages: int
    ping_pong: bool


MMA = Kernel(
    "gemm_weight_only_mma",
    "kernels/gemm/weight_only/mma.cu",
    [MmaVariant("bfloat16", "int4", False, 128, False, 16, 64, 2, 4, 3, 2)],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    open_ended=True,
)
HOPPER = Kernel(
    "gemm_weight_only_hopper",
    "kernels/gemm/weight_only/hopper.cu",
    [HopperVariant("bfloat16", "int4", False, 128, 128, 5, 4, False)],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    open_ended=True,
    runs_on=hopper_only,
)


def unsupported_reason(x: Array, weight: Quantized) -> str | None:
    """Why neither kernel can take this product, or None if mma.cu can."""
    (m, k), n = x.shape, weight.shape[0]
    if group_k(weight, _SHORTEST_GROUP) < _SHORTEST_GROUP:
        return f"its blocks are {weight.block[1]} wide, which is neither a whole row nor a multiple of {_SHORTEST_GROUP}"
    if max(m, n, k, weight.scales.size, ceil_div(m, 8) * ceil_div(n, 16)) >= 2**29:
        return "its sizes are too large for 32-bit coordinates"
    return None


def hopper_takes(gpu: Gpu, weight: Quantized) -> bool:
    """TMA copies pairs of bytes, and the byte after a row of floats could be a NaN."""
    return gpu.capability == (9, 0) and not (weight.format in FLOAT8_NAMES and weight.shape[1] % 2)


def group_k(weight: Quantized, longest: int) -> int:
    """The longest run of K, up to a power of two, that never crosses from one block of scales to the next."""
    return longest if weight.block[1] >= weight.shape[1] else math.gcd(weight.block[1], longest)


def by_mma(x: Array, weight: Quantized, bias: Array | None, tile: MmaTile, splits: int) -> Array:
    (m, k), n, per_byte = x.shape, weight.shape[0], FORMATS[weight.format].per_byte
    x, values = _with_aligned_rows(x), _with_aligned_rows(weight.values)
    k_tiles, splits = _split(ceil_div(k, tile.block_k(weight.format)), splits)
    m_tiles, result = ceil_div(m, tile.block_m), _Result(x, n, bias, splits)
    blocks, threads = m_tiles * splits * ceil_div(n, tile.block_n), 32 * tile.warps_n * tile.warps_k
    MMA.launch(
        Grid(blocks, threads, shared_bytes=tile.shared_bytes(weight.format), pdl=True),
        (*_choices(x, weight, _WARP_BYTES * per_byte), k % (CHUNK_BYTES * per_byte) != 0, *tile),
        x={"data": x, "stride": _row_stride(x)},
        weights={"data": values, "stride": _row_stride(values)},
        scales=_scales(weight),
        result=result.fields,
        m_tiles=m_tiles,
        splits=splits,
        k_tiles=k_tiles,
    )
    return result.finish()


def by_wgmma(
    gpu: Gpu, x: Array, weight: Quantized, bias: Array | None, tile: HopperTile, cluster: int, splits: int
) -> Array:
    """With clusters of 2, M must fill a tile."""
    (m, k), n = x.shape, weight.shape[0]
    x, values = _with_aligned_rows(x), _with_aligned_rows(weight.values)
    k_tiles, splits = _split(ceil_div(k, HOPPER_X_K * FORMATS[weight.format].per_byte), splits)
    tiles = ceil_div(n, HOPPER_BLOCK_N * cluster) * ceil_div(m, tile.block_m)
    transposed = tiling.Tiling(tile.block_m, cluster, tiles, splits, k_tiles)
    x_rows = min(ceil_div(m, 8) * 8, tile.block_m)  # TMA is slow to zero-fill, so a short x gets a short box.
    result = _Result(x, n, bias, splits)
    HOPPER.launch(
        Grid(min(tiles * splits, gpu.multiprocessors // cluster) * cluster, _HOPPER_THREADS, cluster, pdl=True),
        (*_choices(x, weight, HOPPER_X_K), *tile),
        x=_tensor_map(x, x_rows // cluster),
        weights=_tensor_map(values, HOPPER_BLOCK_N),
        schedule=tiling.schedule(transposed, [(0, 0, n, m)], outer=1, inner=1),
        scales=_scales(weight),
        result=result.fields,
        x_stage_bytes=x_rows * HOPPER_X_K * x.itemsize,
    )
    return result.finish()


class _Result:
    """The arrays that a kernel writes, and the sum of its splits. See result.cuh."""

    def __init__(self, x: Array, n: int, bias: Array | None, splits: int) -> None:
        m, self._bias = len(x), None if bias is None else memory.contiguous(bias)
        self._result, self._partials = runtime.empty((m, n), x.dtype), None
        self.fields = {"data": self._result, "bias": self._bias, "m": m, "n": n, "padded_n": 0}
        if splits > 1:
            self._partials = runtime.empty((splits, 1, m, ceil_div(n, 8) * 8), FLOAT32)
            self.fields |= {"data": self._partials, "bias": None, "padded_n": self._partials.shape[-1]}

    def finish(self) -> Array:
        if self._partials is not None:
            split_k = tiling.Tiling(block_n=1, cluster=1, tiles=1, splits=len(self._partials), k_tiles=1)
            hopper.sum_splits(split_k, self._partials, self._bias, self._result)
        return self._result


def _split(k_tiles: int, splits: int) -> tuple[int, int]:
    """The K tiles of a split, and the splits that are then not empty."""
    each = ceil_div(k_tiles, splits)
    return each, ceil_div(k_tiles, each)


def _choices(x: Array, weight: Quantized, longest_group: int) -> tuple[str, str, bool, int]:
    return x.dtype.name, weight.format, weight.zeros is not None, group_k(weight, longest_group)


def _row_stride(x: Array) -> int:
    return x.strides[0] if len(x) > 1 else 0


def _with_aligned_rows(x: Array) -> Array:
    is_aligned = math.gcd(x.data.ptr, _row_stride(x)) % CHUNK_BYTES == 0 and _row_stride(x) >= 0
    if is_aligned and (x.strides[1] == x.itemsize or x.shape[1] == 1):
        return x
    call_log.note("an operand is copied first: its rows must be contiguous, and start on 16 bytes")
    return memory.padded_copy(x, x.shape)


def _tensor_map(x: Array, box_rows: int) -> TensorMap:
    """Of 16-bit elements, whatever `x` holds."""
    shape = 1, len(x), 1, ceil_div(x.shape[1] * x.itemsize, 2)
    return TensorMap(x.data.ptr, shape, (0, _row_stride(x), 0, 2), box_rows)


def _scales(weight: Quantized) -> dict[str, Any]:
    (n, k), (height, width) = weight.shape, weight.block
    parts = {"scales": _block_values(weight.scales), "zeros": _block_values(weight.zeros)}
    return parts | {"block_n": min(height, n), "block_k": min(width, k), "n": n, "k": k}


def _block_values(x: Array | None) -> dict[str, Any] | None:
    if x is None:
        return None
    n_stride, k_stride = (stride // x.itemsize * (size > 1) for size, stride in zip(x.shape, x.strides, strict=True))
    if abs(n_stride) * x.shape[0] + abs(k_stride) * x.shape[1] >= 2**31:
        return _block_values(memory.copy(x))
    return {"data": x, "n_stride": n_stride, "k_stride": k_stride}
