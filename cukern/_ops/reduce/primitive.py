"""Runs a reduction that has been validated. Gradients are added by `gradients`, since they need the elementwise ops."""

import math
from typing import Any, NamedTuple

from cukern._base import call_log
from cukern._base.dtypes import FLOAT64, FLOAT_NAMES, INTEGER_NAMES, UINT8, DType, device_name, float_name
from cukern._cuda import CHUNK_BYTES, Axis, Grid, Kernel, ceil_div, layout, power_of_two, runtime
from cukern._dispatch import Array, Primitive, placement, planned
from cukern._ops.reduce.reference import Reduction, keepdims_shape, numpy_body

__all__ = ["Reduction", "cuda_body", "numpy_body", "sum_to"]

_THREADS, _UNROLL = 256, 4
_STATE_BYTES = 32  # enough for the partial result of any reduction
# The reduced axes are split to reach this many CTAs for each SM. For columns, that is one wave.
_ROW_CTAS, _COLUMN_CTAS = 8, 3
_COLUMN_LANES = 16
_ROW_VECTORS_PER_THREAD = 16


class Variant(NamedTuple):
    state: str
    element: str


_STATES = {
    **dict.fromkeys(("sum", "mean"), "Sum"),
    **dict.fromkeys(("max", "min", "any", "all"), "Max"),
    **dict.fromkeys(("argmax", "argmin"), "Argmax"),
    **dict.fromkeys(("var", "std"), "Variance"),
    "logsumexp": "LogSumExp",
    "norm": "Norm",
    "prod": "Product",
}
# A norm is zero only if all its terms are, and a product counts its zeros.
_FLOAT_STATES = {**_STATES, "any": "Norm", "all": "Product"}
_SIGNED = tuple(name for name in INTEGER_NAMES if name.startswith("int"))
_VARIANTS = [
    *(Variant(state, element) for state in _STATES.values() for element in FLOAT_NAMES),
    *(Variant("Sum", element) for element in (*INTEGER_NAMES, "boolean")),
    *(Variant("WideSum", element) for element in FLOAT_NAMES if element != "float64"),
    Variant("IntegerProduct", "uint64"),
    *(Variant(state, element) for state in ("Max", "Argmax") for element in _SIGNED),
]
ROWS = Kernel("reduce_rows", "kernels/reduce/rows.cu", _VARIANTS)
COLUMNS = Kernel("reduce_columns", "kernels/reduce/columns.cu", _VARIANTS)


def cuda_body(x: Array, reduction: Reduction) -> Array:
    name, result = reduction.name, runtime.empty(reduction.shape, reduction.dtype)
    if not result.size:
        return result
    kept_shape = keepdims_shape(x.shape, reduction.axes)
    output_bytes = reduction.dtype.itemsize * (reduction.shape[-1] if reduction.terms else 1)
    kept = layout.axes_of(kept_shape, x.strides, layout.contiguous_strides(kept_shape, output_bytes))
    kept = layout.merged(layout.in_memory_order(kept))
    reduced = [Axis(x.shape[axis], (x.strides[axis],)) for axis in reduction.axes]
    outputs, count = math.prod(kept_shape), math.prod(axis.size for axis in reduced)
    reduced = layout.merged(reduced if _STATES[name] == "Argmax" else layout.in_memory_order(reduced))
    reduced = reduced if reduced and count else [Axis(count, (0,))]

    problem = {
        "input": x,
        "result": {
            "data": result,
            "dtype": reduction.dtype,
            "form": "terms" if reduction.terms else "root" if name == "std" else "value",
            "divisor": reduction.divisor(x.shape),
            "flip": {"mask": _flip_mask(name, x.dtype)},
        },
        "outputs": outputs,
        "kept": kept,
    }
    by_columns = kept and kept[-1].strides[0] == x.itemsize
    (_columns if by_columns else _rows)(_variant(reduction, x.dtype), problem, x, kept, reduced)
    return result


def _variant(reduction: Reduction, dtype: DType) -> Variant:
    state = (_FLOAT_STATES if float_name(dtype) else _STATES)[reduction.name]
    if element := float_name(dtype):
        return Variant("WideSum" if state == "Sum" and reduction.dtype == FLOAT64 != dtype else state, element)
    if state == "Product":
        return Variant("IntegerProduct", "uint64")
    return Variant(state, str(device_name(dtype)) if state == "Sum" else f"int{8 * dtype.itemsize}")


