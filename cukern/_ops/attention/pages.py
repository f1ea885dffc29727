"""Page tables: their check, their form in blocks/attention_pages.cuh, and the gather that gives them a gradient."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT64
from cukern._cuda import Grid, Kernel, params, runtime
from cukern._dispatch import Array, Shape, checks, placement, value_checks
from cukern._ops import memory, views
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.elementwise import engine
from cukern._ops.index.primitive import Lookup, gather

_CHECK = Kernel("check_pages", "kernels/attention/check_pages.cu")


class Seen(NamedTuple):
    """The entries of a table that hold each sequence's last `reach` keys. The others may hold anything."""

    table: Array  # (sequences, entries)
    kv_lengths: Array | None
    q_offsets: Array | None  # of packed sequences, whose queries then add to the reach
    reach: int


def seen_by(problem: Problem) -> Seen:
    left, _ = problem.options.window(problem.capacity)
    if problem.offsets:
        return Seen(problem.page_table, problem.kv_lengths, problem.offsets[0], left)
    return Seen(problem.page_table, problem.kv_lengths, None, left + problem.q.shape[-3])


def checked(device: int | None, seen: Seen, pool: Shape, pool_name: str, *, is_batched: bool) -> Array:
    """The table on `device`, once the lengths have been checked."""

    def explain(seen: Seen) -> None:
        table = placement.asnumpy(seen.table)
        if (is_bad := _bad_entries(seen._replace(table=table), pool)).any():
            position = np.argwhere(is_bad)[0].tolist()
            raise IndexError(
                f"page_table{position if is_batched else position[1:]} is {table[tuple(position)]}; "
                f"it must be from 0 to {pool[0] - 1}, a page of {pool_name}"
            )

    if isinstance(seen.table, np.ndarray):
        if checks.can_read_back(device):
            explain(seen)
        return placement.move(seen.table, device)
    if seen.table.size:
        value_checks.queue(seen.table.data.device_id, lambda flag: _find_bad(seen, pool, flag, None), explain, seen)
    return seen.table


def _bad_entries(seen: Seen, pool: Shape) -> Array:
    """check_pages.cu on the host, for a table that is there."""
    table, (pages, page_size) = seen.table, pool[:2]
    lengths = table.shape[1] * page_size if seen.kv_lengths is None else seen.kv_lengths
    used = placement.asnumpy(lengths).astype(np.int64).reshape(-1, 1)
    queries = 0 if seen.q_offsets is None else np.diff(placement.asnumpy(seen.q_offsets).astype(np.int64))[:, None]
    first_keys = np.arange(table.shape[1]) * page_size
    is_seen = (first_keys < used) & (used - seen.reach - queries < first_keys + page_size)
    return is_seen & ((table < 0) | (table >= pages))


def with_bad_lengths_marked(problem: Problem) -> Problem:
    """A sequence that sees a page outside the pool gets a length out of range, which makes its results NaN."""
    if problem.page_table is None:
        return problem
    seen = seen_by(problem)
    given = problem.capacity if seen.kv_lengths is None else seen.kv_lengths
    lengths = memory.full((len(seen.table),), given, INT64, placement.location(seen.table))
    if isinstance(lengths, np.ndarray):
        lengths[_bad_entries(seen, problem.k.shape).any(1)] = -1
    elif seen.table.size:
        with runtime.on_device(lengths.data.device_id):
            _find_bad(seen, problem.k.shape, None, lengths)
    return problem._replace(kv_lengths=lengths)


def _find_bad(seen: Seen, pool: Shape, flag: Any, marked_lengths: Array | None) -> None:
    table = seen.table
    _CHECK.launch(
        Grid.covering(table.size, 256),
        flag=flag,
        marked_lengths=marked_lengths,
        kv_lengths=seen.kv_lengths,
        q_offsets=seen.q_offsets,
        table=params.index_array(table, stride=1),
        sequence_stride=table.strides[0],
        entry_stride=table.strides[1],
        sequences=len(table),
        reach=seen.reach,
        page_size=pool[1],
        pages=pool[0],
        entries=table.shape[1],
    )


def describe(table: Array | None, pool: Shape) -> Fields:
    """The struct Pages."""
    if table is not None and table.itemsize < 4:
        table = memory.in_dtype(table, INT64)
    (sequence_stride, entry_stride), entry_size = ((0, 0), 0) if table is None else (table.strides, table.itemsize)
    count = pool[0]
    if table is not None and table.dtype.kind == "i":
        count = min(count, 1 << 8 * entry_size - 1)  # so that no negative entry passes for a page
    return {
        "table": table,
        "sequence_stride": sequence_stride,
        "entry_stride": entry_stride,
        "entry_size": entry_size,
        "count": count,
        "size": max(pool[1], 1),
    }


def gathered(device: int | None, table: Array, pool: Array) -> Array:
    """A pool as (sequences, capacity, heads, size). A page out of range reads as NaN, and gets no gradient."""
    pages = gather(device, pool, views.reshape(table, (table.size, 1, 1, 1)), Lookup(axis=0, wraps=False))
    return views.reshape(pages, (len(table), table.shape[1] * pool.shape[1], *pool.shape[2:]))


def unpaged(device: int | None, problem: Problem) -> Problem:
    """The same call on copies of its pages, made by differentiable operators."""
    table, problem = problem.page_table, with_bad_lengths_marked(problem)
    assert table is not None

    def copied(pool: Array) -> Array:
        x = gathered(device, table, pool)
        if problem.options.left is not None:  # the NaN of a bad entry before the window could reach the results
            in_pool = engine.apply(
                "equal", engine.apply("clip", memory.in_dtype(table, INT64), 0, len(pool) - 1), table
            )
            by_page = views.reshape(x, (*table.shape, *pool.shape[1:]))
            x = engine.apply("where", in_pool[..., None, None, None], by_page, 0)
        tokens = (len(table), problem.capacity) if problem.q.ndim == 4 else (problem.keys,)
        return views.reshape(x, (*tokens, *pool.shape[2:]))

    return problem._replace(k=copied(problem.k), v=copied(problem.v), page_table=None)
