"""ck.merge_attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cukern._base import FLOAT_NAMES, Pullback, compute_dtype
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, runtime
from cukern._dispatch import Array, Primitive, Shape, placement, planned
from cukern._ops import memory, shapes, views
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.decode import schedule
from cukern._ops.elementwise import api as elementwise
from cukern._ops.reduce import api as reductions
from cukern._ops.rows.softmax import softmax

_THREADS, _THREADS_PER_SM, _COLUMNS = 128, 2048, 8
KERNEL = Kernel("merge_attention", "kernels/attention/decode/merge.cu", element=FLOAT_NAMES)


@planned
def merge_attention(outs: Any, lses: Any) -> tuple[Array, Array]:
    """Joins the attention of the same queries over separate sets of keys into their attention over all of those.

    A part whose LSE is -inf saw no key, and has no effect whatever its output holds. Gradients flow to the outputs
    and the LSEs, from both results.

    Args:
        outs: a list of arrays of shape (..., Sq, H, Dv), or one array with the parts along its first axis.
        lses: their LSEs, each (..., H, Sq), likewise.

    Returns:
        The output, in the dtype of `outs`, and the LSE, in float32 (float64 for float64 outputs).

    >>> q, k, v = np.zeros((1, 1, 8)), np.zeros((3, 1, 8)), np.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
    >>> parts = [ck.attention(q, k[keys], v[keys], return_lse=True) for keys in (slice(2), slice(2, 3))]
    >>> out, lse = ck.merge_attention(*zip(*parts))
    >>> out.ravel().round(6), np.exp(lse).round(6)
    (array([3.]), array([[3.]]))
    """
    named_outs, named_lses = _named("outs", outs), _named("lses", lses)
    device, placed = placement.place(**named_outs, **named_lses)
    outs = memory.float_operands(device, **dict(zip(named_outs, placed, strict=False)))
    real = compute_dtype(outs[0].dtype)
    lses = [
        memory.float_operand(name, x, real, device) for name, x in zip(named_lses, placed[len(outs) :], strict=True)
    ]
    shape = _checked_shape(_stack_shapes(named_outs, outs), _stack_shapes(named_lses, lses))
    out, lse = _merge(device, len(shape), len(outs), *outs, *lses)
    return out, lse


def named_parts(name: str, parts: Any) -> dict[str, Any]:
    """Names each part of a list for error messages. A stacked array stays whole, under `name` itself."""
    return {f"{name}[{i}]": x for i, x in enumerate(parts)} if isinstance(parts, tuple | list) else {name: parts}


def _named(name: str, parts: Any) -> dict[str, Any]:
    parts = placement.adopt(name, parts)
    if not (isinstance(parts, tuple | list) or (placement.is_array(parts) and parts.ndim)):
        raise TypeError(f"{name} must be a list, tuple or array of parts, got a {type(parts).__name__}")
    if not len(parts):
        raise ValueError(f"{name} is empty; it must hold at least one part")
    return named_parts(name, parts)


def _stack_shapes(named: dict[str, Any], arrays: list[Array]) -> list[Shape]:
    """Gives each shape a first axis for the parts. That of a stacked array has one already."""
    return [x.shape if name.isalpha() else (1, *x.shape) for name, x in zip(named, arrays, strict=True)]


def _checked_shape(outs: list[Shape], lses: list[Shape]) -> Shape:
    """The shape of one output."""
    if (count := sum(x[0] for x in outs)) != (lse_count := sum(x[0] for x in lses)):
        raise ValueError(f"lses has {lse_count} parts and outs has {count}; they must have as many")
    shape = outs[0][1:]
    if len(shape) < 3:
        raise ValueError(f"outs[0] has shape {shape}; it must be (..., tokens, heads, head size)")
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    for name, stacks, needed, why in (
        ("outs", outs, shape, "as outs[0] is"),
        ("lses", lses, lse_shape, f"which is (..., heads, tokens) for outputs of {shape}"),
    ):
        for i, x in enumerate(stacks):
            if x[1:] != needed:
                raise ValueError(f"{name}[{i}] has shape {x[1:]}; it must be {needed}, {why}")
    return shape


def _stacks(ndim: int, out_count: int, *arrays: Array) -> tuple[list[Array], list[Array]]:
    """The primitive's outputs and LSEs, each with a first axis for its parts. One output has `ndim` axes."""
    return [with_axes(x, ndim + 1) for x in arrays[:out_count]], [with_axes(x, ndim) for x in arrays[out_count:]]


