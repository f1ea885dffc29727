"""Launches the kernels of the norms."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from cukern import _trace
from cukern._arrays import Array
from cukern._cuda import layout, runtime
from cukern._cuda.kernel import Kernel, Launcher
from cukern._cuda.layout import AXES, CHUNK_BYTES, Layout, ceil_div, power_of_two
from cukern._cuda.structs import F64, I32, I64, POINTER, TEAM_SHAPE, Struct, pointer
from cukern._dtypes import FLOAT_NAMES, compute_dtype, float_name
from cukern._ops import memory
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import skeleton
from cukern._ops.rows.skeleton import MAX_LANES, SMALL_TEAMS_THREADS, TEAM_SCRATCH_BYTES

_FEWEST_ROWS_PER_GROUP = 16  # so that the groups' sums stay small beside the input


class Variant(NamedTuple):
    element: str
    fused: bool


ROWS = skeleton.declare(
    "norm", {"forward": 1, "backward": 2}, weight=POINTER, bias=POINTER, moments=POINTER, eps=F64, centred=I32
)
PARAMETERS = Kernel(
    "norm_parameters",
    "kernels/rows/norm_parameters.cu",
    Struct(
        **dict.fromkeys(("x", "dy", "weight", "moments", "dx", "partials"), POINTER),
        **dict.fromkeys(("rows", "width", "groups", "tiles"), I64),
        team=TEAM_SHAPE,
        centred=I32,
        axes=AXES[2],
    ),
    [Variant(element, fused) for element in FLOAT_NAMES for fused in (False, True)],
    dynamic_shared_bytes=227 * 1024,
)


def _contiguous(x: Array | None) -> Array | None:
    return None if x is None else memory.contiguous(x)


def forward(x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool) -> tuple[Array, Array]:
    weight, bias = _contiguous(weight), _contiguous(bias)
    moments = runtime.empty((*x.shape[:-1], 3), compute_dtype(x.dtype))
    fields: dict[str, Any] = {"weight": pointer(weight), "bias": pointer(bias), "moments": pointer(moments)}
    return skeleton.run(ROWS, "forward", [x], by_column=(weight, bias), **fields, eps=eps, centred=centred), moments


def backward(
    dy: Array, x: Array, weight: Array | None, moments: Array, centred: bool, wanted: list[bool]
) -> tuple[Array | None, ...]:
    """The gradients of x, the weight and the bias, as far as they are wanted."""
    weight, dx, sums = _contiguous(weight), None, (None, None)
    if wanted[1] or wanted[2]:
        x, dy = (each if skeleton.has_plain_rows(each) else memory.copy(each) for each in (x, dy))
        may_fuse = wanted[0] and pointer(weight) % CHUNK_BYTES == 0
        plan = _plan(layout.layout_of(x), layout.layout_of(dy), may_fuse, runtime.gpu(x.data.device_id))
        dx = runtime.empty(x.shape, x.dtype) if plan.fused else None
        partials = runtime.empty((plan.groups, 2, x.shape[-1]), moments.dtype)
        arrays = {"x": x, "dy": dy, "weight": weight, "moments": moments, "dx": dx, "partials": partials}
        _trace.note("one pass gives all gradients" if plan.fused else "the parameters' gradients take their own pass")
        plan.launch(plan.params(**{name: pointer(each) for name, each in arrays.items()}, centred=centred))
        sums = sum_to(partials, partials.shape[1:], x.dtype)
    if wanted[0] and dx is None:
        fields: dict[str, Any] = {"weight": pointer(weight), "bias": 0, "moments": pointer(moments)}
        dx = skeleton.run(ROWS, "backward", [x, dy], by_column=[weight], **fields, eps=0, centred=centred)
    return dx, sums[0], sums[1]


class _Plan(NamedTuple):
    launch: Launcher
    params: Callable[..., bytes]
    fused: bool
    groups: int


@lru_cache(maxsize=1024)
def _plan(x: Layout, dy: Layout, may_fuse: bool, gpu: runtime.Gpu) -> _Plan:
    rows, width, item_size = math.prod(x.shape[:-1]), x.shape[-1], x.dtype.itemsize
    axes = skeleton.row_axes(x, dy) if rows else []
    vectors_per_thread = 4 if item_size == 4 else 2
    needed = ceil_div(width * item_size, CHUNK_BYTES * vectors_per_thread)
    lanes = power_of_two(needed, MAX_LANES)
    threads = layout.block_threads(lanes, SMALL_TEAMS_THREADS)
    staged_bytes = 2 * 2 * vectors_per_thread * threads * CHUNK_BYTES  # two rows of x and dy
    fused = (
        may_fuse
        and needed <= lanes
        and TEAM_SCRATCH_BYTES + staged_bytes <= gpu.shared_bytes
        and width * item_size % CHUNK_BYTES == 0
        and all(layout.is_aligned(each.misalignment, axes, k) for k, each in enumerate((x, dy)))
    )
    if not fused:
        lanes, threads = min(lanes, SMALL_TEAMS_THREADS), SMALL_TEAMS_THREADS
    tiles = ceil_div(needed, lanes)
    # Registers allow a multiprocessor MAX_LANES of these threads, and all teams should run at once.
    groups = max(min(gpu.multiprocessors * MAX_LANES // (lanes * max(tiles, 1)), rows // _FEWEST_ROWS_PER_GROUP), 1)
    launcher = PARAMETERS.launcher(
        Variant(str(float_name(x.dtype)), fused),
        gpu,
        blocks=ceil_div(groups * tiles * lanes, threads),
        threads=threads,
        shared_bytes=TEAM_SCRATCH_BYTES + staged_bytes * fused,
    )
    team = TEAM_SHAPE.pack(lanes=lanes, blocks=1)
    params = PARAMETERS.params.partial(
        rows=rows, width=width, groups=groups, tiles=tiles, team=team, axes=AXES[2].of(axes)
    )
    return _Plan(launcher, params, fused, groups)
