"""Chooses and launches the kernels of kernels/quantize/."""

import math
from typing import Any, NamedTuple

from cukern._base import FLOAT32, FLOAT_NAMES, HALF_NAMES, UINT32, DType, call_log
from cukern._cuda import Grid, Kernel, broadcast_strides, ceil_div, layout, power_of_two, runtime
from cukern._dispatch import Array, Shape, placement
from cukern._ops import memory
from cukern._ops.quantized import array
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FORMATS, Block

# These are as in the kernels.
_VECTOR, _TILE, _TILE_THREADS, _THREADS = 8, 128, 256, 128
_MAX_LANES, _STRIP_ROWS = 512, 8
_WIDEST_FOR_A_TEAM = 2**17  # A wider block is shared among CTAs, since there may be too few to fill the GPU.
_WIDE_BLOCK = 256  # In a block of 16-bit floats that is wider than this, a thread holds 8 vectors and not 4.


class _RowsVariant(NamedTuple):
    element: str
    held: int


_SOURCES = *HALF_NAMES, "float32"
_ROWS_VARIANTS = [*(_RowsVariant(name, 4) for name in _SOURCES), *(_RowsVariant(name, 8) for name in HALF_NAMES)]
ROWS = Kernel("quantize_rows", "kernels/quantize/rows.cu", _ROWS_VARIANTS)
TILES = Kernel("quantize_tiles", "kernels/quantize/tiles.cu", element=_SOURCES, transposes=(False, True))
ANY_BLOCK = Kernel("quantize_any_block", "kernels/quantize/any_block.cu", element=_SOURCES, encodes=(False, True))
DEQUANTIZE = Kernel("dequantize", "kernels/quantize/dequantize.cu", element=FLOAT_NAMES, vectors=(False, True))


def quantize(x: Array, format: str, block: Block) -> Quantized:
    q = array.empty(x.shape, format, block, placement.location(x))
    if x.size == 0:
        return q
    x, (height, width) = _readable(x), _clamped_block(block, x.shape)
    if block == (_TILE, _TILE) or (block == (1, _TILE) and x.shape[-2] >= _TILE):
        _launch_tiles(x, q, None)
    elif height == 1 and width <= _WIDEST_FOR_A_TEAM and _is_whole_vectors(width, x.shape):
        _launch_rows(x, q, width)
    else:
        call_log.note("two passes, because the block is neither (128, 128) nor a run of whole vectors in one row")
        _launch_any_block(x, q, height, width)
    return q


def quantize_both_ways(x: Array, block: Block, plain: bool, transposed: bool) -> tuple[Any, Any]:
    """A matrix and its transpose in e4m3, or None for one that is not wanted. `block` is (1, 128) or (128, 128)."""
    if layout.is_column_major(x):
        return quantize_both_ways(x.T, block, transposed, plain)[::-1]
    if not transposed:
        return quantize(x, "e4m3", block) if plain else None, None
    device = placement.location(x)
    q = array.empty(x.shape, "e4m3", block, device) if plain else None
    q_transposed = array.empty(x.shape[::-1], "e4m3", block, device)
    if x.size:
        _launch_tiles(_readable(x), q, q_transposed)
    return q, q_transposed


