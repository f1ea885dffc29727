"""Launches kernels/gemm/hopper.cu, and after split-K or stream-K also kernels/gemm/sum_splits.cu."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from cukern._base import FLOAT32, HALF_NAMES, DType, float_name
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, Gpu, Grid, Kernel, TensorMap, ceil_div, hopper_only, runtime
from cukern._cuda.layout import round_up
from cukern._dispatch import Array, planned
from cukern._ops import memory
from cukern._ops.gemm import few_waves, long_k, operands, tiling
from cukern._ops.gemm.operands import Operand
from cukern._ops.gemm.tiling import BLOCK_M, K_TILE_BYTES, Tiling

_PRODUCER_THREADS, _SUM_THREADS, WARP_ROWS = 128, 128, 16
# These epilogues have one BLOCK_N each, and never use split-K.
_BLOCK_N = {"Gelu<ErfForm>": 192, "Gelu<TanhForm>": 192, "GeluBackward": 256, "Accumulate": 192}
_PREFETCH_BYTES = 2 * 2**20
# The fields of Params that only some variants read. They are zero unless a launch gives them.
_OPTIONAL_FIELDS = (
    *("saved", "overlap", "prefetches", "pairs_along_n", "a_is_mn_major", "b_is_mn_major"),
    *("streaming", "groups", "fp8", "gating"),
)
GROUPED_BLOCK_NS, FP8_BLOCK_NS, SWIGLU_BLOCK_N = (256, 128), (256, 128, 64), 256


class Variant(NamedTuple):
    """See Config in gemm/config.cuh."""

    element: str
    block_n: int
    subtile_n: int
    epilogue: str = "AddBias"
    grouping: str = "none"
    scaling: str = "none"
    a_is_e5m2: bool = False
    b_is_e5m2: bool = False
    block_m: int = BLOCK_M
    cluster_splits_k: bool = False


def variant(
    element: str, block_n: int, epilogue: str = "AddBias", *, grouping: str = "none", scaling: str = "none"
) -> Variant:
    subtile_n = tiling.SUBTILE_N[block_n]
    if block_n == 256 and scaling in ("by_column_tiles", "by_columns"):
        subtile_n = 64  # which leaves room for a fourth stage, with a scale for every column
    return Variant(element, block_n, subtile_n, epilogue, grouping, scaling)


def dense_variant(element: str, block_m: int, block_n: int, epilogue: str = "AddBias", axis: str = "m") -> Variant:
    subtile_n = tiling.subtile_n(block_n)
    return Variant(element, block_n, subtile_n, epilogue, block_m=block_m, cluster_splits_k=axis == "k")


def _variants(element: str) -> Iterator[Variant]:
    """The declared variants. Those with an e5m2 operand are left out, as only one instruction's name differs."""
    for scaling in ("by_blocks", "by_column_tiles", "by_columns"):
        yield from (variant(element, n, "StoreTotals", scaling=scaling) for n in FP8_BLOCK_NS)
    for grouping in ("along_m", "along_k"):
        yield from (variant(element, n, grouping=grouping) for n in GROUPED_BLOCK_NS)
    yield from (variant(element, SWIGLU_BLOCK_N, each, grouping="along_m") for each in ("Swiglu", "SwigluBackward"))
    yield from (dense_variant(element, *tile) for tile in few_waves.TILES)
    yield from (dense_variant(element, *tile, axis="k") for tile in few_waves.CLUSTER_SPLIT_TILES)
    yield from (variant(element, n, epilogue) for epilogue, n in _BLOCK_N.items())


KERNEL = Kernel(
    "gemm_hopper",
    "kernels/gemm/hopper.cu",
    [each for element in HALF_NAMES for each in _variants(element)],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    open_ended=True,
    runs_on=hopper_only,
)
_SUM_SPLITS = Kernel("gemm_sum_splits", "kernels/gemm/sum_splits.cu", element=(*HALF_NAMES, "float32"))


def unsupported_reason(gpu: Gpu, dtype: DType, m: int, n: int, k: int) -> str | None:
    """Why this kernel cannot take a GEMM, or None if it can. `m` counts the rows of all batches."""
    if reason := unsupported_in_any_dtype(gpu, m, n, k):
        return reason
    if float_name(dtype) not in HALF_NAMES:
        return f"wgmma has no true {dtype}"
    if long_k.is_too_long(dtype, k):
        return "K is too long for one accumulator"
    return None


