"""Launches the kernels in kernels/sort/ that sort and select along the rows of a matrix."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT64, UINT32, UINT64, DType, call_log, float_name
from cukern._cuda import Grid, Kernel, ceil_div, power_of_two, runtime, steps
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.elementwise import engine

# These were tuned on an H200.
_BITONIC_WIDTH = 4096  # Longer rows get the radix sort. It is at most 4096.
_BITONIC_MIN_THREADS = 64
_SELECT_ABOVE = 256  # Up to this width, sorting a whole row costs less than selecting from it first.
_SELECT_THREADS = 512  # at most 512
_RADIX_ITEMS = 32  # for each thread. A longer tile writes longer runs of each digit.
_RUN_OVERHEAD = 0.3  # the time that a CTA of the radix sort takes to start, in tiles

# These must match the kernels' constants.
_ITEMS, _DIGITS, _RUNS_PER_GROUP, _COUNT_THREADS, _UNSORT_THREADS, _UNSORT_UNROLL = 16, 256, 32, 512, 256, 4
_SIZES = 1, 2, 4, 8
_WIDE_FROM = 2**32  # the width that needs 64-bit counts and indices


class Request(NamedTuple):
    kept: int  # how many of each sorted row's first elements are wanted
    descending: bool = False
    values: bool = True
    indices: bool = True


class _Reorder(NamedTuple):
    bytes: int
    position: str
    items: int
    ctas: int


def _reorder_variant(item_size: int, position: str) -> _Reorder:
    is_narrow = item_size < 8 and position == "uint32"
    return _Reorder(item_size, position, _RADIX_ITEMS if is_narrow else _ITEMS, 2 - (position == "uint64"))


_POSITIONS = "uint64", "uint32"
_SHARED_BYTES = 88 * 1024
BITONIC = Kernel("bitonic_sort", "kernels/sort/bitonic.cu", dynamic_shared_bytes=_SHARED_BYTES, bytes=_SIZES)
SELECT = Kernel("select_in_tiles", "kernels/sort/select.cu", bytes=_SIZES)
COUNT = Kernel("count_digits", "kernels/sort/count_digits.cu", bytes=_SIZES, position=_POSITIONS)
REORDER = Kernel(
    "reorder_by_digit",
    "kernels/sort/reorder.cu",
    [_reorder_variant(size, position) for size in _SIZES for position in _POSITIONS],
    dynamic_shared_bytes=_SHARED_BYTES,
)
UNSORT = Kernel("unsort", "kernels/sort/unsort.cu")


def sort_rows(x: Array, request: Request) -> tuple[Array | None, Array | None]:
    """The values and the int64 indices, each contiguous, or None if it is not wanted."""
    rows, kept = len(x), request.kept
    values = runtime.empty((rows, kept), x.dtype) if request.values else None
    indices = runtime.empty((rows, kept), INT64) if request.indices else None
    if rows * kept == 0:
        return values, indices
    x = x if x.strides[1] == x.itemsize else memory.copy(x)
    order, labels = _order(x.dtype, request.descending), None
    if kept <= min(_SELECT_THREADS * _ITEMS // 2, _BITONIC_WIDTH):
        while x.shape[1] > max(_SELECT_ABOVE, power_of_two(kept)):
            x, labels = _select(x, labels, order, kept)
    if x.shape[1] <= _BITONIC_WIDTH:
        _bitonic(x, labels, order, kept, values, indices)
    elif kept == x.shape[1]:
        _radix(x, order, values, indices)
    else:
        call_log.note("k is too large to select in tiles, so whole rows are sorted")
        whole = sort_rows(x, request._replace(kept=x.shape[1]))
        for result, each in zip((values, indices), whole, strict=True):
            if each is not None:
                engine.write(result, each[:, :kept])
    return values, indices


def _order(dtype: DType, descending: bool) -> dict[str, int]:
    """The struct Order of kernels/sort/keys.cuh."""
    sign = 1 << 8 * dtype.itemsize - 1
    ones, is_float = 2 * sign - 1, bool(float_name(dtype))
    return {
        "float_sign": sign * is_float,
        "sign": sign * (dtype.kind not in "ub"),
        "infinity": int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) if is_float else ones,
        "flip": ones * descending,
    }


def _matrix(x: Array) -> dict[str, Any]:
    return {"x": x, "width": x.shape[1], "row_stride": x.strides[0] // x.itemsize}


def _select(x: Array, labels: Array | None, order: dict[str, int], k: int) -> tuple[Array, Array]:
    """The first `k` in order of each tile of each row, and their indices. They stay in the row's order."""
    rows, width = x.shape
    # Tiles of about equal length leave the fewest threads idle.
    threads = 32 * ceil_div(width, 32 * _ITEMS * ceil_div(width, _SELECT_THREADS * _ITEMS))
    whole_tiles, rest = divmod(width, threads * _ITEMS)
    tiles, kept = whole_tiles + (rest > 0), whole_tiles * k + min(rest, k)
    values, indices = runtime.empty((rows, kept), x.dtype), runtime.empty((rows, kept), INT64)
    call_log.note(f"a radix select keeps {kept} of each row's {width} elements")
    SELECT.launch(
        Grid(rows * tiles, threads, pdl=labels is not None),
        x.itemsize,
        **_matrix(x),
        labels=labels,
        values=values,
        indices=indices,
        kept=kept,
        tiles=tiles,
        k=k,
        order=order,
    )
    return values, indices


