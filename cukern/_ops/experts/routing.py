"""Sorts the (token, expert) pairs of a mixture of experts by expert, and moves rows to that order and back."""

from typing import Any, NamedTuple

from cukern._base import FLOAT32, FLOAT_NAMES, INT32, call_log
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, ceil_div, round_up, runtime
from cukern._dispatch import Array
from cukern._ops import memory, views
from cukern._ops.index.cuda import sorted_by_index

_THREADS = 256
_MOST_UNSORTED = 2048  # as in route.cu. Counting takes one launch, and sorting four, but its time is quadratic.

ROUTE = Kernel("moe_route", "kernels/experts/route.cu")
PERMUTE = Kernel("moe_permute", "kernels/experts/permute.cu", element=FLOAT_NAMES)


class Routing(NamedTuple):
    """Each pair has a row, and expert e has the rows from offsets[e] to offsets[e + 1]. All are contiguous int32."""

    offsets: Array
    pair_of_row: Array
    row_of_pair: Array  # (tokens, k), with -1 for an expert that does not exist


def route(experts: Array, groups: int) -> Routing:
    """`experts` is (tokens, k), and not empty."""
    flat, pairs = views.reshape(experts, (experts.size,)), experts.size
    routing = Routing(*(runtime.empty(shape, INT32) for shape in ((groups + 1,), (pairs,), experts.shape)))
    is_few = pairs <= _MOST_UNSORTED
    call_log.note("the pairs are ranked by counting" if is_few else "the pairs are sorted by expert")
    ROUTE.launch(
        Grid.covering((pairs + groups + 1) * (32 if is_few else 1), _THREADS, pdl=True),
        experts=flat,
        sorted=None if is_few else sorted_by_index(flat, groups),
        pairs=pairs,
        groups=groups,
        **routing._asdict(),
    )
    return routing


def dispatch(x: Array, routing: Routing) -> Array:
    """Each token's row, once for each of its experts, in their order."""
    x = x if x.strides[1] == x.itemsize else memory.copy(x)
    padded = runtime.empty((len(routing.pair_of_row), round_up(x.shape[1], CHUNK_BYTES // x.itemsize)), x.dtype)
    _permute(x, padded, routing, None, combines=False)
    return padded[:, : x.shape[1]]


def combine(rows: Array, routing: Routing, gates: Array | None = None) -> Array:
    """For each token, the sum of its contiguous `rows` times its contiguous `gates`."""
    result = runtime.empty((len(routing.row_of_pair), rows.shape[1]), rows.dtype)
    rows = rows if memory.has_whole_chunks(rows) else memory.padded_copy(rows, rows.shape)
    _permute(result, rows, routing, gates, combines=True)
    return result


def rows_struct(x: Array) -> dict[str, Any]:
    """The struct Rows of kernels/experts/rows.cuh."""
    return {"data": x, "stride": x.strides[0], "columns": x.shape[1], "is_aligned": memory.has_whole_chunks(x)}


def gates_struct(gates: Array | None) -> dict[str, Any]:
    return {"data": gates, "dtype": FLOAT32 if gates is None else gates.dtype}


def _permute(tokens: Array, rows: Array, routing: Routing, gates: Array | None, *, combines: bool) -> None:
    chunks = ceil_div(tokens.shape[1] * tokens.itemsize, CHUNK_BYTES)
    PERMUTE.launch(
        Grid.covering(len(tokens) * chunks, _THREADS, pdl=True),
        tokens.dtype.name,
        tokens=rows_struct(tokens),
        sorted=rows,
        row_of_pair=routing.row_of_pair,
        gates=gates_struct(gates),
        row_chunks=chunks,
        token_count=len(tokens),
        top_k=routing.row_of_pair.shape[1],
        combines=combines,
    )
