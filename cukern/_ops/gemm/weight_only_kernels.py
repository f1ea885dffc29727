"""Launches the kernels of kernels/gemm/weight_only/, which widen a quantised weight in registers."""

import math
from collections import namedtuple
from typing import Any, NamedTuple

from cukern._base import FLOAT32, DType
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, Gpu, Grid, Kernel, ceil_div, hopper_only, round_up, runtime
from cukern._cuda.layout import power_of_two_within
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.gemm import hopper, long_k, operands, tiling
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FORMATS

SHORTEST_GROUP = 32
_THIN_BLOCK_M, _THIN_TILE_N, _THIN_SLICE_K, _THIN_STAGES, _THIN_MAX_WARPS = 8, 16, 256, 2, 16  # as in thin.cu
_THIN_MAX_TILES = 8  # of a CTA, which keeps partial sums for each of them
_MMA_WARP_BYTES = 64  # of each row of weights, that a warp of mma.cu takes from a stage
_HOPPER_THREADS, _HOPPER_GROUP_K = 384, 128


class MmaTile(NamedTuple):
    block_m: int
    block_n: int
    warps_n: int
    warps_k: int
    stages: int
    resident_ctas: int  # that the registers must allow on an SM

    def block_k(self, format: str) -> int:
        return self.warps_k * _MMA_WARP_BYTES * FORMATS[format].per_byte

    def shared_bytes(self, format: str) -> int:
        stage = self.warps_k * _MMA_WARP_BYTES * self.block_n + 2 * self.block_m * self.block_k(format)
        return max(self.stages * stage, 4 * self.warps_k * self.block_m * (self.block_n + 8))


class HopperTile(NamedTuple):
    block_m: int
    block_n: int = 128

    def block_k(self, format: str) -> int:
        return tiling.K_TILE_BYTES * FORMATS[format].per_byte

    def cluster(self, m: int) -> int:
        """Multicast pays only for the tall tiles. Each CTA of a pair loads half a tile of x, so M must fill one."""
        return 2 if 128 < self.block_m <= m else 1


Tile = MmaTile | HopperTile
_MMA_TILES = MmaTile(16, 64, 1, 4, 2, 2), MmaTile(32, 64, 2, 2, 4, 2), MmaTile(64, 128, 4, 2, 3, 1)
_NARROW_TILE = MmaTile(16, 32, 1, 8, 4, 1)
_HOPPER_TILES = tuple(map(HopperTile, (64, 128, 160, 192, 224, 256)))


def _kernel(name: str, fields: str, samples: list[tuple[Any, ...]], **options: Any) -> Kernel:
    """Every kernel has a variant for each dtype, format and length of a group, so only samples are listed."""
    variant = namedtuple("Variant", f"element format has_zeros group_k {fields}")  # type: ignore[misc]
    return Kernel(
        f"gemm_weight_only_{name}",
        f"kernels/gemm/weight_only/{name}.cu",
        map(variant._make, samples),
        dynamic_shared_bytes=HOPPER_SHARED_BYTES,
        open_ended=True,
        **options,
    )


THIN = _kernel("thin", "", [("float16", "int8", True, 64), ("bfloat16", "int4", False, 128)])
MMA = _kernel(
    "mma",
    " ".join(["is_ragged", *MmaTile._fields]),
    [("float16", "int4", True, 32, True, *_MMA_TILES[2]), ("bfloat16", "e4m3", False, 64, False, *_MMA_TILES[0])],
)
HOPPER = _kernel(
    "hopper",
    "block_m scaled",
    [
        ("float16", "int4", True, 32, 256, "weights"),
        ("bfloat16", "int8", False, 128, 160, "result"),
        ("bfloat16", "int4", False, 128, 64, "sums"),
    ],
    runs_on=hopper_only,
)


def unsupported_reason(x: Array, weight: Quantized) -> str | None:
    """Why no kernel can take this product, or None if mma.cu can."""
    (m, k), n = x.shape, weight.shape[0]
    if group_k(weight, SHORTEST_GROUP) < SHORTEST_GROUP:
        return f"its blocks are {weight.block[1]} wide, which is neither a whole row nor a multiple of {SHORTEST_GROUP}"
    if max(m, n, k, weight.scales.size, ceil_div(m, 16) * ceil_div(n, 32)) >= 2**29:
        return "its sizes are too large for 32-bit coordinates"
    return None


