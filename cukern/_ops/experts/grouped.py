"""The Primitive behind ck.grouped_linear, and its backward pass."""

from collections.abc import Callable
from functools import partial

from cukern._base import INT32, Pullback
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, ceil_div, runtime
from cukern._cuda.layout import is_column_major
from cukern._dispatch import Array, Primitive, placement
from cukern._ops.experts import gemm, reference

_THREADS, _FILLERS_PER_SM = 256, 2
_SAFE_OFFSETS = Kernel("safe_offsets", "kernels/experts/safe_offsets.cu")
_FILL_UNGROUPED = Kernel("fill_ungrouped", "kernels/experts/fill_ungrouped.cu")

_Product = Callable[[Array, Array, Array], Array]


def _checked(product: _Product, a: Array, b: Array, offsets: Array) -> Array:
    """Runs a grouped GEMM on sanitised offsets, so the given ones may have any integer dtype and any values."""
    given = {"values": offsets, "limit": len(a), "groups": len(offsets) - 1}
    safe = runtime.empty(offsets.shape, INT32)
    _SAFE_OFFSETS.launch(Grid(1, _THREADS, pdl=True), given=given, safe=safe)
    result = product(a, b, safe)
    most = _FILLERS_PER_SM * runtime.current_gpu().multiprocessors
    grid = Grid(min(ceil_div(result.nbytes, _THREADS * CHUNK_BYTES), most), _THREADS, pdl=True)
    row_bytes = result.shape[1] * result.itemsize if result.ndim == 2 else 0
    _FILL_UNGROUPED.launch(grid, given=given, result=result, bytes=result.nbytes, row_bytes=row_bytes)
    return result


def _forward(along_m: _Product, x: Array, weights: Array, offsets: Array) -> Array:
    return along_m(x, weights.swapaxes(1, 2), offsets)


def _gradient(wanted: list[bool], result: Array, x: Array, weights: Array, offsets: Array) -> Pullback:
    kept = x if wanted[1] else None, weights if wanted[0] else None
    return partial(_gradients, placement.location(x), *kept, offsets, is_column_major(weights))


def _backward(
    along_m: _Product, along_k: _Product, x: Array, weights: Array, offsets: Array, by_columns: bool, dy: Array
) -> tuple[Array | None, ...]:
    """The gradient of x is made if the weights are given, and theirs if x is."""
    dx = None if weights is None else along_m(dy, weights, offsets)
    return dx, None if x is None else gemm.weight_gradient(dy, x, offsets, by_columns, along_k), None


_along_m, _along_k = partial(_checked, gemm.along_m), partial(_checked, gemm.along_k)
multiply = Primitive("grouped_linear", partial(_forward, reference.along_m), partial(_forward, _along_m), _gradient)
_gradients = Primitive(
    "grouped_linear_backward",
    partial(_backward, reference.along_m, reference.along_k),
    partial(_backward, _along_m, _along_k),
)
