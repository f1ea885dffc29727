"""Scales many arrays, in place, so that their joint norm is within a limit."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from cukern._base import Tree, trees
from cukern._base.dtypes import FLOAT32, FLOAT64, DType, compute_dtype, promote
from cukern._cuda import Kernel, runtime
from cukern._dispatch import Array, Primitive, checks, planned_with_late_floats
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.reduce.primitive import sum_to
from cukern._optim import tensors

_UNROLL = 8
KERNEL = Kernel(
    "clip_gradients", "kernels/optim/clip.cu", step=("measure", "scale"), real=tensors.REALS.values(), unroll=[_UNROLL]
)


def clip_grad_norm(grads: Tree, max_norm: float) -> Array:
    """Scales a tree of gradients, in place, so that their joint 2-norm is at most `max_norm`.

    Returns the norm before scaling, as a 0-d array beside them: nothing waits for the GPU. A `max_norm` of
    infinity only measures.

    >>> grads = [np.array([3.0]), np.array([4.0])]
    >>> ck.optim.clip_grad_norm(grads, 1.0), grads[0].round(4)
    (array(5.), array([0.6]))
    """
    try:
        is_infinite = isinstance(max_norm, numbers.Real) and max_norm == math.inf
        return _clip(trees.values(grads), None if is_infinite else checks.number_in("max_norm", max_norm, 0))
    except (TypeError, ValueError) as error:
        failure = error
    tensors.changeable("grads", grads)  # If a leaf is at fault, this names it by its path in the caller's tree.
    raise failure


@planned_with_late_floats
def _clip(leaves: list[Any], max_norm: float | None) -> Array:
    """With None for `max_norm` it only measures."""
    device, arrays = tensors.changeable("grads", leaves)
    dtype = promote(FLOAT32, *{x.dtype for x in arrays.values()})
    return _primitive(device, list(arrays.values()), max_norm, dtype)


def _numpy(arrays: Sequence[Array], max_norm: float | None, dtype: DType) -> Array:
    norm = np.sqrt(sum(np.square(x.astype(np.float64)).sum() for x in arrays))
    factor = 1 if max_norm is None else max_norm / (norm + 1e-6)
    if not factor >= 1:  # A NaN norm scales too.
        for x in arrays:
            x[...] = x.astype(compute_dtype(x.dtype)) * float(factor)
    return np.array(norm, dtype)


def _cuda(arrays: Sequence[Array], max_norm: float | None, dtype: DType) -> Array:
    plain = [memory.contiguous(x) for x in arrays]
    batches = list(tensors.batches(KERNEL, [{"data": x, "size": x.size, "dtype": x.dtype} for x in plain], _UNROLL))

    def launch(step: str, batch: tensors.Batch, squares: Array) -> None:
        KERNEL.launch(batch.grid, (step, batch.real, _UNROLL), squares=squares, max_norm=max_norm, table=batch.table)

    squares, start = runtime.empty((sum(batch.grid.blocks for batch in batches),), FLOAT64), 0
    for batch in batches:
        launch("measure", batch, squares[start:])
        start += batch.grid.blocks
    total = sum_to(squares, (), FLOAT64)
    if max_norm is not None:
        for batch in batches:
            launch("scale", batch, total)
    for x, scaled in zip(arrays, plain, strict=True):
        if scaled is not x:
            engine.write(x, scaled)
    return compute("sqrt", total, total, dtype=dtype)


_primitive = Primitive("clip_grad_norm", _numpy, _cuda, late=(float,))
