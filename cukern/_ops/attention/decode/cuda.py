"""Launches flash-decoding's two kernels, kernels/attention/decode/partial.cu and reduce.cu."""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from cukern._base import HALF_NAMES, call_log, compute_dtype, performance
from cukern._cuda import Gpu, Grid, Kernel, ceil_div, runtime
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention import pages, program, scores
from cukern._ops.attention.decode import caches, latent, schedule
from cukern._ops.attention.problem import Decoding, Fields
from cukern._ops.attention.program import PLAIN, Features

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
# For an 8-bit cache, by the head size, rows and masks: how many CTAs an SM gets, and each warp's stages.
_QUANTIZED_TILINGS = {
    (64, 8, False): (3, 4),
    (64, 16, False): (4, 3),
    (64, 32, False): (3, 5),
    (128, 8, False): (4, 3),
    (128, 16, False): (3, 3),
    (128, 32, False): (2, 5),
    (256, 8, False): (2, 3),
    (256, 16, False): (2, 3),
    (64, 8, True): (3, 4),
    (64, 16, True): (3, 3),
    (128, 8, True): (3, 3),
    (128, 16, True): (2, 3),
    (256, 8, True): (2, 3),
    (256, 16, True): (2, 3),
}
_LARGEST_HEAD = 256


class Variant(NamedTuple):
    element: str  # for the general warp, the dtype that it computes in
    head_size: int  # 0 for the general warp
    rows: int
    blocks_per_sm: int
    masked: bool = False  # the general warp always takes a mask and a bias
    program: Features = PLAIN
    k_format: str = caches.PLAIN
    v_format: str = caches.PLAIN
    stages: int = _STAGES

    @property
    def columns(self) -> int:
        return self.head_size or (128 if self.element == "float32" else 64)

    def shared_bytes(self, warps: int) -> int:
        """A CTA's shared memory, from the source's WARP_BYTES and TEAM_BYTES. The general warp's is rounded up."""
        if self.head_size and self.k_format != caches.PLAIN:  # each row also has a float32 scale
            return warps * self.stages * 32 * (self.head_size + 4) + self.rows * (2 * self.head_size + 4)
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

# These widen the codes to float16, and take q in either 16-bit dtype.
_QUANTIZED = [
    Variant("float16", size, rows, blocks, masked, stages=stages)
    for (size, rows, masked), (blocks, stages) in _QUANTIZED_TILINGS.items()
]
# K and V may have any pair of formats, so only a sample is declared.
_SAMPLED_FORMATS = "int8", "e4m3", "e4m3", "e4m3", "int8"  # in turn, so that each head size has both
_QUANTIZED_SAMPLE = [
    *(
        each._replace(k_format=name, v_format=name)
        for each, name in zip(_QUANTIZED, cycle(_SAMPLED_FORMATS))
        if not each.masked or (each.head_size, each.rows) in ((64, 16), (256, 8))
    ),
    _GENERAL["float32"]._replace(k_format="e4m3", v_format="int8"),
]

PARTIAL = program.kernel(
    "decode_partial",
    "decode/partial.cu",
    [*_VARIANTS, *_QUANTIZED_SAMPLE],
    dynamic_shared_bytes=max(variant.shared_bytes(_WARPS) for variant in _VARIANTS),
)


class _Merging(NamedTuple):
    real: str
    parts: int = 1


REDUCE = Kernel(
    "decode_reduce",
    "kernels/attention/decode/reduce.cu",
    [*map(_Merging, _GENERAL), _Merging("float32", latent.MERGED_PARTS)],
)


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


def fitting_variants(problem: Decoding, gpu: Gpu) -> Sequence[Variant | latent.Variant]:
    """The tensor-core variants that its dtype and head sizes allow, with the fewest rows first."""
    sizes = problem.k.shape[3], problem.v.shape[3]
    is_quantized, (element, masked) = _is_quantized(problem), problem.variant_kind
    if any(size % (16 if is_quantized else 8) or not size for size in sizes):
        return []
    if problem.q.itemsize > 2 and not problem.allows_3xtf32:
        return []
    if is_quantized:
        alike = [each for each in _QUANTIZED if each.masked == masked]
    elif max(sizes) > _LARGEST_HEAD:
        return latent.fitting_variants(problem, gpu)
    else:
        alike = [each for each in _VARIANTS if (each.element, each.masked) == (element, masked)]
    built = min((each.head_size for each in alike if each.head_size >= max(sizes)), default=None)
    return [each._replace(masked=problem.masked) for each in alike if each.head_size == built]


def _is_quantized(problem: Decoding) -> bool:
    return {caches.format_of(problem.k), caches.format_of(problem.v)} != {caches.PLAIN}


def run(problem: Decoding, out: Array, lse: Array | None) -> None:
    q, gpu = problem.q, runtime.current_gpu()
    # q is small, so it is copied if the kernel cannot read it in place.
    if fitting_variants(problem, gpu) and not memory.has_whole_chunks(q):
        q = memory.copy(q)
    _launch(problem._replace(q=q, bias=scores.bias_in(problem.bias, compute_dtype(q.dtype))), gpu, out, lse)


