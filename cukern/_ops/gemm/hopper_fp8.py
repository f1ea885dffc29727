"""Launches kernels/gemm/hopper.cu for two operands of 8-bit floats. See kernels/gemm/promotion.cuh."""

from functools import partial
from typing import Any

from cukern._base import FLOAT32, HALF_NAMES, DType, call_log, float_name
from cukern._cuda import CHUNK_BYTES, Gpu, ceil_div, round_up, runtime
from cukern._dispatch import Array
from cukern._ops.elementwise import engine
from cukern._ops.gemm import hopper, operands, tiling
from cukern._ops.gemm.tiling import BLOCK_M, K_TILE_BYTES, Tiling
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FLOAT8_NAMES

_PART_N = 128  # the columns that one wgmma covers, and that may therefore share one scale


def unsupported_reason(gpu: Gpu, a: Quantized, b: Quantized, dtype: DType) -> str | None:
    """Why this kernel cannot give a @ b.T in `dtype`, or None if it can."""
    (m, k), n = a.values.shape, len(b.values)
    if any(x.format not in FLOAT8_NAMES for x in (a, b)):
        return "both operands must be 8-bit floats"
    if float_name(dtype) not in (*HALF_NAMES, "float32"):
        return f"the FP8 kernel does not write {dtype}"
    if any(x.block[1] % K_TILE_BYTES and x.block[1] < k for x in (a, b)):
        return f"the FP8 kernel needs blocks whose width is a multiple of {K_TILE_BYTES}, or a whole row"
    if max(m, n) * ceil_div(k, K_TILE_BYTES) >= 2**28:
        return "its scales are too many for 32-bit offsets"
    return hopper.unsupported_in_any_dtype(gpu, m, n, k)


def gemm(gpu: Gpu, a: Quantized, b: Quantized, bias: Array | None, result: Array) -> None:
    """Sets the contiguous `result` to a @ b.T + bias, for `a` of (M, K) and `b` of (N, K). No axis is empty."""
    (m, n), k = result.shape, a.values.shape[1]
    # Two 8-bit floats take the room and the time of one 16-bit float.
    chosen = tiling.Problem(gpu.multiprocessors, 1, ((m, n),), ceil_div(k, 2), hopper.FP8_BLOCK_NS).best(may_split=True)
    element = "bfloat16" if result.dtype == FLOAT32 else result.dtype.name  # Partials do not depend on it.
    hopper.write_result(partial(_multiply, a, b, chosen, element), chosen, bias, result)


def _multiply(a: Quantized, b: Quantized, chosen: Tiling, element: str, **destination: Any) -> None:
    left, right = operands.by_lines(a.values), operands.by_lines(b.values)
    (m, k), n = a.values.shape, len(b.values)
    # With narrow tiles most of what a CTA loads is A. Where it has no partner along M, one along N halves that.
    pairs_along_n = chosen.cluster == 1 and not chosen.stream_k and m > BLOCK_M // 2 and n > chosen.block_n
    a_lines, b_lines = BLOCK_M if pairs_along_n else left.loaded(BLOCK_M), right.loaded(chosen.block_n)
    work = chosen._replace(block_n=2 * chosen.block_n) if pairs_along_n else chosen
    schedule = tiling.schedule(work, [(0, 0, m, n)], outer=1, inner=1)
    variant = hopper.variant(element, chosen.block_n, "StoreTotals", scaling=_scaling(b))
    hopper.launch(
        variant._replace(a_is_e5m2=a.format == "e5m2", b_is_e5m2=b.format == "e5m2"),
        schedule["work_tiles"],
        2 if pairs_along_n else chosen.cluster,
        a=left.with_box(a_lines // 2 if pairs_along_n else a_lines),
        b=right.with_box(b_lines // chosen.cluster),
        schedule=schedule,
        m=m,
        n=n,
        stage_bytes=(a_lines + b_lines) * K_TILE_BYTES,
        pairs_along_n=pairs_along_n,
        streaming=hopper.streaming(m),
        fp8={
            "a": _operand_scales(a, by_lines=True),
            "b": _operand_scales(b, by_lines=variant.scaling != "by_blocks"),
            "b_block_lines": min(b.block[0], n),
            "last_k_tile": (k - 1) // K_TILE_BYTES,
        },
        **destination,
    )


def _scaling(b: Quantized) -> str:
    """See Scaling in gemm/config.cuh."""
    line_blocks, k_blocks = b.scales.shape
    if b.block[0] % _PART_N == 0 or line_blocks == 1:
        return "by_blocks"
    return "by_columns" if k_blocks == 1 else "by_column_tiles"


def _operand_scales(x: Quantized, *, by_lines: bool) -> dict[str, Any]:
    """See OperandScales in gemm/config.cuh. Without `by_lines` there is one for each block of lines."""
    scales, (lines, _) = x.scales, x.values.shape
    repeats = min(x.block[0], lines) if by_lines else 1, x.block[1] // K_TILE_BYTES if scales.shape[1] > 1 else 1
    # The kernel's offsets have 32 bits.
    reach = sum(size * abs(stride) for size, stride in zip(scales.shape, scales.strides, strict=True))
    if repeats != (1, 1) or reach >= 2**31 * scales.itemsize or (by_lines and not operands.in_place(scales.T)):
        call_log.note("scales are copied first: TMA needs them contiguous, and one for each row and K tile")
        scales = _repeated(scales, *repeats)
    line_stride, k_stride = (stride // scales.itemsize for stride in scales.strides)
    return {"data": scales, "line_stride": line_stride, "k_stride": k_stride if scales.shape[1] > 1 else 0}


def _repeated(scales: Array, times_down: int, times_across: int) -> Array:
    """A copy with each scale repeated, whose columns are contiguous and start on 16 bytes."""
    (down, across), unit = scales.shape, CHUNK_BYTES // scales.itemsize
    room = runtime.empty((across, times_across, round_up(down, unit), times_down), FLOAT32)
    engine.write(room[:, :, :down], scales.T[:, None, :, None])
    return room.reshape(across * times_across, -1).T