def thin_takes(x: Array, weight: Quantized) -> bool:
    """Whether the thin kernel can take this product.

    Its registers cannot hold a slice of 8-bit weights beside the scales and zeros of the shortest groups.
    """
    is_too_much = weight.format == "int8" and weight.zeros is not None and group_k(weight, 64) == SHORTEST_GROUP
    return len(x) <= _THIN_BLOCK_M and not _is_ragged(weight) and not is_too_much


def mma_tiles(gpu: Gpu) -> list[MmaTile]:
    """The tiles of mma.cu, each with as many stages as fit. int4 sets the limit, since its stages hold most of x."""

    def fitted(tile: MmaTile) -> MmaTile:
        fits = tile.shared_bytes("int4") <= gpu.shared_bytes
        return tile if fits else fitted(tile._replace(stages=tile.stages - 1))

    return [fitted(tile) for tile in (_NARROW_TILE, *_MMA_TILES)]


def hopper_tiles(gpu: Gpu, dtype: DType, weight: Quantized) -> list[HopperTile]:
    """The tiles that can take this weight. Scaling an infinity of e5m2 in two parts would make it a NaN."""
    if gpu.capability != (9, 0) or long_k.is_too_long(dtype, weight.shape[1]):
        return []
    return [tile for tile in _HOPPER_TILES if weight.format != "e5m2" or scaled(weight, tile) != "weights"]


def scaled(weight: Quantized, tile: Tile) -> str:
    """What the scales multiply. See Scaled in hopper/config.cuh."""
    if isinstance(tile, MmaTile):
        return "sums"
    if weight.block[1] >= weight.shape[1]:
        return "result"
    return "sums" if tile.block_m <= 64 and weight.block[1] % _HOPPER_GROUP_K == 0 else "weights"


def group_k(weight: Quantized, longest: int) -> int:
    """The longest run of K, up to a power of two, that never crosses from one block of scales to the next."""
    return longest if weight.block[1] >= weight.shape[1] else math.gcd(weight.block[1], longest)


