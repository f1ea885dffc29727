"""Launches kernels/gemm/hopper.cu with the schedules of kernels/gemm/groups.cuh.

`offsets` is a contiguous int32 array on the device, sorted and within the rows. Group e is the rows from `offsets[e]`
to `offsets[e + 1]`. The other arrays have one 16-bit dtype and no empty axis, and may be any views.
"""

from typing import Any

from cukern._base import DType
from cukern._cuda import CHUNK_BYTES, Gpu, TensorMap, ceil_div, runtime, steps
from cukern._dispatch import Array
from cukern._ops.gemm import hopper, operands, tiling
from cukern._ops.gemm.operands import Operand
from cukern._ops.gemm.tiling import BLOCK_K, BLOCK_M, K_TILE_BYTES


def unsupported_reason(gpu: Gpu, dtype: DType, rows: int, n: int, k: int, groups: int) -> str | None:
    """Why this kernel cannot take rows times `groups` matrices of N x K, or either gradient; or None if it can."""
    if reason := hopper.unsupported_reason(gpu, dtype, rows + BLOCK_M * (groups + 2), max(n, k), max(n, k)):
        return reason
    # The weights' gradient sums over a group's rows, of which the host knows only the mean.
    return hopper.unsupported_reason(gpu, dtype, groups * ceil_div(n, BLOCK_M), k, rows // groups)


def gemm(a: Array, b: Array, offsets: Array) -> Array:
    """The rows of each group of `a` (M, K) times that group's matrix of `b` (E, K, N). Other rows give 0."""
    m, (groups, _, n) = len(a), b.shape
    result = runtime.empty((m, n), a.dtype)
    block_n = tiling.block_n_for_groups(runtime.current_gpu().multiprocessors, m, n, groups, hopper.GROUPED_BLOCK_NS)
    launch_along_m(a, operands.in_either_major(b), offsets, n, block_n, **hopper.destination(result))
    return result


def launch_along_m(
    a: Array, right: Operand, offsets: Array | None, n: int, block_n: int, epilogue: str = "AddBias", **fields: Any
) -> None:
    """With no `offsets`, all rows are one group. `fields` are further keywords of `hopper.launch`."""
    left, (m, k), groups = operands.by_lines(a), a.shape, right.shape[2]
    # Groups of one tile have nothing to share.
    cluster = 2 if m > groups * BLOCK_M and n > block_n else 1
    chosen = tiling.Problem(1, 1, ((m, n),), k).unsplit(block_n)
    half_a_lines = left.loaded(BLOCK_M // 2)
    hopper.launch(
        hopper.variant(a.dtype.name, block_n, epilogue, grouping="along_m"),
        min(m // BLOCK_M + groups + 2, m) * ceil_div(n, block_n * cluster),  # at least as many as there are
        cluster,
        a=left.with_box(half_a_lines),
        b=half_tiles(right, block_n),
        schedule=tiling.schedule(chosen, [(0, 0, m, n)], outer=1, inner=1),  # Only its K tiles are read.
        m=m,
        n=n,
        stage_bytes=(2 * half_a_lines + block_n) * K_TILE_BYTES,
        b_is_mn_major=right.is_mn_major,
        groups=_groups(offsets, groups, half_stage_bytes=(half_a_lines + block_n) * K_TILE_BYTES),
        **fields,
    )


def half_tiles(b: Operand, block_n: int) -> TensorMap:
    return b.with_box((BLOCK_K if b.is_mn_major else block_n) // 2)


def weight_gradient(a: Array, b: Array, offsets: Array) -> Array:
    """For `a` (rows, M) and `b` (rows, N), the array (E, M, N) of a[group].T @ b[group]. An empty group's is 0."""
    (rows, m), n, groups = a.shape, b.shape[1], len(offsets) - 1
    result = runtime.empty((groups, m, n), a.dtype)
    left, right = operands.by_lines(a), operands.by_lines(b)
    multiprocessors, mean_rows = runtime.current_gpu().multiprocessors, ceil_div(rows, groups)
    chosen = tiling.Problem(multiprocessors, groups, ((m, n),), mean_rows, hopper.GROUPED_BLOCK_NS).best(
        may_split=False
    )
    schedule = tiling.schedule(chosen, [(0, 0, m, n)], outer=1, inner=groups)
    hopper.launch(
        hopper.variant(a.dtype.name, chosen.block_n, grouping="along_k"),
        schedule["work_tiles"],
        chosen.cluster,
        a=_windows(left, BLOCK_K),
        b=_windows(right, BLOCK_K // chosen.cluster),
        schedule=schedule,
        m=m,
        n=n,
        stage_bytes=(BLOCK_M + chosen.block_n) * K_TILE_BYTES,
        groups=_groups(offsets, groups),
        **hopper.destination(result[None]),
    )
    return result


def _windows(x: Operand, box_rows: int) -> TensorMap:
    """The windows of BLOCK_K rows that start at each row. The kernel reads no row past a group's last."""
    _, rows, _, columns = x.shape
    stride = x.strides[1] if rows > 1 else CHUNK_BYTES
    return TensorMap(x.array.data.ptr, (1, BLOCK_K, rows, columns), (0, stride, stride, x.strides[3]), box_rows)


def _groups(offsets: Array | None, count: int, half_stage_bytes: int = 0) -> dict[str, Any]:
    counter = steps.zeroed_counter(runtime.current_gpu().index)
    return {"offsets": offsets, "counter": counter, "count": count, "half_stage_bytes": half_stage_bytes}
