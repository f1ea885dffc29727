"""The functions that give another view of the same memory."""

import builtins
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cukern._base.tape import Part, Pullback
from cukern._cuda import layout
from cukern._dispatch import Array, Primitive, Shape, checks, placement
from cukern._ops import memory


def reshape(x: Any, shape: int | Sequence[int]) -> Array:
    """The elements of `x`, in C order, in a new shape. One side may be -1. It copies only if no view will do.

    >>> ck.reshape(np.arange(6), (-1, 3))
    array([[0, 1, 2],
           [3, 4, 5]])
    """
    device, x = checks.alone("x", x)
    given = checks.integers("shape", shape)
    known = math.prod(side for side in given if side != -1)
    sides = tuple(x.size // known if side == -1 and known else side for side in given)
    if given.count(-1) > 1 or min(sides, default=0) < 0 or math.prod(sides) != x.size:
        raise ValueError(f"shape is {given}; it must hold the {x.size} elements of x, with at most one side of -1")
    return _reshape(device, x, sides)


def in_shape(x: Array, shape: Shape) -> Array:
    """`reshape`, skipped if it changes nothing. Its node on the tape would stop a gradient being added in place."""
    return x if x.shape == shape else reshape(x, shape)


def as_rows(x: Array) -> Array:
    """A matrix, with all axes but the last folded into its rows."""
    return x if x.ndim == 2 else reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Array:
    """A view with the axes in the order given, or reversed.

    >>> ck.transpose(np.ones((2, 3, 4)), (1, 2, 0)).shape
    (3, 4, 2)
    """
    device, x = checks.alone("x", x)
    order = tuple(range(x.ndim))[::-1] if axes is None else checks.axes("axes", axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes is {axes}; it must name each of the {x.ndim} axes of x")
    return _transpose(device, x, order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged.

    >>> ck.swapaxes(np.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    device, x = checks.alone("x", x)
    a, b = checks.axis("axis1", axis1, x.ndim), checks.axis("axis2", axis2, x.ndim)
    return _transpose(device, x, tuple({a: b, b: a}.get(axis, axis) for axis in range(x.ndim)))


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Views of that many equal parts, or of the parts between the given cuts.

    >>> ck.split(np.arange(4), 2), ck.split(np.arange(4), [1])
    ([array([0, 1]), array([2, 3])], [array([0]), array([1, 2, 3])])
    """
    _, x = checks.alone("x", x)
    axis = checks.axis("axis", axis, x.ndim)
    size, cuts = x.shape[axis], checks.integers("indices_or_sections", indices_or_sections)
    if not isinstance(indices_or_sections, Sequence) and not getattr(indices_or_sections, "ndim", 0):
        (count,) = cuts
        if count <= 0 or size % count:
            raise ValueError(f"indices_or_sections is {count}; it must be positive and divide {size}, the axis's size")
        cuts = tuple(size // count * i for i in range(1, count))
    return [index(x, along(axis, start, stop)) for start, stop in itertools.pairwise((0, *cuts, size))]


def slice(
    x: Any, starts: Sequence[int | None], stops: Sequence[int | None], steps: Sequence[int | None] | None = None
) -> Array:
    """The view `x[starts[0]:stops[0]:steps[0], starts[1]:stops[1]:steps[1], ...]`. Later axes stay whole.

    >>> ck.slice(np.arange(6), [1], [None], [2])
    array([1, 3, 5])
    """
    _, x = checks.alone("x", x)
    starts = _bounds("starts", starts)
    if len(starts) > x.ndim:
        raise ValueError(f"starts has {len(starts)} items; it must have at most {x.ndim}, one for each axis of x")
    stops, steps = _bounds("stops", stops), [None] * len(starts) if steps is None else _bounds("steps", steps)
    for name, items in (("stops", stops), ("steps", steps)):
        if len(items) != len(starts):
            raise ValueError(f"{name} has {len(items)} items; it must have {len(starts)}, as starts has")
    if 0 in steps:
        raise ValueError(f"steps is {steps}; it must not hold 0")
    return index(x, tuple(map(builtins.slice, starts, stops, steps)))


def _bounds(name: str, items: Any) -> list[int | None]:
    if not isinstance(items, tuple | list):
        return list(checks.integers(name, items))
    return [None if each is None else checks.integer(f"each item of {name}", each) for each in items]


def along(axis: int, start: int | None, stop: int | None) -> tuple[Any, ...]:
    return (*[builtins.slice(None)] * axis, builtins.slice(start, stop))


def index(x: Array, key: Any) -> Array:
    """`x[key]` for basic indexing. One element comes as a 0-d view."""
    key = key if isinstance(key, tuple) else (key,)
    for item in key:
        is_integer = isinstance(item, numbers.Integral) and not isinstance(item, bool)
        if not (is_integer or item is None or item is ... or isinstance(item, builtins.slice)):
            raise TypeError(
                f"an index must be an integer, a slice, None or ..., got a {type(item).__name__}; "
                "for arrays of indices use ck.embedding or ck.take_along_axis, and for masks ck.where"
            )
    return _index(placement.location(x), x, key if ... in key else (*key, ...))


def _reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    if x.flags.c_contiguous:
        return x.reshape(shape)
    runs = [axis.size for axis in layout.merged(layout.axes_of(x.shape, x.strides))]
    is_view = set(itertools.accumulate(runs, operator.mul)) <= set(itertools.accumulate(shape, operator.mul))
    return (x if is_view else memory.copy(x)).reshape(shape)


def _reshape_gradient(wanted: list[bool], result: Array, x: Array, shape: tuple[int, ...]) -> Pullback:
    original = x.shape
    return lambda dy: (_reshaped(dy, original), None)


def _transpose_gradient(wanted: list[bool], result: Array, x: Array, order: tuple[int, ...]) -> Pullback:
    return lambda dy: (dy.transpose(layout.inverse_order(order)), None)


def _index_gradient(wanted: list[bool], result: Array, x: Array, key: tuple[Any, ...]) -> Pullback:
    return lambda dy: (Part(key, dy), None)


def primitive(name: str, body: Callable[..., Array], gradient: Callable[..., Pullback]) -> Primitive:
    return Primitive(name, body, body, gradient, planned=False)


_reshape = primitive("reshape", _reshaped, _reshape_gradient)
_transpose = primitive("transpose", lambda x, order: x.transpose(order), _transpose_gradient)
_index = primitive("slice", operator.getitem, _index_gradient)
