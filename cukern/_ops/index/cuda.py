"""Launches the kernels in kernels/index/."""

import math
from typing import Any, NamedTuple

import numpy as np

from cukern._base import BOOL, FLOAT_NAMES, INT64, call_log, compute_dtype, float_name, unsigned_name
from cukern._cuda import CHUNK_BYTES, Axis, Grid, Kernel, ceil_div, layout, params, runtime
from cukern._cuda.layout import broadcast_strides
from cukern._dispatch import Array

_THREADS, _GATHER_UNROLL = 256, 4
_DIGIT_BITS, _SORT_WARPS, _SHORTEST_RUN = 8, 4, 128
_SHORTEST_TILE = 64
_ENTRY = np.dtype(np.complex128)  # 16 bytes, the size of the struct Entry in kernels/index/entry.cuh


class Lookup(NamedTuple):
    axis: int
    wraps: bool = True  # whether negative indices count from the end
    frozen: int = -1  # the row of a matrix to which a scatter adds nothing


class _Addend(NamedTuple):
    element: str
    vectors: bool


GATHER = Kernel("gather", "kernels/index/gather.cu", bytes=(1, 2, 4, 8, 16))
SORT = Kernel("sort_entries", "kernels/index/sort.cu", step=("count", "accumulate", "reorder"))
SCATTER = Kernel(
    "scatter_add",
    "kernels/index/scatter_add.cu",
    [_Addend(element, False) for element in (*FLOAT_NAMES, "boolean", "uint8", "uint16", "uint32", "uint64")]
    + [_Addend(element, True) for element in FLOAT_NAMES],
)


