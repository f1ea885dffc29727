"""Finds the cells of 64 x 64 scores that a mask function empties or fills. See tiled/block_mask.cuh."""

from typing import Any, NamedTuple

import numpy as np

from cukern._cuda import Grid, ceil_div, steps
from cukern._dispatch import Array, Primitive, Shape, placement
from cukern._ops import memory
from cukern._ops.attention import index_checks, program, sequences
from cukern._ops.attention.functions import Bits, Blocks, Function, planned_with_functions
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.sequences import Extents
from cukern._ops.sort.api import argsort

CELL, BAND, _WORD_CELLS, _THREADS = 64, 128, 32, 256
_WORD, _COUNT = np.dtype(np.uint32), np.dtype(np.int32)
_OPEN_SIDE = 2**30
MAX_TOKENS = 2**29

KERNEL = program.kernel("attention_classify_cells", "tiled/classify_cells.cu", [index_checks.Variant(program.PLAIN)])


class Tables(NamedTuple):
    """For kernels whose rows are queries, or for those whose rows are keys. An axis that broadcasts has size 1."""

    cells: Array  # (batch, head, row of cells, 2 x words): for each 32 cells, which are not empty and which are full
    bands: Array  # (batch, band, 3): the struct Band
    order: Array  # (batch, band): the bands, longest first


def build(function: Function, shape: Shape, device: int | None) -> Blocks:
    """It copies the function's arrays, so that a later change to them cannot contradict the tables."""
    if max(shape) >= MAX_TOKENS:
        raise ValueError(f"shape is {shape}; each size must be under 2^29")
    function = function._replace(arrays=tuple(map(memory.copy, function.arrays)))
    return Blocks(function, shape, _checked_tables(device, function, shape))


def _tables(device: int | None, function: Function, shape: Shape) -> tuple[Any, ...]:
    extents = Extents(shape[0], shape[1], shape[2], shape[3], shape[3])
    index_checks.check("f", function, extents, device)
    return _classify(device, function, extents)  # type: ignore[no-any-return]


def cells(blocks: Blocks) -> Array:
    """(batch, head, row, column) on the host: 0 for an empty cell, 2 for a full one, and otherwise 1."""
    if not isinstance(by_queries := blocks.tables[0], Tables):
        return by_queries
    words = placement.asnumpy(by_queries.cells)
    bits = (np.unpackbits(words[..., n::2].copy().view(np.uint8), -1, bitorder="little") for n in range(2))
    return np.add(*bits)[:, :, : ceil_div(blocks.shape[2], CELL), : ceil_div(blocks.shape[3], CELL)]


def with_tables(problem: Problem, described: Fields, *, by_queries: bool, by_keys: bool) -> Problem:
    """Adds the tables of a mask function that came with none. They may leave out what the window hides."""
    if problem.mask_mod is None or problem.blocks is not None:
        return problem
    window = problem.options.window(_OPEN_SIDE)
    tables = _launch(problem.mask_mod, sequences.extents(problem), described, window, (by_queries, by_keys))
    return problem._replace(blocks=tables)


def describe_cells(tables: Tables) -> Fields:
    """The struct Cells."""
    batch, head, row, _ = (stride // 8 * (size > 1) for size, stride in zip(*_layout(tables.cells), strict=True))
    return {"words": tables.cells, "batch_stride": batch, "head_stride": head, "row_stride": row}


def describe_bands(tables: Tables) -> Fields:
    """The struct Bands."""
    batches, bands, _ = tables.bands.shape
    return {"bands": tables.bands, "order": tables.order, "batch_stride": bands * (batches > 1)}


def _layout(x: Array) -> tuple[Shape, Shape]:
    return x.shape, x.strides


def _planes(function: Function, extents: Extents) -> tuple[int, int]:
    """Packed sequences share one plane, in which each has its own rows."""
    is_by_batch = not extents.offsets and (function.reads("b") or extents.kv_lengths is not None)
    return extents.count if is_by_batch else 1, extents.heads if function.reads("h") else 1


def _numpy(function: Function, extents: Extents) -> tuple[Array]:
    function, starts = function.widened(), np.arange(0, extents.keys, CELL)
    found = np.zeros((*_planes(function, extents), ceil_div(extents.rows, CELL), len(starts)), np.uint8)
    for b, h, row in np.ndindex(found.shape[:3] if found.size else 0):
        i, j = np.arange(row * CELL, min((row + 1) * CELL, extents.rows))[:, None], np.arange(extents.keys)
        shown = np.broadcast_to(function.evaluate(function.program.outputs, b=b, h=h, i=i, j=j)[0], (len(i), len(j)))
        found[b, h, row] = np.logical_or.reduceat(shown.any(0), starts)
        found[b, h, row] += np.logical_and.reduceat(shown.all(0), starts)
    return (found,)


def _cuda(function: Function, extents: Extents) -> tuple[Tables | None, ...]:
    return _launch(function, extents, sequences.of_extents(extents), (_OPEN_SIDE, _OPEN_SIDE), (True, True))


def _launch(
    function: Function, extents: Extents, described: Fields, window: tuple[int, int], wanted: tuple[bool, bool]
) -> tuple[Tables | None, ...]:
    batches, heads = _planes(function, extents)
    bands = [extents.slots(tokens, BAND) for tokens in (extents.rows, extents.keys)]
    words = [ceil_div(tokens, CELL * _WORD_CELLS) for tokens in (extents.capacity, extents.rows)]
    tables = [
        Tables(steps.zeros((batches, heads, 2 * n, 2 * width), _WORD), steps.zeros((batches, n, 3), _COUNT), None)
        if is_wanted
        else None
        for n, width, is_wanted in zip(bands, words, wanted, strict=True)
    ]
    by_queries, by_keys = (x and {"cells": describe_cells(x), "bands": describe_bands(x)} for x in tables)
    features, inputs = program.as_mask(function, function.program.outputs[0])
    KERNEL.launch(
        Grid(batches * heads * 2 * bands[0] * words[0], _THREADS),
        index_checks.Variant(features),
        by_queries=by_queries,
        by_keys=by_keys,
        sequences=described,
        window={"left": window[0], "right": window[1]},
        words=max(words[0], 1),
        cell_rows=max(2 * bands[0], 1),
        heads=max(heads, 1),
        program=inputs,
    )
    return tuple(x and x._replace(order=argsort(x.bands[..., 0])) for x in tables)


_classify = Primitive("block_mask", _numpy, _cuda, late=(Bits,))
_checked_tables = planned_with_functions(_tables)
