"""Launches kernels/gemm/hopper.cu."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from cukern._arrays import Array
from cukern._cuda import runtime, sources, structs
from cukern._cuda.kernel import HOPPER_SHARED_BYTES, ElementVariant, Kernel, Launcher
from cukern._cuda.layout import CHUNK_BYTES, ceil_div
from cukern._cuda.runtime import Gpu
from cukern._cuda.structs import DIVISOR, ENUM, I32, POINTER, ROW_ARRAY, TENSOR_MAP, U32, ArrayOf, Struct, divisor
from cukern._cuda.tensor_map import encode
from cukern._dtypes import FLOAT32, HALF_NAMES, DType, float_name
from cukern._ops import memory
from cukern._ops.products import operands, tiling
from cukern._ops.products.operands import Operand
from cukern._ops.products.tiling import TILE_ROWS, Tiling

_THREADS, _SUM_THREADS, _WARP_ROWS, _MAX_SHARES = 384, 128, 16, 8


class Variant(NamedTuple):
    """See Config in gemm/config.cuh."""

    element: str
    tile_columns: int
    piece_columns: int
    epilogue: str = "AddBias"


_SHARE = Struct(first_row=I32, first_column=I32, strips=I32, column_tiles=I32, first_job=U32)
_SHARES = ArrayOf(_SHARE, _MAX_SHARES)
_SCHEDULE = Struct(shares=_SHARES, share_count=I32, jobs=U32, splits=DIVISOR, inner_batches=DIVISOR, steps=I32)
_ADD_BIAS = Struct(pairs=POINTER)
KERNEL = Kernel(
    "gemm_hopper",
    "kernels/gemm/hopper.cu",
    Struct(
        a=TENSOR_MAP,
        b=TENSOR_MAP,
        out=ArrayOf(TENSOR_MAP, _MAX_SHARES),
        array=ROW_ARRAY,
        schedule=_SCHEDULE,
        epilogue=_ADD_BIAS,
        destination=ENUM,
        rows=I32,
        columns=I32,
        stage_bytes=U32,
        a_is_flipped=I32,
        b_is_flipped=I32,
    ),
    [Variant(element, *columns) for element in HALF_NAMES for columns in tiling.PIECE_COLUMNS.items()],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
)
_SUM_SPLITS = Kernel(
    "gemm_sum_splits",
    "kernels/gemm/sum_splits.cu",
    Struct(result=POINTER, parts=POINTER, bias=POINTER, row_quads=DIVISOR, quads=U32, splits=I32, columns=I32),
    map(ElementVariant, HALF_NAMES),
)


def obstacle(gpu: Gpu, dtype: DType, rows: int, columns: int, depth: int) -> str | None:
    """Why this kernel cannot take a product, or None if it can. `rows` counts those of all batches."""
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if float_name(dtype) not in HALF_NAMES:
        return f"wgmma has no true {dtype}"
    if max(rows, columns, depth, rows * ceil_div(columns, min(tiling.PIECE_COLUMNS))) >= 2**30:
        return "its sizes or tiles are too many for 32-bit coordinates"
    return None


class _Share(NamedTuple):
    first_row: int
    first_column: int
    rows: int
    columns: int


class _Plan(NamedTuple):
    tiling: Tiling
    launch: Launcher
    pack: Callable[..., bytes]

    def params(self, a: Array, b: Array, left: Operand, right: Operand, bias: Array | None, **rest: object) -> bytes:
        return self.pack(
            a=left.tensor_map(a, TILE_ROWS),
            b=right.tensor_map(b, self.tiling.tile_columns, self.tiling.cluster),
            epilogue=_ADD_BIAS.pack(pairs=structs.pointer(bias)),
            **rest,
        )


def multiply(gpu: Gpu, a: Array, b: Array, bias: Array | None, result: Array) -> None:
    """Sets the contiguous `result` to a @ b + bias. No axis is empty."""
    *batch, rows, columns = result.shape
    a, b, left, right = operands.readable(a, b, tuple(batch))
    if bias is not None and (bias.data.ptr % 4 or not bias.flags.c_contiguous):
        bias = memory.copy(bias)
    plan = _plan(gpu, a.dtype, left, right, (_Share(0, 0, rows, columns),), may_split=True)
    row_bytes, (outer, _, inner, _) = columns * result.itemsize, left.shape

    if (splits := plan.tiling.splits) > 1:
        parts = runtime.empty((splits, outer * inner, rows, ceil_div(columns, 8) * 8), FLOAT32)
        split_step, batch_step, row_step, _ = parts.strides
        array = ROW_ARRAY.pack(
            data=parts.data.ptr, place_step=batch_step, row_step=row_step, head_step=split_step, columns=parts.shape[3]
        )
        plan.launch(plan.params(a, b, left, right, None, out=b"", array=array, destination=_destination("splits")))
        _sum_splits(gpu, parts, bias, result)
    elif row_bytes % CHUNK_BYTES:
        array = ROW_ARRAY.pack(
            data=result.data.ptr, place_step=rows * row_bytes, row_step=row_bytes, head_step=0, columns=columns
        )
        plan.launch(plan.params(a, b, left, right, bias, out=b"", array=array, destination=_destination("unaligned")))
    else:
        strides = inner * rows * row_bytes, row_bytes, rows * row_bytes, result.itemsize
        out = encode(result.data.ptr, (outer, rows, inner, columns), strides, _WARP_ROWS)
        plan.launch(plan.params(a, b, left, right, bias, out=out, array=b"", destination=_destination("shares")))


def prepare_shares(gpu: Gpu, a: Array, b: Array, axis: int, shares: Sequence[tuple[int, Array]]) -> Callable[[], None]:
    """Makes any copies and loads the kernel. The function returned computes the shares of a @ b, in order.

    A share is its start along `axis`, a multiple of 8, and the matrix that gets it, whose rows are contiguous and start
    on 16 bytes. That may be another GPU's memory.
    """
    a, b, left, right = operands.readable(a, b, ())
    launches = []
    for first in range(0, len(shares), _MAX_SHARES):
        some = shares[first : first + _MAX_SHARES]
        rectangles = tuple(_Share(start * (1 - axis), start * axis, *x.shape) for start, x in some)
        plan = _plan(gpu, a.dtype, left, right, rectangles, may_split=False)
        out = b"".join(
            encode(x.data.ptr, (1, len(x), 1, x.shape[1]), (0, x.strides[0], 0, 2), _WARP_ROWS) for _, x in some
        )
        params = plan.params(a, b, left, right, None, out=out, array=b"", destination=_destination("shares"))
        launches.append((plan.launch, params))

    def run(_operands: object = (a, b)) -> None:  # the argument keeps any copies alive
        for launch, params in launches:
            launch(params)

    return run


def _destination(name: str) -> int:
    return sources.enum("Destination", "kernels/gemm/config.cuh")[name]


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, dtype: DType, left: Operand, right: Operand, shares: tuple[_Share, ...], may_split: bool) -> _Plan:
    outer, lines, inner, contiguous = left.shape
    batches, depth = outer * inner, lines if left.is_flipped else contiguous
    sizes = tuple((share.rows, share.columns) for share in shares)
    chosen = tiling.choose(gpu.multiprocessors, batches, sizes, depth, may_split=may_split)
    packed, jobs = [], 0
    for share in shares:
        strips, across = chosen.jobs(share.rows, share.columns)
        packed.append(
            _SHARE.pack(
                first_row=share.first_row,
                first_column=share.first_column,
                strips=strips,
                column_tiles=across,
                first_job=jobs,
            )
        )
        jobs += batches * chosen.splits * strips * across
    schedule = _SCHEDULE.pack(
        shares=_SHARES.pack(packed),
        share_count=len(shares),
        jobs=jobs,
        splits=divisor(chosen.splits),
        inner_batches=divisor(inner),
        steps=chosen.steps,
    )
    blocks = min(jobs, gpu.multiprocessors // chosen.cluster) * chosen.cluster
    variant = Variant(dtype.name, chosen.tile_columns, tiling.PIECE_COLUMNS[chosen.tile_columns])
    launch = KERNEL.launcher(variant, gpu, blocks=blocks, threads=_THREADS, cluster=chosen.cluster)
    # Only the bias and the destinations that have one share read the sizes.
    pack = KERNEL.params.partial(
        schedule=schedule,
        rows=shares[0].rows,
        columns=shares[0].columns,
        stage_bytes=(left.loaded(TILE_ROWS) + right.loaded(chosen.tile_columns)) * tiling.STEP_DEPTH * dtype.itemsize,
        a_is_flipped=left.is_flipped,
        b_is_flipped=right.is_flipped,
    )
    return _Plan(chosen, launch, pack)


def _sum_splits(gpu: Gpu, parts: Array, bias: Array | None, result: Array) -> None:
    quads = parts.size // len(parts) // 4
    params = _SUM_SPLITS.params.pack(
        result=result.data.ptr,
        parts=parts.data.ptr,
        bias=structs.pointer(bias),
        row_quads=divisor(parts.shape[3] // 4),
        quads=quads,
        splits=len(parts),
        columns=result.shape[-1],
    )
    blocks = ceil_div(quads, _SUM_THREADS)
    _SUM_SPLITS.launcher(ElementVariant(result.dtype.name), gpu, blocks=blocks, threads=_SUM_THREADS, early=True)(
        params
    )