def _numpy(*args: Any) -> tuple[Array, Array]:
    outs, lse_stacks = _stacks(*args)
    lses = np.concatenate(lse_stacks)
    top = lses.max(0)
    factors = np.exp(lses - np.where(top == -np.inf, 0, top), dtype=np.float64)
    total = np.zeros(outs[0].shape[1:])
    parts = (part for stack in outs for part in stack)
    for part, factor, is_empty in zip(parts, _by_row(factors), _by_row(lses == -np.inf), strict=True):
        total += np.where(is_empty, 0, factor * part.astype(np.float64))
    sums = factors.sum(0)
    out = np.where(_by_row(sums == 0), 0, total / _by_row(sums))
    return out.astype(outs[0].dtype), (top + np.log(sums)).astype(lses.dtype)


def _by_row(x: Array) -> Array:
    """Views an array of an LSE's shape so that it broadcasts against an output."""
    return x.swapaxes(-1, -2)[..., None]


def _cuda(*args: Any) -> tuple[Array, Array]:
    outs, lses = _stacks(*args)
    out, lse = (runtime.empty(x.shape[1:], x.dtype) for x in (outs[0], lses[0]))
    if lse.size == 0:
        return out, lse
    outs, lses = _addressable(outs), _addressable(lses)
    gpu, count, (queries, heads, size) = runtime.current_gpu(), sum(map(len, outs)), out.shape[-3:]
    parts = schedule.parts_of(size, _COLUMNS)
    shift = schedule.merge_shift(gpu.multiprocessors * _THREADS_PER_SM, lse.size * parts, count)
    KERNEL.launch(
        Grid.covering(lse.size * parts << shift, _THREADS),
        out.dtype.name,
        out=out,
        lse=lse,
        rows=lse.size,
        size=size,
        parts=parts,
        heads=heads,
        queries=queries,
        lanes={"shift": shift},
        count=count,
        is_aligned=size == parts * _COLUMNS and all(x.data.ptr % CHUNK_BYTES == 0 for x in outs),
        outs={"spacing": 0 if len(outs) > 1 else max(out.size, 1), "listed": outs},
        lses={"spacing": 0 if len(lses) > 1 else lse.size, "listed": lses},
    )
    return out, lse


def _addressable(stacks: list[Array]) -> list[Array]:
    is_too_long = len(stacks) > KERNEL.params.length("outs.listed")
    return [memory.contiguous(x) for x in ([_joined(stacks)] if is_too_long else stacks)]


def _joined(stacks: Sequence[Array]) -> Array:
    return stacks[0] if len(stacks) == 1 else shapes.concatenate(stacks)


def _gradient(wanted: list[bool], result: tuple[Array, Array], *args: Any) -> Pullback:
    return lambda cotangents: _backward(*cotangents, *args)


@planned
def _backward(dout: Array | None, dlse: Array | None, ndim: int, out_count: int, *arrays: Array) -> list[Array | None]:
    outs, lses = map(_joined, _stacks(ndim, out_count, *arrays))
    is_empty = elementwise.equal(lses, -math.inf)
    factors = elementwise.where(is_empty, 0, softmax(lses, 0))
    # dfactors is the derivative of the loss by each part's LSE, divided by that part's factor.
    dfactors = 0 if dlse is None else dlse
    if dout is None:
        douts = memory.full(outs.shape, 0, outs.dtype, placement.location(outs))
    else:
        dout = memory.in_dtype(dout, lses.dtype)
        douts = elementwise.multiply(_by_row(factors), dout)
        dots = reductions.sum(elementwise.multiply(outs, dout), -1).swapaxes(-1, -2)
        dots = elementwise.where(is_empty, 0, dots)
        mean = reductions.sum(elementwise.multiply(factors, dots), 0)
        dfactors = elementwise.add(elementwise.subtract(dots, mean), dfactors)
    dlses = elementwise.multiply(factors, dfactors)
    gradients = *views.split(douts, out_count), *views.split(dlses, len(arrays) - out_count)
    return [None, None, *(with_axes(gradient, x.ndim) for gradient, x in zip(gradients, arrays, strict=True))]


_merge = Primitive("merge_attention", _numpy, _cuda, _gradient, results=2)