def multiply_thin(gpu: Gpu, x: Array, weight: Quantized, bias: Array | None) -> Array:
    (n, k), choices = weight.shape, _choices(x, weight, _THIN_SLICE_K)
    scale_bytes = 4 * _THIN_TILE_N * (_THIN_SLICE_K // choices[-1]) * (1 + (weight.zeros is not None))
    stage_bytes = _THIN_TILE_N * _THIN_SLICE_K // FORMATS[weight.format].per_byte + round_up(scale_bytes, 128)
    # The tiles are shared out evenly, over as few waves of CTAs as the shared memory allows.
    slices, all_tiles = ceil_div(k, _THIN_SLICE_K), ceil_div(n, _THIN_TILE_N)
    ctas = gpu.multiprocessors * max(_THIN_MAX_WARPS // slices, 1)
    tiles = ceil_div(all_tiles, ctas * ceil_div(all_tiles, ctas * _THIN_MAX_TILES))
    warp_bytes = _THIN_STAGES * stage_bytes + tiles * _THIN_TILE_N * _THIN_BLOCK_M * 4
    warps = min(slices, _THIN_MAX_WARPS, power_of_two_within(gpu.shared_bytes // warp_bytes))
    result = _Result(x, n, bias, splits=1)
    THIN.launch(
        Grid(ceil_div(all_tiles, tiles), 32 * warps, shared_bytes=warps * warp_bytes, pdl=True),
        choices,
        x=_rows(x),
        weights=_rows(weight.values),
        scales=_scales(weight),
        result=result.fields,
        tiles=tiles,
    )
    return result.finish()


def multiply(gpu: Gpu, x: Array, weight: Quantized, bias: Array | None, tile: Tile, splits: int) -> Array:
    """Multiplies with the kernel that `tile` belongs to, and splits K into at most `splits` parts."""
    n, k = weight.shape
    all_k_tiles = ceil_div(k, tile.block_k(weight.format))
    k_tiles = ceil_div(all_k_tiles, splits)
    splits = ceil_div(all_k_tiles, k_tiles)
    result = _Result(x, n, bias, splits)
    fields = {"scales": _scales(weight), "result": result.fields}
    if isinstance(tile, MmaTile):
        _launch_mma(x, weight, tile, splits, k_tiles, fields)
    else:
        _launch_hopper(gpu, x, weight, tile, splits, k_tiles, fields)
    return result.finish()


def _launch_mma(x: Array, weight: Quantized, tile: MmaTile, splits: int, k_tiles: int, fields: dict[str, Any]) -> None:
    m_tiles = ceil_div(len(x), tile.block_m)
    blocks = m_tiles * splits * ceil_div(weight.shape[0], tile.block_n)
    MMA.launch(
        Grid(blocks, 32 * tile.warps_n * tile.warps_k, shared_bytes=tile.shared_bytes(weight.format), pdl=True),
        (*_choices(x, weight, tile.block_k(weight.format) // tile.warps_k), _is_ragged(weight), *tile),
        x=_rows(x),
        weights=_rows(weight.values),
        m_tiles=m_tiles,
        splits=splits,
        k_tiles=k_tiles,
        **fields,
    )


def _launch_hopper(
    gpu: Gpu, x: Array, weight: Quantized, tile: HopperTile, splits: int, k_tiles: int, fields: dict[str, Any]
) -> None:
    m, n, cluster = len(x), weight.shape[0], tile.cluster(len(x))
    tiles = ceil_div(n, tile.block_n * cluster) * ceil_div(m, tile.block_m)
    transposed = tiling.Tiling(tile.block_m, cluster, tiles, splits, k_tiles)
    x_rows = min(round_up(m, 8), tile.block_m)  # TMA is slow to zero-fill, so a short x gets a short box.
    HOPPER.launch(
        Grid(min(tiles * splits, gpu.multiprocessors // cluster) * cluster, _HOPPER_THREADS, cluster, pdl=True),
        (*_choices(x, weight, _HOPPER_GROUP_K), tile.block_m, scaled(weight, tile)),
        x=operands.by_lines(x).with_box(x_rows // cluster),
        weights=operands.by_lines(weight.values).with_box(tile.block_n),
        schedule=tiling.schedule(transposed, [(0, 0, n, m)], outer=1, inner=1),
        x_rows=x_rows,
        **fields,
    )


class _Result:
    """The arrays that a kernel writes, and the sum of its splits. See result.cuh."""

    def __init__(self, x: Array, n: int, bias: Array | None, splits: int) -> None:
        m, self._bias = len(x), None if bias is None else memory.contiguous(bias)
        self._result, self._partials = runtime.empty((m, n), x.dtype), None
        self.fields = {"data": self._result, "bias": self._bias, "m": m, "n": n, "padded_n": 0}
        if splits > 1:
            self._partials = runtime.empty((splits, 1, m, round_up(n, 8)), FLOAT32)
            self.fields |= {"data": self._partials, "bias": None, "padded_n": self._partials.shape[-1]}

    def finish(self) -> Array:
        if self._partials is not None:
            split_k = tiling.Tiling(block_n=1, cluster=1, tiles=1, splits=len(self._partials), k_tiles=1)
            hopper.sum_splits(split_k, self._partials, self._bias, self._result)
        return self._result


def _is_ragged(weight: Quantized) -> bool:
    """Whether a row ends within a chunk."""
    return weight.shape[1] % (CHUNK_BYTES * FORMATS[weight.format].per_byte) != 0


def _choices(x: Array, weight: Quantized, longest_group: int) -> tuple[str, str, bool, int]:
    return x.dtype.name, weight.format, weight.zeros is not None, group_k(weight, longest_group)


def _rows(x: Array) -> dict[str, Any]:
    """`x`, or a copy, as the kernels' Rows."""
    x = operands.by_lines(x).array
    return {"data": x, "stride": x.strides[0] if len(x) > 1 else 0}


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
