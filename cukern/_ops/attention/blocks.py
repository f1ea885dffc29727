"""Finds the cells of 64 x 64 scores that a mask function empties or fills. See tiled/block_mask.cuh."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern._base import BOOL, INT32, UINT32, UINT64
from cukern._cuda import Grid, broadcast_strides, ceil_div, power_of_two, runtime, steps
from cukern._dispatch import Array, Primitive, Shape, placement
from cukern._expr.graph import Node, Program
from cukern._ops import memory
from cukern._ops.attention import index_checks, program, sequences
from cukern._ops.attention.functions import Bits, Blocks, Function, planned_with_functions
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.sequences import Extents

CELL, BAND, _WORD_CELLS, _THREADS = 64, 128, 32, 256
PATTERN_WORDS = 128  # The bits of a cell take one word for each thread of a warpgroup.
_CELL_WORD_FIELDS = 4
MAX_TOKENS, OPEN_SIDE = 2**29, 2**30  # A position plus a window's side must fit in int32.
_PATTERNS_PER_ROW = 32  # the room, on average, for a row of cells. That is 256 bytes for each token.
_MOST_PATTERNS = 2**22
_FEWEST_PATTERNS = 1024  # Room is rounded up, so that similar masks have equal shapes and share launch plans.

KERNEL = program.kernel("attention_block_mask", "tiled/block_mask.cu", [program.Variant()])
# It takes the place of a function whose patterns are all stored, so that such masks share their kernels.
_NEVER_EVALUATED = Function(Program((Node("literal", (), BOOL, True),)), (), ())


class Tables(NamedTuple):
    """A mask's tables, for kernels whose rows are queries or else keys. An axis that broadcasts has size 1."""

    cells: Array  # (batch, head, row of cells, word): the struct CellWord
    bands: Array  # (batch, band): the struct Band
    order: Array  # (batch, band): the bands, longest first
    patterns: Array | None = None
    has_all_patterns: bool = False


class _Masking(NamedTuple):
    """A mask function, and the scores that it is applied to."""

    function: Function
    extents: Extents
    window: tuple[int, int] = OPEN_SIDE, OPEN_SIDE


def build(function: Function, shape: Shape, device: int | None) -> Blocks:
    """Makes a block mask. It copies the function's arrays, so that a later change cannot contradict the tables."""
    if max(shape) >= MAX_TOKENS:
        raise ValueError(f"shape is {shape}; each size must be under 2^29")
    function = function._replace(arrays=tuple(map(memory.copy, function.arrays)))
    masking = _Masking(function, Extents(shape[0], shape[1], shape[2], shape[3], shape[3]))
    tables, counters = _checked_classes(device, masking)
    if device is None:
        return Blocks(function, shape, tables)
    room, has_all = _room_for_patterns(masking), False
    if not runtime.is_capturing(device):
        count = int(placement.asnumpy(counters)[0])
        room = power_of_two(max(count, _FEWEST_PATTERNS), room)
        has_all = count <= room
    tables = _finish(device, masking, tables, counters, room)
    return Blocks(function, shape, tuple(x._replace(has_all_patterns=has_all) for x in tables))


@planned_with_functions
def _checked_classes(device: int | None, masking: _Masking) -> Any:
    index_checks.check("f", masking.function, masking.extents, device)
    return _classify(device, masking)


def cells(blocks: Blocks) -> Array:
    """(batch, head, row, column) on the host: 0 for an empty cell, 2 for a full one, and otherwise 1."""
    if not isinstance(by_queries := blocks.tables[0], Tables):
        return by_queries
    words = placement.asnumpy(by_queries.cells)
    bits = (np.unpackbits(words[..., n].copy().view(np.uint8), -1, bitorder="little") for n in range(2))
    return np.add(*bits)[:, :, : ceil_div(blocks.shape[2], CELL), : ceil_div(blocks.shape[3], CELL)]


def with_tables(problem: Problem, described: Fields, *, by_queries: bool, by_keys: bool) -> Problem:
    """The problem as the tiled kernels take it. New tables may leave out what the window hides."""
    if problem.mask_mod is None:
        return problem
    if problem.blocks:
        return problem._replace(mask_mod=_NEVER_EVALUATED) if problem.blocks[0].has_all_patterns else problem
    masking = _Masking(problem.mask_mod, sequences.extents(problem), problem.options.window(OPEN_SIDE))
    tables, counters = _cuda_classify(masking, described, (by_queries, by_keys))
    return problem._replace(blocks=_cuda_finish(masking, tables, counters, _room_for_patterns(masking), described))


