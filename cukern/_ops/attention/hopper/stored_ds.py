"""Plans the array in which wide heads' dS waits for the GEMM for dQ. See hopper/backward/stored_ds.cuh.

dS is quadratic in the length. To keep memory linear, a call runs in chunks of a few heads, which share one array.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cukern._cuda import ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops.attention import program
from cukern._ops.attention.problem import Fields, Gradients, Outputs, Problem
from cukern._ops.attention.tiled.backward import scratch_limit

PANEL_KEYS, PANEL_QUERIES = 128, 64
# Rough costs: of one GEMM on a panel, for each column of a head, and of the launches for one chunk.
_MICROSECONDS_PER_COLUMN, _CHUNK_MICROSECONDS = 2.8e-3, 20
# The GEMMs of all passes. The one that reads dS counts for more than one, as it waits for memory.
_GEMMS_IF_STORED, _GEMMS_IF_RECOMPUTED = 6.4, 8


class Layout(NamedTuple):
    """The fields of the struct StoredDs that place one head's panels."""

    head_panels: int
    query_tiles: int
    left_tiles: int
    right_tiles: int
    growing_tiles: int
    most_panels: int


class Chunk(NamedTuple):
    """Whole batches, or some KV heads of one batch with all their query heads."""

    batches: int
    kv_heads: int


def layout(problem: Problem) -> Layout:
    q_len, kv_len = problem.q.shape[1], problem.k.shape[1]
    query_tiles, key_tiles = ceil_div(q_len, PANEL_QUERIES), ceil_div(kv_len, PANEL_KEYS)
    left, right = (ceil_div(side, PANEL_QUERIES) for side in problem.options.window(q_len + kv_len))
    most = min(left + 2 + right, query_tiles)
    growing = min(max(ceil_div(most - 2 - right, 2), 0), key_tiles)
    panels = growing * (growing + 1 + right) + (key_tiles - growing) * most
    return Layout(panels, query_tiles, left, right, growing, most)


def choose_chunk(problem: Problem) -> Chunk | None:
    """The fastest chunk whose dS may be stored, or None if dS is better computed again."""
    (batches, _, _, qk_dim), (_, kv_len, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    is_dense = problem.kv_lengths is None and not problem.offsets and not problem.masked
    # Functions and dropout number the batches and heads of the whole call, which a chunk does not know.
    if max(qk_dim, v_dim) <= 128 or not is_dense or program.of_backward(problem) != program.PLAIN:
        return None
    panels, sms = layout(problem), runtime.current_gpu().multiprocessors
    head_bytes = panels.head_panels * PANEL_KEYS * PANEL_QUERIES * problem.q.itemsize
    most_heads = scratch_limit(problem) // (head_bytes * problem.group)

    def microseconds(chunk: Chunk, gemms: float) -> float:
        def of_part(part: Chunk) -> float:
            heads = part.batches * part.kv_heads * problem.group
            waves = heads * ceil_div(kv_len, PANEL_KEYS) / sms
            steps = max(heads * panels.head_panels / sms, panels.most_panels)
            if not problem.options.windowed:
                steps = math.ceil(waves) * panels.most_panels
            return float(steps * gemms * max(qk_dim, v_dim) * _MICROSECONDS_PER_COLUMN + _CHUNK_MICROSECONDS)

        return sum(
            batch_count * head_count * of_part(Chunk(batch_size, head_size))
            for batch_count, batch_size in _cut(batches, chunk.batches)
            for head_count, head_size in _cut(kv_heads, chunk.kv_heads)
        )

    chunks = [Chunk(1, size) for size in _even_sizes(kv_heads, most_heads)]
    chunks += [Chunk(size, kv_heads) for size in _even_sizes(batches, most_heads // kv_heads)]
    best = min(chunks, key=lambda chunk: microseconds(chunk, _GEMMS_IF_STORED), default=None)
    recomputed = microseconds(Chunk(batches, kv_heads), _GEMMS_IF_RECOMPUTED)
    return best if best and microseconds(best, _GEMMS_IF_STORED) < recomputed else None


def _even_sizes(total: int, most: int) -> list[int]:
    """The few largest sizes up to `most` that cut `total` into nearly equal parts."""
    if most == 0:
        return []
    fewest = ceil_div(total, most)
    return [ceil_div(total, parts) for parts in range(fewest, fewest + 3)]


def _cut(total: int, size: int) -> list[tuple[int, int]]:
    """How many parts there are of each size."""
    return [(total // size, size), (int(total % size > 0), total % size)]


def allocate(problem: Problem, chunk: Chunk) -> Array:
    """(panel, key, 1, query), which has the axes that a tensor map takes."""
    panels = chunk.batches * chunk.kv_heads * problem.group * layout(problem).head_panels
    return runtime.empty((panels, PANEL_KEYS, 1, PANEL_QUERIES), problem.q.dtype)


def describe(problem: Problem, ds: Array) -> Fields:
    """The struct StoredDs, for the problem of one chunk."""
    return {"data": ds, "heads": problem.q.shape[2], **layout(problem)._asdict()}


def split(
    problem: Problem, outputs: Outputs, gradients: Gradients, chunk: Chunk
) -> Iterator[tuple[Problem, Outputs, Gradients]]:
    """Each chunk as a call of its own, on views."""
    (q, k, v, *_), (out, lse, dout, dlse), (dq, dk, dv, *_) = problem, outputs, gradients
    for batch in range(0, len(q), chunk.batches):
        for head in range(0, k.shape[2], chunk.kv_heads):
            batches, end = slice(batch, batch + chunk.batches), head + chunk.kv_heads
            of_rows = batches, slice(head * problem.group, end * problem.group)
            of_q, of_k = (batches, slice(None), of_rows[1]), (batches, slice(None), slice(head, end))
            yield (
                problem._replace(q=q[of_q], k=k[of_k], v=v[of_k]),
                Outputs(out[of_q], lse[of_rows], dout[of_q], None if dlse is None else dlse[of_rows]),
                Gradients(dq[of_q], dk[of_k], dv[of_k], None),
            )
