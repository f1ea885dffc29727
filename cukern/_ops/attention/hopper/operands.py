"""Which calls the Hopper kernels take, and the forms in which they read their arrays by TMA."""

import math

from cukern._base import FLOAT32, call_log
from cukern._cuda import CHUNK_BYTES, Gpu, TensorMap
from cukern._cuda.tensor_map import is_addressable
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention import pages, scores
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.tiled import arrays, schedule

WARPGROUP_ROWS = 64


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if problem.q.itemsize != 2:
        return f"they take 16-bit floats, not {problem.q.dtype}"
    if problem.page_table is not None and any(is_addressable(x) and _pool_steps(x)[2] >= 2**31 for x in problem[1:3]):
        return "the pool of pages is too large for 32-bit coordinates"
    return schedule.unsupported_reason(problem)


def is_from_start(problem: Problem) -> bool:
    """Config::FROM_START."""
    return problem.masked or bool(problem.mask_mod or problem.options.dropped) or problem.page_table is not None


def readable(problem: Problem, sequences: Fields) -> Problem:
    """Copies each of q, k, v and the bias if the kernels cannot read it in place."""
    if is_from_start(problem) and problem.kv_lengths is not None and not problem.offsets and problem.page_table is None:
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


def token_map(problem: Problem, x: Array, box_rows: int) -> TensorMap:
    """For packed sequences the batch axis has a token's stride, so that a neighbour's rows are out of bounds.

    See hopper/sources.cuh.
    """
    address, shape, strides = x.data.ptr, x.shape, x.strides
    if problem.offsets:
        token_stride = strides[1] if shape[1] > 1 else CHUNK_BYTES
        address -= shape[1] * token_stride * is_from_start(problem)
        shape, strides = (shape[1] + is_from_start(problem), *shape[1:]), (token_stride, token_stride, *strides[2:])
    return TensorMap(address, shape, strides, box_rows)


def kv_maps(problem: Problem, box_rows: int) -> Fields:
    """The forward kernel's fields `k`, `v` and `paging`."""
    named = {"k": problem.k, "v": problem.v}
    if problem.page_table is None:
        return {name: token_map(problem, x, box_rows) for name, x in named.items()} | {"paging": None}
    piece_rows = math.gcd(problem.k.shape[1], box_rows)
    paging = {"pages": pages.describe(problem.page_table, problem.k.shape), "piece_rows": piece_rows}
    maps = {}
    for name, x in named.items():
        unit, steps, end = _pool_steps(x)
        shape, strides = (end + 1, piece_rows, *x.shape[2:]), (unit, unit * steps["token"], *x.strides[2:])
        maps[name] = TensorMap(x.data.ptr - piece_rows * strides[1], shape, strides, piece_rows)
        paging[f"{name}_steps"] = steps
    return maps | {"paging": paging}


def _pool_steps(pool: Array) -> tuple[int, dict[str, int], int]:
    """The stride of a pool's batch coordinate, the struct PoolSteps, and the coordinate of the pool's end."""
    (count, size), strides = pool.shape[:2], pool.strides[:2]
    page, token = (stride * (length > 1) for length, stride in zip((count, size), strides, strict=True))
    unit = math.gcd(page, token) or CHUNK_BYTES
    return unit, {"page": page // unit, "token": token // unit}, ((count - 1) * page + size * token) // unit


def describe_bias(problem: Problem, box_rows: int | None) -> Fields | None:
    """The struct Bias, for a `readable` problem. `box_rows` is None for a kernel that does not stage it."""
    if (bias := problem.bias) is None:
        return None
    is_float32, tensor_map = bias.dtype == FLOAT32, None
    if box_rows and not is_float32:
        batch, head, query, key = scores.strides(bias)
        shape = *problem.q.shape[:3], problem.capacity
        tensor_map = TensorMap(bias.data.ptr, shape, (batch, query, head, key), box_rows)
    array = scores.score_array(bias)
    return {"map": tensor_map, "array": array, "is_staged": bool(tensor_map), "is_float32": is_float32}
