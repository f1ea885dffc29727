"""Launches flash-decoding's two kernels, kernels/attention/decode/partial.cu and reduce.cu."""

import math
from typing import Any, NamedTuple

from cukern._base import HALF_NAMES, call_log, compute_dtype, performance
from cukern._cuda import CHUNK_BYTES, Gpu, Grid, Kernel, ceil_div, runtime
from cukern._dispatch import Array, placement
from cukern._ops import memory
from cukern._ops.attention import pages, scores
from cukern._ops.attention.decode import schedule
from cukern._ops.attention.problem import Decoding

_WARPS, _STAGES, _REDUCE_THREADS, _REDUCE_THREADS_PER_SM = 4, 3, 128, 512
_ENOUGH_SHARED_BYTES = 96 * 1024  # each SM needs this much of K/V stages to cover the latency of memory
# How many CTAs of a tensor-core variant fit on an SM, by its item size, head size, rows, and whether it takes masks.
_BLOCKS_PER_SM = {
    (2, 64, 16, False): 4,
    (2, 64, 32, False): 3,
    (2, 128, 16, False): 2,
    (2, 128, 32, False): 2,
    (2, 256, 16, False): 1,
    (2, 64, 16, True): 3,
    (2, 128, 16, True): 2,
    (2, 256, 16, True): 1,
    (4, 64, 16, False): 2,
    (4, 128, 16, False): 1,
    (4, 64, 16, True): 2,
    (4, 128, 16, True): 1,
}
_LARGEST_HEAD = 256


class Variant(NamedTuple):
    element: str  # for the general warp, the dtype that it computes in
    head_size: int  # 0 for the general warp
    rows: int
    blocks_per_sm: int
    masked: bool = False  # the general warp always takes a mask and a bias

    @property
    def columns(self) -> int:
        return self.head_size or (128 if self.element == "float32" else 64)

    def shared_bytes(self, warps: int) -> int:
        """A CTA's shared memory, from the source's WARP_BYTES and TEAM_BYTES. The general warp's is rounded up."""
        row_bytes = self.head_size * (4 if self.element == "float32" else 2)
        return (warps * _STAGES * 32 + self.rows) * row_bytes or warps * 2560


GENERAL_ROWS = 4
_GENERAL = {real: Variant(real, 0, GENERAL_ROWS, 3) for real in ("float32", "float64")}
_VARIANTS = [
    *(
        Variant(element, size, rows, blocks, masked)
        for (item_size, size, rows, masked), blocks in _BLOCKS_PER_SM.items()
        for element in (HALF_NAMES if item_size == 2 else ["float32"])
    ),
    *_GENERAL.values(),
]

PARTIAL = Kernel(
    "decode_partial",
    "kernels/attention/decode/partial.cu",
    _VARIANTS,
    dynamic_shared_bytes=max(variant.shared_bytes(_WARPS) for variant in _VARIANTS),
)
REDUCE = Kernel("decode_reduce", "kernels/attention/decode/reduce.cu", real=_GENERAL)


def forward(problem: Decoding) -> tuple[Array, Array | None]:
    q = problem.q
    sequences, q_len, heads, _ = q.shape
    out = runtime.empty((sequences, q_len, heads, problem.v.shape[3]), q.dtype)
    lse = runtime.empty((sequences, heads, q_len), compute_dtype(q.dtype)) if problem.options.return_lse else None
    if sequences * q_len * heads == 0:
        call_log.note("there are no queries, so nothing is launched")
    else:
        run(problem, out, lse)
    return out, lse


def fitting_variants(problem: Decoding) -> list[Variant]:
    """The tensor-core variants that its dtype and head sizes allow, with the fewest rows first."""
    sizes = problem.k.shape[3], problem.v.shape[3]
    if any(size % 8 or not size for size in sizes) or (problem.q.itemsize > 2 and not problem.allows_3xtf32):
        return []
    alike = [each for each in _VARIANTS if (each.element, each.masked) == (problem.q.dtype.name, problem.masked)]
    built = min((each.head_size for each in alike if each.head_size >= max(sizes)), default=None)
    return [each for each in alike if each.head_size == built]


