"""ck.layer_norm and ck.rms_norm."""

from typing import Any

import numpy as np

from cukern import _arrays, _checks
from cukern._arrays import Array
from cukern._dtypes import compute_dtype
from cukern._ops import memory
from cukern._ops.elementwise.api import add
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import norms_cuda
from cukern._ops.rows.softmax import row_sum
from cukern._primitive import Primitive
from cukern._tape import Pullback


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis. Both parameters have its length.

    >>> ck.layer_norm([10000.0, 10002.0], bias=[5, 5], eps=0)
    array([4., 6.])
    """
    return _norm(x, weight, bias, eps, centred=True)


def rms_norm(x: Any, weight: Any = None, *, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last axis. `weight` has its length.

    >>> ck.rms_norm([3.0, -3.0], [1, 2], eps=0)
    array([ 1., -2.])
    """
    return _norm(x, weight, None, eps, centred=False)


def add_layer_norm(
    x: Any, residual: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """The `layer_norm` of x + residual, and that sum. They have one shape.

    >>> ck.add_layer_norm([1.0, 2.0], [1.0, 4.0], eps=0)
    (array([-1.,  1.]), array([2., 6.]))
    """
    total = add(x, residual)
    return layer_norm(total, weight, bias, eps=eps), total


def add_rms_norm(x: Any, residual: Any, weight: Any = None, *, eps: float = 1e-6) -> tuple[Array, Array]:
    """The `rms_norm` of x + residual, and that sum. They have one shape.

    >>> ck.add_rms_norm([1.0, -1.0], [2.0, -2.0], eps=0)
    (array([ 1., -1.]), array([ 3., -3.]))
    """
    total = add(x, residual)
    return rms_norm(total, weight, eps=eps), total


def _norm(x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Array:
    device, (x, weight, bias) = _arrays.place(x=x, weight=weight, bias=bias)
    parameters = {name: each for name, each in (("weight", weight), ("bias", bias)) if each is not None}
    x, *arrays = memory.float_operands(device, x=x, **parameters)
    if x.ndim == 0:
        raise ValueError("x has shape (); it must have an axis to normalise over")
    for name, each in zip(parameters, arrays, strict=True):
        if each.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {each.shape}; it must be {x.shape[-1:]}, the last axis of x")
        parameters[name] = each
    eps = _checks.number_in("eps", eps, 0)
    return _FORWARD[centred](device, x, parameters.get("weight"), parameters.get("bias"), eps, centred)[0]


def _normalised(x: Array, moments: Array) -> Array:
    mean, scale, offset = np.split(moments, 3, -1)
    return (x.astype(moments.dtype, copy=False) - mean) * scale + offset


def _numpy(x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool) -> tuple[Array, Array]:
    """The result, and the moments of kernels/rows/moments.cuh."""
    wide, width = compute_dtype(x.dtype), x.shape[-1]

    def mean_of(terms: Array) -> Array:
        return row_sum(terms) / width if centred else np.zeros((*x.shape[:-1], 1), wide)

    mean = mean_of(x.astype(wide, copy=False))
    deviation = x.astype(wide, copy=False) - mean
    residue = mean_of(deviation)
    scale = 1 / np.sqrt(row_sum((deviation - residue) ** 2) / width + eps)
    moments = np.concatenate([mean, scale, -residue * scale], -1)
    result = _normalised(x, moments)
    result *= 1 if weight is None else weight.astype(wide)
    result += 0 if bias is None else bias.astype(wide)
    return result.astype(x.dtype, copy=False), moments


def _numpy_backward(
    dy: Array, x: Array, weight: Array | None, moments: Array, centred: bool, wanted: list[bool]
) -> tuple[Array, Array, Array]:
    normalised, dy, width = _normalised(x, moments), dy.astype(moments.dtype, copy=False), x.shape[-1]
    g = dy if weight is None else dy * weight.astype(moments.dtype)
    dx = (g - (row_sum(g) / width if centred else 0) - normalised * (row_sum(g * normalised) / width)) * moments[
        ..., 1:2
    ]
    return dx.astype(x.dtype), sum_to(dy * normalised, (width,), x.dtype), sum_to(dy, (width,), x.dtype)


def _gradient(
    wanted: list[bool], result: tuple[Array, Array], x: Array, weight: Any, bias: Any, eps: float, centred: bool
) -> Pullback:
    moments = result[1]
    return lambda dy: (*_backward(_arrays.location(x), dy, x, weight, moments, centred, wanted[:3]), None, None)


_FORWARD = {
    centred: Primitive(name, _numpy, norms_cuda.forward, _gradient)
    for centred, name in ((True, "layer_norm"), (False, "rms_norm"))
}
_backward = Primitive("norm_grad", _numpy_backward, norms_cuda.backward)
