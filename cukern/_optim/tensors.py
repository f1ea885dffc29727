"""Prepares many tensors to be changed in place by one launch, as in kernels/optim/tensors.cuh."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cukern._base import FLOAT32, FLOAT64, DType, compute_dtype, trees
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, ceil_div
from cukern._dispatch import Array, checks, placement

REALS: dict[DType, str] = {FLOAT32: "float", FLOAT64: "double"}
_THREADS = 256


def changeable(name: str, tree: trees.Tree) -> tuple[int | None, dict[str, Array]]:
    """Validates a tree of float arrays that will be written, and returns their device and the leaves by path."""
    paths = trees.leaves(tree)
    device, arrays = placement.place(**{name + path: x for path, x in paths.items()})
    names = [name + path for path in paths]
    arrays = list(map(checks.writable, names, arrays))
    for each, x in zip(names, arrays, strict=True):
        checks.float_dtype(each, x.dtype)
    for i, j in placement.overlaps(arrays):
        if placement.share_memory(arrays[i], arrays[j]):
            raise ValueError(f"{names[i]} and {names[j]} share memory, which would be changed twice; pass it once")
    return device, dict(zip(paths, arrays, strict=True))


def float_array(name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """Validates a gradient or a moment."""
    x = checks.constant(name, placement.adopt(name, x))
    checks.require_array(name, x)
    checks.float_dtype(name, x.dtype)
    checks.has_shape(name, x, shape, "as its parameter has")
    return x


def blocks(size: int, real: DType, unroll: int) -> int:
    """The CTAs of one tensor."""
    return ceil_div(size, unroll * _THREADS * CHUNK_BYTES // real.itemsize)


class Batch(NamedTuple):
    """One launch."""

    real: str
    grid: Grid
    table: dict[str, Any]


def batches(kernel: Kernel, tensors: Sequence[dict[str, Any]], unroll: int) -> Iterator[Batch]:
    """Fills tables with `tensors`, each the fields of the kernel's struct Tensor, by the dtype that they compute in."""
    capacity = kernel.params.length("table.tensors")
    for dtype, real in REALS.items():
        chosen = [each for each in tensors if each["size"] and compute_dtype(_dtype_of(each)) == dtype]
        for start in range(0, len(chosen), capacity):
            batch = chosen[start : start + capacity]
            *firsts, total = itertools.accumulate((blocks(each["size"], dtype, unroll) for each in batch), initial=0)
            yield Batch(real, Grid(total, _THREADS), {"count": len(batch), "first_blocks": firsts, "tensors": batch})


def _dtype_of(tensor: dict[str, Any]) -> Any:
    return tensor.get("parameter", tensor)["dtype"]
