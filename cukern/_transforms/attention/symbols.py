"""What a score or mask function computes with: single values, and arrays that still lack some indices."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cukern._base import INT8, DType
from cukern._base.symbolic import Symbolic
from cukern._dispatch import Array, Shape
from cukern._ops.elementwise.engine import apply
from cukern._transforms.attention import stand_ins
from cukern._transforms.fuse.trace import Symbol, Trace
from cukern._transforms.numpy_style import NumpyStyle, refusal

_ALL = slice(None)
_UNREACHED = (
    "to index an array with it, make that a NumPy or CuPy array beforehand, and keep it in a variable that the "
    "function closes over or in an attribute, list or dict of one"
)


def _shifted(x: Any, count: Any, is_left: bool) -> Any:
    """As in NumPy, a count that is negative or too large shifts all bits out."""
    x, count = stand_ins.real((x, count))
    try:
        dtype = apply("right_shift", x, count).dtype
    except TypeError as error:
        raise TypeError(
            str(error).replace("ck.right_shift takes integers and bool", "a shift takes integers")
        ) from None
    dtype = INT8 if dtype.kind == "b" else dtype
    bits, unsigned = 8 * dtype.itemsize, np.dtype(f"u{dtype.itemsize}")
    x = x.astype(dtype) if isinstance(x, Scalar) and x.dtype != dtype else x
    if isinstance(count, int | np.integer):
        count = int(count) if 0 <= count < bits else bits
        if is_left:
            return x * unsigned.type(2**count % 2**bits).astype(dtype)
        shifted = apply("right_shift", x, min(count, bits - 1))
    else:
        count = count if isinstance(count, Scalar) else x.trace.argument("the count of a shift", count)
        count = apply("minimum", count.astype(dtype).astype(unsigned), bits)
        if is_left:
            return x * (2**count).astype(dtype)
        shifted = apply("right_shift", x, apply("minimum", count, bits - 1).astype(dtype))
    return shifted if dtype.kind == "i" else apply("where", count < bits, shifted, 0)


class Scalar(Symbol):
    """A value that may differ for each score."""

    __slots__ = ()
    if TYPE_CHECKING:
        trace: Any

    def __lshift__(self, count: Any) -> Any:
        return _shifted(self, count, True)

    def __rlshift__(self, x: Any) -> Any:
        return _shifted(x, self, True)

    def __rshift__(self, count: Any) -> Any:
        return _shifted(self, count, False)

    def __rrshift__(self, x: Any) -> Any:
        return _shifted(x, self, False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc in (np.left_shift, np.right_shift) and method == "__call__" and not options:
            return _shifted(inputs[0], inputs[1], ufunc is np.left_shift)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def call_on_data(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        self._refuse("a custom_vjp function", "write it with elementwise ops, whose gradients are automatic")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), options: Any = None) -> NoReturn:
        symbol: Scalar = stand_ins.symbol_in((args, options))
        if function.__name__ == "__getitem__":
            symbol._refuse("an index into a tensor that it cannot find", _UNREACHED)
        symbol._refuse(f"torch's {function.__name__}", "use cukern's or NumPy's functions, such as ck.where")

    __bool__ = refusal(
        "`if`, `while`, `and`, `or`, `not` or a chain such as `a < i < b` on a value that differs between scores",
        "use ck.where, ck.minimum and ck.maximum, or the operators & | ~",
    )
    __index__ = __hash__ = refusal(
        "a value that differs between scores as a Python integer, such as an index into a list, a tuple or a dict",
        _UNREACHED,
    )
    __array__ = refusal(
        "a value that differs between scores as a NumPy or CuPy array, or as an index into one that it cannot find",
        f"change its dtype with .astype; {_UNREACHED}",
    )
    __float__ = __int__ = __complex__ = __round__ = item = tolist = refusal(
        "a value that differs between scores as a Python number, as `int`, `float` and the module `math` do",
        "use .astype, and cukern's or NumPy's functions",
    )
    __getitem__ = __iter__ = refusal("an index into a single value", "index the arrays that it closes over")

    def __repr__(self) -> str:
        return f"<{self.dtype} value in {self.trace.name}>"


class Selection(Symbolic, NumpyStyle):
    """An array with an index for some of its axes, such as `doc[b]` on the way to `doc[b][i]`."""

    __slots__ = ("_array", "_indices", "trace")

    def __init__(self, trace: Any, array: Array, indices: tuple[Any, ...]) -> None:
        """`indices` has a scalar or an int for each axis that has one, and None for the rest."""
        self.trace, self._array, self._indices = trace, array, indices

    @property
    def shape(self) -> Shape:
        return tuple(size for size, index in zip(self._array.shape, self._indices, strict=True) if index is None)

    @property
    def dtype(self) -> DType:
        return self._array.dtype  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        key = stand_ins.real(key)
        items = self._one_for_each_axis(key if isinstance(key, tuple) else (key,))
        indices, view = [], []
        for size, index in zip(self._array.shape, self._indices, strict=True):
            item = items.pop(0) if index is None else index
            is_slice = type(item) is slice
            indices.append(None if is_slice else self._index(item, size))
            view.append(item if is_slice else _ALL)
        if any(index is None for index in indices):
            array = self._array if all(each == _ALL for each in view) else self._array[tuple(view)]
            return Selection(self.trace, array, tuple(indices))
        return self.trace.element(self._array, indices)

    def _one_for_each_axis(self, key: tuple[Any, ...]) -> list[Any]:
        items = [item for item in key if item is not ...]
        if (spare := len(self.shape) - len(items)) < 0 and not any(item is None for item in items):
            raise IndexError(f"{self.trace.name} has {len(items)} indices for an array of shape {self.shape}")
        if len(key) - len(items) > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        for item in items:
            if item is None or (type(item) is slice and stand_ins.symbol_in(item) is not None):
                what = "None in an index" if item is None else "a slice whose bounds differ between scores"
                self.trace.refuse(what, "it reads one element at a time, as in x[b, i]")
        at = next((n for n, item in enumerate(key) if item is ...), len(key))
        return [*items[:at], *[_ALL] * spare, *items[at:]]

    def _index(self, item: Any, size: int) -> Any:
        name = self.trace.name
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -size <= item < size:
                raise IndexError(f"{name} has the index {item} for an axis of size {size}")
            return operator.index(item)
        index = self.trace.argument("an index", item)
        if not isinstance(index, Scalar):
            raise TypeError(f"{name} indexes an array with a {type(item).__name__}; an index must be one integer")
        if index.dtype.kind not in "iu":
            raise TypeError(
                f"{name} indexes an array with a value of dtype {index.dtype}; "
                "an index must be an integer, so use // or .astype(np.int32)"
            )
        return index

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.trace.call(function, args, kwargs) if function.__name__ == "take" else self.refuse_as_data()

    def refuse_as_data(self, *_: Any, **__: Any) -> NoReturn:
        trace: Trace = self.trace
        trace.refuse(
            f"an array of shape {self._array.shape} with an index for {self._array.ndim - self.ndim} of its axes",
            "it computes one value at a time, so give an index for each axis, as in x[h] or x[b, i]",
        )

    call_on_data = _refuse = __bool__ = __array__ = __index__ = __float__ = refuse_as_data
