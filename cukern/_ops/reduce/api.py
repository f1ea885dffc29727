"""The public reductions.

`axis` is None for all axes, an integer or a tuple. With `keepdims`, the reduced axes stay with a size of 1.
"""

import builtins
import math
from typing import Any

from cukern._base import BOOL, FLOAT64, INT64, UINT64, DType, dtypes, float_name
from cukern._cuda import MAX_AXES
from cukern._dispatch import Array, checks, planned
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.reduce.gradients import PRIMITIVES
from cukern._ops.reduce.primitive import Reduction
from cukern._ops.reduce.reference import keepdims_shape

Axes = int | tuple[int, ...] | None


@planned
def sum(x: Any, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum over some axes, or all. 16-bit floats add up in float32; integers and booleans give 64 bits.

    With `dtype`, the result has that dtype, and the sum is at least as precise as one in it.

    >>> ck.sum(np.ones((2, 4096), ck.bfloat16), axis=1).tolist()
    [4096.0, 4096.0]
    >>> ck.sum(np.ones(257, ck.bfloat16), dtype=np.float32)
    array(257., dtype=float32)
    """
    return _reduce("sum", x, axis, keepdims) if dtype is None else _in_dtype("sum", x, axis, keepdims, dtype)


@planned
def mean(x: Any, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The mean over some axes, or all. Integers give float64, and no elements give NaN. `dtype` is as in `sum`.

    >>> ck.mean([[1, 2], [3, 6]], axis=0, keepdims=True)
    array([[2., 4.]])
    """
    return _reduce("mean", x, axis, keepdims) if dtype is None else _in_dtype("mean", x, axis, keepdims, dtype)


@planned
def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The sum of squared deviations from the mean, divided by the count less `ddof`. A large mean does no harm.

    >>> ck.var([1e15 + 1, 1e15 + 3]), ck.var([1, 3], ddof=1)
    (array(1.), array(2.))
    """
    return _reduce("var", x, axis, keepdims, ddof=checks.finite_number("ddof", ddof))


@planned
def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    """The square root of `var`. Where that is 0, so is the gradient.

    >>> ck.std([[1, 5], [3, 3]], axis=1)
    array([2., 0.])
    """
    return _reduce("std", x, axis, keepdims, ddof=checks.finite_number("ddof", ddof))


@planned
def norm(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """sqrt(sum(x ** 2)) over some axes, or all, with no overflow or underflow on the way. Its gradient at 0 is 0.

    >>> ck.norm([3e200, 4e200])
    array(5.e+200)
    """
    return _reduce("norm", x, axis, keepdims)


@planned
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The product over some axes, or all. Floats do not overflow or underflow on the way; integers give 64 bits.

    >>> ck.prod([[1, 2], [3, 4]], axis=0)
    array([3, 8])
    """
    return _reduce("prod", x, axis, keepdims)


@planned
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether any element is not zero, over some axes or all.

    >>> ck.any([[0, 2], [0, 0]], axis=1)
    array([ True, False])
    """
    return _reduce("any", x, axis, keepdims)


@planned
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether no element is zero, over some axes or all.

    >>> ck.all([[1, 2], [1, 0]], axis=1)
    array([ True, False])
    """
    return _reduce("all", x, axis, keepdims)


@planned
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element over some axes, or all; NaN if there is one. Ties share the gradient equally.

    >>> ck.max([[1, 5], [3, 2]], axis=-1)
    array([5, 3])
    """
    return _reduce("max", x, axis, keepdims)


@planned
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element over some axes, or all; NaN if there is one. Ties share the gradient equally.

    >>> ck.min([[1, 5], [3, 2]], axis=-1)
    array([1, 2])
    """
    return _reduce("min", x, axis, keepdims)


@planned
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first largest element, or first NaN, along one axis or in the flattened array.

    >>> ck.argmax([[1, 5, 5], [3, 2, 0]], axis=-1)
    array([1, 0])
    """
    return _reduce("argmax", x, None if axis is None else checks.integer("axis", axis), keepdims)


@planned
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first smallest element, or first NaN, along one axis or in the flattened array.

    >>> ck.argmin([[5, 1, 1], [0, 2, 3]], axis=-1)
    array([1, 0])
    """
    return _reduce("argmin", x, None if axis is None else checks.integer("axis", axis), keepdims)


@planned
def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) over some axes, or all, without overflow. No elements give -inf.

    >>> ck.logsumexp([1000.0, 1000.0])
    array(1000.69314718)
    """
    return _reduce("logsumexp", x, axis, keepdims)


def _reduce(name: str, x: Any, axis: Axes, keepdims: bool, dtype: DType | None = None, ddof: float = 0) -> Array:
    """`dtype` is for a sum or mean of floats, and holds that of `x`."""
    device, x = checks.alone("x", x)
    axes = tuple(range(x.ndim) if axis is None else sorted(checks.axes("axis", axis, x.ndim)))
    kept = tuple(i for i in range(x.ndim) if i not in axes)
    shape = keepdims_shape(x.shape, axes) if checks.flag("keepdims", keepdims) else tuple(x.shape[i] for i in kept)
    count = math.prod(x.shape[i] for i in axes)
    if count == 0 and name in ("max", "min", "argmax", "argmin"):
        raise ValueError(f"x has shape {x.shape}; ck.{name} needs an element along each axis that it reduces")
    if count == 0 and name in ("any", "all"):
        return memory.full(shape, name == "all", BOOL, device)

    dtype = _result_dtype(name, x.dtype) if dtype is None else dtype
    if name in ("any", "all") and x.dtype.kind in "iu":  # As an unsigned integer, zero is the least value.
        extreme = _reduce("max" if name == "any" else "min", x.view(f"u{x.itemsize}"), axis, keepdims)
        return engine.apply("not_equal", extreme, 0)
    if name in ("logsumexp", "var", "std", "norm", "prod") or (name == "mean" and x.dtype.itemsize == 8):
        x = memory.in_dtype(x, dtype)  # The sum for a mean of 64-bit integers could wrap around.
    if x.ndim > MAX_AXES:
        x, axes = views.reshape(views.transpose(x, kept + axes), (math.prod(shape), count)), (1,)
    return PRIMITIVES[name](device, x, Reduction(name, axes, shape, dtype, ddof))


def _result_dtype(name: str, dtype: DType) -> DType:
    if name in ("argmax", "argmin"):
        return INT64
    if name in ("any", "all"):
        return BOOL
    if float_name(dtype) or name in ("max", "min"):
        return dtype
    if name in ("sum", "prod"):
        return UINT64 if dtype.kind == "u" else INT64
    return dtypes.to_float(dtype) if name == "logsumexp" else FLOAT64


def _in_dtype(name: str, x: Any, axis: Axes, keepdims: bool, given: Any) -> Array:
    """A sum or mean with `dtype=`. NumPy casts `x` first. That copy is made only where it changes the meaning."""
    x, dtype = checks.alone("x", x)[1], checks.dtype("dtype", given)
    if float_name(dtype):
        x = memory.in_dtype(x, FLOAT64) if x.dtype.itemsize == 8 else x  # 64-bit integers could wrap around
        wide = dtypes.promote(x.dtype, dtype) if float_name(x.dtype) else None
        return memory.in_dtype(_reduce(name, x, axis, keepdims, wide), dtype)
    if dtype == BOOL:
        total = any(x, axis, keepdims=keepdims)
    else:
        total = memory.in_dtype(
            sum(memory.in_dtype(x, dtype) if float_name(x.dtype) else x, axis, keepdims=keepdims), dtype
        )
    if name == "sum":
        return total
    return engine.cast(engine.apply("divide", total, float(x.size // builtins.max(total.size, 1))), dtype)
