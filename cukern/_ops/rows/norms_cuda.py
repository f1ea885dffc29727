"""Launches the kernels of the norms."""

import math
from typing import NamedTuple

from cukern._base import FLOAT_NAMES, HALF_NAMES, call_log, compute_dtype
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, Grid, Kernel, ceil_div, layout, power_of_two, runtime
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import skeleton
from cukern._ops.rows.skeleton import REREADS, REREADS_IN_PHASE
from cukern._ops.rows.teams import MAX_LANES, SMALL_TEAMS_THREADS, TEAM_SCRATCH_BYTES

_FEWEST_ROWS_PER_GROUP = 16  # so that the groups' sums stay small beside the input
# Where one warp takes a row of 16-bit floats, this maps the vectors of each lane to the threads that fit an SM.
_WARP_THREADS = {3: 384, 4: 256}


class Variant(NamedTuple):
    element: str
    fused: bool
    adds: bool = False
    warp_vectors: int = 0


ROWS = skeleton.declare(
    "norm",
    {"forward": (1, REREADS), "backward": (2, REREADS), "add_forward": (2, REREADS_IN_PHASE), "add_backward": (2, ())},
)
PARAMETERS = Kernel(
    "norm_parameters",
    "kernels/rows/norm_parameters.cu",
    [Variant(element, *how) for element in FLOAT_NAMES for how in ((False, False), (True, False), (True, True))]
    + [Variant(element, True, adds, n) for element in HALF_NAMES for adds in (False, True) for n in _WARP_THREADS],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
)


def _contiguous(x: Array | None) -> Array | None:
    return None if x is None else memory.contiguous(x)