def dequantize(q: Quantized, dtype: DType) -> Array:
    result = runtime.empty(q.shape, dtype)
    if result.size == 0:
        return result
    (rows, columns), (height, width) = q.shape[-2:], _clamped_block(q.block, q.shape)
    parts = {"values": q.values, "scales": q.scales, "zeros": q.zeros}
    strides = {name: (0,) * len(q.shape) if x is None else broadcast_strides(x) for name, x in parts.items()}
    vectors = (
        columns % _VECTOR == 0
        and _is_whole_vectors(width, q.shape)
        and memory.has_aligned_rows(q.values, _VECTOR // FORMATS[q.format].per_byte)
    )
    strips = _cells(q.shape, _STRIP_ROWS, _VECTOR if vectors else 1)
    DEQUANTIZE.launch(
        Grid.covering(strips["count"], _THREADS, pdl=True),
        (dtype.name, vectors),
        result=result,
        **{name: {"data": x, "strides": strides[name][-2:]} for name, x in parts.items()},
        batches=layout.merged(layout.axes_of(q.shape[:-2], *(each[:-2] for each in strides.values()))),
        strips=strips,
        rows=rows,
        columns=columns,
        block_rows=height,
        block_columns=width,
        format=q.format,
    )
    return result


def _launch_rows(x: Array, q: Quantized, width: int) -> None:
    held = 8 if x.itemsize == 2 and width > _WIDE_BLOCK else 4
    blocks, lanes = _cells(x.shape, 1, width), power_of_two(ceil_div(width, held * _VECTOR), _MAX_LANES)
    grid = Grid.covering(blocks["count"] * lanes, layout.block_threads(lanes, _THREADS), pdl=True)
    ROWS.launch(grid, (x.dtype.name, held), **_fields(x, q), blocks=blocks, block_columns=width, lanes=lanes)


def _launch_tiles(x: Array, q: Any, transposed: Any) -> None:
    tiles = _cells(x.shape, _TILE, _TILE)
    TILES.launch(
        Grid(tiles["count"], _TILE_THREADS, pdl=True),
        (x.dtype.name, transposed is not None),
        **_fields(x, q or transposed) | {"q": _target(q)},
        transposed=_target(transposed),
        tiles=tiles,
        is_square=(q or transposed).block[0] == _TILE,
    )


def _launch_any_block(x: Array, q: Quantized, height: int, width: int) -> None:
    amaxes = memory.full(q.scales.shape, 0, UINT32, placement.location(x))
    strips = _cells(x.shape, _STRIP_ROWS, _VECTOR)
    for encodes in False, True:
        ANY_BLOCK.launch(
            Grid.covering(strips["count"], _THREADS),
            (x.dtype.name, encodes),
            **_fields(x, q),
            amaxes=amaxes,
            strips=strips,
            block_rows=height,
            block_columns=width,
            blocks_down=amaxes.shape[-2],
            blocks_across=amaxes.shape[-1],
        )


def _readable(x: Array) -> Array:
    """`x`, or a copy, as the kernels' Source."""
    dtype, columns = x.dtype if x.itemsize <= 4 else FLOAT32, x.shape[-1]
    if dtype == x.dtype and columns % _VECTOR == 0 and memory.has_aligned_rows(x):
        return x
    call_log.note("x is copied first: the kernels read aligned rows, a multiple of 8 long, of floats up to 32 bits")
    return memory.zero_padded_copy(x, _VECTOR, dtype)[..., :columns]


def _is_whole_vectors(width: int, shape: Shape) -> bool:
    """Whether no vector lies in two blocks."""
    return width % _VECTOR == 0 or width == shape[-1]


def _clamped_block(block: Block, shape: Shape) -> Block:
    return min(block[0], shape[-2]), min(block[1], shape[-1])


def _cells(shape: Shape, height: int, width: int) -> dict[str, int]:
    *_, down, across = grid = array.scales_shape(shape, (height, width))
    return {"down": down, "across": across, "count": math.prod(grid)}


def _fields(x: Array, q: Quantized) -> dict[str, Any]:
    """The fields of Params that all the quantising kernels have."""
    *batch_strides, row_stride, _ = broadcast_strides(x)
    batches = layout.merged(layout.axes_of(x.shape[:-2], batch_strides))
    source = {"data": x, "batches": batches, "row_stride": row_stride, "rows": x.shape[-2], "columns": x.shape[-1]}
    return {"x": source, "q": _target(q), "format": q.format, "largest": FORMATS[q.format].largest}


def _target(q: Quantized | None) -> dict[str, Any] | None:
    if q is None:
        return None
    values, scales = (x.reshape(-1, *x.shape[-2:]) for x in (q.values, q.scales))
    strides = {"matrix_stride": values.strides[0], "row_stride": values.strides[1], "scale_strides": scales.strides}
    return {"values": values, "scales": scales, **strides}
