"""Multiplies 16-bit activations by a quantised weight: chooses the kernel and its tiles, or widens the weight first."""

from functools import partial

from cukern._base import call_log, performance
from cukern._cuda import Gpu, ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops.gemm import cuda, tiling
from cukern._ops.gemm import weight_only_kernels as kernels
from cukern._ops.gemm.weight_only_kernels import HopperTile, Tile
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.cuda import dequantize
from cukern._ops.quantized.formats import FORMATS

# Rough costs in microseconds, fitted on an H200. Other GPUs are taken to be slower at everything alike.
_FITTED_K = 4096
# What an SM takes for a tile of int4 over _FITTED_K, by BLOCK_M and BLOCK_N.
_MMA_TILE = {(16, 32): 3.5, (16, 64): 5.0, (32, 64): 8.7, (64, 128): 29.0}
_HOPPER_TILE = {64: 18.5, 128: 25.3, 160: 28.6, 192: 32.4, 224: 36.9, 256: 42.0}  # by BLOCK_M alone
# What each row of weights adds to that in another format, and with the shortest groups.
_ROW_OF_FORMAT, _ROW_OF_SHORT_GROUPS = {"int4": 0, "int8": 0.02, "e4m3": 0.07, "e5m2": 0.07}, 0.025
_MMA_TILE_START, _MMA_RESULT_ELEMENT, _HOPPER_TILE_START, _LAUNCH = 0.5, 2.5e-4, 1.7, 2.3
_UNALIGNED_ROW = 0.01  # what hopper.cu takes to store a row of a tile if N is odd
# What an SM does in a microsecond. The multiply-adds are cuBLAS's, by mma.sync.
_BYTES, _PARTIAL_BYTES, _MULTIPLY_ADDS, _HOPPER_CLOCKS = 27_000, 15_000, 1.7e6, 1560
_MAX_SPLITS, _MAX_PARTIAL_ELEMENTS = 16, 2**24 - 1
_FEW_ROWS = 128  # Up to here, widening first takes several times as long.


def gemm(x: Array, weight: Quantized, bias: Array | None) -> Array:
    """x @ weight.T + bias, for a matrix `x` of 16-bit floats on the current GPU. `bias` has its dtype."""
    gpu, (m, k), n = runtime.current_gpu(), x.shape, weight.shape[0]
    if 0 in (m, n, k):
        return _widening_first(x, weight, bias, "the product is empty")
    if reason := kernels.unsupported_reason(x, weight):
        if m <= _FEW_ROWS and n * k >= performance.LARGE_ELEMENTS:
            performance.warn_of_cliff(
                "a quantised weight's blocks",
                f"each call dequantises all of weight, which takes several times as long, because {reason}; quantise "
                f"it by rows, or in blocks that are a multiple of {kernels.SHORTEST_GROUP} wide",
            )
        return _widening_first(x, weight, bias, reason)
    if kernels.thin_takes(x, weight):
        call_log.note("the thin weight-only kernel, because M is small")
        return kernels.multiply_thin(gpu, x, weight, bias)
    tiles: list[Tile] = [*kernels.mma_tiles(gpu), *kernels.hopper_tiles(gpu, x.dtype, weight)]
    most_splits = min(max(_MAX_PARTIAL_ELEMENTS // (m * n), 1), _MAX_SPLITS)
    cost = partial(_cost, gpu, m, weight)
    tile, splits = min(((tile, i + 1) for tile in tiles for i in range(most_splits)), key=lambda each: cost(*each))
    if _cost_of_widening_first(gpu, m, weight) < cost(tile, splits):
        return _widening_first(x, weight, bias, "with this many rows that is faster")
    call_log.note(f"the weight is widened in registers, and the scales multiply the {kernels.scaled(weight, tile)}")
    return kernels.multiply(gpu, x, weight, bias, tile, splits)


def _widening_first(x: Array, weight: Quantized, bias: Array | None, reason: str) -> Array:
    call_log.note(f"the weight is widened first, because {reason}")
    return cuda.gemm(x, dequantize(weight, x.dtype).T, bias)


def _cost(gpu: Gpu, m: int, weight: Quantized, tile: Tile, splits: int) -> float:
    (n, k), block_k = weight.shape, tile.block_k(weight.format)
    if isinstance(tile, HopperTile):
        cluster, main_loop = tile.cluster(m), _HOPPER_TILE[tile.block_m]
        start = _HOPPER_TILE_START + n % 2 * tile.block_m * _UNALIGNED_ROW
    else:
        cluster, main_loop = 1, _MMA_TILE[tile.block_m, tile.block_n]
        start = _MMA_TILE_START + tile.block_m * tile.block_n * _MMA_RESULT_ELEMENT
    has_short_groups = kernels.group_k(weight, block_k) == kernels.SHORTEST_GROUP
    main_loop += tile.block_n * (_ROW_OF_FORMAT[weight.format] + has_short_groups * _ROW_OF_SHORT_GROUPS)
    work_tiles = ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n * cluster) * splits
    waves = ceil_div(work_tiles, max(gpu.multiprocessors // cluster, 1))
    split_k = ceil_div(k, block_k * splits) * block_k
    reduction = _LAUNCH + 4 * splits * m * n / (_PARTIAL_BYTES * gpu.multiprocessors) if splits > 1 else 0
    return waves * (start + main_loop * split_k / _FITTED_K) + reduction


def _cost_of_widening_first(gpu: Gpu, m: int, weight: Quantized) -> float:
    n, k = weight.shape
    pass_over_bytes = n * k / (_BYTES * gpu.multiprocessors)
    if gpu.capability == (9, 0):
        problem = tiling.Problem(gpu.multiprocessors, 1, ((m, n),), k)
        product = problem.clocks(problem.best(may_split=True)) / _HOPPER_CLOCKS
    else:
        product = m * n * k / (_MULTIPLY_ADDS * gpu.multiprocessors)
    return _LAUNCH + (2 + 1 / FORMATS[weight.format].per_byte) * pass_over_bytes + max(product, 2 * pass_over_bytes)