def unsupported_in_any_dtype(gpu: Gpu, m: int, n: int, k: int) -> str | None:
    """Why the GPU or the sizes rule this kernel out, or None."""
    if gpu.capability != (9, 0):
        return f"{gpu.name} is {gpu.arch}, not SM90"
    if max(m, n, k, m * ceil_div(n, min(tiling.SUBTILE_N))) >= 2**30:
        return "its sizes or tiles are too many for 32-bit coordinates"
    return None


def is_fast_unsplit(gpu: Gpu, dtype: DType, m: int, n: int, k: int) -> bool:
    """Whether this kernel takes a GEMM, and with the widest tiles and no split-K is nearly as fast as at its best."""
    if not m * n * k or unsupported_reason(gpu, dtype, m, n, k):
        return False
    problem = tiling.Problem(gpu.multiprocessors, 1, ((m, n),), k)
    return problem.clocks(problem.unsplit(max(tiling.SUBTILE_N))) <= 1.25 * problem.clocks(problem.best(may_split=True))


def uses_split_k(gpu: Gpu, m: int, n: int, k: int) -> bool:
    """Whether `gemm` would split K, for one matrix and a float32 result."""
    return tiling.Problem(gpu.multiprocessors, 1, ((m, n),), k).best(may_split=True).partials > 1


def gemm(gpu: Gpu, a: Array, b: Array, bias: Array | None, result: Array) -> None:
    """Sets the contiguous `result` to a @ b + bias. No axis is empty. With split-K it may be float32."""
    *batch, m, n = result.shape
    left, right = operands.readable(a, b, tuple(batch))
    outer, _, inner, _ = left.shape
    if result.dtype == FLOAT32:  # It is written as partials, which a cluster that splits K cannot store.
        chosen = tiling.Problem(gpu.multiprocessors, outer * inner, ((m, n),), a.shape[-1]).best(may_split=True)
    else:
        chosen = few_waves.best(gpu.multiprocessors, outer * inner, m, n, a.shape[-1], right.is_mn_major)
    is_small = outer * inner == 1 and few_waves.includes(gpu.multiprocessors, 1, m, n)
    prefetches = _prefetches(left, right, chosen, m + n) if is_small else None
    multiply = partial(_launch_dense, left, right, chosen, [(0, 0, m, n)], prefetches=prefetches)
    write_result(multiply, chosen, bias, result.reshape(outer, inner, m, n))


def _prefetches(left: Operand, right: Operand, chosen: Tiling, lines: int) -> list[dict[str, Any]] | None:
    """Prefetches as many K tiles of each split as can arrive while the producers start. `lines` is M + N."""
    splits = chosen.splits * chosen.ctas_along("k")
    k_tiles = min(_PREFETCH_BYTES // (splits * lines * K_TILE_BYTES), chosen.k_tiles)
    return [x.prefetch(k_tiles, splits, chosen.k_tiles) for x in (left, right)] if k_tiles else None


def write_result(multiply: Callable[..., None], chosen: Tiling, bias: Array | None, result: Array) -> None:
    """Calls `multiply` with the keywords of `launch` that say where to write, and then adds up any partials."""
    *batch, m, n = result.shape
    if chosen.partials == 1 and result.dtype != FLOAT32:
        multiply(**destination(result), bias=bias)
    elif chosen.partials == 1 and bias is None and n % 2 == 0:  # The only partials, stored in pairs, are the result.
        multiply(output="partials", array=result.reshape(-1, m, n))
    else:
        bias = None if bias is None else memory.contiguous(bias)
        partials = runtime.empty((chosen.partials, math.prod(batch), m, round_up(n, 8)), FLOAT32)
        multiply(output="partials", array=partials)
        sum_splits(chosen, partials, bias, result)


def sum_splits(chosen: Tiling, partials: Array, bias: Array | None, result: Array) -> None:
    """`partials` is (split, batch, M, N), with N padded to a multiple of 8. `result` is contiguous and aligned."""
    quads = partials.size // len(partials) // 4
    n_tiles = ceil_div(result.shape[-1], chosen.work_n)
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
        cut_m=cut_m_tile * chosen.work_m,
        cut_n=cut_n_tile * chosen.work_n,
        cluster_m=chosen.work_m,
        cut_splits=chosen.partials,
    )


def gemm_unsplit(a: Array, b: Array, epilogue: str, output: str, **fields: Any) -> None:
    """A GEMM of two matrices with no empty axis, without split-K. `fields` are the keywords of `launch`."""
    (m, k), n = a.shape, b.shape[1]
    problem = tiling.Problem(runtime.current_gpu().multiprocessors, 1, ((m, n),), k)
    chosen = problem.unsplit(_BLOCK_N[epilogue]) if epilogue in _BLOCK_N else problem.best(may_split=False)
    _launch_dense(*operands.readable(a, b), chosen, [(0, 0, m, n)], epilogue, output=output, **fields)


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
        _launch_dense(left, right, problem.best(may_split=False), rectangles, output="tma", out=out, pdl=False)


