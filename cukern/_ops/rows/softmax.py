"""ck.softmax and ck.log_softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cukern._base import Pullback, compute_dtype
from cukern._cuda import layout
from cukern._dispatch import Array, Primitive, checks, placement, planned
from cukern._ops import memory
from cukern._ops.rows import skeleton

_INPUTS = {"softmax": 1, "log_softmax": 1, "softmax_grad": 2, "log_softmax_grad": 2}
KERNEL = skeleton.declare("softmax", {op: (inputs, skeleton.REREADS) for op, inputs in _INPUTS.items()})


@planned
def softmax(x: Any, axis: int = -1) -> Array:
    """exp(x) over its sum along an axis, without overflow. A row that is all -inf gives NaN.

    >>> ck.softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _call("softmax", x, axis)


@planned
def log_softmax(x: Any, axis: int = -1) -> Array:
    """The logarithm of the softmax, which stays finite where that would underflow.

    >>> ck.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    return _call("log_softmax", x, axis)


def _call(op: str, x: Any, axis: int) -> Array:
    device, (x,) = placement.place(x=x)
    (x,) = memory.float_operands(device, x=x)
    return _PRIMITIVES[op](device, op, checks.axis("axis", axis, x.ndim), x)


def _along(body: Callable[..., Array], op: str, axis: int, *inputs: Array) -> Array:
    """Runs a body, which works along the last axis, along `axis`."""
    order = [*range(axis), *range(axis + 1, inputs[0].ndim), axis]
    result = body(op, [x.transpose(order) for x in inputs])
    return result if axis == result.ndim - 1 else result.transpose(layout.inverse_order(order))


def row_sum(x: Array) -> Array:
    """Sums in float64, because NumPy's summation is not pairwise along an axis that is not contiguous."""
    return x.sum(-1, np.float64, keepdims=True).astype(x.dtype)


def _numpy(op: str, inputs: list[Array]) -> Array:
    x, dy = (each.astype(compute_dtype(each.dtype), copy=False) for each in (inputs[0], inputs[-1]))
    if op == "softmax_grad":
        return (x * (dy - row_sum(x * dy))).astype(inputs[0].dtype)
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    p = np.exp(shifted)
    if op == "log_softmax":
        result = shifted - np.log(row_sum(p))
    else:
        p /= row_sum(p)
        result = p if op == "softmax" else dy - p * row_sum(dy)
    return result.astype(inputs[0].dtype, copy=False)


def _gradient(wanted: list[bool], result: Array, op: str, axis: int, x: Array) -> Pullback:
    saved, name = result if op == "softmax" else x, f"{op}_grad"
    return lambda dy: (None, None, _PRIMITIVES[name](placement.location(dy), name, axis, saved, dy))


_BODIES = partial(_along, _numpy), partial(_along, partial(skeleton.run, KERNEL))
_PRIMITIVES = {op: Primitive(op, *_BODIES, None if op.endswith("_grad") else _gradient) for op in _INPUTS}