def gathered_shape(shape: tuple[int, ...], index_shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return np.broadcast_shapes((*shape[:axis], 1, *shape[axis + 1 :]), index_shape)


def _lookup_fields(lookup: Lookup, indices: Array, length: int) -> dict[str, Any]:
    """The struct Lookup of kernels/index/lookup.cuh, which reads the indices by byte offsets."""
    return {"indices": params.index_array(indices, stride=1), "length": length, "wraps": lookup.wraps}


def _in_units(axes: list[Axis], unit: int, item_size: int) -> list[Axis]:
    """Returns the axes with the innermost, which is contiguous, counted in units of `unit` bytes."""
    (*outer, (size, strides)), per_unit = axes, unit // item_size
    return [*outer, Axis(size // per_unit, tuple(stride * per_unit for stride in strides))]


def gather(x: Array, indices: Array, lookup: Lookup) -> Array:
    axis, unit = lookup.axis, x.itemsize
    result = runtime.empty(gathered_shape(x.shape, indices.shape, axis), x.dtype)
    if result.size == 0:
        return result
    strides = list(broadcast_strides(x))
    stride, strides[axis] = strides[axis], 0
    axes = layout.merged(layout.axes_of(result.shape, broadcast_strides(indices, result.shape), strides))
    if axes and axes[-1].strides == (0, x.itemsize):  # adjacent elements share an index, so they can move together
        unit = math.gcd(CHUNK_BYTES, axes[-1].size * unit, x.data.ptr, stride, *(each.strides[1] for each in axes[:-1]))
        axes = _in_units(axes, unit, x.itemsize)
    units = result.nbytes // unit
    call_log.note(f"each thread moves {unit} bytes at a time")
    GATHER.launch(
        Grid(ceil_div(units, _THREADS * _GATHER_UNROLL), _THREADS).with_pdl_if_small(),
        unit,
        result=result,
        source=x,
        lookup=_lookup_fields(lookup, indices, x.shape[axis]),
        units=units,
        source_stride=stride,
        invalid=0xFFFFFFFF if float_name(x.dtype) else 0,
        axes=axes,
    )
    return result


def add_into(result: Array, indices: Array, values: Array, lookup: Lookup) -> None:
    """Scatters `values` into the contiguous `result`, by sorting the entries and then summing them in order.

    An entry is an index and its row of values. A row spans the axes along which the index stays the same.
    """
    shape = gathered_shape(result.shape, indices.shape, lookup.axis)
    if 0 in shape or result.size == 0:
        return
    index_strides, value_strides = (broadcast_strides(each, shape) for each in (indices, values))
    in_row = [
        i for i, size in enumerate(shape) if i != lookup.axis and not index_strides[i] and result.shape[i] == size
    ]
    others = [i for i in range(len(shape)) if i not in in_row]
    destination_shape = [result.shape[i] for i in others]
    strides = dict(zip(others, layout.contiguous_strides(destination_shape, 1), strict=True))
    entry_axes = [
        Axis(shape[i], (index_strides[i], value_strides[i], strides[i] * (i != lookup.axis and result.shape[i] > 1)))
        for i in others
    ]
    destinations, fields = math.prod(destination_shape), _lookup_fields(lookup, indices, result.shape[lookup.axis])
    entries = _sorted_entries(layout.merged(entry_axes), fields, destinations, strides[lookup.axis])

    row = layout.merged(Axis(shape[i], (result.strides[i], value_strides[i])) for i in in_row)
    vectors = bool(row and float_name(result.dtype) and row[-1].strides == (result.itemsize,) * 2)
    if vectors:
        offsets = values.data.ptr, row[-1].size * result.itemsize, *(each.strides[1] for each in row[:-1] + entry_axes)
        vectors = math.gcd(CHUNK_BYTES, *offsets) == CHUNK_BYTES
    elements = math.prod(axis.size for axis in row)
    row = _in_units(row, CHUNK_BYTES, result.itemsize) if vectors else row
    columns = math.prod(axis.size for axis in row)
    # The longest chain of additions has the entries of one tile, and then one head for each tile.
    shift = max(math.isqrt(len(entries)), _SHORTEST_TILE).bit_length() - 1
    tiles = ceil_div(len(entries), 1 << shift)
    heads = runtime.empty((tiles, elements), INT64 if result.dtype == BOOL else compute_dtype(result.dtype))
    call_log.note("the indices are sorted, which fixes the order of each sum")
    for summing_heads, tasks in ((True, tiles * (tiles > 1)), (False, len(entries))):
        SCATTER.launch(
            Grid.covering(tasks * columns, _THREADS),
            _Addend(float_name(result.dtype) or unsigned_name(result.dtype), vectors),
            result=result,
            values=values,
            sorted=entries,
            heads=heads,
            entries=len(entries),
            destinations=destinations,
            skipped=lookup.frozen,
            columns=columns,
            tile_shift=shift,
            summing_heads=summing_heads,
            rows=layout.merged(Axis(result.shape[i], (result.strides[i],)) for i in others),
            within_row=row,
        )


def sorted_by_index(indices: Array, length: int) -> Array:
    """The entries of a 1-D array of indices, in the order of a stable sort. The source of each is its position."""
    lookup = _lookup_fields(Lookup(0, wraps=False), indices, length)
    return _sorted_entries([Axis(len(indices), (indices.strides[0], 1, 0))], lookup, length, 1)


def _sorted_entries(axes: list[Axis], lookup: dict[str, Any], destinations: int, destination_stride: int) -> Array:
    count, digits = math.prod(axis.size for axis in axes), 1 << _DIGIT_BITS
    run_length = max(32 * ceil_div(count, 32 * 32 * runtime.current_gpu().multiprocessors), _SHORTEST_RUN)
    runs = ceil_div(count, run_length)
    counts, entries = runtime.empty((digits * (runs + 1),), INT64), None
    for shift in range(0, destinations.bit_length(), _DIGIT_BITS):
        unsorted, entries = entries, runtime.empty((count,), _ENTRY)
        for variant, warps in zip(SORT.variants, (runs, digits, runs), strict=True):
            SORT.launch(
                Grid(ceil_div(warps, _SORT_WARPS), 32 * _SORT_WARPS),
                variant,
                unsorted=unsorted,
                sorted=entries,
                counts=counts,
                entries=count,
                runs=runs,
                run_length=run_length,
                shift=shift,
                lookup=lookup,
                destinations=destinations,
                destination_stride=destination_stride,
                axes=axes,
            )
    return entries
