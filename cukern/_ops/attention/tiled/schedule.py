"""Which calls the tiled kernels take, and in what order they take their tiles. See tiled/schedule.cuh."""

import math

from cukern._base import INT32
from cukern._cuda import runtime
from cukern._ops.attention import blocks, scores, sequences
from cukern._ops.attention.problem import Fields, Problem

# The share of L2 that a section's column tiles may fill. The rest is for the rows, which pass through L2 too.
_SECTION_L2_SHARE, _FINAL_SECTION_L2_SHARE = 0.3, 0.5


def unsupported_reason(problem: Problem) -> str | None:
    """Why neither the Hopper nor the mma.sync kernels can take a call, or None."""
    (batches, q_len, heads, qk_dim), capacity, v_dim = problem.q.shape, problem.capacity, problem.v.shape[3]
    for size in (qk_dim, v_dim):
        if size % 8 or not 8 <= size <= 256:
            return f"head size {size} is not a multiple of 8 from 8 to 256"
    if 0 in (batches, q_len, heads):
        return "there are no queries"
    if 0 in (problem.keys, len(problem.k)):
        return "there are no keys"
    if max(128, heads) * batches * sequences.slots(problem, max(q_len, capacity), 128) >= blocks.MAX_TOKENS:
        return "its tokens or tiles are too many for 32-bit coordinates"
    if not scores.has_ordinary_scale(problem.options):
        return "scale or softcap is not between 1e-12 and 1e12"
    return None


def tiles_differ(problem: Problem) -> bool:
    """Whether some work tiles may take longer than others."""
    causes = problem.kv_lengths, problem.mask, problem.mask_mod, problem.offsets
    return problem.options.windowed or any(x is not None for x in causes)


def row_tiles(problem: Problem, tokens: int, block_m: int) -> int:
    """The work tiles of one head in one batch. A mask function orders whole bands."""
    if problem.mask_mod:
        return sequences.slots(problem, tokens, blocks.BAND) * (blocks.BAND // block_m)
    return sequences.slots(problem, tokens, block_m)


def by_queries(problem: Problem, block_m: int) -> Fields:
    """The struct Constants, for a kernel whose work tiles are `block_m` queries of one head."""
    _, q_len, heads, qk_dim = problem.q.shape
    kv_bytes = problem.keys * (qk_dim + problem.v.shape[3]) * problem.q.itemsize
    return constants(problem, heads, row_tiles(problem, q_len, block_m), problem.group, kv_bytes, rows_are_keys=False)


def packed_order(problem: Problem, block_m: int) -> Fields | None:
    """The struct PackedOrder, for work tiles of `block_m` queries, or None if the plain schedule orders them."""
    if not problem.offsets or problem.mask_mod or sequences.count(problem) > sequences.MAX_ORDERED:
        return None
    gpu, (_, q_len, heads, qk_dim) = runtime.current_gpu(), problem.q.shape
    capacity = heads * row_tiles(problem, q_len, block_m)
    l2_keys = gpu.l2_bytes / ((qk_dim + problem.v.shape[3]) * problem.q.itemsize)
    return {
        "tiles": runtime.empty((capacity, 4), INT32),
        "capacity": capacity,
        "heads": heads,
        "group": problem.group,
        "block_m": block_m,
        "section_keys": int(_SECTION_L2_SHARE * l2_keys),
        "final_keys": int(_FINAL_SECTION_L2_SHARE * l2_keys),
        "final_tiles": gpu.multiprocessors,
        "is_windowed": problem.options.windowed,
    }


def constants(
    problem: Problem, heads: int, row_tiles: int, sharing_heads: int, column_bytes: int, *, rows_are_keys: bool
) -> Fields:
    """The struct Constants, for `heads` x `row_tiles` work tiles in each batch.

    Each run of `sharing_heads` heads reads the same column tiles, which take `column_bytes` in all.
    """
    gpu, options, all_heads = runtime.current_gpu(), problem.options, len(problem.q) * heads
    section_heads = final_heads = 1
    if options.windowed or problem.masked or problem.mask_mod:
        section_heads, final_heads = (
            min(max(int(share * gpu.l2_bytes) // column_bytes, 1) * sharing_heads, all_heads)
            for share in (_SECTION_L2_SHARE, _FINAL_SECTION_L2_SHARE)
        )
        # If the final section had fewer tiles than SMs, its longest would start too late to end with the rest.
        final_heads = min(max(final_heads, gpu.multiprocessors // row_tiles), all_heads)
    final_first_head = (all_heads - final_heads) // section_heads * section_heads
    schedule = {
        "work_tiles": all_heads * row_tiles,
        "heads": heads,
        "section_heads": section_heads,
        "section_tiles": section_heads * row_tiles,
        "final_heads": all_heads - final_first_head,
        "final_first_tile": final_first_head * row_tiles,
        "final_first_head": final_first_head,
        "bands": blocks.describe_bands(problem.blocks[rows_are_keys]) if problem.blocks else None,
    }
    left, right = options.window(open_side=blocks.OPEN_SIDE)
    policy = scores.policy(options, problem.q.dtype)
    natural_scale = 1 if problem.has_score_terms else policy["scale"]
    return {
        "schedule": schedule,
        "window": {"left": left, "right": right},
        "group": heads // problem.k.shape[2],
        "scores": policy,
        "natural_scale": natural_scale,
        "log2_scale": natural_scale * math.log2(math.e),
    }