def describe_cells(tables: Tables) -> Fields:
    """The struct Cells."""
    batch, head, row, *_ = (stride // (4 * _CELL_WORD_FIELDS) for stride in broadcast_strides(tables.cells))
    strides = {"batch_stride": batch, "head_stride": head, "row_stride": row}
    return {"words": tables.cells, "patterns": tables.patterns, **strides}


def describe_bands(tables: Tables) -> Fields:
    """The struct Bands."""
    batches, bands = tables.order.shape
    return {"bands": tables.bands, "order": tables.order, "batch_stride": bands * (batches > 1)}


def _room_for_patterns(masking: _Masking) -> int:
    """The most that are stored, for each set of tables."""
    (batches, heads, query_cells, _), key_cells = _shape(masking, False), _shape(masking, True)[2]
    room = max(_PATTERNS_PER_ROW * batches * heads * max(query_cells, key_cells), _FEWEST_PATTERNS)
    return min(room, batches * heads * query_cells * key_cells, _MOST_PATTERNS)


def _planes(function: Function, extents: Extents) -> tuple[int, int]:
    """Packed sequences share one plane, in which each has its own rows."""
    is_by_batch = not extents.offsets and (function.reads("b") or extents.kv_lengths is not None)
    return extents.count if is_by_batch else 1, extents.heads if function.reads("h") else 1


def _numpy(masking: _Masking) -> tuple[tuple[Array], None]:
    extents = masking.extents
    function, starts = masking.function.widened(), np.arange(0, extents.keys, CELL)
    found = np.zeros((*_planes(function, extents), ceil_div(extents.rows, CELL), len(starts)), np.uint8)
    for b, h, row in np.ndindex(found.shape[:3] if found.size else 0):
        i, j = np.arange(row * CELL, min((row + 1) * CELL, extents.rows))[:, None], np.arange(extents.keys)
        shown = np.broadcast_to(function.evaluate(function.program.outputs, b=b, h=h, i=i, j=j)[0], (len(i), len(j)))
        found[b, h, row] = np.logical_or.reduceat(shown.any(0), starts)
        found[b, h, row] += np.logical_and.reduceat(shown.all(0), starts)
    return (found,), None


def _cuda_classify(
    masking: _Masking, described: Fields | None = None, wanted: tuple[bool, bool] = (True, True)
) -> tuple[tuple[Tables | None, ...], Array]:
    def empty_tables(rows_are_keys: bool) -> Tables:
        batches, _, cell_rows, _ = shape = _shape(masking, rows_are_keys)
        bands = batches, cell_rows * CELL // BAND
        cells = steps.zeros((*shape, _CELL_WORD_FIELDS), UINT32)
        return Tables(cells, steps.zeros((*bands, 3), INT32), runtime.empty(bands, INT32))

    tables = tuple(empty_tables(bool(n)) if is_wanted else None for n, is_wanted in enumerate(wanted))
    counters = steps.zeros((3,), UINT64)
    _launch("classify", masking, tables, counters, 0, described)
    return tables, counters


def _cuda_finish(
    masking: _Masking, tables: Sequence[Tables | None], counters: Array, room: int, described: Fields | None = None
) -> tuple[Tables | None, ...]:
    tables = tuple(x and x._replace(patterns=runtime.empty((room, PATTERN_WORDS), UINT32)) for x in tables)
    for step, each in zip(("finish_queries", "finish_keys"), tables, strict=True):
        if each:
            _launch(step, masking, tables, counters, room, described)
    return tables


def _shape(masking: _Masking, rows_are_keys: bool) -> tuple[int, int, int, int]:
    """The shape of Tables.cells, without its last axis."""
    extents = masking.extents
    rows, columns = (extents.keys, extents.rows) if rows_are_keys else (extents.rows, extents.capacity)
    cell_rows = extents.slots(rows, BAND) * BAND // CELL
    return *_planes(masking.function, extents), cell_rows, ceil_div(columns, CELL * _WORD_CELLS)


def _launch(
    step: str, masking: _Masking, tables: Sequence[Tables | None], counters: Array, room: int, described: Fields | None
) -> None:
    _, heads, cell_rows, words = shape = _shape(masking, rows_are_keys=step == "finish_keys")
    by_queries, by_keys = (x and {"cells": describe_cells(x), "bands": describe_bands(x)} for x in tables)
    features, inputs = program.as_mask(masking.function, masking.function.program.outputs[0])
    KERNEL.launch(
        Grid(math.prod(shape), _THREADS),
        program.Variant(features),
        by_queries=by_queries,
        by_keys=by_keys,
        counters=counters,
        pattern_capacity=room,
        sequences=described or sequences.of_extents(masking.extents),
        window={"left": masking.window[0], "right": masking.window[1]},
        words=words,
        cell_rows=cell_rows,
        heads=heads,
        step=step,
        program=inputs,
    )


_classify = Primitive("block_mask", _numpy, _cuda_classify, late=(Bits,))
_finish = Primitive("block_mask", _cuda_finish, _cuda_finish, late=(Bits,))
