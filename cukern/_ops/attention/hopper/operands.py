"""Which calls the Hopper kernels take, and the forms in which they read their arrays by TMA."""

from cukern._base import FLOAT32, call_log
from cukern._cuda import Gpu, TensorMap
from cukern._cuda.tensor_map import is_addressable
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention import scores
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.tiled import arrays, schedule

WARPGROUP_ROWS = 64


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if problem.q.itemsize != 2:
        return f"they take 16-bit floats, not {problem.q.dtype}"
    return schedule.unsupported_reason(problem)


def readable(problem: Problem, sequences: Fields) -> Problem:
    """Copies each of q, k, v and the bias if the kernels cannot read it in place."""
    if problem.masked and problem.kv_lengths is not None:
        call_log.note("k and v are copied with zeros past kv_lengths: with a mask or bias, tiles reach past a length")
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
    """For packed sequences the batch axis has a token's stride, so that rows before a sequence are out of bounds."""
    shape, strides = x.shape, x.strides
    if problem.offsets:
        shape, strides = (shape[1], *shape[1:]), (strides[1], *strides[1:])
    return TensorMap(x.data.ptr, shape, strides, box_rows)


def describe_bias(problem: Problem, box_rows: int | None) -> Fields | None:
    """The struct Bias, for a `readable` problem. `box_rows` is None for a kernel that does not stage it."""
    if (bias := problem.bias) is None:
        return None
    is_float32, tensor_map = bias.dtype == FLOAT32, None
    if box_rows and not is_float32:
        batch, head, query, key = scores.strides(bias)
        shape = *problem.q.shape[:3], problem.k.shape[1]
        tensor_map = TensorMap(bias.data.ptr, shape, (batch, query, head, key), box_rows)
    array = scores.score_array(bias)
    return {"map": tensor_map, "array": array, "is_staged": bool(tensor_map), "is_float32": is_float32}
