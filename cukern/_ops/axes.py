"""The views that add, drop, move, reverse or broadcast axes."""

from collections.abc import Sequence
from typing import Any

from cukern._base.tape import Pullback, Sparse
from cukern._dispatch import Array, Shape, checks, placement
from cukern._ops import views
from cukern._ops.elementwise import engine


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Array:
    """A view in which axes of size 1, and new leading ones, repeat their elements to fill `shape`.

    >>> ck.broadcast_to([1, 2], (2, 2))
    array([[1, 2],
           [1, 2]])
    """
    device, x = checks.alone("x", x)
    sides = checks.integers("shape", shape)
    if min(sides, default=0) < 0:
        raise ValueError(f"shape is {sides}; it must not have a negative side")
    checks.broadcasts_to("x", x.shape, sides, "which is shape")
    return _broadcast_to(device, x, sides)


def expand_dims(x: Any, axis: int | Sequence[int]) -> Array:
    """A view with new axes of size 1. `axis` gives their places in the result.

    >>> ck.expand_dims(np.ones((2, 3)), (0, -1)).shape
    (1, 2, 3, 1)
    """
    _, x = checks.alone("x", x)
    ndim = x.ndim + len(checks.integers("axis", axis))
    new, sides = checks.axes("axis", axis, ndim), iter(x.shape)
    return views.reshape(x, [1 if i in new else next(sides) for i in range(ndim)])


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Array:
    """A view without the given axes of size 1, or without all of them.

    >>> ck.squeeze(np.ones((1, 3, 1))).shape
    (3,)
    """
    _, x = checks.alone("x", x)
    ones = {i for i, size in enumerate(x.shape) if size == 1}
    dropped = ones if axis is None else set(checks.axes("axis", axis, x.ndim))
    if dropped - ones:
        raise ValueError(f"axis is {axis} and x has shape {x.shape}; only axes of size 1 can be dropped")
    return views.reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """A view with some axes in new places, and the others in their old order.

    >>> ck.moveaxis(np.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    _, x = checks.alone("x", x)
    old, new = checks.axes("source", source, x.ndim), checks.axes("destination", destination, x.ndim)
    if len(old) != len(new):
        raise ValueError(f"destination has {len(new)} items; it must have {len(old)}, as source has")
    others = (axis for axis in range(x.ndim) if axis not in old)
    return views.transpose(x, [old[new.index(i)] if i in new else next(others) for i in range(x.ndim)])


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Array:
    """A view with the elements in reverse order along some axes, or all.

    >>> ck.flip([[1, 2], [3, 4]], 1)
    array([[2, 1],
           [4, 3]])
    """
    device, x = checks.alone("x", x)
    axes = range(x.ndim) if axis is None else checks.axes("axis", axis, x.ndim)
    return _flip(device, x, (*(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)), ...))


def diagonal(x: Array, new_axes: Shape) -> Array:
    """The view in which axis i of `x` runs along axis `new_axes[i]`. Axes that are merged have the same size."""
    return _diagonal(placement.location(x), x, new_axes)


def _on_diagonal(x: Array, new_axes: Shape) -> Array:
    axes = range(max(new_axes) + 1)
    strides = (sum(stride for stride, at in zip(x.strides, new_axes, strict=True) if at == axis) for axis in axes)
    return placement.as_strided(x, tuple(x.shape[new_axes.index(axis)] for axis in axes), tuple(strides))


def _diagonal_gradient(wanted: list[bool], result: Array, x: Array, new_axes: Shape) -> Pullback:
    def add_to(total: Array, dy: Array) -> None:
        part = _on_diagonal(total, new_axes)
        engine.apply("add", part, dy, out=part)

    return lambda dy: (Sparse(lambda total: add_to(total, dy), placement.location(dy)), None)


# The tape sums a gradient that has a broadcast shape.
_broadcast_to = views.primitive("broadcast_to", placement.broadcast_to, lambda *_: lambda dy: (dy, None))
_flip = views.primitive("flip", lambda x, key: x[key], lambda wanted, result, x, key: lambda dy: (dy[key], None))
_diagonal = views.primitive("diagonal", _on_diagonal, _diagonal_gradient)