def _flip_mask(name: str, dtype: DType) -> int:
    """The bits to flip so that the kernel for a signed maximum also serves for minima and for unsigned integers."""
    top = 1 << 8 * dtype.itemsize - 1
    mask = top * (dtype.kind == "u")
    if name in ("min", "argmin", "all"):
        mask ^= top if float_name(dtype) else 2 * top - 1
    return int.from_bytes(mask.to_bytes(dtype.itemsize, "little") * (8 // dtype.itemsize), "little")


def _rows(variant: Variant, problem: dict[str, Any], x: Array, kept: list[Axis], reduced: list[Axis]) -> None:
    *outer, (width, (stride,)) = reduced
    per_vector, outputs = CHUNK_BYTES // x.itemsize, problem["outputs"]
    straddles = stride == x.itemsize and not layout.is_aligned(x.data.ptr, kept + outer, 0)
    row_vectors = ceil_div(width + straddles * (per_vector - 1), per_vector)
    vectors = row_vectors * math.prod(axis.size for axis in outer)
    # 8 lanes take a whole cache line.
    lanes = max(
        power_of_two(ceil_div(vectors, 2), 8), power_of_two(ceil_div(vectors, _ROW_VECTORS_PER_THREAD), _THREADS)
    )
    threads = layout.block_threads(lanes, _THREADS)
    splits, per_split = _split(vectors, _UNROLL * lanes, ceil_div(outputs * lanes, threads), _ROW_CTAS)
    grid = Grid.covering(outputs * splits * lanes, threads)
    problem = {**problem, "splits": splits, "per_split": per_split, "reduced": outer}
    sizes = {"width": width, "stride": stride, "vectors": vectors, "row_vectors": max(row_vectors, 1)}
    reason = f"{lanes} threads go along each row"
    _launch(ROWS, variant, grid, problem, reason, outputs=outputs, team={"lanes": lanes, "blocks": 1}, **sizes)


def _columns(variant: Variant, problem: dict[str, Any], x: Array, kept: list[Axis], reduced: list[Axis]) -> None:
    width, rows = kept[-1].size, math.prod(axis.size for axis in reduced)
    row_vectors = ceil_div(width, min(CHUNK_BYTES // x.itemsize, 8))
    vectors = row_vectors * math.prod(axis.size for axis in kept[:-1])
    lanes = power_of_two(vectors, max(_COLUMN_LANES, _THREADS // power_of_two(ceil_div(rows, _UNROLL), _THREADS)))
    tiles = ceil_div(vectors, lanes)
    is_heavy = x.itemsize == 2 and variant.state in ("Variance", "Product")  # as in columns.cu
    unroll, ctas_per_sm = (2 * _UNROLL, 2) if is_heavy else (_UNROLL, _COLUMN_CTAS)
    splits, per_split = _split(rows, unroll * _THREADS // lanes, tiles, ctas_per_sm)
    problem = {**problem, "splits": splits, "per_split": per_split, "reduced": reduced}
    sizes = {"width": width, "rows": rows, "row_vectors": row_vectors, "tiles": tiles}
    reason = "threads go down columns, because the innermost axis is kept"
    _launch(COLUMNS, variant, Grid(tiles * splits, _THREADS), problem, reason, lanes=lanes, merging=False, **sizes)


def _split(steps: int, per_iteration: int, ctas: int, ctas_per_sm: int) -> tuple[int, int]:
    """The number of splits, and the steps of each. A split is at least two iterations of its threads' loop."""
    wanted_splits = max(ctas_per_sm * runtime.current_gpu().multiprocessors // ctas, 1)
    iterations = max(ceil_div(steps, per_iteration), 1)
    each = max(ceil_div(iterations, wanted_splits), 2)
    return ceil_div(iterations, each), each * per_iteration


def _launch(kernel: Kernel, variant: Variant, grid: Grid, problem: dict[str, Any], reason: str, **fields: Any) -> None:
    """Launches the kernel that reads the input. If that is split, a second launch merges the partial results."""
    outputs, splits = problem["outputs"], problem["splits"]
    problem = {**problem, "partials": runtime.empty((outputs * splits, _STATE_BYTES), UINT8) if splits > 1 else None}
    call_log.note(reason + f", in {splits} splits to fill the GPU" * (splits > 1))
    kernel.launch(grid.with_pdl_if_small(), variant, problem=problem, **fields)
    if splits > 1:
        lanes = power_of_two(outputs, 32 if splits <= 32 else 8)
        unused = dict.fromkeys(("width", "rows", "row_vectors", "tiles"))
        grid = Grid(ceil_div(outputs, lanes), _THREADS, pdl=True)
        COLUMNS.launch(grid, variant, problem=problem, lanes=lanes, merging=True, **unused)


_sum = Primitive("sum", numpy_body, cuda_body)


@planned
def sum_to(x: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array: `x` summed over the axes along which `shape` broadcasts to it."""
    axes = tuple(axis for axis, size in enumerate(layout.padded_shape(shape, x.ndim)) if size == 1)
    return _sum(placement.location(x), x, Reduction("sum", axes, shape, dtype))