def run(problem: Decoding, out: Array, lse: Array | None) -> None:
    q = problem.q
    # q is small, so it is copied if the kernel cannot read it in place.
    if fitting_variants(problem) and not is_in_chunks(q):
        q = memory.copy(q)
    _launch(problem._replace(q=q), runtime.current_gpu(), out, lse)


def _launch(problem: Decoding, gpu: Gpu, out: Array, lse: Array | None) -> None:
    (sequences, q_len, heads, size), kv_heads = out.shape, problem.k.shape[2]
    variant = _choose(problem, gpu)
    row_tiles = ceil_div(q_len * heads // kv_heads, variant.rows)
    column_tiles = max(ceil_div(size, variant.columns), 1)
    ctas_per_partition = kv_heads * row_tiles * column_tiles
    warps = max(count for count in range(1, _WARPS + 1) if variant.shared_bytes(count) <= gpu.shared_bytes)
    occupancy = _occupancy(gpu, variant, warps, ctas_per_partition)
    is_ragged = problem.kv_lengths is not None and problem.kv_lengths.size > 1
    split = schedule.choose(occupancy, sequences, problem.reach, is_ragged, problem.splits)
    cut = f"each sequence has {split.splits}" if split.splits else f"the batch is balanced over {split.partitions}"
    call_log.note(f"{cut} partitions of keys" + f", shared by a cluster of {split.cluster} CTAs" * (split.cluster > 1))

    is_split = split.splits != 1 and split.partitions > 1
    inputs, results = _inputs(problem), _results(out, lse, slots=split.partitions + sequences if is_split else 0)
    cuts = {
        "kv_lengths": problem.kv_lengths,
        "sequences": sequences,
        "q_len": q_len,
        "capacity": problem.capacity,
        "window": inputs["window"],
        "splits": split.splits,
        "partitions": split.splits or split.partitions,
        "min_partition_tiles": split.min_partition_tiles,
    }
    blocks = split.partitions * ctas_per_partition * split.cluster
    PARTIAL.launch(
        Grid(blocks, 32 * warps, split.cluster, variant.shared_bytes(warps)),
        variant,
        inputs=inputs,
        schedule=cuts,
        results=results,
        cluster_lanes={"shift": (split.cluster - 1).bit_length()},
        cluster=split.cluster,
        column_tiles=column_tiles,
        row_tiles=row_tiles,
        kv_heads=kv_heads,
    )
    if not is_split:
        return

    work_tiles, merges = min(sequences, split.partitions - 1), q_len * heads * results["parts"]
    threads = gpu.multiprocessors * _REDUCE_THREADS_PER_SM
    # With `splits` a result's bits must not depend on the batch, so neither may the order of merging.
    shift = schedule.merge_shift(threads, merges * (1 if problem.splits else work_tiles), split.max_splits)
    ctas_per_work_tile = ceil_div(merges << shift, _REDUCE_THREADS)
    REDUCE.launch(
        Grid(work_tiles * ctas_per_work_tile, _REDUCE_THREADS, pdl=True),
        compute_dtype(out.dtype).name,
        schedule=cuts,
        results=results,
        lanes={"shift": shift},
        is_by_boundary=work_tiles < sequences,
        ctas_per_work_tile=ctas_per_work_tile,
        parts=results["parts"],
        heads=heads,
    )


def is_in_chunks(x: Array) -> bool:
    """Whether each head is whole, aligned chunks."""
    is_whole = x.strides[3] == x.itemsize and x.shape[3] * x.itemsize % CHUNK_BYTES == 0
    strides = (x.strides[axis] for axis in range(3) if x.shape[axis] != 1)
    return is_whole and math.gcd(placement.address(x), *strides) % CHUNK_BYTES == 0


def _fits_int32(problem: Decoding, gpu: Gpu) -> bool:
    sequences, q_len, heads, _ = problem.q.shape
    tiles = ceil_div(problem.reach, schedule.BLOCK_N) + schedule.GAP_TILES
    slots = sequences * (min(problem.splits or 0, tiles) + 1) + max(_BLOCKS_PER_SM.values()) * gpu.multiprocessors
    parts = slots * q_len * heads * schedule.parts_of(problem.v.shape[3])
    return bool(max(*problem.k.shape, problem.capacity, sequences * tiles) < 2**29 and parts < 2**31)


def _choose(problem: Decoding, gpu: Gpu) -> Variant:
    q, k, v = problem[:3]
    size = max(k.shape[3], v.shape[3])
    remedy = None
    if q.itemsize != 2 and not problem.allows_3xtf32:
        reason, remedy = "the dtypes are not all float16 or all bfloat16", "give q and both caches the same one"
    elif not (variants := fitting_variants(problem)):
        reason = f"the head sizes are not multiples of 8 from 8 to {_LARGEST_HEAD}"
        remedy = "pad the heads with zeros, and pass the unpadded size's scale" if size < _LARGEST_HEAD else None
    elif not (is_in_chunks(k) and is_in_chunks(v)):
        reason = "a cache's heads are not contiguous and aligned to 16 bytes"
        remedy = "keep the caches in arrays whose last axis is the head, as from ck.ascontiguousarray"
    elif not _fits_int32(problem, gpu):
        reason = "its indices need 64 bits"
    else:
        call_log.note("tensor cores, because the dtype, head sizes and strides fit")
        return variants[-1 if q.shape[1] * q.shape[2] > 16 * k.shape[2] else 0]
    call_log.note(f"no tensor cores, because {reason}")
    if remedy and k.itemsize == 2 and len(q) * problem.reach * k.shape[2] * size >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            reason,
            f"attention_decode, or attention with few queries, takes the slow, general kernel since {reason}; {remedy}",
        )
    return _GENERAL[compute_dtype(q.dtype).name]