def _result_map(x: Array) -> TensorMap:
    """The tensor map of a matrix, or of (outer batch, inner batch, M, N). Rows are contiguous and start on 16 bytes."""
    x = (x if x.ndim == 4 else x[None, None]).swapaxes(1, 2)
    return TensorMap(x.data.ptr, x.shape, x.strides, WARP_ROWS)


def destination(result: Array) -> dict[str, Any]:
    """The keywords of `launch` for a contiguous (outer batch, inner batch, M, N) result, or for a matrix."""
    *_, m, n = result.shape
    if n * result.itemsize % CHUNK_BYTES:
        return {"output": "unaligned", "array": result.reshape(-1, m, n)}
    return {"output": "tma", "out": [result], "array": result.reshape(-1, m, n)}


def _row_array(x: Array) -> dict[str, Any]:
    split, batch, row = (0, 0, *x.strides)[-4:-1]
    return {"data": x, "columns": x.shape[-1], "row_stride": row, "batch_stride": batch, "head_stride": split}


def _launch_dense(
    left: Operand,
    right: Operand,
    chosen: Tiling,
    shares: Sequence[tiling.Share],
    epilogue: str = "AddBias",
    **fields: Any,
) -> None:
    schedule = tiling.schedule(chosen, shares, outer=left.shape[0], inner=left.shape[2])
    *_, m, n = shares[0]  # Only the bias and the outputs that have one share read M and N.
    is_plain, sharing_a, sharing_b = epilogue == "AddBias" and len(shares) == 1, *map(chosen.ctas_along, "nm")
    last_m, last_n = (max(round_up(size, 8) - tile, 0) for size, tile in ((m, chosen.block_m), (n, chosen.block_n)))
    launch(
        dense_variant(left.array.dtype.name, chosen.block_m, chosen.block_n, epilogue, chosen.axis),
        schedule["work_tiles"],
        chosen.cluster,
        a=left.tensor_map(chosen.block_m, sharing_a),
        b=right.tensor_map(chosen.block_n, sharing_b),
        schedule=schedule,
        m=m,
        n=n,
        stage_bytes=(left.loaded(chosen.block_m, sharing_a) + right.loaded(chosen.block_n, sharing_b)) * K_TILE_BYTES,
        a_is_mn_major=left.is_mn_major,
        b_is_mn_major=right.is_mn_major,
        pairs_along_n=sharing_a > 1,
        # With stream-K, neighbouring tiles may cut K differently.
        overlap={"is_on": is_plain and not chosen.stream_k, "last_m": last_m, "last_n": last_n},
        streaming=streaming(m) if is_plain and left.shape[0] == left.shape[2] == 1 else None,
        **fields,
    )


def streaming(m: int) -> dict[str, bool]:
    """See Streaming in gemm/config.cuh. It is for one matrix, and for epilogues that write nothing but its rows."""
    return {"evicts_first": m <= BLOCK_M, "has_idle_consumer": m <= BLOCK_M // 2}


def launch(
    chosen: Variant,
    work_tiles: int,
    cluster: int,
    *,
    out: Sequence[Array] = (),
    array: Array = None,
    bias: Array = None,
    pdl: bool = True,
    **fields: Any,
) -> None:
    """`fields` are those of Params in gemm/config.cuh, where the ones that a variant does not read may be left out.

    `out` has an array for each share, as `_result_map` takes it. `array` is (split, batch, M, N) with contiguous rows,
    where the first two axes may be left out.
    """
    if bias is not None and (bias.data.ptr % 4 or not bias.flags.c_contiguous):
        bias = memory.copy(bias)
    # A cluster that splits K takes only one work tile, because it adds the partials in its stages.
    clusters = (
        work_tiles if chosen.cluster_splits_k else min(work_tiles, runtime.current_gpu().multiprocessors // cluster)
    )
    KERNEL.launch(
        Grid(clusters * cluster, _PRODUCER_THREADS + 32 * chosen.block_m // WARP_ROWS, cluster, pdl=pdl),
        chosen,
        out=[_result_map(x) for x in out],
        array=None if array is None else _row_array(array),
        bias_pairs=bias,
        **dict.fromkeys(_OPTIONAL_FIELDS) | fields,
    )