def _launch(problem: Decoding, gpu: Gpu, out: Array, lse: Array | None) -> None:
    (sequences, q_len, heads, size), kv_heads = out.shape, problem.k.shape[2]
    # Sinks are a pointer in Results, so they need no kernel of their own.
    variant = _choose(problem, gpu)._replace(program=program.features(problem._replace(sinks=None)))
    row_tiles = ceil_div(q_len * heads // kv_heads, variant.rows)
    column_tiles = max(ceil_div(size, variant.columns), 1) if isinstance(variant, Variant) else 1
    ctas_per_partition = kv_heads * row_tiles * column_tiles
    if isinstance(variant, Variant):
        variant = variant._replace(k_format=caches.format_of(problem.k), v_format=caches.format_of(problem.v))
        occupancy = _occupancy(gpu, variant, ctas_per_partition)
    else:
        occupancy = latent.occupancy(gpu, variant, ctas_per_partition)
    is_ragged = problem.kv_lengths is not None and problem.kv_lengths.size > 1
    split = schedule.choose(occupancy, sequences, problem.reach, is_ragged, problem.splits)
    cut = f"each sequence has {split.splits}" if split.splits else f"the batch is balanced over {split.partitions}"
    call_log.note(f"{cut} partitions of keys" + f", shared by a cluster of {split.cluster} CTAs" * (split.cluster > 1))

    is_split = split.splits != 1 and split.partitions > 1
    inputs = _inputs(problem)
    results = _results(out, lse, inputs["program"]["sinks"], slots=split.partitions + sequences if is_split else 0)
    cuts = {
        "kv_lengths": problem.kv_lengths,
        "sequences": sequences,
        "q_len": q_len,
        "capacity": problem.capacity,
        "window": inputs["window"],
        "splits": split.splits,
        "partitions": split.splits or split.partitions,
        "min_partition_tiles": split.min_partition_tiles,
        "even_splits": split.even_splits or 1,
        "may_be_even": split.even_splits > 0,
    }
    blocks = split.partitions * ctas_per_partition * split.cluster
    fields = {"inputs": inputs, "schedule": cuts, "results": results, "row_tiles": row_tiles, "kv_heads": kv_heads}
    if isinstance(variant, Variant):
        warps, lanes = _warps(gpu, variant), {"shift": (split.cluster - 1).bit_length()}
        grid = Grid(blocks, 32 * warps, split.cluster, variant.shared_bytes(warps), pdl=True)
        fields["scales"] = {"k": caches.describe_scales(problem.k), "v": caches.describe_scales(problem.v)}
        PARTIAL.launch(grid, variant, cluster_lanes=lanes, cluster=split.cluster, column_tiles=column_tiles, **fields)
    else:
        latent.launch(problem, variant, blocks, **fields)
    if is_split:
        _reduce(problem, gpu, split, 1 if isinstance(variant, Variant) else latent.MERGED_PARTS, cuts, results)


def _reduce(
    problem: Decoding, gpu: Gpu, split: schedule.Schedule, parts_per_thread: int, cuts: Fields, results: Fields
) -> None:
    (sequences, q_len, heads, _), parts = problem.q.shape, ceil_div(results["parts"], parts_per_thread)
    work_tiles, merges = min(sequences, split.partitions - 1), q_len * heads * parts
    threads = gpu.multiprocessors * _REDUCE_THREADS_PER_SM
    # With `splits` a result's bits must not depend on the batch, so neither may the order of merging.
    shift = schedule.merge_shift(threads, merges * (1 if problem.splits else work_tiles), split.usual_splits)
    ctas_per_work_tile = ceil_div(merges << shift, _REDUCE_THREADS)
    REDUCE.launch(
        Grid(work_tiles * ctas_per_work_tile, _REDUCE_THREADS, pdl=True),
        (compute_dtype(problem.q.dtype).name, parts_per_thread),
        schedule=cuts,
        results=results,
        lanes={"shift": shift},
        is_by_boundary=work_tiles < sequences,
        ctas_per_work_tile=ctas_per_work_tile,
        parts=parts,
        heads=heads,
    )


def _fits_int32(problem: Decoding, gpu: Gpu) -> bool:
    sequences, q_len, heads, _ = problem.q.shape
    tiles = ceil_div(problem.reach, schedule.BLOCK_N) + schedule.GAP_TILES
    slots = sequences * (min(problem.splits or 0, tiles) + 1) + max(_BLOCKS_PER_SM.values()) * gpu.multiprocessors
    parts = slots * q_len * heads * schedule.parts_of(problem.v.shape[3])
    return bool(max(*problem.k.shape, problem.capacity, sequences * tiles) < 2**29 and parts < 2**31)


def _choose(problem: Decoding, gpu: Gpu) -> Variant | latent.Variant:
    q, k, v = map(caches.values, problem[:3])
    size = max(k.shape[3], v.shape[3])
    remedy = None
    if (k.itemsize == 1) != (v.itemsize == 1):
        reason, remedy = "only one cache is quantised", "quantise both or neither"
    elif _is_quantized(problem) and q.itemsize != 2:
        reason, remedy = f"q is {q.dtype} and the caches are quantised", "cast q to float16 or bfloat16"
    elif _is_quantized(problem) and not fitting_variants(problem, gpu):
        reason = f"the head sizes of a quantised cache are not multiples of 16, up to {_LARGEST_HEAD}"
        remedy = "keep the caches in 16 bits"
    elif q.itemsize != 2 and not problem.allows_3xtf32:
        reason, remedy = "the dtypes are not all float16 or all bfloat16", "give q and both caches the same one"
    elif not (variants := fitting_variants(problem, gpu)):
        reason = f"the head sizes are not multiples of 8, up to {latent.QK_DIM} for K and {latent.V_DIM} for V"
        if k.shape[3] <= latent.QK_DIM and v.shape[3] <= latent.V_DIM:
            remedy = "pad the heads with zeros, and pass the unpadded size's scale"
    elif not (memory.has_whole_chunks(k) and memory.has_whole_chunks(v)):
        reason = "a cache's heads are not contiguous and aligned to 16 bytes"
        remedy = "keep the caches in arrays whose last axis is the head, as from ck.ascontiguousarray"
    elif not _fits_int32(problem, gpu):
        reason = "its indices need 64 bits"
    else:
        call_log.note("tensor cores, because the dtype, head sizes and strides fit")
        return next((each for each in variants if q.shape[1] * q.shape[2] <= each.rows * k.shape[2]), variants[-1])
    call_log.note(f"no tensor cores, because {reason}")
    is_narrow = k.itemsize == 2 or _is_quantized(problem)
    if remedy and is_narrow and len(q) * problem.reach * k.shape[2] * size >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            reason,
            f"attention_decode, or attention with few queries, takes the slow, general kernel since {reason}; {remedy}",
        )
    return _GENERAL[compute_dtype(q.dtype).name]


