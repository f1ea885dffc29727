"""Launches kernels/attention/hopper.cu: which calls it takes, with which tiles, and in what order."""

import math
from functools import lru_cache
from typing import NamedTuple

from cukern import _trace
from cukern._arrays import Array
from cukern._cuda import runtime, structs
from cukern._cuda.kernel import Kernel
from cukern._cuda.layout import ceil_div
from cukern._cuda.runtime import Gpu
from cukern._cuda.structs import DIVISOR, F32, I32, INDEX_ARRAY, POINTER, TENSOR_MAP, U32, Struct, divisor
from cukern._cuda.tensor_map import is_addressable, tensor_map
from cukern._dtypes import DType
from cukern._ops.attention.options import Options
from cukern._ops.attention.problem import Problem
from cukern._ops.memory import copy

Shape = tuple[int, ...]

_MAX_LENGTH = 2**29  # positions, a window added, must fit in int32
_WARP_ROWS, _WARPGROUP_ROWS = 16, 64
_SECTION_L2_SHARE, _FINAL_SECTION_L2_SHARE = 0.3, 0.5  # for K and V; Q and the output pass through L2 too


class Variant(NamedTuple):
    """See Config in hopper/config.cuh."""

    element: str
    qk_dim: int
    v_dim: int
    consumers: int
    block_keys: int
    q_stages: int
    kv_stages: int
    out_columns: int
    can_pair: bool


# A call takes the first head sizes that cover its own. Causal counts as a window.
_TILES = {
    # (qk_dim, v_dim, windowed): (consumers, block_keys, q_stages, kv_stages, out_columns, can_pair)
    (64, 64, False): (3, 128, 2, 8, 64, False),
    (64, 64, True): (3, 128, 2, 8, 64, False),
    (96, 96, False): (3, 96, 1, 4, 128, False),
    (96, 96, True): (3, 96, 1, 4, 128, False),
    (128, 128, False): (2, 128, 2, 4, 128, True),
    (128, 128, True): (2, 128, 2, 4, 128, False),
    (192, 128, False): (2, 96, 1, 4, 64, True),
    (192, 128, True): (2, 128, 1, 3, 64, False),
    (192, 192, False): (2, 96, 1, 4, 64, True),
    (192, 192, True): (2, 128, 1, 3, 64, False),
    (256, 256, False): (2, 64, 1, 4, 128, True),
    (256, 256, True): (2, 64, 1, 4, 128, False),
}


def _variant(element: str, qk_dim: int, v_dim: int, windowed: bool) -> Variant:
    """Lengths have no say here, so that a new one never recompiles."""
    qk_dim, v_dim, _ = next(sizes for sizes in _TILES if qk_dim <= sizes[0] and v_dim <= sizes[1])
    return Variant(element, qk_dim, v_dim, *_TILES[qk_dim, v_dim, windowed])


_SCHEDULE = Struct(
    tiles=U32,
    last_tile_row=I32,
    heads=DIVISOR,
    section_heads=DIVISOR,
    section_tiles=DIVISOR,
    final_heads=DIVISOR,
    final_first_tile=U32,
    final_first_head=U32,
)
_VISIBILITY = Struct(q_len=I32, kv_capacity=I32, left=I32, right=I32)
_PLAN = Struct(schedule=_SCHEDULE, visibility=_VISIBILITY, group=DIVISOR, cap_scale=F32, log2_scale=F32)
_PARAMS = Struct(
    q=TENSOR_MAP,
    k=TENSOR_MAP,
    v=TENSOR_MAP,
    out=TENSOR_MAP,
    lse=POINTER,
    counter=POINTER,
    kv_lengths=INDEX_ARRAY,
    plan=_PLAN,
)
KERNEL = Kernel(
    "attention_hopper",
    "kernels/attention/hopper.cu",
    _PARAMS,
    [_variant(element, *key) for element in ("float16", "bfloat16") for key in _TILES],
    dynamic_shared_bytes=227 * 1024,  # all there is: a block has its SM to itself
)


def obstacle(gpu: Gpu, problem: Problem) -> str | None:
    """Why this kernel cannot take a call, or None if it can."""
    return _obstacle(gpu, problem.q.dtype, problem.q.shape, problem.v.shape, problem.options)


