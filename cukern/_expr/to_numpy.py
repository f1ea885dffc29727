"""Evaluates a program in NumPy. This is the specification of the generated kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cukern._base import compute_dtype, float_name
from cukern._dispatch import Array, Shape
from cukern._expr.graph import Node, Program
from cukern._expr.ops import OPS

Inputs = Sequence[Any] | Mapping[Any, Any]  # by their keys


def evaluate(program: Program, inputs: Inputs, width: int = 1) -> list[Array]:
    """Inputs are arrays or numbers, and rows have `width` elements. 16-bit outputs are left as float32."""
    last_use = {x: node for node in program.nodes for x in node.args if x not in program.outputs}
    values: dict[Node, Array] = {}
    for node in program.nodes:
        result = _value(node, [values[x] for x in node.args], inputs, width)
        values[node] = np.asarray(result, compute_dtype(node.dtype))
        for x in node.args:
            if last_use.get(x) is node:
                values.pop(x, None)
    return [values[node] for node in program.outputs]


def _value(node: Node, args: list[Array], inputs: Inputs, width: int) -> Any:
    if node.op == "input":
        return inputs[node.key]
    if node.op == "literal":
        return node.key
    if node.op in ("cast", "convert"):
        return args[0].astype(node.dtype if node.op == "cast" else compute_dtype(node.dtype), copy=False)
    if node.op == "take":
        flat = flat_indices(args[0].shape, args[1:])
        return np.where(flat < 0, np.nan if float_name(node.dtype) else node.dtype.type(0), _elements(args[0], flat))
    if node.op != "reduce":
        return OPS[node.op].numpy(*args)
    # NumPy's sums are not pairwise along an axis that is not contiguous, so float32 would lose too much.
    dtype = np.float64 if float_name(node.dtype) else node.dtype
    rows = np.broadcast_to(args[0], (*args[0].shape[:-1], width))
    return getattr(np, node.key).reduce(rows, -1, dtype, keepdims=True, initial=identity(node))


def is_outside(index: Array, size: int) -> Array:
    return (index < -size) | (index >= size)


def flat_indices(shape: Shape, indices: Sequence[Array]) -> Array:
    """The positions in C order of the elements that a "take" reads, and -1 where an index is out of range."""
    flat, is_bad = np.zeros((), np.int64), np.zeros((), bool)
    for index, size in zip(indices, shape, strict=True):
        flat, is_bad = flat * size + index.astype(np.int64) % max(size, 1), is_bad | is_outside(index, size)
    return np.where(is_bad, -1, flat)


def _elements(x: Array, flat: Array) -> Array:
    return x.flat[flat] if x.size else x.dtype.type(0)


def identity(reduction: Node) -> float:
    """The value of a reduction over no elements."""
    if reduction.key in ("add", "multiply"):
        return int(reduction.key == "multiply")
    if float_name(reduction.dtype):
        low, high = -np.inf, np.inf
    else:
        low, high = (
            (0, 1) if reduction.dtype == bool else (np.iinfo(reduction.dtype).min, np.iinfo(reduction.dtype).max)
        )
    return high if reduction.key == "minimum" else low
