"""Which calls the Hopper kernels take, and the forms in which they read their arrays by TMA."""

import math

from cukern._base import FLOAT32, INT64, call_log
from cukern._cuda import CHUNK_BYTES, Gpu, TensorMap, broadcast_strides
from cukern._cuda.tensor_map import is_addressable
from cukern._dispatch import Array, placement
from cukern._ops import memory
from cukern._ops.attention import scores
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.tiled import arrays, schedule

WARPGROUP_ROWS = 64
_LEAST_PIECE_ROWS, _MOST_LOADERS = 8, 3  # see hopper/forward/pages.cuh
_RAGGED_ROWS = 2**30


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if problem.q.itemsize != 2:
        return f"they take 16-bit floats, not {problem.q.dtype}"
    if _is_ragged(problem) and max(map(_ragged_end, problem[:3])) >= 2**31:
        return "its arrays are too large for 32-bit offsets"
    return schedule.unsupported_reason(problem)


def is_from_start(problem: Problem) -> bool:
    """Config::FROM_START."""
    options = problem.options
    return problem.masked or bool(problem.mask_mod or options.dropped or options.int8) or problem.page_table is not None


def readable(problem: Problem, sequences: Fields) -> Problem:
    """Copies each of q, k, v and the bias if the kernels cannot read it in place."""
    is_padded = problem.kv_lengths is not None and not problem.offsets and problem.page_table is None
    if is_padded and is_from_start(problem) and not problem.options.int8:  # quantising writes zeros there itself
        call_log.note("k and v are copied with zeros past kv_lengths: these options make tiles reach past a length")
        problem = problem._replace(k=memory.copy(problem.k), v=memory.copy(problem.v))
        arrays.overwrite_unused_keys(problem, sequences, problem.k, problem.v)
    problem = arrays.readable(problem)
    if (bias := problem.bias) is None or bias.dtype == FLOAT32:
        return problem
    if bias.shape[3] == 1:
        return problem._replace(bias=memory.in_dtype(bias, FLOAT32))
    if is_addressable(bias):
        return problem
    call_log.note(
        "bias is copied first: TMA needs contiguous keys, and other strides in positive multiples of 16 bytes"
    )
    return problem._replace(bias=memory.padded_copy(bias, bias.shape))


def token_map(problem: Problem, x: Array, box_rows: int, *, is_pool: bool = False) -> TensorMap:
    """A packed sequence's neighbours are out of bounds: the one before, or in a ragged map the one after."""
    shape, strides = x.shape, x.strides
    if is_pool or (problem.offsets and is_from_start(problem)):
        unit, (_, token, _) = _ragged_units(x)
        shape = _RAGGED_ROWS + 1, _RAGGED_ROWS, _ragged_end(x) + 1, shape[3]
        strides = 2**64 // _RAGGED_ROWS - unit * token, unit * token, unit, strides[3]
    elif problem.offsets:
        shape, strides = (shape[1], *shape[1:]), (strides[1], *strides[1:])
    return TensorMap(x.data.ptr, shape, strides, box_rows)


def gathers(problem: Problem) -> bool:
    """Config::GATHERS."""
    return problem.page_table is not None and problem.k.shape[1] % _LEAST_PIECE_ROWS > 0


def kv_sources(problem: Problem, box_rows: int) -> Fields:
    """The forward kernel's fields `k`, `v` and `paging`."""
    named, table = {"k": problem.k, "v": problem.v}, problem.page_table
    if table is None:
        return {name: token_map(problem, x, box_rows) for name, x in named.items()} | {"paging": None}
    if table.itemsize < 4 or max(map(abs, placement.reach(table))) >= 2**31:
        table = memory.copy(table, dtype=INT64)
    pages, page_size = problem.k.shape[:2]
    piece_rows, (sequence_stride, entry_stride) = math.gcd(page_size, box_rows), broadcast_strides(table)
    paging = {
        "table": table,
        "sequence_stride": sequence_stride // 4,
        "entry_stride": entry_stride // 4,
        "pool_pages": min(pages, 2**31),
        "page_size": page_size,
        "piece_rows": piece_rows,
        "loaders": _MOST_LOADERS if gathers(problem) else min(box_rows // piece_rows, _MOST_LOADERS),
    }
    pools = {name: {"data": x, "unit": _ragged_units(x)[0], "row_bytes": 2 * x.shape[3]} for name, x in named.items()}
    maps = {name: token_map(problem, x, piece_rows, is_pool=True) for name, x in named.items()}
    return maps | {"paging": paging | pools}


def ragged_steps(problem: Problem, arrays: dict[str, Array]) -> Fields | None:
    """The struct MapSteps. See hopper/sources.cuh."""
    if not _is_ragged(problem):
        return None
    return {name: dict(zip(("page", "token", "head"), _ragged_units(x)[1], strict=True)) for name, x in arrays.items()}


def _is_ragged(problem: Problem) -> bool:
    return problem.page_table is not None or (bool(problem.offsets) and is_from_start(problem))


def _ragged_units(x: Array) -> tuple[int, list[int]]:
    """The bytes of one step of a ragged map's offset, and the steps along each of the first three axes."""
    strides = [abs(stride) for stride in broadcast_strides(x)[:3]]
    unit = math.gcd(*strides) or CHUNK_BYTES
    return unit, [stride // unit for stride in strides]


def _ragged_end(x: Array) -> int:
    """The largest offset."""
    (pages, tokens, heads, _), (page, token, head) = x.shape, _ragged_units(x)[1]
    return int((pages - 1) * page + tokens * token + (heads - 1) * head)


def describe_bias(problem: Problem, box_rows: int | None) -> Fields | None:
    """The struct Bias, for a `readable` problem. `box_rows` is None for a kernel that does not stage it."""
    if (bias := problem.bias) is None:
        return None
    is_float32, tensor_map = bias.dtype == FLOAT32, None
    if box_rows and not is_float32:
        batch, head, query, key = broadcast_strides(bias)
        shape = *problem.q.shape[:3], problem.capacity
        tensor_map = TensorMap(bias.data.ptr, shape, (batch, query, head, key), box_rows)
    array = scores.score_array(bias)
    return {"map": tensor_map, "array": array, "is_staged": bool(tensor_map), "is_float32": is_float32}