def forward(
    x: Array, residual: Array | None, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> tuple[Array, Array, Array]:
    """The result, what was normalised, and its moments."""
    weight, bias = _contiguous(weight), _contiguous(bias)
    moments = runtime.empty((*x.shape[:-1], 3), compute_dtype(x.dtype))
    total = None if residual is None else runtime.empty(x.shape, x.dtype)
    op, inputs = ("forward", [x]) if residual is None else ("add_forward", [x, residual])
    fields = {"weight": weight, "bias": bias, "moments": moments, "total": total, "eps": eps, "centred": centred}
    result = skeleton.run(ROWS, op, inputs, by_column=(weight, bias), **fields)
    return result, x if total is None else total, moments


def backward(
    dy: Array, dtotal: Array | None, x: Array, weight: Array | None, moments: Array, centred: bool, wanted: list[bool]
) -> tuple[Array | None, ...]:
    """The gradients of x, the weight and the bias, as far as they are wanted. That of x includes `dtotal`."""
    weight, dtotal, dx, sums = _contiguous(weight), _contiguous(dtotal), None, (None, None)
    if wanted[1] or wanted[2]:
        x, dy = (each if skeleton.has_plain_rows(each) else memory.copy(each) for each in (x, dy))
        dx, sums = _parameter_gradients(dy, dtotal, x, weight, moments, centred, may_fuse=wanted[0])
    if wanted[0] and dx is None:
        op = "backward" if dtotal is None else "add_backward"
        fields = {"weight": weight, "bias": None, "moments": moments, "total": dtotal, "eps": 0, "centred": centred}
        dx = skeleton.run(ROWS, op, [x, dy], by_column=[weight, dtotal], **fields)
    return dx, sums[0], sums[1]


def _parameter_gradients(
    dy: Array, dtotal: Array | None, x: Array, weight: Array | None, moments: Array, centred: bool, may_fuse: bool
) -> tuple[Array | None, Array]:
    """Returns dx if the same pass could make it, and the gradients of the weight and the bias, stacked."""
    gpu, axes, rows, width = runtime.current_gpu(), skeleton.row_axes(x, dy), math.prod(x.shape[:-1]), x.shape[-1]
    fused = (
        may_fuse
        and width * x.itemsize % CHUNK_BYTES == 0
        and all(each is None or each.data.ptr % CHUNK_BYTES == 0 for each in (weight, dtotal))
        and all(layout.is_aligned(each.data.ptr, axes, k) for k, each in enumerate((x, dy)))
    )
    wish, vectors = Variant(x.dtype.name, fused, dtotal is not None), ceil_div(width * x.itemsize, CHUNK_BYTES)
    tiling = _by_warps(wish, rows, vectors, gpu) or _by_teams(wish, rows, vectors, gpu)
    variant, lanes, threads, tiles, groups, shared_bytes = tiling
    blocks = ceil_div(groups * tiles * lanes, threads)
    dx = runtime.empty(x.shape, x.dtype) if variant.fused else None
    partials = runtime.empty((blocks if variant.warp_vectors else groups, 2, width), moments.dtype)
    call_log.note("one pass gives all gradients" if variant.fused else "the parameters' gradients take their own pass")
    PARAMETERS.launch(
        Grid(blocks, threads, shared_bytes=shared_bytes).with_pdl_if_small(),
        variant,
        x=x,
        dy=dy,
        weight=weight,
        moments=moments,
        dx=dx,
        partials=partials,
        rows=rows,
        width=width,
        groups=groups,
        tiles=tiles,
        team={"lanes": lanes, "blocks": 1},
        centred=centred,
        axes=axes,
        dtotal=dtotal,
    )
    return dx, sum_to(partials, (2, width), x.dtype)


class _Tiling(NamedTuple):
    variant: Variant
    lanes: int
    threads: int
    tiles: int
    groups: int
    shared_bytes: int


def _shared_bytes(variant: Variant, vectors_per_thread: int, threads: int) -> int:
    """A team keeps two rows of each input in shared memory."""
    return TEAM_SCRATCH_BYTES + 2 * (2 + variant.adds) * vectors_per_thread * threads * CHUNK_BYTES


def _by_warps(wish: Variant, rows: int, vectors: int, gpu: runtime.Gpu) -> _Tiling | None:
    """Gives each row to a warp, with one CTA on each SM. Returns None if no such variant takes this width."""
    variant = wish._replace(warp_vectors=ceil_div(vectors, 32))
    if not variant.warp_vectors or variant not in PARAMETERS.variants:
        return None
    threads = _WARP_THREADS[variant.warp_vectors]
    warps, shared_bytes = threads // 32, _shared_bytes(variant, variant.warp_vectors, threads)
    blocks = max(min(gpu.multiprocessors, ceil_div(rows, warps)), 1)
    return _Tiling(variant, 32, threads, 1, blocks * warps, shared_bytes) if shared_bytes <= gpu.shared_bytes else None


def _by_teams(variant: Variant, rows: int, vectors: int, gpu: runtime.Gpu) -> _Tiling:
    vectors_per_thread = 4 if variant.element == "float32" else 2
    needed = ceil_div(vectors, vectors_per_thread)
    lanes = power_of_two(needed, MAX_LANES)
    threads = layout.block_threads(lanes, SMALL_TEAMS_THREADS)
    shared_bytes = _shared_bytes(variant, vectors_per_thread, threads)
    if not (variant.fused and needed <= lanes and shared_bytes <= gpu.shared_bytes):
        variant, shared_bytes = Variant(variant.element, fused=False), TEAM_SCRATCH_BYTES
        lanes, threads = min(lanes, SMALL_TEAMS_THREADS), SMALL_TEAMS_THREADS
    tiles = ceil_div(needed, lanes)
    # An SM has registers for MAX_LANES of these threads, and all teams should run at once.
    groups = max(min(gpu.multiprocessors * MAX_LANES // (lanes * max(tiles, 1)), rows // _FEWEST_ROWS_PER_GROUP), 1)
    return _Tiling(variant, lanes, threads, tiles, groups, shared_bytes)
