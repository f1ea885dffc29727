"""`x[key]` by NumPy's full rules. A key with arrays becomes a view, for its basic items, and then one gather."""

import math
import numbers
from typing import Any

import numpy as np

from cukern._base import BOOL, INT64
from cukern._cuda import MAX_AXES, runtime
from cukern._dispatch import Array, checks, placement, planned, value_checks
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.index.primitive import Lookup, gather, gather_rows

_BASIC = frozenset([int, slice, type(None), type(...)])
_ALL = slice(None)


def index(x: Array, key: Any) -> Array:
    """`x[key]`. Index arrays may be on the host when `x` is on a GPU."""
    key = key if isinstance(key, tuple) else (key,)
    if _BASIC.issuperset(map(type, key)):
        return views.index(x, key)
    device, x = checks.alone("x", x)
    names = ["index"] if len(key) == 1 else [f"index[{i}]" for i in range(len(key))]
    items = [_item(name, item, device) for name, item in zip(names, key, strict=True)]
    if _BASIC.issuperset(map(type, items)):
        return views.index(x, tuple(items))
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"the index is for {x.ndim - spare} axes, but the array has shape {x.shape}")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")

    basic: list[Any] = []  # gives a view in which each index array has an axis of its own
    lookups: list[tuple[str, Array, int, int]] = []  # an index array's name, itself, and its axis in x and in the view
    advanced: dict[int, int] = {}  # by each array's and integer's position in the key: the view's axes before it
    axis = view_axis = 0
    added: list[Any]
    for position, (name, item) in enumerate(zip(names, items, strict=True)):
        if isinstance(item, int):
            advanced[position], added = view_axis, [item]
        elif type(item) in _BASIC:
            added = [_ALL] * spare if item is ... else [item]
        else:
            arrays = _true_positions(name, item, x.shape, axis) if item.dtype == BOOL else [item]
            lookups += [(name, each, axis + i, view_axis + i) for i, each in enumerate(arrays)]
            advanced[position], added = view_axis, [_ALL] * len(arrays) if _axes_taken(item) else [None]
        basic += added
        axis += sum(each is not None for each in added)
        view_axis += sum(not isinstance(each, int) for each in added)
    # The indices' shape takes their place if they are adjacent in the key, and otherwise goes first.
    is_adjacent = max(advanced) - min(advanced) == len(advanced) - 1
    view = x if all(each == _ALL for each in basic) else views.index(x, tuple(basic))
    return _gathered(view, lookups, advanced[min(advanced)] if is_adjacent else 0)


def _item(name: str, item: Any, device: int | None) -> Any:
    """An item of a key as one of the basic types, or as an array of integers or booleans."""
    if type(item) in _BASIC:
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    item = placement.adopt(name, item)
    if isinstance(item, list | tuple | range | bool | np.bool_):
        item = checks.from_python(name, item)
        item = item if item.size or item.dtype == BOOL else item.astype(INT64)
    if not placement.is_array(item):
        raise TypeError(
            f"{name} must be an integer, a slice, None, ..., a list or an array, got a {type(item).__name__}"
        )
    if item.dtype.kind not in "biu":
        raise TypeError(f"{name} has dtype {item.dtype}; it must hold integers or booleans")
    is_on_host = isinstance(item, np.ndarray)
    if not is_on_host and (here := placement.location(item)) != device:
        error = TypeError if device is None else ValueError
        raise error(f"{name} is on {placement.describe(here)} but the array is on {placement.describe(device)}")
    if item.dtype == BOOL and device is not None and runtime.is_capturing(device):
        raise TypeError(
            f"{name} is a boolean mask, so the result's shape depends on values, which a CUDA graph cannot "
            "read back while it is being captured; use ck.where, or integer indices on the GPU"
        )
    if is_on_host:
        checks.refuse_upload_in_graph(name, device)
    return item


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return item.ndim if getattr(item, "dtype", INT64) == BOOL else 1


def _true_positions(name: str, mask: Array, shape: tuple[int, ...], axis: int) -> list[Array]:
    """A mask as an integer array for each of its axes. One of shape () indexes a new axis of length 1."""
    if mask.shape != (covered := shape[axis : axis + mask.ndim]):
        raise IndexError(
            f"{name} is a mask of shape {mask.shape}; it must be {covered}, as the array has from axis {axis}"
        )
    if isinstance(mask, np.ndarray) or not mask.ndim or not mask.size:
        return list(np.atleast_1d(placement.asnumpy(mask)).nonzero())
    with runtime.on_device(mask.data.device_id):
        return list(mask.nonzero())


@planned
def _gathered(x: Array, lookups: list[tuple[str, Array, int, int]], position: int) -> Array:
    """Gathers along the axes that `lookups` names. The shape of its indices goes at `position` among the other axes."""
    device, axes = placement.location(x), [axis for *_, axis in lookups]
    try:
        shape = np.broadcast_shapes(*(indices.shape for _, indices, *_ in lookups))
    except ValueError:
        described = " and ".join(f"{name} has shape {indices.shape}" for name, indices, *_ in lookups)
        raise IndexError(f"{described}; they must broadcast together") from None
    lengths = [x.shape[axis] for axis in axes]
    arrays = [
        value_checks.indices(name, indices, device, -length, length - 1, f"a place on axis {axis} of the array")
        for (name, indices, axis, _), length in zip(lookups, lengths, strict=True)
    ]
    others = [axis for axis in range(x.ndim) if axis not in axes]
    if (order := [*others[:position], *axes, *others[position:]]) != sorted(order):
        x = views.transpose(x, order)
    before, after = x.shape[:position], x.shape[position + len(axes) :]
    result_shape = (*before, *shape, *after)
    if len(others) >= MAX_AXES:
        before, after = (math.prod(before),), (math.prod(after),)
    x = views.in_shape(x, (*before, math.prod(lengths), *after))
    indices = arrays[0] if len(arrays) == 1 else _flat_indices(arrays, lengths)
    lookup = Lookup(len(before), wraps=len(arrays) == 1)
    if not before and len(after) == 1:
        return gather_rows(device, x, indices, lookup)
    indices = views.reshape(indices, (*[1] * len(before), indices.size, *[1] * len(after)))
    return views.in_shape(gather(device, x, indices, lookup), result_shape)


def _flat_indices(arrays: list[Array], lengths: list[int]) -> Array:
    """Indices into several axes as indices into those axes flattened, which are -1 where any is out of range."""
    flat = valid = None
    for indices, length in zip(arrays, lengths, strict=True):
        i = memory.in_dtype(indices, INT64)  # A uint64 from 2^63 on turns negative, and so stays out of range.
        if indices.dtype.kind == "i":
            i = engine.apply("where", engine.apply("less", i, 0), engine.apply("add", i, length), i)
        inside = engine.apply("logical_and", engine.apply("greater_equal", i, 0), engine.apply("less", i, length))
        flat = i if flat is None else engine.apply("add", engine.apply("multiply", flat, length), i)
        valid = inside if valid is None else engine.apply("logical_and", valid, inside)
    return engine.apply("where", valid, flat, -1)
