"""The arrays inside a fused function, as graph nodes with shapes, and the kernels that compute them.

One kernel goes over one shape, its *domain*, and reduces only rows of that. A value that does not fit the kernel which
needs it, such as a row's sum that is reduced again, is computed by an earlier kernel and read as an input.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from cukern._base import DType, compute_dtype, float_name
from cukern._dispatch import Array, Shape, checks
from cukern._expr import graph
from cukern._expr.graph import Node
from cukern._expr.inputs import Positions
from cukern._ops import expression, views


@dataclass(frozen=True, eq=False)
class Value:
    node: Node
    shape: Shape
    domain: Shape
    reduces: bool = False  # whether its node depends on a reduction
    is_dropped: bool = False  # whether it has one element for each row of the domain, and no axis for that


# The keys of the graph's inputs are `Positions` and these three.
@dataclass(frozen=True)
class _Argument:
    position: int
    shape: Shape


@dataclass(frozen=True, eq=False)  # Numbers that happen to be equal stay apart, or their values would shape the source.
class Number:
    value: float
    shape = ()


@dataclass(frozen=True)
class _Earlier:
    value: Value
    shape: Shape


def _input(dtype: DType, key: Any) -> Value:
    return Value(graph.leaf(dtype, key), key.shape, key.shape)


@lru_cache(maxsize=4096)
def argument(position: int, shape: Shape, dtype: DType) -> Value:
    return _input(dtype, _Argument(position, shape))


def number(value: float, dtype: DType) -> Value:
    return _input(dtype, Number(value))


def positions(shape: Shape) -> Value:
    return _input(Positions.dtype, Positions(shape))


def is_rounded(x: Value) -> bool:
    """Whether its dtype is known to hold its values exactly."""
    nodes = graph.ordered([x.node], lambda node: node.op in ("cast", "take"))
    return all(node.op in ("abs", "negative", "stop_gradient") or isinstance(node.key, _Argument) for node in nodes)


def _from_earlier_kernel(x: Value) -> Value:
    return _input(x.node.dtype, _Earlier(x, x.shape)) if x.reduces else x


def _with_last_axis(x: Value) -> Value:
    """A value with no reduction, as one that has an element for each row."""
    leaves = (node for node in graph.ordered([x.node]) if node.op == "input" and node.key.shape)
    lifted = {node: graph.leaf(node.dtype, replace(node.key, shape=(*node.key.shape, 1))) for node in leaves}
    return Value(graph.substitute([x.node], lifted)[0], x.shape, (*x.shape, 1), is_dropped=True)


def combine(function: Callable[..., Node], *operands: Value) -> Value:
    """`function` of the operands' nodes, element by element. Their shapes must broadcast."""
    if not any(x.domain for x in operands):
        return Value(function(*(x.node for x in operands)), (), ())
    shape, reducing = np.broadcast_shapes(*(x.shape for x in operands)), [x for x in operands if x.reduces]
    is_dropped = any(x.is_dropped for x in reducing)
    aligned = [_with_last_axis(x) if is_dropped and not x.reduces else x for x in operands]
    domains = [x.domain for x in aligned]
    if all(checks.can_broadcast(a, b) for a in domains for b in domains):
        domain = np.broadcast_shapes(*domains)
        repeats_work = math.prod(domain) > max(map(math.prod, (shape, *domains)))
        if not repeats_work and all(x.is_dropped == is_dropped and x.domain[-1] == domain[-1] for x in reducing):
            return Value(function(*(x.node for x in aligned)), shape, domain, bool(reducing), is_dropped)
    return combine(function, *map(_from_earlier_kernel, operands))


def by_rows(function: Callable[..., Node], x: Value, *others: Value, shape: Shape | None = None) -> Value:
    """`function` of their nodes, which may reduce the rows of `x`. The result has that shape, or else that of `x`.

    `others` broadcast to `x`.
    """
    operands = [
        each if each.domain == each.shape or (not each.is_dropped and each.domain == x.shape != ()) else None
        for each in (x, *others)
    ]
    nodes = [(fit or _from_earlier_kernel(each)).node for fit, each in zip(operands, (x, *others), strict=True)]
    shape = x.shape if shape is None else shape
    return Value(function(*nodes), shape, x.shape or (1,), True, 0 < len(shape) < len(x.shape))


@lru_cache(maxsize=1024)
def _kernels(outputs: tuple[Value, ...], keeps_float32: bool) -> list[tuple[expression.Call, list[Any], list[Value]]]:
    """For each domain: its call, the keys of that call's inputs, and its outputs."""
    kernels = []
    for domain in dict.fromkeys(y.domain for y in outputs):
        mine = sorted(
            dict.fromkeys(y for y in outputs if y.domain == domain), key=lambda y: not float_name(y.node.dtype)
        )
        program, keys = graph.program([y.node for y in mine])
        dtypes = (compute_dtype(y.node.dtype) if keeps_float32 else y.node.dtype for y in mine)
        targets = tuple(
            ((*y.shape, 1) if y.is_dropped else y.shape, dtype) for y, dtype in zip(mine, dtypes, strict=True)
        )
        kernels.append((expression.Call("fuse", program, domain, targets, program.reduces), keys, mine))
    return kernels


def compute(
    outputs: tuple[Value, ...],
    arguments: Sequence[Array],
    device: int | None,
    earlier: dict[Value, Array] | None = None,
) -> dict[Value, Array]:
    """The array of each output. A call for values that a later kernel reads passes those that are known so far."""
    results, known = {}, {} if earlier is None else earlier
    for call, keys, written in _kernels(outputs, earlier is not None):
        inputs = []
        for key in keys:
            if isinstance(key, _Earlier):
                if key.value not in known:
                    known.update(compute((key.value,), arguments, device, known))
                inputs.append(views.in_shape(known[key.value], key.shape))
            elif isinstance(key, _Argument):
                inputs.append(views.in_shape(arguments[key.position], key.shape))
            else:
                inputs.append(key.value if isinstance(key, Number) else key)
        for y, array in zip(written, expression.run(call, device, *inputs), strict=True):
            results[y] = views.in_shape(array, y.shape)
    return results