@lru_cache(maxsize=1024)
def _obstacle(gpu: Gpu, dtype: DType, q_shape: Shape, v_shape: Shape, options: Options) -> str | None:
    (batches, q_len, heads, qk_dim), (_, capacity, _, v_dim) = q_shape, v_shape
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if dtype.itemsize != 2:
        return f"wgmma has no true {dtype}"
    for size in (qk_dim, v_dim):
        if size % 8 or not 8 <= size <= 256:
            return f"head size {size} is not a multiple of 8 from 8 to 256"
    if capacity == 0:
        return "there are no keys"
    if max(q_len, capacity, batches * heads * ceil_div(q_len, 128)) >= _MAX_LENGTH:
        return "its lengths or tiles are too many for 32-bit coordinates"
    # The kernel compares scores before it scales them, and scales the -inf of hidden keys too.
    if not all(1e-12 < x < 1e12 for x in (options.scale, options.softcap or 1)):
        return "scale or softcap is not between 1e-12 and 1e12"
    return None


class _Plan(NamedTuple):
    variant: Variant
    blocks: int
    cluster: int
    tiles_differ: bool
    packed: bytes


def forward(gpu: Gpu, problem: Problem, out: Array, lse: Array | None) -> None:
    q, k, v, options, kv_lengths, *_ = problem
    plan = _plan(gpu, q.dtype, q.shape, v.shape, options, kv_lengths is not None)
    q, k, v = _addressable("q", q), _addressable("k", k), _addressable("v", v)
    counter = runtime.zeroed_counter(gpu.index) if plan.tiles_differ else None
    box_keys = plan.variant.block_keys // plan.cluster
    params = _PARAMS.pack(
        q=tensor_map(q, _WARPGROUP_ROWS),
        k=tensor_map(k, box_keys),
        v=tensor_map(v, box_keys),
        out=tensor_map(out, _WARP_ROWS),
        lse=structs.pointer(lse),
        counter=structs.pointer(counter),
        kv_lengths=structs.index_array(kv_lengths),
        plan=plan.packed,
    )
    threads = 128 * (1 + plan.variant.consumers)
    KERNEL.launch(plan.variant, gpu, params, blocks=plan.blocks, threads=threads, cluster=plan.cluster)


def _addressable(name: str, x: Array) -> Array:
    if is_addressable(x):
        return x
    _trace.note(f"{name} is copied first: TMA needs contiguous heads, and other steps forward by multiples of 16 bytes")
    return copy(x)


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, dtype: DType, q_shape: Shape, v_shape: Shape, options: Options, has_lengths: bool) -> _Plan:
    (batches, q_len, heads, qk_dim), (_, capacity, kv_heads, v_dim) = q_shape, v_shape
    windowed = options.left is not None or options.right is not None
    variant = _variant(dtype.name, qk_dim, v_dim, windowed)
    tile_rows = _WARPGROUP_ROWS * variant.consumers
    row_tiles = ceil_div(q_len, tile_rows)
    tiles = batches * heads * row_tiles
    uneven = windowed or has_lengths
    # Neighbouring tiles pair up, so both must be of one head and visit the same keys.
    cluster = 2 if variant.can_pair and not uneven and row_tiles % 2 == 0 else 1
    blocks = min(tiles, gpu.multiprocessors // cluster * cluster)

    group = heads // kv_heads
    section_heads = final_heads = 1
    if windowed:
        kv_head_bytes = capacity * (qk_dim + v_dim) * dtype.itemsize
        section_heads, final_heads = (
            min(max(int(share * gpu.l2_bytes) // kv_head_bytes, 1) * group, batches * heads)
            for share in (_SECTION_L2_SHARE, _FINAL_SECTION_L2_SHARE)
        )
    final_first_head = (batches * heads - final_heads) // section_heads * section_heads
    schedule = _SCHEDULE.pack(
        tiles=tiles,
        # Tiles count back from the last row, so that the one left part empty is the first, the cheapest if causal.
        last_tile_row=ceil_div(q_len, _WARP_ROWS) * _WARP_ROWS - tile_rows,
        heads=divisor(heads),
        section_heads=divisor(section_heads),
        section_tiles=divisor(section_heads * row_tiles),
        final_heads=divisor(batches * heads - final_first_head),
        final_first_tile=final_first_head * row_tiles,
        final_first_head=final_first_head,
    )
    left, right = options.window(open_side=2 * _MAX_LENGTH)
    packed = _PLAN.pack(
        schedule=schedule,
        visibility=_VISIBILITY.pack(q_len=q_len, kv_capacity=capacity, left=left, right=right),
        group=divisor(group),
        cap_scale=options.scale / options.softcap if options.softcap else 0,
        log2_scale=(options.softcap or options.scale) * math.log2(math.e),
    )
    return _Plan(variant, blocks, cluster, uneven and tiles > blocks, packed)
