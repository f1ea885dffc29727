"""What a validated reduction is, and its NumPy body."""

import math
from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT64, DType, compute_dtype, float_name
from cukern._dispatch import Array, Shape


class Reduction(NamedTuple):
    """With `terms`, the result's last axis has the numbers from which the gradient is exact.

    logsumexp: max(x) and sum(exp(x - max(x))).
    var: the mean as a sum of two numbers, and the variance.
    norm: a power of two that brings the largest element near 1, and the norm of `x` times that.
    prod: two factors of the product, and the product of the other elements if exactly one is zero.
    """

    name: str  # a public function's
    axes: tuple[int, ...]  # in increasing order
    shape: Shape  # of the result, with or without those axes
    dtype: DType
    ddof: float = 0
    terms: bool = False

    def divisor(self, shape: Shape) -> float:
        """What the sum is divided by, for an input of that shape."""
        count = math.prod(shape[axis] for axis in self.axes)
        return max(count - self.ddof, 0) if self.name in ("mean", "var", "std") else 1


def keepdims_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def numpy_body(x: Array, reduction: Reduction) -> Array:
    name, axes, dtype = reduction.name, reduction.axes, reduction.dtype
    x = x.astype(compute_dtype(x.dtype), copy=False)
    result: Any
    if name in ("argmax", "argmin"):
        result = getattr(x, name)(axes[0] if len(axes) == 1 else None)
    elif name in ("max", "min", "any", "all") or (name == "prod" and not float_name(dtype)):
        result = getattr(x, name)(axes)
    elif name in ("sum", "mean"):
        result = x.sum(axes, FLOAT64 if float_name(dtype) else dtype)  # NumPy's sums of rows lose too much in float32
        result = result / reduction.divisor(x.shape) if name == "mean" else result
    else:
        value, *terms = _WITH_TERMS[name](x, reduction)
        result = np.stack(terms, -1) if reduction.terms else value
    return np.asarray(result).astype(dtype).reshape(reduction.shape)


def _logsumexp(x: Array, reduction: Reduction) -> tuple[Array, ...]:
    top = np.nan_to_num(x.max(reduction.axes, keepdims=True, initial=-np.inf))
    total = np.exp(x - top).sum(reduction.axes, FLOAT64, keepdims=True)
    return top + np.log(total), top, total


def _rows(x: Array, axes: tuple[int, ...]) -> Array:
    """A contiguous float64 row for each result, which NumPy sums pairwise."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    rows = np.moveaxis(x, axes, range(len(kept), x.ndim)).astype(FLOAT64, order="C")
    return rows.reshape(math.prod(kept), math.prod(x.shape[axis] for axis in axes))


def _variance(x: Array, reduction: Reduction) -> tuple[Array, ...]:
    rows = _rows(x, reduction.axes)
    count = max(rows.shape[1], 1)
    centre = (rows.sum(1) / count).astype(x.dtype)
    rows -= centre[:, None]
    rest = rows.sum(1) / count
    variance = np.square(rows - rest[:, None]).sum(1) / reduction.divisor(x.shape)
    return np.sqrt(variance) if reduction.name == "std" else variance, centre, rest, variance


def _norm(x: Array, reduction: Reduction) -> tuple[Array, ...]:
    rows, limit = _rows(x, reduction.axes), np.finfo(x.dtype).maxexp - 2
    scale = np.ldexp(1.0, -np.clip(np.frexp(abs(rows).max(1, initial=0))[1], -limit, limit))
    root = np.sqrt(np.square(rows * scale[:, None]).sum(1))
    return root / scale, scale, root


def _product(x: Array, reduction: Reduction) -> tuple[Array, ...]:
    """Mantissas and exponents are kept apart, so that no partial product overflows or underflows."""
    rows = _rows(x, reduction.axes)
    zeros, exponent = (rows == 0).sum(1), np.zeros(len(rows), np.int64)
    mantissas = np.pad(np.where(rows == 0, np.copysign(1, rows), rows), ((0, 0), (0, 1)), constant_values=1)
    while True:
        mantissas, exponents = np.frexp(mantissas)
        exponent += exponents.sum(1)
        if mantissas.shape[1] == 1:
            break
        mantissas = np.multiply.reduceat(mantissas, np.arange(0, mantissas.shape[1], 512), axis=1)
    mantissa, exponent = 2 * mantissas[:, 0], np.clip(exponent - 1, -5000, 5000).astype(np.int32)
    first, half = mantissa * (zeros == 0), exponent // 2
    second = np.where(zeros, 1, np.ldexp(1.0, exponent - half))
    return np.ldexp(first, exponent), np.ldexp(first, half), second, np.ldexp(mantissa * (zeros == 1), exponent)


_WITH_TERMS = {"logsumexp": _logsumexp, "var": _variance, "std": _variance, "norm": _norm, "prod": _product}
