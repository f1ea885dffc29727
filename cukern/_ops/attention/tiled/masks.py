"""Describes a mask for tiled/mask.cuh."""

from cukern._base import UINT32
from cukern._cuda import Grid, Kernel, broadcast_strides, ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention import blocks
from cukern._ops.attention.blocks import CELL, PATTERN_WORDS
from cukern._ops.attention.problem import Fields, Problem

PACK_MASK = Kernel("attention_pack_mask", "kernels/attention/tiled/pack_mask.cu")


def describe(problem: Problem, *, rows_are_keys: bool, block_m: int, block_n: int) -> Fields | None:
    """The struct Mask, for tiles of `block_m` x `block_n` scores."""
    if problem.blocks:
        unused = dict.fromkeys(("bits", "occupied", "bit_strides", "occupied_strides", "column_stride"))
        return unused | {"cells": blocks.describe_cells(problem.blocks[rows_are_keys])}
    return None if problem.mask is None else pack(problem.mask, rows_are_keys, block_m, block_n)


def pack(mask: Array, rows_are_keys: bool, block_m: int, block_n: int) -> Fields:
    """Packs an array into bits."""
    block_m, block_n = max(block_m, CELL), max(block_n, CELL)
    batch_stride, head_stride, *strides = all_strides = broadcast_strides(mask)
    batches, heads, *sizes = (size if stride else 1 for size, stride in zip(mask.shape, all_strides, strict=True))
    in_order = slice(None, None, -1 if rows_are_keys else 1)  # from (queries, keys) to (rows, columns), and back
    (rows, columns), (row_stride, column_stride) = sizes[in_order], strides[in_order]
    row_tiles, column_tiles = ceil_div(rows, block_m), ceil_div(columns, block_n)
    cells = [row_tiles * block_m // CELL if row_stride else 1, column_tiles * block_n // CELL if column_stride else 1]

    bits = runtime.empty((batches, heads, cells[0], cells[1] * PATTERN_WORDS), UINT32)
    occupied = memory.full((batches, heads, row_tiles, ceil_div(column_tiles, 32)), 0, UINT32, mask.data.device_id)
    queries, keys = (
        {"stride": stride, "size": size if stride else CELL, "cells": count}
        for stride, size, count in zip(strides, sizes, cells[in_order], strict=True)
    )
    PACK_MASK.launch(
        Grid(bits.size // PATTERN_WORDS, PATTERN_WORDS),
        mask=mask,
        bits=bits,
        occupied=occupied,
        batch_stride=batch_stride,
        head_stride=head_stride,
        queries=queries,
        keys=keys,
        heads=heads,
        rows_are_keys=rows_are_keys,
        row_tile_cells=block_m // CELL,
        column_tile_cells=block_n // CELL,
        row_tiles=row_tiles,
        words=occupied.shape[3],
    )
    return {
        "bits": bits,
        "occupied": occupied,
        "bit_strides": _word_strides(bits),
        "occupied_strides": _word_strides(occupied),
        "column_stride": bool(column_stride),
        "cells": None,
    }


def _word_strides(table: Array) -> Fields:
    batch, head, row, _ = (stride // UINT32.itemsize for stride in broadcast_strides(table))
    return {"batch": batch, "head": head, "row": row}
