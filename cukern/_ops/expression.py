"""Runs a program of `_expr` on arrays, as one op with a gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from cukern._base import DType, Pullback, float_name
from cukern._base.atom import Atom
from cukern._cuda import layout, steps
from cukern._dispatch import Array, Primitive, Shape, placement
from cukern._expr import derivatives, graph, to_numpy
from cukern._expr.graph import Node, Program
from cukern._ops.elementwise import cuda as elementwise
from cukern._ops.rows import fused as rows


@dataclass(frozen=True)
class Call(Atom):
    """The inputs broadcast to `shape`. Each output is summed to its target's shape, and then rounded to its dtype.

    With `by_rows` there is no such sum along the last axis: a target of size 1 there takes one value of each row.
    Targets of a float dtype come first.
    """

    name: str
    program: Program
    shape: Shape
    targets: tuple[tuple[Shape, DType], ...]
    by_rows: bool = False


def run(call: Call, device: int | None, *inputs: Any) -> tuple[Array, ...]:
    """Each input is an array, a Python number or `Positions`."""
    floats = sum(bool(float_name(dtype)) for _, dtype in call.targets)
    return _primitive(call.name, floats)(device, call, *inputs)  # type: ignore[no-any-return]


def compute(
    name: str, formula: Callable[..., Node], shape: Shape, dtype: DType, device: int | None, *inputs: tuple[Any, DType]
) -> Array:
    """An elementwise formula of one of cukern's own ops. Each input comes with the dtype that its node is to have."""
    program, keys = _program(formula, tuple(dtype for _, dtype in inputs))
    return run(Call(name, program, shape, ((shape, dtype),)), device, *(inputs[k][0] for k in keys))[0]


@cache
def _program(formula: Callable[..., Node], dtypes: tuple[DType, ...]) -> tuple[Program, list[int]]:
    return graph.program([formula(*(graph.leaf(dtype, k) for k, dtype in enumerate(dtypes)))])


@cache
def _primitive(name: str, floats: int) -> Primitive:
    return Primitive(name, _numpy, _cuda, _gradient, floats, late=(float, int))


def _numpy(call: Call, *inputs: Any) -> tuple[Array, ...]:
    values, results = to_numpy.evaluate(call.program, inputs, call.shape[-1] if call.by_rows else 1), []
    for value, (shape, dtype) in zip(values, call.targets, strict=True):
        padded = layout.padded_shape(shape, len(call.shape))
        terms = np.broadcast_to(value, call.shape[:-1] + padded[-1:] if call.by_rows else call.shape)
        if axes := tuple(axis for axis, size in enumerate(terms.shape) if size != padded[axis]):
            terms = terms.sum(axes, np.float64)
        results.append(np.asarray(terms).astype(dtype).reshape(shape))
    return tuple(results)


def _cuda(call: Call, *inputs: Any) -> tuple[Array, ...]:
    targets = [(layout.padded_shape(shape, len(call.shape)), dtype) for shape, dtype in call.targets]
    if not math.prod(call.shape[:-1] if call.by_rows else call.shape):
        return tuple(steps.zeros(*target) for target in call.targets)
    if call.program.reduces or any(shape != call.shape for shape, _ in targets):
        results = rows.run(call.program, call.shape, targets, inputs, call.by_rows)
    else:
        results = elementwise.run_fused(call.program, call.shape, [dtype for _, dtype in targets], inputs)
    return tuple(x[(0,) * (x.ndim - len(shape)) + (...,)] for x, (shape, _) in zip(results, call.targets, strict=True))


def _gradient(wanted: list[bool], results: tuple[Array, ...], call: Call, *inputs: Any) -> Pullback:
    """The pullback keeps only the inputs that it reads, and computes again what it needs of the forward pass."""
    device, shapes = placement.location(results[0]), tuple(getattr(x, "shape", ()) for x in inputs)
    dtypes = tuple(x.dtype if want else None for x, want in zip(inputs, wanted[1:], strict=True))
    needed = _backward(call, shapes, dtypes, (True,) * len(results))[1]
    inputs = tuple(x if k in needed else None for k, x in enumerate(inputs))

    def pullback(cotangents: Any) -> Sequence[Array | None]:
        cotangents = cotangents if isinstance(cotangents, list) else [cotangents]
        backward, reads, writes, passed = _backward(call, shapes, dtypes, tuple(dy is not None for dy in cotangents))
        available = (*inputs, *cotangents)
        gradients = {position: available[source] for position, source in passed}
        if writes:
            gradients.update(zip(writes, run(backward, device, *(available[k] for k in reads)), strict=True))
        return [None, *map(gradients.get, range(len(inputs)))]

    return pullback


@lru_cache(maxsize=1024)
def _backward(
    call: Call, shapes: tuple[Shape, ...], dtypes: tuple[DType | None, ...], has_cotangent: tuple[bool, ...]
) -> tuple[Call, list[int], list[int], list[tuple[int, int]]]:
    """`dtypes` has None for an input whose gradient is not wanted. The cotangents are numbered after the inputs.

    Returns the call, the numbers of what it reads, and those of the inputs whose gradients it writes. Last come the
    pairs of an input and the cotangent that is its gradient as it stands.
    """
    program, count = call.program, len(shapes)
    used = [(k, y) for k, (y, has) in enumerate(zip(program.outputs, has_cotangent, strict=False)) if has]
    cotangents = [graph.leaf(y.dtype, count + k) for k, y in used]
    varying = program.varying([shape[-1:] == call.shape[-1:] for shape in shapes]) if call.by_rows else set()
    totals = derivatives.pull_back([y for _, y in used], cotangents, varying)
    terms = {x.key: totals[x] for x in program.inputs if dtypes[x.key] is not None and x in totals}
    passed = [(k, x.key) for k, x in terms.items() if x in cotangents and call.targets[x.key - count][0] == shapes[k]]
    writes = [k for k in terms if k not in dict(passed)]
    backward, reads = graph.program([terms[k] for k in writes])
    targets: Any = tuple((shapes[k], dtypes[k]) for k in writes)
    return Call(f"{call.name}_grad", backward, call.shape, targets, call.by_rows), reads, writes, passed
