"""Concatenation and stacking of arrays that have been validated."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cukern._base import Pullback, dtypes
from cukern._cuda import CHUNK_BYTES, Grid, Kernel
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import views
from cukern._ops.elementwise import engine

_THREADS = 128
_LARGE_PART_BYTES = 2**20  # from here on, a launch for each part costs less than copying in narrow units
_FEW, _MANY = 8, 240  # a small Params is faster to launch, and the largest must fit in 4 KiB
KERNEL = Kernel("concatenate", "kernels/elementwise/concatenate.cu", max_parts=(_FEW, _MANY))


def _keys(is_new_axis: bool, axis: int, parts: Sequence[Array]) -> list[tuple[Any, ...]]:
    """Where each part lies in the result."""
    if is_new_axis:
        return [(*[slice(None)] * axis, i, ...) for i in range(len(parts))]
    ends = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    return [views.along(axis, start, stop) for start, stop in itertools.pairwise(ends)]


def _new_result(is_new_axis: bool, axis: int, parts: Sequence[Array]) -> Array:
    shape, length = parts[0].shape, len(parts) if is_new_axis else sum(x.shape[axis] for x in parts)
    shape = (*shape[:axis], length, *shape[axis + (not is_new_axis) :])
    return placement.empty(shape, dtypes.promote(*{x.dtype for x in parts}), placement.location(parts[0]))


def _by_copies(is_new_axis: bool, axis: int, *parts: Array) -> Array:
    result = _new_result(is_new_axis, axis, parts)
    for key, x in zip(_keys(is_new_axis, axis, parts), parts, strict=True):
        engine.write(result[key], x)
    return result


def _cuda(is_new_axis: bool, axis: int, *parts: Array) -> Array:
    dtype, rows = parts[0].dtype, math.prod(parts[0].shape[:axis])
    if not rows or not all(x.flags.c_contiguous and x.dtype == dtype for x in parts):
        return _by_copies(is_new_axis, axis, *parts)
    addresses, row_bytes = [x.data.ptr for x in parts], [x.nbytes // rows for x in parts]
    unit = math.gcd(CHUNK_BYTES, *addresses, *row_bytes)
    if unit < CHUNK_BYTES and rows * sum(row_bytes) >= _LARGE_PART_BYTES * len(parts):
        return _by_copies(is_new_axis, axis, *parts)
    result, max_parts = _new_result(is_new_axis, axis, parts), _FEW if len(parts) <= _FEW else _MANY
    written = 0
    for start in range(0, len(parts), max_parts):
        batch = slice(start, start + max_parts)
        columns = list(itertools.accumulate([size // unit for size in row_bytes[batch]], initial=0))
        KERNEL.launch(
            Grid.covering(rows * columns[-1], _THREADS),
            max_parts,
            result=result.data.ptr + written * unit,
            result_width=result.nbytes // rows // unit,
            units=rows * columns[-1],
            width=columns[-1],
            unit_bytes=unit,
            count=len(columns) - 1,
            parts=addresses[batch],
            first_column=columns,
        )
        written += columns[-1]
    return result


def gradient(is_new_axis: bool, wanted: list[bool], result: Array, axis: int, *parts: Array) -> Pullback:
    keys = _keys(is_new_axis, axis, parts)
    return lambda dy: (None, *(dy[key] for key in keys))


def _primitive(name: str, is_new_axis: bool) -> Primitive:
    """The public functions plan it, unless the parts are so many that a plan would take too long to make."""
    numpy, cuda, rule = (partial(body, is_new_axis) for body in (_by_copies, _cuda, gradient))
    return Primitive(name, numpy, cuda, rule, planned=False)


join = _primitive("concatenate", is_new_axis=False)
join_on_new_axis = _primitive("stack", is_new_axis=True)
