"""Gives a call with few queries to the decoding kernels, which split the keys to fill the GPU."""

from cukern._base import compute_dtype
from cukern._cuda import Gpu, ceil_div
from cukern._dispatch import Array
from cukern._ops.attention import scores
from cukern._ops.attention.decode import cuda as decode
from cukern._ops.attention.problem import Decoding, Problem
from cukern._ops.attention.tiled import arrays, schedule

_TILED_ROWS = 128  # of a work tile in the other kernels, which takes about as long as one of a decoding kernel
_LONG = 512  # keys, from which splitting them saves more than the second launch costs


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    (batches, q_len, heads, _), kv_heads = problem.q.shape, problem.k.shape[2]
    if problem.offsets:
        return "the sequences are packed"
    call = _decoding(problem)
    variants = decode.fitting_variants(call)
    # Only on the tensor cores does the backward pass get the very scores that went into the LSE.
    if problem.options.return_lse and (not variants or schedule.unsupported_reason(problem)):
        return "a backward pass could not reproduce their scores"
    row_tiles = ceil_div(q_len * problem.group, variants[-1].rows if variants else decode.GENERAL_ROWS)
    if row_tiles == 1 and q_len < call.capacity:
        return None
    tiled = max(batches * heads * ceil_div(q_len, _TILED_ROWS), gpu.multiprocessors)
    if call.reach >= max(_LONG, 4 * q_len) and 5 * batches * kv_heads * row_tiles <= 4 * tiled:
        return None
    return "there are too many queries, or too few keys, to gain by that"


def forward(problem: Problem, out: Array, lse: Array | None) -> None:
    problem = problem._replace(bias=scores.bias_in(problem.bias, compute_dtype(out.dtype)))
    if decode.fitting_variants(_decoding(problem)):
        problem = arrays.readable(problem)  # so that a view gives the same bits as its copy
    decode.run(_decoding(problem), out, lse)


def _decoding(problem: Problem) -> Decoding:
    q, k, v, options, kv_lengths, _, mask, bias = problem
    return Decoding(q, k, v, kv_lengths, None, options, None, mask, bias)
