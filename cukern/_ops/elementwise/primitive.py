"""Runs an elementwise call that has been validated, and its gradient."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT32, DType, Pullback, compute_dtype
from cukern._dispatch import Array, Primitive, Shape, placement, planned_with_late_floats
from cukern._expr import to_numpy
from cukern._expr.ops import CALLABLE
from cukern._ops import expression
from cukern._ops.elementwise import cuda, programs
from cukern._ops.elementwise.cuda import Call
from cukern._ops.elementwise.programs import DY
from cukern._ops.reduce.primitive import sum_to


def run(call: Call, device: int | None, *operands: Any, out: Array | None = None) -> Array:
    """Operands are arrays or Python scalars. `out` may share memory with one only as the very same view."""
    return _PRIMITIVES[call.op](device, call, out, *operands)


@planned_with_late_floats
def compute(name: str, like: Array, *operands: Any, dtype: DType | None = None) -> Array:
    """An op in the precision of the float array `like`, with its shape and device and, by default, its dtype."""
    call = Call(name, like.shape, like.dtype, dtype or like.dtype)
    return run(call, placement.location(like), *operands)


def gradients_of(name: str, dy: Array, *inputs: Array) -> list[Array]:
    """The gradients of all inputs of an op."""
    return _gradients(name, tuple(_Wanted(k, x.shape, x.dtype) for k, x in enumerate(inputs)), dy, *inputs)


def _numpy(call: Call, out: Array | None, *operands: Any) -> Array:
    if call.op in ("move", "cast") and not isinstance(operands[0], int | float):
        result = operands[0].astype(call.result, copy=out is None)
    else:
        result = to_numpy.evaluate(call.program(compute_dtype(call.arithmetic)), operands)[0].astype(call.result)
    if out is not None:
        out[...] = result
        return out
    return result if result.shape == call.shape else np.broadcast_to(result, call.shape).copy()


class _Wanted(NamedTuple):
    """An input whose gradient has to be computed."""

    position: int
    shape: Shape
    dtype: DType


@cache
def _kinds(name: str, wanted: tuple[bool, ...]) -> tuple[list[int], tuple[int, ...], list[int]]:
    """The inputs whose gradient is the result's, those whose gradient is computed, and those that this reads."""
    terms = [(k, term) for k, term in enumerate(programs.derivatives(name, FLOAT32)) if wanted[k] and term]
    computed = tuple(k for k, term in terms if term.op != "input")
    return [k for k, term in terms if term.op == "input"], computed, programs.of_gradients(name, FLOAT32, computed)[1]


def _gradient(wanted: list[bool], result: Array, call: Call, out: None, *operands: Any) -> Pullback:
    """The pullback keeps alive only the operands that the wanted derivatives read."""
    passed, computed, read = _kinds(call.op, tuple(wanted[2:]))
    targets = tuple([_Wanted(k, operands[k].shape, operands[k].dtype) for k in computed])
    return partial(_pull, call.op, passed, targets, [x if k in read else None for k, x in enumerate(operands)])


def _pull(name: str, passed: list[int], wanted: tuple[_Wanted, ...], saved: list[Any], dy: Array) -> list[Array | None]:
    gradients = [None, None, *[dy if k in passed else None for k in range(len(saved))]]
    if wanted:
        for each, gradient in zip(wanted, _gradients(name, wanted, dy, *saved), strict=True):
            gradients[2 + each.position] = gradient
    return gradients


@planned_with_late_floats
def _gradients(name: str, wanted: tuple[_Wanted, ...], dy: Array, *operands: Any) -> list[Array]:
    """Computes the wanted gradients. Each is summed to its input's shape before it is rounded."""
    device, wide = placement.location(dy), compute_dtype(dy.dtype)

    def read(by: tuple[int, ...]) -> list[Any]:
        return [dy if k == DY else operands[k] for k in programs.of_gradients(name, wide, by)[1]]

    is_summed = [math.prod(each.shape) != dy.size for each in wanted]
    if dy.size >= cuda.SPECIALISED_FROM and (len(wanted) > 1 or is_summed[0]):
        by = tuple(each.position for each in wanted)
        return list(expression.run(_fused_gradients(name, wanted, dy.shape, dy.dtype), device, *read(by)))
    gradients = []
    for (k, shape, dtype), sums in zip(wanted, is_summed, strict=True):
        terms = run(Call(name, dy.shape, dy.dtype, wide if sums else dtype, k), device, *read((k,)))
        gradients.append(sum_to(terms, shape, dtype) if sums else terms)
    return gradients


def _fused_gradients(name: str, wanted: tuple[Any, ...], shape: Shape, dtype: DType) -> expression.Call:
    """One pass for several gradients, or for one that is summed."""
    is_half = all(each.itemsize == 2 for each in (dtype, *(each for _, _, each in wanted)))
    program, _ = programs.of_gradients(name, dtype if is_half else compute_dtype(dtype), tuple(k for k, _, _ in wanted))
    return expression.Call(f"{name}_grad", program, shape, tuple((shape, dtype) for _, shape, dtype in wanted))


_PRIMITIVES = {name: Primitive(name, _numpy, cuda.run, _gradient, late=(float,)) for name in CALLABLE}
