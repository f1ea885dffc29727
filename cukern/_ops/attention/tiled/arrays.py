"""Brings (batch, token, head, column) arrays into the forms that the tiled kernels read and write."""

from cukern._base import FLOAT32, call_log
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, ceil_div, runtime
from cukern._cuda.tensor_map import is_addressable
from cukern._dispatch import Array
from cukern._ops.attention import scores
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.memory import copy

_UNUSED_KEYS = Kernel("attention_unused_keys", "kernels/attention/tiled/unused_keys.cu")


def readable(problem: Problem) -> Problem:
    """Copies each of q, k and v if it cannot be read in place. A bias comes out in their dtype or in float32."""
    q, k, v = map(addressable, "qkv", problem[:3])
    return problem._replace(q=q, k=k, v=v, bias=scores.bias_in(problem.bias, FLOAT32, q.dtype))


def addressable(name: str, x: Array) -> Array:
    if is_addressable(x):
        return x
    call_log.note(
        f"{name} is copied first: it needs contiguous heads, and other strides in non-negative multiples of 16 bytes"
    )
    return copy(x)


def row_array(problem: Problem, x: Array | None, *, is_paged: bool = False) -> Fields | None:
    """The struct RowArray. A (batch, head, token) array, like the LSE, counts as having one column."""
    if x is None:
        return None
    x = x if x.ndim == 4 else x[..., None].swapaxes(1, 2)
    batch, row, head, _ = x.strides
    batch = row if problem.offsets and not is_paged else batch
    return {"data": x, "batch_stride": batch, "row_stride": row, "head_stride": head, "columns": x.shape[3]}


def overwrite_unused_keys(problem: Problem, sequences: Fields, k: Array, v: Array) -> None:
    """Clears contiguous arrays past each length. Without lengths, only the extra packed sequence has such keys."""
    count = 1 if problem.kv_lengths is None else sequences["count"]
    ctas_per_sequence = ceil_div(4 * runtime.current_gpu().multiprocessors, count)
    _UNUSED_KEYS.launch(
        Grid(count * ctas_per_sequence, 256),
        k={"data": k, "token_chunks": k.shape[2] * k.shape[3] * k.itemsize // CHUNK_BYTES},
        v={"data": v, "token_chunks": v.shape[2] * v.shape[3] * v.itemsize // CHUNK_BYTES},
        sequences=sequences,
        first_sequence=sequences["count"] - count,
        ctas_per_sequence=ctas_per_sequence,
    )