def _bitonic(x: Array, labels: Array | None, order: dict[str, int], kept: int, values: Array, indices: Array) -> None:
    rows, shift = len(x), (x.shape[1] - 1).bit_length()
    threads = max((1 << shift) // _ITEMS, _BITONIC_MIN_THREADS)
    # The tile's elements, and then room for its entries if warps exchange them, or else for their positions.
    words = x.itemsize // 4 + 1 if 1 << shift > 32 * _ITEMS else 1
    shared_bytes = threads * (_ITEMS + 1) * (max(x.itemsize, 4) + 4 * words)
    call_log.note("a bitonic network sorts each row in registers")
    BITONIC.launch(
        Grid(ceil_div(rows, threads * _ITEMS >> shift), threads, shared_bytes=shared_bytes, pdl=labels is not None),
        x.itemsize,
        **_matrix(x),
        labels=labels,
        values=values,
        indices=indices,
        rows=rows,
        kept=kept,
        shift=shift,
        order=order,
    )


def _radix(x: Array, order: dict[str, int], values: Array | None, indices: Array | None) -> None:
    (rows, width), passes = x.shape, x.itemsize
    position = UINT32 if width < _WIDE_FROM else UINT64
    variant = _reorder_variant(x.itemsize, position.name)
    tile = _DIGITS * (variant.items if runtime.current_gpu().capability >= (9, 0) else _ITEMS)  # as in reorder.cu
    run_length = tile * _tiles_per_run(rows, ceil_div(width, tile), variant.ctas)
    runs = ceil_div(width, run_length)
    groups = ceil_div(runs, _RUNS_PER_GROUP)
    run_counts = runtime.empty((rows, runs, _DIGITS), position)
    group_counts = steps.zeros((passes, rows, groups, _DIGITS), position)
    shared_bytes = tile * (x.itemsize + position.itemsize * (indices is not None))
    call_log.note(f"a radix sort makes {passes} passes over each row, in {runs} runs")

    # Passes write to two buffers in turn. The results, which the last pass writes, serve as one of them.
    def buffers(last: Array | None, dtype: DType) -> list[Array | None]:
        even = last if last is not None or passes <= 2 else runtime.empty((rows, width), dtype)
        return [even, runtime.empty((rows, width), dtype) if passes > 1 else None]

    value_buffers = buffers(values, x.dtype)
    index_buffers = [None, None] if indices is None else buffers(indices, position)
    unsorted_indices = None
    for done, left in enumerate(reversed(range(passes))):
        counts = {"run_counts": run_counts, "group_counts": group_counts[done], "runs": runs, "groups": groups}
        this_pass = {"pass": {**_matrix(x), **counts, "run_length": run_length, "shift": 8 * done, "order": order}}
        COUNT.launch(Grid(rows * runs, _COUNT_THREADS, pdl=done > 0), variant[:2], **this_pass)
        x, sorted_indices = (value_buffers[left % 2], index_buffers[left % 2]) if left else (values, None)
        REORDER.launch(
            Grid(rows * runs, _DIGITS, shared_bytes=shared_bytes, pdl=True),
            variant,
            **this_pass,
            indices=unsorted_indices,
            sorted=x,
            sorted_indices=sorted_indices,
            final_indices=None if left else indices,
        )
        unsorted_indices = sorted_indices


def _tiles_per_run(rows: int, tiles: int, ctas_per_sm: int) -> int:
    """Of the ways to cut rows into a few waves of CTAs, the one that should end first."""
    wave = ctas_per_sm * runtime.current_gpu().multiprocessors
    choices = [ceil_div(tiles, max(waves * wave // rows, 1)) for waves in range(1, 5)]
    return min(choices, key=lambda each: ceil_div(rows * ceil_div(tiles, each), wave) * (each + _RUN_OVERHEAD))


def unsort(values: Array, indices: Array, width: int) -> Array:
    rows, kept = indices.shape
    result = (runtime.empty if kept == width else steps.zeros)((rows, width), values.dtype)
    if indices.size:
        UNSORT.launch(
            Grid(ceil_div(indices.size, _UNSORT_THREADS * _UNSORT_UNROLL), _UNSORT_THREADS),
            result=result,
            values=memory.contiguous(values),
            indices=indices,
            count=indices.size,
            width=width,
            kept=kept,
            item_size=values.itemsize,
        )
    return result