def _occupancy(gpu: Gpu, variant: Variant, warps: int, ctas_per_partition: int) -> schedule.Occupancy:
    shared_bytes = variant.shared_bytes(warps)
    blocks_per_sm = min(variant.blocks_per_sm, gpu.shared_bytes // shared_bytes)
    resident = gpu.multiprocessors * blocks_per_sm // ctas_per_partition
    enough_blocks = gpu.multiprocessors * ceil_div(_ENOUGH_SHARED_BYTES, shared_bytes)
    enough = min(max((enough_blocks + ctas_per_partition // 4) // ctas_per_partition, 1), resident)
    cluster = PARTIAL.largest_cluster(variant, gpu, threads=32 * warps, shared_bytes=shared_bytes)
    # Clusters do not pack tightly, so they need room to spare. They merge a fixed number of warps.
    return schedule.Occupancy(resident, enough, cluster if resident >= 2 * enough and warps == _WARPS else 1)


def _inputs(problem: Decoding) -> dict[str, Any]:
    q, k, v = problem[:3]
    return {
        "q": _heads(q),
        "k": _heads(k),
        "v": _heads(v),
        "pages": pages.describe(problem.page_table, k.shape),
        "window": {"left": problem.options.window(problem.reach)[0], "right": problem.options.window(q.shape[1])[1]},
        "q_len": q.shape[1],
        "group": q.shape[2] // k.shape[2],
        "scores": scores.policy(problem.options, q.dtype),
        "mask": scores.score_array(problem.mask),
        "bias": scores.score_array(problem.bias),
    }


def _heads(x: Array) -> dict[str, Any]:
    strides = zip(("outer_stride", "token_stride", "head_stride", "column_stride"), x.strides, strict=True)
    return {"data": x, **dict(strides), "size": x.shape[3], "dtype": x.dtype}


def _results(out: Array, lse: Array | None, slots: int) -> dict[str, Any]:
    """Allocates the slots in one array: their columns, and then a maximum and a sum for each of their rows."""
    _, q_len, heads, size = out.shape
    rows, parts = slots * q_len * heads, schedule.parts_of(size)
    columns = rows * parts * schedule.PARTIAL_COLUMNS
    scratch = runtime.empty((columns + 2 * rows,), compute_dtype(out.dtype)) if slots else None
    return {
        "out": out,
        "lse": lse,
        "slot_columns": scratch,
        "slot_softmax": None if scratch is None else scratch[columns:],
        "q_len": q_len,
        "heads": heads,
        "size": size,
        "parts": parts,
        "dtype": out.dtype,
    }
