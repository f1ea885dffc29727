"""Launches kernels/gemm/hopper.cu, and after split-K or stream-K also kernels/gemm/sum_splits.cu."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from cukern._base import FLOAT32, HALF_NAMES, DType, float_name
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, Gpu, Grid, Kernel, TensorMap, ceil_div, hopper_only, runtime
from cukern._dispatch import Array, planned
from cukern._ops import memory
from cukern._ops.gemm import long_k, operands, tiling
from cukern._ops.gemm.operands import Operand
from cukern._ops.gemm.tiling import BLOCK_K, BLOCK_M, Tiling

_THREADS, _SUM_THREADS, WARP_ROWS = 384, 128, 16
# Every epilogue but AddBias has one BLOCK_N, and never uses split-K.
_BLOCK_N = {"Gelu<ErfForm>": 192, "Gelu<TanhForm>": 192, "GeluBackward": 256, "Accumulate": 192}


class Variant(NamedTuple):
    """See Config in gemm/config.cuh."""

    element: str
    block_n: int
    subtile_n: int
    epilogue: str = "AddBias"


def _variant(element: str, epilogue: str, block_n: int) -> Variant:
    return Variant(element, block_n, tiling.SUBTILE_N[block_n], epilogue)


KERNEL = Kernel(
    "gemm_hopper",
    "kernels/gemm/hopper.cu",
    [
        _variant(element, *each)
        for element in HALF_NAMES
        for each in (*(("AddBias", n) for n in tiling.SUBTILE_N), *_BLOCK_N.items())
    ],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)
_SUM_SPLITS = Kernel("gemm_sum_splits", "kernels/gemm/sum_splits.cu", element=(*HALF_NAMES, "float32"))


def unsupported_reason(gpu: Gpu, dtype: DType, m: int, n: int, k: int) -> str | None:
    """Why this kernel cannot take a GEMM, or None if it can. `m` counts the rows of all batches."""
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if float_name(dtype) not in HALF_NAMES:
        return f"wgmma has no true {dtype}"
    if max(m, n, k, m * ceil_div(n, min(tiling.SUBTILE_N))) >= 2**30:
        return "its sizes or tiles are too many for 32-bit coordinates"
    if long_k.is_too_long(dtype, k):
        return "K is too long for one accumulator"
    return None


def is_fast_unsplit(gpu: Gpu, dtype: DType, m: int, n: int, k: int) -> bool:
    """Whether this kernel takes a GEMM, and with the widest tiles and no split-K is nearly as fast as at its best."""
    if not m * n * k or unsupported_reason(gpu, dtype, m, n, k):
        return False
    problem = tiling.Problem(gpu.multiprocessors, 1, ((m, n),), k)
    return problem.clocks(problem.unsplit(max(tiling.SUBTILE_N))) <= 1.25 * problem.clocks(problem.best(may_split=True))


def uses_split_k(gpu: Gpu, m: int, n: int, k: int) -> bool:
    """Whether `gemm` would split K, for one matrix."""
    return tiling.Problem(gpu.multiprocessors, 1, ((m, n),), k).best(may_split=True).partials > 1


def gemm(gpu: Gpu, a: Array, b: Array, bias: Array | None, result: Array) -> None:
    """Sets the contiguous `result` to a @ b + bias. No axis is empty. With split-K it may be float32."""
    *batch, m, n = result.shape
    left, right = operands.readable(a, b, tuple(batch))
    outer, _, inner, _ = left.shape
    chosen = tiling.Problem(gpu.multiprocessors, outer * inner, ((m, n),), a.shape[-1]).best(may_split=True)
    launch = partial(_launch, left, right, chosen, [(0, 0, m, n)])
    if chosen.partials > 1:
        bias = None if bias is None else memory.contiguous(bias)
        partials = runtime.empty((chosen.partials, outer * inner, m, ceil_div(n, 8) * 8), FLOAT32)
        launch("partials", array=partials)
        sum_splits(chosen, partials, bias, result)
    elif n * result.itemsize % CHUNK_BYTES:
        launch("unaligned", array=result.reshape(-1, m, n), bias=bias)
    else:
        launch("tma", out=[result.reshape(outer, inner, m, n)], bias=bias)


def sum_splits(chosen: Tiling, partials: Array, bias: Array | None, result: Array) -> None:
    """`partials` is (split, batch, M, N), with N padded to a multiple of 8. `result` is contiguous and aligned."""
    quads = partials.size // len(partials) // 4
    n_tiles = ceil_div(result.shape[-1], chosen.block_n)
    cut_m_tile, cut_n_tile = divmod(chosen.tiles - chosen.stream_k.cut_tiles, n_tiles) if chosen.stream_k else (0, 0)
    _SUM_SPLITS.launch(
        Grid.covering(quads, _SUM_THREADS, pdl=True),
        result.dtype.name,
        result=result,
        partials=partials,
        bias=bias,
        row_quads=partials.shape[3] // 4,
        quads=quads,
        splits=chosen.splits + bool(chosen.stream_k),
        n=result.shape[-1],
        cut_m=cut_m_tile * BLOCK_M * chosen.cluster,
        cut_n=cut_n_tile * chosen.block_n,
        cluster_m=BLOCK_M * chosen.cluster,
        cut_splits=chosen.partials,
    )


def gemm_unsplit(a: Array, b: Array, epilogue: str, output: str, **fields: Any) -> None:
    """A GEMM of two matrices with no empty axis, without split-K. `fields` are the keyword arguments of `_launch`."""
    (m, k), n = a.shape, b.shape[1]
    problem = tiling.Problem(runtime.current_gpu().multiprocessors, 1, ((m, n),), k)
    chosen = problem.unsplit(_BLOCK_N[epilogue]) if epilogue in _BLOCK_N else problem.best(may_split=False)
    _launch(*operands.readable(a, b), chosen, [(0, 0, m, n)], output, epilogue, **fields)


@planned
def gemm_shares(a: Array, b: Array, axis: int, shares: Sequence[tuple[int, Array]]) -> None:
    """Computes shares of a @ b, in order.

    A share is its start along `axis`, a multiple of 8, and the matrix that gets it, whose rows are contiguous and start
    on 16 bytes. That may be another GPU's memory.
    """
    (left, right), most = operands.readable(a, b), KERNEL.params.length("out")
    for first in range(0, len(shares), most):
        some = shares[first : first + most]
        out = [x for _, x in some]
        problem = tiling.Problem(runtime.current_gpu().multiprocessors, 1, [x.shape for x in out], len(b))
        rectangles = [(start * (1 - axis), start * axis, *x.shape) for start, x in some]
        # With PDL, waiting CTAs would hold SMs that another rank on this GPU may need first.
        _launch(left, right, problem.best(may_split=False), rectangles, "tma", out=out, pdl=False)


def _result_map(x: Array) -> TensorMap:
    x = (x if x.ndim == 4 else x[None, None]).swapaxes(1, 2)
    return TensorMap(x.data.ptr, x.shape, x.strides, WARP_ROWS)


def _row_array(x: Array) -> dict[str, Any]:
    split, batch, row = (0, 0, *x.strides)[-4:-1]
    return {"data": x, "columns": x.shape[-1], "row_stride": row, "batch_stride": batch, "head_stride": split}


def _launch(
    left: Operand,
    right: Operand,
    chosen: Tiling,
    shares: Sequence[tiling.Share],
    output: str,
    epilogue: str = "AddBias",
    *,
    out: Sequence[Array] = (),
    array: Array = None,
    bias: Array = None,
    derivatives: Array = None,
    pdl: bool = True,
) -> None:
    """See Params in gemm/config.cuh. `out` and `array` have contiguous rows, and those of `out` start on 16 bytes.

    `out` has a matrix, or an (outer batch, inner batch, M, N) array, for each share. `array` is (split, batch, M, N),
    where the first two axes may be left out.
    """
    if bias is not None and (bias.data.ptr % 4 or not bias.flags.c_contiguous):
        bias = memory.copy(bias)
    schedule = tiling.schedule(chosen, shares, outer=left.shape[0], inner=left.shape[2])
    *_, m, n = shares[0]  # Only the bias and the outputs that have one share read M and N.
    clusters = min(schedule["work_tiles"], runtime.current_gpu().multiprocessors // chosen.cluster)
    KERNEL.launch(
        Grid(clusters * chosen.cluster, _THREADS, chosen.cluster, pdl=pdl),
        _variant(left.array.dtype.name, epilogue, chosen.block_n),
        a=left.tensor_map(BLOCK_M),
        b=right.tensor_map(chosen.block_n, chosen.cluster),
        out=[_result_map(x) for x in out],
        array=None if array is None else _row_array(array),
        schedule=schedule,
        bias_pairs=bias,
        derivatives=derivatives,
        output=output,
        m=m,
        n=n,
        stage_bytes=(left.loaded(BLOCK_M) + right.loaded(chosen.block_n)) * BLOCK_K * left.array.itemsize,
        a_is_mn_major=left.is_mn_major,
        b_is_mn_major=right.is_mn_major,
    )