def _warps(gpu: Gpu, variant: Variant) -> int:
    return max(count for count in range(1, _WARPS + 1) if variant.shared_bytes(count) <= gpu.shared_bytes)


def _occupancy(gpu: Gpu, variant: Variant, ctas_per_partition: int) -> schedule.Occupancy:
    warps = _warps(gpu, variant)
    shared_bytes = variant.shared_bytes(warps)
    blocks_per_sm = min(variant.blocks_per_sm, gpu.shared_bytes // shared_bytes)
    resident = gpu.multiprocessors * blocks_per_sm // ctas_per_partition
    # A function's loads stall its warp, so it takes twice the warps to keep memory busy.
    enough_bytes = _ENOUGH_SHARED_BYTES * (1 + variant.program.has_functions)
    enough_blocks = gpu.multiprocessors * ceil_div(enough_bytes, shared_bytes)
    enough = min(max((enough_blocks + ctas_per_partition // 4) // ctas_per_partition, 1), resident)
    cluster = PARTIAL.largest_cluster(variant, gpu, threads=32 * warps, shared_bytes=shared_bytes)
    # Clusters do not pack tightly, so they need room to spare. They merge a fixed number of warps.
    return schedule.Occupancy(resident, enough, cluster if resident >= 2 * enough and warps == _WARPS else 1)


def _inputs(problem: Decoding) -> Fields:
    q, k, v = problem[:3]
    return {
        "q": caches.describe(q),
        "k": caches.describe(k),
        "v": caches.describe(v),
        "pages": pages.describe(problem.page_table, k.shape),
        "window": {"left": problem.options.window(problem.reach)[0], "right": problem.options.window(q.shape[1])[1]},
        "q_len": q.shape[1],
        "group": q.shape[2] // k.shape[2],
        "scores": scores.policy(problem.options, q.dtype),
        "mask": scores.score_array(problem.mask),
        "bias": scores.score_array(problem.bias),
        "program": program.inputs(problem),
    }


def _results(out: Array, lse: Array | None, sinks: Fields | None, slots: int) -> Fields:
    """Allocates the slots in one array: their columns, and then a maximum and a sum for each of their rows."""
    _, q_len, heads, size = out.shape
    rows, parts = slots * q_len * heads, schedule.parts_of(size)
    columns = rows * parts * schedule.PARTIAL_COLUMNS
    scratch = runtime.empty((columns + 2 * rows,), compute_dtype(out.dtype)) if slots else None
    return {
        "out": out,
        "lse": lse,
        "sinks": sinks,
        "slot_columns": scratch,
        "slot_softmax": None if scratch is None else scratch[columns:],
        "q_len": q_len,
        "heads": heads,
        "size": size,
        "parts": parts,
        "dtype": out.dtype,
    }
