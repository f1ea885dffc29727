"""Gives a call with few queries to the decoding kernels, which split the keys to fill the GPU."""

from cukern._cuda import Gpu, ceil_div
from cukern._dispatch import Array
from cukern._ops.attention.decode import cuda as decode
from cukern._ops.attention.problem import Decoding, Problem
from cukern._ops.attention.tiled import arrays, schedule

_WORK_TILE_ROWS = 128  # in the other backends
_DECODING_COST = 1.25  # the time of one of decoding's row tiles, over that of a work tile with as many keys
_MIN_KEYS_TO_SPLIT = 512  # from here on, splitting the keys saves more than the second launch costs
_KEYS_PER_QUERY = 4  # with fewer, a causal mask saves the other backends much work that decoding would do


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    (batches, q_len, heads, _), kv_heads = problem.q.shape, problem.k.shape[2]
    if problem.offsets:
        return "the sequences are packed"
    if problem.options.dropped:
        return "they have no dropout"
    call = Decoding.of(problem, allows_3xtf32=True)
    variants = decode.fitting_variants(call, gpu)
    # A huge score must cancel its LSE exactly, and only on the tensor cores do two backends sum q . k alike.
    if problem.options.return_lse and (not variants or schedule.unsupported_reason(problem)):
        return "a backward pass could not reproduce their scores"
    row_tiles = ceil_div(q_len * problem.group, variants[-1].rows if variants else decode.GENERAL_ROWS)
    work_tiles = batches * heads * ceil_div(q_len, _WORK_TILE_ROWS)
    if call.reach >= max(_MIN_KEYS_TO_SPLIT, _KEYS_PER_QUERY * q_len):
        work_tiles = max(work_tiles, gpu.multiprocessors)  # fewer would take as long, and leave SMs idle
    if q_len < call.capacity and (row_tiles == 1 or _DECODING_COST * batches * kv_heads * row_tiles <= work_tiles):
        return None
    return "there are too many queries, or too few keys, to gain by that"


def uses_tensor_cores(gpu: Gpu, problem: Problem) -> bool:
    return bool(decode.fitting_variants(Decoding.of(problem, allows_3xtf32=True), gpu))


def forward(problem: Problem, out: Array, lse: Array | None) -> None:
    call = Decoding.of(problem, allows_3xtf32=True)
    # A backward pass may follow. An unaligned view would go to the general kernel, whose scores it cannot reproduce.
    if problem.options.return_lse:
        call = call._replace(k=arrays.addressable("k", call.k), v=arrays.addressable("v", call.v))
    decode.run(call, out, lse)
